"""The trial effects as variables of the ArviZ group `posterior`."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xarray as xr

from plantppl.infer.export import check_draw_size
from plantppl.models.state_space.batch import ColumnScaling
from plantppl.models.state_space.effects.component import TrialEffects
from plantppl.models.state_space.effects.design import LEVEL_SEPARATOR

AGE_COUNT = 5


def sample_level_effects(
    effects: Sequence[TrialEffects], targets: Mapping[str, ColumnScaling], draws: int
) -> xr.Dataset:
    """Return `{target}_{effect}_effect` on (draw, `{effect}_level`, age), on each target's signal scale.

    The draws are from the normal distribution with the moments of the stored ones, so none repeats.
    """
    knots = np.concatenate([target_effects.design.knots for target_effects in effects])
    ages = np.unique(np.linspace(knots.min(), knots.max(), AGE_COUNT).round().astype(int))
    result = xr.Dataset(coords={"age": ages})
    for (target, scaling), target_effects in zip(targets.items(), effects, strict=True):
        design = target_effects.design
        stored = scaling.sd * design.evaluate_basis(ages) @ target_effects.coefficients
        mean, stored_count = stored.mean(-1, keepdims=True), stored.shape[-1]
        check_draw_size("the trial effects", draws, mean.size)
        samples = mean + (stored - mean) @ torch.randn(stored_count, draws).numpy() / stored_count**0.5
        for name, levels in design.levels.items():
            result.coords[f"{name}_level"] = [level.replace(LEVEL_SEPARATOR, ":") for level in levels]
            values = np.moveaxis(samples[design.term_slices[name]], -1, 0)
            result[f"{target}_{name}_effect"] = (("draw", f"{name}_level", "age"), values)
    return result
