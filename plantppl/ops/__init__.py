"""Tensor kernels: no Pyro, no xarray."""
