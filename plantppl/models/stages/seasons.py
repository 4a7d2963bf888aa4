"""The alignment of series to the season, and the checks that thermal time is summed from the right day."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from plantppl.errors import InputError
from plantppl.timeseries.grid import get_day_numbers, get_step_length
from plantppl.timeseries.time_axis import (
    DAYS_PER_YEAR,
    SECONDS_PER_DAY,
    from_numeric_times,
    to_day_numbers,
    wrap_to_half_year,
)

START_TOLERANCE_DAYS = 31.0
MAX_START_RANGE_DAYS = 150.0  # series that begin further apart share no calendar

# By weather column, a (series, step) mask that is true where the column is observed.
type WeatherMasks = dict[str, np.ndarray]


class SeasonAlignment(NamedTuple):
    """The position of series in the season.

    Attributes:
        growth_mask: (series, step), true from the series' start to its end.
        initial_age: (series,), the steps of development before step 0.
        season_step: (series, step), the steps since the earliest training season began.
    """

    growth_mask: np.ndarray
    initial_age: np.ndarray
    season_step: np.ndarray


@dataclass(frozen=True)
class SeasonCalendar:
    """The time axis and the start days of the training seasons.

    Attributes:
        has_dates: Whether times are dates rather than numbers.
        step_days: The length of a step, in days.
        origin_day: The day on which the earliest season began. With dates, only its day of the year counts.
        start_offsets: The distinct days after `origin_day` on which training series began, in increasing order.
        is_shared: Whether the series share a calendar. Crops that are sown all year do not.
        lead_steps: The steps of development before `origin_day`, if neither weather nor `start` says when the
            series began; otherwise None.
    """

    has_dates: bool
    step_days: float
    origin_day: float
    start_offsets: list[float]
    is_shared: bool
    lead_steps: float | None

    @classmethod
    def from_training_data(cls, steps: xr.Dataset, weather_masks: WeatherMasks) -> Self:
        """Learn the calendar from series on (series, step)."""
        has_dates = steps["time"].dtype.kind == "M"
        step_days = get_step_length(steps)
        declared_starts = _get_declared_starts(steps)
        has_start = ~np.isnan(declared_starts)
        median_step_count = float(np.median(np.isfinite(get_day_numbers(steps)).sum(1)))
        start_days = np.where(has_start, declared_starts, _find_first_weather_days(steps, weather_masks))
        if has_dates:
            # The origin is the first start after the longest part of the year with no start.
            days_of_year = np.sort(start_days % DAYS_PER_YEAR)
            gaps = np.diff(days_of_year, prepend=days_of_year[-1] - DAYS_PER_YEAR)
            origin_day = float(days_of_year[np.argmax(gaps)])
            offsets = (start_days - origin_day + 1e-6) % DAYS_PER_YEAR
            is_shared = bool(offsets.max() <= MAX_START_RANGE_DAYS)
        else:
            origin_day = float(np.sort(start_days)[0])
            offsets = start_days - origin_day
            is_shared = bool(offsets.max() <= max(MAX_START_RANGE_DAYS, median_step_count * step_days))

        # Drop outlying starts, so that a series with truncated weather does not count as a separate season.
        median_offset = np.quantile(offsets, 0.5, method="lower")
        is_typical = abs(_wrap_days(offsets - median_offset, has_dates)) <= START_TOLERANCE_DAYS
        if weather_masks and is_typical.mean() >= 0.75:
            offsets = offsets[is_typical | has_start]
        is_calendar_only = is_shared and not weather_masks and not has_start.any()
        lead_steps = median_step_count / 2 if is_calendar_only else None
        return cls(
            has_dates, step_days, origin_day, np.unique(offsets.round()).tolist(), is_shared, lead_steps
        )

    @property
    def time_axis(self) -> dict[str, Any]:
        """The training time axis, as `check_time_axis` takes it."""
        return {"dated": self.has_dates, "step": self.step_days}

    def align_series(self, steps: xr.Dataset, weather_masks: WeatherMasks) -> SeasonAlignment:
        """Locate each series in the season, or raise `InputError` if its earlier development is unknown."""
        days = get_day_numbers(steps)
        declared_starts = _get_declared_starts(steps)
        first_weather_days = _find_first_weather_days(steps, weather_masks)
        is_late = first_weather_days - declared_starts >= self.step_days * 0.999
        if weather_masks and is_late.any():
            row = int(np.argmax(is_late))
            first_day = first_weather_days[row]
            name = next(
                name for name, mask in weather_masks.items() if days[row, mask[row].argmax()] == first_day
            )
            raise InputError(
                f"'{name}' of the series '{steps['series'].values[row]}' begins on {self._format_day(first_day)}, "
                f"after its start on {self._format_day(declared_starts[row])}, so its development is unknown. "
                "Add the weather since then."
            )
        if self.lead_steps is None and (weather_masks or self.is_shared):
            self._check_inferred_starts(
                steps, np.where(np.isnan(declared_starts), first_weather_days, np.nan)
            )

        if self.is_shared:
            first_season_step = self._compute_days_since_origin(days[:, 0]) / self.step_days
        else:
            first_season_step = np.zeros(len(days))
        if self.lead_steps is None:
            initial_age = np.nan_to_num((days[:, 0] - declared_starts) / self.step_days).clip(min=0)
        else:
            initial_age = first_season_step + self.lead_steps
        growth_mask = np.isfinite(days) & ~(days <= declared_starts[:, None] - self.step_days)
        return SeasonAlignment(
            growth_mask, initial_age, first_season_step[:, None] + np.arange(days.shape[1])
        )

    def _compute_days_since_origin(self, days: np.ndarray) -> np.ndarray:
        """Return the days since `origin_day`, in the year that puts them nearest to the training starts."""
        midpoint = self.start_offsets[-1] / 2
        return _wrap_days(days - self.origin_day - midpoint, self.has_dates) + midpoint

    def _check_inferred_starts(self, steps: xr.Dataset, start_days: np.ndarray) -> None:
        """Raise if one of `start_days` (series,) is far from every training start. NaN is not checked."""
        training_offsets = np.array(self.start_offsets)
        offsets, offset_index = np.unique(start_days - self.origin_day, return_inverse=True)
        distances = np.array(
            [abs(_wrap_days(offset - training_offsets, self.has_dates)).min() for offset in offsets]
        )[offset_index]
        if (distances > START_TOLERANCE_DAYS + 0.5).any():
            row = int(np.nanargmax(distances))
            raise InputError(
                f"The series '{steps['series'].values[row]}' begins on {self._format_day(start_days[row])}, "
                f"{distances[row]:.0f} days away from where the training seasons began, so its development would "
                "be counted from the wrong day. Add its earlier weather or, if it really began then, read it with "
                "start=."
            )

    def _format_day(self, day: float) -> str:
        if self.has_dates:
            return str(from_numeric_times(np.array(day * SECONDS_PER_DAY), True).astype("datetime64[D]"))
        return f"day {day:g}"


def _wrap_days(day_differences: np.ndarray, has_dates: bool) -> np.ndarray:
    """Wrap differences of dates to within half a year. Numeric times are not periodic."""
    return wrap_to_half_year(day_differences) if has_dates else day_differences


def _get_declared_starts(steps: xr.Dataset) -> np.ndarray:
    """Return the coordinate `start` as day numbers (series,), NaN for a series without one."""
    if "start" not in steps.coords:
        return np.full(steps.sizes["series"], np.nan)
    start = steps["start"]
    allowed_kinds = "M" if steps["time"].dtype.kind == "M" else "fiu"
    if set(start.dims) - {"series"} or start.dtype.kind not in allowed_kinds:
        raise InputError(
            "The coordinate 'start' must hold one time for each series, of the same kind as 'time'."
        )
    return np.broadcast_to(to_day_numbers(start.values), steps.sizes["series"])


def _find_first_weather_days(steps: xr.Dataset, weather_masks: WeatherMasks) -> np.ndarray:
    """Return the day (series,) by which every weather column has been observed; without weather, the first day."""
    days = get_day_numbers(steps)
    first_days = days[:, 0]
    for name, mask in weather_masks.items():
        if not mask.any(1).all():
            series_name = steps["series"].values[np.argmin(mask.any(1))]
            raise InputError(
                f"The series '{series_name}' has no usable '{name}'. Add its weather, in the units of the "
                "training data."
            )
        first_days = np.maximum(first_days, days[np.arange(len(days)), mask.argmax(1)])
    return first_days
