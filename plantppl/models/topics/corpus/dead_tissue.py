"""The plant region of an image: the green pixels, and the necrotic tissue that NDVI cannot separate from soil."""

import numpy as np

BIN_COUNT = 8
MIN_NDVI_FRACTION = (
    1 / 3
)  # of `min_ndvi`; dead leaves are still brighter in the near infrared than in the red
MIN_BORDER_PIXELS = 32
INLIER_QUANTILE = 0.75  # the leaf can touch the border
MIN_DISTANCE_RATIO = 2.0  # a Mahalanobis distance from the background, over that quantile of the border's
MIN_FEATURE_SD = 0.005


def bin_spectra(spectra: np.ndarray) -> np.ndarray:
    """Average adjacent bands of `spectra` (..., band) in at most `BIN_COUNT` bins. A Dask array stays lazy."""
    groups = np.array_split(np.arange(spectra.shape[-1]), min(BIN_COUNT, spectra.shape[-1]))
    return np.stack([np.nan_to_num(spectra[..., group[0] : group[-1] + 1]).mean(-1) for group in groups], -1)


def find_plant_region(ndvi: np.ndarray, binned: np.ndarray, min_ndvi: float) -> np.ndarray:
    """Return the mask (row, column) for `ndvi` (row, column) and the `binned` spectra (row, column, bin).

    It holds the pixels above `min_ndvi`, the regions connected to them whose spectra differ from those
    of the background on the image's border, and all enclosed holes.
    """
    from scipy.ndimage import binary_fill_holes, binary_opening, binary_propagation

    is_green = binary_fill_holes(ndvi > min_ndvi)
    is_valid = np.isfinite(ndvi) & (binned.mean(-1) > 0) & ~is_green
    is_border = is_valid.copy()
    is_border[1:-1, 1:-1] = False
    is_dead = is_valid & (ndvi > MIN_NDVI_FRACTION * min_ndvi)
    if is_border.sum() < MIN_BORDER_PIXELS:
        return is_green
    is_dead[is_dead] = _find_outliers(binned[is_dead], binned[is_border])
    is_dead = binary_opening(is_dead)  # removes the mixed pixels along the leaf's edge
    if not is_green.any():  # an entirely dead leaf
        return binary_fill_holes(is_dead)
    return binary_fill_holes(binary_propagation(is_green, mask=is_green | is_dead))


def _find_outliers(spectra: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return which `spectra` (pixel, bin) differ from `background` (pixel, bin) in shape, or are brighter."""
    features, background = (
        np.hstack([values / values.mean(1, keepdims=True), np.log(values.mean(1, keepdims=True))])
        for values in (spectra, background)
    )
    center = np.median(background, axis=0)
    features[:, -1] = features[:, -1].clip(center[-1])  # the plant's shadow is background
    deviations = np.linalg.norm(background - center, axis=1)
    inliers = background[deviations <= np.quantile(deviations, INLIER_QUANTILE)]
    precision = np.linalg.inv(np.cov(inliers.T) + MIN_FEATURE_SD**2 * np.eye(len(center)))
    distances, background_distances = (
        np.sqrt(((values - center) @ precision * (values - center)).sum(1))
        for values in (features, background)
    )
    return distances > MIN_DISTANCE_RATIO * max(np.quantile(background_distances, INLIER_QUANTILE), 1)
