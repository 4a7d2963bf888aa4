import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from plantppl.distributions import StageChain
from plantppl.ops import chain_thresholds


def make_inputs(step_count, stage_count, seed=0, scale=1.0, likelihood_scale=1.0):
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    progress = (sample_normal(2, 3, step_count).exp().cumsum(-1) - 3) * scale
    thresholds = sample_normal(2, 1, stage_count - 1).exp().cumsum(-1) * scale
    return (
        progress,
        thresholds,
        sample_normal(4),
        sample_normal(4).log_softmax(0),
        sample_normal(3, step_count, stage_count) * likelihood_scale,
    )


@given(
    st.integers(1, 9),
    st.integers(2, 5),
    st.integers(0, 99),
    st.sampled_from([0.1, 1, 15, 300]),
    st.sampled_from([1, 30, 3000]),
)
def test_mixture_matches_weighted_sum_of_chains(step_count, stage_count, seed, scale, likelihood_scale):
    inputs = make_inputs(step_count, stage_count, seed, scale, likelihood_scale)
    progress, thresholds, shifts, log_weights, log_likelihood = inputs
    leaves = [tensor.requires_grad_() for tensor in (progress, thresholds, shifts, log_likelihood)]
    chains = [StageChain.from_thresholds(progress + shift, thresholds) for shift in shifts]
    log_joint = torch.stack([chain.log_marginal(log_likelihood) for chain in chains], -1) + log_weights
    actual, expected = chain_thresholds.compute_log_marginal(*inputs), log_joint.logsumexp(-1)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(value.sin().sum(), leaves) for value in (actual, expected)),
        atol=1e-6,
        rtol=1e-5,
    )

    probability, shift_probability = chain_thresholds.compute_smoothed(*inputs)
    component_probability = torch.stack([chain.smoothed(log_likelihood) for chain in chains], -1)
    assert_close(shift_probability, log_joint.softmax(-1))
    assert_close(probability, (component_probability * shift_probability[..., None, None, :]).sum(-1))


def test_advance_probabilities_invert_marginals():
    logits = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert_close(
        chain_thresholds.compute_advance_probabilities(StageChain(logits).marginals), logits.sigmoid()
    )


def test_results_stay_on_input_device():
    inputs = [tensor.to("meta") for tensor in make_inputs(5, 3)]
    assert chain_thresholds.compute_log_marginal(*inputs).is_meta
    assert chain_thresholds.compute_smoothed(*inputs)[0].is_meta


def test_threaded_result_equals_serial_result(monkeypatch, three_threads):
    serial_result = chain_thresholds.compute_smoothed(*make_inputs(7, 3))
    monkeypatch.setattr(chain_thresholds, "MIN_ELEMENTS_PER_THREAD", 1)
    assert_close(chain_thresholds.compute_smoothed(*make_inputs(7, 3)), serial_result, rtol=0, atol=0)
