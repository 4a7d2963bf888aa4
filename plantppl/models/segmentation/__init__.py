"""Weakly supervised segmentation: masks learned from per-image measurements."""

from plantppl.models.segmentation.estimator import Segmentation

__all__ = ["Segmentation"]
