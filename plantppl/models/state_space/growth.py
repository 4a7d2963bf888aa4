"""The statistics that adapt the structured model to growth: column transforms, running sums and trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import median_abs_deviation

from plantppl.distributions.power_transform import InverseBoxCox
from plantppl.models.columns import forward_fill_with_decay

# A lower power fits small values better, but its errors on held-out seasons grow exponentially with the signal's.
POWERS = (1.0, 0.75, 0.5)
MIN_LOG_LIKELIHOOD_GAIN = 3.0  # over the identity
OFFSET_FRACTION = 0.02  # of the mean
LOGARITHM_OFFSET_FRACTION = 0.001  # for a column without zeros
LIMIT_FACTOR = 2.0  # on the largest training value
MAX_PILOT_DEGREE = 4
MAX_PILOT_SCORE = 6.0
MAX_TRIALS = 64
START_DECIMALS = 6


@dataclass(frozen=True)
class GrowthStatistics:
    """The part of the fitted state that only the structured architecture has.

    Attributes:
        transforms: For each transformed target or sensor: the mean and sd of its signal, then the arguments of
            `InverseBoxCox`.
        non_negative: The targets without a negative training label. Their estimates and bounds are at least 0.
        sum_gains: For each driver input, the factor that standardizes its running sum over a typical season.
        trial_starts: The first date of each training trial, in steps since the first training date.
    """

    transforms: dict[str, list[float]]
    non_negative: list[str]
    sum_gains: list[float]
    trial_starts: list[float]


def select_power(labels: np.ndarray) -> float:
    """Return the one of `POWERS` with the highest profile likelihood, for a polynomial of age with AR(1) errors.

    `labels` is (series, step), non-negative, and NaN where missing.
    """
    series, ages = np.nonzero(~np.isnan(labels))
    values = labels[series, ages]
    degree = min(MAX_PILOT_DEGREE, len(np.unique(ages)) - 1, len(values) // 4)
    design = np.polynomial.legendre.legvander(2 * ages / max(int(ages.max()), 1) - 1, degree)

    def compute_residuals(signal: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return signal - design @ np.linalg.lstsq(design[rows], signal[rows])[0]

    # One mistyped label would decide the power.
    residuals = compute_residuals(np.sqrt(values), np.ones(len(values), bool))
    deviations = abs(residuals - np.median(residuals))
    rows = deviations <= MAX_PILOT_SCORE * median_abs_deviation(residuals, scale="normal")
    if np.ptp(values[rows]) == 0:
        return 1.0
    shifted = values / values[rows].mean() + OFFSET_FRACTION

    def compute_log_likelihood(power: float) -> float:
        errors = compute_residuals(shifted**power / power, rows)[rows]
        previous = np.roll(errors, 1) * (np.diff(series[rows], prepend=-1) == 0)
        innovations = errors - previous * (errors @ previous) / (previous @ previous + 1e-12)
        variance = np.mean(innovations**2) + 1e-12
        log_jacobian = (power - 1) * np.log(shifted[rows]).sum()
        return log_jacobian - rows.sum() * np.log(variance) / 2 + MIN_LOG_LIKELIHOOD_GAIN * (power == 1)

    return max(POWERS, key=compute_log_likelihood)


def fit_transforms(
    labels: Mapping[str, np.ndarray], powers: Mapping[str, float], sensors: Mapping[str, np.ndarray]
) -> dict[str, list[float]]:
    """Return `GrowthStatistics.transforms` for the targets in `powers`. All arrays are (series, step).

    Non-negative sensors take the targets' lowest power, so one that is proportional to a target stays linear in it.
    """
    powers = {name: power for name, power in powers.items() if power < 1}
    if not powers:
        return {}
    is_labeled = ~np.isnan([labels[name] for name in powers]).all(0)
    transforms = {
        name: _fit_transform(labels[name], power, float(np.nanmean(labels[name])))
        for name, power in powers.items()
        if np.nanmax(labels[name]) > np.nanmin(labels[name])
    }
    for name, values in sensors.items():
        readings = values[~np.isnan(values)]
        if readings.size and 0 <= readings.min() < readings.max():
            filled, weights = forward_fill_with_decay(values, 1.0)
            center = np.where(weights > 0, filled, readings.mean())[is_labeled].mean() or readings.mean()
            transforms[name] = _fit_transform(values, min(powers.values()), float(center))
    return transforms


def compute_sum_gains(
    inputs: Sequence[np.ndarray], is_labeled: np.ndarray, season_length: int
) -> list[float]:
    """Return `GrowthStatistics.sum_gains` for the standardized `inputs`, each (series, step, feature)."""
    gains = []
    for values in inputs:
        input_rms = np.sqrt(np.mean(values**2, (0, 1))).clip(max=1)
        sum_rms = np.sqrt(np.mean((values.cumsum(1)[is_labeled] / season_length) ** 2, 0))
        # The sum of white noise has the largest gain. A smaller sum is a coincidence of the training data.
        gains += (input_rms / np.maximum(sum_rms, input_rms / (2 * season_length) ** 0.5 + 1e-12)).tolist()
    return gains


def select_trial_starts(first_dates: np.ndarray, is_labeled: np.ndarray) -> list[float]:
    """Return the distinct `first_dates` (series,) that have the most labels."""
    starts, counts = np.unique(first_dates.round(START_DECIMALS)[is_labeled.nonzero()[0]], return_counts=True)
    return sorted(starts[np.argsort(-counts, stable=True)[:MAX_TRIALS]].tolist())


def _fit_transform(values: np.ndarray, power: float, center: float) -> list[float]:
    values = values[~np.isnan(values)]
    offset_fraction = LOGARITHM_OFFSET_FRACTION if power == 0 and values.min() > 0 else OFFSET_FRACTION
    arguments = [power, offset_fraction * center, center, LIMIT_FACTOR * float(values.max())]
    signal = InverseBoxCox(*arguments).inv(torch.from_numpy(values)).numpy()
    return [float(signal.mean()), float(signal.std()), *arguments]
