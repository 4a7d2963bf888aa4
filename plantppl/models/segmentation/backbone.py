"""Frozen DINOv2 patch tokens of an image of any size and channel count, cached on disk.

The tokens depend on the image and the cell size alone, so a fit, its folds and its report share them.
"""

import functools
import itertools
import math
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from plantppl.models.segmentation.state import MIN_CELL_SIZE
from plantppl.models.segmentation.weights import ARCHITECTURE, SHA256, find_weights, get_cache_directory

TOKEN_SIZE = 384
PATCH_SIZE = 14
PREFERRED_CELL_SIZE = 10.0  # image pixels along the side of a token
MIN_TOKENS, MAX_TOKENS = 256, 4096  # of a training image
TILE_TOKENS = 32  # along a side, without the margin
TILE_MARGIN = 2  # tokens of context on each side of a tile
RANGE_SAMPLE_SIZE = 256  # pixels along a side, from which the intensity range is estimated
IMAGENET_MEAN, IMAGENET_SD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_CACHE_BYTES = 2**32
TILES_BETWEEN_EVICTIONS = 256

_tile_counter = itertools.count()
_load_lock = threading.Lock()


def choose_cell_size(pixel_count: float) -> float:
    """Return the side of a token in pixels, for training images of `pixel_count` pixels."""
    token_count = min(max(pixel_count / PREFERRED_CELL_SIZE**2, MIN_TOKENS), MAX_TOKENS)
    # Quantized, so that folds with slightly different image sizes share cached tokens.
    octaves = round(4 * math.log2(math.sqrt(pixel_count / token_count) / PREFERRED_CELL_SIZE)) / 4
    return max(PREFERRED_CELL_SIZE * 2**octaves, MIN_CELL_SIZE)


def compute_tokens(
    image: np.ndarray, cell_size: float, device: torch.device, projection: Tensor | None = None
) -> Tensor:
    """Return the tokens (row, column, feature) of `image` (channel, y, x), one tile at a time.

    Args:
        image: In any units; NaN where missing.
        cell_size: The side of a token in pixels.
        device: Where the network runs and the result is.
        projection: A matrix (`TOKEN_SIZE`, feature) to apply to each tile's tokens.
    """
    stride = math.ceil(max(image.shape[1:]) / RANGE_SAMPLE_SIZE)
    sample = _convert_to_rgb(image[:, ::stride, ::stride])
    low, high = (
        np.quantile(sample[np.isfinite(sample)], [0.005, 0.995]) if np.isfinite(sample).any() else (0, 1)
    )
    low = min(low, 0)
    row_tiles, column_tiles = (_split_axis(size, cell_size) for size in image.shape[1:])
    rows = []
    for row_pixels, row_count, row_core in row_tiles:
        tiles = []
        for column_pixels, column_count, column_core in column_tiles:
            rgb = (_convert_to_rgb(image[:, row_pixels, column_pixels]) - low) / (high - low or 1)
            rgb = (255 * np.nan_to_num(rgb, nan=0.45).clip(0, 1)).round().astype(np.uint8)
            encoded = _get_tile_encoder()(np.ascontiguousarray(rgb), (row_count, column_count), str(device))
            tokens = torch.tensor(encoded[row_core, column_core]).float().to(device)
            tiles.append(tokens if projection is None else tokens @ projection)
        rows.append(torch.cat(tiles, 1))
    return torch.cat(rows)


def _split_axis(pixel_count: int, cell_size: float) -> list[tuple[slice, int, slice]]:
    """Return for each tile along an axis its pixels, its token count, and its tokens without the margins."""
    token_count = max(round(pixel_count / cell_size), 1)
    tile_count = max(math.ceil((token_count - 2 * TILE_MARGIN) / TILE_TOKENS), 1)
    edges = np.linspace(0, token_count, tile_count + 1).round().astype(int).tolist()
    tiles = []
    for start, stop in itertools.pairwise(edges):
        first, last = max(start - TILE_MARGIN, 0), min(stop + TILE_MARGIN, token_count)
        pixels = slice(first * pixel_count // token_count, math.ceil(last * pixel_count / token_count))
        tiles.append((pixels, last - first, slice(start - first, stop - first)))
    return tiles


def _convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Return three channels: a gray one repeated, the first three of up to four, or the means of three band groups."""
    if len(image) <= 4:
        return image[np.arange(3) % len(image)].astype(np.float32)
    groups = np.array_split(np.ma.masked_invalid(image), 3)[::-1]  # the longest wavelengths become red
    return np.stack([group.mean(0).filled(np.nan) for group in groups]).astype(np.float32)


@functools.cache
def _get_feature_cache() -> Any:
    import joblib

    return joblib.Memory(get_cache_directory(f"features-{SHA256[:8]}"), verbose=0)


@functools.cache
def _get_tile_encoder() -> Any:
    return _get_feature_cache().cache(_encode_tile, ignore=["device"])


@torch.no_grad()
def _run_network(rgb: np.ndarray, grid_shape: tuple[int, int], device: str) -> Tensor:
    with _load_lock:
        network = _load_network(device)
    pixels = torch.tensor(rgb, device=device)[None].float() / 255
    pixels = interpolate(pixels, [PATCH_SIZE * size for size in grid_shape], mode="bicubic", antialias=True)
    mean, sd = (pixels.new_tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_SD))
    return network.forward_features((pixels - mean) / sd)[0, network.num_prefix_tokens :].unflatten(
        0, grid_shape
    )


def _encode_tile(rgb: np.ndarray, grid_shape: tuple[int, int], device: str) -> np.ndarray:
    """Return the float16 tokens (row, column, `TOKEN_SIZE`) of the uint8 tile `rgb` (3, y, x)."""
    if next(_tile_counter) % TILES_BETWEEN_EVICTIONS == 0:
        _get_feature_cache().reduce_size(bytes_limit=MAX_CACHE_BYTES)
    return _run_network(rgb, grid_shape, device).half().numpy(force=True)


@functools.cache
def _load_network(device: str) -> Any:
    path = find_weights()
    import timm
    from safetensors.torch import load_file

    # On the meta device, initialization draws no random numbers, so a cache miss changes no seeded result.
    with torch.device("meta"):
        network = timm.create_model(ARCHITECTURE, pretrained=False, dynamic_img_size=True)
    network.load_state_dict(load_file(path), assign=True)
    return network.to(device).eval()
