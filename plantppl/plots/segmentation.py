"""Plots of segmentation masks."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from plantppl.errors import InputError
from plantppl.io.images.masks import PALETTE
from plantppl.models.segmentation.frames import FrameCollection
from plantppl.models.subsets import select_evenly_spaced
from plantppl.plots.panels import add_color_legend, create_panel_grid

DEFAULT_FRAME_COUNT = 5
MAX_FRAMES = 24
MAX_PANEL_PIXELS = 800  # per side; larger images are subsampled
MAX_MEASUREMENTS = 4


def overlays(
    result: xr.Dataset, data: xr.Dataset | xr.DataArray, frames: Sequence[int] | None = None
) -> Figure:
    """Plot a column per frame: the image, the mask overlay with the measurements, and the pixel uncertainty.

    Args:
        result: From `Segmentation.predict(data)`, with `maps=True`.
        data: The predicted images. If `result` has inferred images, those are plotted instead.
        frames: The indices of 1 to 24 frames. By default, five that are evenly spaced.

    Returns:
        The figure, with the first four measurements and their intervals under each mask.

    Raises:
        InputError: `result` has no `probability`, its frame count differs from that of `data`, or `frames` is
            out of range.
    """
    if "probability" not in result:
        raise InputError("overlays needs `probability` and `mask`, from Segmentation.predict with maps=True.")
    images = FrameCollection(result if "image" in result else data)
    predictions = _to_probability_frames(result.drop_dims(images.channel_dim, errors="ignore"))
    frame_count = len(images)
    if len(predictions) != frame_count:
        raise InputError(
            f"The result has {len(predictions)} frames and the data {frame_count}. Pass the same data."
        )
    indices = list(select_evenly_spaced(frame_count, DEFAULT_FRAME_COUNT) if frames is None else frames)
    if not 0 < len(indices) <= MAX_FRAMES or not all(
        -frame_count <= index < frame_count for index in indices
    ):
        raise InputError(f"frames takes 1 to {MAX_FRAMES} indices from 0 to {frame_count - 1}.")

    labels = [str(label) for label in result["label"].values]
    measurement_names = [str(name) for name in result.data_vars if f"{name}_lower" in result][
        :MAX_MEASUREMENTS
    ]
    height, width = images.image_shape
    panel_size = 2.7, 2.6 * np.clip(height / width, 0.3, 1.6)
    margin = 1.2, 1.1 + 0.16 * len(measurement_names)
    no_ticks: dict[str, Any] = {"xticks": [], "yticks": []}
    figure, panels = create_panel_grid(
        3 * len(indices), len(indices), panel_size, margin, boxed=True, subplot_kw=no_ticks
    )
    axes = np.array(panels).reshape(3, -1)
    stride = math.ceil(max(height, width) / MAX_PANEL_PIXELS)
    for (image_axis, mask_axis, uncertainty_axis), index in zip(axes.T, indices, strict=True):
        rgb = _to_rgb(images.read_image(index)[:, ::stride, ::stride])
        probability = predictions.read_image(index)[:, ::stride, ::stride]
        mask = np.nan_to_num(probability).argmax(0)
        overlay = 0.4 * rgb.mean(-1, keepdims=True) + 0.6 * PALETTE[mask] / 255
        image_axis.imshow(rgb)
        mask_axis.imshow(np.where(np.isnan(probability[0, ..., None]), 1, overlay))
        heatmap = uncertainty_axis.imshow(
            1 - probability.max(0), vmin=0, vmax=1 - 1 / len(labels), cmap="magma"
        )
        title = _format_title(predictions, index) + _format_position(predictions, index)
        image_axis.set_title(title, fontsize=9, parse_math=False)
        caption = "\n".join(_format_measurement(predictions, name, index) for name in measurement_names)
        mask_axis.set_xlabel(caption, fontsize=7, parse_math=False)
    for axis, row_label in zip(axes[:, 0], ("Image", "Mask", "Uncertainty"), strict=True):
        axis.set_ylabel(row_label)
    figure.colorbar(heatmap, ax=axes[2], label="Probability of another class", pad=0.01)
    add_color_legend(figure, dict(zip(labels, PALETTE / 255, strict=False)))
    return figure


def _to_probability_frames(result: xr.Dataset) -> FrameCollection:
    """Return the frames of `result`, with the class probabilities as the channels of their images."""
    probability = result["probability"]
    dims = ["band" if dim == "label" else dim for dim in probability.dims]
    return FrameCollection(result.assign(image=xr.Variable(dims, probability.data)))


def _to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert `image` (channel, y, x) to (y, x, 3) in [0, 1].

    Unless it is already RGB in that range, average three groups of channels and stretch the contrast.
    """
    image = np.where(np.isfinite(image), image, np.nan)
    channel_groups = np.array_split(image, 3) if len(image) >= 3 else [image] * 3
    rgb = np.stack([group.mean(0) for group in channel_groups], -1)
    if np.isfinite(rgb).any():
        low, high = np.nanquantile(rgb, [0.01, 0.99])
        if len(image) != 3 or low < -0.5 or not 0.1 < high < 1.5:
            rgb = (rgb - low) / (high - low or 1)
    return np.nan_to_num(rgb, nan=1).clip(0, 1)


def _format_title(frames: FrameCollection, index: int) -> str:
    """Return the frame's series, time and z or, if it has no time or z, its file name."""
    coords = {
        name: frames.get_column(name)[index] for name in ("series", "time", "z") if frames.has_column(name)
    }
    if coords.keys() <= {"series"}:
        return (
            Path(str(frames.get_column("file")[index])).name[-32:]
            if frames.has_column("file")
            else f"frame {index}"
        )
    texts = {name: str(value).removesuffix(".0")[:16] for name, value in coords.items()}
    title = ", ".join(text if name == "series" else f"{name} {text}" for name, text in texts.items())
    is_inferred = frames.has_column("inferred") and frames.get_column("inferred")[index]
    return f"{title} (inferred)" if is_inferred else title


def _format_position(frames: FrameCollection, index: int) -> str:
    """Return a second title line with the grid cell or the box of a cropped frame; otherwise ""."""
    if not (frames.has_column("left") and frames.has_column("top")):
        return ""
    names = ("row", "column") if frames.has_column("row") and frames.has_column("column") else ("left", "top")
    return "\n" + ", ".join(f"{name} {frames.get_column(name)[index]}" for name in names)


def _format_measurement(frames: FrameCollection, name: str, index: int) -> str:
    estimate, lower, upper = (frames.get_column(name + suffix)[index] for suffix in ("", "_lower", "_upper"))
    return f"{name[:24]} {estimate:.3g} ({lower:.3g} to {upper:.3g})"
