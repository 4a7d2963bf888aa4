import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from plantppl.errors import InputError
from plantppl.timeseries.grid import (
    by_date,
    get_day_numbers,
    get_step_length,
    restore_input_layout,
    to_step_grid,
    to_table,
)

NAN = np.nan


def make_dataset(times, values=None):
    values = np.arange(2.0 * len(times)).reshape(2, -1) if values is None else values
    return xr.Dataset({"x": (("series", "time"), values)}, {"series": ["b", "a"], "time": times})


@given(st.lists(st.integers(0, 60), min_size=1, unique=True), st.booleans(), st.booleans())
def test_grid_round_trip_preserves_arbitrary_times(numbers, is_dated, is_transposed):
    data = make_dataset(pd.to_datetime(numbers, unit="D") if is_dated else numbers)
    data = data.transpose() if is_transposed else data
    gridded = to_step_grid(data)
    assert (
        np.ptp(
            np.diff(
                get_day_numbers(gridded), prepend=get_day_numbers(gridded)[:, :1] - get_step_length(gridded)
            )
        )
        == 0
    )
    xr.testing.assert_identical(restore_input_layout(gridded, data), data)
    xr.testing.assert_identical(to_step_grid(gridded), gridded)
    np.testing.assert_array_equal(
        by_date(gridded)["x"].sel(time=data["time"]).transpose(*data["x"].dims), data["x"]
    )


def test_gaps_become_missing_steps():
    np.testing.assert_equal(to_step_grid(make_dataset([0, 1, 4]))["x"].values[0], [0, 1, NAN, NAN, 2])


def test_irregular_times_of_day_floor_to_daily_steps():
    gridded = to_step_grid(
        make_dataset(pd.to_datetime(["2024-03-01 09:00", "2024-03-02 23:30", "2024-03-04 00:10"]))
    )
    np.testing.assert_equal(gridded["x"].values[0], [0, 1, NAN, 2])


def test_hourly_steps_stay_even_across_daylight_saving_transition():
    data = make_dataset(pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Amsterdam"))
    np.testing.assert_array_equal(to_step_grid(data)["x"], data["x"])


def test_seasons_on_shared_axis_are_trimmed():
    values = np.full((2, 400), NAN)
    values[0, :20] = values[1, -20:] = 1
    assert to_step_grid(make_dataset(np.arange(400), values)).sizes["step"] == 20


def test_grid_round_trip_without_series_dimension():
    data = make_dataset([1, 2, 3]).isel(series=0)
    xr.testing.assert_identical(restore_input_layout(to_step_grid(data), data), data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame(), "read_series"),
        (make_dataset([1]).rename(time="day"), "no 'time'"),
        (make_dataset([1]).rename(series="bed"), "rename"),
        (make_dataset([0, 1, 10**9]), "limit"),
        (make_dataset(["x", "y"]), "dates or numbers"),
    ],
)
def test_grid_conversion_rejects_invalid_data(data, message):
    with pytest.raises(InputError, match=message):
        to_step_grid(data)


def test_to_table_expands_extra_dimensions_and_drops_padding():
    result = xr.Dataset(
        {"p": (("series", "step", "stage"), np.arange(8).reshape(2, 2, 2))},
        {"series": ["a", "b"], "stage": ["bud", "ripe"], "time": (("series", "step"), [[1, 2], [5, NAN]])},
    )
    table = to_table(result)
    assert list(table) == ["series", "time", "p_bud", "p_ripe"]
    assert table.to_numpy().tolist() == [["a", 1, 0, 1], ["a", 2, 2, 3], ["b", 5, 4, 5]]
