"""Plain data that every layer shares. Nothing here imports numba, llvmlite or a driver."""
