"""Reductions, scans, row kernels and stencils, beside their peers: `python -m benchmarks.axes`."""
