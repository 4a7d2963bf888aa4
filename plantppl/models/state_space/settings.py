"""Validation of the settings of a `StateSpace`."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from plantppl.distributions.likelihoods import LIKELIHOODS
from plantppl.errors import InputError
from plantppl.models.base import check_choice
from plantppl.models.state_space.effects.design import RESERVED_TERMS, split_effect
from plantppl.models.state_space.preprocessing import ROLES
from plantppl.names import find_name, normalize_name

# The model's sites, dimensions and results. An observed_names site is named after its column, so these would collide.
RESERVED_NAMES = {
    "series",
    "step",
    "time",
    "state",
    "state_sd",
    "deviation",
    "log_scales",
    "unit_weights",
    "shrinkage",
    "latent_stage",
    "log_stage_scales",
    "stage_shrinkage",
    "unmeasured",
    "regression",
    "draw",
    "chain",
    "component",
}
MAX_HALF_LIVES = 8
LATENTS = ("continuous", "discrete", "layered")
PAPER_DEFAULTS = {"supervised": False, "units": 128, "state_size": 8, "regression": 10.0}
PAPER_PARTS = ("target_network", "sensor_network")
SIZE_RANGES = {"stages": (2, 32), "units": (1, 2048), "state_size": (1, 256)}


def validate_settings(settings: dict[str, Any], part_names: Iterable[str] = ()) -> dict[str, Any]:
    """Return `settings` normalized to JSON values, or raise `InputError`."""
    check_choice("latent", settings["latent"], LATENTS)
    check_choice("architecture", settings["architecture"], ("structured", "paper"))
    for role in settings["roles"]:
        check_choice("A role", role, ROLES)
    _check_columns(settings)
    settings["roles"] = {
        role: [find_name(name, settings["drivers"]) or name for name in names]
        for role, names in settings["roles"].items()
    }
    _check_errors(settings)
    _check_effects(settings)

    likelihood = settings["likelihood"]
    if callable(likelihood):
        raise InputError("likelihood takes a name. Pass a custom function as parts={'likelihood': ...}.")
    likelihood_by_target = (
        dict(likelihood) if isinstance(likelihood, Mapping) else dict.fromkeys(settings["target"], likelihood)
    )
    for target, name in likelihood_by_target.items():
        check_choice("A key of likelihood", target, settings["target"])
        check_choice("likelihood", name, list(LIKELIHOODS))
    _check_variant(settings, set(likelihood_by_target.values()), part_names)

    half_lives = sorted(map(float, settings["half_lives"]))
    if not 0 < len(half_lives) <= MAX_HALF_LIVES or not all(0 < value < math.inf for value in half_lives):
        raise InputError(f"half_lives must be 1 to {MAX_HALF_LIVES} positive numbers, not {half_lives}.")
    return settings | {
        **{name: int(settings[name]) for name in SIZE_RANGES},
        **{name: bool(settings[name]) for name in ("supervised", "enumerate_stages")},
        "regression": float(settings["regression"]),
        "errors": dict(settings["errors"]),
        "half_lives": half_lives,
        "likelihood": likelihood if isinstance(likelihood, str) else likelihood_by_target,
    }


def _check_variant(settings: dict[str, Any], likelihoods: set[str], part_names: Iterable[str]) -> None:
    for name, (minimum, maximum) in SIZE_RANGES.items():
        if not isinstance(settings[name], numbers.Integral) or not minimum <= settings[name] <= maximum:
            raise InputError(
                f"{name} must be an integer from {minimum} to {maximum}, not {settings[name]!r}."
            )
    if (
        not isinstance(settings["regression"], numbers.Real)
        or not 0 <= float(settings["regression"]) < math.inf
    ):
        raise InputError(f"regression must be a finite number >= 0, not {settings['regression']!r}.")
    is_paper = settings["architecture"] == "paper"
    if settings["enumerate_stages"] and (is_paper or settings["latent"] == "continuous"):
        raise InputError(
            "enumerate_stages needs latent='discrete' or 'layered', and the structured architecture."
        )
    if not is_paper and (
        overridden := [name for name, value in PAPER_DEFAULTS.items() if settings[name] != value]
    ):
        raise InputError(f"{overridden[0]} applies only to architecture='paper'.")
    if is_paper and likelihoods - {"normal"}:
        raise InputError(
            "architecture='paper' supports only likelihood='normal'. Use 'structured' for others."
        )
    if is_paper and (unsupported := sorted(set(part_names) - set(PAPER_PARTS))):
        raise InputError(
            f"architecture='paper' has no part '{unsupported[0]}'. Its parts are: {', '.join(PAPER_PARTS)}."
        )


def _check_errors(settings: dict[str, Any]) -> None:
    errors = settings["errors"]
    if not isinstance(errors, Mapping) or not all(isinstance(name, str) for name in errors.values()):
        raise InputError(
            f"errors must map a column to the column of its sd, as in {{'area': 'area_sd'}}, not {errors!r}."
        )
    for name in errors:
        check_choice("A key of errors", name, settings["target"] + settings["sensors"])
    if errors and (settings["latent"], settings["architecture"]) != ("continuous", "structured"):
        raise InputError("errors needs latent='continuous' and the structured architecture.")


def _check_effects(settings: dict[str, Any]) -> None:
    effects, position = settings["effects"], settings["position"]
    if position and (len(position) != 2 or len({normalize_name(name) for name in position}) != 2):
        raise InputError(
            f"position must name two different columns, as in ('row', 'column'), not {position!r}."
        )
    for effect in effects:
        if not isinstance(effect, str) or not all(split_effect(effect)):
            raise InputError(f"An effect must be a column name, or several joined by ':', not {effect!r}.")
    factors = [name for effect in effects for name in split_effect(effect)]
    for name in factors + position:
        if find_name(name, settings["target"] + settings["sensors"]):
            raise InputError(f"'{name}' is a target or a sensor, so it cannot be in effects or position.")
    if reserved := sorted(set(factors) & set(RESERVED_TERMS)):
        raise InputError(
            f"The effect '{reserved[0]}' has the name of a built-in variance component. Each series has its own "
            "curve already; if the column is another factor, rename it."
        )
    if (effects or position) and (settings["latent"], settings["architecture"]) != (
        "continuous",
        "structured",
    ):
        raise InputError("effects and position need latent='continuous' and the structured architecture.")


def _check_columns(settings: dict[str, Any]) -> None:
    if not settings["target"]:
        raise InputError("Name the column to estimate, as in target='brix'.")
    observed_names = settings["target"] + settings["sensors"]
    for drivers in (settings["drivers"], *settings["roles"].values()):
        normalized_names = [normalize_name(name) for name in observed_names + drivers]
        if duplicates := [
            name for name in observed_names + drivers if normalized_names.count(normalize_name(name)) > 1
        ]:
            raise InputError(f"'{duplicates[0]}' is named twice. A column is a target, a sensor or a driver.")
    if reserved := sorted(RESERVED_NAMES.intersection(observed_names)):
        raise InputError(f"The name '{reserved[0]}' is reserved by the model. Rename that column.")
