import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Trace_ELBO
from scipy.stats import norm

import plantppl as pp
from plantppl.infer.isolation import isolate_pyro_state
from plantppl.models.state_space.paper.paths import PathPrior, StagePathPosterior, StatePathPosterior
from plantppl.nn.blocks import RecurrentBlock


@pytest.fixture(scope="module")
def data():
    return pp.simulate.greenhouse(beds=2, trusses=1, days=8)


def prepare_module_and_batch(data, **settings):
    model = pp.StateSpace("brix", "stem", "temp", architecture="paper", units=6, state_size=2, **settings)
    return model.prepare(data).pair.eval(), model.batch(data)


@given(steps=st.integers(1, 20), seed=st.integers(0, 99), is_discrete=st.booleans())
def test_posterior_scan_matches_sequential_steps(steps, seed, is_discrete):
    with isolate_pyro_state(seed):
        outputs = 2 * torch.randn(2, steps, 9, dtype=torch.float64)
        guide = StagePathPosterior(outputs, 3) if is_discrete else StatePathPosterior(outputs)
        noise = guide.sample_noise()
    value = torch.zeros(2, 3)
    for step, scanned in enumerate(guide.transform_noise(noise).unbind(1)):
        value = guide.advance(step, value, noise[:, step])
        torch.testing.assert_close(scanned, value)


def test_relaxed_stages_follow_transition_probabilities():
    transition_matrix = torch.tensor([[0.7, 0.3], [0.1, 0.9]])
    guide = StagePathPosterior(transition_matrix.log().flatten().expand(1, 1, 4), 2)
    with isolate_pyro_state():
        assert guide.rsample((4000,)).argmax(-1).float().mean() == pytest.approx(0.3, abs=0.03)
    guide = StagePathPosterior(transition_matrix.log().flatten().expand(1, 3, 4), 2)
    torch.testing.assert_close(
        guide.compute_conditionals(torch.eye(2)[[1, 0, 1]]).probs[0], transition_matrix[[0, 1, 0]]
    )


def test_prior_conditionals_match_sampling():
    with isolate_pyro_state():
        prior = PathPrior(RecurrentBlock(3, 5, [2, 2]).eval(), torch.randn(3, 6, 1), 2, is_discrete=False)
        noise = prior.sample_noise()
    path = prior.unroll(noise, lambda step, previous_value, prior_sample: prior_sample)
    conditionals = prior.compute_conditionals(path)
    torch.testing.assert_close((path - conditionals.mean) / conditionals.stddev, noise)


@pytest.mark.parametrize("supervised", [False, True])
def test_loss_matches_published_objective(supervised, data):
    module, batch = prepare_module_and_batch(data, latent="layered", supervised=supervised, regression=3.0)
    with torch.no_grad():
        with isolate_pyro_state():
            loss = module.compute_loss(batch)
        with isolate_pyro_state():
            guide_trace = poutine.trace(module.guide).get_trace(batch)
            model_trace = poutine.trace(poutine.replay(module.model, guide_trace)).get_trace(batch)
        (q_z, p_z), (q_d, p_d) = (
            [
                trace.nodes[name]["fn"].compute_conditionals(guide_trace.nodes[name]["value"])
                for trace in (guide_trace, model_trace)
            ]
            for name in ("state", "latent_stage")
        )
        sample, regression_moments = model_trace.nodes["_RETURN"]["value"], module.regress_targets(batch)
    brix, stem = module.layout.targets["brix"], module.layout.sensors["stem"]
    elbo = 0.0
    for cell in np.ndindex(2, 8):
        label = data["brix"].values[cell]
        if supervised and np.isnan(label):
            continue
        (x, x_sd), (y, y_sd), (q_x, q_sd) = (
            [float(tensor[cell]) for tensor in moments] for moments in (*sample[1:], regression_moments)
        )
        ratio, shift = (
            q_z.stddev[cell] / p_z.stddev[cell],
            (q_z.mean[cell] - p_z.mean[cell]) / p_z.stddev[cell],
        )
        elbo -= ((ratio**2 + shift**2 - 1) / 2 - ratio.log()).sum()
        elbo -= (q_d.probs[cell] * (q_d.probs[cell] / p_d.probs[cell]).log()).sum()
        elbo += norm.logpdf(data["stem"].values[cell], stem.mean + stem.sd * y, stem.sd * y_sd)
        if np.isnan(label):
            elbo += norm.logpdf(
                float(guide_trace.nodes["unmeasured"]["value"][cell]), x, x_sd
            ) + norm.entropy(0, q_sd)
        else:
            elbo += norm.logpdf(label, brix.mean + brix.sd * x, brix.sd * x_sd)
            elbo += 3 * norm.logpdf((label - brix.mean) / brix.sd, q_x, q_sd)
    assert float(loss) == pytest.approx(-float(elbo), rel=1e-4)


def test_trace_elbo_estimates_same_bound(data):
    module, batch = prepare_module_and_batch(data, latent="layered")
    differences = []
    for seed in range(60):
        with isolate_pyro_state(seed), torch.no_grad():
            analytic = module.compute_loss(batch)
        with isolate_pyro_state(seed, validate=True):
            differences.append(Trace_ELBO().loss(module.model, module.guide, batch) - float(analytic))
    assert abs(np.mean(differences)) < 3 * np.std(differences) / len(differences) ** 0.5


def test_annealing_scales_only_kl_terms(data):
    model = pp.StateSpace("brix", "stem", "temp", architecture="paper", units=6)
    loss_without_kl, loss_with_half_kl, loss_with_kl = (
        model.fit(data, steps=1, anneal=steps).history.loss[0] for steps in (10**9, 2, 0)
    )
    assert loss_with_kl > loss_without_kl
    assert loss_with_half_kl == pytest.approx((loss_without_kl + loss_with_kl) / 2)


def test_model_learns_target_from_sensor():
    data = pp.simulate.greenhouse(beds=8, trusses=1, days=30)
    data["brix"] = data["stem"].where(data["brix"].notnull())
    model = pp.StateSpace("brix", "stem", architecture="paper", units=8, state_size=2)
    model.fit(data.isel(series=slice(6)), steps=80, learning_rate=0.02)
    test_data = data.isel(series=slice(6, None))
    assert (
        abs(model.predict(test_data.drop_vars("brix"))["brix"] - test_data["stem"]).mean()
        < 0.3 * test_data["stem"].std()
    )


def test_training_step_updates_batch_norm_statistics_once(data):
    module, batch = prepare_module_and_batch(data)
    expected = copy.deepcopy(module.train().guesser)
    expected(batch.covariates)
    with isolate_pyro_state():
        module.compute_loss(batch)
    torch.testing.assert_close(module.guesser.state_dict(), expected.state_dict())
