"""Hyperspectral cubes of leaves on which lesions spread, with ground-truth lesion masks."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import gaussian_filter

from plantppl.io.spectral.wavelengths import build_wavelength_coordinate
from plantppl.simulate.scenes import check_min_integers, sample_smooth_noise

STAGE_START_AGES = {"chlorotic": 0.0, "necrotic": 2.0, "sporulating": 5.5}  # days

# Tissue properties by the days since symptoms appeared. Chlorophyll starts to fall one day earlier.
LESION_AGES = (-1.0, -0.1, 0.1, 1.0, 2.0, 3.0, 5.0, 7.0)
RELATIVE_CHLOROPHYLL = (1.0, 0.9, 0.5, 0.33, 0.2, 0.1, 0.05, 0.03)  # relative to healthy tissue
RELATIVE_WATER = (1.0, 1.0, 0.95, 0.9, 0.75, 0.5, 0.3, 0.2)
BROWN_PIGMENT = (0.0, 0.0, 0.05, 0.15, 0.7, 1.6, 2.2, 2.4)  # PROSPECT's `cbrown`
MYCELIUM_COVER = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.05, 0.45)  # the fraction of the surface that is gray

GREENNESS_GRID = (0.6, 0.8, 1.0, 1.4)  # healthy chlorophyll relative to the leaf's mean
PROSPECT_WAVELENGTHS = np.arange(400, 2501)  # nm
LENS_BLUR_SIGMA = 0.4  # pixels


def leaves(
    *,
    leaves: int = 4,
    days: Sequence[float] = (2, 5, 8, 11),
    size: tuple[int, int] = (48, 96),
    bands: int = 60,
    noise: float = 0.01,
    seed: int = 0,
) -> list[xr.DataArray]:
    """Simulate an inoculation experiment, with one hyperspectral cube per leaf and day.

    Every fourth leaf is a control. On the others, lesions appear from the third day and spread: a chlorotic
    margin around a necrotic center, which later sporulates. Spectra come from the PROSPECT-D leaf model.
    Leaves differ in pigments and structure, have paler veins, and lie on soil under uneven illumination.

    Args:
        leaves: The number of leaves.
        days: The days after inoculation on which each leaf is imaged.
        size: The (y, x) size of a cube in pixels, each at least 8.
        bands: The number of bands, evenly spaced from 400 to 1000 nm.
        noise: The standard deviation of the reflectance noise at 700 nm. It doubles at both ends of the range.
        seed: The random seed.

    Returns:
        Reflectance cubes (y, x, band) as from `read_cubes`, ordered by `leaf` and then `day`. The coordinate
            `labels` is the ground truth: 0 background, 1 healthy, 2 lesion. `true_stage` splits the lesions by
            stage, and `true_severity` is their fraction of the leaf.

    Raises:
        InputError: `leaves` or `bands` is not a positive integer, or `size` is below 8.
    """
    check_min_integers(1, leaves=leaves, bands=bands)
    check_min_integers(8, size=size)
    wavelength = np.linspace(400, 1000, bands).round(6)
    return [
        cube.assign_coords(leaf=f"leaf{index + 1:02}")
        for index in range(leaves)
        for cube in _simulate_leaf(
            np.random.default_rng([seed, index]), index % 4 != 3, days, size, wavelength, noise
        )
    ]


def _simulate_leaf(
    rng: np.random.Generator,
    is_inoculated: bool,
    days: Sequence[float],
    size: tuple[int, int],
    wavelength: np.ndarray,
    noise: float,
) -> list[xr.DataArray]:
    """Return the cubes of one leaf, one for each of `days`."""
    from prosail import spectral_lib

    blade, veins = _sample_leaf_shape(rng, size)
    greenness = 1 + 0.08 * sample_smooth_noise(rng, size, min(size) / 10) - 0.18 * veins
    greenness = greenness.clip(GREENNESS_GRID[0], GREENNESS_GRID[-1])[blade]
    interpolate_reflectance = _build_reflectance_model(rng, wavelength)
    onset_day = _sample_onset_days(rng, blade) if is_inoculated else np.full(size, np.inf)
    soil = 0.35 * np.interp(wavelength, PROSPECT_WAVELENGTHS, spectral_lib.soil.rsoil1)
    background = np.exp(0.15 * sample_smooth_noise(rng, size, 1.0))[..., None] * soil
    # A silicon detector is less sensitive at both ends of the range.
    noise_by_band = noise * (1 + ((wavelength - 700) / 300) ** 4)

    cubes = []
    for day in days:
        age = day - onset_day
        scene = background.copy()
        scene[blade] = interpolate_reflectance((age[blade].clip(LESION_AGES[0], LESION_AGES[-1]), greenness))
        illumination = np.exp(0.03 * rng.normal() + 0.07 * sample_smooth_noise(rng, size, min(size) / 4))
        scene = gaussian_filter(scene * illumination[..., None], LENS_BLUR_SIGMA, axes=(0, 1))
        scene += noise_by_band * rng.normal(size=scene.shape)
        stage = blade * (1 + np.digitize(age, list(STAGE_START_AGES.values())))
        coords = {
            "labels": _to_label_variable(stage.clip(0, 2), ["healthy", "lesion"]),
            "true_stage": _to_label_variable(stage, ["healthy", *STAGE_START_AGES]),
            "true_severity": (stage[blade] > 1).mean(),
            "day": day,
            "treatment": "inoculated" if is_inoculated else "control",
            **build_wavelength_coordinate(wavelength, np.arange(len(wavelength))),
        }
        cubes.append(xr.DataArray(scene.astype(np.float32), coords, ("y", "x", "band"), "reflectance"))
    return cubes


def _to_label_variable(labels: np.ndarray, names: list[str]) -> xr.Variable:
    attrs = {"class_values": np.arange(1, len(names) + 1), "class_names": ", ".join(names)}
    return xr.Variable(("y", "x"), labels.astype(np.uint8), attrs)


def _sample_leaf_shape(rng: np.random.Generator, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the boolean mask of the blade, and the vein fraction of each pixel."""
    lateral, axial = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    lateral = abs(lateral - rng.uniform(-0.15, 0.15) * (axial**2 - 0.5))
    blade = lateral < rng.uniform(0.7, 0.85) * (1 - (axial / 0.94) ** 2) * (1 - 0.2 * axial)
    side_veins = 0.6 * np.cos(9 * (axial - 0.5 * lateral)) ** 16
    return blade, np.maximum(np.exp(-((lateral / 0.04) ** 2)), side_veins)


def _sample_onset_days(rng: np.random.Generator, blade: np.ndarray) -> np.ndarray:
    """Return the day of each pixel's first symptoms, as fronts spread from a few infection sites."""
    y, x = np.indices(blade.shape) / np.sqrt(blade.size)
    slowness = np.exp(0.15 * sample_smooth_noise(rng, blade.shape, min(blade.shape) / 20))
    speed = 0.017 * np.exp(0.2 * rng.normal())  # image widths per day
    arrival_days = [
        rng.uniform(2.2, 5) + slowness * np.hypot(y - y.flat[site], 0.75 * (x - x.flat[site])) / speed
        for site in rng.choice(np.flatnonzero(blade), rng.integers(3, 8))
    ]
    return np.min(arrival_days, axis=0)


def _build_reflectance_model(rng: np.random.Generator, wavelength: np.ndarray) -> RegularGridInterpolator:
    """Sample the traits of one leaf, and return its reflectance as a function of (lesion age, greenness)."""
    from prosail import run_prospect

    layers, chlorophyll, water, dry_matter = [1.5, 42, 0.012, 0.005] * np.exp(0.08 * rng.normal(size=4))
    table = np.empty((len(LESION_AGES), len(GREENNESS_GRID), len(wavelength)))
    for age_index, greenness_index in np.ndindex(table.shape[:2]):
        healthy_chlorophyll = chlorophyll * GREENNESS_GRID[greenness_index]
        _, reflectance, _ = run_prospect(
            n=layers + 0.4 * (1 - RELATIVE_WATER[age_index]),  # drying cells scatter more
            cab=healthy_chlorophyll * RELATIVE_CHLOROPHYLL[age_index],
            # Carotenoids degrade more slowly than chlorophyll.
            car=healthy_chlorophyll / 5 * np.sqrt(RELATIVE_CHLOROPHYLL[age_index]),
            cbrown=BROWN_PIGMENT[age_index],
            cw=water * RELATIVE_WATER[age_index],
            cm=dry_matter,
        )
        tissue = np.interp(wavelength, PROSPECT_WAVELENGTHS, reflectance)
        table[age_index, greenness_index] = tissue + MYCELIUM_COVER[age_index] * (0.42 - tissue)
    return RegularGridInterpolator((LESION_AGES, GREENNESS_GRID), table)
