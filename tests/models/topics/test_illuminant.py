"""A smooth change of illuminant is corrected, and disease is not mistaken for one."""

import copy

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import plantppl as pp
from plantppl.models.topics import illuminant
from plantppl.models.topics.corpus.cubes import Cube

BAND_POSITION = np.linspace(-1, 1, 40, dtype=np.float32)
SMOOTH_GAINS = [
    1 + 0.15 * BAND_POSITION,
    1 - 0.15 * BAND_POSITION,
    1 + 0.3 * BAND_POSITION,
    1 - 0.3 * BAND_POSITION**2,
]


def estimate_gain(model, cube):
    return model.build_predictor().build_resampler(Cube(cube)).gain


@pytest.fixture(scope="module", params=["mask", "no mask"])
def model_and_cubes(request, fitted_model, training_cubes, held_out_cubes):
    if request.param == "mask":
        return fitted_model, held_out_cubes
    training_cubes, held_out_cubes = (
        [cube.drop_vars("mask") for cube in cubes] for cubes in (training_cubes, held_out_cubes)
    )
    return pp.SpectralTopics().fit(training_cubes), held_out_cubes


@settings(max_examples=15)
@given(st.floats(0.2, 0.4), st.sampled_from([-1, 1]), st.floats(-0.1, 0.1), st.floats(0.5, 2))
def test_estimate_recovers_smooth_gain(fitted_model, held_out_cubes, tilt, sign, curvature, brightness):
    truth = brightness * (1 + sign * tilt * BAND_POSITION) * (1 + curvature * BAND_POSITION**2)
    error = np.log(estimate_gain(fitted_model, held_out_cubes[1] * truth) / truth)
    assert error[BAND_POSITION > 0.1].std() < 0.01 and error.std() < 0.06  # a leaf is dark below the red edge


def test_shares_are_robust_to_smooth_illuminant_change(model_and_cubes):
    model, cubes = model_and_cubes
    baseline = model.shares(cubes)["diseased_share"]
    for gain in SMOOTH_GAINS:
        shares = model.shares([cube * gain for cube in cubes])["diseased_share"]
        assert shares.count() == len(cubes) and abs(shares - baseline).max() < 0.03


def test_disease_is_not_corrected_as_illuminant(model_and_cubes):
    model, cubes = model_and_cubes
    late_cubes = pp.simulate.leaves(leaves=2, days=(16, 24, 40), size=(32, 64), bands=40, seed=2)
    if "mask" in cubes[0].coords:
        late_cubes = [cube.assign_coords(mask=cube["labels"] > 0) for cube in late_cubes]
    assert late_cubes[-1]["true_severity"] > 0.9
    assert all(estimate_gain(model, cube) is None for cube in [*cubes, *late_cubes])


def test_tables_and_small_crops_are_not_corrected(fitted_model, held_out_cubes, monkeypatch):
    tilted = held_out_cubes[0] * SMOOTH_GAINS[2]
    inputs = [tilted[10:20, 20:40], tilted.stack(sample=["y", "x"], create_index=False)]
    results = fitted_model.predict(inputs)
    monkeypatch.setattr(illuminant.IlluminantEstimator, "estimate", lambda *_: None)
    uncorrected_results = fitted_model.predict(inputs)
    for first, second in zip(results, uncorrected_results, strict=True):
        xr.testing.assert_identical(first["weight"], second["weight"])


@pytest.mark.parametrize("chunks", [{"y": 10}, {"day": 1, "x": 30}, {"day": 2, "band": 7}])
def test_lazy_prediction_corrects_each_cube_separately(fitted_model, held_out_cubes, chunks):
    cubes = [
        cube * gain
        for cube, gain in zip(held_out_cubes, [SMOOTH_GAINS[0], np.float32(1), SMOOTH_GAINS[1]], strict=False)
    ]
    stacked = xr.concat(cubes, "day", coords="different", compat="equals").transpose("x", "day", ...)
    lazy = fitted_model.predict(stacked.chunk(chunks))["weight"]
    assert lazy.chunks
    expected = [result["weight"] for result in fitted_model.predict(cubes)]
    np.testing.assert_array_equal(lazy.transpose("day", "y", "x", "topic"), expected)
    np.testing.assert_array_equal(fitted_model.predict(cubes[0].chunk(y=7))["weight"], expected[0])


def test_naming_perplexity_and_posterior_correct_illuminant(fitted_model, training_cubes, held_out_cubes):
    tilted = [cube * SMOOTH_GAINS[2] for cube in training_cubes]
    names = [
        copy.deepcopy(fitted_model).name_topics(cubes).fitted_state.classes.topic_class
        for cubes in (training_cubes, tilted)
    ]
    assert np.mean(np.equal(*names)) > 0.9
    baseline = pp.evaluate.perplexity(fitted_model, training_cubes)
    assert pp.evaluate.perplexity(fitted_model, tilted) == pytest.approx(baseline, rel=0.05)
    first, second = (fitted_model.posterior(cubes[1], draws=20) for cubes in (training_cubes, tilted))
    assert abs(first.observed_data["words"] - second.observed_data["words"]).mean() < 0.5
    share = [float(tree.posterior["diseased_share"].mean()) for tree in (first, second)]
    assert share[1] == pytest.approx(share[0], abs=0.05)


def test_real_scene_classes_are_robust_to_tilt(shared_data):
    scene = pp.read_cube(shared_data / "spectra/salinas-a/cube.nc").load()
    is_held_out = np.arange(scene.sizes["y"]) // 5 % 4 == 1
    model = pp.SpectralTopics().fit(scene[~is_held_out])
    baseline, tilted = model.predict([scene[is_held_out], scene[is_held_out] * np.linspace(0.85, 1.15, 204)])
    assert estimate_gain(model, scene[is_held_out]) is None
    assert (baseline["class_map"] == tilted["class_map"]).mean() > 0.97


def test_real_leaf_under_training_illuminant_has_accurate_share(shared_data):
    """The leaf's noise is so low that a gain of 0.3% fits significantly better, and changes the share."""
    leaf = pp.read_cube(shared_data / "spectra/sesame-leaf-spot/cube.nc").load()
    truth = (leaf["labels"] == 2).sum() / (leaf["labels"] > 0).sum()
    assert abs(pp.SpectralTopics().fit(leaf).predict(leaf)["diseased_share"] - truth) < 0.03


@pytest.mark.parametrize("value", [0, 0.3, -0.3, 1e30, np.inf])
def test_estimate_is_robust_to_constant_and_outlier_pixels(fitted_model, held_out_cubes, value):
    cube = held_out_cubes[1] * SMOOTH_GAINS[2]
    expected_gain = estimate_gain(fitted_model, cube)
    cube[:, 30, ::2] = value
    assert np.log(estimate_gain(fitted_model, cube) / expected_gain)[BAND_POSITION > 0.1].std() < 0.01
    assert estimate_gain(fitted_model, cube.copy(data=np.full(cube.shape, value, np.float32))) is None
    assert estimate_gain(fitted_model, cube.assign_coords(mask=cube["mask"] & False)) is None
