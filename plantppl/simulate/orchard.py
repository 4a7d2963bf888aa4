"""Bloom dates of fruit cultivars that need winter chill, with their true requirements."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.signal import lfilter
from scipy.special import expit

from plantppl.timeseries.grid import GRID_DIMS

FIRST_YEAR = 1990
DAY_COUNT = 260  # from 1 October
BASE_TEMPERATURE = 4.0
CHILL_RANGE = (-2.0, 9.0)
CHILL_SOFTNESS = 1.5  # °C
GATE_WIDTH = 0.15  # as a fraction of the chill requirement
GATE_FLOOR = 0.1
CHILL_REQUIREMENTS = {"early": 45.0, "mid": 55.0, "late": 65.0}  # days in `CHILL_RANGE`
BLOOM_THRESHOLDS = {"early": 330.0, "mid": 400.0, "late": 360.0}  # degree days


def orchard(*, years: int = 20, seed: int = 0) -> xr.Dataset:
    """Simulate three cultivars over cold and warm winters, with each bloom date as two ratings.

    A tree develops by degree days above 4 °C, times a gate that opens as the days from -2 to 9 °C reach its
    cultivar's chill requirement. The threshold for bloom varies by 4% between years and 4% between trees.

    Args:
        years: The number of seasons, each from 1 October, beginning in 1990.
        seed: The random seed.

    Returns:
        A Dataset of `years * 3` series. On (series, step), it has `temp` in °C, and `stage`, which is "dormant" on
            the day before bloom and "bloom" on that day. On (series,), it has `cultivar`, `year`, `true_onset`,
            `true_chill_requirement` in days and `true_threshold` in degree days. The attribute
            `true_base_temperature` is in °C.
    """
    rng = np.random.default_rng(seed)
    year, cultivar_index = np.divmod(np.arange(years * len(CHILL_REQUIREMENTS)), len(CHILL_REQUIREMENTS))
    day = np.arange(DAY_COUNT)
    weather = 12 - 8 * np.cos(2 * np.pi * (day - 108) / 365) + rng.normal(0, 2.0, (years, 1))
    temperature = (weather + lfilter([1.5], [1, -0.85], rng.normal(size=weather.shape)))[year].round(1)

    requirement = np.array(list(CHILL_REQUIREMENTS.values()))[cultivar_index]
    threshold = np.array(list(BLOOM_THRESHOLDS.values()))[cultivar_index]
    low, high = CHILL_RANGE
    chill = (
        expit((temperature - low) / CHILL_SOFTNESS) * expit((high - temperature) / CHILL_SOFTNESS)
    ).cumsum(1)
    gate = GATE_FLOOR + (1 - GATE_FLOOR) * expit((chill / requirement[:, None] - 1) / GATE_WIDTH)
    development = (gate * np.maximum(temperature - BASE_TEMPERATURE, 0)).cumsum(1)
    noise = rng.lognormal(0, 0.04, years)[year] * rng.lognormal(0, 0.04, len(year))
    bloom_day = (development < (threshold * noise)[:, None]).sum(1, keepdims=True)

    stage = np.full(temperature.shape, np.nan, object)
    stage[day == bloom_day - 1] = "dormant"
    stage[day == bloom_day] = "bloom"
    first_days = np.array([f"{FIRST_YEAR + index}-10-01" for index in year], "datetime64[ns]")
    one_day = np.timedelta64(1, "D")
    cultivar = np.array(list(CHILL_REQUIREMENTS), object)[cultivar_index]
    true_onset = np.where(
        bloom_day[:, 0] < DAY_COUNT, first_days + bloom_day[:, 0] * one_day, np.datetime64("NaT", "ns")
    )
    variables: dict[str, Any] = {
        "stage": (GRID_DIMS, stage),
        "temp": (GRID_DIMS, temperature, {"units": "°C"}),
        "cultivar": ("series", cultivar),
        "year": ("series", FIRST_YEAR + year),
        "true_onset": ("series", true_onset),
        "true_chill_requirement": ("series", requirement),
        "true_threshold": ("series", threshold),
    }
    series_names = [f"{FIRST_YEAR + index}-{name}" for index, name in zip(year, cultivar, strict=True)]
    coords = {
        "series": np.array(series_names, object),
        "step": day,
        "time": (GRID_DIMS, first_days[:, None] + day * one_day),
    }
    return xr.Dataset(variables, coords, {"true_base_temperature": BASE_TEMPERATURE})
