import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from plantppl.distributions import MaskMeasurement


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(2, 3))
def test_moments_and_expected_log_prob_match_enumeration(seed, pixel_count, class_count):
    torch.manual_seed(seed)
    probs, amounts = (
        torch.randn(pixel_count, class_count).double().softmax(-1),
        torch.randn(pixel_count, class_count).double(),
    )
    masks = torch.tensor(list(itertools.product(range(class_count), repeat=pixel_count))).T
    mask_probs = probs.gather(1, masks).prod(0)
    mask_totals = amounts.gather(1, masks).sum(0)
    measurement = MaskMeasurement(probs, amounts, 0.5)
    value = torch.tensor(0.3).double()
    assert measurement.mean == pytest.approx(mask_probs @ mask_totals)
    assert measurement.variance == pytest.approx(
        mask_probs @ mask_totals**2 - (mask_probs @ mask_totals) ** 2 + 0.25
    )
    assert measurement.expected_log_prob(value) == pytest.approx(
        mask_probs @ dist.Normal(mask_totals, 0.5).log_prob(value)
    )


def test_large_pixel_count_approximates_binomial():
    measurement = MaskMeasurement(torch.tensor([[0.7, 0.3]]), [0, 1], weights=torch.tensor([5000.0]))
    counts = torch.tensor([1450.0, 1500.0, 1560.0])
    assert torch.allclose(measurement.log_prob(counts), dist.Binomial(5000, 0.3).log_prob(counts), atol=0.03)
    assert measurement.expand((4,)).rsample((2,)).shape == (2, 4)


def run_threshold_model(intensity, counts=None):
    threshold = pyro.sample("threshold", dist.Normal(0.0, 1.0))
    plant_probs = torch.sigmoid(20 * (intensity - threshold[..., None]))
    with pyro.plate("image", len(intensity)):
        pyro.sample(
            "count", MaskMeasurement(torch.stack([1 - plant_probs, plant_probs], -1), [0, 1], 1.0), obs=counts
        )


def test_custom_model_supports_svi_predictive_and_nuts():
    pyro.set_rng_seed(0)
    intensity = torch.randn(8, 200)
    counts = (intensity > 0.5).sum(1).float()
    with pyro.get_param_store().scope():
        guide = AutoNormal(run_threshold_model)
        elbo = Trace_ELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1)
        svi = SVI(run_threshold_model, guide, pyro.optim.Adam({"lr": 0.03}), elbo)
        for _ in range(100):
            svi.step(intensity, counts)
        assert guide.median()["threshold"].item() == pytest.approx(0.5, abs=0.08)
        samples = Predictive(run_threshold_model, guide=guide, num_samples=3, parallel=True)(intensity)
        assert samples["count"].shape == (3, 8)
    sampler = MCMC(
        NUTS(run_threshold_model, max_tree_depth=3), num_samples=20, warmup_steps=30, disable_progbar=True
    )
    sampler.run(intensity, counts)
    assert sampler.get_samples()["threshold"].mean().item() == pytest.approx(0.5, abs=0.05)
