"""Splitting data into folds, by group or forward in time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.models.columns import get_series_labels
from plantppl.timeseries.grid import to_step_grid

MAX_LEAVE_ONE_OUT_GROUPS = 12
DEFAULT_FOLD_COUNT = 5

type FitFunction = Callable[[Any], Any]


def split_groups(labels: Any, folds: int | None = None) -> list[np.ndarray]:
    """Return a boolean held-out mask over `labels` for each fold. Sorted groups are assigned round-robin."""
    codes, names = pd.factorize(np.asarray(labels), sort=True)
    if (codes < 0).any():
        raise InputError("The groups column has empty cells. Give every series, cube or image a group.")
    if len(names) < 2:
        raise InputError(f"Holding out groups needs at least two, and the data has {len(names)}.")
    if folds is None:
        folds = len(names) if len(names) <= MAX_LEAVE_ONE_OUT_GROUPS else DEFAULT_FOLD_COUNT
    if not 2 <= folds <= len(names):
        raise InputError(f"folds must be from 2 to the number of groups ({len(names)}), not {folds}.")
    return [codes % folds == fold for fold in range(folds)]


def get_series_groups(data: xr.Dataset, column: str | None) -> np.ndarray:
    """Return the group of each series: its value in `column`, or by default its name."""
    return get_series_labels(to_step_grid(data), column or "series").values


def select_later_half(times: np.ndarray) -> np.ndarray:
    """Return the later half of the distinct `times` at which something was measured."""
    unique_times = np.unique(times)
    if len(unique_times) < 2:
        raise InputError("Going forward in time needs measurements on at least two dates.")
    return unique_times[len(unique_times) // 2 :]


def split_later_half(days: np.ndarray, max_count: int) -> list[tuple[float, float]]:
    """Split the later half of `days` into at most `max_count` consecutive ranges, as (first, last)."""
    later_times = select_later_half(days)
    return [(run[0], run[-1]) for run in np.array_split(later_times, min(len(later_times), max_count))]
