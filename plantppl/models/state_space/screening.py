"""Detection of mistyped labels, and of columns that are in other units than in training."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

from plantppl.errors import InputError
from plantppl.models.columns import ColumnEncoder

MAX_SCORE = 6.0  # in robust sds
MAX_LISTED_OUTLIERS = 10
MIN_TRAINING_SCALE = 0.3
NEIGHBOR_COUNT = 9
NEIGHBOR_FRACTION = 1 / 3  # an adjacent label with this fraction of a label's score confirms it
MEDIAN_ABSOLUTE_SCORE = ndtri(0.75)

MIN_UNIT_SAMPLE_SIZE = 3
MIN_OUTSIDE_FRACTION = 0.9
MIN_UNIT_FACTOR = 3.0  # beyond the training range
MIN_SEASON_FACTOR = 5.0  # between the training mean and the maximum of a whole season
TEMPERATURE_CONVERSIONS = ((1.8, 32.0), (1 / 1.8, -32 / 1.8), (1.0, 273.15), (1.0, -273.15))


def detect_outliers(
    scores: np.ndarray,
    trials: np.ndarray,
    smooth: bool,
    is_training: bool,
    effect_levels: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """Return the mask of the labels that disagree with the model, with their series and with their trial.

    Args:
        scores: (series, step), each label's residual from the estimate without labels, over its predictive sd.
        trials: (series,), equal for the series of one trial.
        smooth: Whether the next label of a series can confirm a label, as the previous one can.
        is_training: Whether the model was fitted to these labels, so that an outlier inflated the sd.
        effect_levels: For each effect, each series' level code, or -1. `scores` omit the effects, so the other labels
            of a level on the same step can confirm a label, as for a dwarf genotype.
    """
    series, step = np.nonzero(~np.isnan(scores))
    labels = pd.DataFrame({"series": series, "step": step, "score": scores[series, step]})
    min_scale = 1.0
    if is_training:
        min_scale = max(MIN_TRAINING_SCALE, labels["score"].abs().median() / MEDIAN_ABSOLUTE_SCORE)
    is_candidate = labels["score"].abs() > MAX_SCORE * min_scale
    for shift in (1, -1) if smooth else (1,):
        is_candidate &= ~(
            labels.groupby("series")["score"].shift(shift) / labels["score"] > NEIGHBOR_FRACTION
        )

    is_outlier = np.zeros(scores.shape, bool)
    magnitudes = labels["score"].abs().to_numpy()
    for index in np.flatnonzero(is_candidate):
        is_neighbor = (trials[series] == trials[series[index]]) & (step <= step[index])
        is_neighbor[index] = False
        is_simultaneous = is_neighbor & (step == step[index])
        replicate_scores = (
            labels["score"][is_simultaneous & (codes[series] == codes[series[index]])]
            for codes in effect_levels
            if codes[series[index]] >= 0
        )
        if any((values / labels["score"][index]).median() > NEIGHBOR_FRACTION for values in replicate_scores):
            continue
        oldest_step = np.sort(step[is_neighbor])[-NEIGHBOR_COUNT:].min(initial=step[index])
        recent = magnitudes[is_neighbor & (step >= oldest_step)]
        scale = np.median(recent) / MEDIAN_ABSOLUTE_SCORE if recent.size else 0.0
        is_outlier[series[index], step[index]] = magnitudes[index] > MAX_SCORE * scale
    return is_outlier


def warn_about_outliers(labels: pd.DataFrame) -> None:
    """Warn with a list of the excluded `labels`, which have the columns of `StateSpace.list_outliers`."""
    listing = "; ".join(
        f"{target} = {value:g} in '{series}' at {time}"
        for target, series, time, value in labels.astype({"time": str}).head(MAX_LISTED_OUTLIERS).to_numpy()
    )
    warnings.warn(f"Excluded {len(labels)} label(s) as outliers: {listing}.", stacklevel=2)


def check_units(column: ColumnEncoder, values: np.ndarray, is_new_season: bool) -> None:
    """Raise `InputError` if one trial's `values` of a numeric column look like the training values in other units.

    `is_new_season` says that they cover a whole season that was not in training, so they should reach the mean.
    """
    values = values[~np.isnan(values) & (values != 0)]  # 0 is the same in most units
    if values.size < MIN_UNIT_SAMPLE_SIZE or column.low == column.high == 0:
        return
    median = float(np.median(values))
    is_outside = np.mean((values < column.low) | (values > column.high)) >= MIN_OUTSIDE_FRACTION
    min_magnitude = max(column.low, -column.high, 0)
    max_magnitude = max(column.high, -column.low)
    is_rescaled = not min_magnitude / MIN_UNIT_FACTOR <= abs(median) <= max_magnitude * MIN_UNIT_FACTOR
    is_converted = max(column.low - median, median - column.high) > (column.high - column.low) / 2 and any(
        abs(factor * median + shift - column.mean) < 1.5 * column.sd
        for factor, shift in TEMPERATURE_CONVERSIONS
    )
    is_shrunk = (
        is_new_season and np.ptp(values) > 0 and abs(values).max() < abs(column.mean) / MIN_SEASON_FACTOR
    )
    if (is_outside and (is_rescaled or is_converted)) or is_shrunk:
        raise InputError(
            f"'{column.name}' ranges from {values.min():.4g} to {values.max():.4g}, but in training it ranged from "
            f"{column.low:.4g} to {column.high:.4g}. Convert it to the units of training, or fit a model to data "
            "that covers these values."
        )
