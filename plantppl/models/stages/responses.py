"""The fitted requirements and response curves, in the units of the data.

`parameters` has the leading dimensions (draw, 1).
"""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from plantppl.models.stages.module import GrowthStageModule
from plantppl.models.stages.parameters import ParameterValues
from plantppl.models.stages.preprocessing import GrowthStageEncoding

CURVE_POINT_COUNT = 100
MAX_CHILL_REQUIREMENTS = 2.0  # the gate's curve ends at this multiple of the largest requirement


def build_requirement_dataset(
    module: GrowthStageModule, encoding: GrowthStageEncoding, parameters: ParameterValues
) -> xr.Dataset:
    """Return the thresholds, chill requirements and driver effects, of the population and of each category."""
    rate = module.rate
    categories, category_labels = _list_categories(module, encoding)
    degree_days = (module.temperature_column.sd if module.temperature_column else 1.0) * module.step_days
    thresholds = module.compute_typical_development(parameters).log_thresholds.exp() * degree_days
    variables: dict[str, Any] = {"threshold": (("draw", "growth_stage"), thresholds[:, 0])}
    coords: dict[str, Any] = {}

    if "optimum_temperature" in parameters:
        optimum = rate.compute_optimum(parameters)[:, 0]
        variables["optimum_temperature"] = ("draw", optimum)
        variables["upper_temperature"] = ("draw", optimum + parameters["decline_range"][:, 0])
    if "chill" in rate.terms:
        requirement = rate.compute_chill_requirement(parameters, None) * module.step_days
        variables["chill_requirement"] = ("draw", requirement.flatten())
        variables["chill_floor"] = ("draw", rate.compute_chill_floor(parameters, None).flatten())
        variables["chill_lower"] = ("draw", (parameters["chill_upper"] - parameters["chill_range"])[:, 0])
    weather_drivers = encoding.weather_columns[int(module.temperature_column is not None) :]
    driver_sds = thresholds.new_tensor([column.sd for column in weather_drivers])
    if "driver_curvature" in parameters:
        coords["weather_driver"] = [column.name for column in weather_drivers]
        variables["driver_curvature"] = (("draw", "weather_driver"), parameters["driver_curvature"][:, 0])
    if "phases" in rate.terms:
        coords["phase"] = [encoding.scale.labels[index + 1] for index in rate.phase_onset_indices]
        variables["base_change"] = (("draw", "phase"), parameters["phase_base"][:, 0])
        variables["log_rate_change"] = (("draw", "phase"), parameters["phase_rate"][:, 0])
        if weather_drivers:
            changes = parameters["phase_driver"][:, 0] / driver_sds
            variables["driver_effect_change"] = (("draw", "phase", "weather_driver"), changes)

    if categories is not None:
        coords["category"] = category_labels
        dims = ("draw", "category")
        # A category that develops faster by a factor has thresholds that are lower by that factor.
        driver_index = rate.category_inputs - int(module.temperature_column is not None)
        log_rate = categories[:, : len(driver_index)] @ parameters["driver_effect"][..., driver_index].mT
        log_thresholds = module.compute_typical_development(parameters, categories).log_thresholds
        variables["category_threshold"] = (
            (*dims, "growth_stage"),
            (log_thresholds - log_rate).exp() * degree_days,
        )
        if "chill" in rate.terms:
            requirement = rate.compute_chill_requirement(parameters, categories) * module.step_days
            variables["category_chill_requirement"] = (dims, requirement[..., 0])
            variables["category_chill_floor"] = (
                dims,
                rate.compute_chill_floor(parameters, categories)[..., 0],
            )
        if weather_drivers:
            slopes = rate.compute_driver_slopes(parameters, categories)
            variables["category_driver_effect"] = ((*dims, "weather_driver"), slopes / driver_sds)
    return xr.Dataset(
        {name: (dims, values.numpy(force=True)) for name, (dims, values) in variables.items()}, coords
    )


def compute_response_curves(
    module: GrowthStageModule, encoding: GrowthStageEncoding, parameters: ParameterValues
) -> dict[str, xr.DataArray]:
    """Return each response on (draw, category, input value), by title. The population's category is ''."""
    rate = module.rate
    categories, category_labels = _list_categories(module, encoding)
    fractions = torch.linspace(0, 1, CURVE_POINT_COUNT, dtype=torch.float64, device=module.device)

    def build_curve(name: str, values: Tensor, input_name: str, inputs: Tensor) -> xr.DataArray:
        labels = category_labels if values.shape[1] > 1 else [""]
        coords = {"category": labels, input_name: inputs.numpy(force=True)}
        return xr.DataArray(values.numpy(force=True), coords, ("draw", "category", input_name), name)

    curves = {}
    weather_drivers = list(encoding.weather_columns)
    if column := module.temperature_column:
        weather_drivers.pop(0)
        temperature = column.low + fractions * (column.high - column.low)
        z_score = (temperature - column.mean) / column.sd
        degrees = rate.compute_forcing(parameters, z_score) * column.sd + parameters[
            "constant_rate"
        ].unsqueeze(-1)
        title = f"Forcing before {encoding.scale.labels[1]}" if "phases" in rate.terms else "Forcing"
        curves[title] = build_curve("degree days per day", degrees, column.name, temperature)
        if "chill" in rate.terms:
            effectiveness = rate.compute_chill_effectiveness(parameters, z_score)
            curves["Chilling"] = build_curve("chill days per day", effectiveness, column.name, temperature)
            requirements = rate.compute_chill_requirement(parameters, categories).mean(0)
            chill = fractions * MAX_CHILL_REQUIREMENTS * requirements.max()
            gate = rate.compute_chill_gate(parameters, chill, categories)
            curves["Chill gate"] = build_curve("relative rate", gate, "chill days", chill * module.step_days)
    for index, driver in enumerate(weather_drivers):
        values = driver.low + fractions * (driver.high - driver.low)
        drivers = fractions.new_zeros(1, CURVE_POINT_COUNT, module.driver_count)
        drivers[..., index] = (values - driver.mean) / driver.sd
        factor = rate.compute_driver_effect(parameters, drivers, categories).exp()
        curves[f"Response to {driver.name}"] = build_curve("relative rate", factor, driver.name, values)
    return curves


def _list_categories(
    module: GrowthStageModule, encoding: GrowthStageEncoding
) -> tuple[Tensor | None, list[str]]:
    """Return the encoding (seen category, category) and label of each category, with other drivers at their means."""
    rate = module.rate
    input_indices = rate.category_inputs.tolist()
    if not input_indices:
        return None, []
    fractions = [value for column in encoding.input_columns for value in column.categories.values() or [0.0]]
    drivers = rate.category_drivers.numpy(force=True)
    is_same_driver = drivers[: len(input_indices)] @ drivers.T
    centering = np.r_[np.take(fractions, input_indices), np.zeros(drivers.shape[1])]
    categories = np.eye(*is_same_driver.shape) - is_same_driver * centering
    return rate.category_drivers.new_tensor(categories), [
        encoding.input_names[index] for index in input_indices
    ]
