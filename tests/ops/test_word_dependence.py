import itertools

import numpy as np
import torch

from plantppl.ops.word_dependence import (
    WordDependenceMatrix,
    compute_positive_pmi,
    count_pairs,
    mark_word_occurrences,
)


def test_dependence_matches_brute_force_positive_pmi():
    band_count, level_count, block_count = 4, 5, 300
    rng = np.random.default_rng(0)
    block_indices = np.repeat(np.arange(block_count), 3)
    word_levels = (
        rng.integers(level_count, size=block_count)[block_indices, None]
        + rng.integers(2, size=(900, band_count))
    ) % level_count
    words = word_levels + level_count * np.arange(band_count)
    occurrences = mark_word_occurrences(
        torch.tensor(words), torch.tensor(block_indices), block_count, level_count
    )
    pmi = compute_positive_pmi(count_pairs(occurrences), block_count, min_group_count=2)

    blocks_by_word = [set(block_indices[(words == word).any(1)]) for word in range(band_count * level_count)]
    expected = np.zeros((band_count * level_count,) * 2)
    for a, b in itertools.permutations(range(band_count * level_count), 2):
        if abs(a // level_count - b // level_count) <= 1 and abs(a % level_count - b % level_count) <= 1:
            expected[a, b] = np.log(
                max(
                    len(blocks_by_word[a] & blocks_by_word[b])
                    * block_count
                    / len(blocks_by_word[a])
                    / len(blocks_by_word[b]),
                    1,
                )
            )
    expected = 0.7 * np.eye(len(blocks_by_word)) + 0.3 * expected / expected.sum(0)
    identity = torch.eye(len(blocks_by_word))
    np.testing.assert_allclose(WordDependenceMatrix(pmi, 0.3) @ identity, expected, atol=1e-5)
    np.testing.assert_allclose(
        WordDependenceMatrix(pmi, 0.3).multiply_transposed(identity), expected.T, atol=1e-5
    )
    np.testing.assert_array_equal(WordDependenceMatrix(pmi, 0.0) @ identity, identity)
    assert not compute_positive_pmi(count_pairs(occurrences), block_count, min_group_count=block_count).any()
