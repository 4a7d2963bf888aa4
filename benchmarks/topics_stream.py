"""The topics paper's workload: one pass over ten million pixels of 210 bands, streamed from ENVI files.

    python benchmarks/topics_stream.py [--pixels 10000000]

It writes 4.2 GB of simulated leaves to a temporary directory, and fits a tenth of them and then all, each in a
separate process.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_peak_megabytes, print_table

import plantppl as pp

IMAGE_SHAPE = (250, 400)
BAND_COUNT = 210
REFLECTANCE_SCALE = 10000
SCENE_COUNT = 8


def write_cubes(directory, cube_count):
    """Write `cube_count` ENVI cubes, which repeat eight distinct scenes at different gains."""
    scenes = (
        cube
        for seed in range(SCENE_COUNT // 2)
        for cube in pp.simulate.leaves(leaves=1, days=(6, 11), size=IMAGE_SHAPE, bands=BAND_COUNT, seed=seed)
    )
    for scene_index, scene in zip(range(min(cube_count, SCENE_COUNT)), scenes, strict=False):
        reflectance = scene.transpose("y", "band", "x").values.clip(0)
        header = {
            "samples": IMAGE_SHAPE[1],
            "lines": IMAGE_SHAPE[0],
            "bands": BAND_COUNT,
            "data type": 12,
            "interleave": "bil",
            "byte order": 0,
            "reflectance scale factor": REFLECTANCE_SCALE,
            "wavelength": f"{{{', '.join(map(str, scene['wavelength'].values))}}}",
        }
        header_text = "ENVI\n" + "".join(f"{key} = {value}\n" for key, value in header.items())
        for index in range(scene_index, cube_count, SCENE_COUNT):
            gain = REFLECTANCE_SCALE * (1 + 0.05 * np.sin(index))
            (reflectance * gain).astype("<u2").tofile(directory / f"{index}.bil")
            (directory / f"{index}.hdr").write_text(header_text)


def measure_fit(directory, cube_count):
    """Fit the first `cube_count` cubes in `directory`, and return a table row."""
    start = time.perf_counter()
    manifest = pd.DataFrame({"cube": [str(directory / f"{index}.hdr") for index in range(cube_count)]})
    cubes = pp.read_cubes(manifest)
    model = pp.SpectralTopics().fit(cubes)
    wall_seconds = time.perf_counter() - start
    return [
        f"{model.scaling['pixels']:,.0f}",
        len(model.history.loss),
        wall_seconds,
        time.process_time(),
        round(get_peak_megabytes()),
    ]


def run_in_subprocess(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main(pixel_count):
    cube_count = max(pixel_count // np.prod(IMAGE_SHAPE), 1)
    with tempfile.TemporaryDirectory() as directory:
        run_in_subprocess(write_cubes, Path(directory), cube_count)
        rows = [
            run_in_subprocess(measure_fit, Path(directory), count)
            for count in (max(cube_count // 10, 1), cube_count)
        ]
    print_table(["pixels", "steps", "seconds, with imports", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=10_000_000)
    main(parser.parse_args().pixels)
