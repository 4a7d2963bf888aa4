"""Coverage-guided fuzzing of the readers: anything but a result or an `InputError` is a failure.

Usage: pip install atheris; python tests/io/fuzz_readers.py DIRECTORY -max_total_time=120

DIRECTORY holds the corpus, and `DIRECTORY/failures` one input per failing source line.
"""

import contextlib
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["plantppl"]):
    from plantppl import InputError, read_cube, read_frames, read_series, read_spectra

SERIES = [
    "series,time,x,cv\na,2024-03-01 10:00:01.5+01:00,1.5,Leaf\na,2024-03-02T10:00Z,-9999,leaf\nb,2024-03-02 9:00Z,,x\n",
    "Trial\n\nseries;Date;Time;x\n;;;°C\n007;13.03.24;1:00 PM;1.234,5\nNA;4. März 2024;24:00;7 %\n",
    'time\tx\ty\n20240301\t"1e3"\t#N/A\n20240302\t2\t-\n',
    "day x\n1 2\n2.5 3\n45355 4\n",
]
HEADER = (
    "ENVI\nsamples = 2\nlines = 2\nbands = 2\ndata type = 12\ninterleave = bil\nbyte order = 0\nheader offset = 0\n"
    "wavelength units = nm\nwavelength = {450,\n550}\nbbl = {1,1}\ndata ignore value = 0\n"
    "reflectance scale factor = 10\n"
)
# The first byte of an input selects one of these: a file name, its reader, and seed inputs.
TARGETS = [
    ("a.csv", read_series, SERIES),
    ("a.csv", partial(read_series, step="1D", aggregate="sum", dayfirst=True, timezone="CET"), SERIES),
    (
        "a.csv",
        read_spectra,
        ["leaf,450 nm,550 nm,rep1\na,0.1,0.2,1\nb,1,2,2\n", "wavelength,a\n450,1\n550,2\n"],
    ),
    ("a.csv", read_frames, ["image,series,time,page,area\na.png,p,2024-03-01,0,1.5\n,p,2024-03-02,,\n"]),
    ("a.hdr", lambda path: read_cube(path).values, [HEADER]),
]


def run_input(directory, data):
    name, read, _ = TARGETS[sum(data[:1]) % len(TARGETS)]
    (path := directory / "work" / name).write_bytes(data[1:])
    try:
        with warnings.catch_warnings(action="error"), contextlib.suppress(InputError):
            read(path)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last_frame = [frame for frame in frames if "plantppl" in frame.filename][-1]
        failure_path = (
            directory
            / "failures"
            / f"{Path(last_frame.filename).stem}-{last_frame.lineno}-{type(error).__name__}"
        )
        if not failure_path.exists():
            failure_path.write_bytes(data)
            print("Failure:", failure_path.name, repr(error), data)


if __name__ == "__main__":
    from PIL import Image

    directory = Path(sys.argv[1])
    for subdirectory in ("corpus", "failures", "work"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    (directory / "work/a.dat").write_bytes(bytes(range(16)))
    Image.new("RGB", (2, 2)).save(directory / "work/a.png")
    for target, (_, _, texts) in enumerate(TARGETS):
        for number, text in enumerate(texts):
            (directory / f"corpus/{target}-{number}").write_bytes(bytes([target]) + text.encode())
    options = ["-max_len=600", "-timeout=30", f"-artifact_prefix={directory}/failures/", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], str(directory / "corpus"), *options], partial(run_input, directory))
    atheris.Fuzz()
