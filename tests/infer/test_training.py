import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plantppl as pp
from plantppl.infer.training import RunContext, Training, minimize_loss, select_minibatch_indices


def build_noisy_quadratic_loss(weight):
    return lambda step: (weight - 3 + 0.1 * torch.randn(())).square()


def test_training_converges_at_minimum():
    weight = torch.zeros((), requires_grad=True)
    history = minimize_loss(
        build_noisy_quadratic_loss(weight), [weight], Training(learning_rate=0.1), RunContext()
    )
    assert history.converged and len(history.loss) < 1000
    assert weight.item() == pytest.approx(3, abs=0.05)


def test_step_limit_is_not_convergence():
    weight = torch.zeros((), requires_grad=True)
    history = minimize_loss(build_noisy_quadratic_loss(weight), [weight], Training(steps=7), RunContext())
    assert not history.converged and len(history.loss) == 7


def test_annealing_scales_only_latent_sites():
    def model():
        pyro.sample("latent", dist.Normal(0.0, 1.0))
        pyro.sample("observation", dist.Normal(0.0, 1.0), obs=torch.zeros(()))

    def compute_loss(step):
        sites = []
        with SiteRecorder(sites):
            model()
        scales.append([site["scale"] for site in sites])
        return weight.square()

    class SiteRecorder(pyro.poutine.messenger.Messenger):
        def __init__(self, sites):
            self.sites = sites

        def _pyro_post_sample(self, site):
            self.sites.append(site)

    scales = []
    weight = torch.ones((), requires_grad=True)
    minimize_loss(compute_loss, [weight], Training(steps=5, anneal=4), RunContext())
    assert scales == [[0.25, 1], [0.5, 1], [0.75, 1], [1, 1], [1, 1]]


def test_non_finite_loss_raises_fit_error():
    weight = torch.ones((), requires_grad=True)
    with pytest.raises(pp.FitError, match="finite"):
        minimize_loss(lambda step: weight / (step - 3), [weight], Training(), RunContext())


@given(item_count=st.integers(1, 60), batch_size=st.integers(1, 70), seed=st.integers(0, 99))
def test_epoch_visits_each_index_once(item_count, batch_size, seed):
    batches = [
        select_minibatch_indices(item_count, batch_size, step, seed)
        for step in range(-(-item_count // batch_size))
    ]
    assert max(map(len, batches)) <= batch_size
    assert sorted(np.concatenate(batches)) == list(range(item_count))


@pytest.mark.parametrize(
    ("options", "message"), [({"epochs": 3}, "no option 'epochs'"), ({"steps": 0}, "above 0")]
)
def test_invalid_option_raises_descriptive_error(options, message):
    with pytest.raises(pp.InputError, match=message):
        Training().changed(**options)
