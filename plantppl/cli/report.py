"""The command that writes the HTML report."""

from pathlib import Path
from typing import Annotated, Any

import typer

from plantppl.cli.options import create_option
from plantppl.cli.saved_model import SavedModel


def write_report(
    saved: SavedModel,
    fold_arguments: dict[str, Any],
    fit_arguments: dict[str, Any],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write, such as report.html.")],
    title: Annotated[str | None, typer.Option(help="The page's heading.")] = None,
    validate: Annotated[bool, create_option("Whether to refit for held-out scores.", panel="Folds")] = True,
) -> None:
    """Write one HTML page on a saved model: inputs, plots, held-out scores and calibration."""
    from plantppl.reporting import page

    page.check_report_path(output, saved.input_paths)
    options = {
        "title": title,
        "sources": saved.input_paths,
        "validate": validate,
        **fold_arguments,
        **fit_arguments,
    }
    for finding in page.report(saved.model, saved.read_data(output), output, **options):
        typer.echo(f"{finding.subject}: {finding.text}")
    typer.echo(f"Saved {output}")
