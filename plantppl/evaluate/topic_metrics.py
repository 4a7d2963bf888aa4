"""Perplexity and coherence of topic models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from plantppl.models.topics import SpectralTopics
from plantppl.models.topics.corpus.cubes import SpectralData, to_cubes
from plantppl.models.topics.corpus.stream import Corpus
from plantppl.ops.topic_counts import compute_completion_log_likelihood

SCORED_PIXELS = 8192
TOP_WORD_COUNT = 10


def perplexity(model: SpectralTopics, data: SpectralData) -> float:
    """Compute the document-completion perplexity on a sample of the pixels. Lower is better.

    Half of each pixel's bands are predicted from the other half, so the result does not depend on the size of
    `data`. It is comparable only between models with the same `levels`, `smoothing` and `even_light`.

    Args:
        model: A fitted model.
        data: A cube or a table of spectra, or a list of them, usually held out from the fit.

    Returns:
        The effective number of levels among which the model chooses for an unseen band.

    Raises:
        InputError: The model is not fitted, or `data` has no valid pixel or lacks the model's wavelengths.
    """
    words, _ = sample_words(model, data)
    return compute_perplexity(get_topic_probabilities(model), words, model.settings["alpha"])


def coherence(model: SpectralTopics, data: SpectralData) -> float:
    """Compute how strongly each topic's ten most probable words co-occur. Higher is better.

    Words co-occur if they are in the same block of 5 x 5 pixels, or in the same row of a table.

    Args:
        model: A fitted model.
        data: A cube or a table of spectra, or a list of them. A sample of the pixels is used.

    Returns:
        The mean normalized pointwise mutual information (NPMI) over word pairs and topics, from -1 to 1.

    Raises:
        InputError: The model is not fitted, or `data` has no valid pixel or lacks the model's wavelengths.
    """
    return compute_coherence(get_topic_probabilities(model), *sample_words(model, data))


def choose_topics(
    model: SpectralTopics,
    training: SpectralData,
    held: SpectralData,
    counts: Sequence[int] = (5, 10, 25, 50),
    **fit_options: Any,
) -> pd.DataFrame:
    """Fit a clone of `model` for each number of topics, and score it on held-out data.

    Args:
        model: The model whose other settings apply. It need not be fitted, and is not modified.
        training: The data to fit.
        held: The held-out data to score.
        counts: The numbers of topics to compare.
        **fit_options: Passed to `SpectralTopics.fit`.

    Returns:
        The columns `perplexity` and `coherence`, indexed by `topics`.

    Raises:
        InputError: A count is out of range, or the data or an option is invalid.
    """
    models = (model.clone(topics=count).fit(training, **fit_options) for count in counts)
    rows = [
        {"perplexity": perplexity(fitted, held), "coherence": coherence(fitted, held)} for fitted in models
    ]
    return pd.DataFrame(rows, pd.Index(counts, name="topics"))


def get_topic_probabilities(model: SpectralTopics) -> Tensor:
    """Return the word probabilities (topic, band, level) of `model`, on the CPU."""
    return torch.from_numpy(model.topic_spectra()["probability"].values)


def sample_words(model: SpectralTopics, data: SpectralData) -> tuple[Tensor, np.ndarray]:
    """Return the words (pixel, band) of a sample of the pixels, and their co-occurrence block IDs (pixel,)."""
    corpus = Corpus(to_cubes(data, model.settings["min_ndvi"]), model.build_predictor())
    sample = corpus.sample(SCORED_PIXELS).select_finite()
    return model.vocabulary.encode(sample.spectra).cpu().clamp(min=0), sample.block_ids


def compute_perplexity(topics: Tensor, words: Tensor, alpha: float) -> float:
    """Return the perplexity of `words` (pixel, band) under any word probabilities (topic, band, level)."""
    probabilities = topics.permute(1, 2, 0).contiguous()
    log_likelihoods = [
        compute_completion_log_likelihood(batch, probabilities, alpha) for batch in words.split(1024)
    ]
    return float((-torch.cat(log_likelihoods).mean()).exp())


def compute_coherence(topics: Tensor, words: Tensor, block_ids: np.ndarray) -> float:
    """Return the coherence on `words` (pixel, band) of any word probabilities (topic, band, level)."""
    top_words = topics.flatten(1).topk(min(TOP_WORD_COUNT, topics[0].numel())).indices
    unique_ids, block_indices = np.unique(block_ids, return_inverse=True)
    block_count = len(unique_ids)
    has_word = (words[:, top_words // topics.shape[2]] == top_words).float()  # (pixel, topic, word)
    occurrences = torch.zeros(block_count, *top_words.shape).index_add_(
        0, torch.from_numpy(block_indices), has_word
    )
    presence = occurrences.clamp(max=1)
    joint = torch.einsum("bki,bkj->kij", presence, presence) / block_count
    marginal = joint.diagonal(dim1=1, dim2=2)
    npmi = (joint / (marginal[:, :, None] * marginal[:, None])).log() / -joint.log()
    npmi = npmi.where(joint > 0, -1.0).where(joint < 1, 1.0)
    return float(npmi[:, ~torch.eye(top_words.shape[1], dtype=torch.bool)].mean())
