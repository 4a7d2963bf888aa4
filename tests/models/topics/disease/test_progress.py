"""Shares and areas of leaves that are nearly dead, or that lack an image."""

import numpy as np
import pytest
import xarray as xr

import plantppl as pp
from plantppl.models.topics.disease.progress import find_incomplete_curves


def simulate_leaves(days, seed):
    return pp.simulate.leaves(leaves=4, days=days, size=(32, 64), bands=40, seed=seed)


def test_audpc_of_leaf_more_diseased_than_training_data(fitted_model):
    days = range(2, 33, 6)
    cubes = [cube.assign_coords(mask=cube["labels"] > 0) for cube in simulate_leaves(days, seed=1)]
    expected = np.trapezoid(np.reshape([cube["true_severity"] for cube in cubes], (4, -1)), days)
    np.testing.assert_allclose(fitted_model.progress(cubes)["audpc"], expected, rtol=0.15, atol=0.1)


@pytest.mark.parametrize("missing_index", [0, 2])
def test_audpc_is_nan_without_first_or_last_image(fitted_model, held_out_cubes, missing_index):
    with pytest.warns(UserWarning, match="audpc is NaN for 1 of 4 leaves"):
        progress = fitted_model.progress(
            [cube for index, cube in enumerate(held_out_cubes) if index != missing_index]
        )
    assert progress["audpc"].isnull().values.tolist() == [True, False, False, False]


def test_audpc_allows_gaps_and_staggered_days(fitted_model, held_out_cubes):
    staggered = [cube.assign_coords(day=cube["day"] + 1) for cube in held_out_cubes[:3:2]]
    assert fitted_model.progress(staggered + held_out_cubes[3:])["audpc"].notnull().all()


def test_min_ndvi_counts_necrotic_tissue():
    model = pp.SpectralTopics(min_ndvi=0.3).fit(simulate_leaves((5, 11, 20, 32), seed=0))
    cubes = simulate_leaves((5, 14, 20, 26), seed=1)
    shares = model.shares([cube.drop_vars("labels") for cube in cubes])
    assert shares["true_severity"].max() > 0.99
    np.testing.assert_allclose(shares["diseased_share"], shares["true_severity"], atol=0.1)


def test_curve_without_last_short_interval_is_incomplete():
    shares = xr.DataArray(
        [[1, 1, 1, np.nan, 1], [1, 1, 1, np.nan, np.nan], [1, np.nan, 1, np.nan, 1], [1, 1, 1, 1, np.nan]],
        {"day": [0, 7, 14, 16, 17]},
        ("leaf", "day"),
    )
    by_day = xr.Dataset({"pixels": shares, "diseased_share": shares})
    assert find_incomplete_curves(by_day, "day").values.tolist() == [False, True, False, False]
