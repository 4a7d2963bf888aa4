"""Model files round-trip, and damaged ones are rejected."""

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import plantppl as pp
from plantppl.io.archive import read_archive, write_archive

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=8,
)


ARRAYS = numpy_strategies.arrays(
    st.sampled_from(["f4", "f8", "i8", "i4", "u1", "bool"]),
    numpy_strategies.array_shapes(min_dims=0, min_side=0),
)


@pytest.fixture(scope="module")
def saved_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.nc"
    pp.StateSpace("brix", "stem").fit(pp.simulate.greenhouse(beds=2, days=20), steps=2).save(path)
    return path


@given(header=JSON_VALUES, array=ARRAYS)
def test_header_and_array_round_trip(tmp_path_factory, header, array):
    path = tmp_path_factory.mktemp("file") / "model.nc"
    write_archive(path, "model", {"value": header}, {"array": array})
    loaded_header, loaded_arrays = read_archive(path, "model")
    assert loaded_header == {"value": header}
    np.testing.assert_array_equal(loaded_arrays["array"], array, strict=True)


def test_save_replaces_only_model_or_empty_file(saved_model_path, tmp_path):
    model, path = pp.load(saved_model_path), tmp_path / "target.nc"
    xr.Dataset({"brix": 6.0}).to_netcdf(path)
    with pytest.raises(pp.InputError, match="not a plantppl model"):
        model.save(path)
    assert xr.load_dataset(path)["brix"] == 6.0
    path.write_bytes(b"")
    model.save(path)
    model.save(path)
    assert pp.load(path).fitted


def copy_with_header(saved_model_path, path, **changes):
    header, arrays = read_archive(saved_model_path, "model")
    write_archive(path, "model", header | changes, arrays)


def build_hdf5_modifier(modify):
    def write_modified_copy(saved_model_path, path):
        path.write_bytes(saved_model_path.read_bytes())
        with h5py.File(path, "r+") as file:
            modify(file)

    return write_modified_copy


# Functions that write an invalid file, by the expected error message.
INVALID_FILE_WRITERS = {
    "truncated": lambda saved_model_path, path: path.write_bytes(saved_model_path.read_bytes()[:-500]),
    "not a plantppl": lambda saved_model_path, path: path.write_bytes(b"\x80\x04cos\nsystem\n."),
    "netCDF, but not": lambda saved_model_path, path: xr.Dataset({"a": 1}).to_netcdf(path),
    "Upgrade plantppl": build_hdf5_modifier(lambda file: file.attrs.create("format_version", 99)),
    "damaged": build_hdf5_modifier(
        lambda file: file["weights.scales.loc"].write_direct(file["weights.scales.log_sd"][:])
    ),
    "the limit is 1 GiB": build_hdf5_modifier(
        lambda file: file.create_dataset("big", (10**6, 10**5), "f8", chunks=True)
    ),
    "no model of the kind": lambda saved_model_path, path: copy_with_header(
        saved_model_path, path, kind="os.system"
    ),
    "no model file": lambda saved_model_path, path: None,
}


@pytest.mark.parametrize("message", INVALID_FILE_WRITERS)
def test_load_rejects_invalid_file(saved_model_path, tmp_path, message):
    INVALID_FILE_WRITERS[message](saved_model_path, tmp_path / "bad.nc")
    with pytest.raises(pp.InputError, match=message):
        pp.load(tmp_path / "bad.nc")
