"""`plantppl name-topics`: group the topics of a saved model into classes, without a refit."""

from pathlib import Path
from typing import Annotated

import typer

from plantppl.cli.families.topics import parse_topic_groups
from plantppl.cli.options import create_option, print_rows, split_names
from plantppl.errors import InputError


def run_name_topics(
    model_file: Annotated[Path, typer.Argument(help="A file from `plantppl fit topics`.")],
    classes: Annotated[str, create_option("The topics of each class: lesion=3+7,healthy=0+1.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The model file to write, such as named.nc.")
    ],
    healthy: Annotated[
        str | None, create_option("The class with no disease.", show_default="as in fit")
    ] = None,
    diseased: Annotated[
        str | None, create_option("The diseased classes.", show_default="all but the healthy")
    ] = None,
) -> None:
    """Group a saved model's topics into classes. `plantppl report` shows the topics."""
    from plantppl.io.writing import check_output
    from plantppl.models.serialization import load
    from plantppl.models.topics import SpectralTopics
    from plantppl.models.topics.results import describe_classes

    check_output(output, [model_file])
    if not (groups := parse_topic_groups(classes)):
        raise InputError("--classes is empty. Give the topics of each class, as in lesion=3+7,healthy=0+1.")
    model = load(model_file)
    if not isinstance(model, SpectralTopics):
        raise InputError(f"{model_file} holds a {model.kind} model, which has no topics.")
    model.name_topics(groups, healthy=healthy, diseased=split_names(diseased)).save(output)
    print_rows(describe_classes(model.fitted_state.classes, model.topic_spectra()))
    typer.echo(f"Saved {output}")
