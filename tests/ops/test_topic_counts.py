import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from scipy.special import logsumexp
from sklearn.decomposition import LatentDirichletAllocation
from torch.distributions import Dirichlet, kl_divergence

from plantppl.ops import topic_counts
from plantppl.ops.cpu.topic_counts import run_e_step
from plantppl.ops.word_dependence import WordDependenceMatrix

ALPHA, LEVEL_COUNT = 0.04, 6
FIXED_SCHEDULE = topic_counts.IterationSchedule(
    max_iterations=8, tolerance=0.0, prune_threshold=0.0, momentum=0.0, torch_iterations=8
)


def make_corpus(pixel_count=30, band_count=40, topic_count=5, seed=0):
    """Return words (pixel, band) that mix two topics per pixel, and the topics' concentrations (word, topic)."""
    rng = np.random.default_rng(seed)
    centers = rng.integers(LEVEL_COUNT, size=(band_count, topic_count))
    concentration = 0.1 + 50 * np.exp(-abs(np.arange(LEVEL_COUNT)[:, None] - centers[:, None]) * 2.0)
    assignments = np.take_along_axis(
        rng.integers(topic_count, size=(pixel_count, 2)), rng.integers(2, size=(pixel_count, band_count)), 1
    )
    words = np.arange(band_count) * LEVEL_COUNT + centers[np.arange(band_count), assignments]
    return torch.tensor(words, dtype=torch.int32), torch.tensor(
        concentration.reshape(-1, topic_count), dtype=torch.float32
    )


def test_plain_lda_e_step_matches_scikit_learn():
    words, concentration = make_corpus()
    exp_log_topics = topic_counts.compute_geometric_mean(concentration)
    documents = csr_matrix(
        (np.ones(words.numel()), words.ravel(), np.arange(31) * 40), (30, len(concentration))
    )
    reference_lda = LatentDirichletAllocation(
        5, doc_topic_prior=ALPHA, max_iter=1, mean_change_tol=1e-8, max_doc_update_iter=2000
    ).fit(documents)
    reference_lda.exp_dirichlet_component_ = exp_log_topics.T.double().numpy().copy()
    gamma, word_counts = reference_lda._e_step(documents, cal_sstats=True, random_init=False)

    table = topic_counts.WordTable.from_likelihoods(exp_log_topics)
    np.testing.assert_allclose(
        topic_counts.infer_topic_counts(words, table, ALPHA, None, topic_counts.EXACT_SCHEDULE) + ALPHA,
        gamma,
        atol=0.02,
    )
    statistics = topic_counts.compute_sufficient_statistics(
        words, table, ALPHA, None, topic_counts.EXACT_SCHEDULE
    )
    np.testing.assert_allclose(statistics.word_counts, word_counts.T, atol=0.02)


@pytest.mark.parametrize("schedule", [FIXED_SCHEDULE, FIXED_SCHEDULE._replace(momentum=1.0)])
@given(st.integers(1, 70), st.sampled_from([1, 2, 7, 8, 9, 25, 260]), st.booleans(), st.integers(0, 99))
def test_numba_e_step_matches_torch(schedule, band_count, topic_count, is_labeled, seed):
    words, concentration = make_corpus(6, band_count, topic_count, seed)
    words[2] = -1
    table = topic_counts.WordTable.from_likelihoods(topic_counts.compute_geometric_mean(concentration))
    topic_mask = torch.arange(topic_count).expand(6, -1) % 3 == 0 if is_labeled else None
    counts, word_counts, elbo = topic_counts.run_e_step_torch(
        words, table, 0.3, topic_mask, schedule, collect_statistics=True
    )
    statistics = topic_counts.compute_sufficient_statistics(words, table, 0.3, topic_mask, schedule)
    actual_counts = topic_counts.infer_topic_counts(words, table, 0.3, topic_mask, schedule)
    torch.testing.assert_close(actual_counts, counts, atol=0.02, rtol=0.02, equal_nan=True)
    torch.testing.assert_close(statistics.word_counts, word_counts, atol=0.02, rtol=0.02)
    assert float(statistics.elbo) == pytest.approx(float(elbo), rel=1e-3)
    assert statistics.pixel_count == 5 and counts[2].isnan().all()
    assert topic_mask is None or not actual_counts.nan_to_num()[~topic_mask].any()


def test_elbo_matches_standard_lda_formula():
    words, concentration = make_corpus()
    exp_log_topics = topic_counts.compute_geometric_mean(concentration)
    table = topic_counts.WordTable.from_likelihoods(exp_log_topics)
    weights = Dirichlet(
        topic_counts.infer_topic_counts(words, table, ALPHA, None, topic_counts.EXACT_SCHEDULE).double()
        + ALPHA
    )
    log_theta = weights.concentration.digamma() - weights.concentration.sum(1, keepdim=True).digamma()
    expected = logsumexp((exp_log_topics[words].log() + log_theta[:, None]).numpy(), axis=2).sum()
    expected -= float(kl_divergence(weights, Dirichlet(torch.full((5,), ALPHA).double())).sum())
    assert float(
        topic_counts.compute_sufficient_statistics(
            words, table, ALPHA, None, topic_counts.EXACT_SCHEDULE
        ).elbo
    ) == pytest.approx(expected, rel=1e-4)

    divergence = kl_divergence(
        Dirichlet(concentration.T.double()), Dirichlet(torch.full((len(concentration),), 0.1).double())
    )
    assert float(topic_counts.compute_dirichlet_kl(concentration, 0.1)) == pytest.approx(
        float(divergence.sum()), rel=1e-5
    )


@given(st.integers(1, 29))
def test_block_statistics_are_additive(split_index):
    words, concentration = make_corpus()
    table = topic_counts.WordTable.from_likelihoods(topic_counts.compute_geometric_mean(concentration))
    full_statistics = topic_counts.compute_sufficient_statistics(words, table, ALPHA)
    summed_statistics = topic_counts.compute_sufficient_statistics(
        words[:split_index], table, ALPHA
    ) + topic_counts.compute_sufficient_statistics(words[split_index:], table, ALPHA)
    torch.testing.assert_close(vars(summed_statistics), vars(full_statistics))
    assert float(full_statistics.word_counts.sum()) == pytest.approx(words.numel())


def test_m_step_attributes_counts_through_dependence():
    pmi = torch.zeros(3, 3, 1, 2)
    pmi[1, 2, 0, 0] = 1  # one band of two levels; probability moves from the first to the second
    counts, exp_log_topics = torch.tensor([[4.0], [6.0]]), torch.tensor([[0.5], [0.5]])
    # The second word gets probability 0.1 from the first and 0.5 from itself, so 1 of its 6 counts goes to the first.
    statistics = topic_counts.run_m_step(
        counts, exp_log_topics, WordDependenceMatrix(pmi, 0.2), eta=0.02, iteration_count=1
    )
    torch.testing.assert_close(statistics, torch.tensor([[5.02], [5.02]]))
    torch.testing.assert_close(
        topic_counts.run_m_step(counts, exp_log_topics, WordDependenceMatrix(pmi, 0.0), 0.02), counts + 0.02
    )


def test_e_step_kernel_is_cached():
    words, concentration = make_corpus()
    topic_counts.infer_topic_counts(words, topic_counts.WordTable.from_likelihoods(concentration), ALPHA)
    new_dispatcher = numba.njit(cache=True)(run_e_step.py_func)
    new_dispatcher.compile(run_e_step.signatures[0])
    assert new_dispatcher.stats.cache_hits and not new_dispatcher.stats.cache_misses


def test_torch_e_step_allocates_only_on_input_device():
    words, concentration = make_corpus()
    statistics = topic_counts.compute_sufficient_statistics(
        words.to("meta"),
        topic_counts.WordTable.from_likelihoods(concentration.to("meta")),
        ALPHA,
        None,
        FIXED_SCHEDULE,
    )
    assert statistics.word_counts.is_meta and statistics.word_counts.shape == concentration.shape
