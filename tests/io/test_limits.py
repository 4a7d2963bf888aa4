"""Readers reject files that exceed the size limits or refer to other files and URLs."""

import contextlib
import resource
import select
import socket
import struct
import subprocess
import sys
import zlib

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import plantppl as pp

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

REJECTION_SCRIPT = """
import sys, time
import plantppl as pp

for reader, path in zip(sys.argv[1::2], sys.argv[2::2]):
    read, start = getattr(pp, reader), time.process_time()
    try:
        read(path)
    except pp.InputError as error:
        assert time.process_time() - start < 5, path
        print(error)
"""


def write_png_header(path, width, height):
    parts = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(b"0"),
        b"IEND",
    )
    chunks = [struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def write_empty_netcdf(path, chunks=None, **sizes):
    with netCDF4.Dataset(path, "w") as file:
        for name, size in sizes.items():
            file.createDimension(name, size)
        file.createVariable("values", "f4", tuple(sizes), zlib=True, chunksizes=chunks)


def write_tiff_with_tags(path, **tags):
    tifffile.imwrite(path, np.zeros((16, 16), "u1"), tile=(16, 16), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages.first.tags[name].overwrite(value)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_oversized_files_are_rejected_quickly_under_memory_limit(tmp_path):
    layout = "ENVI\ndata type = 4\ninterleave = bip\nlines = {}\nsamples = {}\nbands = {}\n"
    headers = {
        "bands": layout.format(1, 1, 10**9),
        "lines": layout.format(10**6, 10**4, 1000),
        "gzip": layout.format(10**4, 10**4, 100) + "file compression = 1\n",
        "long": layout.format(1, 1, 1) + ";" * 5_000_000,
    }
    for name, text in headers.items():
        (tmp_path / f"{name}.hdr").write_text(text)
        (tmp_path / f"{name}.dat").write_bytes(bytes(4))
    write_png_header(tmp_path / "huge.png", 50_000, 50_000)
    write_png_header(tmp_path / "wide.png", 50_000, 1)
    write_png_header(tmp_path / "tall.png", 1, 50_000)
    (tmp_path / "padded.csv").write_text("image\nwide.png\ntall.png\n")
    write_tiff_with_tags(tmp_path / "huge.tif", ImageWidth=2**21, ImageLength=2**21, TileWidth=2**10)
    write_tiff_with_tags(tmp_path / "tiles.tif", TileWidth=2**16, TileLength=2**16)
    write_empty_netcdf(tmp_path / "side.nc", y=2**31, x=1, band=1)
    write_empty_netcdf(tmp_path / "chunks.nc", (1000, 1000, 900), y=1000, x=1000, band=900)
    write_empty_netcdf(tmp_path / "frames.nc", time=10**6, z=10**6, y=1, x=1)
    write_empty_netcdf(tmp_path / "spectra.nc", sample=10**7, band=1000)
    write_empty_netcdf(tmp_path / "maps.nc", y=10**5, x=10**5, band=2)
    with netCDF4.Dataset(tmp_path / "maps.nc", "a") as file:
        file.createVariable("labels", "u1", ("y", "x"), zlib=True)
    cases = [
        ("read_cube", "bands.hdr", "10,000 bands"),
        ("read_cube", "lines.hdr", "truncated"),
        ("read_cube", "gzip.hdr", "decompresses"),
        ("read_cube", "long.hdr", "4,000,000 bytes"),
        ("read_cube", "huge.tif", "1,000,000 pixels per side"),
        ("read_cube", "tiles.tif", "tiles"),
        ("read_cube", "side.nc", "10,000,000 per dimension"),
        ("read_cube", "chunks.nc", "chunks"),
        ("read_cube", "maps.nc", "maps"),
        ("read_frames", "huge.png", "80,000,000 pixels"),
        ("read_frames", "huge.tif", "80,000,000 pixels"),
        ("read_frames", "padded.csv", "fits every image"),
        ("read_frames", "frames.nc", "1,000,000"),
        ("read_spectra", "spectra.nc", "500,000,000 values"),
    ]
    process = subprocess.run(
        [sys.executable, "-c", REJECTION_SCRIPT, *(argument for case in cases for argument in case[:2])],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    for (_, _, expected_message), message in zip(cases, process.stdout.splitlines(), strict=True):
        assert expected_message in message


@pytest.fixture
def url(monkeypatch):
    """The URL of a local socket. The test fails if anything connects to it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/a.tif"
        assert not select.select([server], [], [], 0)[0], "a reader connected"


def test_urls_are_rejected(url):
    for path in (url, f"/vsicurl/{url}"):
        for read in (pp.read_cube, pp.read_cubes, pp.read_spectra, pp.read_frames):
            with pytest.raises(pp.InputError):
                read(path)
        for read, column in ((pp.read_cubes, "cube"), (pp.read_frames, "image")):
            with pytest.raises(pp.InputError, match="Only local files"):
                read(pd.DataFrame({column: [path]}))


def test_geotiff_cannot_redirect_gdal(tmp_path, url):
    vrt_text = (
        '<VRTDataset rasterXSize="2" rasterYSize="2"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>/vsicurl/{url}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    for name in ("virtual.tif", "a.tif.msk", "a.tif.ovr"):
        (tmp_path / name).write_text(vrt_text)
    item = f'<Item name="OVERVIEW_FILE" domain="OVERVIEWS">/vsicurl/{url}</Item>'
    overviews = f"<GDALMetadata>{item}</GDALMetadata>"
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2, 2), "u1"), extratags=[(42112, "s", 0, overviews)])
    assert pp.read_cube(tmp_path / "a.tif").sum() == 4
    with pytest.raises(pp.InputError, match="not GeoTIFF"):
        pp.read_cube(tmp_path / "virtual.tif")


@pytest.mark.parametrize("storage", ["link", "external", "virtual"])
def test_netcdf_with_external_data_is_rejected(tmp_path, storage):
    other_path = str(tmp_path / "other.h5")
    with h5py.File(other_path, "w") as file:
        file["values"] = np.ones((2, 2, 2))
    with h5py.File(tmp_path / "a.nc", "w") as file:
        if storage == "link":
            file["image"] = h5py.ExternalLink(other_path, "values")
        elif storage == "external":
            file.create_dataset("image", (2, 2, 2), "u1", external=[(other_path, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2, 2, 2), float)
            layout[:] = h5py.VirtualSource(other_path, "values", (2, 2, 2))
            file.create_virtual_dataset("image", layout)
    for read in (pp.read_cube, pp.read_spectra, pp.read_frames):
        with pytest.raises(pp.InputError, match="values themselves"):
            read(tmp_path / "a.nc")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(
    name=st.sampled_from(["a.hdr", "a.tif", "a.png", "a.nc"]),
    changes=st.dictionaries(st.integers(4, 140), st.integers(0, 255), max_size=3),
)
def test_corrupt_header_raises_only_input_error(tmp_path_factory, name, changes):
    path, values = tmp_path_factory.mktemp("damaged") / name, np.arange(24, dtype="u1").reshape(4, 6)
    if name == "a.hdr":
        values.tofile(path.with_suffix(".dat"))
        path.write_text(
            "ENVI\nlines = 4\nsamples = 3\nbands = 2\ndata type = 1\n"
            "interleave = bil\nwavelength = {450,\n550}\nbbl = {1, 1}\n"
        )
    elif name == "a.nc":
        xr.DataArray(values.reshape(4, 3, 2), dims=("y", "x", "band")).to_netcdf(path, engine="scipy")
    else:
        Image.fromarray(values).convert("P").save(path)
    path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(path.read_bytes())))
    for read in (pp.read_cube, lambda path: pp.read_frames(path).image):
        with contextlib.suppress(pp.InputError):
            assert read(path)[:1].values.dtype == np.float32


@pytest.mark.filterwarnings("ignore:Duplicate dimension")
def test_netcdf_variable_with_duplicate_dimension_is_dropped(tmp_path):
    write_empty_netcdf(tmp_path / "a.nc", y=2, x=3, band=4)
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("covariance", "f4", ("y", "y", "band"))
    assert pp.read_cube(tmp_path / "a.nc").shape == (2, 3, 4)
