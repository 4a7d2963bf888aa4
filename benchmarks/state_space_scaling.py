"""The time of `StateSpace` when the number of series or steps grows tenfold, on simulated data."""

from functools import partial

import numpy as np
from common import get_peak_megabytes, measure_seconds, print_table

import plantppl as pp

SIZES = [(1000, 365), (10_000, 365), (1, 10_000), (1, 100_000)]


def measure_size(series_count, step_count):
    data = pp.simulate.greenhouse(beds=series_count, trusses=1, days=step_count)[
        ["brix", "stem", "irrigation", "vpd"]
    ]
    # Numeric times, because 100,000 days overflow nanosecond timestamps.
    data = data.assign_coords(
        time=(data.time.dims, np.tile(np.arange(step_count, dtype=float), (series_count, 1)))
    )
    model = pp.StateSpace("brix", "stem", ["irrigation", "vpd"])
    repeats = 3 if series_count == 1 else 1
    durations = [
        measure_seconds(partial(method, data), repeats, warmup_count=0)
        for method in (model.fit, model.predict)
    ]
    return [f"{series_count:,} x {step_count:,}", *durations, round(get_peak_megabytes())]


if __name__ == "__main__":
    measure_size(2, 50)  # warm-up
    print_table(
        ["Series x steps", "Fit, s", "Predict, s", "Peak so far, MB"], [measure_size(*size) for size in SIZES]
    )
