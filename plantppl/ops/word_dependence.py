"""The word dependence matrix C, from the positive pointwise mutual information (PMI) of neighboring words.

A word's neighbors are within one band and one level of it, so C is stored as a stencil (3, 3, band, level) whose
entry [i, j, b, l] links the word (b, l) to the word (b + i - 1, l + j - 1).
"""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

_STENCIL_OFFSETS = list(itertools.product(range(3), repeat=2))


def mark_word_occurrences(words: Tensor, group_indices: Tensor, group_count: int, level_count: int) -> Tensor:
    """Mark the words that occur in each group of pixels.

    Args:
        words: Non-negative word indices, (pixel, band).
        group_indices: The group of each pixel, (pixel,).
        group_count: The number of groups.
        level_count: The number of levels per band.

    Returns:
        The occurrence mask, bool (group, band, level).
    """
    band_count = words.shape[1]
    occurrences = torch.zeros(group_count * band_count * level_count, dtype=torch.bool, device=words.device)
    flat_indices = (words.long() + (group_indices * (band_count * level_count))[:, None]).ravel()
    return occurrences.scatter_(0, flat_indices, True).view(group_count, band_count, level_count)


def dilate_levels(occurrences: Tensor) -> Tensor:
    """Dilate `occurrences` (group, band, level) by one level in each direction.

    A group of one spectrum has one level per band, so without dilation a band's levels would never co-occur.
    """
    return occurrences | pad(occurrences, (1, 0))[..., :-1] | pad(occurrences, (0, 1))[..., 1:]


def count_pairs(occurrences: Tensor) -> Tensor:
    """Count the groups of `occurrences` (group, band, level) in which each word co-occurs with each neighbor.

    Returns:
        A stencil (3, 3, band, level), whose center [1, 1] counts the groups that contain the word itself.
    """
    pair_counts = torch.zeros(9, *occurrences.shape[1:], device=occurrences.device)
    # uint8 sums are fast, and cannot overflow in chunks of 255 groups.
    for chunk in occurrences.view(torch.uint8).split(255):
        for offset_counts, neighbor in zip(pair_counts, _get_neighbors(chunk), strict=True):
            offset_counts += (chunk & neighbor).sum(0, dtype=torch.uint8)
    return pair_counts.unflatten(0, (3, 3))


def compute_positive_pmi(pair_counts: Tensor, group_count: int, min_group_count: float) -> Tensor:
    """Compute the positive PMI between each word and its neighbors.

    Args:
        pair_counts: The stencil from `count_pairs`, (3, 3, band, level).
        group_count: The number of groups that were counted.
        min_group_count: The PMI is 0 unless both words occur in at least this many groups.

    Returns:
        A stencil (3, 3, band, level), with 0 at its center.
    """
    word_counts = pair_counts[1, 1]
    neighbor_counts = torch.stack(_get_neighbors(word_counts)).unflatten(0, (3, 3))
    pmi = (pair_counts * group_count / (word_counts * neighbor_counts).clamp(min=1)).clamp(min=1).log()
    pmi[1, 1] = 0
    return pmi * (word_counts >= min_group_count) * (neighbor_counts >= min_group_count)


class WordDependenceMatrix(nn.Module):
    """The sparse matrix C (word, word), with columns that sum to 1. It supports `@`, and `.to()` as a module.

    Args:
        pmi: The stencil of positive PMI, (3, 3, band, level).
        strength: The fraction of a word's probability that moves to its neighbors, in proportion to their PMI.
            A word with no positive PMI retains all of it. 0 gives the identity matrix, and so plain LDA.
    """

    def __init__(self, pmi: Tensor, strength: float) -> None:
        super().__init__()
        vocabulary_size = pmi[0, 0].numel()
        outgoing = strength * pmi / pmi.sum((0, 1)).clamp(min=1e-12)
        outgoing[1, 1] = 1 - outgoing.sum((0, 1))
        outgoing = outgoing.flatten(0, 1)
        # The incoming weight from a neighbor is that neighbor's outgoing weight in the opposite direction.
        incoming = [_get_neighbors(weights)[offset] for offset, weights in enumerate(outgoing.flip(0))]
        word_indices = torch.arange(vocabulary_size, device=pmi.device).view(pmi.shape[2:])
        self.shape = (vocabulary_size, vocabulary_size)
        self.neighbor_indices = _stack_as_buffer(_get_neighbors(word_indices))
        self.outgoing_weights = _stack_as_buffer(outgoing)
        self.incoming_weights = _stack_as_buffer(incoming)

    def __matmul__(self, columns: Tensor) -> Tensor:
        """Return C @ columns for `columns` of shape (word, column)."""
        return self._sum_neighbors(columns, self.incoming_weights)

    def multiply_transposed(self, columns: Tensor) -> Tensor:
        """Return C.T @ columns for `columns` of shape (word, column)."""
        return self._sum_neighbors(columns, self.outgoing_weights)

    def _sum_neighbors(self, columns: Tensor, weights: Tensor) -> Tensor:
        # Several times faster than a sparse matrix product.
        return embedding_bag(
            self.neighbor_indices, columns.contiguous(), mode="sum", per_sample_weights=weights
        )


def _stack_as_buffer(stencil_entries: Iterable[Tensor]) -> Tensor:
    """Stack nine tensors (band, level) into a non-persistent buffer (word, 9)."""
    return nn.Buffer(torch.stack(list(stencil_entries), -1).view(-1, 9), persistent=False)


def _get_neighbors(values: Tensor) -> list[Tensor]:
    """Return the nine shifted views of `values` (..., band, level), zero-padded at the edges."""
    band_count, level_count = values.shape[-2:]
    padded = pad(values, (1, 1, 1, 1))
    return [padded[..., i : i + band_count, j : j + level_count] for i, j in _STENCIL_OFFSETS]
