"""Continuous values, rated for a cube or measured for a spectrum, as Gaussian processes on the spectra."""
