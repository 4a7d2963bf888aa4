"""Batch and online variational Bayes. A step maps blocks of pixels to sufficient statistics, and sums them."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from plantppl.infer.checkpoint import Checkpoint
from plantppl.infer.training import RunContext, TrainingHistory, open_progress_bar
from plantppl.models.topics.batch import WordReader
from plantppl.models.topics.corpus.cubes import Cube
from plantppl.models.topics.corpus.stream import Corpus, RowChunk
from plantppl.models.topics.module import TopicModule
from plantppl.models.topics.state import TopicState
from plantppl.models.topics.training import TopicTraining
from plantppl.ops.topic_counts import (
    SufficientStatistics,
    WordTable,
    compute_dirichlet_kl,
    compute_geometric_mean,
    compute_sufficient_statistics,
    run_m_step,
)
from plantppl.parallel.maps import sum_tasks

MAX_FULL_BATCH_PIXELS = 16384  # above this, method="auto" is online
MAX_FULL_BATCH_STEPS = 100
MIN_ONLINE_STEPS = 12
ONLINE_BATCH_SIZE_RANGE = (4096, 131072)
BLOCK_PIXELS = {"cpu": 8192, "other": 131072}  # per E-step task, by device type


def train_variational(
    module: TopicModule,
    state: TopicState,
    cubes: Sequence[Cube],
    reader: WordReader,
    training: TopicTraining,
    run: RunContext,
    *,
    is_warm_start: bool,
) -> TrainingHistory:
    """Fit `module` to `cubes`, and add the steps to `state.step_count`."""
    corpus = Corpus(cubes, state.bands, run.seed, reader.labels)
    total_pixels = max(state.pixel_count, corpus.pixel_count) if is_warm_start else state.pixel_count
    previous_steps = state.step_count or 0
    history = maximize_bound(module, corpus, reader, total_pixels, training, run, previous_steps)
    state.step_count = previous_steps + len(history.loss)
    return history


def maximize_bound(
    module: TopicModule,
    corpus: Corpus,
    reader: WordReader,
    total_pixels: float,
    training: TopicTraining,
    run: RunContext,
    previous_steps: int = 0,
) -> TrainingHistory:
    """Maximize the ELBO for a corpus of `total_pixels`, after `previous_steps`. The loss is in nats per word."""
    is_small = corpus.pixel_count <= MAX_FULL_BATCH_PIXELS and training.batch_size is None
    is_full_batch = training.method == "batch" or (training.method == "auto" and is_small)
    steps_per_pass = 1 if is_full_batch else _count_steps_per_pass(corpus, training.batch_size)
    planned_steps = (
        MAX_FULL_BATCH_STEPS if is_full_batch else max(training.passes * steps_per_pass, MIN_ONLINE_STEPS)
    )
    step_count = min(planned_steps, training.steps)
    batches = enumerate(_iterate_batches(corpus, steps_per_pass, run.seed))
    # Each copy of the losses to the host synchronizes a GPU.
    sync_interval = 1 if is_full_batch or run.device.type == "cpu" else training.window

    previous_log_nu = module.log_nu.detach().clone()
    identity = f"{run.identity} {run.seed} {training}"
    checkpoint = Checkpoint(run.checkpoint, identity, [module.log_nu, previous_log_nu])
    losses = checkpoint.resume()
    pending_losses: list[Tensor] = []
    is_converged = False
    with open_progress_bar(step_count, run.progress) as show_progress, torch.no_grad():
        for step, chunk_indices in itertools.islice(batches, len(losses), step_count):
            if is_converged := is_full_batch and _has_plateaued(losses, training.tolerance):
                break
            nu = module.log_nu.exp()
            psi = compute_geometric_mean(nu)
            word_table = WordTable.from_likelihoods(module.dependence @ psi)
            e_step = functools.partial(compute_block_statistics, reader, word_table, module.alpha)
            totals = sum_tasks(e_step, _split_into_blocks(corpus, chunk_indices, run.device), run.device)

            batch_pixels = totals.pixel_count.clamp(min=1)
            scale = 1.0 if is_full_batch else total_pixels / batch_pixels
            bound = totals.elbo / batch_pixels - compute_dirichlet_kl(nu, module.eta) / (batch_pixels * scale)
            loss = -bound / reader.vocabulary.shape[0]
            # Each E-step restarts, so near the maximum a few pixels can reach worse local optima. Revert that step.
            if is_converged := is_full_batch and bool(losses) and float(loss) > losses[-1]:
                module.log_nu.copy_(previous_log_nu)
                break
            previous_log_nu.copy_(module.log_nu)
            target_nu = run_m_step(scale * totals.word_counts, psi, module.dependence, module.eta)
            step_size = 1.0 if is_full_batch else (training.tau + previous_steps + step) ** -training.kappa
            module.log_nu.copy_(nu.lerp(target_nu, step_size * (totals.pixel_count > 0)).log())

            pending_losses.append(loss)
            if len(pending_losses) == sync_interval or step + 1 == step_count:
                losses = losses + torch.stack(pending_losses).tolist()
                pending_losses = []
                checkpoint.save_if_due(losses)
                show_progress(len(losses), f"loss {losses[-1]:.4f}")
    checkpoint.discard()
    return TrainingHistory(np.array(losses), is_converged if is_full_batch else len(losses) == planned_steps)


def compute_block_statistics(
    reader: WordReader, word_table: WordTable, alpha: float, chunks: Sequence[RowChunk]
) -> SufficientStatistics:
    """Run the E-step for one block. The function is pure, and its arguments are picklable."""
    words, allowed_topics = reader.read(chunks)
    return compute_sufficient_statistics(words, word_table, alpha, allowed_topics)


def _count_steps_per_pass(corpus: Corpus, batch_size: int | None) -> int:
    batch_size = batch_size or int(np.clip(corpus.pixel_count / MIN_ONLINE_STEPS, *ONLINE_BATCH_SIZE_RANGE))
    return min(max(round(corpus.pixel_count / batch_size), 1), len(corpus.chunks))


def _has_plateaued(losses: list[float], tolerance: float) -> bool:
    return len(losses) > 1 and losses[-2] - losses[-1] < tolerance * abs(losses[-1])


def _iterate_batches(corpus: Corpus, steps_per_pass: int, seed: int) -> Iterator[np.ndarray]:
    """Yield the chunk indices of each step. Every pass visits each chunk once."""
    for pass_index in itertools.count():
        order = np.random.default_rng([seed, pass_index]).permutation(len(corpus.chunks))
        yield from _partition_chunks(order, corpus.chunk_sizes, steps_per_pass)


def _split_into_blocks(
    corpus: Corpus, chunk_indices: np.ndarray, device: torch.device
) -> list[list[RowChunk]]:
    """Group the chunks of one step into E-step tasks of up to about `BLOCK_PIXELS` pixels."""
    block_pixels = BLOCK_PIXELS["cpu" if device.type == "cpu" else "other"]
    block_count = 2 * math.ceil(corpus.chunk_sizes[chunk_indices].sum() / (2 * block_pixels))
    partitions = _partition_chunks(chunk_indices, corpus.chunk_sizes, block_count)
    return [[corpus.chunks[index] for index in partition] for partition in partitions]


def _partition_chunks(indices: np.ndarray, chunk_sizes: np.ndarray, partition_count: int) -> list[np.ndarray]:
    """Split `indices` into at most `partition_count` consecutive runs with about equal pixel counts."""
    ends = chunk_sizes[indices].cumsum()
    boundaries = np.arange(1, partition_count) * ends[-1] / partition_count
    split_points = np.searchsorted(ends - chunk_sizes[indices] / 2, boundaries)
    return [partition for partition in np.split(indices, split_points) if len(partition)]
