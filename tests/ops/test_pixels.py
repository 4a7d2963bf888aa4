import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import convolve

from plantppl.ops.pixels import compute_blur_levels, sample_pixels_by_color, smooth_uncertain_pixels


def test_blur_matches_normalized_binomial_convolution():
    torch.manual_seed(0)
    image, is_valid = torch.rand(1, 9, 7), torch.rand(9, 7) > 0.2
    kernel = np.outer([1, 2, 1], [1, 2, 1])
    sums, counts = (
        convolve(tensor.float().numpy(), kernel, mode="constant")
        for tensor in (image[0] * is_valid, is_valid)
    )
    actual = compute_blur_levels(torch.where(is_valid, image, torch.nan), is_valid, 1)[1, 0]
    np.testing.assert_allclose(actual[is_valid], (sums / counts)[is_valid], rtol=1e-5)


@given(st.integers(0, 1000), st.integers(1, 5000))
def test_sample_weights_sum_to_valid_pixel_count(seed, valid_count):
    torch.manual_seed(seed)
    is_valid = torch.randperm(5000) < valid_count
    pixels, weights = sample_pixels_by_color(torch.randn(3, 5000), is_valid, 256)
    assert len(pixels) == 256 and is_valid[pixels[weights > 0]].all()
    assert abs(weights.sum() - valid_count) < 0.1


def test_sample_estimates_rare_color_area():
    is_rare = torch.arange(100_000) % 997 == 0
    pixels, weights = sample_pixels_by_color(3.0 * is_rare[None], torch.ones(100_000, dtype=torch.bool), 1024)
    assert abs(weights[is_rare[pixels]].sum() / is_rare.sum() - 1) < 0.05


def test_smoothing_changes_only_uncertain_pixels():
    plant = torch.zeros(20, 20)
    plant[4, 4], plant[15, 15] = 1.0, 0.6
    actual = smooth_uncertain_pixels(torch.stack([1 - plant, plant]), torch.ones(20, 20, dtype=torch.bool))
    assert actual[1, 4, 4] == 1 and actual[1, 15, 15] < 0.1
    assert torch.allclose(actual.sum(0), torch.tensor(1.0))
