import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import plantppl as pp
from plantppl.io.series.onsets import with_onsets

DAY = np.timedelta64(1, "D")
STAGES = ["seedling", "tillering", "elongation", "heading", "ripening"]
SETTINGS = {"target": "stage", "temperature": "temp", "drivers": "variety", "sensors": "ndvi"}


@pytest.fixture(scope="module")
def data():
    return pp.simulate.field(years=8, plots=3)


@pytest.fixture(scope="module")
def model(data):
    return pp.GrowthStages(**SETTINGS).fit(data)


@pytest.fixture(scope="module")
def new_data():
    return pp.simulate.field(years=2, plots=2, seed=1).drop_vars(["stage", "ndvi"])


def compute_onset_error(result, data):
    """Return the mean absolute error of the onsets, in days."""
    return float(abs((result["onset"] - data["true_onset"].values) / DAY)[:, 1:].mean(skipna=False))


def compute_interval_width(result):
    """Return the mean width of the onset intervals, in days."""
    return float(((result["onset_upper"] - result["onset_lower"]) / DAY)[:, 1:4].mean(skipna=False))


def test_fit_recovers_base_temperature_and_thresholds(model, data):
    inference = model.posterior(data, draws=100)
    posterior = inference.posterior.mean(["chain", "draw"])
    assert posterior["base_temperature"] == pytest.approx(data.attrs["true_base_temperature"], abs=1)
    assert_allclose(posterior["threshold"], data.attrs["true_thresholds"], rtol=0.2)
    assert float(-posterior["driver_effect"].diff("driver")[0]) == pytest.approx(0.117, abs=0.06)
    assert np.isfinite(az.summary(inference)["mean"]).all()
    assert inference.log_likelihood["stage"].shape[-1] == data["stage"].count()


def test_onsets_of_new_seasons_are_accurate_and_covered(model):
    new_data = pp.simulate.field(years=20, plots=1, seed=2)
    unobserved_result = model.predict(new_data.drop_vars(["stage", "ndvi"]), draws=16)
    observed_result = model.predict(new_data, draws=16)
    assert model.stages == STAGES == list(unobserved_result["growth_stage"].values)
    unobserved_error = compute_onset_error(unobserved_result, new_data)
    assert compute_onset_error(observed_result, new_data) < 0.6 * unobserved_error < 0.6 * 3
    lower, upper = unobserved_result["onset_lower"], unobserved_result["onset_upper"]
    is_covered = (lower <= new_data["true_onset"]) & (new_data["true_onset"] <= upper)
    assert 0.8 < is_covered[:, 1:].mean() < 1
    assert (observed_result["likeliest"] == new_data["true_stage"]).mean() > 0.97


def test_early_rating_shifts_later_onsets(model, new_data):
    plot = new_data.isel(series=[0])
    unrated_onsets = model.predict(plot)["onset"][0]
    rated_plot = plot.assign(
        stage=xr.where(plot["time"] == unrated_onsets[2].values - 2 * DAY, "elongation", None)
    )
    assert model.predict(rated_plot)["onset"][0, 4] < unrated_onsets[4]


def test_forecast_uses_supplied_and_historical_weather(model, new_data):
    plot = new_data.isel(series=[0])
    partial_season = plot.isel(step=slice(40))
    full_result = model.predict(plot)
    partial_result = model.predict(partial_season)
    assert partial_result["reached"][0, -1] < 0.01 and partial_result["onset"][0, -1].isnull()
    forecast_result = model.predict(partial_season, forecast=plot[["temp"]].isel(step=slice(40, None)))
    assert_allclose(forecast_result["probability"], full_result["probability"], atol=1e-9)
    historical_result = model.predict(partial_season, horizon=100)
    assert historical_result.sizes["step"] == 140
    assert compute_interval_width(historical_result) > compute_interval_width(full_result)
    past = pp.simulate.field(years=8, plots=1, days=200)[["temp"]]
    warm_result = model.predict(partial_season, horizon=100, past=past + 3)
    assert warm_result["onset"][0, -1] < historical_result["onset"][0, -1] - 7 * DAY
    with pytest.raises(pp.InputError, match="no past season"):
        model.predict(partial_season, horizon=250)


def test_sample_agrees_with_predict(model, data):
    subset = data.isel(series=[0, 7]).drop_vars("ndvi")
    samples = model.sample(subset, draws=400)
    result = model.predict(subset)
    assert (samples["stage"].diff("step") >= 0).all()
    frequencies = np.eye(5)[samples["stage"].values].mean(0)
    assert_allclose(frequencies, result["probability"], atol=0.1)
    assert ((samples["onset"] - subset["start"]) / DAY == samples["onset_day"]).all()


def test_weather_that_begins_after_season_start_is_rejected(model, new_data):
    with pytest.raises(pp.InputError, match="after its start"):
        model.predict(new_data.isel(step=slice(5, None)))
    with pytest.raises(pp.InputError, match="after its start"):
        model.predict(new_data.assign(temp=new_data["temp"].where(new_data["step"] > 2)))
    with pytest.raises(pp.InputError, match="away from where the training seasons began"):
        model.predict(new_data.drop_vars("start").isel(step=slice(70, None)))
    truncated = new_data.assign(
        temp=new_data["temp"].where((new_data["step"] > 70) | (new_data["series"] != new_data["series"][0]))
    )
    with pytest.raises(pp.InputError, match="away from"):
        pp.GrowthStages("true_stage", temperature="temp").prepare(truncated.drop_vars("start"))


def test_predict_is_invariant_to_batch_and_layout(model, data):
    subset = data.isel(series=[5, 2, 0]).drop_vars(["true_onset", "growth_stage"])
    batch_result = model.predict(subset, draws=8)
    assert_allclose(
        model.predict(subset.isel(series=[1]), draws=8)["probability"][0], batch_result["probability"][1]
    )
    by_date_result = model.predict(
        pp.by_date(subset.isel(series=[1, 2])).transpose("time", "series"), draws=8
    )
    assert by_date_result["probability"].dims == ("time", "series", "growth_stage")
    assert (by_date_result["onset"].values == batch_result["onset"].values[1:]).all()


def test_fit_is_invariant_to_units_and_series_order(data):
    subset = data.isel(series=slice(9))
    transformed = subset.assign(temp=subset["temp"] * 1e-9 + 3e-7, ndvi=subset["ndvi"] * 1e9).isel(
        series=slice(None, None, -1)
    )
    expected, actual = (
        pp.GrowthStages(**SETTINGS).fit(dataset, steps=20).predict(dataset, draws=4)
        for dataset in (subset, transformed)
    )
    assert_allclose(expected["probability"], actual["probability"][::-1], atol=1e-4)


def test_out_of_distribution_inputs_widen_intervals(model, new_data):
    baseline_width = compute_interval_width(model.predict(new_data))
    with pytest.warns(UserWarning, match="unseen"):
        unseen_result = model.predict(new_data.assign(variety=("series", np.array(["other"] * 4, object))))
    assert compute_interval_width(unseen_result) > 1.5 * baseline_width
    with pytest.warns(UserWarning, match="Check its units"):
        hot_result = model.predict(new_data.assign(temp=new_data["temp"] + 17))
    mean_onset_day = float(((hot_result["onset"] - new_data["start"]) / DAY).mean())
    assert compute_interval_width(hot_result) / mean_onset_day > 2 * baseline_width / 55


def test_onsets_are_robust_to_outliers_and_decreasing_rating(model, data):
    plot = data.isel(series=[0])
    corrupted = plot.copy(deep=True)
    corrupted["temp"][0, 20], corrupted["ndvi"][0, 30] = 9999, 50
    corrupted["stage"][0, 100] = "seedling"
    with pytest.warns(UserWarning, match="outlier"):
        assert abs(model.predict(corrupted)["onset"] - model.predict(plot)["onset"]).max() <= DAY


def test_invalid_input_is_rejected(model, new_data):
    for invalid_data, message in [
        (new_data.drop_vars("temp"), "no column 'temp'"),
        (new_data.assign(temp=new_data["temp"] * np.nan), "no usable 'temp'"),
        (new_data.assign(temp=new_data["temp"].where(new_data["step"] != 3, np.inf)), "infinite"),
        (new_data.isel(step=slice(None, None, 2)), "time step"),
    ]:
        with pytest.raises(pp.InputError, match=message):
            model.predict(invalid_data)
    with pytest.raises(pp.InputError, match="not fitted"):
        pp.GrowthStages("stage").predict(new_data)
    with pytest.raises(pp.InputError, match="no ratings"):
        pp.GrowthStages("stage", STAGES, "temp").fit(new_data.assign(stage=new_data["temp"] * np.nan))


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: data.isel(series=0),
        lambda data: data.isel(step=[0]).assign(stage=("series", np.array(["seedling"] * 4, object))),
        lambda data: data.assign(
            stage=xr.where((data["step"] == 60) & (data["series"] == data["series"][0]), "heading", None)
        ),
        lambda data: data.assign(temp=data["temp"] * 0 + 20, ndvi=data["ndvi"] * np.nan),
        lambda data: data.drop_vars("start").assign_coords(
            time=data["step"].broadcast_like(data["time"]) * 1.0
        ),
    ],
    ids=["one series", "one step", "one rating", "constant and empty", "numeric times"],
)
def test_degenerate_data_gives_normalized_probabilities(data, transform):
    degenerate = transform(data.isel(series=slice(4)))
    result = pp.GrowthStages(stages=STAGES, **SETTINGS).fit(degenerate, steps=10).predict(degenerate, draws=4)
    assert_allclose(result["probability"].sum("growth_stage"), 1)


def test_unobserved_stage_lies_between_adjacent_stages(data):
    subset = data.isel(series=slice(0, None, 3))
    masked = subset.assign(stage=subset["stage"].where(subset["stage"] != "elongation"))
    result = pp.GrowthStages("stage", STAGES, "temp").fit(masked, steps=80).predict(masked, draws=16)
    assert (result["onset"].diff("growth_stage") > 0 * DAY).all()


def test_model_without_weather_is_invariant_to_first_day(data):
    visits = pp.to_table(data[["stage"]].isel(series=slice(3)).drop_vars("start")).dropna()
    model = pp.GrowthStages("stage").fit(pp.read_series(visits), steps=40)
    date_ranges = [pd.date_range(first_day, "2030-08-01") for first_day in ("2030-03-25", "2030-05-10")]
    early_result, late_result = (
        model.predict(xr.Dataset({"stage": ("time", np.full(len(time), np.nan))}, {"time": time}), draws=8)
        for time in date_ranges
    )
    assert_allclose(early_result["probability"][46:], late_result["probability"], atol=1e-3)


def test_fit_infers_stages_from_sensors_alone(data):
    unrated = data.isel(series=slice(0, None, 2)).drop_vars("stage")
    model = pp.GrowthStages("stage", 5, "temp", sensors="ndvi").fit(unrated, steps=160)
    assert compute_onset_error(model.predict(unrated, draws=8), unrated) < 2.5


def test_fit_accepts_onset_table(data, new_data):
    table = data["true_onset"][:, 1:].to_pandas().reset_index()
    weather = with_onsets(data[["temp", "variety"]], table)
    model = pp.GrowthStages("stage", STAGES, "temp", "variety").fit(weather, steps=160)
    assert compute_onset_error(model.predict(weather, draws=4), data) == 0
    assert compute_onset_error(model.predict(new_data, draws=16), new_data) < 3.5


def test_fit_handles_over_40_bbch_codes(data):
    subset = data.isel(series=slice(0, None, 4))
    model = pp.GrowthStages("bbch", temperature="temp").fit(subset, steps=40)
    assert len(model.stages) > 40
    assert abs(model.predict(subset.drop_vars("bbch"), draws=2)["likeliest"] - subset["bbch"]).mean() < 4


def test_pointwise_log_likelihood_is_leave_one_out(model, data):
    plot = data.isel(series=[4]).drop_vars("ndvi")
    pointwise = model.posterior(plot, draws=200).log_likelihood["stage"]
    min_index = int(pointwise.mean(["chain", "draw"]).values.argmin())
    is_left_out = (plot["time"] == pointwise["time"][min_index].values).values
    rated_stage = STAGES.index(plot["stage"].values[is_left_out][0])
    result = model.predict(plot.assign(stage=plot["stage"].where(~is_left_out)))
    probability = float(np.exp(pointwise[..., min_index]).mean())
    assert probability < 0.9
    assert probability == pytest.approx(result["probability"].values[is_left_out][0, rated_stage], abs=0.05)


def test_loaded_model_predicts_identically(model, new_data, tmp_path):
    model.save(tmp_path / "model.nc")
    options = {"data": new_data.isel(step=slice(50)), "horizon": 30, "draws": 8}
    xr.testing.assert_identical(pp.load(tmp_path / "model.nc").predict(**options), model.predict(**options))


def test_two_instances_train_under_svi_with_vectorized_particles(data):
    subset = data.isel(series=slice(6))
    elbo = pyro.infer.Trace_ELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1)
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        for _ in range(2):
            model = pp.GrowthStages(**SETTINGS).prepare(subset)
            batch = model.batch(subset)
            svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.05}), elbo)
            losses = [svi.step(batch) for _ in range(30)]
            assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 10 and model.fitted
        assert pyro.poutine.trace(model.model).get_trace(batch).observation_nodes == ["ndvi", "stage"]


def test_parts_replace_prior_network_and_likelihood(data, tmp_path):
    subset = data.isel(series=slice(4))
    network = torch.nn.Linear(3, 1)
    parts = {
        "base_temperature": dist.Normal(1.0, 0.01),
        "network": network,
        "sensor_likelihood": dist.Laplace,
    }
    model = pp.GrowthStages(**SETTINGS, parts=parts).fit(subset, steps=10)
    posterior = model.posterior(subset, draws=4, var_names=["base_temperature", "stage_path"]).posterior
    assert_allclose(posterior["base_temperature"], 1, atol=0.05)
    assert not torch.allclose(model.pair.network.weight.float(), network.weight)
    model.save(tmp_path / "model.nc")
    loaded = pp.load(tmp_path / "model.nc", parts=parts)
    xr.testing.assert_identical(loaded.predict(subset, draws=2), model.predict(subset, draws=2))
