"""Topics as spectra, maps and word clouds, and the progress of disease."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.figure import Figure

from plantppl.errors import InputError
from plantppl.evaluate.spectral_measurements import PlsrBaseline
from plantppl.models.topics import SpectralTopics
from plantppl.models.topics.corpus.cubes import to_cubes
from plantppl.names import resolve_name, to_list
from plantppl.plots.panels import (
    PRIMARY_COLOR,
    add_color_legend,
    create_panel_grid,
    draw_interval_band,
    format_time_axis,
    set_panel_title,
)

FIXED_CLASS_COLORS = {
    "healthy": PRIMARY_COLOR,
    "control": PRIMARY_COLOR,
    "clean": PRIMARY_COLOR,
    "background": "#c9c9c9",
    "other": "#7a8793",
}
CLASS_PALETTE = ["#c4511a", "#3b6fb6", "#8e4a9e", "#d4a017", "#7a4a21", "#d6608f", "#17a2b8", "#444444"]
MAX_SPECTRUM_PANELS = 30
MAX_MAP_PANELS = 30
MAX_WORD_CLOUD_PANELS = 12
RGB_WAVELENGTHS_NM = (640, 550, 470)
MAX_RGB_DISTANCE_NM = 40
MARGIN = (0.6, 0.6)
# Without y, matplotlib measures every tick label on each draw to position the title.
TITLE_STYLE: dict[str, Any] = {"fontsize": 9, "y": 1}
LEGEND_STYLE: dict[str, Any] = {"loc": "outside upper left", "fontsize": 9}


def topic_spectra(model: SpectralTopics, *, topics: Sequence[int] | None = None, columns: int = 5) -> Figure:
    """Plot each topic's mean spectrum over its word probabilities, with the overall mean as a dashed line.

    Args:
        model: A fitted model.
        topics: The indices of the topics to plot. By default up to 30, the largest of each class in turn.
        columns: The number of panels per row.

    Returns:
        A figure with one panel per topic.

    Raises:
        InputError: The model is not fitted, or a topic index does not exist.
    """
    topic_data = model.topic_spectra()
    band_axis = topic_data.coords.get("wavelength", topic_data["band"])
    mean_spectrum = (topic_data["spectrum"] * topic_data["share"]).sum("topic")
    topic_indices = _select_topics(topic_data["share"], topics, MAX_SPECTRUM_PANELS)
    figure, panels = create_panel_grid(
        len(topic_indices), columns, (2.4, 1.7), MARGIN, boxed=True, sharex=True, sharey=True
    )
    for panel_index, (axes, topic_index) in enumerate(zip(panels, topic_indices, strict=True)):
        # Ticks dominate the drawing time, so only the outer panels have them.
        axes.xaxis.set_visible(panel_index + columns >= len(topic_indices))
        axes.yaxis.set_visible(panel_index % columns == 0)
        axes.xaxis.set_tick_params(labelbottom=True)
        topic = topic_data.sel(topic=topic_index)
        relative_probability = topic["probability"] / topic["probability"].max()
        axes.pcolormesh(
            band_axis, topic["reflectance"], relative_probability.T, cmap="Greys", vmax=2, shading="nearest"
        )
        axes.plot(band_axis, mean_spectrum, color="0.45", linestyle="--", linewidth=0.8)
        axes.plot(
            band_axis, topic["spectrum"], color=_get_topic_color(topic_data, topic_index, on_white=True)
        )
        set_panel_title(
            axes, f"{_format_topic_name(topic_data, topic_index)}, {float(topic['share']):.1%}", **TITLE_STYLE
        )
    spectra = topic_data["spectrum"].sel(topic=topic_indices)
    panels[0].set_ylim(min(0, float(spectra.min())), 1.15 * float(spectra.max()))
    figure.supxlabel("Wavelength (nm)" if band_axis.name == "wavelength" else "Band", fontsize=10)
    figure.supylabel("Reflectance", fontsize=10)
    return figure


def topic_maps(
    result: xr.Dataset,
    *,
    topics: Sequence[int] | None = None,
    columns: int = 4,
    cube: xr.DataArray | None = None,
) -> Figure:
    """Plot the class map and the topic weight maps of one image.

    Args:
        result: The result of `SpectralTopics.predict` for one image.
        topics: The indices of the topics to plot. By default up to 30, the largest of each class in turn.
        columns: The number of panels per row.
        cube: The image of `result`, for an RGB preview in the first panel.

    Returns:
        A figure with the class map, if the topics are named, and one panel per topic.

    Raises:
        InputError: `result` is not the prediction for one image, or a topic index does not exist.
    """
    if not isinstance(result, xr.Dataset) or "weight" not in result or result["weight"].ndim != 3:
        raise InputError("topic_maps takes the prediction for one image. From a list, select one element.")
    result = result.transpose("y", "x", ..., missing_dims="ignore")
    weight = result["weight"].transpose(..., "topic").compute()
    topic_indices = _select_topics(weight.sum(weight.dims[:2]), topics, MAX_MAP_PANELS)
    has_classes = "class_map" in result
    aspect = float(np.clip(weight.shape[0] / weight.shape[1], 0.25, 2))
    figure, panels = create_panel_grid(
        len(topic_indices) + has_classes + (cube is not None), columns, (2.6, 2.6 * aspect + 0.2), MARGIN
    )
    for axes in panels:
        axes.set_axis_off()
    remaining_panels = list(panels)
    if cube is not None:
        _draw_rgb_preview(remaining_panels.pop(0), cube)
    if has_classes:
        class_axes = remaining_panels.pop(0)
        colors = _assign_class_colors(result["label"].values)
        palette = ListedColormap(list(colors.values()))
        class_axes.imshow(
            result["class_map"], cmap=palette, vmin=-0.5, vmax=len(colors) - 0.5, interpolation="nearest"
        )
        share_text = f", {float(result['diseased_share']):.1%} diseased" if "diseased_share" in result else ""
        set_panel_title(class_axes, f"Classes{share_text}", **TITLE_STYLE)
        add_color_legend(figure, colors, **LEGEND_STYLE)
    for axes, topic_index in zip(remaining_panels, topic_indices, strict=True):
        image = axes.imshow(weight.sel(topic=topic_index), vmin=0, vmax=1, interpolation="nearest")
        set_panel_title(axes, _format_topic_name(result, topic_index), **TITLE_STYLE)
    figure.colorbar(image, ax=panels, label="Weight", shrink=0.7)
    return figure


def word_clouds(
    model: SpectralTopics, *, topics: Sequence[int] | None = None, words: int = 25, columns: int = 4
) -> Figure:
    """Plot each topic's most probable words as wavelength:reflectance, sized by probability and colored by band.

    Args:
        model: A fitted model.
        topics: The indices of the topics to plot. By default up to 12, the largest of each class in turn.
        words: The number of words per topic.
        columns: The number of panels per row.

    Returns:
        A figure with one panel per topic.

    Raises:
        InputError: The model is not fitted, or a topic index does not exist.
    """
    from wordcloud import WordCloud

    topic_data = model.topic_spectra()
    table = model.top_words(words)
    band_axis = table["wavelength" if "wavelength" in table else "band"]
    table["word"] = [
        f"{position:.0f}:{_format_reflectance(level)}"
        for position, level in zip(band_axis, table["reflectance"], strict=True)
    ]
    band_colors = colormaps["turbo"](np.interp(table["band"], topic_data["band"][[0, -1]], [0.05, 0.95]))
    colors = {word: to_hex(0.8 * color[:3]) for word, color in zip(table["word"], band_colors, strict=True)}
    topic_indices = _select_topics(topic_data["share"], topics, MAX_WORD_CLOUD_PANELS)
    figure, panels = create_panel_grid(len(topic_indices), columns, (2.8, 1.9), MARGIN, boxed=True)
    for axes, topic_index in zip(panels, topic_indices, strict=True):
        cloud = WordCloud(
            width=280,
            height=170,
            scale=2,
            background_color="white",
            max_font_size=36,
            margin=6,
            random_state=0,
            prefer_horizontal=1,
            color_func=lambda word, **_: colors[word],
        )
        frequencies = table[table["topic"] == topic_index].groupby("word")["probability"].max()
        axes.imshow(cloud.generate_from_frequencies(frequencies.to_dict()).to_array())
        axes.set(xticks=[], yticks=[])
        set_panel_title(axes, _format_topic_name(topic_data, topic_index), **TITLE_STYLE)
    return figure


def band_importance(model: SpectralTopics) -> Figure:
    """Plot the bands that each measurement depends on, in the model and in PLSR on the same training data.

    Args:
        model: A model that was fitted with `measurements`.

    Returns:
        A figure with one panel per measurement: `compute_band_importance`, and PLSR's variable importance in
            projection (VIP), each relative to its maximum.

    Raises:
        InputError: The model is not fitted, or has no measurements.
    """
    importance = model.compute_band_importance()
    data = model.fitted_state.measurements
    assert data is not None
    band_axis = importance.coords.get("wavelength", importance["band"])
    figure, panels = create_panel_grid(len(importance), 1, (8, 1.9), MARGIN)
    colors = {"model": PRIMARY_COLOR, "PLSR (VIP)": CLASS_PALETTE[0]}
    for index, (axes, name) in enumerate(zip(panels, model.measurement_names, strict=True)):
        vip = PlsrBaseline(data, index).compute_vip()
        for values, color in zip((importance[index], vip / vip.max()), colors.values(), strict=True):
            axes.plot(band_axis, values, color=color, linewidth=1, marker="o" if band_axis.size < 30 else "")
        axes.set(ylabel="Importance", ylim=(0, 1.05))
        set_panel_title(axes, name, **TITLE_STYLE)
    panels[-1].set_xlabel("Wavelength (nm)" if band_axis.name == "wavelength" else "Band")
    add_color_legend(figure, colors, **LEGEND_STYLE)
    return figure


def progress_curves(progress: xr.Dataset, *, by: str | None = None) -> Figure:
    """Plot each leaf's diseased share with its interval, and the smoothed topic shares, over the days.

    Args:
        progress: The result of `SpectralTopics.progress`.
        by: The leaf coordinate that sets the line colors, such as "treatment". By default the leaf itself.

    Returns:
        A figure with a panel of diseased shares, if any class is diseased, and a panel of stacked topic shares.

    Raises:
        InputError: `progress` is not such a result, or `by` is not a coordinate of the leaves.
    """
    if not isinstance(progress, xr.Dataset) or "smooth" not in progress.data_vars:
        raise InputError("progress_curves takes the result of model.progress(cubes).")
    leaf, day = progress.attrs["leaf"], progress.attrs["day"]
    has_diseased_share = "diseased_share" in progress
    figure, panels = create_panel_grid(1 + has_diseased_share, 2, (4.6, 3.2), MARGIN)
    if has_diseased_share:
        groups = progress[resolve_name(by or leaf, progress[leaf].coords)].values.astype(str)
        colors = _assign_class_colors(groups)
        for leaf_index, group in enumerate(groups):
            curve = progress.isel({leaf: leaf_index}).dropna(day, subset=["diseased_share"])
            panels[0].plot(curve[day], curve["diseased_share"], marker="o", markersize=3, color=colors[group])
            draw_interval_band(panels[0], curve[day], curve, "diseased_share", color=colors[group])
        panels[0].set_ylabel("Diseased share of the leaf")
        if len(colors) <= len(CLASS_PALETTE):
            add_color_legend(figure, colors, **LEGEND_STYLE)
    curves = progress["smooth"].mean(leaf)
    if "topic_class" in curves.coords:
        curves = curves.sortby("topic_class")
    topic_colors = [_get_topic_color(progress, topic) for topic in curves["topic"].values]
    panels[-1].stackplot(
        progress[day], curves.transpose("topic", day), colors=topic_colors, edgecolor="white", lw=0.4
    )
    panels[-1].set(ylabel="Topic shares, mean over leaves", ylim=(0, 1), xmargin=0)
    if "topic_class" in curves.coords:
        class_colors = _assign_class_colors(progress["topic_class"].values)
        add_color_legend(panels[-1], class_colors, loc="lower left", fontsize=9, frameon=True)
    for axes in panels:
        axes.set_xlabel(day, parse_math=False)
        format_time_axis(axes, progress[day], 6)
    return figure


def _draw_rgb_preview(axes: Axes, array: xr.DataArray) -> None:
    """Draw the bands nearest to red, green and blue, or three spaced bands if those are missing."""
    cube, *other_cubes = to_cubes(array)
    if other_cubes or not cube.is_image:
        raise InputError(f"cube must be one image, but it has the dimensions {array.dims}.")
    indices = np.linspace(cube.array.shape[-1] - 1, 0, 7)[1::2].round().astype(int)
    title = "False color"
    if cube.wavelengths is not None:
        distances = abs(cube.wavelengths - np.array(RGB_WAVELENGTHS_NM)[:, None])
        if distances.min(1).max() <= MAX_RGB_DISTANCE_NM:
            indices, title = distances.argmin(1), "RGB"
    image = cube.array.variable[..., indices].values.astype(float)
    is_plant = np.isfinite(image).all(-1) & (True if cube.mask is None else cube.mask)
    white = np.quantile(image[is_plant], 0.99) if is_plant.any() else 1.0
    axes.imshow(np.nan_to_num(image / max(white, 1e-30)).clip(0, 1) ** 0.7, interpolation="nearest")
    set_panel_title(axes, title, **TITLE_STYLE)


def _select_topics(share: xr.DataArray, topics: Sequence[int] | None, max_count: int) -> list[int]:
    """Return `topics`, or by default the largest topic of each class in turn, with the background last."""
    if unknown_topics := [topic for topic in to_list(topics) if topic not in share["topic"].values]:
        raise InputError(f"There is no topic {unknown_topics[0]}. The topics are 0 to {share.size - 1}.")
    names = share["topic_class"].values if "topic_class" in share.coords else np.full(share.size, "")
    rank = share.to_series().groupby(names).rank(method="first", ascending=False)
    return to_list(topics) or sorted((rank + share.size * (names == "background")).nsmallest(max_count).index)


def _assign_class_colors(names: Iterable[object]) -> dict[str, str]:
    """Return a color for each class name. It does not depend on the order of `names`."""
    unique_names = list(dict.fromkeys(map(str, names)))
    palette_names = sorted(set(unique_names) - set(FIXED_CLASS_COLORS))
    return {
        name: FIXED_CLASS_COLORS.get(name) or CLASS_PALETTE[palette_names.index(name) % len(CLASS_PALETTE)]
        for name in unique_names
    }


def _get_topic_color(data: xr.Dataset, topic: int, on_white: bool = False) -> str:
    if "topic_class" not in data.coords:
        return CLASS_PALETTE[1] if on_white else to_hex(colormaps["tab20"](topic % 20))
    name = str(data["topic_class"].sel(topic=topic).item())
    if on_white and name == "background":
        return "#555555"
    return _assign_class_colors(data["topic_class"].values)[name]


def _format_topic_name(data: xr.Dataset, topic: int) -> str:
    suffix = f" {data['topic_class'].sel(topic=topic).item()}" if "topic_class" in data.coords else ""
    return f"Topic {topic}{suffix}"


def _format_reflectance(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.2g}"
