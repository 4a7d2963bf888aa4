"""Rough estimates from the training data, which scale the priors and initialize the fit."""

from dataclasses import dataclass

import numpy as np
import torch
from pyro.distributions import StudentT
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import one_hot

from plantppl.distributions.stage_chain import StageChain
from plantppl.errors import InputError
from plantppl.models.stages.batch import GrowthStageBatch

# Heavy tails, so that an outlier such as a cloud in an NDVI series does not change the stage.
SENSOR_DEGREES_OF_FREEDOM = 4.0
MIN_SENSOR_SD = 0.05
MAX_EM_ELEMENTS = 2_000_000  # series x window x stages
EM_ITERATIONS = 4
TYPICAL_SEASON_COUNT = 5


@dataclass(frozen=True)
class SensorEstimates:
    """The distribution of standardized sensor readings in each stage.

    Attributes:
        mean: (stage, sensor), the location of the readings.
        sd: (stage, sensor), their scale.
        weight: (sensor,), the factor on the log likelihood of a reading, below 1 where residuals are correlated.
    """

    mean: np.ndarray
    sd: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True)
class InitialValues:
    """A summary of the training seasons. An age is a number of steps of development.

    Attributes:
        typical_season_step: (age,), the mean `season_step` at each age.
        typical_inputs: (season, age, input), synthetic seasons from cool to warm; None without inputs.
        onset_ages: (stage - 1,), the approximate age at each onset.
        sensors: None without sensors.
    """

    typical_season_step: np.ndarray
    typical_inputs: np.ndarray | None
    onset_ages: np.ndarray
    sensors: SensorEstimates | None


def estimate_initial_values(batch: GrowthStageBatch, stage_count: int, target: str) -> InitialValues:
    """Estimate the typical season, the onset ages and the sensor levels from a batch on the CPU."""
    typical_season_step, typical_inputs = _estimate_typical_season(batch)
    age = batch.window_age.clamp(min=1)
    is_rated = batch.ratings >= 0
    if is_rated.any():
        onset_ages = _estimate_onsets_from_ratings(
            age[is_rated].numpy(), batch.ratings[is_rated].numpy(), stage_count
        )
    elif not batch.sensor_readings.isnan().all():
        onset_ages = _estimate_onsets_from_sensors(age.numpy(), batch.sensor_readings.numpy(), stage_count)
    else:
        raise InputError(f"'{target}' has no ratings, and there are no sensor readings to infer stages from.")
    min_duration = 0.002 * onset_ages[-1] + 0.1
    onset_ages = np.cumsum(np.diff(onset_ages, prepend=0).clip(min=min_duration))
    sensors = None
    if batch.sensor_readings.shape[-1]:
        max_series = MAX_EM_ELEMENTS // (batch.ratings.shape[1] * stage_count) + 1
        sensors = _estimate_sensor_levels(batch.limit_series(max_series), torch.tensor(onset_ages))
    return InitialValues(typical_season_step, typical_inputs, onset_ages, sensors)


def _estimate_typical_season(batch: GrowthStageBatch) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `typical_season_step` and `typical_inputs`. Input 0 varies by season; the others are at their means."""
    is_growing = batch.growth_mask.numpy() > 0
    age_index = batch.age.numpy()[is_growing].round().astype(int).clip(min=1) - 1
    counts = np.bincount(age_index, minlength=2)
    observed_ages = np.flatnonzero(counts)

    def average_by_age(values: np.ndarray) -> np.ndarray:
        means = np.bincount(age_index, values)[observed_ages] / counts[observed_ages]
        return np.interp(np.arange(counts.size), observed_ages, means)

    input_columns = batch.inputs.numpy()[is_growing].T
    typical_inputs = np.zeros((TYPICAL_SEASON_COUNT, counts.size, len(input_columns)))
    for input_index, values in enumerate(input_columns):
        typical_inputs[..., input_index] = mean = average_by_age(values)
        if input_index == 0:
            z_scores = ndtri(np.linspace(0.1, 0.9, TYPICAL_SEASON_COUNT)) / 0.88  # rescaled to sd 1
            sd = average_by_age((values - mean[age_index]) ** 2) ** 0.5
            typical_inputs[..., 0] += np.outer(z_scores, sd)
    typical_season_step = average_by_age(batch.season_step.numpy()[is_growing])
    return typical_season_step, typical_inputs if len(input_columns) else None


def _estimate_onsets_from_ratings(age: np.ndarray, ratings: np.ndarray, stage_count: int) -> np.ndarray:
    """Return the onset ages (stage - 1,) by matching the quantiles of `age` and `ratings`, both (visit,).

    As many visits precede an onset as were rated below its stage. Onsets outside the rated stages are extrapolated.
    """
    ages, visit_counts = np.unique(age, return_counts=True)
    min_stage, max_stage = ratings.min(), ratings.max()
    rated_stages = slice(min_stage, max_stage + 1)
    rated_stage_count = max_stage + 1 - min_stage
    # A pseudocount gives a positive duration to an intermediate stage with no ratings.
    counts = np.bincount(ratings, minlength=stage_count).astype(float)
    counts[rated_stages] = (counts[rated_stages] + 0.25) * len(age) / (len(age) + 0.25 * rated_stage_count)
    interior_onsets = np.interp(
        counts.cumsum()[min_stage:max_stage], visit_counts.cumsum() - visit_counts / 2, ages
    )
    mean_duration = max((ages[-1] - ages[0]) / rated_stage_count, ages[-1] / stage_count / 2)
    earliest_age = max(ages[0] - mean_duration * (min_stage + 1), 0)
    earlier_onsets = np.linspace(earliest_age, ages[0], min_stage + 2)[1:-1]
    later_onsets = ages[-1] + mean_duration * (np.arange(stage_count - 1 - max_stage) + 0.5)
    return np.concatenate([earlier_onsets, interior_onsets, later_onsets])


def _estimate_onsets_from_sensors(age: np.ndarray, readings: np.ndarray, stage_count: int) -> np.ndarray:
    """Return the least-squares change points (stage - 1,) of the pooled readings, by dynamic programming.

    `age` is (series, window), and `readings` is (series, window, sensor).
    """
    is_observed = ~np.isnan(readings)
    observed_ages = age[is_observed.any(-1)]
    bin_edges = np.linspace(observed_ages.min() - 0.5, observed_ages.max() + 0.5, max(101, 2 * stage_count))
    bin_index = np.searchsorted(bin_edges, age).clip(1, len(bin_edges) - 1)
    bin_totals = np.zeros((2, len(bin_edges), readings.shape[-1]))
    np.add.at(bin_totals[0], bin_index, is_observed)
    np.add.at(bin_totals[1], bin_index, np.nan_to_num(readings).clip(-4, 4))

    # The segment between each pair of edges, as (start edge, end edge, sensor).
    counts, sums = bin_totals.cumsum(1)[:, None] - bin_totals.cumsum(1)[:, :, None]
    is_segment = np.triu(np.ones(sums.shape[:2]), 1) > 0
    segment_scores = np.where(is_segment, (sums**2 / counts.clip(min=1)).sum(-1), -np.inf)
    best_scores = segment_scores[0]
    backpointers = []
    for _ in range(stage_count - 1):
        scores = best_scores[:, None] + segment_scores
        backpointers.append(scores.round(6).argmax(0))
        best_scores = scores.max(0)
    boundaries = [len(bin_edges) - 1]
    for previous_edge in reversed(backpointers):
        boundaries.append(previous_edge[boundaries[-1]])
    return bin_edges[boundaries[:0:-1]]


def _estimate_sensor_levels(batch: GrowthStageBatch, onset_ages: Tensor) -> SensorEstimates:
    """Fit a Student-t distribution for each stage and sensor by EM, under a chain that follows the age."""
    stage_count = len(onset_ages) + 1
    onset_scale = 0.03 * onset_ages[-1]
    chain = StageChain.from_thresholds(batch.window_age / onset_scale, onset_ages / onset_scale)
    is_rated = (batch.ratings >= 0).unsqueeze(-1)
    rating_log_likelihood = (one_hot(batch.ratings.clamp(min=0), stage_count) - 1.0).double() * 6 * is_rated
    observed_mask = (~batch.sensor_readings.isnan()).double()
    values = batch.sensor_readings.nan_to_num().unsqueeze(-2)  # (series, window, 1, sensor)

    log_likelihood = rating_log_likelihood
    robust_weight = torch.ones_like(values)
    for _ in range(EM_ITERATIONS):
        responsibility = chain.smoothed(log_likelihood).unsqueeze(-1) * observed_mask.unsqueeze(-2)
        count = responsibility.sum((0, 1))
        fit_weight = responsibility * robust_weight
        mean = (fit_weight * values).sum((0, 1)) / (fit_weight.sum((0, 1)) + 0.1)
        residual = values - mean
        sum_of_squares = (fit_weight * residual**2).sum((0, 1))
        pooled_variance = (sum_of_squares.sum(0) + 1) / (count.sum(0) + 1)
        sd = ((sum_of_squares + 5 * pooled_variance) / (count + 5)).sqrt().clamp(min=MIN_SENSOR_SD)
        z_score = residual / sd
        robust_weight = (SENSOR_DEGREES_OF_FREEDOM + 1) / (SENSOR_DEGREES_OF_FREEDOM + z_score**2)
        expected_z_score = (responsibility * z_score.clamp(-3, 3)).sum(-2)
        sensor_weight = _compute_sensor_weights(expected_z_score.numpy(), observed_mask.numpy() > 0)
        log_density = StudentT(SENSOR_DEGREES_OF_FREEDOM, mean, sd).log_prob(values)
        reading_weight = (observed_mask * torch.tensor(sensor_weight)).unsqueeze(-2)
        log_likelihood = rating_log_likelihood + (log_density * reading_weight).sum(-1)
    return SensorEstimates(mean.numpy(), sd.numpy(), sensor_weight)


def _compute_sensor_weights(residuals: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Return the effective sample size per reading (sensor,), from the auto- and cross-correlation of residuals.

    Both arguments are (series, window, sensor).
    """
    sensor_count = residuals.shape[-1]
    weights = []
    for sensor in range(sensor_count):
        series_index = np.nonzero(is_observed[..., sensor])[0]
        values = residuals[..., sensor][is_observed[..., sensor]]
        is_same_series = series_index[1:] == series_index[:-1]
        autocorrelation = max(
            _compute_correlation(values[1:][is_same_series], values[:-1][is_same_series]), 0
        )
        redundancy = 1.0
        for other_sensor in set(range(sensor_count)) - {sensor}:
            overlap = is_observed[..., sensor] & is_observed[..., other_sensor]
            correlation = _compute_correlation(
                residuals[..., sensor][overlap], residuals[..., other_sensor][overlap]
            )
            redundancy += abs(correlation) * overlap.sum() / max(len(values), 1)
        weights.append((1 - autocorrelation) / (1 + autocorrelation) / redundancy)
    return np.array(weights)


def _compute_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return the uncentered correlation, shrunk toward 0 so that it is defined for empty vectors."""
    return float(x @ y / np.sqrt((x @ x + 1) * (y @ y + 1)))
