"""Whole rows in a kernel: NumPy on them as sweeps, and the neighbourhoods of a stencil."""
