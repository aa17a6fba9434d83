"""Numba kernels. Each module has the name of the one in `ops` that defines its result."""
