"""Large tables are resampled in batches, which must not affect the result."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import plantppl as pp
from plantppl.io.series import resampling


@pytest.mark.parametrize("step", ["1h", "1D", "7D"])
def test_batch_size_does_not_change_resampled_series(monkeypatch, three_threads, step):
    rng, times = np.random.default_rng(0), pd.date_range("2024-03-01", periods=500, freq="h")
    beds = pd.DataFrame(
        [
            (f"b{bed}", f"s{bed % 2}", time)
            for n, time in enumerate(times)
            for bed in range(4)
            if n >= 30 * bed
        ],
        columns=["series", "site", "time"],
    )
    beds["stem"], beds["water"] = np.where(
        rng.random((2, len(beds))) < 0.1, np.nan, rng.random((2, len(beds)))
    )
    beds = pd.concat([beds, beds.tail(9)])  # rows that a sum must not count twice
    weather = pd.DataFrame({"site": ["s0", "s1"] * 500, "time": times.repeat(2), "temp": rng.random(1000)})

    def read_tables():
        return pp.read_series([beds, weather], step=step, aggregate={"water": "sum"})

    unbatched = read_tables()
    monkeypatch.setattr(resampling, "BATCH_ROWS", 10)
    xr.testing.assert_identical(read_tables(), unbatched)
    assert unbatched["temp"].notnull().any("step").all()


def test_replicates_do_not_change_inferred_step():
    times = np.repeat([0, *np.arange(1, 3.1, 0.25)], 100_000)
    assert pp.read_series(pd.DataFrame({"time": times, "x": np.arange(len(times))})).sizes["step"] == 13
