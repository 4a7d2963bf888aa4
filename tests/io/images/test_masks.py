import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, PngImagePlugin

import plantppl as pp

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_manifest(options=None, **columns):
    return pp.read_frames(pd.DataFrame(columns), **(options or {}))


def round_trip_scribbles(scribbles, name="scribbles.png", **options):
    Image.new("RGB", scribbles.size).save("a.png")
    scribbles.save(name)
    frames = read_manifest(options, image=["a.png"] * 2, scribbles=[name, None])
    assert (frames.scribbles[1] == -1).all()
    return frames.scribbles.values[0].ravel().tolist()


def test_scribbles_accept_class_indices_or_colors():
    assert round_trip_scribbles(Image.fromarray(np.uint8([[0, 2, 255]]))) == [0, 2, -1]
    colors = np.uint8([[[0, 158, 115, 255], [0, 0, 0, 255], [9, 99, 9, 0]]])
    assert round_trip_scribbles(Image.fromarray(colors)) == [1, 0, -1]
    with pytest.raises(pp.InputError, match="#096309"):
        round_trip_scribbles(Image.fromarray(colors[..., :3]))
    with pytest.raises(pp.InputError, match="JPEG"):
        round_trip_scribbles(Image.new("L", (3, 1)), "scribbles.jpg")


@pytest.mark.parametrize("mode", ["L", "RGB", "P"])
def test_black_and_white_scribbles_require_white_option(mode):
    scribbles = Image.fromarray(np.uint8([[0, 255]])).convert(mode)
    with pytest.raises(pp.InputError, match="white="):
        round_trip_scribbles(scribbles)
    assert round_trip_scribbles(scribbles, white="class") == [0, 1]
    assert round_trip_scribbles(scribbles, white="undrawn") == [0, -1]


def make_result(masks, **coords):
    return xr.Dataset(
        {"mask": (("frame", "y", "x"), masks)}, {name: ("frame", values) for name, values in coords.items()}
    )


@given(class_count=st.integers(1, 255), save_as_rgba=st.booleans())
def test_written_masks_read_back_as_scribbles(tmp_path_factory, class_count, save_as_rgba):
    masks = np.random.default_rng(class_count).integers(-1, class_count, (2, 6, 8))
    paths = pp.write_masks(make_result(masks), tmp_path_factory.mktemp("masks"))
    if save_as_rgba:  # as an editor may save them
        for path in paths:
            Image.open(path).convert("RGBA").save(path)
    assert_array_equal(read_manifest(image=paths, scribbles=paths).scribbles, masks)


def test_masks_use_image_names_and_sizes_within_directory(tmp_path):
    masks = np.ones((2, 6, 8), np.int8)
    paths = pp.write_masks(
        make_result(masks, file=["../up/a.jpg", "c:\\b.png"], height=[6, 3], width=[8, 4]), "out"
    )
    assert [path.as_posix() for path in paths] == ["out/a_mask.png", "out/b_mask.png"]
    assert_array_equal(Image.open(paths[1]), np.ones((3, 4)))
    paths = pp.write_masks(make_result(masks, file=["day1/a.jpg", "day2/A.jpg"]), "out")
    assert [path.name for path in paths] == ["a_0_mask.png", "A_1_mask.png"]


def test_write_masks_replaces_only_its_output(tmp_path):
    masks = make_result(np.ones((1, 6, 8), np.int8), file=["a.jpg"])
    (path,) = pp.write_masks(masks * 0, ".")
    pp.write_masks(masks, ".")
    assert np.all(Image.open(path))
    Image.fromarray(RGB).save(path)
    with pytest.raises(pp.InputError, match="exists"):
        pp.write_masks(masks, ".")
    assert_array_equal(Image.open(path), RGB)


def test_edited_mask_with_intact_metadata_is_not_replaced():
    masks = make_result(np.ones((1, 6, 8), np.int8))
    (path,) = pp.write_masks(masks, ".")
    image, png_info = Image.open(path), PngImagePlugin.PngInfo()
    for key, text in image.text.items():
        png_info.add_text(key, text)
    image = image.copy()
    image.putpixel((0, 0), 2)
    image.save(path, pnginfo=png_info)
    with pytest.raises(pp.InputError, match="exists"):
        pp.write_masks(masks, ".")
