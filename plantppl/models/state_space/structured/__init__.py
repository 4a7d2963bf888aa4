"""The default architecture: a linear-Gaussian model with a Kalman guide."""
