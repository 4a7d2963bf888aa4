"""The control window: the steps on which the driver is a decision variable."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from plantppl.decide import forecasting
from plantppl.decide.forecasting import Drivers
from plantppl.errors import InputError
from plantppl.models.columns import ColumnEncoder, check_time_axis
from plantppl.models.state_space import StateSpace
from plantppl.models.state_space.preprocessing import read_numeric_column
from plantppl.names import find_name, resolve_name
from plantppl.timeseries.grid import GRID_DIMS, get_day_numbers, to_step_grid

MAX_WINDOW_STEPS = 2000
TIME_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ControlWindow:
    """Series, and the steps of each that are controlled.

    Attributes:
        steps: The data. From the first controlled step, the sensors and targets are NaN and the controlled
            driver is at its training mean.
        period: (series, step), the number of steps since the window's start, or -1 outside the window.
        final_step: (series,), the step at which the goal is evaluated.
        first_day: The day number of period 0, or None if it differs between series.
    """

    steps: xr.Dataset
    period: np.ndarray
    final_step: np.ndarray
    first_day: float | None

    @property
    def period_count(self) -> int:
        return int(self.period.max()) + 1

    @property
    def is_controlled(self) -> np.ndarray:
        """(series, step), true inside the window."""
        return self.period >= 0


def get_controlled_column(model: StateSpace, driver: str) -> ColumnEncoder:
    """Return the column of `driver`, or raise `InputError` if it is categorical or was constant in training."""
    (name,) = model.encoding.resolve_driver_names([driver])
    column = next(column for column in model.fitted_state.drivers if column.name == name)
    if column.categories:
        raise InputError(f"'{name}' holds categories, not amounts. Compare them with pp.contrast.")
    if column.high - column.low <= 1e-9 * abs(column.mean):
        raise InputError(
            f"'{name}' never varied in training, so the model has no estimate of its effect. "
            "Fit to a trial in which it differs between series."
        )
    return column


def build_future_window(
    model: StateSpace, data: xr.Dataset, column: ColumnEncoder, drivers: Drivers, start: Any, date: Any
) -> ControlWindow:
    """Return the window from `start` to `date`, for the series that are growing then.

    By default it starts after the last value of any sensor, any target, or the controlled `column`.
    """
    steps = to_step_grid(data)
    check_time_axis(steps, model.fitted_state.time_axis)
    step_length, is_dated = model.fitted_state.step_length, model.fitted_state.is_dated
    days = get_day_numbers(steps)
    if start is None:
        outcomes = _read_outcome_columns(model, steps, column)
        is_observed = np.any([~np.isnan(values) for values in outcomes.values()], 0)
        first_day = days[is_observed].max() + step_length if is_observed.any() else np.nanmin(days)
    else:
        first_day = forecasting.parse_day_number(start, is_dated, "start")
    final_day = forecasting.parse_day_number(date, is_dated, "date")
    first_text, final_text = (forecasting.format_day_number(day, is_dated) for day in (first_day, final_day))
    span_text = f"from {first_text} to {final_text}"
    if final_day < first_day:
        raise InputError(f"There are no steps to plan {span_text}. Pass a later date, or an earlier start.")
    if final_day - first_day > MAX_WINDOW_STEPS * step_length:
        raise InputError(f"There are more than {MAX_WINDOW_STEPS} steps {span_text}. Pass an earlier date.")

    max_gap = step_length * model.pair.layout.half_lives[-1]
    is_growing = (forecasting.get_last_days(steps) >= first_day - max_gap) & (days[:, 0] <= final_day)
    if not is_growing.any():
        raise InputError(f"No series is growing {span_text}. Check date and start.")
    if not is_growing.all():
        excluded_names = steps["series"].values[~is_growing]
        warnings.warn(
            f"Left out {len(excluded_names)} series not growing {span_text}, such as '{excluded_names[0]}'.",
            stacklevel=3,
        )
        steps = steps.isel(series=is_growing)
        if isinstance(drivers, xr.Dataset) and "series" in drivers.dims:
            drivers = drivers.drop_sel(series=excluded_names, errors="ignore")

    horizon = int(
        np.floor((final_day - forecasting.get_last_days(steps).min()) / step_length + TIME_TOLERANCE)
    )
    steps, _ = model.encoding.pad_to_age_zero(
        forecasting.extend_series(model, steps, drivers, max(horizon, 0))
    )
    days = get_day_numbers(steps)
    is_controlled = (days >= first_day - TIME_TOLERANCE) & (days <= final_day + TIME_TOLERANCE)
    if not is_controlled.any(1).all():
        raise InputError(f"No step of the data begins {span_text}. Pass a later date.")
    first_day = days[is_controlled].min()
    period = np.where(is_controlled, np.floor((days - first_day) / step_length + TIME_TOLERANCE), -1)
    return _build_window(model, steps, column, period, first_day)


def build_full_window(model: StateSpace, data: xr.Dataset, column: ColumnEncoder) -> ControlWindow:
    """Return the window that covers every step of each series."""
    steps, initial_ages = model.encoding.pad_to_age_zero(to_step_grid(data))
    period = (np.arange(steps.sizes["step"]) - initial_ages[:, None]).clip(min=-1)
    return _build_window(model, steps, column, np.where(np.isnan(get_day_numbers(steps)), -1, period), None)


def _build_window(
    model: StateSpace, steps: xr.Dataset, column: ColumnEncoder, period: np.ndarray, first_day: float | None
) -> ControlWindow:
    """Truncate `steps` at the end of `period`, and mask the outcome columns from its start."""
    final_step = period.argmax(1)
    step_count = final_step.max() + 1
    period = period.astype(int)[:, :step_count]
    steps = steps.isel(step=slice(step_count))
    has_started = np.maximum.accumulate(period >= 0, 1)
    for name, values in _read_outcome_columns(model, steps, column).items():
        fill_value = column.mean if name == column.name else np.nan
        data_name = resolve_name(name, steps.variables)
        steps = steps.assign(
            {data_name: (GRID_DIMS, np.where(has_started, fill_value, values), steps[data_name].attrs)}
        )
    return ControlWindow(steps, period, final_step, first_day)


def _read_outcome_columns(
    model: StateSpace, steps: xr.Dataset, column: ColumnEncoder
) -> dict[str, np.ndarray]:
    """Return the columns that are known only after a step: the controlled driver, the sensors and the targets."""
    targets = [name for name in model.settings["target"] if find_name(name, steps.variables)]
    return {
        name: read_numeric_column(steps, name) for name in [column.name, *model.settings["sensors"], *targets]
    }
