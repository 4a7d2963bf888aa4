import numpy as np
import pytest
import xarray as xr

import plantppl as pp


def add_plant_masks(cubes):
    return [cube.assign_coords(mask=cube["labels"] > 0) for cube in cubes]


@pytest.fixture(scope="session")
def training_cubes():
    return add_plant_masks(pp.simulate.leaves(leaves=4, days=(5, 11), size=(32, 64), bands=40, seed=0))


@pytest.fixture(scope="session")
def held_out_cubes():
    return add_plant_masks(pp.simulate.leaves(leaves=4, days=(3, 7, 11), size=(32, 64), bands=40, seed=1))


@pytest.fixture(scope="session")
def fitted_model(training_cubes):
    """A model that the session shares, so no test may modify it."""
    return pp.SpectralTopics().fit(training_cubes)


@pytest.fixture
def table():
    """Noisy spectra of three shapes, with the class of each row in the coordinate `kind`."""
    kind = np.arange(120) % 3
    wavelength = np.linspace(400, 1000, 24)
    shapes = 0.4 + 0.25 * np.sin(np.linspace(0, 5, 24) + 2 * np.arange(3)[:, None])
    values = shapes[kind] + np.random.default_rng(0).normal(0, 0.02, (120, 24))
    coords = {
        "kind": ("sample", np.array(["healthy", "rust", "mildew"])[kind]),
        "wavelength": ("band", wavelength),
    }
    return xr.DataArray(values.astype(np.float32), coords, ("sample", "band"))
