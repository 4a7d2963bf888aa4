"""A Gaussian process over z and time, for kriging the unobserved slices of a volume.

Each in-plane spatial frequency is an independent process, and high frequencies decorrelate faster than low
ones. With a Matérn 3/2 kernel along z, that is exact kriging under an exponential covariance in three
dimensions. A ring is a bin of frequencies with similar magnitude; ring 0 holds the slice's mean.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

RING_COUNT = 32
FFT_PADDING = 16  # pixels; reduces wraparound between opposite edges
MAX_EDGE_DISTANCE = 8  # pixels; the signed distance is truncated there


class SliceCovariance(NamedTuple):
    """The covariance function between slices, given by four decorrelation rates.

    Attributes:
        z_rate: The rate of the slice's mean along z.
        z_frequency_rate: The rate along z per unit of spatial frequency.
        time_rate: The rate of the slice's mean along time.
        time_frequency_rate: The rate along time per unit of spatial frequency.
    """

    z_rate: float | Tensor
    z_frequency_rate: float | Tensor
    time_rate: float | Tensor
    time_frequency_rate: float | Tensor

    def compute_correlation(self, z_lag: Tensor, time_lag: Tensor, ring_count: int = RING_COUNT) -> Tensor:
        """Return the correlation (ring, ...) at lags of shape (...), in the first `ring_count` rings."""
        relative_rings = torch.arange(ring_count).to(z_lag) / RING_COUNT
        frequency = relative_rings.square().reshape(-1, *[1] * z_lag.ndim) * math.pi
        z_rate = (self.z_rate**2 + (self.z_frequency_rate * frequency) ** 2).sqrt()
        time_rate = (self.time_rate**2 + (self.time_frequency_rate * frequency) ** 2).sqrt()
        z_distance, time_distance = z_lag.abs() * z_rate, time_lag.abs() * time_rate
        return (1 + z_distance) * torch.exp(-z_distance - time_distance)

    def compute_correlation_matrix(
        self, first: Tensor, second: Tensor, ring_count: int = RING_COUNT
    ) -> Tensor:
        """Return the correlation (ring, first, second) between two sets of (z, time), each (position, 2)."""
        lags = first[:, None] - second
        return self.compute_correlation(lags[..., 0], lags[..., 1], ring_count)

    def compute_kriging_weights(
        self, observed: Tensor, targets: Tensor, noise_ratio: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Solve the simple kriging equations for each map and ring.

        Args:
            observed: The (z, time) of the observed slices, (observed, 2).
            targets: The (z, time) of the slices to predict, (target, 2).
            noise_ratio: The noise variance over the signal variance, (map, ring).

        Returns:
            The weights (map, ring, observed, target), and the unexplained fraction of the signal variance
            (map, ring, target).
        """
        cross = self.compute_correlation_matrix(observed, targets)
        nugget = noise_ratio[..., None, None] * torch.eye(len(observed)).to(observed)
        gram = self.compute_correlation_matrix(observed, observed) + nugget
        weights = torch.linalg.solve(gram, cross.expand(len(noise_ratio), -1, -1, -1))
        return weights, (1 - (weights * cross).sum(-2)).clamp(min=0)


class SlicePairs(NamedTuple):
    """The sufficient statistics of pairs of nearby observed slices.

    Attributes:
        lags: The differences in z and time, (2, pair).
        cross_power: Shape (component, ring, pair).
        power: The mean power of the two slices, (component, ring, pair).
        signal_fraction: The fraction of the power that is not white noise, (component, ring, 1).
    """

    lags: Tensor
    cross_power: Tensor
    power: Tensor
    signal_fraction: Tensor

    def compute_explained_fraction(self, covariance: SliceCovariance) -> Tensor:
        """Return the fraction of one slice's signal variance that kriging from the other one explains.

        Up to a constant and a factor, it is the Gaussian log likelihood of each slice given its neighbor.
        """
        correlation = covariance.compute_correlation(*self.lags) * self.signal_fraction
        explained_power = (correlation * (2 * self.cross_power - correlation * self.power)).sum()
        return explained_power / (self.power * self.signal_fraction).sum()


def to_spectrum(maps: Tensor) -> Tensor:
    """Return the real Fourier transform of `maps` (map, y, x), padded by `FFT_PADDING`."""
    return torch.fft.rfft2(pad(maps, (FFT_PADDING,) * 4, mode="replicate"), norm="ortho")


def from_spectrum(spectrum: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    """Invert `to_spectrum` for maps whose (y, x) is `image_shape`."""
    maps = torch.fft.irfft2(spectrum, [size + 2 * FFT_PADDING for size in image_shape], norm="ortho")
    return maps[..., FFT_PADDING:-FFT_PADDING, FFT_PADDING:-FFT_PADDING]


def compute_ring_indices(image_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the ring of each coefficient in the spectrum of an image of `image_shape`."""
    y_frequency = torch.fft.fftfreq(image_shape[0] + 2 * FFT_PADDING, device=device)
    x_frequency = torch.fft.rfftfreq(image_shape[1] + 2 * FFT_PADDING, device=device)
    magnitude = y_frequency[:, None].hypot(x_frequency)
    return ((2 * magnitude).sqrt() * RING_COUNT).round().clamp(max=RING_COUNT - 1).long()


def compute_cross_power(first: Tensor, second: Tensor, ring_indices: Tensor) -> Tensor:
    """Return the real cross power of two spectra, summed within each ring: (map, ring)."""
    products = (first * second.conj()).real.flatten(1)
    return products.new_zeros(len(products), RING_COUNT).index_add_(1, ring_indices.flatten(), products)


def compute_signed_distance(regions: Tensor, is_valid: Tensor) -> Tensor:
    """Return each pixel's signed distance to the edge of each region, squashed by tanh.

    Interpolating signed distances moves an edge, whereas interpolating masks would cross-fade them.

    Args:
        regions: Boolean, (class, y, x).
        is_valid: Boolean, (y, x).

    Returns:
        Shape (class, y, x), toward 1 inside a region and toward -1 outside it.
    """
    limit = MAX_EDGE_DISTANCE
    squared = torch.where(torch.stack([is_valid & ~regions, regions]), 0.0, limit**2)
    for _ in "xy":  # the squared distance transform is separable
        padded = pad(squared, (0, 0, limit, limit), value=limit**2)
        size = squared.shape[-2]
        for shift in range(-limit + 1, limit):
            squared = squared.minimum(padded.narrow(-2, limit + shift, size) + shift**2)
        squared = squared.mT.contiguous()
    inside, outside = (squared.sqrt() - 0.5).clamp(min=0)
    return (1.5 * (inside - outside) / limit).tanh()
