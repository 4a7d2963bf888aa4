import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr

import plantppl as pp
from plantppl.infer import checkpoint
from plantppl.io.archive import read_archive
from plantppl.io.lazy import create_lazy_rows


@pytest.fixture
def checkpoint_options(tmp_path, monkeypatch):
    """Return options for a fit that does not delete its checkpoint."""
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "discard", lambda self: None)
    return {"checkpoint": tmp_path / "checkpoint.nc", "steps": 2, "window": 2}


@pytest.mark.parametrize("variable_name", ["image", "scribbles"])
def test_checkpoint_rejects_changed_pixels(checkpoint_options, variable_name):
    model = pp.Segmentation(["soil", "plant"], {"plant_fraction": pp.measures.Fraction("plant")})
    data = pp.simulate.rosette(plants=2, days=2, size=16)
    data["scribbles"] = data["true_mask"].clip(max=1)
    model.fit(data, **checkpoint_options).fit(data.copy(deep=True), **checkpoint_options)
    data[variable_name].values[-1] = data[variable_name].values[-1, ..., ::-1].copy()
    with pytest.raises(pp.InputError, match="other data"):
        model.fit(data, **checkpoint_options)


def test_fingerprint_subsamples_cubes_and_hashes_full_masks(monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_HASHED_VALUES", 600)
    values = np.random.default_rng(0).random((3, 50, 4, 10))
    mask = np.ones((50, 4), bool)
    row_counts = []

    def compute_digest():
        def build_lazy_cube(array):
            rows = create_lazy_rows(
                lambda start, stop: row_counts.append(stop - start) or array[start:stop], array.shape, float
            )
            return xr.DataArray(xr.Variable(("y", "x", "band"), rows), {"mask": (("y", "x"), mask)})

        return checkpoint.compute_fingerprint([build_lazy_cube(array) for array in values])

    initial_digest = compute_digest()
    assert sum(row_counts) == 15 and compute_digest() == initial_digest
    values[1] += 1
    changed_digest = compute_digest()
    mask[1, 2] = False
    assert len({initial_digest, changed_digest, compute_digest()}) == 3


def test_fingerprint_hashes_object_arrays_by_value():
    def compute_digest(stage_number):
        stages = np.array([f"stage {stage_number}", None, np.nan], object)
        return checkpoint.compute_fingerprint(xr.Dataset({"stage": ("step", stages)}))

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)


def test_interrupted_fit_resumes_to_identical_result(family, tmp_path, monkeypatch):
    model, data, options = family
    path = tmp_path / "checkpoint"
    original_save = checkpoint.Checkpoint.save_if_due
    saved_steps = []
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)

    def save_and_interrupt_once(self, losses):
        original_save(self, losses)
        saved_steps.append(len(losses))
        if len(saved_steps) == 1:
            raise KeyboardInterrupt

    uninterrupted, interrupted = model.clone().fit(data, **options), model.clone()
    monkeypatch.setattr(checkpoint.Checkpoint, "save_if_due", save_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(data, checkpoint=path, **options)
    assert not interrupted.fitted
    with pytest.raises(pp.InputError, match="other data, settings or seed"):
        interrupted.fit(data, checkpoint=path, seed=1, **options)
    interrupted.fit(data, checkpoint=path, **options)
    assert saved_steps[1] > saved_steps[0] and not path.exists()
    xr.testing.assert_identical(interrupted.predict(data), uninterrupted.predict(data))


def test_checkpoint_rejects_changed_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "discard", lambda self: None)
    model, data = pp.GrowthStages("stage", temperature="temp"), pp.simulate.field(years=2, plots=4)
    model.fit(data, checkpoint=tmp_path / "checkpoint.nc", steps=2)
    data["stage"].values[[0, 1]] = data["stage"].values[[1, 0]]  # the scaling is unchanged
    with pytest.raises(pp.InputError, match="other data"):
        model.fit(data, checkpoint=tmp_path / "checkpoint.nc", steps=2)


def test_killed_fit_resumes_to_identical_result(tmp_path):
    script = (
        "import plantppl as pp; from plantppl.infer import checkpoint; checkpoint.SAVE_INTERVAL_SECONDS = 0;"
        "data = pp.simulate.greenhouse(beds=2, days=20);"
        "pp.StateSpace('brix').fit(data, steps=100, plateaus=99, checkpoint='checkpoint.nc')"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as process:
        while not (tmp_path / "checkpoint.nc").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert read_archive(tmp_path / "checkpoint.nc", "checkpoint")[1]["loss"].size < 100
    data = pp.simulate.greenhouse(beds=2, days=20)
    resumed, uninterrupted = (
        pp.StateSpace("brix").fit(data, steps=100, plateaus=99, checkpoint=path).history.loss
        for path in (tmp_path / "checkpoint.nc", None)
    )
    np.testing.assert_array_equal(resumed, uninterrupted)
