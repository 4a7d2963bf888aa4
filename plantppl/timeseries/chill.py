"""The array kernels of `derived.chill_hours` and `derived.chill_portions`. Temperatures are in °C."""

import numpy as np
import pandas as pd
from scipy.special import expit

CHILL_HOUR_RANGE = (0.0, 7.2)
# The constants of the Dynamic Model (Fishman, Erez and Couvillon 1987), as chillR has them.
FORMATION_ENERGY = 4153.5  # K
DESTRUCTION_ENERGY = 12888.8  # K
FORMATION_RATE = 139500.0  # per hour
DESTRUCTION_RATE = 2.567e18  # per hour
TRANSITION_SLOPE = 1.6  # per K
TRANSITION_KELVIN = 277.0
KELVIN_OFFSET = 273.0  # the constants assume this value, not 273.15


def compute_chill_hours(temperature: np.ndarray, step_hours: float) -> np.ndarray:
    """Return the chill hours of each step of `temperature` (series, step), NaN where it is missing."""
    low, high = CHILL_HOUR_RANGE
    return np.where(
        np.isnan(temperature), np.nan, ((temperature >= low) & (temperature <= high)) * step_hours
    )


def compute_chill_portions(temperature: np.ndarray, step_hours: float) -> np.ndarray:
    """Return the chill portions of each step of `temperature` (series, step), NaN where it is missing.

    A precursor approaches an equilibrium that depends on the temperature. When it reaches 1, a fraction of it is
    converted to chill portions, which later warmth cannot destroy. It is constant during a gap.
    """
    is_missing = np.isnan(temperature)
    kelvin = np.nan_to_num(temperature) + KELVIN_OFFSET
    destruction_rate = DESTRUCTION_RATE * np.exp(-DESTRUCTION_ENERGY / kelvin)
    equilibrium = FORMATION_RATE * np.exp(-FORMATION_ENERGY / kelvin) / destruction_rate
    approach = -np.expm1(-destruction_rate * step_hours) * ~is_missing
    hourly_conversion = expit(TRANSITION_SLOPE * TRANSITION_KELVIN * (kelvin - TRANSITION_KELVIN) / kelvin)
    conversion = hourly_conversion * ~is_missing

    portions = np.empty(temperature.shape)
    precursor = np.zeros(len(temperature))
    for step in range(temperature.shape[1]):
        precursor += (equilibrium[:, step] - precursor) * approach[:, step]
        portions[:, step] = (precursor >= 1) * precursor * conversion[:, step]
        precursor -= portions[:, step]
    return np.where(is_missing, np.nan, portions)


def interpolate_hourly(minimum: np.ndarray, maximum: np.ndarray, day_length: np.ndarray) -> np.ndarray:
    """Return hourly temperatures (series, day, 24) from daily extremes and hours of daylight, each (series, day).

    The curve is Linvill's (1990): a sine from sunrise to sunset, and logarithmic cooling at night. A day's hours
    begin at the previous sunset, so that they do not depend on later days.
    """
    daylight_hours = day_length.clip(1, 23)[..., None]
    night_hours = 24 - daylight_hours
    low, amplitude = minimum[..., None], (maximum - minimum)[..., None]
    sunset = (low + amplitude * np.sin(np.pi * daylight_hours / (daylight_hours + 4)))[..., 0]
    previous_sunset = pd.DataFrame(sunset).shift(axis=1).fillna(pd.DataFrame(sunset)).to_numpy()[..., None]

    hour = np.arange(24) + 0.5
    night = previous_sunset + (low - previous_sunset) * np.log1p(hour) / np.log1p(night_hours)
    day = low + amplitude * np.sin(np.pi * (hour - night_hours) / (daylight_hours + 4))
    return np.where(hour < night_hours, night, day)
