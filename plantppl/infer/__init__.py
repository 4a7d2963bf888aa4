"""Inference: the SVI loop, checkpoints, user-defined Pyro models and export to ArviZ."""
