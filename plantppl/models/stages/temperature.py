"""Checks of the temperature column: impossible values, and a unit other than that of the training data."""

import warnings

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.models.columns import ColumnEncoder, get_column_values, to_float_array
from plantppl.names import resolve_name
from plantppl.timeseries.grid import GRID_DIMS

# An outlier is farther from its series' median than both of these. The second protects climate chambers.
OUTLIER_SDS = 4.5
OUTLIER_DEGREES = 25.0
# The slope and intercept that convert new data to the training unit, by the two units.
UNIT_CONVERSIONS = {
    ("°F", "°C"): (1 / 1.8, -32 / 1.8),
    ("°C", "°F"): (1.8, 32.0),
    ("K", "°C"): (1.0, -273.15),
    ("°C", "K"): (1.0, 273.15),
}
MIN_UNIT_ANOMALY = 15.0  # degrees; a smaller mean anomaly may be a real climate
MIN_UNIT_IMPROVEMENT = 3.0  # the factor by which a conversion must reduce the mean anomaly


def mask_temperature_outliers(steps: xr.Dataset, name: str) -> xr.Dataset:
    """Return `steps` with NaN for each value of column `name` that no weather explains, and warn of those."""
    values = to_float_array(get_column_values(steps, name), name)
    deviation = np.abs(values - pd.DataFrame(values).median(axis=1).to_numpy()[:, None])
    robust_sd = 1.4826 * pd.DataFrame(deviation).median(axis=1).to_numpy()[:, None]
    is_outlier = deviation > np.maximum(OUTLIER_SDS * robust_sd, OUTLIER_DEGREES)
    if not is_outlier.any():
        return steps
    row, step = np.argwhere(is_outlier)[0]
    warnings.warn(
        f"Excluded {is_outlier.sum()} outlier(s) of '{name}', such as {values[row, step]:g} at step {step} of the "
        f"series '{steps['series'].values[row]}'. They are filled like gaps.",
        stacklevel=2,
    )
    return steps.assign(
        {resolve_name(name, steps.variables): (GRID_DIMS, np.where(is_outlier, np.nan, values))}
    )


def check_temperature_unit(steps: xr.Dataset, column: ColumnEncoder, climatology: np.ndarray) -> None:
    """Raise if a series matches the standardized training `climatology` (series, step) only in another unit."""
    values = to_float_array(get_column_values(steps, column.name), column.name)
    expected = np.where(np.isnan(values), np.nan, column.mean + column.sd * np.nan_to_num(climatology))
    means, expected_means = (pd.DataFrame(array).mean(axis=1).to_numpy() for array in (values, expected))
    anomaly = np.abs(means - expected_means)
    is_anomalous = anomaly > max(MIN_UNIT_ANOMALY, 2 * column.sd)
    for (unit, training_unit), (slope, intercept) in UNIT_CONVERSIONS.items():
        converted_anomaly = np.abs(slope * means + intercept - expected_means)
        is_other_unit = is_anomalous & (converted_anomaly * MIN_UNIT_IMPROVEMENT < anomaly)
        if is_other_unit.any():
            row = np.argmax(is_other_unit)
            raise InputError(
                f"'{column.name}' of the series '{steps['series'].values[row]}' has a mean of {means[row]:.1f}, where "
                f"the training seasons had {expected_means[row]:.1f}. It appears to be in {unit}: convert it to "
                f"{training_unit}."
            )
