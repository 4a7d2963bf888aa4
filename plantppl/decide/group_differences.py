"""The difference between two groups in each draw, and the sampling error of their replicates.

A group is a DataArray with the dimension `_unit`, and on it the integer coordinates `_replicate` and `_block`.
"""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import stdtrit


class GroupDifference(NamedTuple):
    """A difference in each draw: for the observed units, and with their sampling error added."""

    finite_sample: xr.DataArray
    population: xr.DataArray | None  # None for scenarios, which share their units


def compute_group_difference(
    group: xr.DataArray, reference: xr.DataArray, skipna: bool, rng: np.random.Generator
) -> GroupDifference:
    """Return `group` minus `reference`, with the error of a paired t test if they share blocks, or else Welch's."""
    if _is_paired(group["_block"].values, reference["_block"].values):
        group_blocks, reference_blocks = (
            units.groupby("_block").mean(skipna=skipna) for units in (group, reference)
        )
        block_differences = group_blocks - reference_blocks
        difference = block_differences.mean("_block", skipna=skipna)
        variance, degrees_of_freedom = _estimate_variance_of_mean(block_differences - difference, "_block")
    else:
        means, variances, satterthwaite_terms = [], [], []
        for units in (group, reference):
            means.append(units.mean("_unit", skipna=skipna))
            residuals = units.groupby("_replicate").mean(skipna=skipna) - means[-1]
            variance, degrees_of_freedom = _estimate_variance_of_mean(residuals, "_replicate")
            variances.append(variance)
            satterthwaite_terms.append(variance**2 / degrees_of_freedom)
        difference, variance = means[0] - means[1], variances[0] + variances[1]
        degrees_of_freedom = (variance**2 / (satterthwaite_terms[0] + satterthwaite_terms[1])).fillna(1)

    # Stratified quantile levels, the same at every time, reduce the Monte Carlo noise of the bounds.
    draw_count = difference.sizes["draw"]
    levels = xr.DataArray((rng.permutation(draw_count) + 0.5) / draw_count, dims="draw")
    return GroupDifference(
        difference, difference + variance**0.5 * xr.apply_ufunc(stdtrit, degrees_of_freedom, levels)
    )


def _is_paired(group_blocks: np.ndarray, reference_blocks: np.ndarray) -> bool:
    """Return whether two groups share at least 2 blocks, and more than half of those of one group."""
    shared_count = len(np.intersect1d(group_blocks, reference_blocks))
    return shared_count >= 2 and 2 * shared_count > min(len(set(group_blocks)), len(set(reference_blocks)))


def _estimate_variance_of_mean(residuals: xr.DataArray, dim: str) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the variance of a mean over `dim`, which is NaN for a single value, and its degrees of freedom."""
    count = residuals.count(dim)
    degrees_of_freedom = (count - 1).clip(min=1)
    return (residuals**2).sum(dim) / degrees_of_freedom / count.where(count > 1), degrees_of_freedom
