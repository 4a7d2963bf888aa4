"""The regression terms for growth: age-dependent weights, a network of running sums, trials and interactions."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from plantppl.models.state_space.growth import START_DECIMALS
from plantppl.nn.curves import CurveBasis
from plantppl.nn.layers import RandomTanhFeatures
from plantppl.nn.scales import LogNormalPrior

# The running sums vary much less within one trial, so fewer units represent them.
SINGLE_TRIAL_UNITS = 24
MULTI_TRIAL_UNITS = 64
TRIAL_BASIS_SIZE = 3
MAX_INTERACTION_FEATURES = 512


class GrowthTerms(nn.Module):
    """Features of the inputs' running sums, of the trial, and of pairs of categorical drivers.

    Args:
        input_count: The number of driver inputs and sensors.
        season_length: The number of steps in a typical series.
        trial_starts: The first date of each training trial. The effect of a sole trial is part of the age curve.
        category_inputs: For each categorical driver, the indices of its indicators among the driver inputs.

    Attributes:
        trial_curve: The basis over age of each trial's effect.
        pairs: (2, feature), the indices of the two indicators in each interaction feature.
    """

    trial_starts: Tensor
    pairs: Tensor

    def __init__(
        self,
        input_count: int,
        season_length: int,
        trial_starts: Sequence[float],
        category_inputs: Sequence[Sequence[int]],
    ) -> None:
        super().__init__()
        self.input_count = input_count
        self.effect_count = len(trial_starts) if len(trial_starts) > 1 else 0
        self.unit_count = (
            (MULTI_TRIAL_UNITS if self.effect_count else SINGLE_TRIAL_UNITS) if input_count else 0
        )
        self.network = RandomTanhFeatures(input_count, self.unit_count) if input_count else None
        knots = torch.linspace(0, season_length, 12, dtype=torch.float64)
        self.trial_curve = CurveBasis(knots, season_length, smooth=False, most=TRIAL_BASIS_SIZE)
        self.register_buffer(
            "trial_starts", torch.tensor(trial_starts, dtype=torch.float64), persistent=False
        )

        pairs: list[tuple[int, int]] = []
        for first, second in sorted(
            combinations(category_inputs, 2), key=lambda pair: len(pair[0]) * len(pair[1])
        ):
            if len(pairs) + len(first) * len(second) <= MAX_INTERACTION_FEATURES:
                pairs += [(left, right) for left in first for right in second]
        self.register_buffer(
            "pairs", torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T, persistent=False
        )

    @property
    def group_sizes(self) -> dict[str, int]:
        """The number of features under each scale, in the order of `forward` and then `compute_fixed_features`."""
        return {
            "age_weight_sd": self.input_count,
            "sum_network_sd": self.unit_count,
            "trial_sd": self.effect_count * TRIAL_BASIS_SIZE,
            "interaction_sd": self.pairs.shape[1],
        }

    def get_scale_priors(self, target_count: int) -> dict[str, LogNormalPrior]:
        """Return the prior of each scale in `group_sizes`. `age_weight_sd` is a factor on `input_sd`."""
        shape = (target_count, 1)
        return {
            "age_weight_sd": LogNormalPrior(0.5, 1.0, shape),
            "sum_network_sd": LogNormalPrior(0.2, 1.0, shape),
            # A sole trial says nothing about this sd, and the root mean square of a wide prior is unstable.
            "trial_sd": LogNormalPrior(0.2, 1.0, shape)
            if self.effect_count
            else LogNormalPrior(0.4, 0.2, shape),
            "interaction_sd": LogNormalPrior(0.2, 1.0, shape),
        }

    def forward(self, sums: Tensor, age: Tensor) -> list[Tensor]:
        """Return the features of the standardized running `sums` (..., input) and `age` (..., 1)."""
        return [] if self.network is None else [sums * age, self.network(sums, age)]

    def compute_fixed_features(
        self, trial_basis: Tensor, first_dates: Tensor, drivers: Tensor
    ) -> list[Tensor]:
        """Return the trial and interaction features, for `trial_basis` and `drivers`, both (series, slot, ...)."""
        trial_features = self.match_trials(first_dates)[
            :, None, : self.effect_count, None
        ] * trial_basis.unsqueeze(-2)
        left, right = (drivers.index_select(-1, indices) for indices in self.pairs)
        return [trial_features.flatten(-2), left * right]

    def match_trials(self, first_dates: Tensor) -> Tensor:
        """Return (series, trial), true where `first_dates` (series,) is the start of a training trial."""
        return (first_dates.unsqueeze(-1) - self.trial_starts).abs() < 10.0**-START_DECIMALS

    def is_new_trial(self, first_dates: Tensor) -> Tensor:
        """Return (series,), true where `first_dates` is the start of no training trial."""
        return ~self.match_trials(first_dates).any(-1)
