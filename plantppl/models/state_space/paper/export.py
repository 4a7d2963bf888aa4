"""The ArviZ groups of the fitted paper model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import xarray as xr
from torch import Tensor

from plantppl.infer.export import ArvizGroups, ExportSpecification
from plantppl.models.state_space.batch import StateSpaceBatch
from plantppl.models.state_space.export import (
    Variables,
    list_signal_names,
    sample_arviz_groups,
    split_signals,
    stack_scalings,
)

if TYPE_CHECKING:
    from plantppl.models.state_space.paper.module import PaperBatch, PaperModule


def sample_groups(
    module: PaperModule,
    batch: StateSpaceBatch,
    steps: xr.Dataset,
    draws: int,
    var_names: Sequence[str] | None,
) -> ArvizGroups:
    """Return the ArviZ groups. The model has no global latents, so the default variables are averages."""
    layout = module.layout
    is_present = batch.is_present.unsqueeze(-1)
    target_mean, target_sd = stack_scalings(layout.targets, batch.date)
    _, sensor_sd = stack_scalings(layout.sensors, batch.date)

    def average_present(values: Tensor, axes: tuple[int, ...]) -> Tensor:
        return (values * is_present).sum(axes) / is_present.sum(axes)

    def run_model(prepared: PaperBatch) -> ExportSpecification:
        latents, (standardized_signal, noise), (_, sensor_noise) = module.model(prepared)
        signal = target_mean + target_sd * standardized_signal
        variables: Variables = {
            "noise": (("target",), target_sd * average_present(noise, (0, 1))),
            "sensor_noise": (("sensor",), sensor_sd * average_present(sensor_noise, (0, 1))),
            "series_mean": (("series", "target"), average_present(signal, (1,))),
            "state": (("series", "step", "component"), torch.cat([*latents.values()], -1)),
            **split_signals(layout, signal, "step"),
        }
        return ExportSpecification(variables, ["state", *list_signal_names(layout)])

    coords = {
        "series": steps["series"].variable,
        "time": steps["time"].variable,
        "component": module.components,
    }
    prepared = module.prepare_batch(batch)._replace(elbo_mask=batch.is_present)
    return sample_arviz_groups(layout, run_model, module.guide, prepared, coords, draws, var_names)
