"""The diseased share of each leaf, with draws that account for misclassified pixels.

Each plant pixel is in one stratum:

    0 to 2  predicted healthy, with 0, 1 or 2 ambiguities
    3 to 5  predicted diseased, with 0, 1 or 2 ambiguities
    6, 7    on the boundary of an estimated plant region, predicted healthy or diseased
    8       a hole of background inside that region

The ambiguities are a score near the threshold, and a neighbor with the other prediction. Strata 0 to 5 are the
interior. Each has a misclassification rate, learned from labeled pixels if there are any, and each leaf is biased
toward one kind of error. Strata 6 to 8 occur only without a user's mask: an unknown fraction of the boundary is
not plant, and an unknown fraction of the holes is dead tissue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import expit, logit

from plantppl.models.topics.disease.classes import BACKGROUND

AMBIGUITY_LEVELS = 3
CONFIDENT_LESION_STRATUM = AMBIGUITY_LEVELS
INTERIOR_STRATUM_COUNT = 2 * AMBIGUITY_LEVELS
HOLE_STRATUM = INTERIOR_STRATUM_COUNT + 2
STRATUM_COUNT = HOLE_STRATUM + 1
IS_DISEASED_STRATUM = np.array([False] * AMBIGUITY_LEVELS + [True] * AMBIGUITY_LEVELS + [False, True, False])
PRIOR_ERROR_RATES = np.tile([0.002, 0.1, 0.3], 2)
PRIOR_PSEUDOCOUNTS = np.tile([20.0, 5.0, 5.0], 2)
PRIOR_MIXING_WEIGHT = 0.15  # the labeled leaves also trained the topics, so new leaves have more errors
LEAF_BIAS_SCALE = 1.1  # of a leaf's log odds of an error; chosen on simulated leaves
MIN_BANDS_FOR_LOW_THRESHOLD = 12
DISEASE_FREE_PROBABILITY = 0.25
MAX_EFFECTIVE_PIXELS = 200  # per cube and stratum, because the errors of neighboring pixels are correlated


def get_default_threshold(band_count: int, has_images: bool) -> float:
    """Return 0.25, which counts a lesion's mixed edge; or 0.5 for tables, and where 0.25 is one or two words."""
    return 0.25 if has_images and band_count >= MIN_BANDS_FOR_LOW_THRESHOLD else 0.5


@dataclass(frozen=True)
class DiseaseRule:
    """Classifies pixels as healthy, diseased or background from their class weights.

    Attributes:
        is_diseased: Whether each class is diseased (class,).
        is_background: Whether each class is the background (class,).
        threshold: The summed weight of the diseased classes above which a pixel is diseased.
    """

    is_diseased: np.ndarray
    is_background: np.ndarray
    threshold: float

    @classmethod
    def from_classes(cls, classes: Sequence[str], diseased: Sequence[str], threshold: float) -> Self:
        is_background = np.array([name.lower() == BACKGROUND for name in classes])
        return cls(np.isin(classes, diseased), is_background, threshold)

    def compute_score(self, class_weights: Any) -> Any:
        """Sum `class_weights` (..., class) over the diseased classes, NaN off the plant. Dask stays lazy."""
        is_plant = (class_weights * self.is_background).sum(-1) <= 0.5
        return np.where(is_plant, (class_weights * self.is_diseased).sum(-1), np.nan)

    def assign_classes(self, class_weights: Any) -> Any:
        """Return the index (...) of the largest class that agrees with `compute_score`. Dask stays lazy."""
        score = self.compute_score(class_weights)[..., None]
        is_allowed = np.where(
            np.isnan(score),
            self.is_background,
            ((score > self.threshold) == self.is_diseased) & ~self.is_background,
        )
        return (class_weights + 2 * is_allowed).argmax(-1)

    def assign_strata(self, class_weights: np.ndarray, is_image: bool, has_user_mask: bool) -> np.ndarray:
        """Return the stratum (row, column) for `class_weights` (row, column, class), or -1 off the plant."""
        from scipy.ndimage import binary_dilation, binary_fill_holes

        score = self.compute_score(class_weights)
        predicted = np.where(np.isnan(score), -1, score > self.threshold)
        is_plant = predicted >= 0
        is_near_threshold = (score > self.threshold / 4) & (score < (1 + self.threshold) / 2)
        is_lesion_edge = np.zeros(score.shape, bool)
        if is_image:
            is_lesion = predicted == 1
            is_lesion_edge = np.where(is_lesion, binary_dilation(~is_lesion), binary_dilation(is_lesion))
        strata = np.where(is_plant, predicted * AMBIGUITY_LEVELS + is_near_threshold + is_lesion_edge, -1)
        if is_image and not has_user_mask and not is_plant.all():
            plant_region = binary_fill_holes(is_plant)
            is_boundary = binary_dilation(~plant_region, np.ones((3, 3))) & is_plant
            strata = np.where(is_boundary, INTERIOR_STRATUM_COUNT + predicted, strata)
            strata[plant_region & ~is_plant & np.isfinite(class_weights).all(-1)] = HOLE_STRATUM
        return strata


def count_strata(strata: np.ndarray) -> np.ndarray:
    """Return the number of pixels in each stratum."""
    return np.bincount(strata[strata >= 0], minlength=STRATUM_COUNT)


def count_errors(strata: np.ndarray, is_truly_diseased: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the effective counts of errors and of correct predictions (2, interior stratum) for one cube.

    The arguments have one value for each labeled pixel.
    """
    is_error = IS_DISEASED_STRATUM[strata] != is_truly_diseased
    is_interior = (strata >= 0) & (strata < INTERIOR_STRATUM_COUNT)
    weighted_counts = np.stack(
        [
            np.bincount(strata[is_selected], weights[is_selected], INTERIOR_STRATUM_COUNT)
            for is_selected in (is_interior & is_error, is_interior & ~is_error)
        ]
    )
    effective_sizes = count_strata(strata)[:INTERIOR_STRATUM_COUNT].clip(max=MAX_EFFECTIVE_PIXELS)
    return weighted_counts / weighted_counts.sum(0).clip(1e-30) * effective_sizes


def sample_diseased_shares(
    counts: np.ndarray, leaf_indices: np.ndarray, error_counts: np.ndarray | None, draws: int, seed: int
) -> np.ndarray:
    """Sample the diseased shares of all cubes jointly. Cubes of the same leaf have the same error rates.

    Args:
        counts: The number of pixels (cube, stratum).
        leaf_indices: The leaf of each cube (cube,), from 0.
        error_counts: From `count_errors`, or None to use only the prior.
        draws: The number of draws.
        seed: The random seed.

    Returns:
        The shares (draw, cube), NaN for a cube without pixels.
    """
    rng = np.random.default_rng(seed)
    order = np.lexsort((*counts.T, leaf_indices))  # makes the result independent of the order of the cubes
    counts, leaf_indices = counts[order], leaf_indices[order]
    leaf_count = leaf_indices.max() + 1
    interior_counts, exterior_counts = np.hsplit(counts, [INTERIOR_STRATUM_COUNT])
    is_diseased = IS_DISEASED_STRATUM[:INTERIOR_STRATUM_COUNT]

    errors, successes = np.zeros((2, INTERIOR_STRATUM_COUNT)) if error_counts is None else error_counts
    shared_rates = rng.beta(
        errors + PRIOR_PSEUDOCOUNTS * PRIOR_ERROR_RATES,
        successes + PRIOR_PSEUDOCOUNTS * (1 - PRIOR_ERROR_RATES),
        (draws, 1, INTERIOR_STRATUM_COUNT),
    )
    shared_rates = (1 - PRIOR_MIXING_WEIGHT) * shared_rates + PRIOR_MIXING_WEIGHT * PRIOR_ERROR_RATES
    # A leaf's pigments shift all its lesion edges one way: more false negatives mean fewer false positives.
    leaf_bias = LEAF_BIAS_SCALE * rng.standard_t(3, (draws, leaf_count, 1))
    leaf_rates = expit(logit(shared_rates) + np.where(is_diseased, -leaf_bias, leaf_bias))
    misclassified = rng.binomial(interior_counts, leaf_rates[:, leaf_indices])
    diseased_counts = np.where(is_diseased, interior_counts - misclassified, misclassified).sum(-1)

    # The plant fraction of the boundary and of the holes is the same for every leaf, and often near 0 or 1.
    plant_fractions = rng.beta(0.3, 0.3, (draws, 1, STRATUM_COUNT - INTERIOR_STRATUM_COUNT))
    exterior_plant = rng.binomial(exterior_counts, plant_fractions)
    plant_counts = interior_counts.sum(1) + exterior_plant.sum(-1)
    shares = (diseased_counts + exterior_plant[..., 1:].sum(-1)) / plant_counts.clip(1)

    # The error rates are never zero, but a leaf without a confident lesion pixel can be free of disease.
    leaf_uniforms = rng.random((draws, leaf_count))[:, leaf_indices]
    is_disease_free = (counts[:, CONFIDENT_LESION_STRATUM] == 0) & (leaf_uniforms < DISEASE_FREE_PROBABILITY)
    return np.where(counts.any(1), shares * ~is_disease_free, np.nan)[:, order.argsort()]


def sample_naming_errors(
    topic_shares: np.ndarray, probability: np.ndarray, diseased_draws: np.ndarray, draws: int, seed: int
) -> np.ndarray:
    """Sample the change of each share (draw, cube) if other topics than the most probable ones are diseased.

    `topic_shares` is (cube, topic), `probability` is (topic,), and `diseased_draws` is (posterior draw, topic).
    """
    indices = np.random.default_rng([seed, 1]).integers(len(diseased_draws), size=draws)
    return (diseased_draws[indices] - (probability > 0.5).astype(float)) @ topic_shares.T


def compute_diseased_shares(counts: np.ndarray) -> np.ndarray:
    """Return each cube's fraction of plant pixels that are predicted diseased, from `counts` (cube, stratum)."""
    plant_counts = np.where(counts.any(1), counts[:, :HOLE_STRATUM].sum(1), np.nan)
    return counts[:, IS_DISEASED_STRATUM].sum(1) / plant_counts


def add_interval(estimate: xr.DataArray, samples: xr.DataArray, interval: float) -> dict[str, xr.DataArray]:
    """Return `estimate` and its `_lower` and `_upper` bounds: quantiles of `samples`, widened to contain it."""
    lower, upper = np.quantile(
        samples.transpose("draw", *estimate.dims), [(1 - interval) / 2, (1 + interval) / 2], axis=0
    )
    name = str(estimate.name)
    return {
        name: estimate,
        f"{name}_lower": estimate.clip(max=lower),
        f"{name}_upper": estimate.clip(min=upper),
    }
