"""Checks that the measurements identify the classes, and that a fit explains held-out measurements."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from plantppl.errors import InputError
from plantppl.measures import Amount, Custom, Measure, Share
from plantppl.models.segmentation.batch import MIN_COUNT_TO_HOLD_OUT, SegmentationBatch
from plantppl.models.segmentation.measurement_model import EstimateTable
from plantppl.models.segmentation.module import SegmentationModule, average_members
from plantppl.names import to_list

OUTLIER_RANGE_FACTOR = 3.0  # values this many central ranges outside the central range are not scored
CLEAR_ERROR_RATIO = 0.8
CHECKED_SAMPLES = 64
MIN_CONFIDENCE = 0.25


def check_identifiability(measures: Mapping[str, Measure], classes: Sequence[str]) -> None:
    """Reject ratios that leave the area of a class free, and warn of classes that no measure separates."""
    if any(isinstance(measure, Custom) for measure in measures.values()):
        return
    class_sets = [
        set(to_list(value))
        for measure in measures.values()
        for key, value in vars(measure).items()
        if key in ("classes", "of")
    ]
    unmeasured = [name for name in classes if not any(name in class_set for class_set in class_sets)]
    if unmeasured and all(isinstance(measure, Share) for measure in measures.values()):
        raise InputError(
            f"Every measurement is a Share that leaves out '{unmeasured[0]}', so none says which pixels are "
            f"'{unmeasured[0]}'. Add a Fraction or Area, even for a few images, or scribbles of each class."
        )
    first_by_membership: dict[tuple[bool, ...], str] = {}
    for name in classes:
        first = first_by_membership.setdefault(tuple(name in class_set for class_set in class_sets), name)
        if first != name:
            warnings.warn(
                f"No measurement separates '{first}' from '{name}', so only their union in the mask has a meaning. "
                "Merge them, measure one, or add scribbles.",
                stacklevel=2,
            )


def compute_held_out_r2(estimates: EstimateTable, names: Sequence[str]) -> dict[str, float]:
    """Return the R² of the out-of-fold `estimates`, for each measurement that varies and has enough values."""
    is_held_out = torch.as_tensor(estimates.is_single_member).numpy(force=True)
    all_values = np.where(is_held_out, estimates.values.numpy(force=True), np.nan)
    scores = {}
    for name, values, means in zip(names, all_values.T, estimates.mean.numpy(force=True).T, strict=True):
        is_scored = ~np.isnan(values - means)
        if is_scored.sum() < MIN_COUNT_TO_HOLD_OUT:
            continue
        low, high = np.quantile(values[is_scored], [0.1, 0.9], method="nearest")
        if high > low:  # one mistyped value must not decide the score
            is_scored &= np.abs(values - values.clip(low, high)) <= OUTLIER_RANGE_FACTOR * (high - low)
        if variance := values[is_scored].var():
            scores[name] = float(1 - ((values - means)[is_scored] ** 2).mean() / variance)
    return scores


def is_clearly_better(scores: Mapping[str, float], other_scores: Mapping[str, float]) -> bool:
    """Return whether the R² `scores` leave clearly less variance unexplained, in the geometric mean."""
    log_ratios = [np.log(max(1 - scores[name], 1e-6) / max(1 - other_scores[name], 1e-6)) for name in scores]
    return bool(np.mean(log_ratios) < np.log(CLEAR_ERROR_RATIO))


def format_r2(scores: Mapping[str, float]) -> str:
    """Return text such as "cover 0.97, severity 0.81"."""
    return ", ".join(f"{name} {score:.2f}" for name, score in scores.items())


@torch.no_grad()
def compute_class_confidence(module: SegmentationModule, batch: SegmentationBatch) -> dict[str, float]:
    """Return for each class the mean probability of its pixels, which is 1 for a crisp mask."""
    indices = np.arange(0, len(batch.values), max(len(batch.values) // CHECKED_SAMPLES, 1))
    mask = average_members(module.compute_prior(batch.select_samples(indices))[1])
    confidence = (mask.probs**2 * mask.weights[:, None]).sum((0, 2)) / mask.areas.sum(0)
    return dict(zip(module.classes, confidence.tolist(), strict=True))


def check_held_out_r2(scores: Mapping[str, float]) -> None:
    """Raise `InputError` if there are scores, and none is positive."""
    if scores and max(scores.values()) <= 0:
        raise InputError(
            f"No measurement is predicted better than its mean on held-out images (R²: {format_r2(scores)}), so the "
            "masks would be arbitrary. Check that each row's values belong to its image, and their units. Otherwise "
            "add images whose measurements differ more, or scribbles, or use backbone='auto' if you chose 'color'."
        )


def check_confidence(confidence: Mapping[str, float], measures: Mapping[str, Measure]) -> None:
    """Raise `InputError` if the classes of a measured area have no confident pixels."""
    for name, measure in measures.items():
        class_names = [] if isinstance(measure, Amount | Custom) else to_list(vars(measure)["classes"])
        if class_names and max(confidence[class_name] for class_name in class_names) < MIN_CONFIDENCE:
            raise InputError(
                f"No region of the images has the size that '{name}' gives for '{class_names[0]}', so its mask "
                "would be empty or arbitrary. Check the units: an Area or Volume needs pixel_size, the side of a "
                "pixel, and a Fraction runs from 0 to 1. If they are right, add more measured images or scribbles."
            )
