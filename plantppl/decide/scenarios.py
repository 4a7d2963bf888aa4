"""Forecasts under alternative drivers."""

from collections.abc import Mapping

import xarray as xr

from plantppl.decide import forecasting
from plantppl.decide.forecasting import Drivers
from plantppl.errors import InputError
from plantppl.models.state_space import StateSpace
from plantppl.names import resolve_name
from plantppl.timeseries.grid import to_step_grid

MAX_STEPS = 100_000


def scenarios(
    model: StateSpace,
    data: xr.Dataset,
    changes: Mapping[str, Drivers],
    *,
    drivers: Drivers = None,
    steps: int | None = None,
    interval: float = 0.9,
) -> xr.Dataset:
    """Forecast the same series under each of several sets of drivers.

    Args:
        model: A fitted `StateSpace`.
        data: The series so far.
        changes: Each scenario's drivers by its name, as in `{"dry": {"irrigation": 0.5}, "usual": {}}`.
        drivers: The future drivers that all scenarios share, such as the weather.
        steps: The number of steps to forecast. By default, as many as the longest drivers cover.
        interval: The probability mass of the intervals.

    Returns:
        The variables of `StateSpace.forecast`, on (scenario, series, step).

    Raises:
        InputError: `model` is not a fitted `StateSpace`, a driver is unknown, or nothing sets the number of steps.
    """
    inputs_by_name = build_scenario_inputs(model, data, changes, drivers, steps)
    forecasts = [model.predict(inputs, interval) for inputs in inputs_by_name.values()]
    return xr.concat(forecasts, "scenario", coords="minimal", compat="override").assign_coords(
        scenario=[*inputs_by_name]
    )


def build_scenario_inputs(
    model: StateSpace, data: xr.Dataset, changes: Mapping[str, Drivers], drivers: Drivers, steps: int | None
) -> dict[str, xr.Dataset]:
    """Return `data` extended under each scenario, all to the same length."""
    forecasting.require_state_space(model, "A scenario")
    valid_types = (xr.Dataset, Mapping, type(None))
    if (
        not isinstance(changes, Mapping)
        or not changes
        or not all(isinstance(change, valid_types) for change in changes.values())
    ):
        raise InputError("Give each scenario a name and its drivers, as in {'dry': {'irrigation': 0.5}}.")
    observed = to_step_grid(data)
    if steps is None:
        sized_drivers = [inputs for inputs in (drivers, *changes.values()) if forecasting.has_length(inputs)]
        ends = [
            forecasting.get_last_days(forecasting.extend_series(model, observed, inputs, None))
            for inputs in sized_drivers
        ]
        added_step_counts = [
            (end - forecasting.get_last_days(observed)).max() / model.fitted_state.step_length for end in ends
        ]
        if not (steps := round(max(added_step_counts, default=0))):
            raise InputError("Say how far to forecast: steps=, or drivers that go past the end of the data.")
    forecasting.check_count("steps", steps, MAX_STEPS)

    def extend_data(future_drivers: Drivers) -> xr.Dataset:
        extended = forecasting.extend_series(model, observed, future_drivers, steps)
        return extended.isel(step=slice(observed.sizes["step"] + steps))

    shared, inputs_by_name = extend_data(drivers), {}
    for name, change in changes.items():
        if isinstance(change, xr.Dataset):
            inputs_by_name[name] = forecasting.extend_series(model, shared, change, 0)
        else:
            changed, columns = (
                extend_data(change),
                [resolve_name(key, shared.variables) for key in change or {}],
            )
            inputs_by_name[name] = shared.assign(
                {key: changed[key].variable.fillna(shared[key].variable) for key in columns}
            )
    return inputs_by_name
