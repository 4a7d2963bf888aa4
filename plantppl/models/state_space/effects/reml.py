"""Fitting the mixed model by average information REML (Gilmour, Thompson and Cullis, 1995), with weak priors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from plantppl.errors import InputError
from plantppl.models.state_space.effects.covariance import (
    CovarianceModel,
    Covariances,
    compute_coefficient_covariances,
)
from plantppl.models.state_space.effects.design import TrialDesign
from plantppl.models.state_space.effects.equations import BlockStructure, MixedModelEquations, multiply_sparse

FLAT_INTERCEPT_SD = 30.0  # with this prior, the marginal likelihood is the restricted likelihood
MAX_ITERATIONS = 40
MIN_GAIN = 0.5  # a Newton step that is expected to increase the log posterior by less is the last one
MAX_STEP = 2.0  # in prior sds
FINITE_DIFFERENCE_STEP = 1e-6
DELTA_METHOD_STEP = 0.01
OUTLIER_THRESHOLD = 4.0  # in noise sds; a larger residual gets the variance that puts it at the threshold
HYPERPARAMETER_DRAW_COUNT = 6  # each needs a factorization
MIN_SERIES_COUNT = 4
PILOT_SERIES_COUNT = 300  # a larger trial starts from the estimates of this many series
MAX_OUTLIER_ROUNDS = 4
MIN_OUTLIER_CHANGE = 0.01  # of the mean squared standardized residual


class _Iterate(NamedTuple):
    """A point of the optimization. The equations are differentiable with respect to the covariances."""

    parameters: Tensor
    covariances: Covariances
    equations: MixedModelEquations


class MixedModel:
    """The mixed model of one trait in one trial. The constructor fits it.

    Args:
        steps: The series, with the columns of `effects` and `position`.
        effects: The factors and interactions.
        position: The names of the row and column coordinates, or none.
        values: (series, step, imputation), NaN where missing. Measured values have one imputation.
        error_sd: (series, step), the known sd of each value, or 0.
        groups: (series,), codes from 0. Each group's mean may depart from the spline basis on any step.
        intercept_sd: The prior sd of the mean curve, in sds of `values`.

    Attributes:
        mean: The mean of `values`. All other attributes and results are standardized by it and by `sd`.
        sd: The sd of `values`.
        offsets: (group, step, imputation), the departures of each group's mean from the basis.
        parameters: The posterior mode of the hyperparameters.
        parameter_precision: The precision of their Laplace approximation.
    """

    def __init__(
        self,
        steps: xr.Dataset,
        effects: Sequence[str],
        position: Sequence[str],
        values: np.ndarray,
        error_sd: np.ndarray,
        groups: np.ndarray | None = None,
        intercept_sd: float = FLAT_INTERCEPT_SD,
    ) -> None:
        self.intercept_sd = intercept_sd
        groups = np.zeros(len(values), int) if groups is None else groups
        is_observed = ~np.isnan(values).any(-1)
        if (series_count := is_observed.any(1).sum()) < MIN_SERIES_COUNT:
            raise InputError(
                f"Trial effects need values of the target in at least {MIN_SERIES_COUNT} series, not {series_count}."
            )
        self.design = TrialDesign.from_dataset(steps, effects, position, np.flatnonzero(is_observed.any(0)))
        self.structure = BlockStructure(self.design, self.design.build_matrix(steps))
        self.basis = torch.tensor(self.design.evaluate_basis(np.arange(values.shape[1])))
        self.mean, self.sd = float(values[is_observed].mean()), float(values[is_observed].std()) or 1.0
        self.is_observed, self.groups = torch.tensor(is_observed), torch.tensor(groups, dtype=torch.int64)
        self.values = torch.tensor((values - self.mean) / self.sd).where(self.is_observed[..., None], 0.0)
        self.known_variance = torch.tensor(np.nan_to_num(error_sd / self.sd) ** 2)
        self.outlier_variance = torch.zeros_like(self.known_variance)
        self.offsets = self.values.new_zeros(groups.max() + 1, *values.shape[1:])
        self.covariance_model = CovarianceModel(self.design, self._estimate_data_sd())
        self.parameters = self.values.new_zeros(sum(self.covariance_model.sizes))
        if series_count > 2 * PILOT_SERIES_COUNT:
            # Whole blocks, so that the pilot has all replicates of its genotypes.
            order = np.lexsort([np.random.default_rng(0).random(len(values)), self.structure.blocks.numpy()])
            rows = order[is_observed.any(1)[order]][:PILOT_SERIES_COUNT]
            pilot = MixedModel(
                steps.isel(series=rows),
                effects,
                position,
                values[rows],
                error_sd[rows],
                groups[rows],
                intercept_sd,
            )
            if pilot.parameters.shape == self.parameters.shape:
                self.parameters = pilot.parameters
        self._maximize_posterior()

    @property
    def covariances(self) -> Covariances:
        """The variance parameters at the posterior mode."""
        return self.covariance_model(self.parameters)

    @property
    def response(self) -> Tensor:
        """(series, step, imputation): the values minus the offsets."""
        return self.values - self.offsets[self.groups]

    def build_equations(self, covariances: Covariances) -> MixedModelEquations:
        """Factorize the equations for one set of variance parameters."""
        variance = (
            covariances.compute_noise_variance(self.basis) + self.known_variance + self.outlier_variance
        )
        prior = compute_coefficient_covariances(self.design, covariances, self.intercept_sd)
        return MixedModelEquations(
            self.structure, self.basis, self.is_observed / variance, prior, covariances.terms[-1]
        )

    def sample_statistic(self, statistic: Callable[[Covariances], Tensor], draws: int) -> Tensor:
        """Sample a function of the variances by the delta method. It maps leading dimensions to themselves.

        Draws of the parameters themselves would leave the curved ridges of the posterior, such as that of two
        variances of which only the sum is known.
        """
        mode, shifted = (
            statistic(self.covariances),
            statistic(self.covariance_model(self._sample_small_steps(draws))),
        )
        return mode + (shifted - mode) / DELTA_METHOD_STEP

    def sample_coefficients(self, draws: int) -> tuple[Tensor, Tensor]:
        """Sample the coefficients in antithetic pairs, with the error that the variances' uncertainty causes.

        Returns:
            The coefficients (coefficient, basis, draw), and the index of each draw's imputation.
        """
        equations, response = self.build_equations(self.covariances), self.response
        means = equations.solve(response)[0]
        shifted_means = [
            self.build_equations(self.covariance_model(parameters)).solve(response[..., :1])[0]
            for parameters in self._sample_small_steps(HYPERPARAMETER_DRAW_COUNT)
        ]
        shifts = (torch.cat(shifted_means, -1) - means[..., :1]) / DELTA_METHOD_STEP
        weights = shifts.new_empty(HYPERPARAMETER_DRAW_COUNT, draws // 2).normal_(
            0, HYPERPARAMETER_DRAW_COUNT**-0.5
        )
        errors = equations.sample_errors(draws // 2) + shifts @ weights
        imputations = (torch.arange(draws // 2) % means.shape[-1]).repeat(2)
        return means[..., imputations] + torch.cat([errors, -errors], -1), imputations

    def _sample_small_steps(self, draws: int) -> Tensor:
        """Sample (draw, parameter) from the Laplace approximation, with its sds times `DELTA_METHOD_STEP`."""
        noise = self.parameters.new_empty(len(self.parameters), draws).normal_(0, DELTA_METHOD_STEP)
        tril = torch.linalg.cholesky(self.parameter_precision)
        return self.parameters + torch.linalg.solve_triangular(tril.T, noise, upper=True).T

    def _estimate_data_sd(self) -> Tensor:
        """Return the sd around the mean curve, near each basis function."""
        basis, values = self.basis[self.is_observed.nonzero()[:, 1]], self.values[self.is_observed]
        residuals = values - basis @ torch.linalg.lstsq(basis, values, driver="gelsd").solution
        squares = residuals.square().mean(-1)
        return ((basis.T @ squares + 0.1 * squares.mean()) / (basis.sum(0) + 0.1)).sqrt().clamp(min=0.01)

    def _compute_loss(self, iterate: _Iterate) -> Tensor:
        """Return the negative log posterior, averaged over the imputations."""
        no_curves = iterate.equations.information[..., :0]
        quadratic_form = iterate.equations.compute_gram_matrix(no_curves, self.response).diagonal().mean()
        return (quadratic_form + iterate.equations.log_determinant + iterate.parameters.square().sum()) / 2

    @torch.no_grad()
    def _maximize_posterior(self) -> None:
        """Take Newton steps. After each convergence, reweight the outliers, until that changes nothing."""
        for _ in range(MAX_OUTLIER_ROUNDS):
            iterate = self._build_iterate(self.parameters)
            for _ in range(MAX_ITERATIONS):
                self._update_offsets(iterate.equations)
                loss, gradient, self.parameter_precision = self._expand_loss(iterate)
                step = -torch.linalg.solve(self.parameter_precision, gradient)
                iterate = self._search_line(step, loss)
                self.parameters = iterate.parameters
                if -gradient @ step / 2 < MIN_GAIN:
                    break
            if not self._update_outliers(iterate.equations):
                return

    @torch.enable_grad()
    def _build_iterate(self, parameters: Tensor) -> _Iterate:
        covariances = Covariances(*(field.requires_grad_() for field in self.covariance_model(parameters)))
        return _Iterate(parameters, covariances, self.build_equations(covariances))

    def _search_line(self, step: Tensor, loss: Tensor) -> _Iterate:
        """Return the iterate at the first of `step`, `step / 2`, ... that lowers `loss`."""
        step = step / (step.abs().max() / MAX_STEP).clamp(min=1)
        for fraction in 0.5 ** np.arange(8):
            iterate = self._build_iterate(self.parameters + fraction * step)
            if self._compute_loss(iterate) < loss:
                break
        return iterate

    def _expand_loss(self, iterate: _Iterate) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, its gradient, and a positive definite approximation of its Hessian.

        The average information omits the curvature of the map from parameters to covariances, which dominates
        where a variance is near 0. Finite differences of that map's gradient supply it.
        """
        identity = torch.eye(len(self.parameters), dtype=self.parameters.dtype)
        shifted = self.parameters + FINITE_DIFFERENCE_STEP * torch.cat([0 * identity[:1], identity])
        with torch.enable_grad():
            loss = self._compute_loss(iterate)
            slopes = torch.autograd.grad(loss, iterate.covariances, materialize_grads=True)
            covariances = self.covariance_model(shifted.requires_grad_())
            linearized = sum((field * slope).sum() for field, slope in zip(covariances, slopes, strict=True))
            (gradients,) = torch.autograd.grad(torch.as_tensor(linearized), shifted)
        eigenvalues, eigenvectors = torch.linalg.eigh((gradients[1:] - gradients[0]) / FINITE_DIFFERENCE_STEP)
        curvature = eigenvectors * eigenvalues.clamp(min=0) @ eigenvectors.T
        information = self._compute_average_information(iterate.equations, covariances)
        return loss, gradients[0] + self.parameters, information + curvature + identity

    def _compute_average_information(
        self, equations: MixedModelEquations, covariances: Covariances
    ) -> Tensor:
        """Return half the Gram matrix of dV/dparameter @ inverse(V) @ y, for the marginal covariance V.

        `covariances` are at `parameters`, and then at a finite difference step along each parameter.
        """
        response = self.response[..., :1]
        weights = equations.precision * (response - equations.solve(response)[1])[..., 0]
        plant_scores = weights @ self.basis
        scores = multiply_sparse(self.structure.matrix.T, plant_scores)

        def differentiate(values: Tensor) -> Tensor:
            return ((values[1:] - values[0]) / FINITE_DIFFERENCE_STEP).movedim(0, -1)

        term_scores = [
            scores[indices] @ covariances.terms[:, index]
            for index, indices in enumerate(self.design.term_slices.values())
        ]
        if self.design.position:
            term_scores[-1] *= covariances.spatial_spectrum[..., None]
        coefficients = differentiate(torch.cat([torch.zeros_like(term_scores[0][:, :1]), *term_scores], 1))
        curves = multiply_sparse(self.structure.matrix, coefficients)
        curves += torch.tensordot(plant_scores, differentiate(covariances.terms[:, -1]), 1)
        noise_size = self.basis.shape[1]  # the noise parameters are the last ones
        noise = differentiate(covariances.compute_noise_variance(self.basis))[:, -noise_size:]
        return equations.compute_gram_matrix(curves[..., :-noise_size], weights[..., None] * noise) / 2

    def _update_offsets(self, equations: MixedModelEquations) -> None:
        """Set `offsets` to the mean residuals, shrunk by their significance."""
        residuals = self.values - equations.solve(self.response)[1]
        precision = equations.precision[..., None]
        weight_sums = torch.zeros_like(self.offsets[..., :1]).index_add(0, self.groups, precision)
        sums = torch.zeros_like(self.offsets).index_add(0, self.groups, precision * residuals)
        chi_squares = (sums.square() / weight_sums).nansum((0, 1))
        offset_variance = (chi_squares - (weight_sums > 0).sum()).clamp(min=0) / weight_sums.sum()
        self.offsets = sums * offset_variance / (1 + weight_sums * offset_variance)

    def _update_outliers(self, equations: MixedModelEquations) -> bool:
        """Set `outlier_variance` from the residuals, and return whether the precisions changed materially."""
        response = self.response
        squares = (response - equations.solve(response)[1]).square().mean(-1) * self.is_observed
        variance = self.covariances.compute_noise_variance(self.basis) + self.known_variance
        previous_variance = variance + self.outlier_variance
        self.outlier_variance = (squares / OUTLIER_THRESHOLD**2 - variance).clamp(min=0)
        change = squares / previous_variance - squares / (variance + self.outlier_variance)
        return bool(change.abs().sum() > MIN_OUTLIER_CHANGE * self.is_observed.sum())
