"""Embedding of figures in the page, and the figures that all model families share."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from plantppl.models.base import Model
from plantppl.plots.panels import PRIMARY_COLOR, create_panel_grid, set_panel_title

# The SVG stores text and not glyph paths, so the browser finds a font for names in any script.
MATPLOTLIB_STYLE: Any = [
    "default",
    {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "plantppl"},
]
INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
PANEL_SIZE_INCHES = (4.2, 3.3)
MAX_SCATTER_POINTS = 1500
MAX_PLOTTED_TARGETS = 12
SECONDARY_COLOR = "#9aa5a0"
SAMPLING_INTERVAL_COLOR = "#dbe1de"


class EmbeddedFigure(NamedTuple):
    """A figure as an SVG data URI, with its width and height in inches."""

    data_uri: str
    width: float
    height: float
    alt_text: str
    caption: str


def embed_figure(figure: Figure, alt_text: str, caption: str = "") -> EmbeddedFigure:
    """Render `figure` as an SVG data URI, and close it."""
    for axes in figure.axes:
        for collection in axes.collections:
            if isinstance(collection, QuadMesh):
                collection.set_rasterized(True)
    buffer = io.StringIO()
    with warnings.catch_warnings():
        # Warnings about missing glyphs and overlapping labels concern matplotlib's layout, not the data.
        warnings.simplefilter("ignore", UserWarning)
        if layout_engine := figure.get_layout_engine():  # inside savefig, the layout costs a second draw
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(
            buffer, format="svg", dpi=110, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    pyplot.close(figure)
    svg = INVALID_XML_CHARACTERS.sub("\ufffd", buffer.getvalue())
    encoded_svg = base64.b64encode(svg.encode(errors="replace")).decode()
    width, height = figure.get_size_inches()
    return EmbeddedFigure(f"data:image/svg+xml;base64,{encoded_svg}", width, height, alt_text, caption)


def plot_loss(model: Model) -> EmbeddedFigure | None:
    """Plot the loss at each step, or return None if `model` has no training history."""
    if model.history is None or not len(model.history.loss):
        return None
    loss = pd.Series(model.history.loss, range(1, len(model.history.loss) + 1))
    window = max(len(loss) // 25, 1)
    moving_average = loss.rolling(window, center=True, min_periods=1).mean()
    figure, axes = _create_panel("Training step", "Loss")
    axes.plot(loss, color=SECONDARY_COLOR, linewidth=0.6)
    axes.plot(moving_average, "-" if window > 1 else ".-", color=PRIMARY_COLOR)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    caption = "The loss falls as the model learns, and should level off."
    if window > 1:
        caption += " The dark line is a running mean."
    # Large initial losses would compress the rest of the curve to a flat line.
    tail = loss.iloc[len(loss) // 10 :]
    tail_range = tail.max() - tail.min()
    if tail_range > 0 and loss.max() > tail.max() + tail_range:
        axes.set_ylim(loss.min() - 0.1 * tail_range, tail.max() + tail_range)
        caption += " The first steps lie above the top."
    if model.training.anneal:
        caption += " The prior's weight is raised early on, which can lift the loss."
    return embed_figure(figure, "The loss at each training step", caption)


def plot_agreement(predictions: pd.DataFrame) -> Iterator[EmbeddedFigure]:
    """Yield a scatter plot of held-out estimates against observations for each target."""
    if "estimate" not in predictions:
        return
    model_rows = predictions[predictions["method"] == "model"].dropna(subset=["estimate", "observed"])
    if "target" not in model_rows:
        model_rows = model_rows.assign(target="Start of a stage (day of the series)")
    for target, rows in list(model_rows.groupby("target", sort=False))[:MAX_PLOTTED_TARGETS]:
        sample = rows.sample(min(len(rows), MAX_SCATTER_POINTS), random_state=0)
        figure, axes = _create_panel("Observed", "Estimated while held out", str(target))
        axes.plot(
            sample["observed"],
            sample["estimate"],
            "o",
            color=PRIMARY_COLOR,
            markersize=4.5,
            alpha=0.55,
            mew=0,
        )
        limits = [min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])]
        axes.plot(limits, limits, "--", color=SECONDARY_COLOR, linewidth=1)
        axes.set(xlim=limits, ylim=limits)
        caption = "A dot for each held-out value. On the dashed line, the estimate was exact."
        if len(sample) < len(rows):
            caption += f" It shows {len(sample):,} of {len(rows):,}, at random."
        yield embed_figure(figure, f"Held-out estimates against observations: {target}", caption)


def plot_coverage(coverage: pd.DataFrame) -> Iterator[EmbeddedFigure]:
    """Yield a plot of empirical against nominal interval coverage for each target."""
    for target, rows in list(coverage.groupby("target", sort=False))[:MAX_PLOTTED_TARGETS]:
        figure = _plot_calibration_curve(rows, "Stated interval", "Held-out values inside it", str(target))
        caption = "Below the dashed line, intervals are too narrow; above it, wider than needed."
        yield embed_figure(
            figure, f"Stated and observed coverage of {target}: {_format_points(rows)}", caption
        )


def plot_reliability(reliability: pd.DataFrame, has_probabilities: bool) -> Iterator[EmbeddedFigure]:
    """Yield a reliability diagram (accuracy against confidence), unless `reliability` is empty."""
    if reliability.empty:
        return
    caption = "Held-out calls, grouped by how sure the model was. "
    if has_probabilities:
        x_label = "Stated probability of the call"
        caption += "Below the dashed line it was too sure; above it, too cautious."
    else:
        x_label = "Weight of the chosen class"
        caption += "A weight is a share of the pixel's spectrum, not a probability: this shows how to read it as one."
    figure = _plot_calibration_curve(reliability, x_label, "Calls that were right")
    yield embed_figure(
        figure, f"Stated and observed shares of right calls: {_format_points(reliability)}", caption
    )


def _plot_calibration_curve(rows: pd.DataFrame, x_label: str, y_label: str, heading: str = "") -> Figure:
    """Plot `observed` against `stated`, with the 95% binomial interval of a calibrated model."""
    figure, axes = _create_panel(x_label, y_label, heading)
    nominal = rows["stated"].clip(0, 1).to_numpy()
    case_counts = rows["cases"].to_numpy()
    lower, upper = np.array(binom.interval(0.95, case_counts, nominal)) / case_counts
    axes.vlines(nominal, lower, upper, color=SAMPLING_INTERVAL_COLOR, linewidth=7)
    axes.plot([0, 1], [0, 1], "--", color=SECONDARY_COLOR, linewidth=1)
    axes.plot(nominal, rows["observed"], "o-", color=PRIMARY_COLOR, markersize=5, clip_on=False)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def _format_points(rows: pd.DataFrame) -> str:
    return "; ".join(f"{row.stated:.0%} gave {row.observed:.0%}" for row in rows.itertuples())


def _create_panel(x_label: str, y_label: str, heading: str = "") -> tuple[Figure, Axes]:
    labels = {"xlabel": x_label, "ylabel": y_label}
    figure, (axes,) = create_panel_grid(1, 1, PANEL_SIZE_INCHES, (0, 0), subplot_kw=labels)
    set_panel_title(axes, heading)
    axes.tick_params(labelsize=9)
    return figure, axes
