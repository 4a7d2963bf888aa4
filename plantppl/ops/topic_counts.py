"""Variational Bayes for regularized LDA: the E-step for a block of pixels, and the M-step.

A pixel is a document with one word per band. Its E-step iterates, for each topic k:

    exp_log_theta[k] = exp(digamma(alpha + counts[k]))
    counts[k] = sum over the pixel's words w of exp_log_theta[k] * T[w, k] / (exp_log_theta @ T[w])

T = C @ exp(E[log b]), where b holds the topics and C is the word dependence matrix. `alpha` and `eta` are the
concentrations of the symmetric Dirichlet priors on the topic weights theta and on b. Arrays over the vocabulary are
(word, topic), so that each word's row is contiguous in memory.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from plantppl.ops.cpu import topic_counts as topic_counts_numba
from plantppl.ops.cpu.vectors import LANE_COUNT
from plantppl.ops.word_dependence import WordDependenceMatrix

MIN_LOG_PROBABILITY = -60.0  # the minimum of E[log b], which avoids subnormal float32 numbers
MIN_TABLE_VALUE = 1e-12
MAX_TILE_ELEMENTS = 2**26  # bounds the memory of the torch implementation


class IterationSchedule(NamedTuple):
    """The convergence settings of a pixel's fixed-point iteration.

    Attributes:
        max_iterations: The iteration limit on the CPU.
        tolerance: On the CPU, stop when the L1 change in the counts is below this fraction of the pixel's words.
        prune_threshold: On the CPU, drop a topic from a pixel when its count is below this fraction of the words.
        momentum: The strength of the acceleration, from 0 (the plain iteration) to 1.
        torch_iterations: The fixed iteration count of the torch implementation, in which a convergence test would
            synchronize with the device. On average it converges as far as `tolerance` does.
    """

    max_iterations: int
    tolerance: float
    prune_threshold: float
    momentum: float
    torch_iterations: int


TRAINING_SCHEDULE = IterationSchedule(60, 2e-3, 0.02, 1.0, 25)
PREDICTION_SCHEDULE = IterationSchedule(200, 6e-4, 0.02, 1.0, 40)
EXACT_SCHEDULE = IterationSchedule(3000, 2e-6, 1e-8, 0.0, 3000)


@dataclass(frozen=True)
class WordTable:
    """The matrix T of word likelihoods, with normalized rows.

    Attributes:
        normalized_rows: The rows of T divided by their sums: float32 (word, topic), zero-padded to a multiple of
            `LANE_COUNT` columns.
        log_row_sums: The logarithm of each row's sum, (word,).
        topic_count: The number of topics, without the padding.
    """

    normalized_rows: Tensor
    log_row_sums: Tensor
    topic_count: int

    @classmethod
    def from_likelihoods(cls, likelihoods: Tensor) -> Self:
        """Build the table from positive `likelihoods` (word, topic)."""
        topic_count = likelihoods.shape[1]
        row_sums = likelihoods.sum(1, keepdim=True)
        normalized = (likelihoods / row_sums).clamp(min=MIN_TABLE_VALUE).float()
        padded = pad(normalized, (0, -topic_count % LANE_COUNT)).contiguous()
        return cls(padded, row_sums[:, 0].log().float(), topic_count)


@dataclass(frozen=True)
class SufficientStatistics:
    """The sufficient statistics of a block of pixels for the M-step. Combine blocks with `+`.

    Attributes:
        word_counts: The expected number of assignments of each word to each topic, (word, topic).
        elbo: The pixels' term of the evidence lower bound (ELBO), a scalar.
        pixel_count: The number of pixels that are not missing, a scalar.
    """

    word_counts: Tensor
    elbo: Tensor
    pixel_count: Tensor

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        return SufficientStatistics(
            self.word_counts + other.word_counts, self.elbo + other.elbo, self.pixel_count + other.pixel_count
        )


def infer_topic_counts(
    words: Tensor,
    table: WordTable,
    alpha: float,
    topic_mask: Tensor | None = None,
    schedule: IterationSchedule = PREDICTION_SCHEDULE,
) -> Tensor:
    """Infer the expected number of each pixel's words that each topic generated.

    Args:
        words: Word indices (pixel, band), negative for a missing pixel.
        table: The word likelihoods.
        alpha: The concentration of the prior on the topic weights.
        topic_mask: The topics that each pixel's label permits, bool (pixel, topic). None permits all.
        schedule: The convergence settings.

    Returns:
        The counts (pixel, topic), NaN for a missing pixel.
    """
    return run_e_step(words, table, alpha, topic_mask, schedule, collect_statistics=False)[0]


def compute_sufficient_statistics(
    words: Tensor,
    table: WordTable,
    alpha: float,
    topic_mask: Tensor | None = None,
    schedule: IterationSchedule = TRAINING_SCHEDULE,
) -> SufficientStatistics:
    """Run the E-step on `words` (pixel, band) under `topic_mask` (pixel, topic), skipping missing pixels."""
    _, word_counts, elbo = run_e_step(words, table, alpha, topic_mask, schedule, collect_statistics=True)
    return SufficientStatistics(word_counts[:, : table.topic_count], elbo, (words[:, 0] >= 0).sum())


def compute_geometric_mean(concentration: Tensor) -> Tensor:
    """Compute exp(E[log b]) under the Dirichlet distribution of each column of `concentration` (word, topic)."""
    return (concentration.digamma() - concentration.sum(0).digamma()).clamp(min=MIN_LOG_PROBABILITY).exp()


def run_m_step(
    word_counts: Tensor,
    exp_log_topics: Tensor,
    dependence: WordDependenceMatrix,
    eta: float,
    iteration_count: int = 2,
) -> Tensor:
    """Run the M-step, which attributes each word's count to the words that contribute to its probability through C.

    Args:
        word_counts: The expected counts from the E-step, (word, topic).
        exp_log_topics: The current exp(E[log b]), (word, topic).
        dependence: C.
        eta: The concentration of the prior on the topics.
        iteration_count: The number of fixed-point iterations.

    Returns:
        The concentrations of the topics' posterior, (word, topic).
    """
    for iteration in range(iteration_count):
        count_ratios = word_counts / (dependence @ exp_log_topics)
        concentration = eta + exp_log_topics * dependence.multiply_transposed(count_ratios)
        if iteration < iteration_count - 1:
            exp_log_topics = compute_geometric_mean(concentration)
    return concentration


def compute_dirichlet_kl(concentration: Tensor, eta: float) -> Tensor:
    """Sum KL(Dirichlet(column) || Dirichlet(eta)) over the columns of `concentration` (word, topic)."""
    column_sums = concentration.sum(0, dtype=torch.float64)
    vocabulary_size = len(concentration)
    # Most entries still equal the prior and contribute 0. On a GPU, selecting the others would synchronize.
    if concentration.is_cpu:
        concentration = concentration[(concentration - eta).abs() > 1e-5 * eta]
    entries = concentration.double()
    word_terms = (entries - eta) * entries.digamma() - entries.lgamma() + math.lgamma(eta)
    prior_sum = vocabulary_size * eta
    topic_terms = (
        column_sums.lgamma() - (column_sums - prior_sum) * column_sums.digamma() - math.lgamma(prior_sum)
    )
    return word_terms.sum() + topic_terms.sum()


def compute_completion_log_likelihood(words: Tensor, topics: Tensor, alpha: float) -> Tensor:
    """Score document completion: infer the topic weights from the even bands, and predict the odd bands.

    Args:
        words: Word indices, (pixel, band).
        topics: Word probabilities (band, level, topic), from this package or any other.
        alpha: The concentration of the prior on the topic weights.

    Returns:
        The mean log probability of the level in each odd band, (pixel,).
    """
    word_probs = topics.flatten(0, 1)
    weights = infer_topic_counts(words[:, ::2], WordTable.from_likelihoods(word_probs), alpha) + alpha
    held_out_probs = torch.bmm(embedding(words[:, 1::2], word_probs), weights[..., None])[..., 0]
    band_totals = weights @ topics[1::2].sum(1).T
    return (held_out_probs / band_totals).log().mean(1)


def update_topic_counts(
    tile: Tensor, counts: Tensor, alpha: float, topic_mask: Tensor | None = None
) -> Tensor:
    """Apply one differentiable fixed-point update to `counts` (pixel, topic).

    `tile` (pixel, band, topic) holds the table's row for each word, and `topic_mask` is (pixel, topic).
    """
    return _compute_expected_counts(tile, _compute_exp_log_theta(counts, alpha, topic_mask))


def initialize_topic_counts(tile: Tensor, topic_mask: Tensor | None = None) -> Tensor:
    """Compute the counts (pixel, topic) after one update from uniform weights, for `tile` (pixel, band, topic)."""
    return tile.sum(1) if topic_mask is None else _compute_expected_counts(tile, topic_mask.to(tile.dtype))


def run_e_step(
    words: Tensor,
    table: WordTable,
    alpha: float,
    topic_mask: Tensor | None,
    schedule: IterationSchedule,
    collect_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the E-step with numba on the CPU, and otherwise with `run_e_step_torch`, which documents the shapes."""
    if words.device.type != "cpu":
        return run_e_step_torch(words, table, alpha, topic_mask, schedule, collect_statistics)
    # This runs in worker threads, and a large torch operation would start a thread pool in each. So use numpy.
    counts = np.empty((len(words), table.topic_count), np.float32)
    absolute_tolerance = schedule.tolerance * words.shape[1]
    word_counts, elbo = topic_counts_numba.run_e_step(
        words.int().contiguous().numpy(),
        table.normalized_rows.numpy(),
        table.log_row_sums.numpy(),
        float(alpha),
        np.empty((0, 0), bool) if topic_mask is None else topic_mask.contiguous().numpy(),
        (schedule.max_iterations, absolute_tolerance, schedule.prune_threshold, schedule.momentum),
        counts,
        collect_statistics,
    )
    return torch.from_numpy(counts), torch.from_numpy(word_counts), torch.tensor(elbo, dtype=torch.float64)


def run_e_step_torch(
    words: Tensor,
    table: WordTable,
    alpha: float,
    topic_mask: Tensor | None,
    schedule: IterationSchedule,
    collect_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the E-step on any device, for `words` (pixel, band) and `topic_mask` (pixel, topic).

    Returns:
        The topic counts (pixel, topic), the word counts (word, topic) and the pixels' ELBO term. Without
        `collect_statistics`, the word counts have no rows and the ELBO term is 0.
    """
    band_count, topic_count = words.shape[1], table.topic_count
    chunk_size = max(1, MAX_TILE_ELEMENTS // (band_count * topic_count))
    count_chunks = []
    elbo = words.new_zeros((), dtype=torch.float64)
    word_counts = table.normalized_rows.new_zeros(
        len(table.normalized_rows) if collect_statistics else 0, topic_count
    )
    for start in range(0, max(len(words), 1), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk_mask = None if topic_mask is None else topic_mask[rows]
        is_observed = words[rows, :1] >= 0
        chunk_words = words[rows].clamp(min=0)
        tile = embedding(chunk_words, table.normalized_rows[:, :topic_count])
        counts, exp_log_theta = _iterate_with_momentum(tile, alpha, chunk_mask, schedule)
        count_chunks.append(counts.where(is_observed, math.nan))
        if collect_statistics:
            normalizers = torch.bmm(tile, exp_log_theta[..., None])
            responsibilities = tile * ((exp_log_theta * is_observed)[:, None] / normalizers)
            word_counts.index_add_(0, chunk_words.ravel(), responsibilities.flatten(0, 1))
            topic_terms = (
                (alpha + counts.double()).lgamma() - math.lgamma(alpha) - torch.xlogy(counts, exp_log_theta)
            )
            constant = math.lgamma(topic_count * alpha) - math.lgamma(topic_count * alpha + band_count)
            word_terms = normalizers[..., 0].log() + table.log_row_sums[chunk_words]
            elbo = elbo + ((word_terms.sum(1) + topic_terms.sum(1) + constant) * is_observed[:, 0]).sum()
    return torch.cat(count_chunks), word_counts, elbo


def _iterate_with_momentum(
    tile: Tensor, alpha: float, topic_mask: Tensor | None, schedule: IterationSchedule
) -> tuple[Tensor, Tensor]:
    """Return the final counts and the `exp_log_theta` that produced them, both (pixel, topic).

    As in the numba implementation, each update starts from counts extrapolated by over-relaxation and momentum.
    """
    extrapolated = counts = initialize_topic_counts(tile, topic_mask)
    for iteration in range(1, schedule.torch_iterations + 1):
        exp_log_theta = _compute_exp_log_theta(extrapolated, alpha, topic_mask)
        previous_counts = counts
        counts = _compute_expected_counts(tile, exp_log_theta)
        if schedule.momentum:
            momentum_factor = schedule.momentum * max(iteration - 2, 0) / (iteration + 1)
            extrapolated = counts.lerp(extrapolated, -schedule.momentum * topic_counts_numba.OVER_RELAXATION)
            extrapolated = extrapolated.add(counts - previous_counts, alpha=momentum_factor)
            extrapolated = extrapolated.maximum(counts / 2)
        else:
            extrapolated = counts
    return counts, exp_log_theta


def _compute_expected_counts(tile: Tensor, exp_log_theta: Tensor) -> Tensor:
    return exp_log_theta * (torch.bmm(tile, exp_log_theta[..., None]).reciprocal().mT @ tile)[:, 0]


def _compute_exp_log_theta(counts: Tensor, alpha: float, topic_mask: Tensor | None) -> Tensor:
    """Compute exp(E[log theta]) (pixel, topic), up to a factor per pixel."""
    exp_log_theta = (counts + alpha).digamma().clamp(min=-40).exp()
    return exp_log_theta if topic_mask is None else exp_log_theta * topic_mask
