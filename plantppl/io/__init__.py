"""Readers and writers: files to xarray and back, without torch."""
