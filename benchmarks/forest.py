"""A supervised baseline: a random forest on color features, trained on the true masks."""

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.ensemble import RandomForestClassifier


def compute_color_features(image):
    """Return the color, chromaticity and two blurs of `image` (channel, y, x), as (pixel, feature)."""
    blurred = [gaussian_filter(image, sigma, axes=(1, 2)) for sigma in (1, 3)]
    maps = np.concatenate([image, image / (image.sum(0) + 0.03), *blurred])
    return np.ascontiguousarray(maps.reshape(len(maps), -1).T)


def fit_forest(images, masks, tree_count, threads):
    """Fit a classifier to 200 random pixels of each image."""
    rng = np.random.default_rng(0)
    features, labels = [], []
    for image, mask in zip(images, masks, strict=True):
        pixels = rng.choice(mask.size, 200, replace=False)
        features.append(compute_color_features(image)[pixels])
        labels.append(mask.ravel()[pixels])
    classifier = RandomForestClassifier(tree_count, min_samples_leaf=3, n_jobs=threads, random_state=0)
    return classifier.fit(np.concatenate(features), np.concatenate(labels))
