import numpy as np
import pytest
import torch

import plantppl as pp
from plantppl.evaluate.topic_metrics import compute_coherence, compute_perplexity


@pytest.fixture(scope="module")
def cubes():
    leaves = pp.simulate.leaves(leaves=4, days=[9], size=(32, 64), bands=40)
    return [cube.assign_coords(mask=cube["labels"] > 0) for cube in leaves]


def test_perplexity_equals_number_of_equiprobable_levels():
    words = torch.arange(6) * 8 + torch.randint(4, (50, 6), generator=torch.Generator().manual_seed(0))
    topics = torch.full((2, 6, 8), 1e-9)
    topics[0, :, :4] = topics[1, :, 4:] = 1 / 24
    assert compute_perplexity(topics, words, alpha=1e-4) == pytest.approx(4, rel=1e-3)
    assert compute_perplexity(torch.full((2, 6, 8), 1 / 48), words, alpha=0.04) == pytest.approx(8)


def test_perplexity_is_independent_of_test_set_size(cubes):
    model = pp.SpectralTopics(8).fit(cubes[:2])
    assert pp.evaluate.perplexity(model, [cubes[2]] * 4) == pytest.approx(
        pp.evaluate.perplexity(model, cubes[2])
    )


def test_coherence_separates_co_occurring_from_disjoint_words():
    topics = torch.zeros(1, 10, 2)
    topics[..., 0] = 0.1
    co_occurring = torch.tensor([[0] * 10, [1] * 10])
    disjoint = 1 - torch.eye(10).long()
    for levels, expected in ((co_occurring, 1), (disjoint, -1)):
        assert compute_coherence(
            topics, levels + 2 * torch.arange(10), np.arange(len(levels))
        ) == pytest.approx(expected)


def test_choose_topics_reports_higher_perplexity_for_too_few_topics(cubes):
    scores = pp.evaluate.choose_topics(pp.SpectralTopics(), cubes[:2], cubes[2:], [1, 8])
    assert scores.loc[8, "perplexity"] < 0.8 * scores.loc[1, "perplexity"]
