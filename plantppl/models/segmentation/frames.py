"""The input images and their columns as a flat list of frames, and the order in which to process them."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.names import find_name, resolve_name

PIXEL_DIMS = ("y", "x")
MAX_SLICES = 4096

type FrameData = xr.Dataset | xr.DataArray | FrameCollection
type FrameIndex = int | np.integer


class FrameCollection:
    """Images on (channel, y, x), flattened over all other dimensions and read one at a time.

    Attributes:
        data: The input dataset.
        channel_dim: The name of the channel dimension.
        image_shape: (y, x).
        frame_sizes: The size of each of the other dimensions.
        indices: The flat indices in `data` of the selected frames.
        is_placeholder: For each frame of `data`, whether it represents a slice that has no image.
    """

    def __init__(self, data: xr.Dataset | xr.DataArray) -> None:
        if isinstance(data, xr.DataArray):
            data = data.to_dataset(name="image")
        if not isinstance(data, xr.Dataset):
            raise InputError(f"Segmentation takes a Dataset from read_frames, not a {type(data).__name__}.")
        self.data = data
        self.images = data[resolve_name("image", data, item_type="variable")].variable
        if not set(PIXEL_DIMS) <= set(self.images.dims):
            raise InputError(
                f"'image' needs the dimensions y and x, but has {self.images.dims}. Rename them."
            )
        self.channel_dim = next((dim for dim in ("channel", "band") if dim in self.images.dims), "channel")
        self.channel_count = self.images.sizes.get(self.channel_dim, 1)
        self.image_shape = tuple(self.images.sizes[dim] for dim in PIXEL_DIMS)
        self.frame_sizes = {
            dim: size for dim, size in self.images.sizes.items() if dim not in (self.channel_dim, *PIXEL_DIMS)
        }
        self.indices = np.arange(math.prod(self.frame_sizes.values()))
        self.is_placeholder = np.zeros(len(self.indices), bool)
        if not self.images.size:
            raise InputError("The data has no images.")

    @classmethod
    def from_data(cls, data: FrameData) -> FrameCollection:
        """Wrap `data`, unless it is already a `FrameCollection`."""
        return data if isinstance(data, FrameCollection) else cls(data)

    def __len__(self) -> int:
        return len(self.indices)

    def select_frames(self, selection: np.ndarray) -> Self:
        """Return the frames that `selection`, an index array or boolean mask, selects."""
        subset = copy.copy(self)
        subset.indices = self.indices[selection]
        return subset

    def mask_columns(self, names: Sequence[str], indices: np.ndarray) -> Self:
        """Return a copy whose columns `names` are missing at `indices`, which are flat indices in `data`."""
        is_masked = np.isin(np.arange(len(self.is_placeholder)), indices)
        is_masked = is_masked.reshape(tuple(self.frame_sizes.values()))
        is_retained = xr.DataArray(~is_masked, dims=tuple(self.frame_sizes))
        columns = filter(None, (find_name(name, self.data.variables) for name in names))
        masked = copy.copy(self)
        masked.data = self.data.assign(
            {name: self.data[name].where(is_retained).variable for name in columns}
        )
        return masked

    def has_column(self, name: str) -> bool:
        """Return whether the column `name` exists and has at least one value."""
        exists = find_name(name, [*self.data.variables, *self.frame_sizes]) is not None
        return exists and not pd.isna(self.get_column(name)).all()

    def get_column(self, name: str) -> np.ndarray:
        """Return the value of the column `name` for each frame."""
        column_names = dict.fromkeys([*self.data.variables, *self.frame_sizes])
        variable = self.data[resolve_name(name, column_names)].variable
        if extra_dims := set(variable.dims) - set(self.frame_sizes):
            raise InputError(
                f"'{name}' has the extra dimension '{extra_dims.pop()}'. Give one value per image."
            )
        return variable.set_dims(self.frame_sizes).values.ravel()[self.indices]

    def get_numeric_column(self, name: str) -> np.ndarray:
        """Return the column `name` as floats; all NaN if it is absent."""
        if not self.has_column(name):
            return np.full(len(self), np.nan)
        raw_values = self.get_column(name)
        values = np.asarray(pd.to_numeric(raw_values, errors="coerce"), float)
        if (is_invalid := ~np.isfinite(values) & ~pd.isna(raw_values)).any():
            raise InputError(
                f"'{name}' must hold finite numbers, but {self.describe_frame(is_invalid.argmax())} has "
                f"'{raw_values[is_invalid][0]}'."
            )
        return values

    def describe_frame(self, index: FrameIndex) -> str:
        """Return the frame's index in `data` and its file name, for an error message."""
        file_name = self.get_column("file")[index] if self.has_column("file") else ""
        return f"frame {self.indices[index]}" + (f" ({file_name})" if file_name else "")

    def read_image(self, index: FrameIndex) -> np.ndarray:
        """Return the frame's image as float32 (channel, y, x); all NaN for a placeholder."""
        if self.is_placeholder[self.indices[index]]:
            return np.full((self.channel_count, *self.image_shape), np.nan, np.float32)
        image = self._load_frame(self.images, index).set_dims((self.channel_dim, *PIXEL_DIMS))
        return np.require(image.values, np.float32, ["C", "W"])

    def read_scribbles(self, index: FrameIndex, class_count: int) -> np.ndarray | None:
        """Return the frame's class indices (y, x), -1 where unlabeled; None if no pixel is labeled."""
        if "scribbles" not in self.data:
            return None
        scribbles = self._load_frame(self.data["scribbles"].variable, index)
        labels = np.nan_to_num(scribbles.transpose(*PIXEL_DIMS).values, nan=-1)
        if labels.max() >= class_count:
            raise InputError(
                f"The scribbles of {self.describe_frame(index)} hold the class {labels.max():g}, but the "
                f"classes are numbered 0 to {class_count - 1}."
            )
        return labels.astype(np.int64) if labels.max() >= 0 else None

    def _load_frame(self, variable: xr.Variable, index: FrameIndex) -> xr.Variable:
        indices = np.unravel_index(self.indices[index], tuple(self.frame_sizes.values()))
        indexers = dict(zip(self.frame_sizes, indices, strict=True))
        return variable.isel(indexers, missing_dims="ignore").compute()


def build_position_table(
    frames: FrameCollection, tie_breakers: Sequence[np.ndarray] = (), *, has_time: bool, is_volume: bool
) -> pd.DataFrame:
    """Return the numeric `series`, `time`, `z` and `track` of each frame, indexed by frame.

    The rows are in processing order, which does not depend on the order of the input. A track is one series
    and z followed through time.

    Args:
        frames: The frames to list.
        tie_breakers: Columns to sort by after series, time, z and file name.
        has_time: Whether to use the column `time`, if `frames` has one.
        is_volume: Whether to use the column `z`, if `frames` has one.
    """
    is_volume = is_volume and frames.has_column("z")
    has_time = has_time and frames.has_column("time") and (is_volume or frames.has_column("series"))
    positions = pd.DataFrame({"series": 0, "time": 0.0, "z": 0.0}, index=range(len(frames)))
    if frames.has_column("series"):
        positions["series"] = pd.factorize(frames.get_column("series"), sort=True)[0]
    if has_time:
        times = frames.get_column("time")
        if times.dtype.kind in "Mm":
            positions["time"] = (times - np.zeros((), times.dtype)) / np.timedelta64(1, "D")
        else:
            positions["time"] = frames.get_numeric_column("time")
    if is_volume:
        positions["z"] = frames.get_numeric_column("z")
    if has_time or is_volume:
        if (is_missing := positions.isna().any(axis=1) | (positions["series"] < 0)).any():
            frame = frames.describe_frame(is_missing.argmax())
            raise InputError(f"The series, time or z of {frame} is blank. Fill it in.")
        if (is_duplicate := positions.duplicated()).any():
            frame = frames.describe_frame(is_duplicate.argmax())
            raise InputError(
                f"Two frames have the same series, time and z, such as {frame}. Give each plant or volume "
                "its own series, or pass independent=True."
            )
    file_names = [frames.get_column("file").astype(str)] if frames.has_column("file") else []
    sort_keys = [*tie_breakers, *file_names, positions["z"], positions["time"], positions["series"]]
    positions = positions.iloc[np.lexsort(sort_keys)]
    tracks = positions.groupby(["series", "z"]).ngroup() if has_time else np.arange(len(positions))
    return positions.assign(track=tracks)


class FramePosition(NamedTuple):
    """One row of `build_position_table`."""

    frame: int
    series: int
    time: float
    z: float
    track: int


def iter_positions(positions: pd.DataFrame) -> Iterator[FramePosition]:
    """Yield the rows of a position table."""
    # `itertuples` creates a class on each call, which takes a tenth of the time to predict a small image.
    rows = zip(positions.index, positions.to_numpy(float).tolist(), strict=True)
    return (
        FramePosition(frame, int(series), time, z, int(track)) for frame, (series, time, z, track) in rows
    )


def iter_volumes(
    positions: pd.DataFrame, slices: Sequence[float] | np.ndarray | None
) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """Yield the rows of each series at each time, with the z of all slices: `slices`, or those of the series."""
    for _, series in positions.groupby("series"):
        z_values = np.unique(series["z"] if slices is None else slices)
        if len(z_values) > MAX_SLICES:
            raise InputError(
                f"A volume has {len(z_values):,} values of z, and the limit is {MAX_SLICES:,}. Split it into "
                "several series, or pass independent=True."
            )
        if (is_unknown := ~np.isin(series["z"], z_values)).any():
            raise InputError(
                f"z = {series['z'][is_unknown].iloc[0]:g} is not a slice of the model. Add it to slices=."
            )
        for _, rows in series.groupby("time"):
            yield rows, z_values


def add_missing_slices(
    frames: FrameCollection,
    positions: pd.DataFrame,
    slices: Sequence[float] | None,
    measurement_names: Sequence[str],
) -> FrameCollection:
    """Return a frame for every slice of every volume. The added frames have no image and no measurements."""
    if list(frames.frame_sizes) != ["frame"]:
        raise InputError("all_slices needs the images on the one dimension 'frame', as from read_frames.")
    sources = pd.concat(
        rows.reset_index().set_index("z")["index"].reindex(z_values).to_frame().assign(first=rows.index[0])
        for rows, z_values in iter_volumes(positions, slices)
    )
    is_placeholder = sources["index"].isna().to_numpy()
    # A placeholder copies its other columns from the first frame of its volume.
    data = frames.data.isel(frame=frames.indices[sources["index"].fillna(sources["first"]).astype(int)])
    data = data.drop_vars("frame", errors="ignore")
    data = data.assign_coords({resolve_name("z", data.variables): ("frame", sources.index.to_numpy())})
    for name in filter(None, (find_name(name, data.variables) for name in [*measurement_names, "file"])):
        data[name] = data[name].where(~is_placeholder, "" if name == "file" else np.nan)
    completed = FrameCollection(data)
    completed.is_placeholder = is_placeholder
    return completed


def compute_median_step(positions: pd.DataFrame, column: str) -> float:
    """Return the median difference between consecutive distinct values of `column` in a series, or 1."""
    steps = positions.sort_values(column).groupby("series")[column].diff()
    return float(steps[steps > 0].median()) if (steps > 0).any() else 1.0


def compute_volume_measurements(rows: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """Average `values` (frame, measurement) over the `rows` of a volume, any of which may hold its value."""
    return np.ma.masked_invalid(values[rows.index]).mean(0).filled(np.nan)
