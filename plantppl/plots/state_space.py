"""Plots of a target over time, with its prediction interval and its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plantppl.models.columns import get_column_values
from plantppl.names import find_name, resolve_name
from plantppl.plots.panels import (
    DASHED_STYLE,
    PRIMARY_COLOR,
    add_top_legend,
    append_units,
    create_panel_grid,
    draw_interval_band,
    format_time_axis,
    select_series,
    set_panel_title,
)
from plantppl.timeseries.grid import to_step_grid

MAX_DEFAULT_PANELS = 24


def series(
    result: xr.Dataset,
    data: xr.Dataset | None = None,
    *,
    target: str | None = None,
    only: Sequence[Any] | None = None,
    truth: str | None = None,
    columns: int = 3,
) -> Figure:
    """Plot a panel for each series, with the estimate, the prediction interval and the labels.

    Args:
        result: The result of `StateSpace.predict` or `forecast`.
        data: The series whose labels are plotted as points. By default, no labels are plotted.
        target: The target to plot. By default, the first.
        only: The names of the series to plot. By default, the first 24.
        truth: A column of `data` to plot as a dashed line, such as a simulator's true value.
        columns: The number of panels in a row.

    Returns:
        The Matplotlib figure.

    Raises:
        InputError: If `target`, `truth` or a name in `only` is not found.
    """
    steps = to_step_grid(result)
    targets = [str(name).removesuffix("_lower") for name in steps if str(name).endswith("_lower")]
    target = (
        targets[0]
        if target is None
        else resolve_name(target, targets, item_type="target", container_name="The result")
    )
    selected = select_series(steps, only, MAX_DEFAULT_PANELS)
    data_steps = None if data is None else to_step_grid(data)
    panel_count = selected.sizes["series"]

    panel_width = max(3.4, 6.0 / min(columns, panel_count))
    figure, panels = create_panel_grid(panel_count, columns, (panel_width, 1.9), sharey=True)
    for index, (axes, name) in enumerate(zip(panels, selected["series"].values, strict=True)):
        _plot_estimates(axes, selected.isel(series=index), target, result.attrs.get("interval"))
        if data_steps is not None and name in data_steps["series"].values:
            _plot_observations(axes, data_steps.sel(series=[name]), target, truth)
        set_panel_title(axes, str(name))

    figure.supylabel(append_units(target, steps[target]), fontsize=11, parse_math=False)
    add_top_legend(figure)
    if only is None and panel_count < steps.sizes["series"]:
        figure.supxlabel(f"The first {panel_count} of {steps.sizes['series']} series", fontsize=9)
    return figure


def _plot_estimates(axes: Axes, series_data: xr.Dataset, target: str, interval: float | None) -> None:
    time = series_data["time"].values
    estimate = series_data[target]
    style: dict[str, Any] = {"color": PRIMARY_COLOR, "linewidth": 1.5}
    is_forecast = series_data.get("is_forecast", xr.zeros_like(estimate)) == 1
    axes.plot(time, estimate.where(~is_forecast), label="estimate", **style)
    if is_forecast.any():
        includes_last_estimate = is_forecast | is_forecast.shift(step=-1, fill_value=False)
        axes.plot(time, estimate.where(includes_last_estimate), "--", label="forecast", **style)
    draw_interval_band(
        axes, time, series_data, target, label=f"{interval:.0%} interval" if interval else "interval"
    )
    format_time_axis(axes, time, 6)
    axes.tick_params(labelsize=8)
    axes.xaxis.get_offset_text().set_fontsize(8)


def _plot_observations(axes: Axes, series_data: xr.Dataset, target: str, truth: str | None) -> None:
    time = series_data["time"].values[0]
    if truth is not None:
        axes.plot(time, get_column_values(series_data, truth)[0], label="truth", **DASHED_STYLE)
    if (
        find_name(target, series_data.variables)
        and not np.isnan(labels := get_column_values(series_data, target)[0]).all()
    ):
        axes.plot(time, labels, "o", color="black", markersize=3, label="measured")
