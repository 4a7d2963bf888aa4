import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import norm

import plantppl as pp

START = np.datetime64("2024-04-01", "ns")
DAY = np.timedelta64(1, "D")


def build_series(days, **columns):
    """Return series on (series, time), `days` after `START`."""
    variables = {name: (("series", "time"), values, {"units": "g"}) for name, values in columns.items()}
    names = [f"plant{index}" for index in range(len(columns["size"]))]
    return xr.Dataset(variables, {"series": names, "time": START + days * DAY})


def compute_traits_of_draws(model, days, curves, **options):
    """Return the traits of one series for which `model.sample` returns `curves` (step, draw)."""
    samples = xr.Dataset({"brix": (("series", "step", "draw"), curves[None], {"units": "g"})})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pp.StateSpace, "sample", lambda *_, **__: samples)
        data = build_series(days, size=curves[None, :, 0])
        return pp.compute_growth_traits(model, data, draws=curves.shape[1], **options).squeeze()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(rate=st.floats(0.08, 0.16), midpoint=st.integers(12, 18), step_days=st.sampled_from([1, 2]))
def test_traits_match_logistic_curve(model, rate, midpoint, step_days):
    days, midpoint = np.arange(0, 61, step_days), 2 * midpoint
    capacities = norm.ppf((np.arange(200) + 0.5) / 200, 300, 20)
    shape = expit(rate * (days - midpoint))
    traits = compute_traits_of_draws(model, days, shape[:, None] * capacities, interval=0.8)
    area = np.diff(np.logaddexp(0, rate * (days[[0, -1]] - midpoint))).item() / rate
    for suffix, level in (("", 0.5), ("_lower", 0.1), ("_upper", 0.9)):
        capacity = norm.ppf(level, 300, 20)
        assert traits["max_growth_rate" + suffix].item() == pytest.approx(capacity * rate / 4, rel=0.02)
        assert traits["final_size" + suffix].item() == pytest.approx(capacity * shape[-1], rel=0.002)
        assert traits["area_under_curve" + suffix].item() == pytest.approx(capacity * area, rel=0.002)
        assert traits["max_growth_date" + suffix] == START + midpoint * DAY
    assert traits["relative_growth_rate"].item() == pytest.approx(np.log(shape[-1] / shape[0]) / 60)
    assert traits["max_growth_rate"].attrs["units"] == "g/d"


def test_traits_match_gompertz_and_exponential_curves(model):
    days = np.arange(81)
    gompertz = compute_traits_of_draws(
        model, days, 50 * np.exp(-np.exp(-0.1 * (days[:, None] - 30))), window=11
    )
    assert gompertz["max_growth_rate"].item() == pytest.approx(50 * 0.1 / np.e, rel=0.005)
    assert gompertz["max_growth_date"] == START + 30 * DAY

    curve = np.where(days < 15, 0, 2 * np.exp(0.05 * days))[:, None]
    assert compute_traits_of_draws(model, days, curve)["relative_growth_rate"].item() == pytest.approx(0.05)
    period = compute_traits_of_draws(model, days, curve, during=("2024-04-21", "2024-05-31"))
    assert period["max_growth_rate"].item() == pytest.approx(0.1 * np.exp(3), rel=0.005)
    assert period["area_under_curve"].item() == pytest.approx(40 * (np.exp(3) - np.exp(1)), rel=0.001)
    assert compute_traits_of_draws(model, days, -curve)["relative_growth_rate"].isnull()


def test_fitted_model_recovers_traits_of_simulated_plants():
    rng, days = np.random.default_rng(0), np.arange(57)
    capacity, midpoint = 300 * rng.lognormal(0, 0.2, (12, 1)), rng.uniform(24, 34, (12, 1))
    truth = capacity * expit((days - midpoint) / 8)
    size = np.where(days % 7 == 0, truth * rng.lognormal(0, 0.05, truth.shape), np.nan)
    data = build_series(days, size=size, area=20 * truth * rng.lognormal(0, 0.02, truth.shape))
    data = data.assign(genotype=("series", list("ABC" * 4)))
    traits = pp.compute_growth_traits(pp.StateSpace("size", "area").fit(data), data, draws=50)
    assert abs(traits["max_growth_rate"] / (capacity[:, 0] / 32) - 1).mean() < 0.15
    assert abs((traits["max_growth_date"] - START) / DAY - midpoint[:, 0]).mean() < 4
    assert abs(traits["area_under_curve"] / np.trapezoid(truth) - 1).mean() < 0.04
    assert list(pp.to_table(traits)["genotype"]) == list("ABC" * 4)


def test_short_series_has_missing_traits(model, so_far):
    is_present = so_far["step"] < xr.DataArray([40, 30, 4, 40], dims="series")
    ragged = so_far.assign_coords(time=so_far["time"].where(is_present))
    traits = pp.compute_growth_traits(model, ragged, draws=5)
    assert traits["max_growth_date"].isnull().values.tolist() == [False, False, True, False]
    assert traits["final_size"][1] == model.sample(ragged, draws=5)["brix"][1, 29].median()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 3}, "at least 5"),
        ({"target": "acid"}, "no target 'acid'"),
        ({"during": "2017-09-01"}, "a first and a last"),
        ({"during": ("2001-01-01", "2001-02-01")}, "no series has"),
        ({"draws": 0}, "whole number"),
    ],
)
def test_growth_traits_reject_invalid_options(model, so_far, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.compute_growth_traits(model, so_far, **options)
