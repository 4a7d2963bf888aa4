"""The behavior that the discrete, layered and paper variants of `StateSpace` share."""

import arviz
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
import xarray as xr

import plantppl as pp
from plantppl.infer.isolation import isolate_pyro_state

PAPER = {"architecture": "paper", "units": 8, "state_size": 2}
VARIANTS = {
    "discrete": {"latent": "discrete"},
    "layered": {"latent": "layered"},
    **{f"paper-{latent}": PAPER | {"latent": latent} for latent in ("continuous", "discrete", "layered")},
}
FIT_OPTIONS = {"steps": 12, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def data():
    data = pp.simulate.greenhouse(beds=4, trusses=1, days=24, seed=1)
    data["stem"][1, 8:11] = np.nan
    return data.assign_coords(time=data["time"].where((data["step"] < 20) | (data["bed"] != "bed03")))


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, data):
    return pp.StateSpace("brix", "stem", ["irrigation", "temp"], **VARIANTS[request.param]).fit(
        data, **FIT_OPTIONS
    )


def assert_close(actual, expected):
    xr.testing.assert_allclose(actual, expected, atol=1e-4)


def test_filtered_estimate_ignores_later_data(model, data):
    early = {"step": slice(7)}
    changed = data.assign({name: data[name] + 0.3 * (data["step"] > 6) for name in ("brix", "stem", "temp")})
    result, changed_result = model.predict(data), model.predict(changed)
    assert_close(result.isel(early), changed_result.isel(early))
    assert_close(result.isel(early), model.predict(data.isel(early)))
    assert abs(result["brix"] - changed_result["brix"]).max() > 1e-3


def test_estimate_is_independent_of_other_series(model, data):
    assert_close(model.predict(data).isel(series=[3, 0]), model.predict(data.isel(series=[3, 0])))


def test_label_changes_only_its_series(model, data):
    raised = data.copy(deep=True)
    raised["brix"][0, 14] += 1
    difference = abs(model.predict(raised)["brix"] - model.predict(data)["brix"])
    assert difference[0, 14] > 1e-4
    assert difference[1:].max() < 1e-5


def test_loaded_model_predicts_identically(model, data, tmp_path):
    model.save(tmp_path / "model.nc")
    xr.testing.assert_identical(pp.load(tmp_path / "model.nc").predict(data), model.predict(data))


def test_forecast_and_samples_are_consistent(model, data):
    forecast = model.forecast(data.isel(series=[0, 1]), steps=3)
    assert forecast.sizes["step"] == 27
    assert ((forecast["brix_lower"] < forecast["brix"]) & (forecast["brix"] < forecast["brix_upper"])).all()
    if model.settings["latent"] != "continuous":
        np.testing.assert_allclose(forecast["stage_probability"].sum("latent_stage"), 1, atol=1e-4)
    samples, smoothed = model.sample(data, draws=30)["brix"], model.predict(data, smooth=True)
    assert (abs(samples.mean("draw") - smoothed["brix"]) / smoothed["brix_sd"]).mean() < 0.5


@pytest.mark.filterwarnings("ignore")
def test_posterior_exports_to_arviz(model, data):
    posterior = model.posterior(data, draws=8)
    assert np.isfinite(arviz.summary(posterior, kind="stats")["mean"].astype(float)).all()
    label_count = int(data["brix"].where(data["time"].notnull()).count())
    assert posterior.log_likelihood["brix"].shape == (2, 4, label_count)
    assert posterior.posterior["sensor_noise"]["sensor"].values.tolist() == ["stem"]
    signal = model.posterior(data, draws=2, var_names="brix_signal").posterior["brix_signal"]
    assert signal.dims == ("chain", "draw", "series", "step")


def test_two_instances_train_independently_under_plain_svi(model, data):
    with pyro.get_param_store().scope():
        pyro.set_rng_seed(0)
        for new_model in (model.clone().prepare(data), model.clone().prepare(data)):
            batch = new_model.batch(data)
            svi = pyro.infer.SVI(
                new_model.model, new_model.guide, pyro.optim.Adam({"lr": 0.05}), new_model.elbo
            )
            losses = [svi.step(batch) for _ in range(12)]
            assert np.mean(losses[-3:]) < np.mean(losses[:3])
            assert new_model.predict(data)["brix"][0].notnull().all()
        sites = pyro.poutine.trace(new_model.model).get_trace(batch).nodes
    assert sites["brix"]["is_observed"] and sites["stem"]["is_observed"]


@pytest.mark.parametrize("variant", ["discrete", "paper-layered"])
def test_cross_validation_supports_minibatches(variant, data):
    model = pp.StateSpace("brix", "stem", "irrigation", **VARIANTS[variant])
    scores = pp.cross_validate(model, data, folds=2, steps=3, batch_size=1)
    assert np.isfinite(scores.loc["model", ["mae", "crps"]].astype(float)).all()


@pytest.mark.parametrize("variant", ["discrete", "layered", "paper-layered"])
def test_fit_supports_no_inputs_and_single_cell(variant, data):
    two_targets = pp.StateSpace(["brix", "stem"], **VARIANTS[variant]).fit(data, steps=2)
    assert two_targets.predict(data)["stem"][0].notnull().all()
    cell = data.isel(series=[0], step=[2])
    one_cell = pp.StateSpace("brix", "stem", "temp", **VARIANTS[variant]).fit(cell, steps=2)
    assert one_cell.predict(cell)["brix"].notnull().all()


@pytest.mark.parametrize("variant", ["layered", "paper-layered"])
def test_fit_is_invariant_to_units(variant, data):
    scaled = data.assign(brix=data["brix"] * 1e9, stem=data["stem"] * 1e-9)
    model = pp.StateSpace("brix", "stem", "temp", **VARIANTS[variant])
    unscaled_result, scaled_result = (
        model.fit(input_data, steps=3).predict(input_data)["brix"] for input_data in (data, scaled)
    )
    np.testing.assert_allclose(scaled_result / 1e9, unscaled_result, rtol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", ["discrete", "layered", "paper-layered"])
def test_fit_with_degenerate_columns_is_invariant_to_series_order(variant, data):
    degenerate = data.assign(empty=data["stem"] * np.nan, constant=data["temp"] * 0, stem=data["stem"].copy())
    degenerate["stem"][0, 5] = 1e6
    model = pp.StateSpace("brix", ["stem", "empty"], ["temp", "constant"], **VARIANTS[variant])
    result, reordered_result = (
        model.fit(degenerate.isel(series=order), steps=3).predict(degenerate)
        for order in ([0, 1, 2], [2, 0, 1])
    )
    assert_close(result, reordered_result)
    assert (abs(result["brix"][:2] - data["brix"].mean()) < 3).all()


@pytest.mark.parametrize(
    ("variant", "name", "sizes"),
    [("discrete", "sensor_network", (1, 1)), ("paper-continuous", "target_network", (3, 2))],
)
def test_custom_network_is_trained_saved_and_loaded(variant, name, sizes, data, tmp_path):
    parts = {name: torch.nn.Linear(*sizes)}
    model = pp.StateSpace("brix", "stem", "temp", **VARIANTS[variant], parts=parts).fit(data, steps=3)
    (trained,) = (layer for layer in model.pair.children() if isinstance(layer, torch.nn.Linear))
    assert abs(trained.weight - parts[name].weight).max() > 1e-3
    model.save(tmp_path / "model.nc")
    xr.testing.assert_identical(
        pp.load(tmp_path / "model.nc", parts=parts).predict(data), model.predict(data)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"supervised": True}, "only to architecture='paper'"),
        ({"enumerate_stages": True}, "needs latent"),
        ({"latent": "discrete", "stages": 1}, "from 2 to 32"),
        (PAPER | {"units": 2.5}, "an integer"),
        (PAPER | {"regression": -1}, ">= 0"),
        (PAPER | {"likelihood": "student"}, "only likelihood='normal'"),
        (PAPER | {"parts": {"noise": None}}, "has no part 'noise'"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(pp.InputError, match=message):
        pp.StateSpace("brix", **settings)


def test_cli_fits_and_predicts_paper_model(cli, data, tmp_path):
    table_path, model_path, output_path = (tmp_path / name for name in ("data.csv", "model.nc", "result.csv"))
    pp.to_table(data).to_csv(table_path, index=False)
    settings = "--target brix --architecture paper --latent discrete --stages 3 --units 4 --supervised"
    assert cli("fit", "state-space", table_path, *settings.split(), "--steps", 2, "-o", model_path)[0] == 0
    assert pp.load(model_path).settings["supervised"]
    assert cli("predict", model_path, table_path, "-o", output_path)[0] == 0
    assert "stage_probability_3" in pd.read_csv(output_path)


@pytest.mark.parametrize("settings", [{}, VARIANTS["layered"], VARIANTS["paper-continuous"]])
def test_model_replayed_on_another_batch_uses_that_batch(settings, data):
    model = pp.StateSpace("brix", "stem", "temp", **settings).fit(data, steps=3)
    batch, changed_batch = model.batch(data), model.batch(data.assign(temp=data["temp"] + 1))
    with isolate_pyro_state(), torch.no_grad():
        guide_trace = pyro.poutine.trace(model.pair.guide).get_trace(batch)
        replayed_model = pyro.poutine.trace(pyro.poutine.replay(model.pair.model, guide_trace))
        # A cache of the guide's results would affect only the first replay.
        first, second = (replayed_model.get_trace(changed_batch).log_prob_sum() for _ in range(2))
    assert first == second
