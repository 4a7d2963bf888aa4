"""Scores of numeric predictions, and the tables that they are computed from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr, ndtri

from plantppl.evaluate.calibration import compute_coverage_columns


def build_model_rows(
    rows: pd.DataFrame,
    results: Mapping[float, xr.Dataset],
    name: str,
    cell_mask: np.ndarray,
    interval: float,
    levels: Sequence[float],
) -> pd.DataFrame:
    """Add the model's estimate and bounds of `name` at `cell_mask` to `rows`, which has the column `observed`."""

    def get_values(level: float, suffixes: Sequence[str] = ("_lower", "_upper")) -> list[np.ndarray]:
        return [results[level][name + suffix].values.ravel()[cell_mask.ravel()] for suffix in suffixes]

    estimate, lower, upper = get_values(interval, ("", "_lower", "_upper"))
    covered = compute_coverage_columns(rows["observed"].to_numpy(), get_values, levels)
    return rows.assign(method="model", estimate=estimate, lower=lower, upper=upper, **covered)


def build_gaussian_rows(method: str, rows: pd.DataFrame, mean: Any, sd: Any, interval: float) -> pd.DataFrame:
    """Add the Gaussian predictions of `method` to `rows`, which has the column `observed`."""
    half_width = ndtri((1 + interval) / 2) * sd
    crps = compute_gaussian_crps(rows["observed"].to_numpy(), mean, sd)
    return rows.assign(
        method=method, estimate=mean, lower=mean - half_width, upper=mean + half_width, crps=crps
    )


def compute_gaussian_crps(observed: Any, mean: Any, sd: Any) -> Any:
    """Return the continuous ranked probability score in the units of `observed`; for sd 0, the absolute error."""
    sd = np.maximum(sd, 1e-100)
    z = (observed - mean) / sd
    return sd * (
        z * (2 * ndtr(z) - 1) + np.exp(-(z**2) / 2) * math.sqrt(2 / math.pi) - 1 / math.sqrt(math.pi)
    )


def compute_numeric_scores(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return a row of scores for each method, or for each target and method if there are several.

    `predictions` has the columns `method`, `observed` and `estimate`, and may have `target`, `lower`, `upper`
    and `crps`. RAE and RSE are relative to the mean of the scored observations: below 1 beats it.
    """
    has_several_targets = "target" in predictions and predictions["target"].nunique() > 1
    filled = predictions.reindex(columns=predictions.columns.union(["lower", "upper", "crps"]))
    scores = filled.groupby(["target", "method"] if has_several_targets else "method", sort=False).apply(
        _score_method
    )
    return scores.astype({"n": int})


def _score_method(rows: pd.DataFrame) -> pd.Series:
    error, deviation = rows["estimate"] - rows["observed"], rows["observed"] - rows["observed"].mean()
    has_variance = deviation.abs().sum() > 0
    covered = (
        rows["observed"].between(rows["lower"], rows["upper"]).astype(float).where(rows["lower"].notna())
    )
    return pd.Series(
        {
            "mae": error.abs().mean(),
            "rmse": math.sqrt((error**2).mean()),
            "rae": error.abs().mean() / deviation.abs().mean() if has_variance else math.nan,
            "rse": (error**2).mean() / (deviation**2).mean() if has_variance else math.nan,
            "crps": rows["crps"].mean(),
            "coverage": covered.mean(),
            "n": error.count(),
        }
    )
