"""Input arrays as cubes that are read in row chunks, with their masks and coordinates."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.io.spectral.wavelengths import to_nanometers
from plantppl.models.topics.corpus.dead_tissue import bin_spectra, find_plant_region
from plantppl.names import find_name

type SpectralData = xr.DataArray | xr.Dataset | Sequence[xr.DataArray | xr.Dataset]

BLOCK_SIZE = 5  # words co-occur if they are in the same square block of this many pixels per side
RED_NM = 670.0
NEAR_INFRARED_NM = 800.0


def to_arrays(data: SpectralData) -> list[xr.DataArray]:
    """Validate one array or a list of them. The other variables of a Dataset become coordinates."""
    arrays = [_to_array(item) for item in (data if isinstance(data, list | tuple) else [data])]
    if not arrays:
        raise InputError("The list of cubes is empty.")
    return arrays


def get_pixel_dims(array: xr.DataArray) -> list[Hashable]:
    """Return the dimensions other than `band` in canonical order, with y and x last."""
    dims = (dim for dim in array.dims if dim != "band")
    return sorted(dims, key=lambda dim: (dim == "x", dim == "y", str(dim)))


def get_wavelengths(array: xr.DataArray) -> np.ndarray | None:
    """Return the coordinate `wavelength` in nm, or `band` if its values are too large to be indices."""
    if "wavelength" in array.coords and array["wavelength"].dims == ("band",):
        return to_nanometers(
            array["wavelength"].values, array["wavelength"].attrs.get("units", ""), "The data"
        )
    band = array["band"].values
    return band.astype(float) if band.dtype.kind in "fiu" and band.min() >= 250 else None


def compute_ndvi(spectra: np.ndarray, wavelengths: np.ndarray | None) -> np.ndarray | None:
    """Return the NDVI of `spectra` (..., band), or None if a red or near-infrared band is missing."""
    if wavelengths is None:
        return None
    distances = [abs(wavelengths - center) for center in (RED_NM, NEAR_INFRARED_NM)]
    if max(distance.min() for distance in distances) > 40:
        return None
    red, infrared = (spectra[..., distance <= distance.min() + 10].mean(-1) for distance in distances)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (infrared - red) / (infrared + red)


def add_ndvi_mask(array: xr.DataArray, min_ndvi: float | None) -> xr.DataArray:
    """Add a `mask`, unless one exists, where NDVI > `min_ndvi` and on the dead tissue of an image's plant."""
    if min_ndvi is None or "mask" in array.coords:
        return array
    masks = []
    for cube in split_into_cubes(array):
        ndvi, binned = cube.compute_ndvi_and_bins()
        masks.append(find_plant_region(ndvi, binned, min_ndvi) if cube.is_image else ndvi > min_ndvi)
    dims = get_pixel_dims(array)
    return array.assign_coords(
        mask=(dims, np.reshape(masks, [array.sizes[dim] for dim in dims]), {"min_ndvi": min_ndvi})
    )


def has_user_mask(array: xr.DataArray) -> bool:
    """Return whether `array` has a mask that is not derived from NDVI, so that its boundary is certain."""
    return "mask" in array.coords and "min_ndvi" not in array.coords["mask"].attrs


@dataclass(frozen=True, eq=False)
class Cube:
    """An image (row, column, band), or a table (row, band) that is treated as one column wide."""

    array: xr.DataArray

    @property
    def name(self) -> str:
        return str(self.array.attrs.get("source", "The data"))

    @cached_property
    def is_image(self) -> bool:
        return self.array.ndim == 3

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns."""
        return self.array.shape[0], self.array.shape[1] if self.is_image else 1

    @cached_property
    def wavelengths(self) -> np.ndarray | None:
        return get_wavelengths(self.array)

    @cached_property
    def mask(self) -> np.ndarray | None:
        """The boolean plant mask (row, column), if the array has one."""
        if "mask" not in self.array.coords:
            return None
        values = self.broadcast_coordinate("mask")
        return values if values.dtype == bool else pd.notna(values) & (values != 0)

    def broadcast_coordinate(self, name: str) -> np.ndarray:
        """Return the values of the coordinate `name` with shape (row, column)."""
        variable = self.array.coords[name].variable
        if "band" in variable.dims:
            raise InputError(f"{self.name}: '{name}' varies by band. It needs one value per pixel.")
        sizes = dict(zip(self.array.dims[:-1], self.array.shape, strict=False))
        return np.asarray(variable.set_dims(sizes).values).reshape(self.shape)

    def find_coordinate(self, name: str) -> str | None:
        """Return the array's spelling of the coordinate `name`, or None if it is absent."""
        return find_name(name, self.array.coords)

    def find_replicate_coordinate(self) -> str | None:
        """Return the coordinate `leaf` of a table, if it is complete and has several rows for some of its leaves."""
        if self.is_image or (name := self.find_coordinate("leaf")) is None:
            return None
        leaves = pd.Series(self.broadcast_coordinate(name).ravel())
        return name if leaves.notna().all() and 1 < leaves.nunique() < len(leaves) else None

    def split_rows(self, min_pixels: int) -> list[slice]:
        """Return block-aligned row slices. All but the last have at least `min_pixels` pixels."""
        height = BLOCK_SIZE * math.ceil(min_pixels / (BLOCK_SIZE * self.shape[1]))
        return [slice(top, min(top + height, self.shape[0])) for top in range(0, self.shape[0], height)]

    def read_rows(self, rows: slice) -> np.ndarray:
        """Return the float32 spectra (pixel, band) of `rows`."""
        return np.asarray(self.array.variable[rows].values, np.float32).reshape(-1, self.array.shape[-1])

    def sample_plant_spectra(self, row_count: int = 8, column_count: int = 32) -> np.ndarray:
        """Return up to `row_count` x `column_count` spectra (pixel, band), chosen by the shape and mask only."""
        if not self.is_image:
            row_count, column_count = min(row_count * column_count, self.shape[0]), 2
        mask = np.broadcast_to(True, self.shape) if self.mask is None else self.mask
        cumulative_counts = (np.ones(len(mask)) if self.mask is None else mask.sum(1)).cumsum()
        quantiles = (np.arange(row_count) + 0.5) * cumulative_counts[-1] / row_count
        rows = np.unique(np.searchsorted(cumulative_counts, quantiles))
        if self.array.chunks or not self.is_image:  # one read, so that no Dask chunk is read twice
            values = np.asarray(self.array.variable[rows].values, np.float32)
            row_spectra = list(values.reshape(len(rows), self.shape[1], -1))
        else:
            row_spectra = [self.read_rows(slice(row, row + 1)) for row in rows.tolist()]
        samples = []
        for row, spectra in zip(rows, row_spectra, strict=True):
            columns = np.flatnonzero(mask[row])
            samples.append(spectra[columns[:: len(columns) // column_count + 1]])
        return np.concatenate(samples)

    def compute_ndvi_and_bins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the NDVI (row, column) and the binned spectra (row, column, bin), from one pass over the data."""
        if compute_ndvi(np.ones(self.array.shape[-1]), self.wavelengths) is None:
            raise InputError(
                f"{self.name} has no wavelengths near {RED_NM:g} and {NEAR_INFRARED_NM:g} nm, which NDVI needs. "
                "Give it a mask instead."
            )
        # Each row slice of a Dask array would read an entire Dask chunk.
        blocks = (
            [self.array.data.astype(np.float32)]
            if self.array.chunks
            else map(self.read_rows, self.split_rows(8192))
        )
        chunks = [
            np.asarray(
                np.concatenate(
                    [cast(np.ndarray, compute_ndvi(block, self.wavelengths))[..., None], bin_spectra(block)],
                    -1,
                )
            )
            for block in blocks
        ]
        values = np.concatenate(chunks).reshape(*self.shape, -1)
        return values[..., 0], values[..., 1:]


def split_into_cubes(array: xr.DataArray) -> list[Cube]:
    """Return one cube for each index of the outer dimensions, such as leaf and day."""
    array = array.transpose(*get_pixel_dims(array), "band")
    if array.ndim == 1:
        return [Cube(array.expand_dims("sample"))]
    outer_dims = array.dims[:-3]
    if not outer_dims:
        return [Cube(array)]
    indices = np.ndindex(array.shape[:-3])
    return [Cube(array.isel(dict(zip(outer_dims, index, strict=True)))) for index in indices]


def to_cubes(data: SpectralData, min_ndvi: float | None = None) -> list[Cube]:
    """Return every cube in `data`. With `min_ndvi`, a cube without a mask gets an NDVI mask."""
    return [cube for array in to_arrays(data) for cube in split_into_cubes(add_ndvi_mask(array, min_ndvi))]


def collect_cube_coords(cubes: Sequence[Cube]) -> dict[str, Any]:
    """Return the scalar coordinates, such as leaf and day, and the file names, along a dimension `cube`."""
    rows = [
        ({"source": cube.name} if "source" in cube.array.attrs else {})
        | {str(name): coord.values[()] for name, coord in cube.array.coords.items() if not coord.ndim}
        for cube in cubes
    ]
    table = pd.DataFrame(rows, index=range(len(rows))).drop(columns="cube", errors="ignore")
    return {"cube": np.arange(len(cubes))} | {name: ("cube", table[name].to_numpy()) for name in table}


def _to_array(data: object) -> xr.DataArray:
    if isinstance(data, xr.Dataset) and "reflectance" in data:
        data = data.set_coords([name for name in data if name != "reflectance"])["reflectance"]
    if not isinstance(data, xr.DataArray):
        raise InputError(
            f"Spectral topics take a DataArray with a 'band' dimension, or a list of them, not a "
            f"{type(data).__name__}. Use read_cube, read_cubes or read_spectra."
        )
    if "band" not in data.dims:
        dims = ", ".join(map(str, data.dims))
        raise InputError(f"The data has the dimensions ({dims}). Rename the spectral one to 'band'.")
    if data.dtype.kind not in "fiu" or not data.size:
        raise InputError(f"The spectra must be numbers; these are {data.size} values of type {data.dtype}.")
    return data
