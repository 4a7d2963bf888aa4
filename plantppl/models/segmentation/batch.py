"""Training data: a fixed sample of pixels from each measured image, collected in one pass over the files."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from plantppl.errors import InputError
from plantppl.models.segmentation.features import FeatureExtractor, ProjectedFrame
from plantppl.models.segmentation.frames import (
    FrameCollection,
    FramePosition,
    compute_volume_measurements,
    iter_positions,
    iter_volumes,
)
from plantppl.models.subsets import select_evenly_spaced
from plantppl.ops.pixels import sample_pixels_by_color
from plantppl.ops.slices import SliceCovariance, SlicePairs

ENSEMBLE_SIZE = 3
PIXELS_PER_SAMPLE = 1024
BACKBONE_SUBSAMPLES = 4  # with its many features, one fixed sample of pixels would be overfitted
MAX_SAMPLES = 1024
MAX_FEATURE_VALUES = 2**27  # over all samples: 512 MiB
MIN_COUNT_TO_HOLD_OUT = 6  # a measurement with fewer values trains every ensemble member
HISTORY_FRAMES = 12  # older frames have a negligible weight in the moving average
INVERSE_GOLDEN_RATIO = 0.6180339887  # its multiples modulo 1 are a low-discrepancy sequence


@dataclass(frozen=True)
class SegmentationBatch:
    """Pixel samples, each from one image, one volume or the scribbles of one image.

    Attributes:
        features: Shape (sample, pixel, feature).
        previous_features: The features of the same pixels in the previous frame; None outside a sequence.
        weights: The number of image pixels that each pixel represents, (sample, pixel).
        previous_weight: The weight of the previous frame, (sample, pixel).
        scribbles: One-hot labels (sample, class, pixel), zero in the other samples; None if there are none.
        values: The relative measurements, (sample, measurement); NaN where missing.
        track: The track of each sample, negative for a volume.
        time: The time of each sample, in time steps.
        fold: The ensemble member for which each sample is held out, or -1.
        frame: The frame of each sample, or the first frame of its volume.
        image_shape: (y, x), if each sample is a full image.
        slice_pairs: The statistics of neighboring slices; None unless the frames are volumes.
    """

    features: Tensor
    previous_features: Tensor | None
    weights: Tensor
    previous_weight: Tensor
    scribbles: Tensor | None
    values: Tensor
    track: Tensor
    time: Tensor
    fold: Tensor
    frame: Tensor
    image_shape: tuple[int, ...] | None = None
    slice_pairs: SlicePairs | None = None

    @property
    def normalized_weights(self) -> Tensor:
        """`weights`, scaled to sum to 1 in each sample."""
        return self.weights / self.weights.sum(-1, keepdim=True).clamp(min=1e-6)

    @property
    def is_measured(self) -> Tensor:
        """Whether each sample has at least one measurement."""
        return ~self.values.isnan().all(-1)

    @property
    def training_mask(self) -> Tensor:
        """Whether a member trains on the measurements of a sample, (member, sample)."""
        members = torch.arange(ENSEMBLE_SIZE, device=self.fold.device)[:, None]
        return (self.fold != members) & self.is_measured

    def shift_features(self, offset: Tensor) -> Self:
        """Return a copy with `offset` added to `features` and `previous_features`."""
        previous_features = None if self.previous_features is None else self.previous_features + offset
        return replace(self, features=self.features + offset, previous_features=previous_features)

    def select_pixels(self, offset: int, stride: int) -> Self:
        """Return every `stride`th pixel from `offset`: again a systematic sample, with the same total weight."""
        pixels = slice(offset, None, stride)
        weights = self.weights[:, pixels]
        # A sample with fewer pixels than `stride`, such as a scribbled dot, may have none left.
        total_ratio = self.weights.sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(min=1e-6)
        return replace(
            self,
            features=self.features[:, pixels],
            previous_features=None if self.previous_features is None else self.previous_features[:, pixels],
            weights=weights * total_ratio,
            previous_weight=self.previous_weight[:, pixels],
            scribbles=None if self.scribbles is None else self.scribbles[..., pixels],
        )

    def select_samples(self, indices: np.ndarray) -> Self:
        """Return the samples at `indices`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors: dict[str, Any] = {
            name: value[indices] for name, value in values.items() if torch.is_tensor(value)
        }
        return replace(self, **tensors)


class PixelSample(NamedTuple):
    """One sample of a `SegmentationBatch`. `tensors` holds its features and weights by field name."""

    position: FramePosition
    values: np.ndarray
    tensors: dict[str, Tensor]
    scribbles: Tensor | None = None


class PixelSampler:
    """Builds a `SegmentationBatch`. Memory holds one image and a bounded number of samples."""

    def __init__(
        self, frames: FrameCollection, extractor: FeatureExtractor, class_count: int, full_images: bool
    ) -> None:
        self.frames = frames
        self.extractor = extractor
        self.class_count = class_count
        self.image_shape = frames.image_shape if full_images else None
        sample_size = PIXELS_PER_SAMPLE * (1 if extractor.backbone is None else BACKBONE_SUBSAMPLES)
        self.pixel_count = int(np.prod(self.image_shape)) if self.image_shape else sample_size
        values_per_pixel = extractor.feature_count * (2 if extractor.is_sequence else 1)
        self.max_samples = min(MAX_SAMPLES, MAX_FEATURE_VALUES // (self.pixel_count * values_per_pixel))
        min_samples = 2 * MIN_COUNT_TO_HOLD_OUT
        if self.max_samples < min_samples:
            max_pixels = MAX_FEATURE_VALUES // (values_per_pixel * min_samples)
            raise InputError(
                "measurements has a custom function, so training keeps full images in memory. The images have "
                f"{self.pixel_count:,} pixels and the maximum is {max_pixels:,}. Resize them, or use a measure "
                "from plantppl.measures."
            )

    def build_batch(
        self,
        positions: pd.DataFrame,
        values: np.ndarray,
        is_volume_measure: np.ndarray,
        covariance: SliceCovariance | None,
        slices: np.ndarray | None,
    ) -> SegmentationBatch:
        """Sample the measured images, the scribbles and the measured volumes.

        Args:
            positions: From `build_normalized_positions`.
            values: The relative measurements, (frame, measurement).
            is_volume_measure: Whether each measurement was taken on a whole volume.
            covariance: The covariance between slices; None unless the frames are volumes.
            slices: The z of every slice in z steps, or None for those that each series lists.
        """
        frame_values = np.where(is_volume_measure, np.nan, values)
        is_measured = ~np.isnan(frame_values[positions.index]).all(1)
        measured_frames = subsample_items(positions.index[is_measured], self.max_samples)
        scribbled_frames = subsample_items(
            [
                frame
                for frame in positions.index
                if self.frames.read_scribbles(frame, self.class_count) is not None
            ],
            self.max_samples // 2,
        )
        sources = [
            self._sample_images(positions, frame_values, set(measured_frames)),
            self._sample_scribbles(positions, set(scribbled_frames), values.shape[1]),
        ]
        capacity = len(measured_frames) + len(scribbled_frames)
        if is_volume_measure.any() and covariance is not None:
            volume_values = np.where(is_volume_measure, values, np.nan)
            sources.append(self._sample_volumes(positions, volume_values, covariance, slices))
            capacity += min(positions.groupby(["series", "time"]).ngroups, self.max_samples)
        return self._collate_samples(itertools.chain(*sources), capacity)

    def _collate_samples(self, source: Iterable[PixelSample], capacity: int) -> SegmentationBatch:
        """Stack at most `capacity` samples."""
        buffers: dict[str, Tensor] = {}
        samples = []
        # Each sample moves into the preallocated buffers as it arrives, so that none is in memory twice.
        for index, sample in enumerate(source):
            for name, tensor in sample.tensors.items():
                if name not in buffers:
                    buffers[name] = tensor.new_empty((capacity, *tensor.shape))
                buffers[name][index] = tensor
            samples.append(sample._replace(tensors={}))
        if not samples:
            raise InputError("No image has a measurement or scribbles, so there is no training data.")
        tensors = {name: buffer[: len(samples)] for name, buffer in buffers.items()}

        weights = tensors["weights"]
        positions = pd.DataFrame([sample.position for sample in samples])
        values = np.array([sample.values for sample in samples])
        scribbles = None
        if any(sample.scribbles is not None for sample in samples):
            unlabeled = weights.new_zeros(self.class_count, self.pixel_count)
            scribbles = torch.stack(
                [unlabeled if sample.scribbles is None else sample.scribbles for sample in samples]
            )
        return SegmentationBatch(
            features=tensors["features"],
            previous_features=tensors.get("previous_features"),
            weights=weights,
            previous_weight=tensors["previous_weight"],
            scribbles=scribbles,
            values=torch.tensor(values).to(weights),
            track=torch.tensor(positions["track"].to_numpy(), device=weights.device),
            time=torch.tensor(positions["time"].to_numpy(), device=weights.device),
            fold=torch.tensor(_assign_folds(positions["series"].to_numpy(), values), device=weights.device),
            frame=torch.tensor(positions["frame"].to_numpy(), device=weights.device),
            image_shape=self.image_shape,
        )

    def _iter_target_frames(self, positions: pd.DataFrame, targets: set[int]) -> Iterator[ProjectedFrame]:
        """Yield the frames in `targets`, after reading the earlier frames that their features depend on."""
        required = select_with_history(positions, targets, self.extractor.is_sequence)
        projected_frames = self.extractor.iter_projected_frames(self.frames, required)
        return (projected for projected in projected_frames if projected.position.frame in targets)

    def _sample_images(
        self, positions: pd.DataFrame, values: np.ndarray, targets: set[int]
    ) -> Iterator[PixelSample]:
        for projected in self._iter_target_frames(positions, targets):
            if self.image_shape:
                pixels = torch.arange(self.pixel_count, device=self.extractor.device)
                weights = projected.current.is_valid.flatten().float()
            else:
                pixels, weights = projected.current.sample_pixels(self.pixel_count)
            tensors = self._extract_tensors(projected, pixels, weights)
            yield PixelSample(projected.position, values[projected.position.frame], tensors)

    def _sample_scribbles(
        self, positions: pd.DataFrame, targets: set[int], measurement_count: int
    ) -> Iterator[PixelSample]:
        for projected in self._iter_target_frames(positions, targets):
            scribbles = self.frames.read_scribbles(projected.position.frame, self.class_count)
            labels = torch.as_tensor(scribbles, device=self.extractor.device).flatten()
            if (is_labeled := (labels >= 0) & projected.current.is_valid.flatten()).any():
                # Stratify by the label and the first two color components.
                strata = torch.cat([labels[None] - 3.0, projected.current.maps[:2].flatten(1)])
                pixels, weights = sample_pixels_by_color(strata, is_labeled, self.pixel_count)
                one_hot = torch.nn.functional.one_hot(labels[pixels].clamp(min=0), self.class_count).T.float()
                tensors = self._extract_tensors(projected, pixels, weights)
                yield PixelSample(projected.position, np.full(measurement_count, np.nan), tensors, one_hot)

    def _sample_volumes(
        self,
        positions: pd.DataFrame,
        values: np.ndarray,
        covariance: SliceCovariance,
        slices: np.ndarray | None,
    ) -> Iterator[PixelSample]:
        """Yield a sample for each measured volume, from the slices of its series up to its time."""
        volumes = list(iter_volumes(positions, slices))
        volume_values = [compute_volume_measurements(rows, values) for rows, _ in volumes]
        measured = [index for index, value in enumerate(volume_values) if not np.isnan(value).all()]
        targets = set(subsample_items(measured, self.max_samples))
        latest_by_z: dict[float, PixelSample] = {}
        current_series = None
        for index, (rows, z_values) in enumerate(volumes):
            first = next(iter_positions(rows))
            if first.series != current_series:
                current_series, latest_by_z = first.series, {}
            for sample in self._sample_images(rows, values, set(rows.index)):
                latest_by_z[sample.position.z] = sample
            if latest_by_z and index in targets:
                tensors = self._merge_slices(list(latest_by_z.values()), z_values, first.time, covariance)
                yield PixelSample(first._replace(track=-1 - first.series), volume_values[index], tensors)

    def _merge_slices(
        self, samples: Sequence[PixelSample], z_values: np.ndarray, time: float, covariance: SliceCovariance
    ) -> dict[str, Tensor]:
        """Spread the pixels over `z_values`, and take each from the sample most correlated with its z."""
        observed = torch.tensor([(sample.position.z, sample.position.time) for sample in samples])
        targets = torch.tensor([(z, time) for z in z_values]).to(observed)
        nearest = covariance.compute_correlation_matrix(observed, targets)[0].argmax(0)
        pixels = torch.arange(self.pixel_count, device=self.extractor.device)
        sources = nearest.to(pixels.device)[(pixels * INVERSE_GOLDEN_RATIO % 1 * len(z_values)).long()]
        features, weights = (
            torch.stack([sample.tensors[name] for sample in samples])[sources, pixels]
            for name in ("features", "weights")
        )
        voxel_count = torch.stack([samples[index].tensors["weights"].sum() for index in nearest]).sum()
        return {
            "features": features,
            "weights": weights * voxel_count / weights.sum(),
            "previous_weight": samples[0].tensors["previous_weight"],
        }

    def _extract_tensors(
        self, projected: ProjectedFrame, pixels: Tensor, weights: Tensor
    ) -> dict[str, Tensor]:
        _, current, previous = projected
        features = self.extractor.extract_features(current, pixels)
        tensors = {"features": features, "weights": weights, "previous_weight": torch.zeros_like(weights)}
        if previous is not None:
            tensors["previous_weight"] = current.previous_weight * previous.is_valid.flatten()[pixels]
            tensors["previous_features"] = self.extractor.extract_features(previous, pixels)
        elif self.extractor.is_sequence:
            tensors["previous_features"] = features
        return tensors


def select_with_history(positions: pd.DataFrame, targets: Collection[int], is_sequence: bool) -> pd.DataFrame:
    """Return the rows of the frames `targets` and, in a sequence, of the frames shortly before each."""
    is_target = pd.Series(positions.index.isin(targets), positions.index).groupby(positions["track"])
    leads = range(HISTORY_FRAMES if is_sequence else 1)
    return positions[np.any([is_target.shift(-lead, fill_value=False) for lead in leads], axis=0)]


def subsample_items(items: Sequence[int] | pd.Index, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced `items`."""
    return [items[index] for index in select_evenly_spaced(len(items), max_count)]


def _assign_folds(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the member for which each sample is held out, or -1.

    Errors are correlated within a series, so whole series are held out if that gives balanced folds.
    """
    is_rare = (~np.isnan(values)).sum(0) < MIN_COUNT_TO_HOLD_OUT
    can_hold_out = ~np.isnan(values).all(1) & np.isnan(values[:, is_rare]).all(1)
    sample_count = can_hold_out.sum()
    series_folds = np.unique(series[can_hold_out], return_inverse=True)[1] % ENSEMBLE_SIZE
    smallest_fold = np.bincount(series_folds, minlength=ENSEMBLE_SIZE).min()
    is_balanced = smallest_fold >= sample_count / (3 * ENSEMBLE_SIZE)
    folds = np.full(len(series), -1)
    folds[can_hold_out] = series_folds if is_balanced else np.arange(sample_count) % ENSEMBLE_SIZE
    return folds
