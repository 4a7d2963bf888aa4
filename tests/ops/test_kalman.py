"""The Kalman filter and smoother, against dense Gaussian algebra."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from plantppl.ops import kalman

SEEDS = st.integers(0, 10_000)
STEP_COUNTS = st.integers(1, 19)


def sample_uniform(*shape, seed):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def make_problem(seed, step_count, channel_count=2, column_count=2):
    """Return random dynamics, values and precisions, with about 40% of the observations missing."""
    decay, drift, variance, precision = sample_uniform(4, 3, step_count, channel_count, seed=seed)
    dynamics = kalman.Dynamics(2.2 * decay - 1.1, drift - 0.5, variance + 0.05)
    value = 4 * sample_uniform(3, step_count, column_count, seed=seed + 1) - 2
    return dynamics, value, 5 * precision * (precision > 0.4)


def compute_dense_moments(dynamics):
    """Return each channel's mean (..., channel, step) and covariance (..., channel, step, step)."""
    decay, drift, variance = (coefficient.mT for coefficient in dynamics)
    transfer = torch.linalg.inv(torch.eye(decay.shape[-1]) - torch.diag_embed(decay[..., 1:], -1))
    return (transfer @ drift[..., None])[..., 0], transfer @ torch.diag_embed(variance) @ transfer.mT


def compute_dense_posterior(dynamics, value, precision):
    prior_mean, prior_covariance = compute_dense_moments(dynamics)
    prior_precision = prior_covariance.inverse()
    covariance = (prior_precision + torch.diag_embed(precision.mT)).inverse()
    information = prior_precision @ prior_mean[..., None] + (precision * value).mT[..., None]
    return (covariance @ information)[..., 0], covariance


@pytest.mark.parametrize("condition", [kalman.condition, kalman.condition_torch])
@given(seed=SEEDS, step_count=STEP_COUNTS)
def test_condition_matches_dense_posterior(condition, seed, step_count):
    problem = make_problem(seed, step_count)
    assert_close(compute_dense_moments(condition(*problem)), compute_dense_posterior(*problem))


@given(seed=SEEDS, step_count=STEP_COUNTS)
def test_filtered_and_leave_one_out_moments_match_dense_posterior(seed, step_count):
    dynamics, value, precision = make_problem(seed, step_count)
    step = seed % step_count
    step_indices = torch.arange(step_count)[:, None]
    cases = [
        (kalman.compute_filtered_moments, step_indices <= step),
        (kalman.compute_leave_one_out_moments, step_indices != step),
    ]
    for compute_moments, observed_mask in cases:
        mean, covariance = compute_dense_posterior(dynamics, value, precision * observed_mask)
        moments = compute_moments(dynamics, value, precision)
        assert_close(moments.mean[:, step], mean[..., step])
        assert_close(moments.variance[:, step], covariance[..., step, step])


@given(seed=SEEDS, step_count=STEP_COUNTS)
def test_filtered_moving_averages_match_dense_posterior(seed, step_count):
    dynamics, value, precision = make_problem(seed, step_count)
    decay_rates = torch.tensor([0.0, 0.5, 0.9], dtype=torch.float64)
    weights = (1 - decay_rates[:, None]) * decay_rates[:, None] ** torch.arange(step_count).flip(0)
    mean, covariance = compute_dense_posterior(dynamics, value, precision)
    moments = kalman.compute_filtered_moving_averages(dynamics, value, precision, decay_rates)
    assert_close(moments.mean[:, -1], mean @ weights.T)
    assert_close(moments.variance[:, -1], weights @ covariance @ weights.T)


@pytest.mark.parametrize(
    ("numba_implementation", "torch_implementation", "channel_count"),
    [
        (kalman.condition, kalman.condition_torch, 2),
        (kalman.compute_innovations, kalman.compute_innovations_torch, 2),
        (kalman.compute_innovations, kalman.compute_innovations_torch, 1),
    ],
)
@given(seed=SEEDS, step_count=STEP_COUNTS)
def test_numba_outputs_and_gradients_match_torch(
    numba_implementation, torch_implementation, channel_count, seed, step_count
):
    def compute_outputs_and_gradients(implementation):
        dynamics, value, precision = make_problem(seed, step_count, channel_count)
        inputs = [tensor.requires_grad_() for tensor in (dynamics.decay[0], *dynamics[1:], value, precision)]
        outputs = implementation(kalman.Dynamics(*inputs[:3]), inputs[3], inputs[4] * (precision > 0))
        loss = sum((output * sample_uniform(*output.shape, seed=seed)).sum() for output in outputs)
        return tuple(outputs), torch.autograd.grad(loss, inputs, materialize_grads=True)

    assert_close(
        compute_outputs_and_gradients(numba_implementation),
        compute_outputs_and_gradients(torch_implementation),
    )
