"""Simulated tomatoes under water stress, with the true sugar content on every day."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.signal import lfilter
from scipy.special import expit

from plantppl.timeseries.grid import GRID_DIMS

START_DATE = np.datetime64("2017-08-28", "ns")
TRUSS_INTERVAL_DAYS = 9
LABEL_INTERVAL_DAYS = 6


def greenhouse(
    *, beds: int = 16, trusses: int = 3, days: int = 83, seed: int = 0, irrigation: ArrayLike | None = None
) -> xr.Dataset:
    """Simulate a greenhouse season, with one series for each truss of each bed.

    A bed is stressed when evaporative demand exceeds its water uptake, which is the irrigation times an unrecorded
    efficiency of its substrate. Stress shrinks the stem immediately and raises the sugar content over the following
    weeks, most strongly during fruit expansion.

    Args:
        beds: The number of beds.
        trusses: The number of trusses per bed. They set fruit 9 days apart.
        days: The number of daily steps, from 2017-08-28.
        seed: The random seed.
        irrigation: Litres per plant per day, broadcastable to (bed, day). It replaces the default random schedule,
            and leaves the weather and the plants of this `seed` unchanged.

    Returns:
        A dataset in the format of `read_series`, with the labels `bed` and `truss` on `series`. On
            (`series`, `step`) it has the target `brix` (°Bx), measured on one day in six and otherwise NaN; the
            sensor `stem` (mm); the drivers `irrigation`, `temp`, `radiation`, `vpd`, `co2`, `fruit_age` and
            `warmth` (thermal time since fruit set); and the ground truth `true_brix` and `true_stress`, for
            scoring. Each of these has a `units` attribute.
    """
    rng = np.random.default_rng(seed)

    # Weather, (day,)
    day = np.arange(days)
    season_fraction = np.minimum(day / 82, 1.0)
    clearness = _sample_ar1_noise(rng, days, 1.0)
    radiation = (17 - 7 * season_fraction) * (0.35 + 0.9 * expit(1.6 * clearness))
    temperature = 27 - 8 * season_fraction + 1.2 * clearness + 1.2 * _sample_ar1_noise(rng, days, 3.0)
    vpd = np.exp(
        0.045 * (temperature - 23) + 0.25 * clearness + 0.15 * _sample_ar1_noise(rng, days, 1.0) - 0.1
    )
    co2 = 430 + 60 * season_fraction - 20 * clearness + 12 * _sample_ar1_noise(rng, days, 2.0)
    demand = (0.035 * radiation + 0.4 * vpd) * (0.6 + 0.8 * expit((day - 25) / 10))

    # Beds, (bed, day). The default schedule is always drawn, so that `irrigation` changes no later draw.
    base_irrigation = rng.permutation(np.linspace(0.55, 1.25, beds))[:, None]
    weekly_factor = np.exp(0.25 * rng.normal(size=(beds, days // 7 + 1)))[:, day // 7]
    if irrigation is None:
        water = base_irrigation * weekly_factor
    else:
        water = np.broadcast_to(irrigation, (beds, days)).astype(float)
    efficiency = np.exp(0.15 * rng.normal(size=(beds, 1)) + 0.12 * _sample_ar1_noise(rng, (beds, days), 8.0))
    stress = _smooth_exponentially(expit(5 * (demand - water * efficiency) - 0.5), 2.0)
    unstressed_stem = 8.5 + 0.12 * rng.normal(size=(beds, 1)) + 3.2 * (1 - np.exp(-day / 28))
    stem = unstressed_stem - 1.3 * stress - 0.7 * _smooth_exponentially(stress, 25.0)
    stem += 0.05 * rng.normal(size=(beds, days))

    # Trusses, (series, day)
    bed_index, truss_index = np.divmod(np.arange(beds * trusses), trusses)
    fruit_age = np.maximum(day - TRUSS_INTERVAL_DAYS * truss_index[:, None], 0)
    thermal_time = np.cumsum(np.where(fruit_age > 0, temperature, 0.0), axis=1)
    stress_sensitivity = 0.45 + 0.55 * np.exp(-(((thermal_time - 850) / 550) ** 2))
    true_brix = 4.9 + 1.2 * expit((thermal_time - 1000) / 200)
    true_brix += 5.2 * _smooth_exponentially(stress[bed_index] * stress_sensitivity, 12.0)
    true_brix += (
        0.04 * _smooth_exponentially(radiation - 11, 4.0)
        + 0.15 * truss_index[:, None]
        + 0.15 * _sample_ar1_noise(rng, true_brix.shape, 25.0)
    )
    is_measured = (day + 3 * (bed_index[:, None] % 2)) % LABEL_INTERVAL_DAYS == 2
    noisy_brix = np.round(true_brix + 0.25 * rng.normal(size=true_brix.shape), 1)

    columns = {
        "brix": (np.where(is_measured, noisy_brix, np.nan), "°Bx"),
        "stem": (stem[bed_index], "mm"),
        "irrigation": (water[bed_index], "L/plant/day"),
        "temp": (temperature, "°C"),
        "radiation": (radiation, "MJ/m²/day"),
        "vpd": (vpd, "kPa"),
        "co2": (co2, "ppm"),
        "fruit_age": (fruit_age, "d"),
        "warmth": (thermal_time, "°C d"),
        "true_brix": (true_brix, "°Bx"),
        "true_stress": (stress[bed_index], "1"),
    }
    variables: dict[str, Any] = {
        name: (GRID_DIMS, np.broadcast_to(values, true_brix.shape).astype(float), {"units": units})
        for name, (values, units) in columns.items()
    }
    bed_names = np.array([f"bed{index + 1:02}" for index in bed_index], object)
    truss_names = np.array([f"truss{index + 1}" for index in truss_index], object)
    time = np.tile(START_DATE + day * np.timedelta64(1, "D"), (len(bed_index), 1))
    return xr.Dataset(
        variables | {"bed": ("series", bed_names), "truss": ("series", truss_names)},
        coords={"series": bed_names + "-" + truss_names, "step": day, "time": (GRID_DIMS, time)},
    )


def _smooth_exponentially(values: np.ndarray, half_life: float) -> np.ndarray:
    """Return the exponential moving average along the last axis, from 0, with `half_life` in days."""
    decay = 0.5 ** (1 / half_life)
    return lfilter([1 - decay], [1, -decay], values)


def _sample_ar1_noise(rng: np.random.Generator, shape: int | tuple[int, ...], half_life: float) -> np.ndarray:
    """Draw a stationary AR(1) process of variance 1 along the last axis, with `half_life` in days."""
    decay = 0.5 ** (1 / half_life)
    noise = rng.normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - decay**2)
    return lfilter([1], [1, -decay], noise)
