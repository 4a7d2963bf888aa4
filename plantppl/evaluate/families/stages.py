"""Held-out scores of `GrowthStages`, and of the standard phenology baselines."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.evaluate.families import ForwardEvaluator
from plantppl.evaluate.families.stage_baselines import StagePrediction, find_onset_brackets, predict_baselines
from plantppl.evaluate.folds import FitFunction, get_series_groups, split_later_half
from plantppl.io.series.onsets import find_onset_columns
from plantppl.models.stages import GrowthStages
from plantppl.models.stages.preprocessing import get_raw_ratings
from plantppl.models.stages.scale import StageScale
from plantppl.names import find_name, resolve_name
from plantppl.timeseries.grid import GRID_DIMS, get_day_numbers, to_step_grid
from plantppl.timeseries.time_axis import to_day_numbers

MIN_PROBABILITY = 1e-15
MAX_BRACKET_DAYS = 10.0  # an onset is scored only between two visits that are at most this far apart
MAX_FORWARD_FOLDS = 8
ONSET_SCORES = ["onset_mae", "coverage", "overlap", "onsets"]


class GrowthStagesEvaluator(ForwardEvaluator[GrowthStages]):
    """Validation of `GrowthStages`."""

    def get_group_labels(self, model: GrowthStages, data: xr.Dataset, column: str | None) -> np.ndarray:
        return get_series_groups(data, column)

    def predict_group_fold(
        self,
        model: GrowthStages,
        data: xr.Dataset,
        is_held_out: np.ndarray,
        fit: FitFunction,
        interval: float,
        levels: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Predict the ratings and onsets of the held-out series from their drivers and sensors alone."""
        steps = _normalize_ratings(model, data)
        target = model.settings["target"]
        training_data = steps.isel(series=~is_held_out)
        test_data = steps.isel(series=is_held_out)
        if training_data[target].isnull().all() or test_data[target].isnull().all():
            return pd.DataFrame()
        return _build_prediction_table(
            fit(training_data), training_data, test_data.drop_vars(target), test_data, interval
        )

    def list_forward_cutoffs(self, model: GrowthStages, data: xr.Dataset) -> list[tuple[float, float]]:
        """Return ranges (first day, last day) that partition the later half of the visits."""
        steps = _normalize_ratings(model, data)
        is_rated = steps[model.settings["target"]].notnull().values
        return split_later_half(get_day_numbers(steps)[is_rated], MAX_FORWARD_FOLDS)

    def predict_forward_fold(
        self,
        model: GrowthStages,
        data: xr.Dataset,
        cutoff: tuple[float, float],
        fit: FitFunction,
        interval: float,
        levels: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Predict the ratings in the range `cutoff` from the drivers, and the ratings and sensors before it."""
        steps = _normalize_ratings(model, data)
        target = model.settings["target"]
        first_day, last_day = cutoff
        days = xr.DataArray(get_day_numbers(steps), dims=GRID_DIMS)
        observed_names = [
            target,
            *(resolve_name(name, steps.variables) for name in model.settings["sensors"]),
        ]
        history = steps.assign({name: steps[name].where(days < first_day) for name in observed_names})
        training_data = history.isel(series=days.values[:, 0] < first_day)
        test_data = steps.assign({target: steps[target].where((days >= first_day) & (days <= last_day))})
        is_tested = test_data[target].notnull().any("step").values
        table = _build_prediction_table(
            fit(training_data),
            training_data,
            history.isel(series=is_tested),
            test_data.isel(series=is_tested),
            interval,
        )
        return table[table["kind"] == "rating"]

    def score_predictions(self, model: GrowthStages, predictions: pd.DataFrame) -> pd.DataFrame:
        """Return the accuracy and log loss of ratings, and the error in days and the coverage of bracketed onsets.

        `coverage` is of the midpoint between two visits, which even a calibrated interval often misses. `overlap` is
        the fraction of intervals that contain any day between them, an upper bound on the true coverage. If most
        onsets are exact dates, their scores come first, because the ratings then only mark those dates.
        """
        scores = {}
        for method, rows in predictions.groupby("method", sort=False):
            ratings = rows[rows["kind"] == "rating"]
            onsets = rows[rows["kind"] == "onset"]
            overlaps_bracket = (onsets["lower"] <= onsets["latest"]) & (onsets["upper"] >= onsets["earliest"])
            scores[method] = {
                "accuracy": (ratings["likeliest"] == ratings["growth_stage"]).mean(),
                "log_loss": -np.log(ratings["probability"].clip(lower=MIN_PROBABILITY)).mean(),
                "ratings": len(ratings),
                "onset_mae": (onsets["estimate"] - onsets["observed"]).abs().mean(),
                "coverage": onsets["observed"].between(onsets["lower"], onsets["upper"]).mean(),
                "overlap": overlaps_bracket.mean(),
                "onsets": len(onsets),
            }
        table = pd.DataFrame.from_dict(scores, orient="index").rename_axis("method")
        all_onsets = predictions[predictions["kind"] == "onset"]
        if (all_onsets["earliest"] == all_onsets["latest"]).mean() > 0.5:
            return table[[*ONSET_SCORES, *table.columns.drop(ONSET_SCORES)]]
        return table


ADAPTER = GrowthStagesEvaluator()


def _normalize_ratings(model: GrowthStages, data: xr.Dataset) -> xr.Dataset:
    """Return `data` with its ratings in the target column alone, and all stage labels in an attribute for the folds."""
    steps = to_step_grid(data)
    target = model.settings["target"]
    stages = model.settings["stages"]
    ratings = get_raw_ratings(steps, target, stages)
    if ratings is None:
        raise InputError(f"The data has no ratings in '{target}' to score against.")
    labels = StageScale.from_ratings(stages, ratings, target).labels
    if rating_name := find_name(target, steps.variables):
        source_names = [rating_name]
    else:
        source_names = list(find_onset_columns(steps, labels).values())
    return (
        steps.drop_vars(source_names)
        .assign({target: (GRID_DIMS, ratings)})
        .assign_attrs(growth_stages=labels)
    )


def _build_prediction_table(
    model: GrowthStages,
    training_data: xr.Dataset,
    input_data: xr.Dataset,
    test_data: xr.Dataset,
    interval: float,
) -> pd.DataFrame:
    """Return a row for each method and each rating or onset in `test_data`.

    The fitted `model` sees only `input_data`. Onsets are in days since the series' first step.
    """
    ratings = model.encoding.encode_ratings(test_data)
    is_rated = ratings >= 0
    days = get_day_numbers(test_data)
    result = model.predict(input_data, interval=interval)
    probability = result["probability"].transpose(*GRID_DIMS, ...).values[is_rated]
    onsets = [
        to_day_numbers(result[name].values) - days[:, :1] for name in ("onset", "onset_lower", "onset_upper")
    ]
    predictions = {"model": StagePrediction(probability, *onsets)}
    predictions |= predict_baselines(model, training_data, test_data, interval)

    labels = np.array(model.stages, object)
    series_names = test_data["series"].values
    rated_stages = ratings[is_rated]
    observed_ratings = {
        "kind": "rating",
        "series": series_names[np.nonzero(is_rated)[0]],
        "time": test_data["time"].transpose(*GRID_DIMS).values[is_rated],
        "growth_stage": labels[rated_stages],
    }

    step_days = model.encoding.calendar.step_days
    last_step_below, first_step_reached = find_onset_brackets(ratings, len(labels))
    bracket_days = (first_step_reached - last_step_below) * step_days
    is_bracketed = (bracket_days > 0) & (bracket_days <= MAX_BRACKET_DAYS)
    series_index, stage_index = np.nonzero(is_bracketed)
    earliest_day = (last_step_below[is_bracketed] + 1) * step_days
    latest_day = first_step_reached[is_bracketed] * step_days
    observed_onsets = {
        "kind": "onset",
        "series": series_names[series_index],
        "growth_stage": labels[stage_index],
        "observed": (earliest_day + latest_day) / 2,
        "earliest": earliest_day,
        "latest": latest_day,
    }
    # An onset that is predicted after the series' end is scored as one step after the end.
    max_onset_day = (np.nanmax(days, axis=1) - days[:, 0])[series_index] + step_days

    tables = []
    for method, prediction in predictions.items():
        predicted_stages = prediction.probability.argmax(-1)
        rating_estimates = {
            "likeliest": labels[predicted_stages],
            "probability": prediction.probability[np.arange(len(rated_stages)), rated_stages],
            "confidence": prediction.probability.max(-1),
            "right": (predicted_stages == rated_stages).astype(float),
        }
        onset_estimates = {
            "estimate": np.fmin(prediction.onset[is_bracketed], max_onset_day),
            "lower": np.fmin(prediction.lower[is_bracketed], max_onset_day),
            "upper": np.fmin(prediction.upper[is_bracketed], max_onset_day),
        }
        tables.append(pd.DataFrame(observed_ratings | rating_estimates).assign(method=method))
        tables.append(pd.DataFrame(observed_onsets | onset_estimates).assign(method=method))
    return pd.concat(tables, ignore_index=True)
