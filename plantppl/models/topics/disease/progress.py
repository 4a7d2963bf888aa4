"""Cube results on a (leaf, day) grid, and the area under each leaf's disease progress curve (AUDPC)."""

import warnings

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.models.topics.disease.shares import add_interval
from plantppl.names import resolve_name


def unstack_by_leaf_and_day(by_cube: xr.Dataset, leaf: str, day: str) -> xr.Dataset:
    """Unstack the dimension `cube` to (leaf, day). Keep the coordinates that are constant for each leaf."""
    leaf, day = (
        resolve_name(name, by_cube.coords, item_type="column", container_name="The table of cubes")
        for name in (leaf, day)
    )
    table = xr.Dataset(coords=by_cube["cube"].coords).to_dataframe()
    if table[[leaf, day]].isna().any(axis=None):
        raise InputError(f"Some cubes have no '{leaf}' or '{day}'. Give every cube both.")
    if (is_duplicate := table.duplicated([leaf, day])).any():
        duplicate = table[is_duplicate].iloc[0]
        raise InputError(
            f"Two cubes have {leaf} {duplicate[leaf]} and {day} {duplicate[day]}. Give each leaf a unique name."
        )
    if by_cube[day].dtype.kind not in "fiuMm":
        raise InputError(f"'{day}' must hold numbers or dates, not text such as '{table[day].iloc[0]}'.")
    grid = (
        by_cube.drop_vars(set(table) - {leaf, day})
        .drop_vars("cube")
        .set_index(cube=[leaf, day])
        .unstack("cube")
        .sortby([leaf, day])
    )
    by_leaf = table.drop(columns=[leaf, day]).groupby(table[leaf])
    leaf_coords = by_leaf.first().loc[grid[leaf].values, (by_leaf.nunique(dropna=False) == 1).all()]
    return grid.assign_coords({name: (leaf, leaf_coords[name].to_numpy()) for name in leaf_coords})


def convert_to_days(day: xr.DataArray) -> np.ndarray:
    """Return numbers as floats, and dates or durations as days since the earliest."""
    values = day.values
    if values.dtype.kind in "Mm":
        return (values - values.min()) / pd.Timedelta(days=1)
    return values.astype(float)


def compute_area_under_curve(share: xr.DataArray, day: str) -> xr.DataArray:
    """Return the trapezoidal area in share-days, over the days on which each leaf was observed."""
    days = convert_to_days(share[day])

    def integrate_leaf(values: np.ndarray) -> np.ndarray:
        is_observed = np.isfinite(values[0])
        if is_observed.sum() < 2:
            return np.full(len(values), np.nan)
        return np.trapezoid(values[:, is_observed], days[is_observed])

    samples = share if "draw" in share.dims else share.expand_dims("draw")
    areas = xr.apply_ufunc(
        integrate_leaf, samples, input_core_dims=[["draw", day]], output_core_dims=[["draw"]], vectorize=True
    )
    return areas.transpose("draw", ...) if "draw" in share.dims else areas.squeeze("draw")


def find_incomplete_curves(by_day: xr.Dataset, day: str) -> xr.DataArray:
    """Return which leaves have shares over a shorter period than the longest that any leaf was imaged for.

    The tolerance is half of the leaf's median interval, so that leaves can be imaged on alternate days.
    It is zero if the leaf's days are a subset of those of a leaf with the longest period.
    """
    days = xr.DataArray(convert_to_days(by_day[day]), dims=day)
    imaged_days, share_days = (days.where(by_day[name].notnull()) for name in ("pixels", "diseased_share"))
    periods = (imaged_days.max(day) - imaged_days.min(day)).values
    full_period = np.nanmax(periods)
    is_imaged = imaged_days.notnull().transpose(..., day).values[periods == full_period]

    def is_incomplete(leaf_days: np.ndarray) -> bool:
        intervals = np.diff(leaf_days[np.isfinite(leaf_days)])
        if not len(intervals):
            return False
        missing_period = full_period - (np.nanmax(leaf_days) - np.nanmin(leaf_days))
        is_subset = is_imaged[:, np.isfinite(leaf_days)].all(1).any()
        return bool(missing_period > 0 if is_subset else missing_period >= np.median(intervals) / 2)

    return xr.apply_ufunc(is_incomplete, share_days, input_core_dims=[[day]], vectorize=True)


def compute_audpc(by_day: xr.Dataset, day: str, interval: float) -> dict[str, xr.DataArray]:
    """Return `audpc`, `audpc_lower`, `audpc_upper` and `audpc_draws`, NaN for an incomplete curve."""
    is_incomplete = find_incomplete_curves(by_day, day)
    if is_incomplete.any():
        leaves = is_incomplete[is_incomplete.dims[0]].values[is_incomplete.values]
        warnings.warn(
            f"audpc is NaN for {len(leaves)} of {is_incomplete.size} leaves, such as {leaves[0]}: their shares cover "
            "a shorter period than the trial, so their areas would be too small. Select the days that all leaves have.",
            stacklevel=2,
        )
    samples, estimate = (
        compute_area_under_curve(by_day[name], day).where(~is_incomplete)
        for name in ("diseased_share_draws", "diseased_share")
    )
    return add_interval(estimate.rename("audpc"), samples, interval) | {"audpc_draws": samples}


def add_audpc(by_cube: xr.Dataset, interval: float = 0.9) -> xr.Dataset:
    """Add the `audpc` of each cube's leaf, if the coordinates `leaf` and `day` define progress curves."""
    if "diseased_share_draws" not in by_cube or not {"leaf", "day"} <= set(by_cube.coords):
        return by_cube
    try:
        by_leaf = xr.Dataset(compute_audpc(unstack_by_leaf_and_day(by_cube, "leaf", "day"), "day", interval))
    except InputError as error:  # the shares are still valid
        warnings.warn(f"The areas under the progress curves (audpc) are omitted. {error}", stacklevel=2)
        return by_cube
    by_leaf = by_leaf.sel(leaf=xr.Variable("cube", by_cube["leaf"].values))
    return by_cube.assign({name: values.variable for name, values in by_leaf.items()})
