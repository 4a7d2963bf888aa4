"""Henderson's mixed model equations, solved by block elimination.

Each plant's own curve is eliminated first. The effects nested in one factor, usually the genotype, then form small
independent blocks, and only the remaining "crossed" coefficients need a dense factorization. So time and memory are
linear in the numbers of plants and genotypes. The last axis of a right-hand side indexes independent columns.
"""

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from plantppl.errors import InputError
from plantppl.models.state_space.effects.design import TrialDesign

MAX_SYSTEM_VALUES = 40_000_000  # in the blocks of the equations; the gradient takes about 80 bytes for each


class BlockStructure:
    """The partition of the coefficients into nested and crossed ones that needs the least memory.

    Attributes:
        nested_indices: (block, slot), the coefficient in each slot. Padding has the index `coefficient_count`.
        crossed_indices: (crossed,).
        blocks: (series,), the block of each series.
        nested_design: (series, slot), the design matrix within that block.
        crossed_design: (series, crossed).
    """

    def __init__(self, design: TrialDesign, matrix: sparse.csr_array) -> None:
        self.matrix = matrix
        series_count, self.coefficient_count = matrix.shape
        codes = [
            matrix[:, design.term_slices[name]].indices + design.term_slices[name].start
            for name in design.levels
        ]
        basis_size = len(design.basis_centers)

        def count_values(partition: tuple[np.ndarray, np.ndarray]) -> int:
            indices = partition[1]
            crossed_count = self.coefficient_count - (indices < self.coefficient_count).sum()
            row_count = series_count + indices.size + crossed_count
            return int(basis_size**2 * row_count * (crossed_count + indices.shape[1]))

        candidates = [self._find_nested_levels(groups, codes) for groups in codes or [np.zeros(series_count)]]
        blocks, nested_indices = min(candidates, key=count_values)
        if (value_count := count_values((blocks, nested_indices))) > MAX_SYSTEM_VALUES:
            level_counts = ", ".join(f"{name}: {len(keys):,}" for name, keys in design.levels.items())
            raise InputError(
                f"The effects of {series_count:,} series (levels of {level_counts}) need {value_count:,} matrix "
                f"entries, and the limit is {MAX_SYSTEM_VALUES:,}. Remove an effect that has many levels and is not "
                "nested in the genotype, or fit the trial in parts."
            )
        crossed_indices = np.setdiff1d(np.arange(self.coefficient_count), nested_indices)
        is_in_slot = sum(
            (nested_indices[blocks] == column[:, None] for column in codes), nested_indices[blocks] * 0.0
        )
        self.blocks, self.nested_indices = torch.tensor(blocks), torch.tensor(nested_indices)
        self.crossed_indices = torch.tensor(crossed_indices)
        self.nested_design = torch.tensor(is_in_slot)
        self.crossed_design = torch.tensor(matrix[:, crossed_indices].toarray())

    def sum_by_block(self, values: Tensor) -> Tensor:
        """Multiply `values` (series, ...) by the transposed nested design, which gives (block, slot, ...)."""
        series, slots = self.nested_design.nonzero().T
        indices = torch.stack([self.blocks[series] * self.nested_indices.shape[1] + slots, series])
        shape = self.nested_indices.numel(), len(values)
        transposed = torch.sparse_coo_tensor(
            indices, values.new_ones(len(series)), shape, check_invariants=False
        )
        return (transposed @ values.flatten(1)).view(*self.nested_indices.shape, *values.shape[1:])

    def _find_nested_levels(
        self, groups: np.ndarray, codes: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each series' block and `nested_indices`, for the effects that are nested in `groups`."""
        blocks = np.unique(groups, return_inverse=True)[1]
        pairs = [np.unique(np.stack([column, blocks], 1), axis=0) for column in codes]
        nested = [pair for pair in pairs if len(np.unique(pair[:, 0])) == len(pair)]
        coefficients, level_blocks = np.concatenate([np.empty((0, 2), int), *nested]).T
        slots = pd.Series(level_blocks).groupby(level_blocks).cumcount().to_numpy()
        indices = np.full((blocks.max() + 1, slots.max(initial=0) + 1), self.coefficient_count)
        indices[level_blocks, slots] = coefficients
        return blocks, indices


def multiply_sparse(matrix: sparse.sparray, values: Tensor) -> Tensor:
    """Return `matrix @ values` for `values` of shape (column of `matrix`, ...). It has no gradient."""
    return torch.from_numpy(matrix @ values.flatten(1).numpy()).view(-1, *values.shape[1:])


class MixedModelEquations:
    """The factorized posterior precision of the coefficients, which does not depend on the observed values.

    Args:
        structure: The design.
        basis: (step, basis).
        precision: (series, step), of each observation; 0 where there is none.
        prior: (coefficient, basis, basis), the prior covariance of each coefficient.
        plant_prior: (basis, basis), that of each plant's own curve.

    Attributes:
        log_determinant: Of the marginal covariance of the observations.
    """

    def __init__(
        self, structure: BlockStructure, basis: Tensor, precision: Tensor, prior: Tensor, plant_prior: Tensor
    ) -> None:
        self.structure, self.basis, self.precision = structure, basis, precision
        size = basis.shape[1]
        plant_tril = torch.linalg.cholesky(plant_prior)
        self.plant_precision = torch.cholesky_inverse(plant_tril)
        self.information = (precision @ (basis[:, :, None] * basis[:, None]).flatten(1)).view(-1, size, size)
        plant_posterior_tril = torch.linalg.cholesky(self.plant_precision + self.information)
        self.plant_covariance = torch.cholesky_inverse(plant_posterior_tril)
        marginal_information = self.plant_precision @ self.plant_covariance @ self.information

        prior_tril = torch.linalg.cholesky(prior)
        prior_precision = torch.cat([torch.cholesky_inverse(prior_tril), torch.eye(size).to(prior)[None]])
        nested_rows, crossed_rows = (
            (marginal_information[:, :, None] * design[:, None, :, None]).flatten(2)
            for design in (structure.nested_design, structure.crossed_design)
        )
        nested = structure.sum_by_block(nested_rows).flatten(1, 2)
        nested = nested + _build_block_diagonal(prior_precision[structure.nested_indices])
        crossed = torch.tensordot(structure.crossed_design.T, crossed_rows, 1).flatten(0, 1)
        crossed = crossed + _build_block_diagonal(prior_precision[structure.crossed_indices])
        self.nested_tril = torch.linalg.cholesky(nested)
        # The blocks are small, so an explicit inverse is accurate, and much faster than a batched solve.
        self.nested_whitener = torch.linalg.solve_triangular(
            self.nested_tril, torch.eye(nested.shape[-1]).to(nested), upper=False
        )
        self.coupling = (self.nested_whitener @ structure.sum_by_block(crossed_rows).flatten(1, 2)).flatten(
            0, 1
        )
        self.crossed_tril = torch.linalg.cholesky(crossed - self.coupling.T @ self.coupling)
        trils = prior_tril, plant_posterior_tril, self.nested_tril, self.crossed_tril
        self.log_determinant = (
            sum(map(_compute_log_determinant, trils), len(precision) * _compute_log_determinant(plant_tril))
            - precision.where(precision > 0, 1.0).log().sum()
        )

    def compute_gram_matrix(self, curves: Tensor, values: Tensor) -> Tensor:
        """Return `Y.T @ inverse(marginal covariance) @ Y`.

        The columns of `Y` are the splines with the coefficients `curves` (series, basis, column), and then `values`
        (series, step, column).
        """
        weighted = self.precision[..., None] * values
        projected = torch.cat([self.information @ curves, self.basis.T @ weighted], -1)
        curve_rows = curves.flatten(0, 1).T @ projected.flatten(0, 1)
        value_rows = [curve_rows[:, curves.shape[-1] :].T, weighted.flatten(0, 1).T @ values.flatten(0, 1)]
        plants = self.plant_covariance @ projected
        whitened = self._whiten_plant_means(plants)
        explained = projected.flatten(0, 1).T @ plants.flatten(0, 1) + whitened.T @ whitened
        return torch.cat([curve_rows, torch.cat(value_rows, 1)]) - explained

    def solve(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior means of the coefficients (coefficient, basis, column) and of each series' curve.

        `values` and the curves are (series, step, column). The curves include the plants' own deviations.
        """
        plants = self.plant_covariance @ (self.basis.T @ (self.precision[..., None] * values))
        coefficients = self._unwhiten(self._whiten_plant_means(plants))
        effects = multiply_sparse(self.structure.matrix, coefficients)
        return coefficients, self.basis @ (plants + self.plant_covariance @ self.plant_precision @ effects)

    def sample_errors(self, draws: int) -> Tensor:
        """Sample the coefficients' deviations from their posterior mean, (coefficient, basis, draw)."""
        return self._unwhiten(self.coupling.new_empty(sum(self.coupling.shape), draws).normal_())

    def compute_posterior_variance(self, weights: Tensor) -> Tensor:
        """Return the variance (column,) of sums of the coefficients with `weights` (coefficient, basis, column)."""
        padded = torch.cat([weights, torch.zeros_like(weights[:1])])
        whitened = self._whiten(padded[self.structure.nested_indices], padded[self.structure.crossed_indices])
        return whitened.square().sum(0)

    def _whiten_plant_means(self, plants: Tensor) -> Tensor:
        scores = self.plant_precision @ plants
        crossed = torch.tensordot(self.structure.crossed_design.T, scores, 1)
        return self._whiten(self.structure.sum_by_block(scores), crossed)

    def _whiten(self, nested: Tensor, crossed: Tensor) -> Tensor:
        """Solve with the Cholesky factor, for `nested` (block, slot, basis, column) and `crossed`."""
        nested = (self.nested_whitener @ nested.flatten(1, 2)).flatten(0, 1)
        crossed = crossed.flatten(0, 1) - self.coupling.T @ nested
        return torch.cat([nested, torch.linalg.solve_triangular(self.crossed_tril, crossed, upper=False)])

    def _unwhiten(self, whitened: Tensor) -> Tensor:
        """Solve with the transposed Cholesky factor, and return (coefficient, basis, column)."""
        structure, shape = self.structure, (self.basis.shape[1], whitened.shape[1])
        nested, crossed = whitened.split(list(self.coupling.shape))
        crossed = torch.linalg.solve_triangular(self.crossed_tril.T, crossed, upper=True)
        nested = self.nested_whitener.mT @ (nested - self.coupling @ crossed).unflatten(
            0, self.nested_tril.shape[:2]
        )
        coefficients = whitened.new_empty(structure.coefficient_count + 1, *shape)
        coefficients[structure.nested_indices.flatten()] = nested.reshape(-1, *shape)
        coefficients[structure.crossed_indices] = crossed.reshape(-1, *shape)
        return coefficients[:-1]


def _build_block_diagonal(blocks: Tensor) -> Tensor:
    """Convert (..., block, size, size) to (..., block * size, block * size)."""
    identity = torch.eye(blocks.shape[-3]).to(blocks)
    return (blocks.unsqueeze(-2) * identity[:, None, :, None]).flatten(-4, -3).flatten(-2)


def _compute_log_determinant(tril: Tensor) -> Tensor:
    return 2 * tril.diagonal(0, -2, -1).log().sum()
