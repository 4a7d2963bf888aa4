import numpy as np

from plantppl.models.stages.prediction import compute_onset_quantiles


def test_onset_interval_is_rounded_to_nearest_step():
    days = np.arange(8.0)[None]
    onset_cdf = np.array([[0, 0.06, 0.3, 0.6, 0.94, 1, 1, 1]])
    assert [onsets[0] for onsets in compute_onset_quantiles(days, onset_cdf, 0.9).values()] == [3, 2, 4]
    assert [onsets[0] for onsets in compute_onset_quantiles(days, onset_cdf, 0.01).values()] == [3, 3, 3]
    assert np.isnan(compute_onset_quantiles(days[:, :5], onset_cdf[:, :5], 0.9)["onset_upper"])
