"""Random fields and argument checks for the image simulators."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter

from plantppl.errors import InputError


def sample_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], sigma: float | Sequence[float]
) -> np.ndarray:
    """Return white noise blurred by a Gaussian of `sigma` pixels, then standardized."""
    noise = gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
    return (noise - noise.mean()) / noise.std()


def check_min_integers(minimum: int, **arguments: int | Sequence[int]) -> None:
    """Raise `InputError` unless each argument consists of integers of at least `minimum`."""
    for name, value in arguments.items():
        if np.asarray(value).dtype.kind not in "iu" or np.min(value) < minimum:
            raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
