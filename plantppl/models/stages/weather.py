"""Weather for gaps and for the days after a series ends: interpolated, forecast or historical."""

import math

import numpy as np
import xarray as xr

from plantppl.errors import InputError
from plantppl.models.columns import check_time_axis
from plantppl.models.stages.seasons import SeasonCalendar
from plantppl.models.subsets import select_evenly_spaced
from plantppl.names import find_name
from plantppl.timeseries.extension import extend_with_drivers
from plantppl.timeseries.grid import to_step_grid
from plantppl.timeseries.time_axis import DAYS_PER_YEAR

MAX_INTERPOLATED_GAP_DAYS = (
    7.0  # up to this length, adjacent readings predict a gap better than other years do
)
MAX_HISTORICAL_SEASONS = 30
MAX_HISTORICAL_VALUES = 2**22  # seasons x steps, per column


def split_year_and_step(calendar: SeasonCalendar, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the year and the step of the year of `days` (series, step). Years begin at `calendar.origin_day`."""
    if not calendar.has_dates:
        elapsed_days = np.nan_to_num(days - (calendar.origin_day if calendar.is_shared else days[:, :1]))
        return np.zeros(days.shape, int), np.round(elapsed_days / calendar.step_days).astype(int).clip(min=0)
    year, day_of_year = np.divmod(np.nan_to_num(days - calendar.origin_day) + 0.5, DAYS_PER_YEAR)
    last_step = int(DAYS_PER_YEAR / calendar.step_days) - 1
    return year.astype(int), (day_of_year / calendar.step_days).astype(int).clip(max=last_step)


def build_historical_weather(
    calendar: SeasonCalendar, days: np.ndarray, weather: np.ndarray
) -> tuple[np.ndarray, int]:
    """Arrange the distinct seasons of `weather` by step of the year.

    Args:
        calendar: Defines the year and the step.
        days: Day numbers, (series, step).
        weather: Shape (series, step, column), NaN where missing.

    Returns:
        The weather (season, step of year, column), and the number of years that it spans. The gaps of a season are
        filled from other seasons. Steps that no season covers are NaN, and the last step always is.
    """
    year, step_of_year = split_year_and_step(calendar, days)
    is_observed = np.isfinite(weather).all(-1) & np.isfinite(days)
    step_count = int(step_of_year[is_observed].max(initial=0)) + 2
    max_seasons = int(np.clip(MAX_HISTORICAL_VALUES // step_count, 1, MAX_HISTORICAL_SEASONS))
    row_by_season = {}
    for row in range(len(days)):
        for season_year in np.unique(year[row, is_observed[row]]):
            season_mask = is_observed[row] & (year[row] == season_year)
            first_step = int(step_of_year[row, season_mask][0])
            # Rounded, so that the selection of seasons depends on neither the units nor the order of the series.
            checksum = round(float(weather[row, season_mask].sum()), 4)
            row_by_season[int(season_year), first_step, int(season_mask.sum()), checksum] = row
    season_keys = sorted(row_by_season)
    season_keys = [season_keys[index] for index in select_evenly_spaced(len(season_keys), max_seasons)]

    historical_weather = np.full((max(len(season_keys), 1), step_count, weather.shape[-1]), np.nan)
    for season_index, key in enumerate(season_keys):
        row = row_by_season[key]
        season_mask = is_observed[row] & (year[row] == key[0])
        historical_weather[season_index, step_of_year[row, season_mask]] = weather[row, season_mask]
    for _ in season_keys[1:]:
        previous_season = np.roll(historical_weather, 1, axis=0)
        historical_weather = np.where(np.isnan(historical_weather), previous_season, historical_weather)
    year_count = len({key[0] for key in season_keys}) if calendar.has_dates else len(season_keys)
    return historical_weather, max(year_count, 1)


def interpolate_gaps(values: np.ndarray, step_days: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Interpolate linearly over the NaNs in `values` (series, step), and extend the first and last observation.

    Returns:
        Three (series, step) arrays: the filled values; the mask of gaps that exceed `MAX_INTERPOLATED_GAP_DAYS` or
        follow the last observation; and the mask of steps more than that many days after the last observation.
    """
    step_count = values.shape[1]
    step_index = np.arange(step_count)
    is_missing = np.isnan(values)
    previous_index = np.maximum.accumulate(np.where(is_missing, -1, step_index), axis=1)
    next_index = np.minimum.accumulate(np.where(is_missing, step_count, step_index)[:, ::-1], axis=1)[:, ::-1]
    previous_value = np.take_along_axis(values, previous_index.clip(0, step_count - 1), 1)
    next_value = np.take_along_axis(values, next_index.clip(0, step_count - 1), 1)
    is_after_end = next_index == step_count
    left = np.where(previous_index < 0, next_value, previous_value)
    right = np.where(is_after_end, previous_value, next_value)
    steps_since_observation = step_index - previous_index
    interpolated = left + (right - left) * steps_since_observation / np.maximum(
        next_index - previous_index, 1
    )

    gap_days = (next_index - previous_index - 1) * step_days
    is_long_gap = is_missing & (is_after_end | (gap_days > MAX_INTERPOLATED_GAP_DAYS))
    is_long_after_end = is_after_end & (steps_since_observation * step_days > MAX_INTERPOLATED_GAP_DAYS)
    return interpolated, is_long_gap, is_long_after_end


def extend_series(
    steps: xr.Dataset,
    weather_names: list[str],
    step_days: float,
    horizon: float | None,
    forecast: xr.Dataset | None,
) -> xr.Dataset:
    """Extend `steps` by `horizon` days, or else to the end of `forecast`, which supplies the weather columns."""
    if horizon is not None and not 0 < horizon < math.inf:
        raise InputError(f"horizon must be a number of days above 0, not {horizon}.")
    if forecast is not None:
        forecast = to_step_grid(forecast)
        check_time_axis(forecast, {"dated": steps["time"].dtype.kind == "M", "step": step_days})
        forecast_names = [match for name in weather_names if (match := find_name(name, forecast.data_vars))]
        if weather_names and not forecast_names:
            raise InputError(
                f"The forecast has none of the model's weather columns: {', '.join(weather_names)}."
            )
        forecast = forecast.drop_vars(set(forecast.data_vars) - set(forecast_names))
    added_step_count = None if horizon is None else math.ceil(horizon / step_days - 1e-6)
    return extend_with_drivers(steps, forecast, added_step_count, step_days)
