"""What cross-validation needs from each model family. Each module here implements it as `ADAPTER`."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from plantppl.evaluate.folds import FitFunction
from plantppl.models.base import Model
from plantppl.models.registry import import_adapter


class Evaluator[Estimator](Protocol):
    """Validation with whole groups of series, cubes or frames held out."""

    def get_group_labels(self, model: Estimator, data: Any, column: str | None) -> np.ndarray:
        """Return the group of each series, cube or frame: its value in `column`, or the family's default."""

    def predict_group_fold(
        self,
        model: Estimator,
        data: Any,
        is_held_out: np.ndarray,
        fit: FitFunction,
        interval: float,
        levels: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Return the predictions of the model and the baselines, named in the column `method`.

        Args:
            model: The model whose settings apply. It need not be fitted.
            data: The training and held-out data together.
            is_held_out: A boolean for each series, cube or frame.
            fit: Maps the training data to a newly fitted model.
            interval: The probability mass of the scored intervals.
            levels: The probability masses of further intervals, for the coverage curve.
        """

    def score_predictions(self, model: Estimator, predictions: pd.DataFrame) -> pd.DataFrame:
        """Return the scores of the pooled `predictions`, with a row for each method."""


@runtime_checkable
class ForwardEvaluator[Estimator](Evaluator[Estimator], Protocol):
    """Validation forward in time as well."""

    def list_forward_cutoffs(self, model: Estimator, data: Any) -> Sequence[Any]:
        """Return the time cutoff of each forward fold."""

    def predict_forward_fold(
        self,
        model: Estimator,
        data: Any,
        cutoff: Any,
        fit: FitFunction,
        interval: float,
        levels: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Like `predict_group_fold`, for the labels at `cutoff` given the labels before it."""


def get_evaluator(model: Model) -> Evaluator[Any]:
    """Return the evaluator of the family of `model`."""
    return import_adapter(__name__, model.kind)
