"""Neutral program to LLVM IR: the body for one element or for many lanes, and the entry points around it."""
