from itertools import combinations_with_replacement

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro import poutine
from scipy.stats import norm

import plantppl as pp
from plantppl.infer.isolation import isolate_pyro_state


def simulate_staged_data(series_count, seed):
    """Simulate three stages whose onsets differ between series, and are observable only through the sensor."""
    rng = np.random.default_rng(seed)
    onsets = rng.integers(6, 17, (series_count, 1, 1)) + np.array([0, 12])
    stage = (np.arange(36)[:, None] >= onsets).sum(-1)
    labels = np.array([5.0, 8.0, 6.0])[stage] + 0.2 * rng.normal(size=stage.shape)
    columns = {
        "ndvi": np.array([0.2, 0.8, 0.5])[stage] + 0.04 * rng.normal(size=stage.shape),
        "brix": np.where(rng.random(stage.shape) < 0.3, labels, np.nan),
        "stage": stage,
    }
    coords = {"series": [f"{seed}-{number}" for number in range(series_count)], "time": np.arange(36)}
    return xr.Dataset({name: (("series", "time"), values) for name, values in columns.items()}, coords)


def make_perturbed_model(data, **settings):
    """Return a prepared model with random noise added to its symmetric initial parameters."""
    model = pp.StateSpace("brix", "stem", "temp", stages=3, **settings).prepare(data)
    with isolate_pyro_state(1), torch.no_grad():
        for weight in model.pair.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def short_data():
    data = pp.simulate.greenhouse(beds=2, trusses=1, days=7)
    data["stem"][0, 3] = np.nan
    return data


@pytest.mark.parametrize("latent", ["discrete", "layered"])
def test_site_log_probs_equal_sum_over_all_paths(latent, short_data):
    model = make_perturbed_model(short_data, latent=latent)
    module, batch = model.pair, model.batch(short_data)
    with isolate_pyro_state(), torch.no_grad():
        guide_trace = poutine.trace(module.guide).get_trace(batch)
        sites = poutine.trace(poutine.replay(module.model, guide_trace)).get_trace(batch).nodes
        emissions = poutine.replay(module.sample_emission_model, guide_trace)(batch)
    paths = torch.tensor(list(combinations_with_replacement(range(3), 7)))
    log_joint = emissions.chain.log_prob(paths[:, None]).numpy()
    for name, column in emissions.columns.items():
        for series, slot in np.ndindex(*column.slots.shape):
            step = int(column.slots[series, slot])
            if not np.isnan(value := short_data[name].values[series, step]):
                index = paths[:, step], series, slot
                log_joint[:, series] += norm.logpdf(
                    value, column.distribution.loc[index], column.distribution.scale[index]
                )
    actual = sum(sites[name]["fn"].log_prob(sites[name]["value"]) for name in ("stem", "brix"))
    np.testing.assert_allclose(actual[:, 0], np.logaddexp.reduce(log_joint), rtol=1e-8)
    assert sites["brix"]["fn"].sample((5,)).shape == (5, *sites["brix"]["value"].shape)


@pytest.mark.parametrize("latent", ["discrete", "layered"])
def test_enumeration_gives_same_loss_and_gradient(latent, short_data):
    results = []
    for enumerated in (False, True):
        model = make_perturbed_model(short_data, latent=latent, enumerate_stages=enumerated)
        with isolate_pyro_state(validate=True):
            loss = model.elbo.differentiable_loss(model.model, model.guide, model.batch(short_data))
        results.append((loss, torch.autograd.grad(loss, [*model.pair.parameters()], materialize_grads=True)))
    assert type(model.elbo).__name__ == "TraceEnum_ELBO"
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("latent", ["discrete", "layered"])
def test_model_recovers_simulated_stages_with_calibrated_intervals(latent):
    model = pp.StateSpace("brix", "ndvi", latent=latent, stages=3).fit(simulate_staged_data(10, 0), steps=120)
    test_data = simulate_staged_data(20, 1)
    result = model.predict(test_data.drop_vars("brix"), smooth=True)
    assert (result["stage_probability"].argmax("latent_stage") == test_data["stage"]).mean() > 0.95
    assert abs(result["brix"] - test_data["brix"]).mean() < 0.3
    is_covered = (result["brix_lower"] < test_data["brix"]) & (test_data["brix"] < result["brix_upper"])
    assert 0.82 < is_covered.sum() / test_data["brix"].count() < 0.99
    samples = model.posterior(test_data, draws=2, var_names="latent_stage").posterior["latent_stage"]
    assert (samples.values == test_data["stage"].values + 1).mean() > 0.95


def test_discrete_model_accepts_positive_likelihood_and_custom_prior(short_data):
    parts = {"sensor_noise": dist.HalfNormal(1.0)}
    model = pp.StateSpace("brix", "stem", latent="discrete", likelihood="positive", parts=parts)
    assert (model.fit(short_data, steps=2).predict(short_data)["brix_lower"] > 0).all()
