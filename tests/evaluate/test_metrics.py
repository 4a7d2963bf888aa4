import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import plantppl as pp
from plantppl.evaluate.folds import split_groups
from plantppl.evaluate.metrics import compute_gaussian_crps, compute_numeric_scores


def test_crps_matches_numerical_integral():
    below = quad(lambda x: norm.cdf(x, 1, 2) ** 2, -np.inf, 2.5)[0]
    above = quad(lambda x: norm.sf(x, 1, 2) ** 2, 2.5, np.inf)[0]
    assert compute_gaussian_crps(2.5, 1.0, 2.0) == pytest.approx(below + above)


def test_scores_match_closed_form():
    rows = {"observed": [1.0, 2, 6], "estimate": [2.0, 2, 4], "lower": [0.0, 1, 3], "upper": [3.0, 3, 5]}
    scores = compute_numeric_scores(pd.DataFrame(rows).assign(method="m")).loc["m"].drop("crps")
    expected = {"mae": 1, "rmse": (5 / 3) ** 0.5, "rae": 0.5, "rse": 5 / 14, "coverage": 2 / 3, "n": 3}
    assert scores.to_dict() == pytest.approx(expected)


def test_folds_hold_out_each_group_once():
    folds = np.array(split_groups(list("abcabcdd"), 2))
    assert folds.tolist() == [[1, 0, 1, 1, 0, 1, 0, 0], [0, 1, 0, 0, 1, 0, 1, 1]]
    with pytest.raises(pp.InputError, match="at least two"):
        split_groups(list("aa"))
