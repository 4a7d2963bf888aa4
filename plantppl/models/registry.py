"""The model families by `kind`. This module imports nothing heavy, so `plantppl --help` can use it."""

from importlib import import_module
from typing import Any, NamedTuple


class Family(NamedTuple):
    """Where the code of one model family is.

    Attributes:
        module_name: Its name in `plantppl.models`, and in the `families` package of each higher layer.
        class_name: The estimator class that `plantppl.models.<module_name>` exports.
    """

    module_name: str
    class_name: str


# A model file selects from this table, so it cannot name anything else to import.
FAMILIES = {
    "state-space": Family("state_space", "StateSpace"),
    "stages": Family("stages", "GrowthStages"),
    "topics": Family("topics", "SpectralTopics"),
    "segmentation": Family("segmentation", "Segmentation"),
}


def get_family(kind: str) -> Family:
    """Return the registry entry of `kind`, or raise `ValueError`."""
    if kind not in FAMILIES:
        raise ValueError(f"there is no model of the kind '{kind}'")
    return FAMILIES[kind]


def import_estimator_class(kind: str) -> Any:
    """Import and return the `Model` subclass of `kind`."""
    family = get_family(kind)
    return getattr(import_module(f"plantppl.models.{family.module_name}"), family.class_name)


def import_adapter(package: str, kind: str) -> Any:
    """Import and return the `ADAPTER` of `kind` from `package`, which declares the protocol that it implements."""
    return import_module(f"{package}.{get_family(kind).module_name}").ADAPTER
