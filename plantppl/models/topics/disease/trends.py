"""Topic shares over days: relevance, and Gaussian-process smoothing."""

import itertools

import numpy as np
import xarray as xr
from scipy.special import ndtri

from plantppl.models.topics.disease.progress import convert_to_days

RELEVANCE_EPSILON = 1e-3  # keeps the relevance of a new topic finite
LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0)  # relative to the range of the days
NOISE_VARIANCES = np.logspace(-4, 1, 11)  # relative to the signal variance


def compute_relevance(share: xr.DataArray, leaf: str, day: str) -> xr.DataArray:
    """Return each topic's mean share on a day over its mean on earlier days (day, topic), NaN on the first."""
    daily_mean = share.mean(leaf)
    earlier_mean = (daily_mean.cumsum(day) / daily_mean.notnull().cumsum(day)).shift({day: 1})
    return ((daily_mean + RELEVANCE_EPSILON) / (earlier_mean + RELEVANCE_EPSILON)).transpose(day, "topic")


def smooth_shares(share: xr.DataArray, day: str, interval: float) -> dict[str, xr.DataArray]:
    """Return Gaussian-process curves through `share` (leaf, day, topic), including the unobserved days.

    The fit is to square roots, which stabilizes the variance of rare topics. Each topic's length scale and
    noise variance maximize the marginal likelihood over all leaves.
    """
    roots = np.sqrt(share.values.astype(float))
    days = convert_to_days(share[day])
    lags = (days[:, None] - days) / (np.ptp(days) or 1)
    candidates = [
        _fit_gaussian_process(roots, 1 + np.exp(-((lags / length_scale) ** 2) / 2), noise_variance)
        for length_scale, noise_variance in itertools.product(LENGTH_SCALES, NOISE_VARIANCES)
    ]
    log_likelihoods, means, sds = map(np.stack, zip(*candidates, strict=True))
    best_indices = log_likelihoods.argmax(0)[None, None, None]
    mean, sd = (np.take_along_axis(values, best_indices, 0)[0] for values in (means, sds))
    half_width = ndtri((1 + interval) / 2) * sd
    total = (mean.clip(0) ** 2).sum(-1, keepdims=True)
    curves = {"smooth": mean, "smooth_lower": mean - half_width, "smooth_upper": mean + half_width}
    return {name: share.copy(data=(root.clip(0) ** 2 / total).clip(max=1)) for name, root in curves.items()}


def _fit_gaussian_process(
    roots: np.ndarray, kernel: np.ndarray, noise_variance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regress `roots` (leaf, day, topic) with `kernel` (day, day), at each topic's best signal variance.

    Returns:
        The log marginal likelihood (topic,), and the posterior mean and sd (leaf, day, topic).
    """
    prior_mean = np.nanmean(roots, axis=(0, 1))
    means, variances = np.empty_like(roots), np.empty_like(roots)
    quadratic_form = np.full(len(prior_mean), 1e-12)
    log_determinant = 0.0
    observation_count = 0
    for leaf, values in enumerate(roots):
        is_observed = np.isfinite(values[:, 0])
        covariance = kernel[is_observed][:, is_observed] + noise_variance * np.eye(is_observed.sum())
        gain = np.linalg.solve(covariance, kernel[is_observed]).T
        residuals = values[is_observed] - prior_mean
        means[leaf] = prior_mean + gain @ residuals
        variances[leaf] = np.diag(kernel - gain @ kernel[is_observed])[:, None]
        quadratic_form += (residuals * np.linalg.solve(covariance, residuals)).sum(0)
        log_determinant += np.linalg.slogdet(covariance)[1]
        observation_count += is_observed.sum()
    signal_variance = quadratic_form / observation_count
    log_likelihood = -(observation_count * np.log(signal_variance) + log_determinant) / 2
    return log_likelihood, means, np.sqrt(variances.clip(0) * signal_variance)
