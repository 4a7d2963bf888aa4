"""The training options of `SpectralTopics`, and the decisions that a fit makes from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plantppl.errors import InputError
from plantppl.infer.training import Training
from plantppl.models.base import check_choice
from plantppl.models.topics.corpus.cubes import Cube
from plantppl.models.topics.corpus.labels import LabelEncoder
from plantppl.models.topics.corpus.stream import Corpus
from plantppl.models.topics.out_of_distribution import CALIBRATION_PIXELS, OutOfDistributionDetector
from plantppl.models.topics.state import TopicState

UNLIMITED_STEPS = 10**9
SVI_STEPS = 400
SVI_BATCH_PIXELS = 256
SVI_POOL_PIXELS = 65536  # the sample from which the minibatches are drawn


@dataclass(frozen=True)
class TopicTraining(Training):
    """The training options for topics. Any field can be passed to `fit` by name.

    Attributes:
        method: "batch" or "online" variational Bayes, "auto" to choose by size, or "svi" for Pyro.
        passes: The number of online passes over the pixels. Small data gets enough passes for 12 steps.
        tau: The offset in the online step size, (tau + step) ** -kappa.
        kappa: The exponent in the online step size.
    """

    steps: int = UNLIMITED_STEPS
    tolerance: float = 1e-3
    method: str = "auto"
    passes: int = 1
    tau: float = 1.5
    kappa: float = 0.6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, ("auto", "batch", "online", "svi"))
        if self.passes < 1 or self.tau < 1 or not 0 <= self.kappa <= 1:
            raise InputError("passes and tau must be at least 1, and kappa from 0 to 1.")


def should_use_svi(training: TopicTraining, has_custom_parts: bool) -> bool:
    """Return whether to fit by SVI, or raise `InputError` if `training.method` cannot fit custom parts."""
    if has_custom_parts and training.method in ("batch", "online"):
        raise InputError(f"method='{training.method}' does not support custom parts. Fit with method='svi'.")
    return training.method == "svi" or has_custom_parts


def limit_svi_steps(training: TopicTraining) -> TopicTraining:
    """Return `training` with `SVI_STEPS` steps, unless the user set `steps`."""
    return replace(training, steps=SVI_STEPS) if training.steps == UNLIMITED_STEPS else training


def calibrate_detector(state: TopicState, detector: OutOfDistributionDetector, cubes: Sequence[Cube]) -> None:
    """Set the out-of-distribution threshold in `state` from a sample of the training `cubes`."""
    spectra = Corpus(cubes, state.bands).sample(CALIBRATION_PIXELS).select_finite().spectra
    state.out_of_distribution_threshold = detector.estimate_threshold(spectra)
    state.is_calibrated = True


def has_usable_labels(cubes: Sequence[Cube], settings: Mapping[str, Any]) -> bool:
    """Return whether `cubes` have labels that can name the topics at the end of a fit."""
    labels = LabelEncoder.from_settings(cubes, settings)
    if labels is None or len(labels.classes) < 2:
        return False
    return not labels.is_per_cube or settings["healthy"] in labels.classes
