"""A saved model and data for it: the input of `predict`, `report`, `plan`, `contrast` and `measure-next`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plantppl.cli.families import Commands, get_commands
from plantppl.cli.options import (
    Device,
    create_option,
    drop_none,
    get_parameters,
    is_time,
    parse_grid_option,
    parse_key_columns,
)
from plantppl.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

SEASON_GAP_DAYS = 180

reader_override = partial(create_option, panel="Reading, where it differs from `fit`")


@dataclass
class SavedModel:
    """A model file and its data, loaded lazily so that a command can check its own options first.

    Attributes:
        overrides: The reader options that replace those in the model file.
        prefix: What `start` and `end` follow in this command's flags.
    """

    model_file: Path
    paths: list[Path]
    overrides: dict[str, Any]
    device: str
    prefix: str

    @property
    def input_paths(self) -> list[Path]:
        return [self.model_file, *self.paths]

    @cached_property
    def model(self) -> Any:
        from plantppl.models.serialization import load

        return load(self.model_file).to(self.device)

    @property
    def reader_options(self) -> dict[str, Any]:
        return self.model.reading | self.overrides

    def read_data(self, output: Path | None) -> Any:
        """Read the data as `fit` did, except for `overrides`, and check that `output` is none of its files."""
        from plantppl.io.writing import check_output

        family = get_commands(self.model.kind)
        # Segmentation has a reader option `white` too, which is not a file.
        supported = set(get_parameters(family.get_reader_option_group())) - {"white"} | set(
            family.reference_options
        )
        self.reject_unsupported_options(self.overrides, supported)
        self._print_stored_references(family)
        data = family.read_data(self.paths, self.reader_options)
        if "start" not in self.overrides and _is_earlier_season(
            start := self.reader_options.get("start"), data
        ):
            raise InputError(
                f"The model was fitted with --start {start}, long before this data. "
                f"Give its own {self._format_flag('start')}."
            )
        if output is not None:
            check_output(output)  # now that the files which a manifest names are known
        return data

    def reject_unsupported_options(self, options: Iterable[str], supported: Iterable[str]) -> None:
        """Raise `InputError` for any of `options` that is not in `supported`."""
        if unsupported := sorted(set(options) - set(supported)):
            raise InputError(
                f"{self._format_flag(unsupported[0])} does not apply to a {self.model.kind} model."
            )

    def _format_flag(self, name: str) -> str:
        return (self.prefix if name in ("start", "end") else "--") + name

    def _print_stored_references(self, family: Commands[Any]) -> None:
        for name in family.reference_options:
            if name in self.reader_options and name not in self.overrides:
                typer.echo(
                    f"Cubes that name no {name} reference take {self.reader_options[name]}; --{name} changes that."
                )


def create_saved_model_options(*, has_date_options: bool = False) -> Callable[..., SavedModel]:
    """Return the option group that creates a `SavedModel`.

    Args:
        has_date_options: Whether the command has a `--start` or `--end` of its own. If not, they are short for
            `--series-start` and `--series-end`.
    """
    prefixes = ["--series-"] if has_date_options else ["--", "--series-"]
    starts, ends = ([prefix + name for prefix in prefixes] for name in ("start", "end"))

    def parse_options(
        model_file: Annotated[Path, typer.Argument(help="A file from `plantppl fit`.")],
        data: Annotated[list[Path], typer.Argument(help="The data files, which are read as in `fit`.")],
        series: Annotated[
            str | None, reader_override("The column that names each bed or plot, or none.")
        ] = None,
        time: Annotated[str | None, reader_override("The column of dates or day numbers.")] = None,
        series_start: Annotated[
            str | None, reader_override("When each series began: a date or a column.", *starts)
        ] = None,
        series_end: Annotated[
            str | None, reader_override("When each series ends: a date or a column.", *ends)
        ] = None,
        step: Annotated[str | None, reader_override("The time step, such as 1D or 6h.")] = None,
        dayfirst: Annotated[
            bool | None, reader_override("Whether 03/04/2024 is in April.", "--dayfirst/--monthfirst")
        ] = None,
        onsets: Annotated[
            bool | None,
            reader_override("Stages: whether the last file holds onset dates.", "--onsets/--no-onsets"),
        ] = None,
        white: Annotated[Path | None, reader_override("Topics: these cubes' white reference.")] = None,
        dark: Annotated[Path | None, reader_override("Topics: their dark reference.")] = None,
        grid: Annotated[
            str | None, reader_override("Segmentation: the pots of a tray, such as 3x6, or none.")
        ] = None,
        device: Device = "cpu",
    ) -> SavedModel:
        overrides = parse_key_columns(series, time) | drop_none(start=series_start, end=series_end, step=step)
        overrides |= drop_none(dayfirst=dayfirst, onsets=onsets, white=white, dark=dark) | parse_grid_option(
            grid
        )
        return SavedModel(model_file, data, overrides, device, prefixes[0])

    return parse_options


def _is_earlier_season(start: Any, data: xr.Dataset) -> bool:
    """Return whether `start` is a date from an earlier season than every observation in `data`."""
    if not is_time(start) or data["time"].dtype.kind != "M":
        return False
    days = (data["time"] - data["start"]).dt.days
    columns = [values for values in data.values() if "step" in values.dims]
    return not any((values.notnull() & (days < SEASON_GAP_DAYS)).any() for values in columns)
