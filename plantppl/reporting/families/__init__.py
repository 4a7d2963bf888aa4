"""What the report needs from each model family. Each module here implements it as `ADAPTER`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import xarray as xr

from plantppl.models.base import Model
from plantppl.models.registry import import_adapter
from plantppl.reporting.figures import EmbeddedFigure


class Gallery(NamedTuple):
    """Figures under one heading."""

    heading: str
    text: str
    pictures: list[EmbeddedFigure]


class Table(NamedTuple):
    """Formatted cells under one heading. The first cell of each row names it."""

    heading: str
    text: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


class Reporter[Estimator](Protocol):
    """The family-specific content of the report.

    Attributes:
        description: One sentence on what the model does.
        category_noun: What the findings call a predicted category.
    """

    description: str
    category_noun: str = "class"

    def get_title(self, model: Estimator) -> str:
        """Return the default heading of the page."""

    def get_fold_unit(self, data: Any) -> str:
        """Return the plural noun for what validation holds out by default, such as "series"."""

    def build_galleries(self, model: Estimator, data: Any, interval: float) -> Iterator[Gallery]:
        """Yield the figures, which show a small part of `data`."""

    def build_opening_tables(self, model: Estimator, data: Any, interval: float) -> Iterable[Table]:
        """Return the tables with which the page opens."""
        return ()

    def build_input_tables(self, model: Estimator, data: Any) -> Iterable[Table]:
        """Return the tables that follow the description of the inputs."""
        return ()

    def has_class_probabilities(self, model: Estimator) -> bool:
        """Return whether the class scores of `model` are probabilities, whose calibration can be judged."""
        return True


def get_reporter(model: Model) -> Reporter[Any]:
    """Return the reporter of the family of `model`."""
    return import_adapter(__name__, model.kind)


def describe_series_subset(subset: xr.Dataset, data: xr.Dataset) -> str:
    """Return a caption such as "6 of 48 series."."""
    return f"{subset.sizes['series']} of {data.sizes['series']:,} series."
