"""A variety trial of a spring cereal, with the true stage on every day."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.signal import lfilter

from plantppl.timeseries.grid import GRID_DIMS

FIRST_YEAR = 2016
BASE_TEMPERATURE = 5.0
THRESHOLDS = {"tillering": 110.0, "elongation": 300.0, "heading": 580.0, "ripening": 900.0}  # degree days
STAGES = ["seedling", *THRESHOLDS]
BBCH_AT_ONSET = [0, 20, 30, 50, 80, 92]  # the last is at maturity
NDVI_BY_STAGE = [0.22, 0.45, 0.74, 0.86, 0.5]
VARIETY_RATES = {"early": 1.06, "late": 1 / 1.06}


def field(
    *,
    years: int = 6,
    plots: int = 6,
    days: int = 150,
    visit_every: int = 9,
    rater_error: float = 0.03,
    seed: int = 0,
) -> xr.Dataset:
    """Simulate plots sown in March and April, as `read_series` would return them with `start=`.

    A plot develops by degree days above 5 °C, at a rate that varies by variety and at random. Each stage begins
    near its threshold.

    Args:
        years: The number of seasons, from 2016.
        plots: The number of plots in each season.
        days: The length of each series, from sowing.
        visit_every: The days between ratings.
        rater_error: The probability that a rating is off by one stage.
        seed: The random seed.

    Returns:
        A Dataset of `years * plots` series. On (series, step), it has the ratings `stage` and `bbch` on visits,
            `temp` in °C, `ndvi` on clear days, and `true_stage`. It also has `variety` and `year` (series), and
            `true_onset` (series, growth_stage). The attributes hold `true_base_temperature` and `true_thresholds`.
    """
    rng = np.random.default_rng(seed)
    series_count = years * plots
    year, plot = np.divmod(np.arange(series_count), plots)
    sowing_day = rng.integers(68, 90, years)[year] + 6 * (plot // 2 % 3)
    day_of_year = sowing_day[:, None] + np.arange(days)

    # An annual cycle, plus an offset for each year and AR(1) noise.
    calendar_days = np.arange(day_of_year.max() + 1)
    weather = 10 - 9 * np.cos(2 * np.pi * (calendar_days - 20) / 365) + rng.normal(0, 1.0, (years, 1))
    weather = weather + lfilter([1.9], [1, -0.8], rng.normal(size=weather.shape))
    temperature = weather[year[:, None], day_of_year]

    variety = np.array(list(VARIETY_RATES), object)[plot % 2]
    rate = np.array([VARIETY_RATES[name] for name in variety]) * rng.lognormal(0, 0.05, series_count)
    development = rate[:, None] * np.maximum(temperature - BASE_TEMPERATURE, 0).cumsum(1)
    thresholds = np.sort(
        np.array(list(THRESHOLDS.values())) * rng.lognormal(0, 0.025, (series_count, len(THRESHOLDS)))
    )
    has_begun = development[..., None] >= np.pad(thresholds, [(0, 0), (1, 0)])[:, None]
    true_stage = has_begun.sum(-1) - 1

    is_visit = (day_of_year + rng.integers(visit_every, size=years)[year, None]) % visit_every == 0
    rating_error = rng.choice(
        [-1, 0, 1], true_stage.shape, p=[rater_error / 2, 1 - rater_error, rater_error / 2]
    )
    rated_stage = (true_stage + rating_error).clip(0, len(THRESHOLDS))
    bbch = np.array(
        [
            np.interp(plot_development, [0, *plot_thresholds, 1.4 * plot_thresholds[-1]], BBCH_AT_ONSET)
            for plot_development, plot_thresholds in zip(development, thresholds, strict=True)
        ]
    )
    bbch = np.floor(bbch + 2 * rating_error).clip(0, 92)

    initial_ndvi = NDVI_BY_STAGE[0]
    true_ndvi = lfilter([0.6], [1, -0.4], np.array(NDVI_BY_STAGE)[true_stage] - initial_ndvi) + initial_ndvi
    ndvi = true_ndvi + rng.normal(0, 0.015, (series_count, 1)) + rng.normal(0, 0.045, true_stage.shape)
    is_clear_day = (rng.random(weather.shape) < 0.25)[year[:, None], day_of_year]

    year_start = (FIRST_YEAR - 1970 + year).astype("datetime64[Y]").astype("datetime64[ns]")
    time = year_start[:, None] + day_of_year * np.timedelta64(1, "D")
    true_onset = np.where(
        has_begun.any(1), np.take_along_axis(time, has_begun.argmax(1), 1), np.datetime64("NaT", "ns")
    )
    stage_names = np.array(STAGES, object)
    variables: dict[str, Any] = {
        "stage": (GRID_DIMS, np.where(is_visit, stage_names[rated_stage], np.nan)),
        "bbch": (GRID_DIMS, np.where(is_visit, bbch, np.nan)),
        "temp": (GRID_DIMS, temperature.round(1), {"units": "°C"}),
        "ndvi": (GRID_DIMS, np.where(is_clear_day, ndvi.round(3), np.nan)),
        "variety": ("series", variety),
        "year": ("series", FIRST_YEAR + year),
        "true_stage": (GRID_DIMS, stage_names[true_stage]),
        "true_onset": (("series", "growth_stage"), true_onset),
    }
    series_names = [
        f"{FIRST_YEAR + year_index}-plot{plot_index + 1:02}"
        for year_index, plot_index in zip(year, plot, strict=True)
    ]
    coords = {
        "series": np.array(series_names, object),
        "step": np.arange(days),
        "time": (GRID_DIMS, time),
        "start": ("series", time[:, 0]),
        "growth_stage": stage_names,
    }
    attrs = {"true_base_temperature": BASE_TEMPERATURE, "true_thresholds": list(THRESHOLDS.values())}
    return xr.Dataset(variables, coords, attrs)
