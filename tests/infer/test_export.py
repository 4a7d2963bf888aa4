import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer.autoguide import AutoDelta, AutoNormal
from scipy.stats import norm

import plantppl as pp

HEIGHTS = np.array([[1.0, np.nan, 2.0], [np.nan, np.nan, -3.0], [4.0, 5.0, np.nan]])
TRIAL = xr.Dataset(
    {"height": (("series", "step"), HEIGHTS)},
    {
        "series": ["a", "b", "c"],
        "variety": ("series", ["tall", "dwarf", "tall"]),
        "time": (("series", "step"), np.arange(9).reshape(3, 3) + np.datetime64("2020-05-01")),
    },
)
DATA = pp.Plates(TRIAL, ["series", "step"], groups="variety")


def plated_model(data):
    with data.plate("variety"):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with data.plate("series"):
        level = pyro.deterministic("level", data.spread(mean, "variety"))
        with data.plate("step"):
            pp.observe("height", dist.Normal(level, 1.0), data["height"])


def event_model(data):
    with data.plate("variety"):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with data.plate("series"):
        level = pyro.deterministic("level", data.spread(mean, "variety"))
        pp.observe("height", dist.Normal(level[..., None], 1.0).to_event(1), data["height"], dims=["step"])


def fit_and_export(model, data, guide=None, **options):
    return pp.to_arviz(pp.fit(model, guide or AutoNormal(model), data, steps=2), data, **options)


@pytest.mark.parametrize(
    ("model", "data"), [(plated_model, DATA), (event_model, pp.Plates(TRIAL, "series", groups="variety"))]
)
def test_draws_and_observations_have_dataset_coordinates(model, data, tmp_path):
    tree = fit_and_export(model, data, draws=6)
    posterior, observed = tree.posterior, tree.observed_data["height"]
    assert dict(posterior["mean"].sizes) == {"chain": 2, "draw": 3, "variety": 2}
    assert tree.prior["level"].dims == ("chain", "draw", "series")
    assert_allclose(posterior["level"].sel(series="b"), posterior["mean"].sel(variety="dwarf"))
    assert observed.values.tolist() == [1, 2, -3, 4, 5]
    assert observed["series"].values.tolist() == list("aabcc")
    assert observed["time"].dt.day.values.tolist() == [1, 3, 6, 7, 8]
    level = posterior["level"].sel(series=observed["series"].values)
    assert_allclose(tree.log_likelihood["height"], norm.logpdf(observed, level), rtol=1e-5)
    assert tree.posterior_predictive["height"].shape == tree.prior_predictive["height"].shape == (2, 3, 5)
    tree.to_netcdf(tmp_path / "draws.nc")


def test_non_index_coordinates_move_to_constant_data():
    tree = fit_and_export(plated_model, DATA, draws=2)
    assert isinstance(tree, xr.DataTree)
    assert (
        set(tree["posterior"].coords) == set(tree["prior"].coords) == {"chain", "draw", "series", "variety"}
    )
    assert tree["constant_data"]["series_variety"].sel(series="b") == "dwarf"


def test_plain_dataset_exports_named_event_dimensions():
    def model(dataset):
        with pyro.plate("variety", 2):
            pyro.sample("by_variety", dist.Normal(0.0, 1.0))
        with pyro.plate("series", 3):
            organ_prior = dist.Normal(torch.zeros(2), 1.0).to_event(1)
            pyro.sample("in_model", organ_prior, infer={"dims": ["organ"]})
            pyro.sample("at_export", organ_prior)
            pyro.sample("large", organ_prior, infer={"local": True})

    options = {"draws": 2, "dims": {"at_export": ["organ"]}, "coords": {"organ": ["leaf", "stem"]}}
    posterior = fit_and_export(model, TRIAL, **options).posterior
    assert posterior["in_model"].dims == posterior["at_export"].dims == ("chain", "draw", "series", "organ")
    assert posterior["organ"].values.tolist() == ["leaf", "stem"] and posterior["series"][0] == "a"
    assert "large" not in posterior and "variety" not in posterior.coords
    assert list(fit_and_export(model, TRIAL, draws=2, var_names="large").posterior) == ["large"]


def test_enumerated_sites_are_sampled_from_posterior():
    def model(data):
        effect = pyro.sample("effect", dist.LogNormal(0.0, 0.01))
        with data.plate("series"):
            is_diseased = pyro.sample("is_diseased", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            with data.plate("step"):
                pp.observe("height", dist.Normal(effect * is_diseased, 2.0), data["height"])

    posterior = fit_and_export(
        model, DATA, AutoDelta(poutine.block(model, hide=["is_diseased"])), draws=200
    ).posterior
    odds = 0.3 / 0.7 * np.exp(np.nansum(norm.logpdf(HEIGHTS, 1, 2) - norm.logpdf(HEIGHTS, 0, 2), 1))
    assert_allclose(posterior["is_diseased"].mean(["chain", "draw"]), odds / (1 + odds), atol=0.09)


def test_to_arviz_rejects_unknown_name_excess_draws_and_minibatch():
    fitted = pp.fit(plated_model, AutoNormal(plated_model), DATA, steps=1)
    with pytest.raises(pp.InputError, match="no variable 'mena'"):
        pp.to_arviz(fitted, DATA, var_names=["mena"])
    with pytest.raises(pp.InputError, match="the limit is"):
        pp.to_arviz(fitted, DATA, draws=10**8)
    with pytest.raises(pp.InputError, match="subsample"):
        pp.to_arviz(fitted, DATA.minibatch([0]))
