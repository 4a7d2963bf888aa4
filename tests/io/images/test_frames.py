import pickle

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import plantppl as pp

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
STACK = np.random.default_rng(1).random((5, 6, 8), np.float32)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_manifest(options=None, **columns):
    return pp.read_frames(pd.DataFrame(columns), **(options or {}))


def read_pixels(path):
    return pp.read_frames(path).image[0].transpose("y", "x", "channel").values


@given(
    suffix=st.sampled_from(["png", "tif"]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    shape=st.tuples(st.integers(2, 9), st.integers(5, 9), st.integers(1, 4)),
)
def test_grayscale_and_rgb_with_optional_alpha(tmp_path_factory, suffix, dtype, shape):
    max_value, path = np.iinfo(dtype).max, tmp_path_factory.mktemp("frames") / f"a.{suffix}"
    values = np.random.default_rng(0).integers(1, max_value, shape, dtype)
    values[0, 1, -1] = 0
    has_alpha = shape[2] in (2, 4)
    if suffix == "png":
        path.write_bytes(imagecodecs.png_encode(values))
    else:
        photometric = "rgb" if shape[2] > 2 else "minisblack"
        tifffile.imwrite(
            path, values.squeeze(), photometric=photometric, extrasamples=[2] if has_alpha else None
        )
    expected = values[..., : shape[2] - has_alpha] / max_value
    if has_alpha:
        expected[0, 1] = np.nan
    assert_allclose(read_pixels(path), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.jpg", "RGB"),
        ("a.jpg", "L"),
        ("a.jpg", "CMYK"),
        ("a.png", "P"),
        ("a.png", "1"),
        ("a.tif", "P"),
        ("a.tif", "1"),
    ],
)
def test_other_modes_match_pillow(name, mode):
    Image.fromarray(RGB).convert(mode).save(name)
    with Image.open(name) as image:
        expected = np.atleast_3d(image.convert("L" if mode in ("1", "L") else "RGB")) / 255
    assert_allclose(read_pixels(name), expected, atol=1e-6)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(suffix, orientation):
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    image.save(f"a.{suffix}", exif=image.getexif())
    expected = ImageOps.exif_transpose(Image.open("a.jpg") if suffix == "jpg" else image)
    assert_allclose(read_pixels(f"a.{suffix}"), np.asarray(expected) / 255, atol=1e-6)


@pytest.mark.parametrize("layout", ["pages", "appended", "planes", "interleaved", "channels last", "imagej"])
def test_multichannel_tiff_layouts(layout):
    values = np.random.default_rng(0).random((5, 12, 14), np.float32)
    channels_last = values.transpose(1, 2, 0)
    if layout == "appended":
        for channel in values:
            tifffile.imwrite("a.tif", channel, append=True)
    else:
        data, options = {
            "pages": (values, {}),
            "planes": (values, {"photometric": "minisblack", "planarconfig": "separate"}),
            "interleaved": (channels_last, {"photometric": "minisblack", "planarconfig": "contig"}),
            "channels last": (channels_last, {}),
            "imagej": (values, {"imagej": True, "metadata": {"axes": "CYX"}}),
        }[layout]
        tifffile.imwrite("a.tif", data, **options)
    assert_array_equal(read_pixels("a.tif"), channels_last)


def test_tiff_stack_is_read_by_page():
    tifffile.imwrite("a.tif", STACK, imagej=True, metadata={"axes": "ZYX"})
    assert_array_equal(read_manifest(image=["a.tif"] * 2, page=[3, 0]).image[:, 0], STACK[[3, 0]])
    with pytest.raises(pp.InputError, match="'page'"):
        pp.read_frames("a.tif")
    for page, message in ((5, "no page 5"), (-1, "non-negative integer"), (0.5, "non-negative integer")):
        with pytest.raises(pp.InputError, match=message):
            read_manifest(image=["a.tif"], page=[page])


def test_manifest_with_mixed_sizes_and_unobserved_frame(tmp_path):
    (tmp_path / "lab").mkdir()
    Image.fromarray(RGB).save("lab/a.png")
    Image.fromarray(RGB[:4, :5, 0]).save("lab/b.png")
    (tmp_path / "lab" / "frames.csv").write_text(
        "Image,series,Time,z,area,x\na.png,007,2024-05-01,0,1.5,1\nb.png,007,2024-05-02,1,,2\n,010,2024-05-03,2,3,3\n"
    )
    frames = pp.read_frames("lab/frames.csv")
    assert (frames.image.dims, frames.image.dtype) == (("frame", "channel", "y", "x"), np.float32)
    expected = np.full((3, 3, 6, 8), np.nan)
    expected[0], expected[1, :, :4, :5] = RGB.transpose(2, 0, 1) / 255, RGB[:4, :5, 0] / 255
    assert_allclose(frames.image, expected, rtol=1e-6)
    assert frames.series.values.tolist() == ["007", "007", "010"]
    assert frames.time[1] == np.datetime64("2024-05-02")
    assert (frames.height[1], frames.width[1], frames.file[1], frames.z[1]) == (4, 5, "b.png", 1)
    assert_array_equal(frames.area, [1.5, np.nan, 3])
    assert_array_equal(frames.table_x, [1, 2, 3])
    xr.testing.assert_identical(pickle.loads(pickle.dumps(frames)), frames)
    frames.to_netcdf("saved.nc")
    xr.testing.assert_equal(pp.read_frames("saved.nc"), frames)


def test_frames_support_dask_chunks():
    pytest.importorskip("dask")
    tifffile.imwrite("a.tif", STACK)
    frames = read_manifest(image=["a.tif"] * 5, page=range(5))
    assert_array_equal(frames.chunk(frame=2).image.max(["channel", "y", "x"]), STACK.max((1, 2)))


def test_directory_or_list_needs_no_manifest(tmp_path):
    for name, intensity in (("b.PNG", 255), ("a.png", 0)):
        Image.new("L", (2, 2), intensity).save(name)
    for ignored_name in ("notes.txt", "._a.png"):
        (tmp_path / ignored_name).write_text("not an image")
    assert_array_equal(pp.read_frames(".").image[:, 0, 0, 0], [0, 1])
    assert_array_equal(pp.read_frames([tmp_path / "b.PNG", "a.png"]).image[:, 0, 0, 0], [1, 0])


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_truncated_image_is_rejected(tmp_path, name):
    Image.fromarray(np.tile(RGB, (9, 9, 1))).save(name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    with pytest.raises(pp.InputError, match=name):
        read_pixels(name)


def test_only_indexed_frame_is_decoded(tmp_path):
    for name in ("a.png", "b.png"):
        Image.fromarray(RGB).save(name)
    frames = pp.read_frames(["a.png", "b.png"])
    Image.new("RGB", (2, 2)).save("a.png")
    assert_allclose(frames.image[1, 0], RGB[..., 0] / 255, rtol=1e-6)
    with pytest.raises(pp.InputError, match="a.png has changed"):
        frames.image[0].compute()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"images": ["a.png"]}, "Did you mean 'images'"),
        ({"image": ["a.png", "gone.png"]}, "row 2.*gone.png"),
        ({"image": ["a.gif"]}, "not a PNG"),
        ({"image": [None], "area": [1]}, "image"),
        ({"image": ["a.png", "five.tif"]}, "3 channels.*five.tif has 5"),
        ({"image": ["a.png"], "scribbles": ["small.png"]}, "original size"),
    ],
)
def test_invalid_manifest_row_is_reported(columns, message):
    for name in ("a.png", "a.gif"):
        Image.fromarray(RGB).save(name)
    Image.new("L", (2, 2)).save("small.png")
    tifffile.imwrite("five.tif", STACK)
    with pytest.raises(pp.InputError, match=message):
        read_manifest(**columns)


@pytest.mark.parametrize("engine", ["netcdf4", "scipy"])
def test_netcdf_stack_on_time_and_z(engine):
    values = np.random.default_rng(0).random((2, 3, 4, 6, 8), np.float32)
    stack = xr.Dataset(
        {
            "scan": (("time", "z", "wavelength", "y", "x"), values),
            "mass": ("time", [1.0, 2.0], {"units": "g"}),
        },
        {"time": [10, 20], "wavelength": [1, 2, 3, 4], "series": "plant"},
    )
    stack.transpose("x", "time", "wavelength", ...).to_netcdf("a.nc", engine=engine)
    frames = pickle.loads(pickle.dumps(pp.read_frames("a.nc")))
    assert_array_equal(frames.image, values.reshape(6, 4, 6, 8))
    assert_array_equal(
        [frames.time, frames.z, frames.mass], [[10] * 3 + [20] * 3, [0, 1, 2] * 2, [1] * 3 + [2] * 3]
    )
    assert (frames.series[5], frames.mass.units, frames.wavelength.dims) == ("plant", "g", ("channel",))
    assert_array_equal(
        read_manifest(image=["a.nc"] * 2, time=[20, 10], z=[1, 2]).image, values[[1, 0], [1, 2]]
    )
    with pytest.raises(pp.InputError, match="0 frames at time = 15"):
        read_manifest(image=["a.nc"], time=[15], z=[0])


@pytest.mark.parametrize(("dtype", "max_value"), [("u1", 255), ("u2", 65535), ("i4", 1)])
def test_netcdf_integer_image_with_fill_value(dtype, max_value):
    image = xr.DataArray(np.array([[0, 7, 200]], dtype), dims=("y", "x"), name="grey")
    image.to_netcdf("a.nc", encoding={"grey": {"_FillValue": 7}})
    assert_allclose(read_pixels("a.nc").ravel(), [0, np.nan, 200 / max_value], rtol=1e-6)


@pytest.mark.parametrize("name", ["komatsuna", "coffee-leaf", "pasture-biomass"])
def test_real_frames_match_pillow(shared_data, name):
    directory = shared_data / "frames" / name
    frames, table = (
        pp.read_frames(directory / "measurements.csv"),
        pd.read_csv(directory / "measurements.csv", dtype=str),
    )
    assert_array_equal(frames.series, table.series)
    assert_allclose(frames[table.columns[-1]], table.iloc[:, -1].astype(float))
    expected = np.asarray(Image.open(directory / table.image[50])).transpose(2, 0, 1) / 255
    assert_allclose(frames.image[50], expected, rtol=1e-6)


def test_real_volume_matches_measurements(shared_data):
    directory = shared_data / "frames" / "electrode"
    table = pd.read_csv(directory / "measurements.csv").assign(image=directory / "volume.nc")
    frames = pp.read_frames(table, variable="phase").isel(frame=[0, 100, 250])
    assert_allclose((frames.image > 0).mean(["channel", "y", "x"]), frames.particle_fraction, atol=1e-6)


def test_manifest_unifies_spellings_and_drops_footnotes(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "Leaf.png")
    rows = [
        "series,kind,image",
        "plant1,Healthy,Leaf.png",
        "Plant1 ,healthy ,Leaf.png",
        "plant1,healthy,Leaf.png",
    ]
    (tmp_path / "a.csv").write_text("\n".join([*rows, "plant1,,", "Exported on 3 May", ""]))
    frames = pp.read_frames(tmp_path / "a.csv")
    assert frames["series"].values.tolist() == ["plant1"] * 4  # the fourth was not observed
    assert frames["kind"].values.tolist() == ["healthy"] * 3 + [""]
