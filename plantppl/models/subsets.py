"""Deterministic subsampling."""

import numpy as np


def select_evenly_spaced(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices into `count` items, including the first and the last."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)
