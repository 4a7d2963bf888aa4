import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import savgol_filter

from plantppl.ops.words import (
    MISSING_WORD,
    QuantizationParameters,
    build_savitzky_golay_matrix,
    to_words,
    to_words_torch,
)


@pytest.mark.parametrize("implementation", [to_words, to_words_torch])
@given(st.integers(9, 70), st.sampled_from([1, 5, 9]), st.sampled_from([0.0, 0.55]))
def test_words_match_quantized_scipy_savgol_filter(implementation, band_count, window_size, min_sd):
    spectra = np.random.default_rng(band_count).uniform(0, 4, (20, band_count)).astype(np.float32)
    spectra[0, 3], spectra[1, -1] = np.nan, np.inf
    words = implementation(
        torch.tensor(spectra),
        build_savitzky_golay_matrix(window_size),
        QuantizationParameters(2.0, min_sd, -0.8, 1.7, 50),
    ).numpy()
    assert (words[:2] == MISSING_WORD).all()

    relative = spectra[2:].astype(float) / 2
    snv = (relative - relative.mean(1, keepdims=True)) / relative.std(1, keepdims=True).clip(min_sd)
    expected_levels = (
        (savgol_filter(snv if min_sd else relative, window_size, min(2, window_size - 1)) + 0.8) / 2.5 * 50
    )
    levels = words[2:] - 50 * np.arange(band_count)
    assert (abs(levels + 0.5 - expected_levels.clip(0, 50)) <= 0.501).all()
