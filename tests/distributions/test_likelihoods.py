import numpy as np
import pytest
import torch

import plantppl as pp
from plantppl.distributions.likelihoods import (
    LIKELIHOODS,
    PredictiveSummarizer,
    compute_log_predictive_density,
    to_signal,
)

MEAN, SD, NOISE = torch.tensor([0.8, 0.4, 0.3], dtype=torch.float64)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_predictive_summaries_match_monte_carlo(name):
    torch.manual_seed(0)
    likelihood = LIKELIHOODS[name]
    distribution = likelihood(MEAN + SD * torch.randn(200_000, dtype=torch.float64), NOISE)
    samples = distribution.sample()
    estimate, sd, lower, upper = PredictiveSummarizer(likelihood, NOISE, 0.0, 1.0)(MEAN[None], SD[None], 0.8)
    low, median, high = distribution.mean.quantile(MEAN.new_tensor([0.1587, 0.5, 0.8413])).tolist()
    assert estimate.item() == pytest.approx(median, rel=0.01)
    assert sd.item() == pytest.approx((high - low) / 2, rel=0.02)
    assert ((samples > lower) & (samples < upper)).double().mean() < 0.84
    assert ((samples >= lower) & (samples <= upper)).double().mean() > 0.76
    value = samples.sort().values[160_000]
    expected_log_density = distribution.log_prob(value).exp().mean().log().item()
    assert compute_log_predictive_density(likelihood, value, MEAN, SD, NOISE).item() == pytest.approx(
        expected_log_density, abs=0.02
    )


@pytest.mark.parametrize(("name", "value"), [("positive", 0.0), ("counts", 1.5), ("proportion", 1.2)])
def test_to_signal_reports_value_outside_support(name, value):
    with pytest.raises(pp.InputError, match=f"'fruit' has the value {value:g}"):
        to_signal(LIKELIHOODS[name], np.array([np.nan, value]), "fruit")
