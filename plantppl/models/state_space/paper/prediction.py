"""Monte Carlo estimates and joint draws from the fitted paper model."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from plantppl.models.state_space.batch import StateSpaceBatch, StateSpaceEstimates
from plantppl.models.state_space.paper.paths import PathPosterior

if TYPE_CHECKING:
    from plantppl.models.state_space.paper.module import PaperBatch, PaperModule

ANTITHETIC_PAIR_COUNT = 16
MAX_CHUNK_CELLS = 60_000  # draws x series x steps


def compute_estimates(module: PaperModule, batch: StateSpaceBatch) -> StateSpaceEstimates:
    """Return the filtering estimates, as averages over fixed antithetic draws."""
    series_count, step_count = batch.date.shape
    # The noise is in step order and shared by all series, so no estimate depends on the batch or its length.
    shape = (step_count, ANTITHETIC_PAIR_COUNT, 1, sum(_list_noise_sizes(module)))
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32)).movedim(0, 2)
    noise = torch.cat([noise, -noise]).to(batch.date.device).expand(-1, series_count, -1, -1)
    signal, noise_sd, state = _simulate_in_chunks(module, module.prepare_batch(batch), noise)
    state_mean = state.mean(0)
    stage_count = module.latent_sizes.get("stage")
    return StateSpaceEstimates(
        mean=signal.mean(0),
        variance=signal.var(0),
        noise=noise_sd.square().mean(0).sqrt(),
        state=state_mean,
        state_variance=state.var(0),
        stage_probabilities=state_mean[..., -stage_count:] if stage_count else None,
    )


def sample_signal(module: PaperModule, batch: StateSpaceBatch, draws: int) -> tuple[Tensor, Tensor]:
    """Return joint posterior draws of the signal (draw, series, step, target), and the mean noise sd (target,)."""
    noise = torch.randn(draws, *batch.date.shape, sum(_list_noise_sizes(module)), device=batch.date.device)
    signal, noise_sd, _ = _simulate_in_chunks(module, module.prepare_batch(batch), noise)
    return signal, noise_sd.flatten(0, -2).mean(0)


def _list_noise_sizes(module: PaperModule) -> list[int]:
    """Return the number of standard normal values per step for the targets, then for each latent."""
    return [len(module.layout.targets), *module.latent_sizes.values()]


def _simulate_in_chunks(module: PaperModule, batch: PaperBatch, noise: Tensor) -> list[Tensor]:
    """Run `_simulate_posterior` on chunks of draws, and concatenate its results as float64."""
    chunks = noise.split(max(MAX_CHUNK_CELLS // batch.elbo_mask.numel(), 1))
    results = [_simulate_posterior(module, batch, chunk) for chunk in chunks]
    return [torch.cat(tensors).double() for tensors in zip(*results, strict=True)]


def _simulate_posterior(
    module: PaperModule, batch: PaperBatch, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' mean and sd, and the latents, for standard normal `noise` (draw, series, step, ...).

    The latents follow the guide, or the prior at steps with no sensor reading or label, as in a forecast.
    """
    target_noise, *latent_noises = noise.split(_list_noise_sizes(module), -1)
    posteriors = module.build_posteriors(batch, torch.addcmul(*module.regress_targets(batch), target_noise))
    uses_prior = batch.series.sensors.isnan().all(-1) & ~batch.is_labeled.any(-1) & batch.series.is_present
    uses_prior &= bool(module.layout.sensors)  # with no sensors, the guide was trained on such steps

    def select_value(
        posterior: PathPosterior, path_noise: Tensor, step: int, previous_value: Tensor, prior_sample: Tensor
    ) -> Tensor:
        posterior_sample = posterior.advance(step, previous_value, path_noise[..., step, :])
        return torch.where(uses_prior[:, step, None], prior_sample, posterior_sample)

    latents = {}
    for (name, prior), path_noise in zip(module.build_priors(batch).items(), latent_noises, strict=True):
        if uses_prior.any():
            latents[name] = prior.unroll(path_noise, partial(select_value, posteriors[name], path_noise))
        else:
            latents[name] = posteriors[name].transform_noise(path_noise)
    return *module.decode_targets(batch, latents), torch.cat([*latents.values()], -1)
