"""Whether to apply standard normal variate (SNV) normalization, which removes brightness from the words."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from plantppl.models.topics.corpus.bands import BandSelection
from plantppl.models.topics.corpus.cubes import Cube
from plantppl.models.topics.corpus.labels import LabelEncoder
from plantppl.models.topics.corpus.leaves import sample_leaves
from plantppl.models.topics.corpus.stream import Corpus
from plantppl.models.topics.corpus.vocabulary import fit_levels
from plantppl.ops.words import normalize_spectra

MIN_BANDS_FOR_DEFAULT_SNV = 12  # SNV removes two degrees of freedom, which fewer bands cannot spare
SAMPLE_PIXELS = 1200
NEIGHBOR_COUNT = 15
PIXEL_FOLD_COUNT = 10
MIN_LOG_LIKELIHOOD_GAIN = 0.05  # nats per pixel


def should_use_snv(cubes: Sequence[Cube], bands: BandSelection, labels: LabelEncoder | None) -> bool:
    """Return the default for the band count, unless the other choice predicts held-out labels clearly better."""
    default = len(bands.indices) >= MIN_BANDS_FOR_DEFAULT_SNV
    if labels is None or len(labels.classes) < 2:
        return default
    pixels_per_class = SAMPLE_PIXELS // len(labels.classes)
    if labels.is_per_cube:
        leaves = sample_leaves(cubes, labels, bands, pixels_per_class)
        spectra, codes, folds = leaves.spectra, leaves.codes, leaves.leaf_indices
    else:
        sample, _ = Corpus(cubes, bands).sample_labeled(labels, pixels_per_class)
        spectra, codes, folds = sample.spectra, sample.codes, sample.block_ids % PIXEL_FOLD_COUNT
    if len(spectra) <= 2 * NEIGHBOR_COUNT or pd.Series(folds).groupby(codes).nunique().min() < 2:
        return default
    default_scores, alternative_scores = (
        _compute_held_out_log_likelihood(
            normalize_spectra(spectra, fit_levels(spectra, 2, use_snv)), codes, folds
        )
        for use_snv in (default, not default)
    )
    gains = pd.Series(alternative_scores - default_scores).groupby(folds).mean()
    return default != bool(gains.mean() > max(MIN_LOG_LIKELIHOOD_GAIN, 2 * gains.sem()))


def _compute_held_out_log_likelihood(spectra: np.ndarray, codes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the log probability (pixel,) of each class code among the nearest neighbors in other folds."""
    centered = spectra.astype(float) - np.median(spectra, axis=0)
    distances = (centered**2).sum(1) - 2 * centered @ centered.T  # without the term that is constant in a row
    distances[folds[:, None] == folds] = np.inf
    neighbors = distances.argpartition(NEIGHBOR_COUNT, axis=1)[:, :NEIGHBOR_COUNT]
    return np.log(((codes[neighbors] == codes[:, None]).sum(1) + 0.5) / (NEIGHBOR_COUNT + 1))
