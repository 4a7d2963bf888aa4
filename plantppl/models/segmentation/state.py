"""The fitted state of `Segmentation`, and its keys in a model file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

MIN_CELL_SIZE = 0.5


@dataclass(frozen=True)
class _StateSection:
    """A group of fields, each stored under its name or under the `stored_key` in its metadata."""

    @classmethod
    def _get_stored_keys(cls) -> dict[str, str]:
        return {item.name: item.metadata.get("stored_key", item.name) for item in fields(cls)}

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by their stored keys."""
        return {key: getattr(self, name) for name, key in self._get_stored_keys().items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read the fields from `stored`, and ignore its other keys."""
        return cls(**{name: stored[key] for name, key in cls._get_stored_keys().items()})


@dataclass(frozen=True)
class FrameLayout(_StateSection):
    """How the training frames relate to each other.

    Attributes:
        is_volume: Whether the frames are slices of volumes.
        has_time: Whether some series has frames at several times.
        has_dates: Whether the times are dates or durations instead of plain numbers.
        time_step: The median interval between the times of a series; in days if `has_dates`.
        z_step: The median spacing between the z values of a series.
    """

    is_volume: bool = field(metadata={"stored_key": "sliced"})
    has_time: bool = field(metadata={"stored_key": "timed"})
    has_dates: bool = field(metadata={"stored_key": "dated"})
    time_step: float
    z_step: float

    @property
    def is_sequence(self) -> bool:
        """Whether the features of a frame include the earlier frames of its series."""
        return self.has_time and not self.is_volume


@dataclass(frozen=True)
class ColorProjection(_StateSection):
    """The linear map from image channels to whitened principal components and brightness.

    Attributes:
        center: The mean of each channel, (channel,).
        basis: Maps centered channels to the components and, last, brightness: (component + 1, channel).
        offset: `basis @ center`, (component + 1,).
        outlier_threshold: The absolute value beyond which a component is out of distribution, (component,).
        inverse_basis: Maps components back to centered channels, (channel, component).
        residual_variance: The variance of each channel that the components do not explain, (channel,).
    """

    center: np.ndarray = field(metadata={"stored_key": "centre"})
    basis: np.ndarray
    offset: np.ndarray
    outlier_threshold: np.ndarray = field(metadata={"stored_key": "colour_reach"})
    inverse_basis: np.ndarray = field(metadata={"stored_key": "restore"})
    residual_variance: np.ndarray = field(metadata={"stored_key": "lost"})

    @property
    def color_feature_count(self) -> int:
        """The number of leading features that are the components and up to two chromaticities."""
        return len(self.basis) - 1 + min(2, len(self.basis) - 2)


@dataclass(frozen=True)
class FeatureScaling(_StateSection):
    """The standardization of the network's inputs.

    Attributes:
        mean: Shape (feature,).
        sd: Shape (feature,); 1 for a constant feature.
    """

    mean: np.ndarray = field(metadata={"stored_key": "feature_mean"})
    sd: np.ndarray = field(metadata={"stored_key": "feature_sd"})


@dataclass(frozen=True)
class TokenProjection(_StateSection):
    """The backbone, and the linear map from its patch tokens to features.

    Attributes:
        name: Always "dinov2", the only backbone.
        cell_size: The side of a token, in image pixels.
        basis: Maps a token to its half-whitened principal components, (token feature, component).
    """

    name: str = field(metadata={"stored_key": "backbone"})
    cell_size: float
    basis: np.ndarray = field(metadata={"stored_key": "token_basis"})

    def __post_init__(self) -> None:
        if self.name != "dinov2" or not self.cell_size >= MIN_CELL_SIZE:
            raise ValueError(f"there is no backbone '{self.name}' with cell_size {self.cell_size}")


@dataclass(frozen=True)
class SliceStatistics(_StateSection):
    """The parameters for kriging unobserved slices. `plantppl.ops.slices` defines the rings.

    Attributes:
        decorrelation_rates: The four fields of `SliceCovariance`, per `z_step` and `time_step`.
        signal_fraction: The fraction of the power that is not white noise, (component, ring).
        ring_variance: Each ring's contribution to the variance of a pixel, (component, ring).
    """

    decorrelation_rates: np.ndarray = field(metadata={"stored_key": "field"})
    signal_fraction: np.ndarray = field(metadata={"stored_key": "ring_signal"})
    ring_variance: np.ndarray


@dataclass(frozen=True)
class MeasurementScaling(_StateSection):
    """The scale of each measurement. The model works on relative values: measurements over `typical_size`.

    Attributes:
        class_fractions: The class fractions that reproduce the mean measurements, (class,).
        typical_size: The winsorized mean absolute value, (measurement,).
        divisor: Converts the output of a measure to a relative value, (measurement,). It is `typical_size`,
            except that for an `Amount` it is the pixel count at `class_fractions`.
        relative_sd: The standard deviation of the relative values, (measurement,).
        sqrt_sd: The same after `apply_signed_sqrt`, (measurement,).
    """

    class_fractions: np.ndarray = field(metadata={"stored_key": "shares"})
    typical_size: np.ndarray = field(metadata={"stored_key": "typical"})
    divisor: np.ndarray = field(metadata={"stored_key": "unit"})
    relative_sd: np.ndarray = field(metadata={"stored_key": "spread"})
    sqrt_sd: np.ndarray = field(metadata={"stored_key": "root_spread"})


@dataclass(frozen=True)
class SegmentationState:
    """What `Segmentation.prepare` learns from the training data.

    Attributes:
        layout: Whether the frames are independent, sequences or volumes.
        colors: The projection of the channels.
        features: The standardization of the features.
        slices: The kriging parameters; None unless `layout.is_volume`.
        measurements: The scale of each measurement.
        backbone: The projection of the backbone's tokens; None if the features are color and texture alone.
        held_out_r2: The out-of-fold R² of each measurement that had enough values. Training fills it in.
    """

    layout: FrameLayout
    colors: ColorProjection
    features: FeatureScaling
    slices: SliceStatistics | None
    measurements: MeasurementScaling
    backbone: TokenProjection | None = None
    held_out_r2: dict[str, float] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form: one flat dict of JSON values and numpy arrays."""
        stored: dict[str, Any] = {"held_out_r2": self.held_out_r2} if self.held_out_r2 else {}
        for section in (
            self.layout,
            self.colors,
            self.features,
            self.slices,
            self.measurements,
            self.backbone,
        ):
            if section is not None:
                stored |= section.to_dict()
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild the state from the result of `to_dict`."""
        layout = FrameLayout.from_dict(stored)
        return cls(
            layout=layout,
            colors=ColorProjection.from_dict(stored),
            features=FeatureScaling.from_dict(stored),
            slices=SliceStatistics.from_dict(stored) if layout.is_volume else None,
            measurements=MeasurementScaling.from_dict(stored),
            backbone=TokenProjection.from_dict(stored) if "backbone" in stored else None,
            held_out_r2=dict(stored.get("held_out_r2", {})),
        )
