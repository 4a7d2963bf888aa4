"""Layout and styling that the figures share. Users' names are never parsed as mathtext."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib.dates
import xarray as xr
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from plantppl.names import resolve_name, to_list

PRIMARY_COLOR = "#2a7f62"
DASHED_STYLE: dict[str, Any] = {"color": "#b5562a", "linestyle": "--", "linewidth": 1}


def create_panel_grid(
    count: int,
    columns: int,
    size: tuple[float, float],
    margin: tuple[float, float] = (0, 1),
    *,
    boxed: bool = False,
    **options: Any,
) -> tuple[Figure, list[Axes]]:
    """Create `count` panels of `size` inches each, row by row. `options` go to `pyplot.subplots`."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    extent = size[0] * columns + margin[0], size[1] * rows + margin[1]
    figure, grid = pyplot.subplots(
        rows, columns, figsize=extent, squeeze=False, layout="constrained", **options
    )
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(boxed)
    for axes in grid.flat[count:]:
        axes.remove()
    return figure, list(grid.flat[:count])


def select_series(result: xr.Dataset, requested_names: Any, max_count: int) -> xr.Dataset:
    """Select the series in `requested_names`, or by default the first `max_count`."""
    names = [str(name) for name in result["series"].values]
    resolved_names = [
        resolve_name(name, names, item_type="series", container_name="The result")
        for name in to_list(requested_names)
    ]
    return result.isel(series=[names.index(name) for name in resolved_names] or slice(max_count))


def set_panel_title(axes: Axes, text: str, **style: Any) -> None:
    """Set a left-aligned panel title."""
    axes.set_title(text, loc="left", parse_math=False, **{"fontsize": 10, **style})


def append_units(text: str, values: xr.DataArray) -> str:
    """Append the units of `values` to `text`, if it has any."""
    return f"{text} ({values.attrs['units']})" if values.attrs.get("units") else text


def draw_interval_band(axes: Axes, time: Any, result: xr.Dataset, name: str, **style: Any) -> None:
    """Shade the interval from `{name}_lower` to `{name}_upper` of `result`."""
    style = {"color": PRIMARY_COLOR, "alpha": 0.2, "linewidth": 0, **style}
    axes.fill_between(time, result[f"{name}_lower"], result[f"{name}_upper"], **style)


def format_time_axis(axes: Axes, time: Any, max_ticks: int = 8) -> None:
    """Use concise date labels on the x axis, if `time` holds dates."""
    if time.dtype.kind == "M":
        locator = matplotlib.dates.AutoDateLocator(minticks=2, maxticks=max_ticks)
        axes.xaxis.set(major_locator=locator, major_formatter=matplotlib.dates.ConciseDateFormatter(locator))


def add_top_legend(figure: Figure) -> None:
    """Add one legend above the figure for the labeled artists of all panels."""
    handles = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside upper center", ncols=5, frameon=False)


def add_color_legend(parent: Figure | Axes, colors: Mapping[str, Any], **options: Any) -> None:
    """Add a legend with a patch for each name in `colors`; by default under the figure."""
    options = {"loc": "outside lower center", "ncols": min(len(colors), 6), "frameon": False, **options}
    legend = parent.legend([Patch(color=color) for color in colors.values()], list(colors), **options)
    for text in legend.get_texts():
        text.set_parse_math(False)
