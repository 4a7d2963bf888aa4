"""Estimates and joint draws from a fitted discrete or layered model."""

from typing import TYPE_CHECKING, NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.nn.functional import one_hot, pad

from plantppl.models.state_space.batch import StateSpaceBatch, StateSpaceEstimates
from plantppl.models.state_space.structured.batch import gather_slots
from plantppl.models.state_space.structured.module import StructuredSample
from plantppl.models.state_space.structured.prediction import StructuredPredictor, add_feature_uncertainty

if TYPE_CHECKING:
    from plantppl.models.state_space.staged.module import StagedBatch, StagedModule


class StagedSample(NamedTuple):
    """One run of the model with a sampled stage."""

    structured: StructuredSample  # including the stage's offsets and effects
    scales: dict[str, Tensor]
    stage: Tensor  # (series, step), counted from 0


def compute_estimates(
    module: StagedModule, structured_predictor: StructuredPredictor, batch: StateSpaceBatch, smooth: bool
) -> StateSpaceEstimates:
    """Infer the stage probabilities from the sensors, then the continuous latents given those probabilities."""
    probabilities = module.infer_stage_probabilities(module.prepare_batch(batch), smooth)
    estimates = structured_predictor(module.augment_batch(batch, probabilities), smooth)
    offsets = module.sensor_offsets[:, : len(module.structured.layout.sensors)]
    state_offsets = pad(probabilities @ offsets, (0, len(module.layout.targets)))
    return estimates._replace(
        state=torch.cat([estimates.state + state_offsets, probabilities], -1),
        state_variance=torch.cat([estimates.state_variance, probabilities * (1 - probabilities)], -1),
        stage_probabilities=probabilities,
    )


def sample_signal(module: StagedModule, batch: StateSpaceBatch, draws: int) -> tuple[Tensor, Tensor]:
    """Return joint posterior draws of the signal (draw, series, step, target), and the noise sd (target,)."""
    prepared = module.prepare_batch(batch, all_steps=True)
    traces = (poutine.trace(run_guide_with_stage).get_trace(module, prepared) for _ in range(draws))
    samples = (poutine.replay(run_model_with_stage, trace)(module, prepared) for trace in traces)
    signal = torch.stack([sample.structured.signal for sample in samples])
    # The stage is sampled, so its indicators add no driver variance.
    predictor = module.structured.build_predictor()
    curve_variance = predictor.compute_curve_variance(prepared.structured)
    return add_feature_uncertainty(predictor, signal, module.augment_batch(batch), curve_variance)


def run_model_with_stage(module: StagedModule, batch: StagedBatch) -> StagedSample:
    """Run the model without its observations, with the stage sampled instead of marginalized."""
    emissions = module.sample_emission_model(batch)
    stage = pyro.sample("latent_stage", emissions.chain)
    indicators = one_hot(stage, module.stage_count).to(emissions.base_signal)
    slot_indicators = gather_slots(indicators, batch.structured.slots)
    sample = emissions.structured_sample
    features = sample.features.clone()
    features[..., module.stage_features] = slot_indicators
    sample = sample._replace(
        features=features,
        level=sample.level + indicators @ module.sensor_offsets[:, : sample.level.shape[-1]],
        signal=emissions.base_signal + slot_indicators @ emissions.stage_effects,
    )
    return StagedSample(sample, emissions.scales, stage)


def run_guide_with_stage(module: StagedModule, batch: StagedBatch) -> None:
    """Run the guide, then sample the stage from its exact posterior given those draws, the sensors and labels."""
    trace = poutine.trace(module.guide).get_trace(batch)
    with poutine.block():
        emissions = poutine.replay(module.sample_emission_model, trace)(batch)
    log_likelihood = torch.stack(emissions.compute_log_likelihoods()).sum(0)
    pyro.sample("latent_stage", emissions.chain.condition(log_likelihood))
