"""Figures of a planned schedule and of the differences between groups."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from plantppl.errors import InputError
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

MAX_PANELS = 12
PANEL_SIZE = (7, 1.9)
INTERVAL_NAMES = {"general": "in general", "difference": "for these plants only"}


def schedule(plan: xr.Dataset, series: Any = None) -> Figure:
    """Plot one series of a plan: the driver, the sensors with limits, and the target.

    Args:
        plan: The result of `pp.plan`.
        series: The name of the series; by default the first.

    Returns:
        A figure with a panel for each of those variables.

    Raises:
        InputError: `plan` has no such series.
    """
    selection = select_series(plan, series, 1).isel(series=0)
    driver, target = plan.attrs["driver"], plan.attrs["target"]
    sensors = [str(key) for key in plan if f"{key}_least" in plan or f"{key}_most" in plan]
    figure, panels = create_panel_grid(2 + len(sensors), 1, PANEL_SIZE, sharex=True)
    time = selection["time"].values

    panels[0].plot(time, selection[driver], color=PRIMARY_COLOR, drawstyle="steps-mid", label="plan")
    panels[0].axhline(selection["constant"].item(), color="grey", linestyle=":", label="best constant")
    for axes, key in zip(panels[1:], [*sensors, target], strict=True):
        axes.plot(time, selection[key], color=PRIMARY_COLOR)
        draw_interval_band(axes, time, selection, key, label=f"{plan.attrs['interval']:.0%} interval")
        for limit_name in [f"{key}_{bound}" for bound in ("least", "most") if f"{key}_{bound}" in selection]:
            axes.plot(time, selection[limit_name], label="limit", **DASHED_STYLE)
    for bound, marker in (("at_least", "^"), ("at_most", "v")):
        if bound in plan.attrs:
            panels[-1].plot(time[-1], plan.attrs[bound], marker, color="black", label="goal")
    for axes, key in zip(panels, [driver, *sensors, target], strict=True):
        axes.set_ylabel(append_units(key, selection[key]), parse_math=False)
    probability_text = (
        f"{selection['chance'].item():.0%} chance (best constant: {selection['constant_chance'].item():.0%})"
    )
    warning = "" if selection["within_limits"] else ", limits not kept"
    set_panel_title(panels[0], f"{selection['series'].item()}: {probability_text}{warning}")
    format_time_axis(panels[-1], time)
    add_top_legend(figure)
    return figure


def differences(contrast: xr.Dataset) -> Figure:
    """Plot each group's difference from the reference, with its intervals.

    Args:
        contrast: The result of `pp.contrast`.

    Returns:
        A figure with a panel for each of the first 12 groups if the contrast runs over time, or else one panel
            with a row for each group.

    Raises:
        InputError: `contrast` has more than one dimension besides the groups.
    """
    by, attrs = contrast.attrs["by"], contrast.attrs
    label = append_units(f"{attrs['of']}, less that of {attrs['reference']}", contrast["difference"])
    other_dims = [dim for dim in contrast["difference"].dims if dim != by]
    if len(other_dims) > 1:
        raise InputError(f"The contrast has the dimensions {other_dims}. Select from all but one.")
    # The first interval judges a treatment, so it is the prominent one.
    names = [name for name in INTERVAL_NAMES if f"{name}_lower" in contrast]
    names = [name for name in names if contrast[f"{name}_lower"].notnull().any()]
    intervals = [(name, f"{attrs['interval']:.0%} interval, {INTERVAL_NAMES[name]}") for name in names]

    if other_dims and other_dims[0] != "growth_stage" and contrast[other_dims[0]].dtype.kind in "Mfiu":
        figure, panels = create_panel_grid(min(contrast.sizes[by], MAX_PANELS), 1, PANEL_SIZE, sharex=True)
        time = contrast[other_dims[0]].values
        for index, axes in enumerate(panels):
            selection = contrast.isel({by: index})
            axes.axhline(0, color="grey", linewidth=0.8)
            axes.plot(time, selection["difference"], color=PRIMARY_COLOR)
            for key, text in intervals[:1]:
                draw_interval_band(axes, time, selection, key, alpha=0.3, label=text)
            for key, text in intervals[1:]:
                for bound in ("lower", "upper"):
                    axes.plot(
                        time, selection[f"{key}_{bound}"], ":", color="black", linewidth=0.7, label=text
                    )
            set_panel_title(axes, f"{by}: {selection[by].item()}")
        figure.supylabel(label, fontsize=10, parse_math=False)
        format_time_axis(panels[-1], time)
        add_top_legend(figure)
        return figure

    rows = contrast.stack(row=[by, *other_dims])
    positions = np.arange(rows.sizes["row"])
    figure, (axes,) = create_panel_grid(1, 1, (PANEL_SIZE[0], min(0.3 * len(positions) + 0.5, 30)))
    axes.axvline(0, color="grey", linewidth=0.8)
    for (key, text), color, width in zip(intervals, (PRIMARY_COLOR, "black"), (6, 1), strict=False):
        axes.hlines(positions, rows[f"{key}_lower"], rows[f"{key}_upper"], color, linewidth=width, label=text)
    axes.plot(rows["difference"], positions, "o", color="black", markersize=4)
    axes.set_yticks(positions, [", ".join(map(str, row)) for row in rows["row"].values], parse_math=False)
    axes.set_ylim(len(positions) - 0.5, -0.5)
    axes.set_xlabel(label, parse_math=False)
    add_top_legend(figure)
    return figure
