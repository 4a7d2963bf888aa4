import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt, gaussian_filter

from plantppl.ops.slices import (
    MAX_EDGE_DISTANCE,
    SliceCovariance,
    compute_signed_distance,
    from_spectrum,
    to_spectrum,
)


def test_kriging_matches_gaussian_process_regression():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern

    observed = torch.tensor([[0.0, 0], [3, 0], [8, 0]]).double()
    targets = torch.tensor([[4.0, 0], [20, 0]]).double()
    values = np.array([1.0, -2.0, 0.5])
    covariance = SliceCovariance(0.3, 1.0, 0.1, 0.1)
    weights, unexplained = covariance.compute_kriging_weights(
        observed, targets, torch.full((1, 32), 0.1).double()
    )
    process = GaussianProcessRegressor(Matern(3**0.5 / 0.3, nu=1.5), alpha=0.1, optimizer=None)
    mean, sd = process.fit(observed.numpy(), values).predict(targets.numpy(), return_std=True)
    np.testing.assert_allclose(values @ weights[0, 0].numpy(), mean, atol=1e-8)
    np.testing.assert_allclose(unexplained[0, 0], sd**2, atol=1e-8)


def test_from_spectrum_inverts_to_spectrum():
    maps = torch.rand(2, 5, 7)
    assert torch.allclose(from_spectrum(to_spectrum(maps), (5, 7)), maps, atol=1e-5)


@given(st.integers(0, 1000), st.integers(1, 20), st.integers(1, 20))
def test_signed_distance_matches_distance_transform(seed, height, width):
    region = gaussian_filter(np.random.default_rng(seed).normal(size=(height, width)), 3) > 0
    assume(region.any() and not region.all())
    inside, outside = (
        distance_transform_edt(mask).clip(0.5, MAX_EDGE_DISTANCE) - 0.5 for mask in (region, ~region)
    )
    actual = compute_signed_distance(torch.tensor(region)[None], torch.ones(height, width, dtype=torch.bool))
    np.testing.assert_allclose(actual[0], np.tanh(1.5 * (inside - outside) / MAX_EDGE_DISTANCE), atol=1e-6)
