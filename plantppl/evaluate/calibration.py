"""Calibration of held-out predictions: interval coverage and the reliability of class probabilities."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

COVERED_PREFIX = "covered_"
BIN_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
RELIABILITY_COLUMNS = ["stated", "observed", "cases"]


def coverage(predictions: pd.DataFrame) -> pd.DataFrame:
    """Compute the empirical coverage of the model's held-out intervals.

    Args:
        predictions: A table from `held_out_predictions`, called with `levels`.

    Returns:
        A row for each `target` and `stated` level, with the fraction of values inside the interval, `observed`,
            and their number, `cases`.
    """
    model_rows = predictions[predictions["method"] == "model"]
    model_rows = model_rows if "target" in model_rows else model_rows.assign(target="diseased share")
    levels = {
        name: float(name.removeprefix(COVERED_PREFIX))
        for name in model_rows
        if name.startswith(COVERED_PREFIX)
    }
    is_covered = (
        model_rows[["target", *levels]].rename(columns=levels).melt("target", var_name="stated").dropna()
    )
    groups = is_covered.astype({"stated": float, "value": float}).groupby(["target", "stated"])["value"]
    return groups.agg(observed="mean", cases="size").reset_index()


def reliability(predictions: pd.DataFrame) -> pd.DataFrame:
    """Compute the reliability curve of the most probable stage or class.

    Args:
        predictions: A table from `held_out_predictions`, for growth stages or for topics with labeled pixels.

    Returns:
        A row for each probability bin, with the mean predicted probability `stated`, the accuracy `observed`
            and the number of `cases`. It is empty for other models.
    """
    if "confidence" not in predictions:
        return pd.DataFrame(columns=RELIABILITY_COLUMNS)
    model_rows = predictions[(predictions["method"] == "model") & predictions["confidence"].notna()]
    return bin_probabilities(
        model_rows["confidence"], model_rows["right"].astype(float), model_rows.get("cases", 1)
    )


def bin_probabilities(stated: Any, accuracy: Any, cases: Any = 1) -> pd.DataFrame:
    """Average probabilities and outcomes in fixed bins. The rows of the result can be binned again to pool them."""
    sums = pd.DataFrame({"stated": stated * cases, "observed": accuracy * cases, "cases": cases})
    sums = sums.groupby(np.digitize(stated, BIN_EDGES)).sum().reset_index(drop=True)
    return sums.assign(**{name: sums[name] / sums["cases"] for name in ("stated", "observed")})


def compute_coverage_columns(
    observed: Any, get_bounds: Callable[[float], Sequence[Any]], levels: Sequence[float]
) -> dict[str, Any]:
    """Return a column for each level: 1 where `observed` lies within the (lower, upper) of `get_bounds(level)`."""
    bounds_by_level = {level: get_bounds(level) for level in levels}
    return {
        f"{COVERED_PREFIX}{float(level)}": np.float64((lower <= observed) & (observed <= upper))
        for level, (lower, upper) in bounds_by_level.items()
    }
