"""The command `trial`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plantppl.cli.options import check_result_path, create_option, print_rows, save_figures, write_result
from plantppl.cli.saved_model import SavedModel

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

MAX_PRINTED_GENOTYPES = 15


def run_trial(
    saved: SavedModel,
    genotype: Annotated[
        str, create_option("The column with each series' genotype.", panel="Trial")
    ] = "genotype",
    treatment: Annotated[
        str | None,
        create_option("The column with each series' treatment, to rank within each.", panel="Trial"),
    ] = None,
    top: Annotated[
        int | None,
        create_option("How many genotypes count as the top.", panel="Trial", show_default="a tenth"),
    ] = None,
    ascending: Annotated[
        bool, create_option("Rank the smallest mean first.", "--ascending", panel="Trial")
    ] = False,
    target: Annotated[
        str | None, create_option("Which target, if the model has several.", panel="Trial")
    ] = None,
    interval: Annotated[float, create_option("The probability mass of the intervals.", panel="Trial")] = 0.9,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write: .csv (a row per genotype and step) or .nc (everything).",
        ),
    ] = None,
    plots: Annotated[
        Path | None, typer.Option(help="A directory for ranking.png, heritability.png and spatial_map.png.")
    ] = None,
) -> None:
    """Genotype means, ranks, variance components and heritability over time, with intervals."""
    import plantppl as pp

    if output is not None:
        check_result_path(output, saved.input_paths)
    model, data = saved.model, saved.read_data(output)
    if plots is not None:
        plots.mkdir(parents=True, exist_ok=True)
    summary = pp.summarize_trial(
        model,
        data,
        genotype,
        treatment=treatment,
        top=top,
        ascending=ascending,
        target=target,
        interval=interval,
    )
    _print_summary(summary)
    if output is not None:
        write_result(summary, output, _to_genotype_table)
        typer.echo(f"Saved {output}")
    if plots is not None:
        figures = {
            "ranking.png": pp.plots.ranking(summary),
            "heritability.png": pp.plots.heritability(summary),
        }
        if "spatial_effect" in summary:
            figures["spatial_map.png"] = pp.plots.spatial_map(summary)
        for path in save_figures(plots, figures):
            typer.echo(f"Saved {path}")


def _to_genotype_table(summary: xr.Dataset) -> pd.DataFrame:
    cells = summary.drop_dims(["component", "series"], errors="ignore")
    table = cells.to_dataframe(list(cells["genotype_mean"].dims)).dropna(subset="genotype_mean")
    return table.set_index([name for name in ("time",) if name in table], append=True).reset_index()


def _print_summary(summary: xr.Dataset) -> None:
    from plantppl.decide.trials import format_step, select_step

    def format_estimate(row: xr.Dataset, name: str, specification: str = ".4g") -> str:
        estimate, lower, upper = (
            format(row[name + suffix].item(), specification) for suffix in ("", "_lower", "_upper")
        )
        return f"{estimate} ({lower} to {upper})"

    last = select_step(summary, None)
    typer.echo(
        f"{summary.attrs['target']} on {format_step(last)}, with {summary.attrs['interval']:.0%} intervals"
    )
    for treatment in last["treatment"].values if "treatment" in last.dims else [None]:
        ranked = (last if treatment is None else last.sel(treatment=treatment)).sortby("rank")
        typer.echo("" if treatment is None else f"\n{treatment}:")
        rows = [ranked.sel(genotype=name) for name in ranked["genotype"].values[:MAX_PRINTED_GENOTYPES]]
        cells = [
            (
                row["genotype"].item(),
                format_estimate(row, "genotype_mean"),
                format_estimate(row, "rank", ".0f"),
                f"{row['probability_top'].item():.0%}",
            )
            for row in rows
        ]
        print_rows([("genotype", "mean", "rank", f"P(top {summary.attrs['top']})"), *cells])
        if omitted_count := ranked.sizes["genotype"] - len(rows):
            typer.echo(f"  ... and {omitted_count} more genotypes")
    typer.echo(f"\nHeritability: {format_estimate(last, 'heritability', '.2f')}. Variance components:")
    print_rows(
        (name, format_estimate(last.sel(component=name), "variance")) for name in last["component"].values
    )
