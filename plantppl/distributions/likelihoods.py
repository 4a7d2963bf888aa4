"""Observation distributions for a real-valued latent signal.

A likelihood is a function `(signal, noise) -> Distribution`. Both arguments are on the link scale that its support
implies: identity for real values, log for positive values and counts, and logit for proportions.
"""

import math
from collections.abc import Callable

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from plantppl.errors import InputError

type Likelihood = Callable[[Tensor, Tensor], dist.TorchDistribution]

QUADRATURE_NODE_COUNT = 40


def normal(signal: Tensor, noise: Tensor) -> dist.Normal:
    """Return a normal distribution, for real values.

    Args:
        signal: The mean, of any shape.
        noise: The positive standard deviation, broadcastable with `signal`.

    Returns:
        A univariate distribution whose batch shape is the broadcast shape of the arguments.
    """
    return dist.Normal(signal, noise)


def student(signal: Tensor, noise: Tensor) -> dist.StudentT:
    """Return a Student's t distribution with 4 degrees of freedom, for real values with outliers.

    Args:
        signal: The location, of any shape.
        noise: The positive scale, broadcastable with `signal`. The standard deviation is `sqrt(2) * noise`.

    Returns:
        A univariate distribution whose batch shape is the broadcast shape of the arguments.
    """
    return dist.StudentT(signal.new_tensor(4.0), signal, noise)


def positive(signal: Tensor, noise: Tensor) -> dist.LogNormal:
    """Return a log-normal distribution, for positive values whose error is proportional to their size.

    Args:
        signal: The logarithm of the median, of any shape.
        noise: The positive standard deviation on the log scale, broadcastable with `signal`.

    Returns:
        A univariate distribution whose batch shape is the broadcast shape of the arguments.
    """
    return dist.LogNormal(signal, noise)


def counts(signal: Tensor, noise: Tensor) -> dist.NegativeBinomial:
    """Return a negative binomial distribution, for non-negative integers.

    Args:
        signal: The logarithm of the mean, of any shape.
        noise: The positive overdispersion, broadcastable with `signal`. The variance is
            `mean + (noise * mean) ** 2`, so the limit at 0 is the Poisson distribution.

    Returns:
        A univariate distribution whose batch shape is the broadcast shape of the arguments.
    """
    return dist.NegativeBinomial(noise**-2, logits=signal + 2 * noise.log())


def proportion(signal: Tensor, noise: Tensor) -> dist.Beta:
    """Return a beta distribution, for proportions strictly between 0 and 1.

    Args:
        signal: The logit of the mean, of any shape.
        noise: Approximately the standard deviation on the logit scale: positive, and broadcastable with `signal`.

    Returns:
        A univariate distribution whose batch shape is the broadcast shape of the arguments.
    """
    return dist.Beta((1 + signal.exp()) * noise**-2, (1 + (-signal).exp()) * noise**-2)


LIKELIHOODS: dict[str, Likelihood] = {
    function.__name__: function for function in (normal, student, positive, counts, proportion)
}


def to_signal(likelihood: Likelihood, values: np.ndarray, variable_name: str) -> np.ndarray:
    """Transform measurements to the link scale, preserving NaN. Raise `InputError` for one outside the support."""
    if likelihood is normal:
        return values
    measurements = torch.tensor(values)
    support = _get_support(likelihood)
    is_valid = support.check(measurements)
    if support.is_discrete:
        max_count = 1 if support is dist.constraints.boolean else getattr(support, "upper_bound", None)
        # The empirical log or logit: the offset of 0.5 keeps the extreme counts finite.
        denominator = 1 if max_count is None else max_count - measurements + 0.5
        signal = ((measurements + 0.5) / denominator).log()
    else:
        for bound_name in ("lower_bound", "upper_bound"):  # the link is infinite at a bound
            is_valid = is_valid & (measurements != getattr(support, bound_name, math.nan))
        signal = torch.distributions.biject_to(support).inv(measurements)
    if (invalid_values := measurements[~is_valid & ~measurements.isnan()]).numel():
        raise InputError(
            f"'{variable_name}' has the value {invalid_values[0]:g}, which is outside the support of its "
            "likelihood. 'positive' takes values above 0, 'counts' non-negative integers, and 'proportion' values "
            "strictly between 0 and 1."
        )
    return signal.numpy()


def to_signal_sd(
    likelihood: Likelihood, values: np.ndarray, sd: np.ndarray, variable_name: str
) -> np.ndarray:
    """Convert the standard deviations `sd` of `values` from data units to the link scale, by the delta method."""
    support = _get_support(likelihood)
    if support.is_discrete:
        raise InputError(
            f"'{variable_name}' has a discrete likelihood, so it takes no errors. "
            "Use likelihood='positive' for estimated counts."
        )
    inverse_link = torch.distributions.biject_to(support)
    link = inverse_link.inv
    measurements = torch.tensor(values)
    return sd * link.log_abs_det_jacobian(measurements, link(measurements)).exp().numpy()


def compute_log_predictive_density(
    likelihood: Likelihood, value: Tensor, mean: Tensor, sd: Tensor, noise: Tensor
) -> Tensor:
    """Compute the elementwise log density of `value`, integrating over a signal that is Normal(mean, sd)."""
    if likelihood is normal:
        return dist.Normal(mean, sd.hypot(noise)).log_prob(value)
    nodes, weights = _build_quadrature(mean)
    return (likelihood(mean + sd * nodes, noise).log_prob(value) + weights.log()).logsumexp(0)


class PredictiveSummarizer:
    """Summarizes the predictive distribution of a new measurement whose signal is Normal(mean, sd).

    The normal likelihood has a closed form. For any other, the constructor draws a table of samples on a grid of
    signals. Every call reads that table at fixed ranks, so an element's result does not depend on the other elements.

    Args:
        likelihood: The observation distribution.
        noise: Its noise parameter. It must be a scalar unless the likelihood is normal.
        signal_center: The center of the grid, on the link scale.
        signal_scale: The grid covers `signal_center` +- 12 `signal_scale`.
    """

    GRID_SIZE = 2401  # grid points
    SAMPLE_COUNT = 1000  # samples per grid point
    CHUNK_SIZE = 4096  # elements summarized at a time, which bounds the memory

    def __init__(
        self, likelihood: Likelihood, noise: Tensor, signal_center: float, signal_scale: float
    ) -> None:
        self.likelihood = likelihood
        self.noise = noise
        if likelihood is not normal:
            self.signal_grid = signal_center + signal_scale * torch.linspace(-12, 12, self.GRID_SIZE).to(
                noise
            )
            samples = likelihood(self.signal_grid, noise).sample((self.SAMPLE_COUNT,))
            self.sorted_samples = samples.T.sort().values  # (signal, draw)
            # A Latin hypercube: each rank of the noise is paired with one quantile of the signal.
            probabilities = (torch.randperm(self.SAMPLE_COUNT).to(noise) + 0.5) / self.SAMPLE_COUNT
            self.normal_quantiles = torch.special.ndtri(probabilities)
            self.ranks = torch.arange(self.SAMPLE_COUNT, device=noise.device)

    def __call__(self, mean: Tensor, sd: Tensor, interval: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Summarize the prediction for each element of `mean` and `sd`, which have the same shape.

        Returns:
            In data units: the median of the true value; half the width of its central 68% interval, which is the sd
            if it is normal; and the bounds of the central `interval` of a new measurement, with observation noise.
        """
        probabilities = mean.new_tensor([1 - interval, 1 + interval]) / 2
        if self.likelihood is normal:
            half_width = torch.special.ndtri(probabilities[1]) * sd.hypot(self.noise)
            return mean, sd, mean - half_width, mean + half_width
        chunks = zip(mean.flatten().split(self.CHUNK_SIZE), sd.flatten().split(self.CHUNK_SIZE), strict=True)
        summaries = [self._summarize_chunk(*chunk, probabilities) for chunk in chunks]
        estimate, estimate_sd, lower, upper = torch.cat(summaries, 1)
        return estimate.view_as(mean), estimate_sd.view_as(mean), lower.view_as(mean), upper.view_as(mean)

    def _summarize_chunk(self, mean: Tensor, sd: Tensor, probabilities: Tensor) -> Tensor:
        """Return the four summaries (4, element) for `mean` and `sd` of shape (element,)."""
        # Under a log link the moments grow as exp(sd**2), so quantiles of the signal summarize it instead.
        low, estimate, high = self.likelihood(torch.stack([mean - sd, mean, mean + sd]), self.noise).mean
        estimate_sd = (high - low) / 2
        grid_midpoints = (self.signal_grid[1:] + self.signal_grid[:-1]) / 2
        grid_indices = torch.bucketize(mean[:, None] + sd[:, None] * self.normal_quantiles, grid_midpoints)
        samples = self.sorted_samples[grid_indices, self.ranks]
        bounds = samples.quantile(probabilities, dim=1, interpolation="nearest")
        return torch.cat([estimate[None], estimate_sd[None], bounds])


def _get_support(likelihood: Likelihood) -> dist.constraints.Constraint:
    one = torch.ones((), dtype=torch.float64)
    return likelihood(one, one).support


def _build_quadrature(reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return Gauss-Hermite nodes and weights for Normal(0, 1), on a new axis before those of `reference`."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODE_COUNT)
    shape = (QUADRATURE_NODE_COUNT, *[1] * reference.ndim)
    return reference.new_tensor(nodes).view(shape), reference.new_tensor(weights / weights.sum()).view(shape)
