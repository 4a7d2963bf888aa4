"""Hyperspectral cubes and tables of spectra."""
