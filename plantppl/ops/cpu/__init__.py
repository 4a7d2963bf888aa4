"""Numba implementations of the kernels in `plantppl.ops`."""
