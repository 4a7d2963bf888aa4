"""Scores of predicted masks against ground-truth masks."""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike


def iou(result: xr.Dataset, truth: xr.DataArray | ArrayLike) -> pd.Series:
    """Compute the intersection over union of each class, pooled over the pixels of all frames.

    Args:
        result: From `Segmentation.predict`, with `mask` and the coordinate `label`.
        truth: The true class indices, in the shape of `result["mask"]`. A `DataArray` may order its dimensions
            differently. Pixels that are negative in either mask are ignored.

    Returns:
        The IoU from 0 to 1, indexed by class name; NaN for a class that is in neither mask.
    """
    mask = result["mask"]
    true_mask = np.asarray(truth.transpose(*mask.dims) if isinstance(truth, xr.DataArray) else truth)
    is_valid = (mask.values >= 0) & (true_mask >= 0)
    predicted_labels, true_labels = mask.values[is_valid], true_mask[is_valid]
    scores = {}
    for index, label in enumerate(result["label"].values):
        is_predicted, is_true = predicted_labels == index, true_labels == index
        union = (is_predicted | is_true).sum()
        scores[str(label)] = (is_predicted & is_true).sum() / union if union else np.nan
    return pd.Series(scores, name="iou")
