"""Targets and sensors with a known measurement error."""

import numpy as np
import pytest
import torch
import xarray as xr

import plantppl as pp
from plantppl.distributions import likelihoods

CLEAN_DATA = pp.simulate.greenhouse(beds=10, trusses=1, days=50)
RNG = np.random.default_rng(0)
SD = CLEAN_DATA.brix.copy(data=RNG.choice([0.0, 1.5], CLEAN_DATA.brix.shape))
DATA = CLEAN_DATA.assign(
    sd=SD, **{name: CLEAN_DATA[name] + SD * RNG.normal(size=SD.shape) for name in ("brix", "stem")}
)
ERRORS = {"brix": "sd", "stem": "sd"}


@pytest.fixture(scope="module")
def model():
    return pp.StateSpace("brix", "stem", "irrigation", errors=ERRORS).fit(DATA)


def test_known_errors_improve_estimates_and_are_not_learned_as_noise(model):
    baseline = pp.StateSpace("brix", "stem", "irrigation").fit(DATA)
    error, baseline_error = (
        abs(fitted.predict(DATA).brix - DATA.true_brix).mean() for fitted in (model, baseline)
    )
    assert error < 0.7 * baseline_error
    groups = model.posterior(DATA, draws=20)
    assert groups.posterior["noise"].mean() < 0.4 and groups.posterior["sensor_noise"].mean() < 0.2
    predictive_sd = groups.posterior_predictive["brix"].std(["chain", "draw"]).values
    assert predictive_sd[SD.values[DATA.brix.notnull().values] > 0].mean() == pytest.approx(1.5, rel=0.2)


@pytest.mark.parametrize("smooth", [False, True])
def test_value_with_huge_error_equals_missing_value(model, smooth):
    missing = DATA.assign({name: DATA[name].where(SD == 0) for name in ERRORS})
    actual, expected = (model.predict(data, smooth=smooth) for data in (DATA.assign(sd=SD * 1e7), missing))
    xr.testing.assert_allclose(actual, expected, atol=1e-5)


def test_loaded_model_forecasts_without_labels(model, tmp_path):
    model.save(tmp_path / "model.nc")
    unlabeled = DATA.drop_vars("brix")
    actual = pp.load(tmp_path / "model.nc").forecast(unlabeled, steps=2)
    xr.testing.assert_identical(actual, model.forecast(unlabeled, steps=2))


@pytest.mark.parametrize(
    ("name", "link"), [("normal", lambda x: x), ("positive", torch.log), ("proportion", torch.logit)]
)
def test_error_on_signal_scale_matches_simulation(name, link):
    samples = link(0.2 + 0.01 * torch.randn(20_000, generator=torch.Generator().manual_seed(0)))
    actual = likelihoods.to_signal_sd(likelihoods.LIKELIHOODS[name], np.array([0.2]), np.array([0.01]), "x")
    assert actual[0] == pytest.approx(samples.std().item(), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"errors": "sd"}, DATA, "errors must map"),
        ({"errors": {"vpd": "sd"}}, DATA, "A key of errors"),
        ({"errors": ERRORS, "latent": "layered"}, DATA, "needs latent='continuous'"),
        ({"errors": ERRORS}, DATA.drop_vars("sd"), "no column 'sd'"),
        ({"errors": ERRORS}, DATA.assign(sd=SD.where(SD > 0)), "missing or negative at step"),
        (
            {"errors": ERRORS, "likelihood": "counts"},
            DATA.assign(brix=abs(DATA.brix).round()),
            "takes no errors",
        ),
    ],
)
def test_invalid_errors_are_rejected(settings, data, message):
    with pytest.raises(pp.InputError, match=message):
        pp.StateSpace("brix", "stem", **settings).fit(data, steps=1)
