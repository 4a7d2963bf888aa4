"""Standardize and encode the columns of series data, with statistics from the training data.

`gridded` is a Dataset on the regular (series, step) grid of `plantppl.timeseries.grid`.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.names import find_name, normalize_name, resolve_name
from plantppl.timeseries.grid import GRID_DIMS, get_step_length

MAX_CATEGORIES = 200
OUTLIER_RANGE_FACTOR = 3.0  # the outlier bounds lie this many trimmed ranges outside the trimmed range
MIN_OUTLIER_SAMPLE_SIZE = 10
DEFAULT_AUTOCORRELATION = 0.9  # for a column with no two consecutive observations
STORED_KEYS = {"outlier_bounds": "fences", "autocorrelation": "persistence"}


@dataclass(frozen=True)
class ColumnEncoder:
    """The training statistics that encode one column.

    Attributes:
        name: The column's name.
        mean: The mean of the training values, excluding outliers, as do `sd`, `low` and `high`.
        sd: Their standard deviation.
        low: Their minimum.
        high: Their maximum.
        outlier_bounds: The lower and upper outlier bounds. None if the values were too few, or constant.
        autocorrelation: The lag-1 autocorrelation: the factor per step by which a filled gap decays to the mean.
        categories: For a text column, each category's fraction of the training cells.
    """

    name: str
    mean: float = 0.0
    sd: float = 1.0
    low: float = 0.0
    high: float = 0.0
    outlier_bounds: Sequence[float] | None = None
    autocorrelation: float = 0.0
    categories: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_dataset(cls, gridded: xr.Dataset, name: str, *, allow_text: bool = False) -> Self:
        """Estimate the statistics of column `name`. Text is categorical if `allow_text`, and otherwise an error."""
        values = get_column_values(gridded, name)
        if values.dtype.kind != "f" and allow_text:
            return cls(name, categories=_compute_category_fractions(values, name))
        return cls.from_array(name, to_float_array(values, name))

    @classmethod
    def from_array(cls, name: str, values: np.ndarray) -> Self:
        """Estimate the statistics of a (series, step) float array, with NaN where missing."""
        outlier_bounds = _compute_outlier_bounds(values[~np.isnan(values)])
        values = np.where(_is_out_of_bounds(values, outlier_bounds), np.nan, values)
        if np.isnan(values).all():
            return cls(name)
        mean = float(np.nanmean(values))
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        is_constant = not high - low > 1e-12 * abs(mean)
        # A constant is scaled by its magnitude, so that the result is still independent of its unit.
        sd = (0.1 * abs(mean) or 1.0) if is_constant else float(np.nanstd(values))
        increments = np.diff(values, axis=1) / sd
        autocorrelation = DEFAULT_AUTOCORRELATION
        if not np.isnan(increments).all():
            autocorrelation = max(1 - float(np.nanmean(increments**2)) / 2, 0.0)
        return cls(name, mean, sd, low, high, outlier_bounds, autocorrelation)

    @property
    def feature_count(self) -> int:
        """The number of encoded features: one per category, or 1 for a numeric column."""
        return len(self.categories) or 1

    def encode_observations(self, gridded: xr.Dataset) -> np.ndarray:
        """Return this column of `gridded`, passed through `standardize`, with shape (series, step)."""
        return self.standardize(to_float_array(get_column_values(gridded, self.name), self.name))

    def standardize(self, values: np.ndarray) -> np.ndarray:
        """Return the z-scores of (series, step) `values`. Outliers become NaN, with a warning."""
        is_outlier = self._detect_outliers(values)
        if is_outlier.any():
            warnings.warn(
                f"Excluded {is_outlier.sum()} outlier(s) of '{self.name}', such as "
                f"{values[is_outlier][0]:g}. The training range is {self.low:g} to {self.high:g}.",
                stacklevel=2,
            )
        return np.where(is_outlier, np.nan, (values - self.mean) / self.sd)

    def encode_inputs(self, gridded: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Encode this column as model inputs, filling gaps from earlier steps only.

        Returns:
            The features and their variances, both (series, step, `feature_count`). The variance comes from gaps,
            unseen categories and values outside the training range.
        """
        values = get_column_values(gridded, self.name)
        if self.categories:
            return self._encode_categories(values)
        values = to_float_array(values, self.name)
        range_excess = np.nan_to_num(np.maximum(self.low - values, values - self.high).clip(min=0) / self.sd)
        clipped = (
            values
            if self.outlier_bounds is None
            else values.clip(self.outlier_bounds[0], self.outlier_bounds[1])
        )
        filled, decay_factors = forward_fill_with_decay((clipped - self.mean) / self.sd, self.autocorrelation)
        variance = 1 - decay_factors**2 + range_excess.clip(max=10) ** 2
        return filled[..., None], variance[..., None]

    def describe(self) -> str:
        """Return a one-line summary of the categories or the range."""
        if self.categories:
            category_text = ", ".join(list(self.categories)[:8]) + (", ..." if self.feature_count > 8 else "")
            return f"{self.feature_count} categories: {category_text}"
        return f"numbers from {self.low:.4g} to {self.high:.4g}"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, under their keys in model files."""
        return {STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild the encoder from the result of `to_dict`."""
        field_names = {key: name for name, key in STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in stored.items()})

    def _detect_outliers(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of values that jump outside the bounds. Gradual growth past them is accepted."""
        is_outlier = _is_out_of_bounds(values, self.outlier_bounds)
        if is_outlier.any():
            last_inlier = np.full(len(values), np.nan)
            for step in np.flatnonzero((~np.isnan(values)).any(0)):
                max_jump = OUTLIER_RANGE_FACTOR * np.maximum(
                    self.high - self.low, abs(last_inlier - self.mean)
                )
                is_outlier[:, step] &= ~(abs(values[:, step] - last_inlier) <= max_jump)
                is_inlier = ~is_outlier[:, step] & ~np.isnan(values[:, step])
                last_inlier[is_inlier] = values[is_inlier, step]
        return is_outlier

    def _encode_categories(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return centered one-hot features and their variances, both (series, step, `feature_count`)."""
        codes, labels = _factorize_labels(values)
        index_by_category = {
            normalize_name(category): index for index, category in enumerate(self.categories)
        }
        # The final -1 is selected by the code -1 of a missing value.
        index_by_code = np.array(
            [index_by_category.get(normalize_name(label), -1) for label in labels] + [-1]
        )
        if unseen_labels := [label for label, index in zip(labels, index_by_code, strict=False) if index < 0]:
            warnings.warn(
                f"'{self.name}' is '{unseen_labels[0]}', unseen in training, so intervals widen.",
                stacklevel=2,
            )
        # The codes are offset by 1 because a leading gap is filled with 0.
        filled_codes, _ = forward_fill_with_decay(np.where(codes < 0, np.nan, codes + 1.0), 1.0)
        category_index = index_by_code[filled_codes.astype(int) - 1][..., None]
        features = (category_index == np.arange(self.feature_count)) - np.array(
            list(self.categories.values())
        )
        variance = np.broadcast_to((category_index < 0) * 2.0 / self.feature_count, features.shape)
        return np.where(category_index < 0, 0.0, features), variance


def get_column_values(gridded: xr.Dataset, name: str) -> np.ndarray:
    """Return column `name` on (series, step): floats if numeric, else objects; NaN after each series' end."""
    values = _broadcast_to_grid(gridded, name)
    if values.dtype.kind in "Mm":
        raise InputError(f"'{name}' holds dates. Convert it to numbers with plantppl.derived.days_since.")
    is_numeric = values.dtype.kind in "fiub" or pd.isna(values).all()
    values = np.where(pd.isna(values), np.nan, values).astype(float) if is_numeric else values.astype(object)
    return np.where(gridded["time"].transpose(*GRID_DIMS).isnull().values, np.nan, values)


def get_series_labels(gridded: xr.Dataset, name: str) -> xr.DataArray:
    """Return each series' single value of column `name`, which may be the column of series names."""
    series_column = find_name(name, [gridded["series"].attrs.get("long_name", "series")])
    if series_column and not find_name(name, gridded.variables):
        return xr.DataArray(gridded["series"].values, dims="series", name=series_column)
    name = resolve_name(name, gridded.variables)
    if gridded[name].dims == ("series",):
        return xr.DataArray(gridded[name].variable, name=name)
    cells = pd.DataFrame(_broadcast_to_grid(gridded, name).T)
    if (cells.nunique() > 1).any():
        raise InputError(f"'{name}' changes over time. Each series needs one value of it.")
    return xr.DataArray(cells.bfill().iloc[0].to_numpy(), dims="series", name=name)


def to_float_array(values: np.ndarray, name: str) -> np.ndarray:
    """Convert the (series, step) `values` of column `name` to floats. Reject text and infinity; keep NaN."""
    if values.dtype.kind != "f":
        parsed = pd.to_numeric(values.ravel(), errors="coerce").reshape(values.shape).astype(float)
        if (invalid_values := values[np.isnan(parsed) & ~pd.isna(values)]).size:
            raise InputError(f"'{name}' must hold numbers, but has the text '{invalid_values[0]}'.")
        values = parsed
    if np.isinf(values).any():
        series_index, step_index = np.argwhere(np.isinf(values))[0]
        raise InputError(
            f"'{name}' is infinite at step {step_index} of series number {series_index + 1}. "
            "Replace the value with NaN."
        )
    return values


def forward_fill_with_decay(values: np.ndarray, decay: float) -> tuple[np.ndarray, np.ndarray]:
    """Replace each NaN with the last observation times `decay ** steps_since_observation`.

    Args:
        values: Shape (series, step), NaN where missing.
        decay: The factor per step, from 0 to 1.

    Returns:
        The filled values and the factors, both (series, step). Both are 0 before the first observation.
    """
    step_index = np.arange(values.shape[1])
    last_observed = np.maximum.accumulate(np.where(np.isnan(values), -1, step_index), axis=1)
    factors = np.where(last_observed < 0, 0.0, decay ** (step_index - last_observed))
    return factors * np.nan_to_num(np.take_along_axis(values, last_observed.clip(min=0), axis=1)), factors


def get_time_axis(gridded: xr.Dataset) -> dict[str, Any]:
    """Return the time axis as it is stored: `dated` (whether times are dates) and `step` (the step length)."""
    return {"dated": gridded["time"].dtype.kind == "M", "step": get_step_length(gridded)}


def check_time_axis(gridded: xr.Dataset, expected: dict[str, Any]) -> None:
    """Reject data whose time axis differs from `expected`, because a model's rates are per step."""
    actual = get_time_axis(gridded)
    if actual["dated"] != expected["dated"]:
        type_names = {False: "plain numbers", True: "dates"}
        raise InputError(
            f"The times are {type_names[actual['dated']]}, but the training times were "
            f"{type_names[expected['dated']]}."
        )
    if gridded.sizes["step"] > 1 and not np.isclose(actual["step"], expected["step"], rtol=1e-3):
        unit = " days" if actual["dated"] else ""
        raise InputError(
            f"The data's time step is {actual['step']:g}{unit}, but the model was fitted on "
            f"{expected['step']:g}{unit}. Read the data with that step=."
        )


def _broadcast_to_grid(gridded: xr.Dataset, name: str) -> np.ndarray:
    """Return the variable `name` with shape (series, step)."""
    variable = gridded[resolve_name(name, gridded.variables)].variable
    if extra_dims := set(variable.dims) - set(GRID_DIMS):
        raise InputError(f"'{name}' has the extra dimension '{extra_dims.pop()}'. Select or average over it.")
    return variable.set_dims({dim: gridded.sizes[dim] for dim in GRID_DIMS}).values


def _compute_outlier_bounds(values: np.ndarray) -> list[float] | None:
    """Return the lower and upper outlier bounds of a flat array, or None if its trimmed range is unusable."""
    if values.size < MIN_OUTLIER_SAMPLE_SIZE:
        return None
    trim_count = 1 + values.size // 500
    ranks = [trim_count, -1 - trim_count]
    low, high = np.partition(values, ranks)[ranks].tolist()
    margin = OUTLIER_RANGE_FACTOR * (high - low)
    return [low - margin, high + margin] if high > low else None


def _is_out_of_bounds(values: np.ndarray, bounds: Sequence[float] | None) -> np.ndarray:
    return np.zeros(values.shape, bool) if bounds is None else (values < bounds[0]) | (values > bounds[1])


def _factorize_labels(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each cell's code (-1 if missing) and the unique labels. The float 7900.0 is labeled '7900'."""
    codes, unique_values = pd.factorize(values.ravel())
    labels = [
        str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for value in unique_values
    ]
    return codes.reshape(values.shape), labels


def _compute_category_fractions(values: np.ndarray, name: str) -> dict[str, float]:
    """Return each category's fraction of the observed cells, merging labels with the same normalized name."""
    codes, labels = _factorize_labels(values)
    counts = pd.Series(np.bincount(codes[codes >= 0]), labels).sort_index()
    categories = counts.groupby(counts.index.map(normalize_name))
    if categories.ngroups > MAX_CATEGORIES:
        raise InputError(f"'{name}' has {categories.ngroups} categories; the limit is {MAX_CATEGORIES}.")
    return {str(group.index[0]): float(group.sum() / counts.sum()) for _, group in categories}
