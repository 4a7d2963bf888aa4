"""Detection of cubes that differ from the training data. They still get topics, and can appear diseased."""

import warnings
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from plantppl.models.topics.corpus.vocabulary import Vocabulary
from plantppl.ops.topic_counts import compute_completion_log_likelihood

MIN_TEST_PIXELS = 8
MAX_TEST_PIXELS = 64
CALIBRATION_PIXELS = 512
THRESHOLD_QUANTILE = 0.01
# Advanced disease also has a low likelihood, but its spectra still correlate with those of the training leaves.
MAX_CORRELATION = 0.3


@dataclass(frozen=True, eq=False)
class OutOfDistributionDetector:
    """Tests a cube by the log likelihood and shape of a sample of its spectra (pixel, band), on the model's bands.

    Attributes:
        vocabulary: Converts the spectra to words.
        topics: Word probabilities (band, level, topic), on the CPU.
        topic_spectra: The topics' mean spectra (topic, band).
        alpha: The Dirichlet prior of a pixel's topic weights.
        threshold: The `THRESHOLD_QUANTILE` of the training pixels' log likelihood. None disables the test.
    """

    vocabulary: Vocabulary
    topics: Tensor
    topic_spectra: np.ndarray
    alpha: float
    threshold: float | None = None

    def estimate_threshold(self, spectra: np.ndarray) -> float | None:
        """Return `threshold` for finite training `spectra`, or None if there are too few bands or pixels."""
        if self.vocabulary.shape[0] <= 1 or len(spectra) < 1 / THRESHOLD_QUANTILE:
            return None
        return float(
            np.quantile(self._compute_log_likelihood(spectra, CALIBRATION_PIXELS), THRESHOLD_QUANTILE)
        )

    def is_out_of_distribution(self, spectra: np.ndarray) -> bool:
        """Return whether most finite `spectra` resemble no topic and have a log likelihood below `threshold`."""
        spectra = spectra[np.isfinite(spectra).all(1)]
        if self.threshold is None or len(spectra) < MIN_TEST_PIXELS:
            return False
        correlations = (
            _standardize(spectra[:: len(spectra) // MAX_TEST_PIXELS + 1]) @ _standardize(self.topic_spectra).T
        )
        if np.median(correlations.max(1)) > MAX_CORRELATION:
            return False
        return bool(np.median(self._compute_log_likelihood(spectra, MAX_TEST_PIXELS)) < self.threshold)

    def _compute_log_likelihood(self, spectra: np.ndarray, max_pixels: int) -> np.ndarray:
        words = self.vocabulary.encode(spectra[:: len(spectra) // max_pixels + 1]).cpu().clamp(min=0)
        return compute_completion_log_likelihood(words, self.topics, self.alpha).numpy()


def warn_out_of_distribution(cube_name: str) -> None:
    """Warn that the cube `cube_name` is out of distribution."""
    warnings.warn(
        f"{cube_name} is unlike the training data, so its classes are unreliable and it gets no diseased share. "
        "Check its band order and its white and dark references, or train on such cubes too.",
        stacklevel=2,
    )


def _standardize(spectra: np.ndarray) -> np.ndarray:
    """Return `spectra` (..., band) centered and of unit length."""
    centered = spectra - spectra.mean(-1, dtype=float, keepdims=True)
    return centered / np.linalg.norm(centered, axis=-1, keepdims=True).clip(1e-30)
