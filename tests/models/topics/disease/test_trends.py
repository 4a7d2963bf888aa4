import numpy as np
import xarray as xr

from plantppl.models.topics.disease import trends


def test_relevance_is_ratio_to_mean_of_earlier_days():
    share = xr.DataArray([[[0.2, 0.8], [0.4, 0.6], [0.9, 0.1]]], dims=("leaf", "day", "topic"))
    expected = [[np.nan, np.nan], [2, 0.75], [3, 1 / 7]]
    np.testing.assert_allclose(trends.compute_relevance(share, "leaf", "day"), expected, rtol=0.01)


def test_smooth_shares_reduces_error_and_covers_truth():
    rng = np.random.default_rng(0)
    days = np.arange(15)
    truth = 0.1 + 0.8 / (1 + np.exp((rng.uniform(5, 9, (12, 1)) - days) / 2))
    observed = (truth + rng.normal(0, 0.04, truth.shape)).clip(0, 1)
    share = xr.DataArray(np.stack([observed, 1 - observed], -1), {"day": days}, ("leaf", "day", "topic"))
    smooth = {name: curve.values[..., 0] for name, curve in trends.smooth_shares(share, "day", 0.9).items()}
    assert abs(smooth["smooth"] - truth).mean() < 0.7 * abs(observed - truth).mean()
    assert ((smooth["smooth_lower"] < truth) & (truth < smooth["smooth_upper"])).mean() > 0.8
