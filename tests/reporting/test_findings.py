import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import plantppl as pp
from plantppl.evaluate.calibration import compute_coverage_columns
from plantppl.reporting import findings


def test_calibration_detects_overconfidence():
    rng = np.random.default_rng(0)
    columns = compute_coverage_columns(rng.normal(0, 2, 20_000), norm.interval, [0.5, 0.9])
    table = pp.evaluate.coverage(pd.DataFrame(columns).assign(method="model", target="y"))
    assert np.allclose(table["observed"], 2 * norm.cdf(norm.ppf([0.75, 0.95]) / 2) - 1, atol=0.01)
    assert [finding.status for finding in findings.assess_intervals(table, 0.9, False)] == ["poor"]

    confidence = rng.uniform(0.3, 1, 50_000)
    for accuracy_ratio, status in ((1, "good"), (0.8, "poor")):
        predictions = pd.DataFrame(
            {
                "method": "model",
                "confidence": confidence,
                "right": rng.random(50_000) < accuracy_ratio * confidence,
            }
        )
        bins = pp.evaluate.reliability(predictions)
        assert (
            np.allclose(bins["observed"], accuracy_ratio * bins["stated"], atol=0.03)
            and bins["cases"].sum() == 50_000
        )
        assert [finding.status for finding in findings.assess_probabilities(bins)] == [status]


@pytest.mark.parametrize(
    ("model_error_scale", "case_count", "status"),
    [(0.5, 400, "good"), (2, 400, "poor"), (1, 400, "fair"), (0.9, 30, "fair"), (0.1, 10, "unknown")],
)
def test_accuracy_status_matches_error_significance(model_error_scale, case_count, status):
    rng = np.random.default_rng(1)
    error_scales = {"model": model_error_scale, "strong baseline": 1, "weak baseline": 5}
    errors = np.linspace(-1, 1, case_count)
    predictions = pd.concat(
        pd.DataFrame(
            {"method": method, "observed": 0.0, "estimate": scale * rng.permutation(errors), "fold": 0}
        )
        for method, scale in error_scales.items()
    )
    (finding,) = findings.assess_accuracy(pp.StateSpace("y"), predictions.reset_index(drop=True), "y")
    assert finding.status == status and "strong baseline" in finding.text
    assert findings.summarize_findings([finding]).status == status
    assert findings.summarize_findings([finding, findings.Finding("Intervals", "poor", "")]).status == "poor"


@pytest.mark.parametrize(
    ("coverage", "overlap", "status"),
    [(0.9, 1, ["good"]), (0.6, 0.95, ["fair"]), (0.6, 0.7, ["poor"]), (np.nan, np.nan, [])],
)
def test_onset_interval_status_follows_coverage_and_overlap(coverage, overlap, status):
    scores = pd.DataFrame(
        {"coverage": coverage, "overlap": overlap, "onsets": 50 * (coverage > 0)}, index=["model"]
    )
    assert [finding.status for finding in findings.assess_onset_intervals(scores, 0.9)] == status
