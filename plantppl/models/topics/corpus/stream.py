"""Any number of cubes as a stream of row chunks, in an order that is independent of the order of the cubes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from plantppl.errors import InputError
from plantppl.models.topics.corpus.bands import BandResampler
from plantppl.models.topics.corpus.cubes import BLOCK_SIZE, Cube
from plantppl.models.topics.corpus.labels import LabelEncoder

ROW_CHUNK_PIXELS = 512
MIN_SAMPLED_CHUNKS = 32
MAX_SAMPLED_VALUES = 2**25


class ResamplerFactory(Protocol):
    """A `BandSelection`, or a `TopicPredictor`, whose resamplers also correct the illuminant."""

    def build_resampler(self, cube: Cube) -> BandResampler: ...


class RowChunk(NamedTuple):
    """Consecutive rows of a cube: the unit of reading. It is picklable, so another process can read it."""

    cube: Cube
    rows: slice
    resampler: BandResampler

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only `rows` of the cube."""
        cropped_cube = Cube(self.cube.array[self.rows])
        return RowChunk, (cropped_cube, slice(0, self.row_count), self.resampler)

    @property
    def row_count(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def pixel_count(self) -> int:
        """The number of pixels inside the mask."""
        if self.cube.mask is None:
            return self.row_count * self.cube.shape[1]
        return int(self.cube.mask[self.rows].sum())

    def read_spectra(self, *, fill_dead_bands: bool = True) -> np.ndarray:
        """Return the spectra (pixel, band) inside the mask, on the model's bands."""
        resample = self.resampler if fill_dead_bands else self.resampler.interpolate
        return self._apply_mask(resample(self.cube.read_rows(self.rows)))

    def encode_labels(self, labels: LabelEncoder | None) -> np.ndarray:
        """Return the class code of each pixel inside the mask, or -1 where it is unlabeled."""
        if labels is None:
            return np.full(self.pixel_count, -1)
        return self._apply_mask(labels.encode(self.cube, self.rows))

    def compute_block_ids(self) -> np.ndarray:
        """Return the ID of each pixel's co-occurrence block. Each row of a table is a separate block."""
        row, column = np.indices((self.row_count, self.cube.shape[1]))
        block_ids = (
            row // BLOCK_SIZE * self.cube.shape[1] + column // BLOCK_SIZE if self.cube.is_image else row
        )
        return self._apply_mask(block_ids.ravel())

    def _apply_mask(self, values: np.ndarray) -> np.ndarray:
        return values if self.cube.mask is None else values[self.cube.mask[self.rows].ravel()]


@dataclass(frozen=True)
class SpectraSample:
    """Spectra (pixel, band), with each pixel's co-occurrence block ID and class code (-1 if unlabeled)."""

    spectra: np.ndarray
    block_ids: np.ndarray
    codes: np.ndarray

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(self.spectra[index], self.block_ids[index], self.codes[index])

    def __len__(self) -> int:
        return len(self.spectra)

    def select_finite(self) -> Self:
        """Return the pixels that are finite in every band, or raise `InputError` if there are none."""
        is_finite = np.isfinite(self.spectra).all(1)
        if not is_finite.any():
            raise InputError(
                "No pixel inside the mask has a finite value in every band. Check the mask and the NaNs."
            )
        return self if is_finite.all() else self[is_finite]


class Corpus:
    """The row chunks that have pixels inside the mask, shuffled by `seed`.

    Attributes:
        chunk_sizes: The number of pixels inside the mask, for each of `chunks`.
        pixel_count: Their sum.
        valid_fraction: The fraction of the pixels that had any finite band, in the last call of `sample`.
    """

    valid_fraction: float

    def __init__(
        self,
        cubes: Sequence[Cube],
        resampler_factory: ResamplerFactory,
        seed: int = 0,
        labels: LabelEncoder | None = None,
    ) -> None:
        self.labels = labels
        self.rng = np.random.default_rng(seed)
        self.has_only_images = all(cube.is_image for cube in cubes)
        chunks = []
        for cube in sorted(cubes, key=compute_sort_key) if len(cubes) > 1 else cubes:
            source = cube if cube.is_image else _shuffle_rows(cube)
            resampler = resampler_factory.build_resampler(cube)
            chunks += [RowChunk(source, rows, resampler) for rows in source.split_rows(ROW_CHUNK_PIXELS)]
        sizes = np.array([chunk.pixel_count for chunk in chunks])
        order = self.rng.permutation(np.flatnonzero(sizes))
        if not len(order):
            raise InputError("The mask leaves no pixel. It must be true, or nonzero, on the plant.")
        self.chunks = [chunks[index] for index in order]
        self.chunk_sizes = sizes[order]
        self.pixel_count = int(self.chunk_sizes.sum())

    def sample(self, min_pixels: int, *, fill_dead_bands: bool = True) -> SpectraSample:
        """Read entire chunks until they hold `min_pixels` pixels with any finite band, and return those."""
        samples = []
        valid_count = first_block_id = value_count = 0
        for index, chunk in enumerate(self.chunks):
            if valid_count >= min_pixels and (
                index >= MIN_SAMPLED_CHUNKS or value_count > MAX_SAMPLED_VALUES
            ):
                break
            spectra = chunk.read_spectra(fill_dead_bands=fill_dead_bands)
            block_ids = first_block_id + chunk.compute_block_ids()
            sample = SpectraSample(spectra, block_ids, chunk.encode_labels(self.labels))
            is_valid = np.isfinite(spectra).any(1)
            samples.append(sample if is_valid.all() else sample[is_valid])
            valid_count += int(is_valid.sum())
            first_block_id = block_ids.max() + 1
            value_count += samples[-1].spectra.size
        self.valid_fraction = valid_count / self.chunk_sizes[: len(samples)].sum()
        return _concatenate_samples(samples)

    def sample_labeled(self, labels: LabelEncoder, pixels_per_class: int) -> tuple[SpectraSample, np.ndarray]:
        """Sample up to about `pixels_per_class` pixels of each class.

        Returns:
            The sample, and its weights (pixel,): the number of labeled pixels that each one represents.
        """
        class_count = len(labels.classes)
        counts = np.array(
            [
                np.bincount(chunk.encode_labels(labels) + 1, minlength=class_count + 1)[1:]
                for chunk in self.chunks
            ]
        )
        # Limit the chunks per class, so that the cost of reading does not grow with the data.
        is_selected = ((counts > 0) & ((counts > 0).cumsum(0) <= 4 * MIN_SAMPLED_CHUNKS)).any(1)
        # The appended 0 is for the code -1.
        probabilities = np.append(np.minimum(pixels_per_class / counts[is_selected].sum(0).clip(1), 1), 0)
        samples = []
        for index in np.flatnonzero(is_selected):
            chunk = self.chunks[index]
            sample = SpectraSample(
                chunk.read_spectra(), chunk.compute_block_ids(), chunk.encode_labels(labels)
            )
            samples.append(sample[self.rng.random(len(sample)) < probabilities[sample.codes]])
        if not samples:
            raise InputError(
                f"No pixel with a label in '{labels.coordinate}' is inside the mask. Check the mask."
            )
        sample = _concatenate_samples(samples).select_finite()
        class_weights = counts.sum(0) / np.bincount(sample.codes, minlength=class_count).clip(1)
        return sample, class_weights[sample.codes]


def _concatenate_samples(samples: Sequence[SpectraSample]) -> SpectraSample:
    return SpectraSample(
        np.concatenate([sample.spectra for sample in samples]),
        np.concatenate([sample.block_ids for sample in samples]),
        np.concatenate([sample.codes for sample in samples]),
    )


def compute_sort_key(cube: Cube) -> tuple[float, ...]:
    """Return a key that depends on the shape and contents of `cube`, and needs only a small read."""
    middle_row = cube.shape[0] // 2
    values = cube.read_rows(slice(middle_row, middle_row + 1) if cube.is_image else slice(0, 1024))
    return (*cube.shape, float(values[np.isfinite(values)].sum(dtype=float)))


def _shuffle_rows(table: Cube) -> Cube:
    """Return the rows in a random order that is independent of the input order. Skip a large or lazy table."""
    if table.array.size > MAX_SAMPLED_VALUES or table.array.chunks:
        return table
    array = table.array.compute()
    order = np.argsort(array.values.sum(1, dtype=float), kind="stable")
    return Cube(array[order[np.random.default_rng(0).permutation(len(order))]])
