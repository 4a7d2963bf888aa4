"""Time to read a minute logger's file into daily series, against `pandas.read_csv` with parsed dates."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_table

import plantppl as pp

# Beds in the file, date format, separator, decimal mark, step.
CASES = {
    "20 beds, ISO times, daily means": (20, "%Y-%m-%d", ",", ".", "1D"),
    "20 beds, ISO times, every minute kept": (20, "%Y-%m-%d", ",", ".", None),
    "one logger, ISO times, daily means": (1, "%Y-%m-%d", ",", ".", "1D"),
    "one logger, 31.01.2024 and 7,5, daily means": (1, "%d.%m.%Y", ";", ",", "1D"),
}


def write_logger_file(path, row_count, bed_count, date_format, separator, decimal):
    """Write one row per bed and minute, with three sensors, of which the first has 1% missing values."""
    rng = np.random.default_rng(0)
    numbers = np.array(
        [f"{n / 100:.2f}".replace(".", decimal) for n in range(1000, 4000)] + [""] * 30, object
    )
    minutes = [f"{minute // 60:02}:{minute % 60:02}:00" for minute in range(1440)]
    with path.open("w") as file:
        file.write(separator.join(["series", "time", "stem", "temp", "vpd"]) + "\n")
        for day in pd.date_range("2005-01-01", periods=-(-row_count // (1440 * bed_count))).strftime(
            date_format
        ):
            keys = [f"bed{bed}{separator}{day} {minute}" for minute in minutes for bed in range(bed_count)]
            values = numbers[rng.integers(0, [[3030], [3000], [3000]], (3, len(keys)))]
            file.write("\n".join(map(separator.join, zip(keys, *values, strict=True))) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, for a busy machine")
    arguments = parser.parse_args()
    timer = time.process_time if arguments.cpu else time.perf_counter

    def measure_min_time(read, *args, **options):
        durations = []
        for _ in range(arguments.repeats):
            start = timer()
            read(*args, **options)
            durations.append(timer() - start)
        return min(durations)

    results = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "logger.csv")
        for name, (bed_count, date_format, separator, decimal, step) in CASES.items():
            write_logger_file(path, arguments.rows, bed_count, date_format, separator, decimal)
            pandas_seconds = measure_min_time(
                pd.read_csv,
                path,
                sep=separator,
                decimal=decimal,
                parse_dates=["time"],
                dayfirst=date_format.startswith("%d"),
            )
            plantppl_seconds = measure_min_time(pp.read_series, path, step=step)
            results.append([name, pandas_seconds, plantppl_seconds, plantppl_seconds / pandas_seconds])
    print_table(["File", "pandas.read_csv with dates, s", "read_series, s", "Ratio"], results)


if __name__ == "__main__":
    main()
