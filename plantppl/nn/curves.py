"""Gaussian processes over time, as weighted sums of fixed basis functions."""

import math

import torch
from torch import Tensor, nn

MIN_EIGENVALUE = 1e-2
TIME_CHUNK_SIZE = 2048  # keeps the kernel's temporaries in the CPU cache


class CurveBasis(nn.Module):
    """Nyström features of a Gaussian process with variance 1.

    With Normal(0, 1) weights of shape (width,), `basis(times) @ weights` approximates the process near `knots`.
    Far from the knots the features decay to 0, and the residual variance `unexplained` rises to the prior's 1.

    Args:
        knots: The inducing times, a floating-point tensor (knot,).
        length: The kernel's length scale, in the units of `knots`.
        smooth: True for the Matérn 3/2 kernel, False for the exponential (Ornstein-Uhlenbeck) kernel.
        most: The maximum number of features. Those with the largest eigenvalues are retained.
    """

    knots: Tensor
    whitening: Tensor

    def __init__(self, knots: Tensor, length: float, *, smooth: bool, most: int) -> None:
        super().__init__()
        self.length = length
        self.smooth = smooth
        self.register_buffer("knots", knots.clone())
        eigenvalues, eigenvectors = torch.linalg.eigh(self.compute_covariance(knots, knots))
        whitening = eigenvectors / eigenvalues.clamp(min=MIN_EIGENVALUE).sqrt()
        self.register_buffer("whitening", whitening[:, max(len(knots) - most, 0) :])

    @property
    def width(self) -> int:
        """The number of features: the smaller of `most` and the number of knots."""
        return self.whitening.shape[1]

    def forward(self, times: Tensor) -> Tensor:
        """Evaluate the features.

        Args:
            times: Times of any shape (...), in the units of `knots`.

        Returns:
            The features, (..., width).
        """
        time_chunks = times.flatten().split(TIME_CHUNK_SIZE)
        feature_chunks = [
            self.compute_covariance(chunk, self.knots) @ self.whitening for chunk in time_chunks
        ]
        return torch.cat(feature_chunks).view(*times.shape, self.width)

    @staticmethod
    def unexplained(features: Tensor) -> Tensor:
        """Compute the residual variance: the fraction of the process variance that the features do not represent.

        Args:
            features: The output of `forward`, (..., width).

        Returns:
            The fraction (...), from 0 to 1.
        """
        return (1 - features.square().sum(-1)).clamp(min=0)

    def compute_residual_covariance(self, times: Tensor, other_times: Tensor) -> Tensor:
        """Compute the covariance of the part of the process that the features do not represent.

        Args:
            times: (time,), in the units of `knots`.
            other_times: (other,).

        Returns:
            The covariance, (time, other). Where the times are equal, it is `unexplained`.
        """
        return self.compute_covariance(times, other_times) - self(times) @ self(other_times).T

    def compute_covariance(self, times: Tensor, other_times: Tensor) -> Tensor:
        """Evaluate the kernel.

        Args:
            times: (time,), in the units of `knots`.
            other_times: (other,).

        Returns:
            The covariance, (time, other).
        """
        distance = (times.unsqueeze(-1) - other_times).abs() / self.length
        if not self.smooth:
            return (-distance).exp()
        return (1 + math.sqrt(3) * distance) * (-math.sqrt(3) * distance).exp()
