"""Genotype means and heritability from a fitted `MixedModel`, on its standardized scale."""

from collections.abc import Sequence

import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from plantppl.models.state_space.effects.covariance import Covariances, compute_coefficient_covariances
from plantppl.models.state_space.effects.design import get_level_keys, split_effect
from plantppl.models.state_space.effects.equations import MixedModelEquations, multiply_sparse
from plantppl.models.state_space.effects.reml import MixedModel

MAX_CONTRAST_COUNT = 64  # with more genotypes, heritability averages over this many random contrasts


def sample_marginal_means(
    model: MixedModel, factors: pd.DataFrame, cells: pd.DataFrame, coefficients: Tensor
) -> Tensor:
    """Sample the mean curve of each cell, averaged over the trial's other factors and positions.

    Args:
        model: The fitted model.
        factors: The labels of each series, from `read_factors`.
        cells: A row for each combination of labels to estimate, with a subset of those columns.
        coefficients: Posterior draws (coefficient, basis, draw).

    Returns:
        Spline coefficients (cell, basis, draw). A level that the trial lacks is drawn from its prior.
    """
    means = coefficients[0].repeat(len(cells), 1, 1)
    for index, (effect, levels) in enumerate(model.design.levels.items()):
        combinations = cells.assign(**{":cell": range(len(cells)), ":weight": 1.0})
        if other_columns := [name for name in split_effect(effect) if name not in cells]:
            combinations = _average_over(combinations, factors, other_columns)
        keys = get_level_keys(combinations, effect)
        all_levels = pd.Index(levels).append(pd.Index(keys.unique()).difference(levels))
        prior_noise = coefficients.new_empty(len(all_levels) - len(levels), *coefficients.shape[1:]).normal_()
        prior_draws = torch.linalg.cholesky(model.covariances.terms[index]) @ prior_noise
        weights = sparse.csr_array(
            (combinations[":weight"], (combinations[":cell"], all_levels.get_indexer(keys))),
            (len(cells), len(all_levels)),
        )
        means += multiply_sparse(
            weights, torch.cat([coefficients[model.design.term_slices[effect]], prior_draws])
        )
    return means


def drop_aliased_effects(factors: pd.DataFrame, effects: Sequence[str]) -> list[str]:
    """Remove each effect that groups the series as an earlier one does, since they would split one variance."""
    effect_by_grouping: dict[bytes, str] = {}
    for effect in effects:
        effect_by_grouping.setdefault(pd.factorize(get_level_keys(factors, effect))[0].tobytes(), effect)
    return list(effect_by_grouping.values())


def find_nested_factors(factors: pd.DataFrame, parent: str) -> list[str]:
    """Return the columns of `factors` that have one label for each label of `parent`, including `parent`."""
    return [name for name in factors if factors[name].groupby(factors[parent]).nunique().max() == 1]


def sample_heritability(model: MixedModel, genotype: str, draws: int) -> tuple[Tensor, Tensor]:
    """Return the generalized heritability on each step at the posterior mode (step,), and its draws (draw, step).

    It is 1 - (mean error variance of a difference of two genotype effects) / (2 * genetic variance), as in Cullis,
    Smith and Coombes (2006), for an analysis of that step alone with one measurement of every series.
    """
    design, covariances, basis = model.design, model.covariances, model.basis
    genotype_slice, genotype_index = design.term_slices[genotype], list(design.levels).index(genotype)
    is_measured = model.is_observed.any(1, keepdim=True)
    measured_levels = torch.tensor(
        model.structure.matrix[is_measured[:, 0].numpy(), genotype_slice].indices
    ).unique()
    genotype_count = len(measured_levels)
    noise = basis.new_empty(genotype_count, min(genotype_count - 1, MAX_CONTRAST_COUNT)).normal_()
    contrasts = basis.new_zeros(model.structure.coefficient_count, 1, noise.shape[1])
    contrasts[genotype_slice.start + measured_levels, 0] = torch.linalg.qr(noise - noise.mean(0)).Q

    prior = compute_coefficient_covariances(design, covariances, model.intercept_sd)
    variances = covariances.compute_term_variances(basis)
    known_variance = (model.known_variance * model.is_observed).sum(0) / model.is_observed.sum(0).clamp(min=1)
    noise_variance = covariances.compute_noise_variance(basis) + known_variance
    error_variances = []
    for step, row in enumerate(basis):
        equations = MixedModelEquations(
            model.structure,
            basis.new_ones(1, 1),
            is_measured / noise_variance[step],
            (prior @ row @ row).view(-1, 1, 1),
            variances[-1, step].view(1, 1),
        )
        error_variances.append(equations.compute_posterior_variance(contrasts).mean())
    heritability = (1 - torch.stack(error_variances) / variances[genotype_index]).clamp(1e-9, 1 - 1e-9)

    # The efficiency of the design hardly depends on the variances, so the draws rescale the odds of a balanced one.
    weights = basis.new_zeros(len(variances))
    weights[-1] = genotype_count / is_measured.sum()
    for index, (effect, levels) in enumerate(design.levels.items()):
        if effect != genotype and genotype in split_effect(effect):
            weights[index] = len(design.levels[genotype]) / len(levels)

    def compute_balanced_log_odds(covariances: Covariances) -> Tensor:
        variances = covariances.compute_term_variances(basis)
        error = weights @ variances + weights[-1] * (
            covariances.compute_noise_variance(basis) + known_variance
        )
        return (variances[..., genotype_index, :] / error).log()

    shifts = model.sample_statistic(compute_balanced_log_odds, draws) - compute_balanced_log_odds(covariances)
    return heritability, (heritability.logit() + shifts).sigmoid()


def _average_over(cells: pd.DataFrame, factors: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Join `cells` with the labels in `columns`, with each combination's fraction of the series as its weight."""
    fractions = factors[list(columns)].value_counts(normalize=True).rename(":weight").reset_index()
    return cells.drop(columns=":weight").merge(fractions, how="cross")
