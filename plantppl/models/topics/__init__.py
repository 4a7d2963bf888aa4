"""Spectral topics: regularized LDA over the words of hyperspectral pixels."""

from plantppl.models.topics.estimator import SpectralTopics

__all__ = ["SpectralTopics"]
