"""Python function to neutral program. This package alone imports numba, and only to read bytecode."""
