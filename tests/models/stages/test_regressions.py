"""Regression tests of GrowthStages under default settings. `CASE_SEED` changes the simulated data."""

import os

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import plantppl as pp

SEED = int(os.environ.get("CASE_SEED", "0"))
CEREAL_THRESHOLDS = {"tillering": 110, "elongation": 300, "heading": 580, "ripening": 900}  # degree days


def build_dataset(start_dates, name_prefix="plot", **columns):
    """Return daily series from arrays that broadcast to (series, day); `start_dates` may be one date."""
    arrays = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))
    series_count, day_count = next(iter(arrays.values())).shape
    dates = np.resize(np.array(start_dates, "datetime64[D]"), series_count)[:, None] + np.arange(day_count)
    names = np.repeat([f"{name_prefix}{index:03}" for index in range(series_count)], day_count)
    table = pd.DataFrame({name: values.ravel() for name, values in arrays.items()})
    return pp.read_series(table.assign(series=names, time=dates.ravel()), series="series", time="time")


def simulate_stages(years, thresholds, stage_names, day_count=160):
    """Return 8 plots a year, rated every 5 days, and the true onset days (series, stage after the first).

    `thresholds` maps each cultivar to the degree days above 5 C at which the stages begin.
    """
    rng, day = np.random.default_rng([SEED, *years]), np.arange(day_count)
    weather = 11 - 11 * np.cos(2 * np.pi * (day + 55) / 365) + rng.normal(0, 1, (len(years), 1))
    temp = np.repeat(weather + lfilter([1.9], [1, -0.8], rng.normal(size=weather.shape)), 8, axis=0)
    cultivar = np.resize(list(thresholds), len(temp))
    required = np.array([thresholds[name] for name in cultivar]) * rng.lognormal(0, 0.03, (len(temp), 1))
    has_begun = np.maximum(temp - 5, 0).cumsum(1)[..., None] >= required[:, None]
    is_rated = (day + rng.integers(5, size=(len(temp), 1))) % 5 == 0
    stage = np.where(is_rated, np.array(stage_names, object)[has_begun.sum(-1)], None)
    start_dates = np.repeat([f"{year}-03-16" for year in years], 8)
    data = build_dataset(start_dates, f"plot{years[0]}_", stage=stage, temp=temp, cultivar=cultivar[:, None])
    return data, has_begun.argmax(1)


def simulate_cereal(years):
    return simulate_stages(years, {"A": list(CEREAL_THRESHOLDS.values())}, ["seedling", *CEREAL_THRESHOLDS])[
        0
    ]


def predict_onset_days(model, data):
    """Return the onsets (series, stage after the first) in days from the start, given no ratings."""
    onsets = model.predict(data.drop_vars("stage"))["onset"].values
    return (onsets[:, 1:] - data["time"].values[:, :1]) / np.timedelta64(1, "D")


@pytest.fixture(scope="module")
def cereal_model():
    return pp.GrowthStages("stage", temperature="temp").fit(
        simulate_cereal(range(2020, 2023)), seed=SEED, steps=80
    )


def test_cultivar_effect_differs_between_stages():
    """Cultivar B has later budburst and earlier bloom than A.
    Expected: B - A within 4 days of (16.6, -13.4).
    """
    thresholds = {"A": [100, 800], "B": [230, 600]}
    data, onset_days = simulate_stages(range(2018, 2023), thresholds, ["dormant", "budburst", "bloom"])
    model = pp.GrowthStages("stage", temperature="temp", drivers="cultivar").fit(data, seed=SEED)
    difference, expected = (
        (days[1::2] - days[::2]).mean(0) for days in (predict_onset_days(model, data), onset_days)
    )
    assert (abs(difference - expected) < 4).all(), (
        f"B - A at (budburst, bloom) is {difference.round(1)} days, expected {expected.round(1)}"
    )


def test_temperature_outlier_does_not_move_onsets(cereal_model):
    data = simulate_cereal([2023])
    expected = predict_onset_days(cereal_model, data)
    data["temp"][:, 20] = 85.0
    with pytest.warns(UserWarning, match="such as 85"):
        assert abs(predict_onset_days(cereal_model, data) - expected).max() <= 2


def test_temperature_outlier_is_excluded_from_training():
    data = simulate_cereal([2023])
    data["temp"][:, 20] = 85.0
    with pytest.warns(UserWarning, match="such as 85"):
        model = pp.GrowthStages("stage", temperature="temp").prepare(data)
    assert model.encoding.weather_columns[0].high < 40


@pytest.mark.parametrize(("slope", "intercept", "unit"), [(1.8, 32, "°F"), (1, 273.15, "K")])
def test_other_temperature_unit_is_rejected(cereal_model, slope, intercept, unit):
    data = simulate_cereal([2023]).isel(step=slice(30))
    with pytest.raises(pp.InputError, match=f"appears to be in {unit}"):
        cereal_model.predict(data.assign(temp=data["temp"] * slope + intercept))


@pytest.mark.parametrize("misspelling", ["headng", "haeding", "headingg"])
def test_misspelled_rating_is_rejected(misspelling):
    data = simulate_cereal([2021])
    data["stage"][tuple(np.argwhere(data["stage"].values == "heading")[2])] = misspelling
    with pytest.raises(pp.InputError, match=f"'{misspelling}'.*'heading'"):
        pp.GrowthStages("stage", temperature="temp").prepare(data)


@pytest.mark.parametrize("names", [("leaf 2", "leaf 3"), ("stage II", "stage III"), ("unripe", "ripe")])
def test_rare_stage_with_similar_name_is_kept(names):
    data = build_dataset("2024-04-01", stage=np.array([[names[0]] * 9 + [names[1]]], object))
    assert pp.GrowthStages("stage").prepare(data).stages == list(names)


def test_blank_rating_is_missing():
    data = simulate_cereal([2021])
    blank_data = data.assign(stage=data["stage"].fillna(""))
    model = pp.GrowthStages("stage", temperature="temp").prepare(blank_data)
    assert model.stages == ["seedling", *CEREAL_THRESHOLDS]
    assert (model.batch(blank_data).ratings == model.batch(data).ratings).all()
