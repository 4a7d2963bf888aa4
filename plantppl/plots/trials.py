"""Figures of a trial summary: the ranking of the genotypes, the spatial effect and the heritability."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from plantppl.decide.trials import format_step, select_step
from plantppl.errors import InputError
from plantppl.plots.panels import (
    PRIMARY_COLOR,
    add_top_legend,
    append_units,
    create_panel_grid,
    draw_interval_band,
    format_time_axis,
    set_panel_title,
)

MAX_TREATMENT_PANELS = 6


def ranking(summary: xr.Dataset, step: int | None = None, *, count: int = 40) -> Figure:
    """Plot the genotype means on one step in order of rank, with their intervals and probabilities of the top.

    Args:
        summary: The result of `pp.summarize_trial`.
        step: The step; by default the last with an estimate.
        count: The number of genotypes to show, from the best.

    Returns:
        A figure with a panel for each of the first 6 treatments.

    Raises:
        InputError: `summary` has no estimate on `step`.
    """
    selection = select_step(summary, step)
    treatments = (
        list(selection["treatment"].values[:MAX_TREATMENT_PANELS])
        if "treatment" in selection.dims
        else [None]
    )
    positions = np.arange(min(count, selection.sizes["genotype"]))
    figure, panels = create_panel_grid(len(treatments), 3, (4.6, 0.2 * len(positions) + 0.6))
    for axes, treatment in zip(panels, treatments, strict=True):
        rows = selection if treatment is None else selection.sel(treatment=treatment)
        rows = rows.sortby("rank").isel(genotype=positions)
        bounds = rows["genotype_mean_lower"], rows["genotype_mean_upper"]
        axes.hlines(positions, *bounds, PRIMARY_COLOR, label=f"{summary.attrs['interval']:.0%} interval")
        axes.plot(rows["genotype_mean"], positions, "o", color="black", markersize=4, label="genotype mean")
        axes.set_yticks(positions, rows["genotype"].values, fontsize=8, parse_math=False)
        axes.set_ylim(len(positions) - 0.5, -0.5)
        axes.set_xlabel(append_units(summary.attrs["target"], rows["genotype_mean"]), parse_math=False)
        probability_axis = axes.secondary_yaxis("right")
        probability_axis.set_yticks(
            positions, [f"{value:.0%}" for value in rows["probability_top"].values], fontsize=8
        )
        probability_axis.set_ylabel(f"probability of the top {summary.attrs['top']}")
        set_panel_title(
            axes, format_step(selection) if treatment is None else f"{treatment}, {format_step(selection)}"
        )
    add_top_legend(figure)
    return figure


def spatial_map(summary: xr.Dataset, step: int | None = None) -> Figure:
    """Plot the spatial effect on one step at the position of each series.

    Args:
        summary: The result of `pp.summarize_trial`, for a model with `position`.
        step: The step; by default the last with an estimate.

    Returns:
        A figure with one panel.

    Raises:
        InputError: The model has no `position`, or `summary` has no estimate on `step`.
    """
    if "spatial_effect" not in summary:
        raise InputError("The summary has no spatial effect. Fit the model with position=(row, column).")
    selection = select_step(summary, step)
    effect = selection["spatial_effect"]
    grid = effect.to_dataframe().pivot_table("spatial_effect", "row", "column")
    figure, (axes,) = create_panel_grid(1, 1, (7, 4), boxed=True)
    limit = float(abs(effect).max())
    style: dict[str, Any] = {"cmap": "BrBG", "vmin": -limit, "vmax": limit}
    if min(grid.shape) > 1 and grid.size <= 4 * effect.size:
        artist: Any = axes.pcolormesh(grid.columns, grid.index, grid, shading="nearest", **style)
    else:  # the positions are not on a grid
        artist = axes.scatter(
            effect["column"], effect["row"], c=effect, edgecolors="grey", linewidths=0.3, **style
        )
    axes.set_facecolor("0.75")
    for axis, name in ((axes.yaxis, "row"), (axes.xaxis, "column")):
        axis.set_major_locator(MaxNLocator(integer=True))
        axis.set_label_text(summary[name].attrs["long_name"], parse_math=False)
    figure.colorbar(artist).set_label(
        append_units(f"effect on {summary.attrs['target']}", effect), parse_math=False
    )
    set_panel_title(axes, f"Spatial effect, {format_step(selection)}")
    return figure


def heritability(summary: xr.Dataset) -> Figure:
    """Plot the heritability over time with its interval, and each component's fraction of the variance.

    Args:
        summary: The result of `pp.summarize_trial`.

    Returns:
        A figure with those two panels.
    """
    figure, (top_axes, bottom_axes) = create_panel_grid(2, 1, (7.5, 2.2), sharex=True)
    summary = summary.dropna("step", subset=["heritability"])
    time = summary["time" if "time" in summary.coords else "step"].values
    fractions = (summary["variance"] / summary["variance"].sum("component")).transpose("component", "step")
    top_axes.plot(time, summary["heritability"], color=PRIMARY_COLOR, marker="o" if len(time) == 1 else None)
    draw_interval_band(
        top_axes, time, summary, "heritability", label=f"{summary.attrs['interval']:.0%} interval"
    )
    top_axes.legend(frameon=False, loc="lower left")
    top_axes.set(ylabel="heritability", ylim=(0, 1))
    set_panel_title(top_axes, f"Heritability of the genotype means of {summary.attrs['target']}")
    areas = bottom_axes.stackplot(time, fractions, alpha=0.8)
    legend = bottom_axes.legend(
        areas[::-1],
        list(summary["component"].values[::-1]),
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    bottom_axes.set(
        ylabel="fraction of the variance", ylim=(0, 1), xlabel="" if "time" in summary.coords else "step"
    )
    format_time_axis(bottom_axes, time)
    return figure
