"""End-to-end jobs, from input files to written results.

Each module has `generate_input(directory, fraction)`, which writes the input at a fraction of its
full size, and `CONTENDERS`: functions of the input and output directories whose results must agree.
"""
