"""The commands for `StateSpace`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plantppl.cli.families import Commands
from plantppl.cli.options import (
    create_option,
    parse_key_values,
    parse_series_options,
    print_scores,
    read_series_files,
    save_figures,
    split_names,
    write_result,
)

if TYPE_CHECKING:
    import xarray as xr

    from plantppl.models.state_space import StateSpace


class StateSpaceCommands(Commands["StateSpace"]):
    """The commands of `StateSpace`."""

    def create_model(
        self,
        target: Annotated[str, create_option("The column to estimate, or a comma-separated list.")],
        sensors: Annotated[
            str | None, create_option("Columns that respond to the plant, such as stem,slab_ec.")
        ] = None,
        drivers: Annotated[
            str | None, create_option("Columns that act on the plant, such as temp,irrigation,cultivar.")
        ] = None,
        effects: Annotated[
            str | None, create_option("The factors of a trial, such as genotype,genotype:treatment,block.")
        ] = None,
        position: Annotated[
            str | None, create_option("The ROW,COLUMN columns with each series' coordinates in a trial.")
        ] = None,
        latent: Annotated[str, create_option("continuous, discrete or layered.")] = "continuous",
        architecture: Annotated[str, create_option("structured or paper.")] = "structured",
        likelihood: Annotated[
            str,
            create_option(
                "normal, student, positive, counts or proportion; or as brix=normal,fruits=counts."
            ),
        ] = "normal",
        errors: Annotated[
            str | None, create_option("Columns with each value's known sd, as in area=area_sd.")
        ] = None,
        stages: Annotated[int, create_option("The number of stages of a discrete or layered latent.")] = 4,
        enumerate_stages: Annotated[
            bool,
            create_option(
                "Marginalize the stage by Pyro's enumeration, which is much slower.", "--enumerate-stages"
            ),
        ] = False,
        supervised: Annotated[
            bool, create_option("Paper: train on labeled steps only.", "--supervised")
        ] = False,
        units: Annotated[int, create_option("Paper: the width of each layer.")] = 128,
        state_size: Annotated[int, create_option("Paper: the size of the continuous state.")] = 8,
        regression: Annotated[
            float, create_option("Paper: the weight of each label's regression term.")
        ] = 10.0,
    ) -> StateSpace:
        """A sparsely measured trait, such as sugar content, from daily sensors and drivers."""
        from plantppl.models.state_space import StateSpace

        parsed_likelihood = parse_key_values(likelihood, "--likelihood") if "=" in likelihood else likelihood
        return StateSpace(
            split_names(target),
            split_names(sensors),
            split_names(drivers),
            latent,
            architecture,
            effects=split_names(effects),
            position=split_names(position),
            likelihood=parsed_likelihood,
            errors=parse_key_values(errors, "--errors") if errors else None,
            stages=stages,
            enumerate_stages=enumerate_stages,
            supervised=supervised,
            units=units,
            state_size=state_size,
            regression=regression,
        )

    def get_reader_option_group(self) -> Callable[..., dict[str, Any]]:
        return parse_series_options

    def read_data(self, paths: Sequence[Path], reader_options: dict[str, Any]) -> xr.Dataset:
        return read_series_files(paths, reader_options)

    def write_prediction(
        self, model: StateSpace, data: xr.Dataset, output: Path, horizon: float | None = None, **options: Any
    ) -> None:
        from plantppl.decide.forecasting import predict_with_horizon
        from plantppl.timeseries.grid import to_table

        if horizon is None:
            prediction = model.predict(data, **options)
        else:
            prediction = predict_with_horizon(model, data, horizon, **options)
        write_result(prediction, output, lambda result: to_table(result.drop_dims("component")))

    def run_demo(self, output_directory: Path, seed: int) -> list[Path]:
        import plantppl as pp
        from plantppl.evaluate.families import get_evaluator

        typer.echo(
            "Sugar content of tomatoes from stem diameter and weather (simulated). Four of 16 beds held out:"
        )
        data = pp.simulate.greenhouse(seed=seed)
        model = pp.StateSpace(
            "brix", ["stem"], ["irrigation", "temp", "radiation", "vpd", "co2", "warmth", "truss"]
        )
        is_held_out = data["bed"].isin(data["bed"].values[::12]).values
        predictions = get_evaluator(model).predict_group_fold(
            model, data, is_held_out, lambda training_data: model.fit(training_data, seed=seed), 0.9
        )
        print_scores(pp.evaluate.score(model, predictions))

        test_data = data.isel(series=is_held_out)
        table_path = output_directory / "greenhouse.csv"
        write_result(data.drop_vars(["true_brix", "true_stress"]), table_path, pp.to_table)
        figure = pp.plots.series(model.predict(test_data.drop_vars("brix")), test_data, truth="true_brix")
        return [table_path, *save_figures(output_directory, {"brix.png": figure})]


ADAPTER = StateSpaceCommands()
