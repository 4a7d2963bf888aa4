import pickle
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import plantppl as pp
from plantppl.simulate import leaves, rosette, volume


@pytest.fixture(scope="module")
def cubes():
    return leaves()


def test_lesions_grow_only_on_inoculated_leaves(cubes):
    for start in range(0, len(cubes), 4):
        leaf_cubes = cubes[start : start + 4]
        stages = np.stack([cube.true_stage.values for cube in leaf_cubes]).astype(int)
        assert (np.diff(stages, axis=0) >= 0).all()
        severity = [cube.true_severity.item() for cube in leaf_cubes]
        assert_allclose(severity, [(cube.labels == 2).sum() / (cube.labels > 0).sum() for cube in leaf_cubes])
        assert severity[0] == 0
        assert severity[-1] == 0 if leaf_cubes[0].treatment == "control" else 0.1 < severity[-1] < 0.7
    assert [cube.treatment.item() for cube in cubes[::4]] == ["inoculated"] * 3 + ["control"]


def test_ndvi_decreases_with_lesion_stage(cubes):
    means = cubes[3].swap_dims(band="wavelength").groupby("true_stage").mean()
    green, red, infrared = means.interp(wavelength=[550, 675, 800]).transpose("wavelength", ...).values
    soil, healthy, chlorotic, necrotic, sporulating = (infrared - red) / (infrared + red)
    assert healthy > 0.8 > chlorotic > necrotic > sporulating > soil
    assert green[2] > 1.2 * green[1]


def test_noise_has_requested_sd_and_preserves_labels():
    clean, noisy = (leaves(leaves=1, days=[8], bands=3, noise=noise)[0] for noise in (0, 0.05))
    assert (noisy - clean)[..., 1].std() == pytest.approx(0.05, rel=0.05)
    assert_array_equal(clean.labels, noisy.labels)


def test_simulated_data_round_trips_through_readers(cubes, tmp_path):
    cubes[3].to_netcdf(tmp_path / "cube.nc")
    xr.testing.assert_equal(pp.read_cube(tmp_path / "cube.nc"), cubes[3])
    for name, frames in (("rosette", rosette(plants=2, days=2)), ("volume", volume(steps=2))):
        frames.to_netcdf(tmp_path / f"{name}.nc")
        xr.testing.assert_equal(pp.read_frames(tmp_path / f"{name}.nc"), frames.drop_vars("true_mask"))


def test_rosettes_grow_and_measurements_match_masks():
    frames = rosette()
    plant, lesion = (mask.mean(["y", "x"]) for mask in (frames.true_mask > 0, frames.true_mask == 2))
    assert_allclose(frames.plant_fraction, plant, rtol=0.08)
    assert_allclose(frames.lesion_fraction, lesion, rtol=0.08)
    assert_allclose(frames.area, plant * 48**2 * frames.pixel_area, rtol=0.08)
    assert (np.diff(plant.values.reshape(6, 10)) > 0).all()
    assert (lesion.values.reshape(6, 10)[:, -1] > 0).tolist() == [True, True, False] * 2
    red, green, blue = frames.image.transpose("channel", ...)
    assert ((green > 1.3 * red) == (frames.true_mask == 1)).mean() > 0.97


def test_observed_slices_match_full_volume():
    observed, full_volume = volume(steps=9), volume(steps=9, whole=True)
    xr.testing.assert_equal(full_volume.isel(frame=full_volume.seen).drop_vars("seen"), observed)
    fractions = full_volume.true_mask.values.reshape(18, 8, -1).mean(-1)
    assert_allclose(observed.cavity_fraction, fractions.mean(1), rtol=0.05)
    assert_allclose(full_volume.slice_fraction, fractions.ravel(), rtol=0.05)
    assert sorted(observed.z.values[:8]) == list(range(8))
    assert observed.cavity_fraction[8] > observed.cavity_fraction[0]


def test_cavity_contrast_is_independent_of_seed():
    def compute_contrast(frames):
        inside, outside = (
            frames.image.where(frames.true_mask == index).mean(["frame", "y", "x"]) for index in (1, 0)
        )
        return (inside - outside).values

    assert_allclose(compute_contrast(volume(seed=1)), compute_contrast(volume(seed=2)), atol=0.03)
    assert (abs(compute_contrast(volume())) > 0.08).all()


def test_large_volume_is_lazy():
    tracemalloc.start()
    frames = volume(series=1, steps=100, size=(193, 501), channels=69)
    image = pickle.loads(pickle.dumps(frames)).image[99].values
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < frames.image.nbytes / 10
    assert_array_equal(image, frames.image[99])


@pytest.mark.parametrize(
    "simulate_images",
    [
        lambda seed: leaves(leaves=1, days=[9], seed=seed)[0],
        lambda seed: rosette(plants=1, seed=seed).image,
        lambda seed: volume(seed=seed).image,
    ],
)
def test_seed_determines_output(simulate_images):
    assert simulate_images(1).equals(simulate_images(1))
    assert not simulate_images(1).equals(simulate_images(2))


def test_invalid_size_error_names_argument():
    with pytest.raises(pp.InputError, match="plants"):
        rosette(plants=0)
    with pytest.raises(pp.InputError, match="size"):
        leaves(size=(2, 50))


def test_reflectance_is_finite_for_extreme_leaves_and_days():
    assert all(np.isfinite(cube).all() for cube in leaves(leaves=12, days=[0, 30], bands=3))
