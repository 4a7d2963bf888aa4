"""The report of `GrowthStages`."""

from collections.abc import Iterator

import xarray as xr

from plantppl.models.stages import GrowthStages
from plantppl.models.subsets import select_evenly_spaced
from plantppl.plots.stages import development_responses, onsets, stage_probabilities
from plantppl.reporting.families import Gallery, Reporter, describe_series_subset
from plantppl.reporting.figures import embed_figure
from plantppl.timeseries.grid import to_step_grid

MAX_PROBABILITY_SERIES = 4
MAX_ONSET_SERIES = 20


class GrowthStagesReporter(Reporter[GrowthStages]):
    """The title, text and figures of `GrowthStages`."""

    description = (
        "A growth-stage model: it gives the stage on every day, and the date each began, from a few ratings."
    )
    category_noun = "stage"

    def get_title(self, model: GrowthStages) -> str:
        return f"Growth stages from “{model.settings['target']}”"

    def get_fold_unit(self, data: xr.Dataset) -> str:
        return "series"

    def build_galleries(self, model: GrowthStages, data: xr.Dataset, interval: float) -> Iterator[Gallery]:
        steps = to_step_grid(data)
        subset = steps.isel(series=select_evenly_spaced(steps.sizes["series"], MAX_ONSET_SERIES))
        result = model.predict(subset, interval=interval)
        probability_result = result.isel(
            series=select_evenly_spaced(subset.sizes["series"], MAX_PROBABILITY_SERIES)
        )
        yield Gallery(
            "The stage on each day",
            f"{describe_series_subset(probability_result, steps)} "
            "The height of a band is the probability of that stage on that day.",
            [
                embed_figure(
                    stage_probabilities(probability_result, subset, model), "Stage probabilities over time"
                )
            ],
        )
        yield Gallery(
            "When each stage began",
            f"{describe_series_subset(subset, steps)} "
            "An arrow means that the stage may not have begun by the last day.",
            [embed_figure(onsets(result), "Onset dates")],
        )
        if model.encoding.weather_columns:
            yield Gallery(
                "How development responds to the weather",
                f"The fitted responses over the training range, with {interval:.0%} intervals.",
                [
                    embed_figure(
                        development_responses(model, interval=interval), "Responses of the development rate"
                    )
                ],
            )


ADAPTER = GrowthStagesReporter()
