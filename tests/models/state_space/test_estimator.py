"""The public interface of `StateSpace`, with the default architecture."""

import subprocess
import sys

import arviz as az
import numpy as np
import pyro
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import plantppl as pp
from plantppl.io.writing import write_netcdf

DATA = pp.simulate.greenhouse(beds=6, trusses=2, days=40, seed=3)
DRIVERS = ["irrigation", "vpd", "truss"]


def make_model(**options):
    return pp.StateSpace("brix", "stem", DRIVERS, **options)


@pytest.fixture(scope="module")
def model():
    return make_model().fit(DATA)


def compute_interval_width(result):
    return result.brix_upper - result.brix_lower


def test_smoothed_estimate_recovers_true_curve(model):
    result = model.predict(DATA, smooth=True)
    assert model.history.converged
    assert abs(result.brix - DATA.true_brix).mean() < 0.17  # the labels' own error is 0.2
    assert (result.brix_sd < model.predict(DATA).brix_sd + 1e-9).mean() > 0.95
    assert result.brix.attrs["units"] == "°Bx"


@settings(max_examples=8)
@given(day=st.integers(0, 38), seed=st.integers(0, 99))
def test_filtered_estimate_ignores_later_data(model, day, seed):
    noise = np.random.default_rng(seed).normal(size=DATA.brix.shape) * (DATA.step.values > day)
    changed = DATA.assign({name: DATA[name] + 0.2 * noise for name in ("brix", "stem", "irrigation", "vpd")})
    past = {"step": slice(day + 1)}
    expected = model.predict(DATA).isel(past)
    xr.testing.assert_allclose(model.predict(changed).isel(past), expected, rtol=1e-10)
    xr.testing.assert_allclose(model.predict(DATA.isel(past)), expected, rtol=1e-10)


def test_label_in_training_span_changes_only_its_series(model):
    before, extended = model.predict(DATA).brix, DATA.copy(deep=True)
    extended.brix[0, 36] = before[0, 36] + 1
    difference = model.predict(extended).brix - before
    assert difference[0, 36] > 0.05 and (difference[0, 37:] > 0).all()
    assert not difference[0, :36].any() and not difference[1:].any()


def test_forecast_widens_and_responds_to_drivers(model):
    dry, wet = (model.forecast(DATA, {"irrigation": amount, "vpd": 1.0}, steps=14) for amount in (0.6, 1.2))
    assert dry.sizes["step"] == 54
    assert (dry.brix[:, -1] > wet.brix[:, -1]).all()
    assert (dry.brix_sd[:, -1] > dry.brix_sd[:, 39]).all()


def test_forecast_rejects_unknown_driver(model):
    with pytest.raises(pp.InputError, match="temp"):
        model.forecast(DATA, {"temp": 30}, steps=5)


def test_forecast_extrapolates_growth_trend():
    area = DATA.assign(brix=DATA.brix - DATA.true_brix + DATA.step / 2)
    young = area.isel(step=slice(30))
    forecast = pp.StateSpace("brix").fit(young).forecast(young, steps=10)
    assert abs(forecast.brix[:, -1] - 39 / 2).max() < 1


def test_continued_training_series_keeps_age(model):
    late = {"step": slice(25, None)}
    assert abs(model.predict(DATA.isel(late)).brix.values - DATA.true_brix[late].values).mean() < 0.3


def test_ambiguous_age_is_rejected_unless_start_is_set(model):
    today = pp.to_table(DATA.isel(step=[39]).drop_vars("brix"))
    today["time"] += np.timedelta64(3, "D")
    with pytest.raises(pp.InputError, match="age is unclear"):
        model.predict(pp.read_series(today))
    young = model.predict(pp.read_series(today, start=today["time"][0]))
    original_start = pp.read_series(today, start=DATA.time[:, 0].to_series().to_dict())
    grown = model.predict(original_start).brix[:, -1]
    assert (grown > young.brix[:, 0] + 1).all()
    np.testing.assert_allclose(model.predict(original_start.isel(step=[-1])).brix[:, 0], grown)


def test_new_series_on_unusual_date_starts_at_age_zero(model):
    late = DATA.isel(step=slice(25, None)).drop_vars("brix").assign_coords(series=DATA.series + "b")
    with_start = late.assign_coords(start=late.time[:, 0].variable)
    np.testing.assert_allclose(model.predict(late).brix, model.predict(with_start).brix)


def test_later_start_under_training_name_resets_age(model):
    later = DATA.assign_coords(time=DATA.time + np.timedelta64(20, "D"))
    later = later.assign_coords(start=later.time[:, 0].variable)
    renamed = later.assign_coords(series=later.series.values + "-new")
    np.testing.assert_allclose(model.predict(later).brix, model.predict(renamed).brix)


def test_forecast_rejects_invalid_drivers(model):
    last_year = pp.by_date(DATA)[["vpd"]]
    last_year["time"] = last_year.time - np.timedelta64(365, "D")
    with pytest.raises(pp.InputError, match="before the data begins"):
        model.forecast(DATA, last_year, steps=5)
    with pytest.raises(pp.InputError, match="read_series"):
        model.forecast(DATA, pp.to_table(last_year))


def test_column_name_with_slash_exports_to_arviz_and_netcdf(tmp_path):
    data = DATA.rename(brix="yield (kg/m2)")
    model = pp.StateSpace("yield (kg/m2)").fit(data, steps=2)
    assert model.posterior(data, draws=4).observed_data["yield (kg per m2)"].size == DATA.brix.count()
    write_netcdf(model.predict(data), tmp_path / "out.nc")
    assert "yield (kg per m2)_sd" in xr.load_dataset(tmp_path / "out.nc")


def test_predict_preserves_input_dimensions(model):
    date_indexed = pp.by_date(DATA).transpose("time", "series")
    result = model.predict(date_indexed)
    assert result.brix.dims == ("time", "series")
    np.testing.assert_allclose(result.brix.T, model.predict(DATA).brix)


def test_seeded_fit_is_reproducible_and_preserves_global_state():
    rng_state, parameter_names = torch.get_rng_state(), list(pyro.get_param_store())
    first, repeated, other = (make_model().fit(DATA, seed=seed, steps=10).history.loss for seed in (1, 1, 2))
    assert (first == repeated).all() and (first != other).any()
    assert torch.get_rng_state().equal(rng_state) and list(pyro.get_param_store()) == parameter_names


def test_two_instances_train_independently_under_plain_svi():
    models = [make_model().prepare(DATA, seed=seed) for seed in (0, 1)]
    with pyro.get_param_store().scope():
        svis = [
            pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.08}), model.elbo)
            for model in models
        ]
        batch = models[0].batch(DATA)
        losses = np.array([[svi.step(batch) for svi in svis] for _ in range(50)])
    assert (losses[-5:].mean(0) < losses[0] - 100).all()
    for model in models:
        assert abs(model.predict(DATA).brix - DATA.true_brix).mean() < 0.25


def test_minibatch_fit_matches_full_batch_fit(model):
    minibatch_model = make_model().fit(DATA, batch_size=4)
    assert abs(minibatch_model.predict(DATA).brix - model.predict(DATA).brix).mean() < 0.08


def test_failed_fit_leaves_model_unfitted():
    model = make_model()
    with pytest.raises(pp.FitError):
        model.fit(DATA, learning_rate=1e6)
    with pytest.raises(pp.InputError, match="not fitted"):
        model.predict(DATA)


def test_each_target_uses_its_likelihood():
    rate = np.exp(DATA.true_brix - 4)
    data = DATA.assign(
        fruit=rate.copy(data=np.random.default_rng(0).poisson(rate)).where(DATA.brix.notnull())
    )
    model = pp.StateSpace(["brix", "fruit"], "stem", DRIVERS, likelihood={"fruit": "counts"})
    result = model.fit(data).predict(data)
    assert abs(np.log(result.fruit / rate)).mean() < 0.25
    assert abs(result.brix - DATA.true_brix).mean() < 0.2
    assert (result.fruit_lower >= 0).all() and (result.fruit_upper % 1 == 0).all()


def test_posterior_exports_to_arviz(model):
    posterior = model.posterior(DATA, draws=60)
    assert az.summary(posterior, var_names=["effect"]).loc["effect[brix, stem]", "mean"] < 0
    assert float(posterior.posterior.noise.mean()) == pytest.approx(0.25, abs=0.06)
    assert posterior.log_likelihood.brix.shape == (2, 30, DATA.brix.count())
    assert set(posterior.observed_data.series.values) == set(DATA.series.values)
    assert list(posterior.log_likelihood) == ["brix"]
    np.testing.assert_array_equal(posterior.observed_data.stem, DATA.stem.values[DATA.stem.notnull()])
    assert (
        abs(posterior.posterior_predictive.stem.mean(("chain", "draw")) - posterior.observed_data.stem).mean()
        < 0.1
    )
    assert "level" not in posterior.posterior and "noise" in posterior.prior
    level = model.posterior(DATA, draws=2, var_names=["level"]).posterior["level"]
    assert level.dims == ("chain", "draw", "series", "step", "sensor")
    with pytest.raises(pp.InputError, match="fewer draws"):
        model.posterior(DATA, draws=10**6, var_names=["level"])


def test_saved_model_predicts_identically_in_new_process(model, tmp_path):
    model.save(tmp_path / "model.nc")
    script = (
        "import plantppl as pp; data = pp.simulate.greenhouse(beds=6, trusses=2, days=40, seed=3);"
        "pp.load('model.nc').predict(data).brix_upper.values.tofile('upper')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(
        np.fromfile(tmp_path / "upper"), model.predict(DATA).brix_upper.values.ravel()
    )


DEGENERATE_TRANSFORMS = {
    "one label": lambda data: data.assign(
        brix=data.brix.where((data.step == 8) & (data.series == data.series[0]))
    ),
    "one series": lambda data: data.isel(series=[0]),
    "one step": lambda data: data.isel(step=[2]),
    "constant columns": lambda data: data.assign(stem=data.stem * 0 + 9, vpd=data.vpd * 0),
    "a constant target": lambda data: data.assign(brix=data.brix * 0 + 6),
    "no sensor readings": lambda data: data.assign(stem=data.stem * np.nan),
    "no driver readings": lambda data: data.assign(vpd=data.vpd * np.nan),
}


@pytest.mark.parametrize("case", DEGENERATE_TRANSFORMS)
def test_interval_covers_labels_on_degenerate_data(case):
    data = DEGENERATE_TRANSFORMS[case](DATA)
    result = make_model().fit(data, steps=40).predict(data)
    assert (compute_interval_width(result) > 0).all()
    assert (
        (data.brix > result.brix_lower) & (data.brix < result.brix_upper)
    ).sum() >= 0.8 * data.brix.count()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda data: data.assign(brix=data.brix * np.nan), "'brix' has no values"),
        (
            lambda data: data.assign(stem=data.stem.where(data.step != 3, np.inf)),
            "'stem' is infinite at step 3",
        ),
        (lambda data: data.rename(vpd="vdp"), "vpd"),
    ],
)
def test_fit_rejects_invalid_data(transform, message):
    with pytest.raises(pp.InputError, match=message):
        make_model().fit(transform(DATA))


def test_predict_rejects_invalid_input(model):
    with pytest.raises(pp.InputError, match="stem"):
        model.predict(DATA.drop_vars("stem"))
    with pytest.raises(pp.InputError, match="time step is 2 days"):
        model.predict(DATA.isel(step=slice(None, None, 2)))
    with pytest.raises(pp.InputError, match="device 'cuda:7'"):
        model.predict(DATA, device="cuda:7")


def test_fit_is_invariant_to_units_and_series_order(model):
    other = DATA.assign(brix=DATA.brix * 1e-9, stem=DATA.stem * 1e9, vpd=DATA.vpd + 273).isel(
        series=slice(None, None, -1)
    )
    refitted = make_model().fit(other)
    # The first steps are identical. Adam then amplifies rounding along flat directions of the loss.
    np.testing.assert_allclose(
        np.diff(refitted.history.loss[:20]), np.diff(model.history.loss[:20]), atol=1e-5
    )
    result = refitted.predict(other).sel(series=DATA.series)
    np.testing.assert_allclose(result.brix_upper * 1e9, model.predict(DATA).brix_upper, rtol=0.02)


def test_estimate_is_independent_of_other_series(model):
    xr.testing.assert_allclose(model.predict(DATA.isel(series=[3])), model.predict(DATA).isel(series=[3]))


@pytest.mark.parametrize("column", ["brix", "stem", "vpd"])
@pytest.mark.filterwarnings("ignore:Excluded")
def test_fit_is_robust_to_single_outlier(model, column):
    with_outlier = DATA.copy(deep=True)
    with_outlier[column][0, 14] = 5000
    assert (
        abs(make_model().fit(with_outlier).predict(with_outlier).brix - model.predict(DATA).brix).mean()
        < 0.07
    )


def test_gradual_growth_past_training_range_is_not_outlier(model):
    grown = DATA.assign(brix=DATA.brix * np.exp(DATA.step / 16))
    assert (model.predict(grown).brix[:, -1] > 20).all()


def test_out_of_distribution_input_widens_interval(model):
    baseline_width = compute_interval_width(model.predict(DATA)).mean()
    assert (
        compute_interval_width(model.predict(DATA.assign(irrigation=DATA.irrigation + 4))).mean()
        > 1.5 * baseline_width
    )
    with pytest.warns(UserWarning, match="unseen in training"):
        assert (
            compute_interval_width(model.predict(DATA.assign(truss=DATA.truss + "b"))).mean() > baseline_width
        )
    next_year = DATA.assign_coords(time=DATA.time + np.timedelta64(365, "D"), series=DATA.series + "-2018")
    assert compute_interval_width(model.predict(next_year)).mean() > baseline_width
