"""Kernels that take rows, on the CPU: vectors along one row, or across several."""
