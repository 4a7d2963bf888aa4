"""Shared benchmark utilities. Run a benchmark from the repository root, as in `python benchmarks/reading.py`."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def get_data_directory(name):
    """Return the directory of the public data set `name`, or exit if it is missing."""
    if not (DATA_DIRECTORY / name).is_dir():
        sys.exit(f"This benchmark needs the public data in ../shared/data/{name}.")
    return DATA_DIRECTORY / name


def measure_seconds(function, repeats=5, warmup_count=1):
    """Return the median wall time of `repeats` calls of `function`, after `warmup_count` calls."""
    durations = []
    for _ in range(warmup_count + repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[warmup_count:])


def measure_on_one_and_two_cores(function, repeats=3):
    """Return the median wall times of `function` with one torch thread and with two.

    The runs alternate, so that a temporary slowdown of the machine affects both.
    """
    import torch

    durations_by_thread_count = {1: [], 2: []}
    for thread_count in (1, 2) * repeats:
        torch.set_num_threads(thread_count)
        durations_by_thread_count[thread_count].append(measure_seconds(function, repeats=1, warmup_count=0))
    return [statistics.median(durations) for durations in durations_by_thread_count.values()]


def measure_command(command):
    """Return the wall time of `command` in seconds, and the peak memory of its largest process in MB, on Linux."""
    # A child inherits its parent's peak memory, so a small intermediate process starts the command.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", script, *command]).split()))


def get_peak_megabytes():
    """Return the peak resident memory of this process in MB, on Linux."""
    status = Path("/proc/self/status").read_text()  # getrusage would include the parent's peak
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def print_table(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |")
    print(flush=True)
