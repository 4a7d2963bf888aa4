"""Quantization of spectra into words, and the conversion of topics back to reflectance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from plantppl.models.topics.corpus.bands import BandSelection
from plantppl.ops.words import (
    QuantizationParameters,
    build_savitzky_golay_matrix,
    compute_rms_brightness,
    compute_snv_moments,
    normalize_spectra,
    to_words,
)

MIN_BANDS_FOR_SNV = 3  # a gain and an offset explain any two bands exactly
MIN_CONTRAST_RATIO = 0.25  # the floor of the SNV divisor, relative to the 95th percentile of the contrast
TAIL_FRACTION = 0.001  # the fraction of the values beyond each end of the quantization range


def fit_levels(spectra: np.ndarray, level_count: int, use_snv: bool) -> QuantizationParameters:
    """Return the normalization and quantization range for the finite `spectra` (pixel, band)."""
    values = torch.from_numpy(spectra).double()
    rms = compute_rms_brightness(values)[:, 0]
    median_rms = float(rms[rms > 0].median()) if rms.any() else 1.0
    inliers = values[rms <= 5 * max(float(rms.quantile(0.9)), median_rms)]
    levels = QuantizationParameters(median_rms, 0.0, 0.0, 1.0, level_count)
    if use_snv and spectra.shape[1] >= MIN_BANDS_FOR_SNV:
        high_contrast = float(compute_snv_moments(inliers, levels)[1].quantile(0.95))
        levels = levels._replace(min_sd=max(MIN_CONTRAST_RATIO * high_contrast, 1e-3))
    low, high = np.quantile(
        normalize_spectra(inliers, levels).numpy(), [TAIL_FRACTION, 1 - TAIL_FRACTION]
    ).tolist()
    if high - low < 1e-4:
        low, high = low - 0.49, high + 0.5
    return levels._replace(low=low, high=high)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Converts spectra on the model's bands to words. A word is a band and a reflectance level.

    Attributes:
        bands: The model's bands.
        levels: The standard normal variate (SNV) normalization and the quantization range.
        smoother: The Savitzky-Golay matrix (window, window). Words are computed on its device.
        topic_moments: The mean and contrast that SNV removes from each topic's pixels (topic, 2).
    """

    bands: BandSelection
    levels: QuantizationParameters
    smoother: Tensor
    topic_moments: np.ndarray | None = None

    @classmethod
    def from_smoothing(
        cls,
        bands: BandSelection,
        levels: QuantizationParameters,
        smoothing: int,
        device: torch.device,
        topic_moments: np.ndarray | None = None,
    ) -> Self:
        """Return a vocabulary on `device` with a Savitzky-Golay window of at most `smoothing` bands."""
        window = min(smoothing, len(bands.indices) // 4 | 1)  # a few broad bands need no smoothing
        return cls(bands, levels, build_savitzky_golay_matrix(window).to(device), topic_moments)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of bands and levels."""
        return len(self.bands.indices), self.levels.level_count

    @property
    def device(self) -> torch.device:
        return self.smoother.device

    @property
    def coords(self) -> dict[str, Any]:
        """The xarray coordinates `band` and, if known, `wavelength`."""
        coords: dict[str, Any] = {"band": self.bands.indices}
        if self.bands.wavelengths is not None:
            coords["wavelength"] = "band", self.bands.wavelengths
        return coords

    def encode(self, spectra: np.ndarray) -> Tensor:
        """Return the word indices (pixel, band) of `spectra`, negative for a pixel that is not finite."""
        writable = np.require(spectra, requirements=["C", "W"])  # torch.from_numpy warns otherwise
        return to_words(torch.from_numpy(writable).to(self.device), self.smoother, self.levels)

    def normalize(self, spectra: np.ndarray) -> np.ndarray:
        """Return the SNV of `spectra` (pixel, band), or only rescale them if SNV is off."""
        with np.errstate(invalid="ignore", over="ignore"):
            return normalize_spectra(spectra, self.levels)

    def compute_topic_moments(self, spectra: np.ndarray, topics: np.ndarray, topic_count: int) -> np.ndarray:
        """Return `topic_moments` as medians over `spectra` (pixel, band), grouped by `topics` (pixel,).

        A topic without spectra gets the overall median.
        """
        if not self.levels.min_sd:
            return np.tile([0.0, 1.0], (topic_count, 1))
        pixel_moments = np.hstack(compute_snv_moments(spectra.astype(float), self.levels))
        topic_moments = np.tile(np.median(pixel_moments, 0), (topic_count, 1))
        for topic in np.unique(topics):
            topic_moments[topic] = np.median(pixel_moments[topics == topic], 0)
        return topic_moments

    def compute_reflectance(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Convert topic `probabilities` (topic, band, level) to the data's units, at each topic's brightness.

        Returns:
            The mean spectra (topic, band), and the reflectance of each level (topic, level).
        """
        unit, _, low, high, level_count = self.levels
        level_indices = torch.arange(level_count, device=probabilities.device)
        centers = low + (level_indices + 0.5) * (high - low) / level_count
        normalized_spectra = (probabilities @ centers) / probabilities.sum(-1)
        mean, contrast = (unit * torch.tensor(self.topic_moments).to(probabilities)).split(1, -1)
        return mean + contrast * normalized_spectra, mean + contrast * centers
