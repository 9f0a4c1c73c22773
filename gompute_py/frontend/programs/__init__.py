"""Whole programs, made by running the interpreter: one for each kind of spec, and those of math functions."""
