"""Numerical functions of arrays, with no I/O and no threads."""
