"""The distribution of a measurement of a random mask, with the mask marginalized out."""

from typing import Any

import torch
from pyro.distributions import Normal, TorchDistribution, constraints
from torch import Tensor

from plantppl.ops.pixels import sum_over_pixels


class MaskMeasurement(TorchDistribution):
    """The sum over a random mask's pixels of a per-class amount, plus Gaussian noise.

    The classes of the pixels are independent, so the sum is approximately Gaussian. No mask is sampled, and
    the gradients with respect to `probs` are exact.

    Args:
        probs: Class probabilities, (..., pixel, class).
        amounts: The amount that a pixel of each class adds; broadcasts to `probs`. [0, 1] counts the pixels
            of class 1.
        noise: The standard deviation of the measurement error; broadcasts to the batch shape (...).
        weights: The number of pixels that each entry represents, (..., pixel); 0 excludes it.
        validate_args: Whether to check the arguments against their constraints; by default, torch's setting.

    Raises:
        ValueError: `probs` has fewer than two dimensions, or an argument violates its constraint.
    """

    arg_constraints = {
        "probs": constraints.simplex,
        "amounts": constraints.real,
        "noise": constraints.nonnegative,
    }
    support = constraints.real
    has_rsample = True

    def __init__(
        self,
        probs: Tensor,
        amounts: Any,
        noise: Any = 0.0,
        weights: Any = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        if probs.ndim < 2:
            raise ValueError("probs needs the dimensions (..., pixel, class).")
        self.probs = probs
        self.amounts, self.noise, self.weights = (
            torch.as_tensor(value, dtype=probs.dtype, device=probs.device)
            for value in (amounts, noise, weights)
        )
        shapes = probs.shape[:-2], self.amounts.shape[:-2], self.noise.shape, self.weights.shape[:-1]
        super().__init__(torch.broadcast_shapes(*shapes), validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        """The expected measurement."""
        return self._compute_expected_sum(self.amounts)

    @property
    def mask_variance(self) -> Tensor:
        """The part of the variance that comes from the mask."""
        deviations = self.amounts - (self.probs * self.amounts).sum(-1, keepdim=True)
        return self._compute_expected_sum(deviations**2)

    @property
    def variance(self) -> Tensor:
        """The variance from the mask and the measurement error together."""
        return self.mask_variance + self.noise**2

    def expand(self, batch_shape: Any, _instance: Any = None) -> MaskMeasurement:
        """Broadcast the distribution to a larger batch shape.

        Args:
            batch_shape: The new batch shape.
            _instance: Unused; part of torch's interface.

        Returns:
            A distribution that shares this one's tensors.
        """
        noise = self.noise.expand(batch_shape)
        return MaskMeasurement(self.probs, self.amounts, noise, self.weights, self._validate_args)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draw reparameterized samples from the Gaussian approximation.

        Args:
            sample_shape: The leading shape of the samples.

        Returns:
            Shape `sample_shape + batch_shape`.
        """
        return self._to_normal().rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """Evaluate the log density of the Gaussian approximation.

        Args:
            value: Measurements that broadcast with the batch shape.

        Returns:
            The log densities, in the broadcast shape.
        """
        return self._to_normal().log_prob(value)

    def expected_log_prob(self, value: Tensor) -> Tensor:
        """Compute E log Normal(value | sum, noise), the exact likelihood term of an ELBO whose q is `probs`.

        Args:
            value: Measurements that broadcast with the batch shape. `noise` must be above 0.

        Returns:
            The expectations over the mask, in the broadcast shape.
        """
        return Normal(self.mean, self.noise).log_prob(value) - self.mask_variance / (2 * self.noise**2)

    def _compute_expected_sum(self, values: Tensor) -> Tensor:
        totals = sum_over_pixels((self.probs * values).mT, torch.atleast_1d(self.weights))
        return totals.sum(-1).expand(self.batch_shape)

    def _to_normal(self) -> Normal:
        scale = self.variance.clamp(min=torch.finfo(self.probs.dtype).tiny).sqrt()
        return Normal(self.mean, scale, validate_args=self._validate_args)
