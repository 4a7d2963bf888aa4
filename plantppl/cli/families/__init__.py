"""What the command line needs from each model family. Each module here implements it as `ADAPTER`.

These modules import nothing heavy at the top, so that `plantppl --help` does not wait for torch.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from plantppl.models.registry import import_adapter


class Commands[Estimator](Protocol):
    """The family-specific parts of the commands.

    Attributes:
        reference_options: The reader options that name a calibration file.
    """

    reference_options: tuple[str, ...] = ()

    def create_model(self, *args: Any, **options: Any) -> Estimator:
        """Return an unfitted model. The parameters are typer options, and the docstring is the command's help."""

    def get_reader_option_group(self) -> Callable[..., dict[str, Any]]:
        """Return a function from typer options to the `reader_options` of `read_data`, as JSON values."""

    def get_model_reader_options(self, model: Estimator) -> dict[str, Any]:
        """Return the reader options that the settings of `model` imply."""
        return {}

    def read_data(self, paths: Sequence[Path], reader_options: dict[str, Any]) -> Any:
        """Read the data files of a command."""

    def write_prediction(self, model: Estimator, data: Any, output: Path, **options: Any) -> None:
        """Write `model.predict(data, **options)` to `output`, a .csv or .nc file."""

    def run_demo(self, output_directory: Path, seed: int) -> list[Path]:
        """Fit simulated data, print held-out scores, save plots, and return the saved paths."""


def get_commands(kind: str) -> Commands[Any]:
    """Return the commands of the family `kind`."""
    return import_adapter(__name__, kind)
