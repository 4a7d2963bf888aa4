"""The age of each series, in steps, at its first row in new data."""

import numpy as np
import xarray as xr

from plantppl.errors import InputError
from plantppl.models.state_space.state import StateSpaceState
from plantppl.timeseries.grid import get_day_numbers
from plantppl.timeseries.time_axis import to_day_numbers, to_naive_times, wrap_to_half_year

# Both are fractions of the length of a typical training series.
MIN_FULL_SEASON_FRACTION = 0.8  # a shorter series is a fragment of a season
MAX_START_OFFSET_FRACTION = 0.2  # between a fragment's first day and the nearest first day in training
TIME_TOLERANCE = 1e-6


def get_training_spans(steps: xr.Dataset, state: StateSpaceState) -> np.ndarray:
    """Return (2, series): each series' first and last day number in training, or NaN for a new name."""
    return np.array([state.series_spans.get(str(name), [np.nan] * 2) for name in steps["series"].values]).T


def is_in_training_span(steps: xr.Dataset, state: StateSpaceState) -> np.ndarray:
    """Return (series, step), true on the dates that a series with that name and date of age 0 had in training."""
    days = get_day_numbers(steps)
    first_day, last_day = get_training_spans(steps, state)[..., None]
    return (abs(days[:, :1] - first_day) <= TIME_TOLERANCE) & (days <= last_day + TIME_TOLERANCE)


def compute_initial_ages(steps: xr.Dataset, state: StateSpaceState) -> np.ndarray:
    """Return each series' age at its first step. It is 0 unless the series continues a training series.

    Raises:
        InputError: If a fragment of a season under a training series' name could be either a young crop or an old one.
    """
    days = get_day_numbers(steps)
    first_day = days[:, 0]
    step_length = state.step_length
    origin_day, last_training_day = get_training_spans(steps, state)
    is_continuation = first_day < last_training_day + 1.5 * step_length
    begins_at_start = np.zeros(len(days), bool)
    if "start" in steps.coords and steps["start"].dims == ("series",):
        start_day = to_day_numbers(to_naive_times(steps["start"]))
        # A later start under a training series' name is a new crop.
        origin_day = np.where(start_day >= origin_day + step_length, start_day, origin_day)
        is_continuation = is_continuation | (start_day <= last_training_day)
        begins_at_start = abs(first_day - start_day) < step_length

    is_short = (~np.isnan(days)).sum(1) < MIN_FULL_SEASON_FRACTION * state.typical_step_count
    is_fragment = ~is_continuation & ~begins_at_start & is_short & ~np.isnan(last_training_day)
    for index in np.flatnonzero(is_fragment)[np.unique(first_day[is_fragment], return_index=True)[1]]:
        offsets = first_day[index] - np.array([span[0] for span in state.series_spans.values()])
        offsets = wrap_to_half_year(offsets) if state.is_dated else offsets
        if abs(offsets).min() > MAX_START_OFFSET_FRACTION * state.typical_step_count * step_length:
            raise InputError(
                f"Series '{steps['series'].values[index]}' has the name of a training series and resumes after a "
                "gap, so its age is unclear. Include its earlier rows, or set its start with "
                "read_series(start=) or --series-start."
            )
    ages = np.where(is_continuation, (first_day - origin_day) / step_length, 0)
    return np.nan_to_num(ages.clip(min=0).round()).astype(int)
