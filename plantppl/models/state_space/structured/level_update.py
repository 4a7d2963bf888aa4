"""The update of the sensors' levels by the labels, which matters where a sensor has a gap."""

from typing import TYPE_CHECKING

import torch

from plantppl.distributions.latent_path import mask_missing_observations
from plantppl.models.state_space.batch import StateSpaceBatch
from plantppl.models.state_space.structured.whitening import compute_marginals
from plantppl.ops import kalman
from plantppl.ops.scan import scan

if TYPE_CHECKING:
    from plantppl.models.state_space.structured.prediction import SeriesPosterior, StructuredPredictor


def condition_levels_on_labels(
    predictor: StructuredPredictor, batch: StateSpaceBatch, posterior: SeriesPosterior
) -> kalman.Moments:
    """Return the moments (series, step, sensor) of the levels, given the readings and the labels.

    Through the linear terms, each label is one more noisy reading of each level on its step.
    """
    module, terms, priors = predictor.module, predictor.module.terms, posterior.priors
    averages, covariance = posterior.level_averages
    linear_weights = predictor.weight_mean[:, : terms.input_count * terms.memory_count]
    level_weights = linear_weights.unflatten(-1, (-1, terms.memory_count))[:, len(module.layout.inputs) :]
    level_variance = covariance[..., 0, 0].clamp(min=1e-12).unsqueeze(-1)
    gains = terms.compute_level_gains_by_step(batch)
    slope = torch.einsum("stih,th,mih->stim", covariance[..., 0], gains, level_weights) / level_variance

    labels, label_precision = module.compute_label_evidence(posterior.batch, posterior.features, priors)
    label_weight = label_precision * priors.noise.square()  # 1 for a label with no known error
    residuals = (labels - posterior.features @ predictor.weight_mean.T).unsqueeze(-2)
    # A series' labels share its deviation and the curves, so together they count as fewer independent readings.
    decay = 0.5 ** (1 / predictor.scales["deviation_half_life"])
    inflation = 1 + 2 * (scan(decay, label_weight) - label_weight)
    shared_variance = predictor.scales["deviation_sd"].square() + predictor.compute_curve_variance(
        posterior.batch
    )
    other_variance = (
        predictor.compute_input_variance(batch, covariance).unsqueeze(-2) - slope**2 * level_variance
    )
    noise_variance = (inflation * shared_variance + label_precision.reciprocal()).unsqueeze(-2)
    weighted_slope = slope / (noise_variance + other_variance.clamp(min=0))

    values, precision = mask_missing_observations(*module.compute_sensor_evidence(posterior.batch, priors))
    state = (averages[..., 0] - priors.drive).unsqueeze(-1)
    information = precision * values + (weighted_slope * (slope * state + residuals)).sum(-1)
    precision = precision + (weighted_slope * slope).sum(-1)
    values = information / precision.masked_fill(precision == 0, 1.0)
    mean, variance = compute_marginals(priors.state.dynamics, values, precision, posterior.smooth)
    return kalman.Moments(priors.drive + mean, variance)
