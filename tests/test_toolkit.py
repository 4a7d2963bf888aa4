"""Each primitive in a custom model, under each of Pyro's inference tools."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, init_to_median
from torch.testing import assert_close

import plantppl as pp
from plantppl.distributions import LatentPath, MaskMeasurement, RegularizedTopics, StageChain

SERIES, STEPS, TRUE_EFFECT = 80, 12, 0.7
INPUTS = xr.Dataset(
    {"temp": (("series", "step"), np.random.default_rng(0).normal(size=(SERIES, STEPS)))},
    {"variety": ("series", ["a", "b"] * (SERIES // 2))},
)


# Each model has the parameter `effect` and observes `y`. If the data have no `y`, the model samples it.
def get_observations(data):
    return data["y"] if "y" in data.dataset else None


def sample_effect():
    return pyro.sample("effect", dist.Normal(0.0, 1.0))


def growth_model(data):
    base = sample_effect()[..., None]
    with data.plate("variety"):
        final = pyro.sample("final", dist.Normal(10.0, 0.1))
    with data.plate("series"):
        thermal_time = pp.nn.thermal_time(2 + data["temp"], base)
        size = pp.nn.logistic_growth(thermal_time, data.spread(final, "variety")[..., None], 8.0, 0.3)
        return pp.observe("y", dist.Normal(size, 1.0).to_event(1), get_observations(data), dims=["step"])


def path_model(data):
    drift = sample_effect()[..., None, None] * data["temp"][..., None]
    with data.plate("series"):
        state = pyro.sample("state", LatentPath(0.5, drift, 0.5))
        return pp.observe(
            "y", dist.Normal(state[..., 0], 0.5).to_event(1), get_observations(data), dims=["step"]
        )


def stages_model(data):
    logits = (sample_effect()[..., None] * data["temp"] - 1)[..., None].repeat_interleave(8, -1)
    with data.plate("series"):
        return pp.observe("y", StageChain(logits), get_observations(data), dims=["step"])


def marginalized_stages_model(data):
    if get_observations(data) is None:
        return stages_model(data) + 0.1 * torch.randn(SERIES, STEPS)
    logits = (sample_effect()[..., None] * data["temp"] - 1)[..., None].repeat_interleave(8, -1)
    log_likelihood = dist.Normal(torch.arange(9.0), 0.1).log_prob(data["y"][..., None])
    with data.plate("series"):
        pyro.factor("y", StageChain(logits).log_marginal(log_likelihood))


def topics_model(data):
    fraction = (3 * sample_effect()[..., None] * data["temp"][:, :1]).sigmoid()
    topics = torch.tensor([[0.9, 0.05, 0.05], [0.05, 0.05, 0.9]])
    dependence = (0.7 * torch.eye(3) + 0.1).to_sparse()
    with data.plate("series"):
        documents = RegularizedTopics(torch.cat([fraction, 1 - fraction], -1), topics, dependence, STEPS)
        return pp.observe("y", documents, get_observations(data), dims=["step"])


def masks_model(data):
    fraction = (2 * sample_effect()[..., None] + data["temp"]).sigmoid()
    with data.plate("series"):
        area = MaskMeasurement(torch.stack([1 - fraction, fraction], -1), [0.0, 1.0], noise=0.5)
        return pp.observe("y", area, get_observations(data))


MODELS = [growth_model, path_model, stages_model, marginalized_stages_model, topics_model, masks_model]
parametrize_models = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(autouse=True)
def isolated_pyro_state():
    with pyro.get_param_store().scope(), torch.random.fork_rng(), pyro.validation_enabled():
        torch.manual_seed(0)
        yield


def simulate_data(model):
    data = pp.Plates(INPUTS, "series", groups="variety")
    y = poutine.condition(model, {"effect": torch.tensor(TRUE_EFFECT)})(data).double().numpy()
    if model in (growth_model, path_model):
        y[:, ::5] = math.nan
    return data.like(INPUTS.assign(y=(("series", "step")[: y.ndim], y)))


@parametrize_models
def test_vectorized_svi_recovers_effect_and_supports_predictive(model):
    data, guide = simulate_data(model), AutoNormal(model, init_loc_fn=init_to_median)
    elbo = Trace_ELBO(num_particles=4, vectorize_particles=True)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98}), elbo)
    for _ in range(80):
        svi.step(data)
    assert guide.median()["effect"] == pytest.approx(TRUE_EFFECT, abs=0.25)
    for parallel in (False, True) if model is not marginalized_stages_model else ():
        samples = Predictive(model, guide=guide, num_samples=5, parallel=parallel)(data.like(INPUTS))
        assert samples["y"].shape == (5, *data["y"].shape) and samples["y"].float().std(0).max() > 0


@parametrize_models
def test_vectorized_particles_match_sequential_log_probs(model):
    data = simulate_data(model)
    with pyro.plate("particles", 3, dim=-2):
        vectorized_trace = poutine.trace(model).get_trace(data)
    vectorized_trace.compute_log_prob()
    sites = poutine.util.prune_subsample_sites(vectorized_trace).nodes
    latent = {name: sites[name]["value"] for name in ("effect", "final", "state") if name in sites}
    particle_log_probs = sum(sites[name]["log_prob"].sum(-1) for name in (*latent, "y"))
    for particle in range(3):
        conditioned_model = poutine.condition(
            model, {name: value[particle] for name, value in latent.items()}
        )
        assert_close(
            poutine.trace(conditioned_model).get_trace(data).log_prob_sum(), particle_log_probs[particle]
        )


@parametrize_models
def test_nuts_recovers_effect(model):
    kernel = NUTS(model, max_tree_depth=3, init_strategy=init_to_median, adapt_mass_matrix=False)
    mcmc = MCMC(kernel, num_samples=25, warmup_steps=25, disable_progbar=True)
    data = simulate_data(model)
    # A short chain does not mix over a thousand latent states.
    mcmc.run(data.like(data.dataset.head(series=10)) if model is path_model else data)
    samples = mcmc.get_samples()["effect"]
    assert samples.mean() == pytest.approx(TRUE_EFFECT, abs=0.25) and samples.std() > 0


@parametrize_models
def test_render_model_shows_plate_and_dependencies(model):
    graph = pyro.render_model(model, (simulate_data(model),), render_distributions=True).source
    assert "label=series" in graph and ("state -> y" if model is path_model else "effect -> y") in graph


@parametrize_models
def test_fit_and_export_with_joint_autoguide(model):
    data = simulate_data(model)
    fitted = pp.fit(model, AutoMultivariateNormal(model), data, steps=3)
    inference_data = pp.to_arviz(fitted, data, draws=2)
    assert inference_data.posterior["effect"].dims == ("chain", "draw")
    if model is not marginalized_stages_model:
        assert np.isfinite(inference_data.log_likelihood["y"]).all()
