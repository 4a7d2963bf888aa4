import numpy as np
import pytest
import torch

import plantppl as pp
from plantppl.decide.measurement_design import SignalCovariance


@torch.no_grad()
def test_signal_covariance_matches_dense_algebra(model, season):
    """The data is a new season, so its labels and dates are outside the training spans."""
    data = season.isel(series=[0, 5, 9], step=slice(20))
    data = data.assign_coords(time=data["time"] + np.timedelta64(365, "D"))
    prior, posterior = SignalCovariance(model, data.drop_vars("brix"), 0), SignalCovariance(model, data, 0)
    scales, days = model.pair.build_predictor().scales, torch.arange(20.0)
    deviation_covariance = scales["deviation_sd"] ** 2 * 0.5 ** (
        (days[:, None] - days).abs() / scales["deviation_half_life"]
    )
    factor, noise_variance = prior.factor.flatten(0, 1), 1 / prior.new_label_precision.max()
    covariance = factor @ factor.T + torch.block_diag(
        deviation_covariance, deviation_covariance, deviation_covariance
    )
    sd = model.predict(data.drop_vars("brix"), smooth=True)["brix_sd"] / model.encoding.targets[0].sd
    np.testing.assert_allclose(covariance.diag().sqrt(), sd.values.ravel(), rtol=0.03)

    posterior.add_label(1, 0)
    label_indices = [*np.flatnonzero(data["brix"].notnull()), 20]
    label_covariance = covariance[label_indices][:, label_indices] + noise_variance * torch.eye(
        len(label_indices)
    )
    covariance = covariance - covariance[:, label_indices] @ torch.linalg.solve(
        label_covariance, covariance[label_indices]
    )
    variance = covariance.diag()
    np.testing.assert_allclose(posterior.variance.flatten(), variance, rtol=1e-5)
    np.testing.assert_allclose(
        posterior.compute_scores().flatten(),
        covariance**2 @ (1 / variance) / (variance + noise_variance),
        rtol=1e-5,
    )


def test_unlabeled_series_rank_first(model, season):
    unlabeled_names = season["series"].values[[3, 10]]
    data = season.assign(brix=season["brix"].where(~season["series"].isin(unlabeled_names)))
    ranked = pp.measure_next(model, data, 6, start="2017-09-01", end="2017-10-10")
    assert set(ranked["series"][:4]) == set(unlabeled_names)
    assert ranked["time"].between("2017-09-01", "2017-10-10").all()
    assert (
        ranked["sd"].is_monotonic_decreasing
        and ranked["information"].iloc[0] > ranked["information"].iloc[-1] > 0
    )
    assert ranked[:3].equals(pp.measure_next(model, data, 3, start="2017-09-01", end="2017-10-10"))


def test_default_range_covers_future_without_repeating_labels(model, so_far, weather):
    ranked = pp.measure_next(model, so_far, 32)
    assert (
        ranked["time"].between("2017-10-06", "2017-10-13").all()
        and len(ranked.groupby(["series", "time"])) == 32
    )
    assert pp.measure_next(model, so_far, 20, drivers=weather)["time"].max() > np.datetime64("2017-10-13")
    single_day = pp.measure_next(model, so_far, 2, start="2017-10-05", end="2017-10-05")
    assert set(single_day["series"]) == {"bed02-truss1", "bed02-truss2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "whole number"),
        ({"count": 33}, "Only 32"),
        ({"end": "2017-01-01"}, "Only 0"),
        ({"end": "2200-01-01"}, "limit"),
        ({"target": "acid"}, "no target"),
    ],
)
def test_measure_next_rejects_invalid_argument(model, so_far, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.measure_next(model, so_far, **options)
