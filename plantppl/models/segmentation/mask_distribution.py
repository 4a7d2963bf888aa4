"""The distribution of a mask: independent categorical pixels, with exact or relaxed samples."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

MASK_SAMPLERS = ("categorical", "gumbel", "dirichlet")
GUMBEL_TEMPERATURE = 0.5
DIRICHLET_CONCENTRATION = 20.0


class WeightedCategoricalMask(dist.TorchDistribution):
    """Independent pixels, with `log_probs` (..., class, pixel) and `weights` (..., pixel).

    `log_prob` is linear in the mask, and every sampler has the mean `exp(log_probs)`. So the log ratio of two
    such distributions at a sample is an unbiased estimate of the KL divergence between the categoricals.
    """

    arg_constraints: dict[str, Any] = {}
    support = dist.constraints.independent(dist.constraints.unit_interval, 2)
    has_rsample = True

    def __init__(self, log_probs: Tensor, weights: Tensor, sampler: str = "categorical") -> None:
        self.log_probs, self.weights, self.sampler = log_probs, weights, sampler
        super().__init__(log_probs.shape[:-2], log_probs.shape[-2:], validate_args=False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw masks: one-hot with a straight-through gradient, or soft if `sampler` is "dirichlet"."""
        log_probs = self.log_probs.expand(*sample_shape, *self.log_probs.shape)
        if self.sampler == "gumbel":
            return torch.nn.functional.gumbel_softmax(log_probs, GUMBEL_TEMPERATURE, hard=True, dim=-2)
        probs = log_probs.exp()
        if self.sampler == "dirichlet":
            return dist.Dirichlet(DIRICHLET_CONCENTRATION * probs.mT + 1e-3).rsample().mT
        is_reached = (probs[..., :-1, :].cumsum(-2) > torch.rand_like(probs[..., :1, :])).to(probs)
        one_hot = is_reached.diff(
            dim=-2, prepend=torch.zeros_like(probs[..., :1, :]), append=torch.ones_like(probs[..., :1, :])
        )
        return one_hot + (probs - probs.detach()) if probs.requires_grad else one_hot

    def log_prob(self, value: Tensor) -> Tensor:
        return ((value * self.log_probs).sum(-2) * self.weights).sum(-1)
