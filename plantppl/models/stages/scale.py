"""The ordinal scale of stages, and the mapping from ratings to stage indices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from plantppl.errors import InputError
from plantppl.names import normalize_name, to_list

MAX_STAGES = 101  # every BBCH code
UNRATED = -1
SCALE_PREFIX_PATTERN = re.compile(r"^\s*(bbch|zadoks|gs|dc|ec|z)[\s._-]*(?=\d)", re.IGNORECASE)
# Numbers, single letters and Roman numerals distinguish stages with similar names, such as "leaf 2" and "stage II".
DESIGNATOR_PATTERN = re.compile(r"\d+|\b(?:[a-z]|[ivx]+)\b", re.IGNORECASE)
MAX_MISSPELLING_RATIO = 0.34  # of a misspelled name's count to the count of the intended name
CHARACTERS_PER_EDIT = 4.5  # two names are similar if they differ by at most one character in so many, rounded

type StageSetting = int | list[Any] | dict[str, float] | None


def normalize_stage_setting(stages: Any) -> StageSetting:
    """Validate the `stages` argument of `GrowthStages`, and convert it to JSON types."""
    if stages is None:
        return None
    if isinstance(stages, Integral):
        _check_stage_count(int(stages))
        return int(stages)
    labels = [label.item() if isinstance(label, np.generic) else label for label in to_list(stages)]
    thresholds = list(stages.values()) if isinstance(stages, Mapping) else labels
    if all(isinstance(value, Real) for value in thresholds):
        if not np.isfinite(thresholds).all() or any(lower >= upper for lower, upper in pairwise(thresholds)):
            raise InputError(
                f"The thresholds in stages must be finite and strictly increasing, not {thresholds}."
            )
    elif isinstance(stages, Mapping) or not all(isinstance(label, str) for label in labels):
        raise InputError("stages must list names, list numbers, or map names to numbers.")
    if not labels or len(set(map(normalize_name, labels))) < len(labels):
        raise InputError(f"stages must name each stage once, not {labels}.")
    if isinstance(stages, Mapping):
        return {str(name): float(value) for name, value in stages.items()}
    return labels


@dataclass(frozen=True)
class StageScale:
    """The ordered stages.

    Attributes:
        labels: The name or number of each stage.
        thresholds: The lowest numeric rating of each stage; None if a rating must equal a label.
    """

    labels: list[Any]
    thresholds: list[float] | None = None

    @classmethod
    def from_ratings(cls, stages: StageSetting, ratings: np.ndarray, target: str) -> Self:
        """Build the scale from the `stages` setting and the training `ratings` (series, step), NaN where unrated."""
        codes = np.array([_parse_code(rating) for rating in ratings[~pd.isna(ratings)]], float)
        is_numeric = np.isfinite(codes).all()
        if stages is None and is_numeric:
            labels: list[Any] = [_normalize_number(code) for code in np.unique(codes)]
            scale = cls(labels, labels)
        elif stages is None:
            scale = cls(_infer_stage_order(ratings, codes, target))
        elif isinstance(stages, int):
            scale = cls(list(range(stages)))
        elif isinstance(stages, list) and isinstance(stages[0], str):
            indices = list(range(len(stages)))
            codes_are_indices = codes.size and is_numeric and set(codes) <= set(indices) and codes.min() == 0
            code_names = {normalize_name(_normalize_number(code)) for code in np.unique(codes)}
            codes_are_labels = code_names <= set(map(normalize_name, stages))
            scale = cls(stages, list(indices) if codes_are_indices and not codes_are_labels else None)
        else:
            labels = list(stages)
            thresholds = list(stages.values() if isinstance(stages, dict) else stages)
            min_code = float(np.min(codes[np.isfinite(codes)], initial=np.inf))
            # A first threshold such as 30 implies an earlier stage; a scale that counts from 0 or 1 does not.
            if min_code < thresholds[0] or (thresholds[0] > 1 and (is_numeric or isinstance(stages, list))):
                first_threshold = _normalize_number(min(min_code, 0))
                labels.insert(0, f"before {labels[0]}" if isinstance(stages, dict) else first_threshold)
                thresholds.insert(0, first_threshold)
            scale = cls(labels, thresholds)
        _check_stage_count(len(scale.labels))
        return scale

    def encode_ratings(self, ratings: np.ndarray, target: str) -> np.ndarray:
        """Return the stage index of each rating, or `UNRATED` where it is missing."""
        # `factorize` gives a missing value the index -1, which selects the appended `UNRATED`.
        unique_index, unique_ratings = pd.factorize(ratings.ravel())
        stage_indices = np.array([self._find_stage(rating, target) for rating in unique_ratings] + [UNRATED])
        return stage_indices[unique_index].reshape(ratings.shape)

    def _find_stage(self, rating: Any, target: str) -> int:
        """Return the stage index of `rating`, by label or else by threshold."""
        names = [normalize_name(label) for label in self.labels]
        if (name := normalize_name(_normalize_number(rating))) in names:
            return names.index(name)
        code = _parse_code(rating)
        if self.thresholds is None or not np.isfinite(code):
            message = (
                f"'{target}' has the rating '{_normalize_number(rating)}', which is none of the stages: "
                f"{', '.join(map(str, self.labels))}. Correct it, or list it in stages."
            )
            if np.isfinite(code):
                message += " To read numbers, map names to thresholds, as in {'heading': 50}."
            raise InputError(message)
        return max(int(np.searchsorted(self.thresholds, code, side="right")) - 1, 0)


def _parse_code(rating: Any) -> float:
    """Return the number in a rating such as 31, 'BBCH 31' or 'GS31', or NaN for a name."""
    if not isinstance(rating, str):
        return float(rating)
    return float(pd.to_numeric(SCALE_PREFIX_PATTERN.sub("", rating), errors="coerce"))


def _normalize_number(value: Any) -> Any:
    """Convert a float to a built-in `int` if it is integral, or else `float`. Return other values unchanged."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value


def _check_stage_count(stage_count: int) -> None:
    if stage_count < 2:
        raise InputError(
            f"There must be at least two stages, not {stage_count}. Set stages to their names in order, their "
            "thresholds, or the number to infer from the sensors."
        )
    if stage_count > MAX_STAGES:
        raise InputError(
            f"There are {stage_count} stages, and the limit is {MAX_STAGES}. Give thresholds in stages."
        )


def _infer_stage_order(ratings: np.ndarray, codes: np.ndarray, target: str) -> list[str]:
    """Order the names in `ratings` (series, step) by pairwise votes of the series, breaking ties by mean step.

    `codes` is `_parse_code` of each rating that is not missing.
    """
    series_index, step_index = np.nonzero(~pd.isna(ratings))
    observed_ratings = ratings[series_index, step_index]
    if np.isfinite(codes).mean() > 0.5:
        raise InputError(
            f"'{target}' holds numbers, but also '{observed_ratings[~np.isfinite(codes)][0]}'. Correct it."
        )
    names = [" ".join(str(rating).split()) for rating in observed_ratings]
    visits = pd.DataFrame({"series": series_index, "step": step_index, "name": names})
    visits["key"] = visits["name"].map(normalize_name)
    _check_stage_count(visits["key"].nunique())
    modal_spelling = visits.groupby("key")["name"].agg(lambda spellings: spellings.mode()[0])
    _check_spelling(visits["key"].map(modal_spelling).value_counts(), target)

    series_steps = visits.groupby(["series", "key"])["step"].mean().unstack()
    mean_steps = series_steps.mean()
    predecessor_counts = {}
    for key in series_steps:
        votes = series_steps.rsub(series_steps[key], axis=0).map(np.sign).sum()
        predecessor_counts[key] = (votes + 0.5 * np.sign(mean_steps[key] - mean_steps) > 0).sum()
    ordered_keys = sorted(series_steps, key=lambda key: (predecessor_counts[key], mean_steps[key]))
    return [modal_spelling[key] for key in ordered_keys]


def _check_spelling(counts: pd.Series, target: str) -> None:
    """Raise if a name in the index of `counts` is rare, and nearly equal to a frequent one."""
    for rare_name, rare_count in counts.items():
        for name in counts.index[counts * MAX_MISSPELLING_RATIO >= rare_count]:
            if _is_misspelling(str(rare_name).lower(), name.lower()):
                raise InputError(
                    f"'{target}' has the rating '{rare_name}' {rare_count} time(s), which appears to be a misspelling "
                    f"of '{name}'. Correct it or, if it is a stage, list all the stages in stages."
                )


def _is_misspelling(text: str, name: str) -> bool:
    """Return whether `text` differs from `name` by one character, or two for a long `name`, and by no designator."""
    matching_count = sum(block.size for block in SequenceMatcher(None, text, name).get_matching_blocks())
    max_edits = min(round(len(name) / CHARACTERS_PER_EDIT), 2)
    has_same_designators = DESIGNATOR_PATTERN.findall(text) == DESIGNATOR_PATTERN.findall(name)
    return has_same_designators and max(len(text), len(name)) - matching_count <= max_edits
