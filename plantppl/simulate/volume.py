"""A changing volume that is observed one slice at a time, with ground-truth masks."""

from functools import partial

import numpy as np
import xarray as xr

from plantppl.io.lazy import create_lazy_frames
from plantppl.simulate.scenes import check_min_integers, sample_smooth_noise

CLASSES = ["tissue", "cavity"]


def volume(
    *,
    series: int = 2,
    steps: int = 16,
    depth: int = 8,
    size: tuple[int, int] = (32, 48),
    channels: int = 4,
    noise: float = 0.1,
    seed: int = 0,
    whole: bool = False,
) -> xr.Dataset:
    """Simulate tissue in which cavities grow and move, with one observed slice `z` at each time.

    `image` and `true_mask` are rendered lazily, when they are indexed. So
    `volume(series=1, steps=100, size=(193, 501), channels=69)` takes little memory.

    Args:
        series: The number of volumes.
        steps: The number of times.
        depth: The number of slices in a volume.
        size: The (y, x) size of a slice in pixels, each at least 8.
        channels: The number of image channels.
        noise: The standard deviation of the pixel noise. Tissue has values of 0.4 to 0.6.
        seed: The random seed. The spectra of the classes do not depend on it.
        whole: Return every slice at every time, with the same values. The variable `seen` then marks the
            slices that `whole=False` returns.

    Returns:
        Frames as from `read_frames`. `image` is (frame, channel, y, x), and `true_mask` (frame, y, x) indexes
            the attribute `classes`. `cavity_fraction` is measured on the whole volume and `slice_fraction` on
            the slice, both with a relative error of 1%.

    Raises:
        InputError: A count is not a positive integer, or `size` is below 8.
    """
    check_min_integers(1, series=series, steps=steps, depth=depth, channels=channels)
    check_min_integers(8, size=size)
    spectra = _generate_spectra(channels)
    specimens = [_Specimen((seed, index), steps, (depth, *size), spectra, noise) for index in range(series)]
    series_indices, times, z_values = np.indices((series, steps, depth)).reshape(3, -1)
    is_observed = z_values == np.array([specimen.observed_z for specimen in specimens])[series_indices, times]
    if not whole:
        series_indices, times, z_values = (
            column[is_observed] for column in (series_indices, times, z_values)
        )
    frame_count = len(times)
    slices = [
        (specimens[index], step, z) for index, step, z in zip(series_indices, times, z_values, strict=True)
    ]
    image = create_lazy_frames(partial(_render_image, slices), (frame_count, channels, *size), np.float32)
    true_mask = create_lazy_frames(partial(_render_mask, slices), (frame_count, *size), np.int8)
    variables = {
        "image": (("frame", "channel", "y", "x"), image),
        "true_mask": (("frame", "y", "x"), true_mask),
        "cavity_fraction": ("frame", [specimen.volume_fraction[step] for specimen, step, _ in slices]),
        "slice_fraction": ("frame", [specimen.slice_fraction[step, z] for specimen, step, z in slices]),
    }
    series_names = [f"sample{index + 1:02}" for index in series_indices]
    coords = {
        "series": series_names,
        "time": times,
        "z": z_values,
        "file": [
            f"{name}_t{step:03}_z{z:03}.tif"
            for name, step, z in zip(series_names, times, z_values, strict=True)
        ],
        "height": np.full(frame_count, size[0]),
        "width": np.full(frame_count, size[1]),
    }
    frames = xr.Dataset(
        variables, {name: ("frame", values) for name, values in coords.items()}, {"classes": CLASSES}
    )
    return frames.assign(seen=("frame", is_observed)) if whole else frames


def _generate_spectra(channel_count: int) -> np.ndarray:
    """Return the spectra of tissue, cavity contrast and texture: (3, channel, 1, 1)."""
    rng = np.random.default_rng(0)  # fixed, so that a model fitted on one seed applies to another
    tissue = rng.uniform(0.4, 0.6, channel_count)
    contrast = rng.choice([-1, 1], channel_count) * rng.uniform(0.1, 0.3, channel_count)
    texture = 0.04 * rng.normal(size=channel_count)
    return np.array([tissue, contrast, texture], np.float32)[..., None, None]


class _Specimen:
    """One volume. Its cavities are where a rotating mixture of two random fields exceeds a falling threshold."""

    def __init__(
        self,
        seed: tuple[int, int],
        step_count: int,
        shape: tuple[int, int, int],
        spectra: np.ndarray,
        noise: float,
    ) -> None:
        self.seed, self.spectra, self.noise = seed, spectra, noise
        rng = np.random.default_rng([*seed, 1])
        depth = shape[0]
        sigma = min(shape[1:]) / 10
        self.fields = [sample_smooth_noise(rng, shape, (1.5, sigma, sigma)) for _ in range(2)]
        self.texture = sample_smooth_noise(rng, shape, (1.0, sigma / 3, sigma / 3))
        growth = np.cumsum(rng.gamma(2.0, size=step_count))
        self.thresholds = rng.uniform(1.1, 1.5) - rng.uniform(0.7, 1.2) * growth / growth[-1]
        self.angles = np.linspace(0, 0.6, step_count)
        sweeps = [rng.permutation(depth) for _ in range(0, step_count, depth)]
        self.observed_z = np.concatenate(sweeps)[:step_count]
        fractions = np.array(
            [self.compute_cavity_mask(step, slice(None)).mean((1, 2)) for step in range(step_count)]
        )
        self.volume_fraction = fractions.mean(1) * np.exp(0.01 * rng.normal(size=step_count))
        self.slice_fraction = (fractions * np.exp(0.01 * rng.normal(size=fractions.shape))).clip(0, 1)

    def compute_cavity_mask(self, step: int, z: int | slice) -> np.ndarray:
        cosine, sine = np.array([np.cos(self.angles[step]), np.sin(self.angles[step])], np.float32)
        return cosine * self.fields[0][z] + sine * self.fields[1][z] > np.float32(self.thresholds[step])


def _render_mask(slices: list[tuple[_Specimen, int, int]], frame: int) -> np.ndarray:
    specimen, step, z = slices[frame]
    return specimen.compute_cavity_mask(step, z).astype(np.int8)


def _render_image(slices: list[tuple[_Specimen, int, int]], frame: int) -> np.ndarray:
    specimen, step, z = slices[frame]
    tissue, contrast, texture = specimen.spectra
    is_cavity = specimen.compute_cavity_mask(step, z)
    rng = np.random.default_rng([*specimen.seed, 2, step, z])
    image = rng.standard_normal((len(tissue), *is_cavity.shape), np.float32)
    image *= specimen.noise
    image += tissue + contrast * is_cavity + texture * specimen.texture[z]
    return image
