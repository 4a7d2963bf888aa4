"""Cross-validation of `Segmentation`, with two baselines: a forest on color histograms and the training mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from plantppl.evaluate.families import ForwardEvaluator
from plantppl.evaluate.folds import FitFunction, select_later_half
from plantppl.evaluate.metrics import build_model_rows, compute_numeric_scores
from plantppl.models.segmentation import Segmentation
from plantppl.models.segmentation.frames import FrameCollection, FrameData
from plantppl.models.segmentation.state import ColorProjection
from plantppl.models.subsets import select_evenly_spaced

HISTOGRAM_EDGES = np.array([-np.inf, *np.linspace(-2.5, 2.5, 14), np.inf])
MAX_FORWARD_CUTOFFS = 5


def has_several_series(frames: FrameCollection) -> bool:
    """Return whether the column `series` has more than one value."""
    return frames.has_column("series") and len(pd.unique(frames.get_column("series"))) > 1


class SegmentationEvaluator(ForwardEvaluator[Segmentation]):
    """The folds and scores of `Segmentation`."""

    def get_group_labels(self, model: Segmentation, data: FrameData, column: str | None) -> np.ndarray:
        """Group by series by default, since its frames are correlated; by frame if there is only one series."""
        frames = FrameCollection.from_data(data)
        if column is None and not has_several_series(frames):
            return np.arange(len(frames))
        return frames.get_column(column or "series")

    def predict_group_fold(
        self,
        model: Segmentation,
        data: FrameData,
        is_held_out: np.ndarray,
        fit: FitFunction,
        interval: float,
        levels: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Predict the held-out frames from their images, without any of their measurements."""
        frames = FrameCollection.from_data(data)
        fitted_model = fit(frames.select_frames(~is_held_out))
        input_frames = frames.select_frames(is_held_out)
        return _predict_all_methods(fitted_model, frames, is_held_out, input_frames, interval, levels)

    def list_forward_cutoffs(self, model: Segmentation, data: FrameData) -> Sequence[Any]:
        """Return up to `MAX_FORWARD_CUTOFFS` evenly spaced times from the later half of the measured times."""
        frames = FrameCollection.from_data(data)
        is_measured = ~np.isnan([frames.get_numeric_column(name) for name in model.measures]).all(0)
        times = select_later_half(frames.get_column("time")[is_measured])
        return list(times[select_evenly_spaced(len(times), MAX_FORWARD_CUTOFFS)])

    def predict_forward_fold(
        self,
        model: Segmentation,
        data: FrameData,
        cutoff: Any,
        fit: FitFunction,
        interval: float,
        levels: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Predict the frames at `cutoff` from the images up to it and the measurements before it."""
        frames = FrameCollection.from_data(data)
        frames = frames.select_frames(frames.get_column("time") <= cutoff)
        is_held_out = frames.get_column("time") == cutoff
        fitted_model = fit(frames.select_frames(~is_held_out))
        return _predict_all_methods(fitted_model, frames, is_held_out, frames, interval, levels)

    def score_predictions(self, model: Segmentation, predictions: pd.DataFrame) -> pd.DataFrame:
        """Return a row of scores for each measurement and method."""
        return compute_numeric_scores(predictions)


ADAPTER = SegmentationEvaluator()


def _predict_all_methods(
    model: Segmentation,
    frames: FrameCollection,
    is_held_out: np.ndarray,
    input_frames: FrameCollection,
    interval: float,
    levels: Sequence[float],
) -> pd.DataFrame:
    """Return the predictions of the fitted `model` and of the baselines for the held-out `frames`.

    `model` receives `input_frames`, with the held-out measurements removed. The baselines train on the
    frames that are not held out.
    """
    from sklearn.ensemble import RandomForestRegressor

    held_out_indices = frames.indices[is_held_out]
    masked_frames = input_frames.mask_columns(list(model.measures), held_out_indices)
    results = model.predict_intervals(masked_frames, [interval, *levels])
    is_target = np.isin(input_frames.indices, held_out_indices)
    colors = model.fitted_state.colors
    histograms = np.array(
        [_compute_color_histograms(frames.read_image(index), colors) for index in range(len(frames))]
    )

    tables = []
    for name in model.measures:
        observed = frames.get_numeric_column(name)
        rows = pd.DataFrame({"frame": held_out_indices, "target": name, "observed": observed[is_held_out]})
        model_table = build_model_rows(rows, results, name, is_target, interval, levels)
        is_scored = (model_table["observed"] + model_table["estimate"]).notna()
        tables.append(model_table[is_scored])
        if (is_training := ~is_held_out & ~np.isnan(observed)).any():
            forest = RandomForestRegressor(min_samples_leaf=2, max_features=1 / 3, random_state=0)
            forest.fit(histograms[is_training], observed[is_training])
            forest_estimates = forest.predict(histograms[is_held_out])
            tables.append(rows.assign(method="colour forest", estimate=forest_estimates)[is_scored])
            tables.append(rows.assign(method="mean", estimate=observed[is_training].mean())[is_scored])
    return pd.concat(tables)


def _compute_color_histograms(image: np.ndarray, colors: ColorProjection) -> np.ndarray:
    """Return the normalized histograms of the principal components, concatenated; NaN for a blank `image`."""
    centered = image.reshape(len(image), -1) - colors.center[:, None]
    valid_pixels = centered[:, np.isfinite(centered).any(0)]
    components = colors.basis[:-1] @ np.nan_to_num(valid_pixels, posinf=0, neginf=0)
    counts = np.concatenate([np.histogram(component, HISTOGRAM_EDGES)[0] for component in components])
    return counts / (components.shape[1] or np.nan)
