"""Conversion of a module's standardized tensors to xarray variables in the data's units."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from plantppl.distributions.likelihoods import PredictiveSummarizer
from plantppl.models.state_space.batch import ColumnScaling, StateSpaceEstimates, StateSpaceLayout
from plantppl.names import find_name
from plantppl.timeseries.grid import GRID_DIMS

TARGET_SUFFIXES = ("", "_sd", "_lower", "_upper")
EXTRA_DIMS = {"state": ["component"], "state_sd": ["component"], "stage_probability": ["latent_stage"]}


class PredictionBuilder:
    """Accumulates the estimates of consecutive chunks of series, for one `interval`."""

    def __init__(self, layout: StateSpaceLayout, components: list[str], interval: float) -> None:
        self.layout = layout
        self.components = components
        self.interval = interval
        self.chunks: dict[str, list[np.ndarray]] = defaultdict(list)
        self.predictives: dict[str, PredictiveSummarizer] = {}

    def add_estimates(self, estimates: StateSpaceEstimates) -> None:
        """Convert the `estimates` of the next chunk to the data's units, and store them."""
        layout = self.layout
        variables: dict[str, Tensor] = {}
        for index, (name, scaling) in enumerate(layout.targets.items()):
            noise = scaling.sd * estimates.noise[..., index]
            if noise.ndim or name not in self.predictives:
                self.predictives[name] = PredictiveSummarizer(
                    layout.likelihoods[index], noise, scaling.mean, scaling.sd
                )
            mean = scaling.unstandardize(estimates.mean[..., index])
            sd = scaling.sd * estimates.variance[..., index].sqrt()
            estimate, estimate_sd, lower, upper = self.predictives[name](mean, sd, self.interval)
            summary = (
                scaling.to_values(estimate),
                scaling.to_value_sd(estimate, estimate_sd),
                *map(scaling.to_values, (lower, upper)),
            )
            variables |= {
                name + suffix: values for suffix, values in zip(TARGET_SUFFIXES, summary, strict=True)
            }

        # A sensor's level and a target's deviation have that column's units. Other components are dimensionless.
        scalings = layout.sensors | {
            f"{name}_deviation": ColumnScaling(0.0, scaling.sd) for name, scaling in layout.targets.items()
        }
        variables["state"] = state = estimates.state.clone()
        variables["state_sd"] = state_sd = estimates.state_variance.clamp(min=0).sqrt()
        for index, name in enumerate(self.components):
            scaling = scalings.get(name, ColumnScaling(0.0, 1.0))
            signal = scaling.unstandardize(state[..., index])
            state_sd[..., index] = scaling.to_value_sd(signal, scaling.sd * state_sd[..., index])
            state[..., index] = scaling.to_values(signal)
        if estimates.stage_probabilities is not None:
            variables["stage_probability"] = estimates.stage_probabilities
        for name, values in variables.items():
            self.chunks[name].append(values.numpy(force=True))

    def to_dataset(self, input_steps: xr.Dataset) -> xr.Dataset:
        """Concatenate the chunks. Each target takes its `units` attribute from `input_steps`."""
        attrs = {
            name + suffix: _get_unit_attrs(name, input_steps)
            for name in self.layout.targets
            for suffix in TARGET_SUFFIXES
        }
        variables = {
            name: ((*GRID_DIMS, *EXTRA_DIMS.get(name, ())), np.concatenate(chunks), attrs.get(name))
            for name, chunks in self.chunks.items()
        }
        coords: dict[str, Any] = {"component": self.components}
        if "stage_probability" in self.chunks:
            coords["latent_stage"] = 1 + np.arange(self.chunks["stage_probability"][0].shape[-1])
        return xr.Dataset(variables, coords, {"interval": self.interval})


def compute_expected_values(
    layout: StateSpaceLayout, signal: Tensor, noise: Tensor, input_steps: xr.Dataset
) -> xr.Dataset:
    """Return each target's true value, for draws of `signal` (draw, series, step, target)."""
    variables = {}
    for index, name in enumerate(layout.targets):
        mean = layout.compute_true_values(index, signal[..., index], noise[index])
        values = torch.movedim(mean, 0, -1).numpy(force=True)
        variables[name] = ((*GRID_DIMS, "draw"), values, _get_unit_attrs(name, input_steps))
    return xr.Dataset(variables)


def select_input_steps(result: xr.Dataset, initial_ages: np.ndarray, input_steps: xr.Dataset) -> xr.Dataset:
    """Remove the steps that `pad_to_age_zero` added, and mask those past the end of each series."""
    if initial_ages.any():
        step_indices = initial_ages[:, None] + np.arange(input_steps.sizes["step"])
        result = result.isel(
            series=xr.Variable("series", np.arange(len(initial_ages))),
            step=xr.Variable(GRID_DIMS, step_indices.clip(max=result.sizes["step"] - 1)),
        )
    is_present = input_steps["time"].notnull().variable
    return result if is_present.all() else result.where(is_present)


def _get_unit_attrs(name: str, steps: xr.Dataset) -> dict[str, Any]:
    data_name = find_name(name, steps.variables)
    attrs = steps[data_name].attrs if data_name else {}
    return {"units": attrs["units"]} if "units" in attrs else {}
