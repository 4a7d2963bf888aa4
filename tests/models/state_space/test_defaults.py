"""`StateSpace` with default settings, on simulated growth, new seasons and mistyped data."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.special import expit

import plantppl as pp

SEED = 0


def build_dataset(start_dates, name_prefix="plot", **columns):
    """Return daily series from arrays that broadcast to (series, day); `start_dates` may be one date."""
    arrays = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))
    series_count, day_count = next(iter(arrays.values())).shape
    dates = np.resize(np.array(start_dates, "datetime64[D]"), series_count)[:, None] + np.arange(day_count)
    names = np.repeat([f"{name_prefix}{index:03}" for index in range(series_count)], day_count)
    table = pd.DataFrame({name: values.ravel() for name, values in arrays.items()})
    return pp.read_series(table.assign(series=names, time=dates.ravel()), series="series", time="time")


def compute_rmse(estimate, truth):
    return float(np.sqrt(np.mean((np.asarray(estimate) - truth) ** 2)))


def compute_coverage(result, target, values):
    """Return the fraction of the finite `values` that lie inside the interval of `target`."""
    is_inside = (result[f"{target}_lower"].values <= values) & (values <= result[f"{target}_upper"].values)
    return float(is_inside[np.isfinite(values)].mean())


def smooth_exponentially(values, half_life):
    decay = 0.5 ** (1 / half_life)
    return lfilter([1 - decay], [1, -decay], values)


# Extrapolation to ages before the first label


def simulate_biomass():
    """Return 24 plants with daily leaf area and weekly biomass from day 21, and the true biomass."""
    rng, day = np.random.default_rng(SEED), np.arange(57)
    size, rate = rng.lognormal(0, [[[0.2]], [[0.05]]], (2, 24, 1))
    truth = 300 * size * expit((rate * day - 36) / 8)
    leaf_area = 20 * truth * rng.lognormal(0, 0.05, truth.shape)
    is_harvested = (day >= 21) & (day % 7 == 0)
    biomass = np.where(is_harvested, truth * rng.lognormal(0, 0.08, truth.shape), np.nan)
    return build_dataset("2024-04-01", biomass=biomass, leaf_area=leaf_area), truth


@pytest.fixture(scope="module")
def default_biomass_result():
    data, truth = simulate_biomass()
    return pp.StateSpace("biomass", "leaf_area").fit(data, seed=SEED).predict(data), truth


def test_biomass_estimate_before_first_harvest(default_biomass_result):
    """Harvests start on day 21. Expected: week-1 biomass within 10 of the true 4.9."""
    result, truth = default_biomass_result
    estimate, expected = result["biomass"].values[:, :7].mean(), truth[:, :7].mean()
    assert abs(estimate - expected) < 10, f"week-1 biomass is {estimate:.1f}, expected {expected:.1f}"


def test_biomass_lower_bounds_are_not_negative(default_biomass_result):
    """Expected: no negative biomass_lower under the default likelihood."""
    result, _ = default_biomass_result
    negative_fraction = 1 - (result["biomass_lower"].values >= 0).mean()
    assert negative_fraction == 0, f"{negative_fraction:.0%} of biomass_lower is negative"


def test_positive_likelihood_covers_biomass_before_first_harvest():
    """Expected: the 90% interval covers at least 75% of the true week-1 biomass."""
    data, truth = simulate_biomass()
    result = pp.StateSpace("biomass", "leaf_area", likelihood="positive").fit(data, seed=SEED).predict(data)
    coverage = compute_coverage(result.isel(step=slice(7)), "biomass", truth[:, :7])
    assert coverage >= 0.75, f"the 90% interval covers {coverage:.0%} of week-1 biomass"


# A new season, wrong units and outliers


def simulate_brix(year, brix_offset=0.0, label_count=144):
    """Return 16 beds over 60 days with `label_count` labels at random cells, and the true Brix."""
    rng, day = np.random.default_rng([SEED, year]), np.arange(60)
    irrigation = np.linspace(0.55, 1.25, 16)[:, None] * rng.lognormal(0, 0.25, (16, 9))[:, day // 7]
    stress = smooth_exponentially(expit(5 * (0.9 - irrigation * rng.lognormal(0, 0.15, (16, 1)))), 2)
    stem = 8.5 + 3.2 * (1 - np.exp(-day / 28)) - 1.3 * stress + rng.normal(0, 0.05, stress.shape)
    truth = 5 + brix_offset + 1.2 * expit((day - 35) / 8) + 4 * smooth_exponentially(stress, 12)
    truth += rng.normal(0, 0.15, (16, 1))
    is_labeled = rng.permutation(truth.size).reshape(truth.shape) < label_count
    brix = np.where(is_labeled, truth + rng.normal(0, 0.25, truth.shape), np.nan)
    return build_dataset(f"{year}-03-01", f"bed{year}_", brix=brix, stem=stem, irrigation=irrigation), truth


def fit_brix_model(data):
    return pp.StateSpace("brix", "stem", "irrigation").fit(data, seed=SEED)


@pytest.fixture(scope="module")
def brix_model():
    return fit_brix_model(simulate_brix(2023)[0])


def test_new_season_labels_calibrate_sd(brix_model):
    """Expected: 45 labels in a new season reduce brix_sd on days 30 to 59 to under 0.33 (a refit gives 0.21)."""
    data, truth = simulate_brix(2024, label_count=45)
    result = brix_model.predict(data).isel(step=slice(30, None))
    sd, rmse = float(result["brix_sd"].mean()), compute_rmse(result["brix"], truth[:, 30:])
    assert rmse / 2 < sd < 0.33, f"mean brix_sd is {sd:.2f} at RMSE {rmse:.2f}"


def test_new_season_labels_correct_season_offset(brix_model):
    """A new season is 1 Brix higher and has 45 labels. Expected: absolute bias under 0.25."""
    data, truth = simulate_brix(2024, brix_offset=1.0, label_count=45)
    bias = (brix_model.predict(data)["brix"].values - truth)[:, 30:].mean()
    assert abs(bias) < 0.25, f"the bias over days 30 to 59 is {bias:.2f}"


def test_other_trial_in_batch_changes_nothing(brix_model):
    data, _ = simulate_brix(2024, label_count=45)
    other, _ = simulate_brix(2025, brix_offset=1.0, label_count=45)
    result = brix_model.predict(xr.concat([other, data], "series")).sel(series=data["series"])
    xr.testing.assert_allclose(result, brix_model.predict(data))


@pytest.mark.parametrize(
    ("column", "factor", "shift"),
    [("stem", 0.1, 0), ("irrigation", 1000, 0), ("irrigation", 0.1, 0), ("brix", 10, 0), ("stem", 1.8, 32)],
)
def test_predict_rejects_column_in_other_units(brix_model, column, factor, shift):
    data, truth = simulate_brix(2024)
    assert compute_rmse(brix_model.predict(data)["brix"], truth) < 0.6
    with pytest.raises(pp.InputError, match=f"'{column}' ranges from .* units of training"):
        brix_model.predict(data.assign({column: data[column] * factor + shift}))


def test_zero_training_label_is_listed_and_does_not_widen_intervals(brix_model):
    data, _ = simulate_brix(2023)
    corrupted = data.copy(deep=True)
    series, step = np.argwhere(np.isfinite(data["brix"].values))[72]
    corrupted["brix"][series, step] = 0.0
    with pytest.warns(UserWarning, match=f"brix = 0 in '{data['series'].values[series]}'"):
        model = fit_brix_model(corrupted)
    results = model.predict(data), brix_model.predict(data)
    width, expected = (float((result["brix_upper"] - result["brix_lower"]).mean()) for result in results)
    assert width == pytest.approx(expected, rel=0.15)
    assert model.list_outliers(data).empty
    assert model.list_outliers(corrupted).to_numpy().tolist() == [
        ["brix", data["series"].values[series], data["time"].values[series, step], 0.0]
    ]


def test_outlier_label_at_predict_does_not_move_estimate(brix_model):
    data, truth = simulate_brix(2023)
    data["brix"][4, 50] = truth[4, 50] + 10
    with pytest.warns(UserWarning, match="Excluded 1 label"):
        assert float(brix_model.predict(data)["brix"][4, 50]) == pytest.approx(truth[4, 50], abs=0.6)


def test_labels_update_level_in_sensor_gap():
    data, truth = simulate_biomass()
    model = pp.StateSpace("biomass", "leaf_area").fit(data, seed=SEED)
    with_gap = data.assign(leaf_area=data["leaf_area"].where(data["step"] < 3))
    labeled, unlabeled = (
        model.predict(input_data).sel(component="leaf_area").isel(step=49)
        for input_data in (with_gap, with_gap.drop_vars("biomass"))
    )
    errors = labeled["state"] - 20 * truth[:, 49]
    assert compute_rmse(errors, 0) < 0.8 * compute_rmse(unlabeled["state"], 20 * truth[:, 49])
    assert (labeled["state_sd"] < unlabeled["state_sd"]).all()
    assert (abs(errors) < 2 * labeled["state_sd"]).mean() > 0.8


@pytest.mark.parametrize("likelihood", ["normal", "positive", "student"])
def test_dense_trait_with_zeros_and_no_sensor(likelihood):
    data, truth = simulate_biomass()
    area = data["leaf_area"].where(data["step"] > 2, 0.0)
    data = data.assign(leaf_area=area).isel(series=slice(8))
    result = pp.StateSpace("leaf_area", likelihood=likelihood).fit(data, steps=60).predict(data, smooth=True)
    assert (result["leaf_area_lower"] >= 0).all() and np.isfinite(result["leaf_area_upper"]).all()
    assert abs(result["leaf_area"] / (20 * truth[:8]) - 1)[:, 20:].mean() < 0.05


# Interactions and forecasts


def test_genotype_by_watering_interaction():
    """16 genotypes x 2 waterings with a crossover interaction, predicted for unlabeled plants.
    Expected: cell RMSE under twice that of the cell means (2.2)."""
    rng = np.random.default_rng(SEED)
    genotype, watering = np.divmod(np.arange(32), 2)
    crossover = rng.permutation(np.resize([-20.0, 20.0], 16))[genotype] * (2 * watering - 1)
    truth = 100 + rng.normal(0, 10, 16)[genotype] + 15 * watering + crossover
    factors = {
        "genotype": np.array([f"G{index:02}" for index in genotype])[:, None],
        "watering": np.array(["dry", "wet"])[watering, None],
    }
    biomass = np.full((4 * 32, 10), np.nan)
    biomass[:, -1] = np.tile(truth, 4) + rng.normal(0, 5, 4 * 32)
    replicated = {name: np.tile(values, (4, 1)) for name, values in factors.items()}
    data = build_dataset("2024-04-01", biomass=biomass, **replicated)
    model = pp.StateSpace("biomass", drivers=list(factors)).fit(data, seed=SEED)
    unlabeled = data.isel(series=slice(32)).drop_vars("biomass")
    unlabeled = unlabeled.assign_coords(series=[f"new{index:02}" for index in range(32)])
    rmse = compute_rmse(model.predict(unlabeled)["biomass"][:, -1], truth)
    baseline = compute_rmse(biomass[:, -1].reshape(4, 32).mean(0), truth)
    assert rmse < 2 * baseline, f"cell RMSE is {rmse:.1f}; that of the cell means is {baseline:.1f}"


def test_forecast_coverage_past_training_ages():
    """30-day forecasts after 25 training days, in 6 seasons. Expected: coverage near 90%."""
    drivers, coverages = ["irrigation", "vpd", "radiation"], []
    for seed in range(6):  # fixed seeds: coverage varies widely between seasons
        data = pp.simulate.greenhouse(beds=8, trusses=1, days=55, seed=seed)
        training, future = data.isel(step=slice(25)), data.isel(step=slice(25, None))
        model = pp.StateSpace("brix", "stem", drivers).fit(training, seed=seed)
        result = model.forecast(training, future[drivers]).isel(step=slice(-30, None))
        coverages.append(compute_coverage(result, "brix", future["brix"].values))
    assert np.mean(coverages) >= 0.8, f"the 90% interval covers {np.mean(coverages):.0%} of future labels"
