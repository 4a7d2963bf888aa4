"""The standard phenology baselines: the calendar date, degree days, photothermal time and a chill gate.

Each baseline reduces a series to one nondecreasing `covariate` (series, step), and has thresholds for each cultivar.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import xarray as xr
from torch import Tensor

from plantppl.models.stages import GrowthStages
from plantppl.models.stages.batch import GrowthStageBatch
from plantppl.nn.development import chill_gate

BASE_TEMPERATURE_GRID = np.linspace(-3, 1.5, 19)  # in sds of the temperature, from its mean
START_FRACTION_GRID = np.linspace(0, 0.9, 10)  # as fractions of the time to the first onset
CHILL_GRID = {
    "base": BASE_TEMPERATURE_GRID,
    "limit": np.linspace(-0.9, 0.9, 7),  # the highest temperature that chills, in sds from the mean
    # The requirement, as a fraction of the typical chill by the last onset.
    "fraction": np.linspace(0.1, 1.6, 16),
    "floor": np.linspace(0, 0.3, 6),
    "width": np.linspace(0.3, 0.1, 3),
}
COARSE_STRIDE = 3  # of the exhaustive search that precedes the coordinate search in `CHILL_GRID`
MIN_DAY_LENGTH_AUTOCORRELATION = 0.995  # per day; no other weather is this smooth
MAX_TRAINING_SERIES = 300
PSEUDO_PROBABILITY = 1e-4  # so that a stage that is absent from training has a finite log loss

type Rate = Callable[[GrowthStageBatch], Tensor]  # the covariate's increments, (series, step)


class StagePrediction(NamedTuple):
    """The predictions of one method. Onsets are in days since the series' first step.

    Attributes:
        probability: (rating, stage), at each rated step.
        onset: (series, stage), the point estimate.
        lower: (series, stage), the lower bound of its interval.
        upper: (series, stage), the upper bound.
    """

    probability: np.ndarray
    onset: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def find_onset_brackets(ratings: np.ndarray, stage_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps (series, stage) of the last rating below each stage and the first at or above it, or NaN."""
    step = np.arange(ratings.shape[1], dtype=float)
    stage = np.arange(stage_count)[:, None]
    is_below = (ratings[:, None] >= 0) & (ratings[:, None] < stage)
    last_step_below = np.fmax.reduce(np.where(is_below, step, np.nan), axis=-1)
    first_step_reached = np.fmin.reduce(np.where(ratings[:, None] >= stage, step, np.nan), axis=-1)
    return last_step_below, first_step_reached


def predict_baselines(
    model: GrowthStages, training_data: xr.Dataset, test_data: xr.Dataset, interval: float
) -> dict[str, StagePrediction]:
    """Return the predictions of each baseline for `test_data`. The fitted `model` encodes the data.

    Ratings are predicted by logistic regression on the covariate. An onset is predicted where the covariate reaches
    its mean at the training onsets of the same categories, with an interval from the quantiles of the training
    residuals.
    """
    training_batch = model.batch(training_data).expand_window().limit_series(MAX_TRAINING_SERIES)
    test_batch = model.batch(test_data).expand_window()
    batches = (training_batch, test_batch)
    stage_count = len(model.stages)
    ratings = training_batch.ratings.numpy(force=True)
    last_step_below, first_step_reached = find_onset_brackets(ratings, stage_count)
    onset_steps = (last_step_below + first_step_reached + 1) / 2

    training_groups, test_groups = _find_category_groups(model, batches)

    def compute_residuals(covariate: np.ndarray) -> np.ndarray:
        thresholds = _estimate_thresholds(covariate, onset_steps, training_groups, training_groups)
        return (onset_steps - _find_crossing_steps(covariate, thresholds))[np.isfinite(onset_steps)]

    covariates = {"date": [batch.season_step.numpy(force=True) for batch in batches]}
    for method, rate in _fit_rates(model, training_batch, compute_residuals):
        covariates[method] = [_accumulate(rate, batch) for batch in batches]

    is_training_rating = ratings >= 0
    is_test_rating = test_batch.ratings.numpy(force=True) >= 0
    predictions = {}
    for method, (training_covariate, test_covariate) in covariates.items():
        probability = _predict_by_logistic_regression(
            training_covariate[is_training_rating],
            ratings[is_training_rating],
            test_covariate[is_test_rating],
            stage_count,
        )
        thresholds = _estimate_thresholds(training_covariate, onset_steps, training_groups, test_groups)
        residuals = compute_residuals(training_covariate)
        margins = (
            np.quantile(residuals, [(1 - interval) / 2, (1 + interval) / 2]) if residuals.size else (0, 0)
        )
        crossing_steps = _find_crossing_steps(test_covariate, thresholds)
        onset_days = ((crossing_steps + margin) * model.pair.step_days for margin in (0, *margins))
        predictions[method] = StagePrediction(probability, *onset_days)
    return predictions


def _fit_rates(
    model: GrowthStages, batch: GrowthStageBatch, compute_residuals: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[str, Rate]]:
    """Yield each temperature baseline, with the rate whose covariate has the least absolute residuals on `batch`."""
    if not model.settings["temperature"]:
        return

    def compute_error(rate: Rate) -> float:
        return float(abs(compute_residuals(_accumulate(rate, batch))).sum())

    start_steps = START_FRACTION_GRID * model.pair.rate.first_onset_step
    degree_day_rates = [
        partial(_compute_degrees, base=base, start_step=start_step)
        for start_step, base in product(start_steps, BASE_TEMPERATURE_GRID)
    ]
    yield "degree days", min(degree_day_rates, key=compute_error)

    min_autocorrelation = MIN_DAY_LENGTH_AUTOCORRELATION**model.pair.step_days**2
    for index, column in enumerate(model.encoding.weather_columns[1:], 1):
        if column.autocorrelation > min_autocorrelation and column.low >= 0:
            offset = column.mean / column.sd
            rates = [
                partial(_scale_by_day_length, rate, input_index=index, offset=offset)
                for rate in degree_day_rates
            ]
            yield "photothermal", min(rates, key=compute_error)
            break

    is_before_last_onset = batch.age <= model.pair.rate.last_onset_age
    typical_chill: dict[float, float] = {
        limit: float((_find_chill_steps(batch, limit) * is_before_last_onset).sum(1).mean()) + 1
        for limit in CHILL_GRID["limit"]
    }

    def build_chill_rate(base: float, limit: float, fraction: float, floor: float, width: float) -> Rate:
        requirement = fraction * typical_chill[limit]
        return partial(
            _compute_gated_degrees, base=base, limit=limit, requirement=requirement, floor=floor, width=width
        )

    grids = list(CHILL_GRID.values())
    candidates: Iterable[tuple[float, ...]] = product(*(grid[::COARSE_STRIDE] for grid in grids))
    for axis in [*range(len(grids))] * 2 + [0]:
        best = min(candidates, key=lambda point: compute_error(build_chill_rate(*point)))
        candidates = [(*best[:axis], value, *best[axis + 1 :]) for value in grids[axis]]
    yield "chilling", build_chill_rate(*best)


def _compute_degrees(batch: GrowthStageBatch, base: float, start_step: float = -np.inf) -> Tensor:
    """Return the standardized temperature above `base` from `start_step` on, (series, step)."""
    return (batch.inputs[..., 0] - base).relu() * (batch.season_step >= start_step)


def _scale_by_day_length(rate: Rate, batch: GrowthStageBatch, input_index: int, offset: float) -> Tensor:
    """Return `rate` times the day length. `offset` undoes the centering of that input."""
    return rate(batch) * (batch.inputs[..., input_index] + offset).relu()


def _find_chill_steps(batch: GrowthStageBatch, limit: float) -> Tensor:
    """Return 1.0 at the steps of growth whose standardized temperature is below `limit`, and 0.0 elsewhere."""
    return (batch.inputs[..., 0] < limit) * batch.growth_mask


def _compute_gated_degrees(
    batch: GrowthStageBatch, base: float, limit: float, requirement: float, floor: float, width: float
) -> Tensor:
    """Return the degrees above `base`, times a gate that opens as the steps below `limit` reach `requirement`."""
    chill = _find_chill_steps(batch, limit).cumsum(-1)
    return _compute_degrees(batch, base) * chill_gate(chill, requirement, floor=floor, width=width)


def _accumulate(rate: Rate, batch: GrowthStageBatch) -> np.ndarray:
    return (rate(batch) * batch.growth_mask).cumsum(-1).numpy(force=True)


def _find_category_groups(model: GrowthStages, batches: Iterable[GrowthStageBatch]) -> list[np.ndarray]:
    """Return an index (series,) for each of the two `batches`, equal where series have the same categories."""
    category_inputs = model.pair.rate.category_inputs
    training, test = (batch.inputs[:, -1, category_inputs].numpy(force=True) for batch in batches)
    group_index = np.unique(np.vstack([training, test]), axis=0, return_inverse=True)[1]
    return np.split(group_index, [len(training)])


def _estimate_thresholds(
    covariate: np.ndarray, onset_steps: np.ndarray, groups: np.ndarray, requested_groups: np.ndarray
) -> np.ndarray:
    """Return the mean covariate at `onset_steps` (series, stage) within each of `requested_groups`, (request, stage).

    A group with no onset gets the mean of all groups. A stage with no onset at all gets infinity.
    """
    has_onset = np.isfinite(onset_steps)
    values = np.take_along_axis(covariate, np.where(has_onset, onset_steps, 0).astype(int), 1) * has_onset
    pooled_means = np.where(has_onset.any(0), values.sum(0) / has_onset.sum(0).clip(min=1), np.inf)
    is_same_group = (requested_groups[:, None] == groups).astype(float)
    counts = is_same_group @ has_onset
    return np.where(counts > 0, is_same_group @ values / counts.clip(min=1), pooled_means)


def _find_crossing_steps(covariate: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the first step at which the covariate reaches each of `thresholds` (series, stage), or the step count."""
    return np.stack([(covariate < threshold[:, None]).sum(1) for threshold in thresholds.T], -1)


def _predict_by_logistic_regression(
    training_values: np.ndarray, ratings: np.ndarray, test_values: np.ndarray, stage_count: int
) -> np.ndarray:
    """Return the stage probabilities (rating, stage) at `test_values`, by multinomial logistic regression."""
    from sklearn.linear_model import LogisticRegression

    probability = np.zeros((len(test_values), stage_count))
    rated_stages = np.unique(ratings)
    if len(rated_stages) > 1:
        mean, sd = training_values.mean(), training_values.std() or 1.0
        regression = LogisticRegression(alpha=0.01, max_iter=2000)
        regression.fit((training_values[:, None] - mean) / sd, ratings)
        probability[:, rated_stages] = regression.predict_proba((test_values[:, None] - mean) / sd)
    else:
        probability[:, rated_stages] = 1.0
    return (probability + PSEUDO_PROBABILITY) / (1 + PSEUDO_PROBABILITY * stage_count)
