"""Labels of pixels, table rows or entire cubes, as integer class codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from plantppl.errors import InputError
from plantppl.models.topics.corpus.cubes import Cube
from plantppl.names import resolve_name

DEFAULT_COORDINATE = "labels"
MAX_CLASSES = 100


@dataclass(frozen=True)
class LabelEncoder:
    """Maps the values of one coordinate to class codes.

    Attributes:
        coordinate: The name of the label coordinate.
        class_by_value: The class name of each value of the coordinate.
        is_per_cube: Whether each cube has a single label, such as its treatment.
    """

    coordinate: str
    class_by_value: dict[Any, str]
    is_per_cube: bool

    @classmethod
    def from_cubes(
        cls, cubes: Sequence[Cube], coordinate: str | None, label_names: Sequence[str] = ()
    ) -> Self | None:
        """Return the encoder, or None if there are no labels. `label_names` names the values 1, 2, 3..."""
        requested_name = coordinate or DEFAULT_COORDINATE
        label_coords = [
            (cube, cube.array.coords[name])
            for cube in cubes
            if (name := cube.find_coordinate(requested_name))
        ]
        if not label_coords:
            if coordinate is not None:
                resolve_name(coordinate, cubes[0].array.coords, item_type="column or coordinate")
            return None
        class_by_value: dict[Any, str] = {}
        for cube, coord in label_coords:
            declared_names = dict(enumerate(label_names, 1)) or _parse_class_attributes(coord.attrs)
            is_label_image = cube.is_image and coord.ndim > 0
            is_zero_unlabeled = 0 not in declared_names and (bool(declared_names) or is_label_image)
            for value in pd.unique(np.asarray(coord.values).ravel()).tolist():
                is_unlabeled = value == 0 and is_zero_unlabeled and not isinstance(value, bool)
                if not (pd.isna(value) or value == "" or is_unlabeled):
                    class_by_value[value] = declared_names.get(value) or _format_label(value)
            if len(class_by_value) > MAX_CLASSES:
                raise InputError(
                    f"'{requested_name}' has over {MAX_CLASSES} distinct values, too many for class labels."
                )
        if not class_by_value:
            return None
        sorted_items = sorted(class_by_value.items(), key=lambda item: (isinstance(item[0], str), item[0]))
        return cls(requested_name, dict(sorted_items), all(not coord.ndim for _, coord in label_coords))

    @classmethod
    def from_settings(cls, cubes: Sequence[Cube], settings: Mapping[str, Any]) -> Self | None:
        """Call `from_cubes` with the settings `labels` and `label_names` of a model."""
        return cls.from_cubes(cubes, settings["labels"], settings["label_names"])

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self.class_by_value.values()))

    def encode(self, cube: Cube, rows: slice = slice(None)) -> np.ndarray:
        """Return each pixel's index into `classes` (pixel,), or -1 where it is unlabeled."""
        name = cube.find_coordinate(self.coordinate)
        if name is None:
            return np.full(cube.shape, -1)[rows].ravel()
        value_indices, values = pd.factorize(cube.broadcast_coordinate(name)[rows].ravel())
        classes = self.classes
        codes = [
            classes.index(self.class_by_value[value]) if value in self.class_by_value else -1
            for value in values.tolist()
        ]
        return np.array([*codes, -1])[value_indices]


def require_labels(labels: LabelEncoder | None) -> LabelEncoder:
    """Return `labels`, or raise `InputError` if it is None."""
    if labels is None:
        raise InputError(
            "The data has no labels. Give some pixels a class in a coordinate 'labels', or name another "
            "column with labels=."
        )
    return labels


def check_labels(labels: LabelEncoder, healthy: str) -> None:
    """Raise `InputError` unless there are two classes and, for per-cube labels, one of them is `healthy`."""
    class_list = ", ".join(labels.classes)
    if len(labels.classes) < 2:
        raise InputError(
            f"'{labels.coordinate}' has only the class {class_list}. Label some pixels of another class."
        )
    if labels.is_per_cube and healthy not in labels.classes:
        raise InputError(
            f"'{labels.coordinate}' has one label per cube, so one class must be free of disease. "
            f"Set healthy to one of: {class_list}."
        )


def _format_label(value: Any) -> str:
    is_integral = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_integral else value).strip()


def _parse_class_attributes(attrs: dict[str, Any]) -> dict[Any, str]:
    """Map the attribute `class_values` to `class_names`, if both exist and have the same length."""
    if "class_values" not in attrs or "class_names" not in attrs:
        return {}
    names = attrs["class_names"]
    names = names.split(",") if isinstance(names, str) else names
    values = np.atleast_1d(attrs["class_values"]).tolist()
    if len(values) != len(names):
        return {}
    return {value: str(name).strip() for value, name in zip(values, names, strict=True)}
