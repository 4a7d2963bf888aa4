"""Converts spectra to words: standard normal variate (SNV) normalization, Savitzky-Golay smoothing, quantization."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plantppl.ops.backend import kernel

MISSING_WORD = -1


class QuantizationParameters(NamedTuple):
    """The parameters that normalize spectra and quantize them to levels. Model files store them in this order.

    Attributes:
        median_brightness: The median brightness (root mean square over the bands), in the data's units.
        min_sd: The minimum standard deviation that SNV divides by, in units of the median brightness. It avoids
            amplifying the noise of a flat spectrum. 0 disables SNV.
        low: The lower limit of the quantized range of the normalized values.
        high: The upper limit of that range.
        level_count: The number of equal-width levels in the range. A value outside it gets the nearest level.
    """

    median_brightness: float
    min_sd: float
    low: float
    high: float
    level_count: int


def build_savitzky_golay_matrix(window_size: int, polynomial_order: int = 2) -> Tensor:
    """Build the matrix (window, window) that projects a window of bands onto its least-squares polynomial.

    The middle row is the usual Savitzky-Golay filter. The rows before and after it smooth the ends of the spectrum.
    """
    vandermonde = np.vander(np.linspace(-1, 1, window_size), min(polynomial_order + 1, window_size))
    return torch.from_numpy(vandermonde @ np.linalg.pinv(vandermonde)).float()


def compute_rms_brightness(spectra: Tensor) -> Tensor:
    """Compute the root mean square over the bands, from (..., band) to (..., 1)."""
    return spectra.square().mean(-1, keepdim=True).sqrt()


def compute_snv_moments(spectra: Any, levels: QuantizationParameters) -> tuple[Any, Any]:
    """Compute the SNV offset and scale of `spectra` (..., band), which is a numpy array or a tensor.

    Returns:
        The mean and the clamped standard deviation over the bands, both (..., 1), in units of the median brightness.
    """
    relative_spectra = spectra / levels.median_brightness
    mean = relative_spectra.mean(-1)[..., None]
    sd = ((relative_spectra - mean) ** 2).mean(-1)[..., None] ** 0.5
    return mean, sd.clip(min=levels.min_sd)


def normalize_spectra(spectra: Any, levels: QuantizationParameters) -> Any:
    """Normalize `spectra` (..., band), a numpy array or a tensor, by SNV, which is invariant to gain and offset.

    If `levels` disables SNV, only divide by the median brightness.
    """
    if not levels.min_sd:
        return spectra / levels.median_brightness
    mean, sd = compute_snv_moments(spectra, levels)
    return (spectra / levels.median_brightness - mean) / sd


def to_words(spectra: Tensor, smoothing_matrix: Tensor, levels: QuantizationParameters) -> Tensor:
    """Normalize, smooth and quantize spectra.

    Args:
        spectra: Shape (pixel, band), in the data's units.
        smoothing_matrix: The output of `build_savitzky_golay_matrix`, (window, window).
        levels: The normalization and quantization parameters.

    Returns:
        int32 word indices `band * level_count + level`, (pixel, band). Every word of a pixel that has a non-finite
        value is `MISSING_WORD`.
    """
    if spectra.device.type != "cpu":
        return to_words_torch(spectra, smoothing_matrix, levels)
    words = np.empty(spectra.shape, np.int32)
    gain = levels.level_count / (levels.high - levels.low)
    coefficients = np.array(
        [1 / levels.median_brightness, levels.min_sd, gain, levels.low * gain], np.float32
    )
    _write_words(
        spectra.float().contiguous().numpy(),
        smoothing_matrix.numpy(),
        coefficients,
        levels.level_count,
        words,
    )
    return torch.from_numpy(words)


def to_words_torch(spectra: Tensor, smoothing_matrix: Tensor, levels: QuantizationParameters) -> Tensor:
    """Implement `to_words` on any device."""
    window_size = len(smoothing_matrix)
    radius = window_size // 2
    scaled = (normalize_spectra(spectra.float(), levels) - levels.low) * (
        levels.level_count / (levels.high - levels.low)
    )
    head = scaled[:, :window_size] @ smoothing_matrix[:radius].T
    tail = scaled[:, -window_size:] @ smoothing_matrix[radius + 1 :].T
    interior = scaled.unfold(1, window_size, 1) @ smoothing_matrix[radius]
    smoothed = torch.cat([head, interior, tail], dim=1)
    band_offsets = levels.level_count * torch.arange(
        spectra.shape[1], device=spectra.device, dtype=torch.int32
    )
    words = band_offsets + smoothed.clamp(0, levels.level_count - 1).int()
    return words.masked_fill(
        ~compute_rms_brightness(spectra.float() / levels.median_brightness).isfinite(), MISSING_WORD
    )


# Full fastmath would assume that no value is NaN, and remove the check for missing pixels.
@kernel(fastmath={"contract", "reassoc"})
def _write_words(
    spectra: np.ndarray,
    smoothing_matrix: np.ndarray,
    coefficients: np.ndarray,
    level_count: int,
    words: np.ndarray,
) -> None:
    """Implement `to_words` on the CPU, from `spectra` (pixel, band) into `words` (pixel, band)."""
    inverse_brightness, min_sd, gain, offset = (
        coefficients[0],
        coefficients[1],
        coefficients[2],
        coefficients[3],
    )
    band_count, window_size = spectra.shape[1], len(smoothing_matrix)
    radius = window_size // 2
    padded_band_count = -(-band_count // 32) * 32  # so that the vectorized loops have no remainder
    relative = np.zeros(padded_band_count + window_size, np.float32)
    smoothed = np.zeros(padded_band_count + window_size, np.float32)
    interior = smoothed[radius:]
    band_offsets = (np.arange(band_count) * level_count).astype(np.int32)
    zero, max_level = np.float32(0), np.float32(level_count - 1)
    for pixel in range(len(spectra)):
        total = sum_of_squares = zero
        for band in range(band_count):
            relative[band] = spectra[pixel, band] * inverse_brightness
        if min_sd:
            for band in range(padded_band_count):
                total += relative[band]
            mean = total / np.float32(band_count)
            for band in range(band_count):
                relative[band] -= mean
        for band in range(padded_band_count):
            sum_of_squares += relative[band] * relative[band]
        if not sum_of_squares < np.inf:
            words[pixel] = MISSING_WORD
            continue
        for band in range(padded_band_count):
            interior[band] = zero
        for tap in range(window_size):
            weight = smoothing_matrix[radius, tap]
            for band in range(padded_band_count):
                interior[band] += weight * relative[np.uint64(band + tap)]
        for edge in range(radius):
            head = tail = zero
            for tap in range(window_size):
                head += smoothing_matrix[edge, tap] * relative[tap]
                tail += smoothing_matrix[radius + 1 + edge, tap] * relative[band_count - window_size + tap]
            smoothed[edge], smoothed[band_count - radius + edge] = head, tail
        slope = gain / max(np.sqrt(sum_of_squares / np.float32(band_count)), min_sd) if min_sd else gain
        for band in range(band_count):
            level = smoothed[band] * slope - offset
            level = level if level > zero else zero
            words[pixel, band] = band_offsets[band] + np.int32(level if level < max_level else max_level)
