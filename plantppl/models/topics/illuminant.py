"""Estimation of an image's illuminant, relative to that of training, as one smooth gain for all its pixels.

    spectrum_p = a_p * gain * (mean spectrum of p's nearest topic) + b_p + noise

The log gain is a polynomial in the wavelength. Disease does not fit this model: it changes only some pixels,
and it has separate topics.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial.legendre import legvander

from plantppl.models.topics.corpus.vocabulary import Vocabulary

MIN_BANDS = 12
MIN_LEVELS = 25
MIN_TOPICS = 5
MIN_PIXELS_TO_ESTIMATE = 8
MIN_PIXELS_TO_CORRECT = 256  # a small patch of one tissue is indistinguishable from an illuminant change
MAX_BINS = 24
SAMPLE_PIXELS = 128
MAX_CONTRAST_RATIO = 2.0  # caps a pixel's sampling weight, relative to the highest contrast of a topic
LOW_DEGREE = 4
HIGH_DEGREE = 12
INITIAL_SLOPES = (0, -0.06, 0.06, -0.15, 0.15, -0.3, 0.3, -0.45, 0.45)
INITIAL_CURVATURES = (0, -0.2, 0.2)
RIDGE_PENALTY = (
    0.4  # times a term's squared degree; it constrains the gain in bands where the pixels are dark
)

# A gain's magnitude is the sd of its log over the bright bands. A tilt of 15% at each end is about 0.05.
MIN_MAGNITUDE = 0.01
MAX_MAGNITUDE = 0.25
MAGNITUDE_PENALTY = 1.5  # the cost per unit of magnitude; fitting a dead leaf would need a large gain

ACCEPTANCE_MARGIN = 0.08  # the cost reduction at which a gain is applied
SEARCH_MARGIN = 0.04  # the cost reduction of a starting point at which the optimization runs


@dataclass(frozen=True, eq=False)
class IlluminantEstimator:
    """Estimates the illuminant. It works on bins of adjacent bands, which is fast and removes most noise.

    Attributes:
        binning: The matrix (band, bin) that smooths and bins a spectrum.
        topic_spectra: The topics' mean spectra (topic, bin).
        bin_basis: The Legendre polynomials from degree 1 on (term, bin).
        band_basis: The same polynomials (term, band).
    """

    binning: np.ndarray
    topic_spectra: np.ndarray
    bin_basis: np.ndarray
    band_basis: np.ndarray

    @classmethod
    def from_topics(cls, vocabulary: Vocabulary, topic_spectra: np.ndarray) -> Self | None:
        """Return the estimator for `topic_spectra` (topic, band).

        Return None if SNV is off, or if the topics are too coarse to distinguish illuminant from tissue.
        """
        band_count, level_count = vocabulary.shape
        is_coarse = band_count < MIN_BANDS or level_count < MIN_LEVELS or len(topic_spectra) < MIN_TOPICS
        if is_coarse or not vocabulary.levels.min_sd:
            return None
        bin_count = min(band_count, MAX_BINS)
        averaging = np.eye(bin_count)[np.arange(band_count) * bin_count // band_count]
        averaging /= averaging.sum(0)

        bands = vocabulary.bands
        positions = bands.indices if bands.wavelengths is None else bands.wavelengths
        degree = min(HIGH_DEGREE, bin_count // 2)
        basis = legvander(np.interp(positions, positions[[0, -1]], [-1, 1]), degree).T[1:]

        smoother = vocabulary.smoother.numpy(force=True)
        window_starts = (np.arange(band_count) - len(smoother) // 2).clip(0, band_count - len(smoother))
        binning = np.zeros_like(averaging)
        for tap, weights in enumerate(smoother[np.arange(band_count) - window_starts].T):
            np.add.at(binning, window_starts + tap, weights[:, None] * averaging)
        unit = vocabulary.levels.median_brightness
        return cls(binning / unit, topic_spectra @ averaging / unit, basis @ averaging, basis)

    def estimate(self, spectra: np.ndarray, pixel_count: float) -> np.ndarray | None:
        """Return the gain (band,) to divide by, or None, from finite `spectra` of an image of `pixel_count`."""
        objective = self._build_objective(spectra) if pixel_count >= MIN_PIXELS_TO_CORRECT else None
        if objective is None:
            return None

        starts = np.zeros((len(INITIAL_SLOPES) * len(INITIAL_CURVATURES), len(self.bin_basis)))
        starts[:, :2] = [(slope, curvature) for slope in INITIAL_SLOPES for curvature in INITIAL_CURVATURES]
        start_costs = objective.compute_costs(
            np.vstack([starts, objective.minimize(starts[:1], HIGH_DEGREE, 1)])
        )
        identity_cost = start_costs[0]  # the first start is a gain of 1
        if start_costs.min() > identity_cost - SEARCH_MARGIN:
            return None

        optima = objective.minimize(starts, LOW_DEGREE, 4)
        optima = optima[objective.compute_costs(optima).argsort()]
        distinct_optima = optima[objective.compute_magnitudes(optima - optima[0]) > 2 * MIN_MAGNITUDE]
        candidates = objective.minimize(np.vstack([optima[:1], distinct_optima[:1]]), LOW_DEGREE, 4)
        candidate_costs = objective.compute_costs(candidates)
        best = candidates[candidate_costs.argmin()]
        is_accepted = (
            candidate_costs.min() < identity_cost - ACCEPTANCE_MARGIN
            and MIN_MAGNITUDE < objective.compute_magnitudes(best) < MAX_MAGNITUDE
        )
        return np.exp(best @ self.band_basis).astype(np.float32) if is_accepted else None

    def _build_objective(self, spectra: np.ndarray) -> _GainObjective | None:
        """Return the objective on a resample of `spectra`, or None if too few of them have any contrast."""
        binned = spectra @ self.binning
        contrast = np.linalg.norm(_center(binned), axis=1)
        if np.count_nonzero(contrast > 1e-4) < MIN_PIXELS_TO_ESTIMATE:
            return None
        # Flat spectra, such as soil's, say little about the illuminant, so sample in proportion to contrast.
        max_contrast = MAX_CONTRAST_RATIO * max(np.linalg.norm(_center(self.topic_spectra), axis=1).max(), 1)
        cumulative = contrast.clip(max=max_contrast).cumsum()
        indices = np.searchsorted(
            cumulative, (np.arange(SAMPLE_PIXELS) + 0.5) * cumulative[-1] / SAMPLE_PIXELS
        )
        binned = binned[indices] / contrast[indices, None]
        energy = (binned**2).sum(0) / (binned**2).sum()
        return _GainObjective(self.topic_spectra, self.bin_basis, _center(binned), energy)


class _GainObjective(NamedTuple):
    """The cost of candidate gains, whose logs are given as Legendre `coefficients` (gain, term).

    Attributes:
        topic_spectra: The topics' mean spectra (topic, bin).
        basis: The Legendre polynomials (term, bin).
        pixels: Centered spectra of unit length (pixel, bin).
        energy: Each bin's fraction of the energy of the uncentered spectra (bin,).
    """

    topic_spectra: np.ndarray
    basis: np.ndarray
    pixels: np.ndarray
    energy: np.ndarray

    def compute_magnitudes(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the energy-weighted sd of each log gain."""
        centered_basis = self.basis - (self.basis @ self.energy)[:, None]
        return np.sqrt((coefficients @ centered_basis) ** 2 @ self.energy)

    def compute_costs(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the mean log distance to the nearest topic, which is robust to outliers, plus the penalty."""
        cosine = (self._apply_gains(coefficients) @ self.pixels.T).max(1).clip(0)
        penalty = MAGNITUDE_PENALTY * self.compute_magnitudes(coefficients)
        return np.log(1 + 1e-6 - cosine**2).mean(1) / 2 + penalty

    def minimize(self, coefficients: np.ndarray, degree: int, step_count: int) -> np.ndarray:
        """Take Gauss-Newton steps in the terms up to `degree`, with each pixel's a and b projected out."""
        basis = self.basis[:degree]
        coefficients = coefficients.copy()
        ridge = RIDGE_PENALTY * np.arange(1, len(basis) + 1) ** 2
        for _ in range(step_count):
            topics = self._apply_gains(coefficients)
            nearest = topics[np.arange(len(coefficients))[:, None], (self.pixels @ topics.mT).argmax(2)]
            centered = _center(nearest)
            cosine = np.einsum("gpb,pb->gp", centered, self.pixels)[..., None].clip(0)
            weight = (len(self.pixels) * (1 + 1e-6 - cosine**2)) ** -0.5
            jacobian = nearest * (cosine * weight)
            scale_projection = (jacobian * centered) @ basis.T
            offset_projection = jacobian @ basis.T / np.sqrt(nearest.shape[2])
            hessian = (basis * (jacobian**2).sum(1)[:, None]) @ basis.T + np.diag(ridge)
            hessian -= scale_projection.mT @ scale_projection + offset_projection.mT @ offset_projection
            negative_gradient = (jacobian * weight * (self.pixels - cosine * centered)).sum(1) @ basis.T
            negative_gradient -= ridge * coefficients[:, :degree]
            step = np.linalg.solve(hessian, negative_gradient[..., None])[..., 0]
            coefficients[:, :degree] += step.clip(-0.5, 0.5)
        return coefficients

    def _apply_gains(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the topic spectra under each gain (gain, topic, bin), scaled to unit length once centered."""
        gains = np.exp(coefficients @ self.basis)
        spectra = self.topic_spectra
        squared_norms = gains**2 @ spectra.T**2 - (gains @ spectra.T) ** 2 / gains.shape[1]
        return gains[:, None] * spectra * squared_norms.clip(1e-8)[..., None] ** -0.5


def _center(spectra: np.ndarray) -> np.ndarray:
    return spectra - spectra.mean(-1, keepdims=True)
