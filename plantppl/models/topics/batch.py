"""Cubes as tensors of words, for the Pyro model and for variational Bayes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plantppl.infer.training import select_minibatch_indices
from plantppl.models.topics.corpus.cubes import Cube
from plantppl.models.topics.corpus.labels import DEFAULT_COORDINATE, LabelEncoder
from plantppl.models.topics.corpus.stream import Corpus, RowChunk
from plantppl.models.topics.corpus.vocabulary import Vocabulary
from plantppl.models.topics.measurements.module import Observations
from plantppl.models.topics.state import TopicState

MAX_BATCH_VALUES = 2**25  # the default limit of pixels x bands x topics


@dataclass(frozen=True)
class TopicBatch:
    """A sample of pixels as documents.

    Attributes:
        words: Word indices (pixel, band).
        total_pixels: The size of the corpus that the sample represents.
        allowed_topics: For a supervised fit, the boolean mask (pixel, topic) that the labels imply.
        measurements: The observed cases of each measurement, if the data has any.
    """

    words: Tensor
    total_pixels: float
    allowed_topics: Tensor | None = None
    measurements: list[Observations] | None = None

    @property
    def scale(self) -> float:
        """The number of corpus pixels that each pixel represents."""
        return self.total_pixels / len(self.words)

    def select_minibatch(self, size: int, step: int, seed: int) -> TopicBatch:
        """Return the `size` pixels for the SVI step `step`."""
        indices = select_minibatch_indices(len(self.words), size, step, seed)
        allowed_topics = None if self.allowed_topics is None else self.allowed_topics[indices]
        return TopicBatch(self.words[indices], self.total_pixels, allowed_topics, self.measurements)


@dataclass(frozen=True)
class WordReader:
    """Reads row chunks as words. It is picklable, and independent of the size of the corpus.

    Attributes:
        vocabulary: Converts spectra to words.
        labels: The labels of a supervised fit.
        allowed_by_class: Which topics each class may use (class + 1, topic). The last row is for unlabeled pixels.
    """

    vocabulary: Vocabulary
    labels: LabelEncoder | None = None
    allowed_by_class: Tensor | None = None

    def read(self, chunks: Sequence[RowChunk]) -> tuple[Tensor, Tensor | None]:
        """Return the words (pixel, band) of `chunks`, and their allowed topics."""
        words = self.vocabulary.encode(np.concatenate([chunk.read_spectra() for chunk in chunks]))
        codes = np.concatenate([chunk.encode_labels(self.labels) for chunk in chunks])
        return words, self.get_allowed_topics(codes)

    def get_allowed_topics(self, codes: np.ndarray) -> Tensor | None:
        """Return the mask (pixel, topic) for the class `codes`, or None if the fit is unsupervised."""
        if self.allowed_by_class is None:
            return None
        return torch.from_numpy(self.allowed_by_class.numpy()[codes]).to(self.vocabulary.device)


def build_word_reader(
    cubes: Sequence[Cube], vocabulary: Vocabulary, state: TopicState, settings: Mapping[str, Any]
) -> WordReader:
    """Return the reader of `cubes`. In a supervised fit, it limits labeled pixels to their class's topics."""
    coordinate = settings["labels"] or DEFAULT_COORDINATE
    uses_labels = state.supervised_classes and any(cube.find_coordinate(coordinate) for cube in cubes)
    labels = LabelEncoder.from_settings(cubes, settings) if uses_labels else None
    if labels is None:
        return WordReader(vocabulary)
    allowed_by_class = np.ones((len(labels.classes) + 1, len(state.topic_class_codes)), bool)
    for code, name in enumerate(labels.classes):
        # A diseased leaf also has healthy tissue, so per-cube labels restrict only the healthy class.
        if name in state.supervised_classes and (name == settings["healthy"] or not labels.is_per_cube):
            is_class_topic = state.topic_class_codes == state.supervised_classes.index(name)
            if is_class_topic.any():
                allowed_by_class[code] = is_class_topic
    return WordReader(vocabulary, labels, torch.from_numpy(allowed_by_class))


def sample_batch(
    cubes: Sequence[Cube], reader: WordReader, topic_count: int, max_pixels: int | None
) -> TopicBatch:
    """Return a random sample of at most `max_pixels` valid pixels. The default follows `MAX_BATCH_VALUES`."""
    vocabulary = reader.vocabulary
    max_pixels = max_pixels or max(MAX_BATCH_VALUES // (vocabulary.shape[0] * topic_count), 1)
    corpus = Corpus(cubes, vocabulary.bands, labels=reader.labels)
    sample = corpus.sample(max_pixels).select_finite()
    sample = sample[corpus.rng.permutation(len(sample))[:max_pixels]]
    words = vocabulary.encode(sample.spectra).long().clamp(min=0)
    total_pixels = float(corpus.pixel_count * corpus.valid_fraction)
    return TopicBatch(words, total_pixels, reader.get_allowed_topics(sample.codes))
