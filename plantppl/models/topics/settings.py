"""Validation of the settings of `SpectralTopics`."""

from typing import Any

import numpy as np

from plantppl.errors import InputError
from plantppl.models.base import check_choice
from plantppl.models.topics.disease.classes import assign_from_groups, resolve_diseased_classes

# Inclusive bounds. Integer bounds mean that the setting is an integer.
SETTING_RANGES = {
    "topics": (1, 2000),
    "levels": (2, 1000),
    "smoothing": (1, 101),
    "regularization": (0.0, 0.95),
    "alpha": (1e-4, 1e3),
    "eta": (1e-3, 1e3),
    "threshold": (0.01, 0.99),
    "min_ndvi": (-1.0, 1.0),
}
# The names of the results' variables and dimensions, and of the Pyro sites.
RESERVED_NAMES = (
    *("assignment", "log_topics", "log_weights", "weights", "words"),
    *("band", "cube", "draw", "label", "mask", "pixel", "topic", "topic_class"),
    *("audpc", "class_map", "class_share", "class_weight", "diseased", "diseased_share"),
    *("pixels", "relevance", "smooth", "topic_share", "weight"),
)


def check_settings(settings: dict[str, Any]) -> None:
    """Raise `InputError` if a setting is out of range, or `classes` does not match the topics."""
    for name, (low, high) in SETTING_RANGES.items():
        value = settings[name]
        if name in ("min_ndvi", "threshold") and value is None:
            continue
        is_integer = isinstance(low, int)
        allowed_types = (int, np.integer) if is_integer else (int, float, np.number)
        if not (isinstance(value, allowed_types) and low <= value <= high):
            type_name = "an integer" if is_integer else "a number"
            raise InputError(f"{name} must be {type_name} from {low:g} to {high:g}, not {value!r}.")
    if settings["smoothing"] % 2 == 0:
        raise InputError(
            f"smoothing must be an odd number of bands, or 1 for none, not {settings['smoothing']}."
        )
    check_choice("assignments", settings["assignments"], ("collapsed", "enumerated"))
    measurement_names = settings.get("measurements", [])
    for name in measurement_names:
        if name in RESERVED_NAMES:
            raise InputError(
                f"The measurement '{name}' has the name of a result of the model. Rename its column."
            )
        if measurement_names.count(name) > 1:
            raise InputError(f"measurements lists '{name}' twice.")
    if settings["classes"]:
        topic_class = assign_from_groups(settings["classes"], settings["topics"])
        resolve_diseased_classes([*settings["classes"], *topic_class], settings["diseased"], healthy="")
