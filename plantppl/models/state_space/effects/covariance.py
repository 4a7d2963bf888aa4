"""The prior covariance of each term's spline coefficients, as a function of the hyperparameters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from plantppl.models.state_space.effects.design import TrialDesign

MIN_NOISE_SD = 1e-3  # in sds of the data
NUGGET = 1e-6  # relative to a term's variance; it keeps the covariance of a low-rank term invertible
# Priors on the log scale: of a term's sd relative to the data's, and of the decay of its polynomials' sds by degree.
LEVEL_MEAN, LEVEL_SD = math.log(0.4), 2.0
DECAY_MEAN, DECAY_SD = 1.8, 0.7
DEGREE_SD = 0.5  # of one degree's log sd around that decay
LOADING_SD = (
    0.7  # of the regression of a polynomial on the one of the next lower degree; it halves with each degree
)
NOISE_SHAPE_SD = 0.5  # of the change of the noise's log sd from one basis function to the next


class Covariances(NamedTuple):
    """The variance parameters. Each field has the leading dimensions of the hyperparameters."""

    terms: Tensor  # (..., term, basis, basis): in the order of `TrialDesign.term_slices`, then the plants
    spatial_spectrum: Tensor  # (..., feature): each spatial feature's fraction of the surface's variance
    log_noise_sd: Tensor  # (..., basis): spline coefficients

    def compute_noise_variance(self, basis: Tensor) -> Tensor:
        """Return the variance (..., step) of the measurement noise, for `basis` (step, basis)."""
        return (2 * self.log_noise_sd @ basis.T).exp() + MIN_NOISE_SD**2

    def compute_term_variances(self, basis: Tensor) -> Tensor:
        """Return the variance (..., term, step) of each term."""
        return ((self.terms @ basis.T) * basis.T).sum(-2)


class CovarianceModel:
    """Maps hyperparameters with a standard normal prior to `Covariances`.

    A term's covariance over age is unstructured: it has a free Cholesky factor in a basis of orthogonal polynomials.
    The prior favors smooth curves whose sd follows `data_sd`, which matters where labels are sparse. The spatial
    surface has a Matérn spectrum with a length scale for each axis.

    Args:
        design: The terms.
        data_sd: (basis,), the sd between series around each basis function.

    Attributes:
        sizes: The numbers of parameters of the terms' log sds, their loadings, the spatial scales and the noise.
    """

    def __init__(self, design: TrialDesign, data_sd: Tensor) -> None:
        size, self.term_count = len(data_sd), len(design.term_slices) + 1
        self.frequencies = data_sd.new_tensor(design.frequencies).abs().reshape(-1, 2)
        degrees = torch.arange(size, dtype=data_sd.dtype)
        polynomials = torch.linalg.qr(data_sd.new_tensor(design.basis_centers)[:, None] ** degrees).Q
        self.polynomials = data_sd[:, None] * polynomials * size**0.5
        decay = degrees.log1p()
        identity = torch.eye(size, dtype=data_sd.dtype)
        self.log_sd_mean = LEVEL_MEAN - DECAY_MEAN * decay
        self.log_sd_tril = torch.linalg.cholesky(
            LEVEL_SD**2 + DECAY_SD**2 * decay[:, None] * decay + DEGREE_SD**2 * identity
        )
        rows, columns = torch.tril_indices(size, size, -1)
        loading_sds = LOADING_SD * 0.5 ** (degrees[rows] - degrees[columns] - 1)
        self.loading_basis = loading_sds[:, None, None] * identity[rows, :, None] * identity[columns, None]
        self.noise_mean = data_sd.log() + LEVEL_MEAN
        self.noise_tril = torch.linalg.cholesky(
            LEVEL_SD**2 - NOISE_SHAPE_SD**2 * (degrees[:, None] - degrees).abs() / 2
        )
        self.sizes = [self.term_count * size, self.term_count * len(rows), 2, size]

    def __call__(self, parameters: Tensor) -> Covariances:
        """Transform `parameters` of shape (..., `sum(sizes)`)."""
        log_sd, loadings, log_spatial_scale, log_noise_sd = parameters.split(self.sizes, -1)
        log_sd = self.log_sd_mean + log_sd.unflatten(-1, (self.term_count, -1)) @ self.log_sd_tril.T
        loadings = loadings.unflatten(-1, (self.term_count, len(self.loading_basis)))
        identity = torch.eye(len(self.polynomials), dtype=parameters.dtype)
        factors = self.polynomials @ (identity + torch.tensordot(loadings, self.loading_basis, 1))
        factors = factors * log_sd.exp().unsqueeze(-2)
        scaled_frequencies = self.frequencies * log_spatial_scale.exp().unsqueeze(-2)
        spectrum = (1 + scaled_frequencies.square().sum(-1) / 2) ** -2
        return Covariances(
            terms=(factors @ factors.mT) * (1 + NUGGET * identity),
            spatial_spectrum=spectrum / spectrum.sum(-1, keepdim=True),
            log_noise_sd=self.noise_mean + log_noise_sd @ self.noise_tril.T,
        )


def compute_coefficient_covariances(
    design: TrialDesign, covariances: Covariances, intercept_sd: float
) -> Tensor:
    """Return the prior covariance (coefficient, basis, basis) of each coefficient of `design`."""
    terms = covariances.terms
    blocks = [intercept_sd**2 * torch.eye(terms.shape[-1], dtype=terms.dtype)[None]]
    blocks += [terms[index].expand(len(keys), -1, -1) for index, keys in enumerate(design.levels.values())]
    if design.position:
        blocks.append(covariances.spatial_spectrum[:, None, None] * terms[-2])
    return torch.cat(blocks)
