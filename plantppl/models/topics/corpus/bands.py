"""The model's bands, and the resampling of another camera's spectra onto them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from plantppl.errors import InputError
from plantppl.models.topics.corpus.cubes import Cube

WAVELENGTH_TOLERANCE_NM = 0.01
MAX_GAP_NM = 60.0
MAX_DEAD_BAND_FRACTION = 0.25
MIN_PIXELS_TO_DETECT_DEAD_BANDS = 8


@dataclass(frozen=True, eq=False)
class BandResampler:
    """Linear interpolation of spectra (pixel, band) onto the model's bands.

    Attributes:
        left: For each model band, the index of the input band below it. None if the bands are identical.
        right: The index of the input band above it. None if `left` matches exactly.
        fraction: The position of each model band between `left` (0) and `right` (1).
        gain: The illuminant gain on the model's bands, by which the spectra are divided.
    """

    left: np.ndarray | None = None
    right: np.ndarray | None = None
    fraction: np.ndarray | None = None
    gain: np.ndarray | None = None

    @classmethod
    def from_indices(cls, indices: np.ndarray, band_count: int) -> Self:
        """Return a resampler that selects `indices` from `band_count` input bands."""
        return cls(None if np.array_equal(indices, np.arange(band_count)) else indices)

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        """Interpolate, fill dead bands, and divide by `gain`."""
        spectra = _fill_dead_bands(self.interpolate(spectra))
        return spectra if self.gain is None else spectra / self.gain

    def interpolate(self, spectra: np.ndarray) -> np.ndarray:
        if self.left is None:
            return spectra
        resampled = spectra.take(self.left, axis=1)
        if self.right is not None:
            with np.errstate(invalid="ignore"):
                resampled += self.fraction * (spectra.take(self.right, axis=1) - resampled)
        return resampled


@dataclass(frozen=True, eq=False)
class BandSelection:
    """The bands of the training camera that the model uses.

    Attributes:
        camera_band_count: The number of bands that the training camera records.
        indices: The index of each model band among those.
        wavelengths: The wavelength of each model band in nm, if known.
    """

    camera_band_count: int
    indices: np.ndarray
    wavelengths: np.ndarray | None

    @classmethod
    def from_cubes(cls, cubes: Sequence[Cube]) -> Self:
        """Select the bands of the cube with the fewest, within the wavelength range that all cubes cover."""
        grids = [cube.wavelengths for cube in cubes if cube.wavelengths is not None]
        if not grids:
            band_count = cubes[0].array.shape[-1]
            return cls(band_count, np.arange(band_count), None)
        coarsest = min(grids, key=lambda grid: (len(grid), grid.min(), grid.max()))
        tolerance = _compute_spacing(coarsest) / 2
        low = max(grid.min() for grid in grids) - tolerance
        high = min(grid.max() for grid in grids) + tolerance
        order = np.argsort(coarsest, kind="stable")
        indices = order[(coarsest[order] >= low) & (coarsest[order] <= high)]
        if len(indices) < len(coarsest) / 2:
            raise InputError(
                "The cubes share under half of their wavelengths. Fit a separate model for each camera."
            )
        return cls(len(coarsest), indices, coarsest[indices])

    def select(self, band_mask: np.ndarray) -> Self:
        """Return the subset of the bands where the boolean `band_mask` is true."""
        wavelengths = None if self.wavelengths is None else self.wavelengths[band_mask]
        return type(self)(self.camera_band_count, self.indices[band_mask], wavelengths)

    def build_resampler(self, cube: Cube) -> BandResampler:
        """Return the resampler from the bands of `cube`, or raise `InputError` if they do not cover these."""
        band_count = cube.array.shape[-1]
        if cube.wavelengths is None or self.wavelengths is None:
            if band_count != self.camera_band_count:
                raise InputError(
                    f"{cube.name} has {band_count} bands, and the model {self.camera_band_count}. Resampling "
                    "needs a coordinate 'wavelength' on both this and the training data."
                )
            return BandResampler.from_indices(self.indices, band_count)
        order = np.argsort(cube.wavelengths, kind="stable")
        source, target = cube.wavelengths[order], self.wavelengths
        nearest = abs(source - target[:, None]).argmin(1)
        is_exact = abs(source[nearest] - target) <= WAVELENGTH_TOLERANCE_NM
        if is_exact.all():
            return BandResampler.from_indices(order[nearest], band_count)
        tolerance = max(_compute_spacing(source), _compute_spacing(target)) / 2
        if band_count < 2 or source[0] > target[0] + tolerance or source[-1] < target[-1] - tolerance:
            raise InputError(
                f"{cube.name} covers {source[0]:g} to {source[-1]:g} nm, but the model needs {target[0]:g} to "
                f"{target[-1]:g} nm. Fit a model on the wavelengths that both have."
            )
        right = np.searchsorted(source, target).clip(1, band_count - 1)
        gap = source[right] - source[right - 1]
        is_uncovered = ~is_exact & (gap > max(MAX_GAP_NM, 2 * _compute_spacing(target)))
        if is_uncovered.any():
            raise InputError(
                f"{cube.name} has no bands near {target[is_uncovered][0]:g} nm, which the model needs. "
                "Fit a model on the wavelengths that both have."
            )
        fraction = (target - source[right - 1]) / gap.clip(WAVELENGTH_TOLERANCE_NM)
        return BandResampler(
            left=order[np.where(is_exact, nearest, right - 1)],
            right=order[np.where(is_exact, nearest, right)],
            fraction=fraction.clip(0, 1).astype(np.float32),
        )


def _compute_spacing(wavelengths: np.ndarray) -> float:
    return float(np.median(np.diff(np.sort(wavelengths)))) if len(wavelengths) > 1 else 0.0


def _fill_dead_bands(spectra: np.ndarray) -> np.ndarray:
    """Interpolate the bands that are NaN in every pixel, such as those where the white reference is zero."""
    if np.isfinite(spectra[::32]).any(0).all():
        return spectra
    is_finite = np.isfinite(spectra)
    is_valid_band = is_finite.any(0)
    if (
        is_valid_band.all()
        or is_valid_band.mean() < 1 - MAX_DEAD_BAND_FRACTION
        or is_finite.any(1).sum() < MIN_PIXELS_TO_DETECT_DEAD_BANDS
    ):
        return spectra
    valid_bands = np.flatnonzero(is_valid_band)
    positions = np.interp(np.arange(len(is_valid_band)), valid_bands, np.arange(len(valid_bands)))
    fraction, floor = np.modf(positions)
    left = valid_bands[floor.astype(int)]
    right = valid_bands[np.ceil(floor + fraction).astype(int)]
    return BandResampler(left, right, fraction.astype(np.float32)).interpolate(spectra)
