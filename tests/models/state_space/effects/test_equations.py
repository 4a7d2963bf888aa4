import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import plantppl as pp
from plantppl.models.state_space.effects import equations
from plantppl.models.state_space.effects.design import TrialDesign

EFFECTS = [[], ["a"], ["a", "b"], ["a", "b", "a:b"], ["b", "a:b", "c"]]


def build_steps(rng, series_count, step_count):
    columns = {
        name: ("series", rng.integers(0, size, series_count))
        for name, size in zip("abc", (5, 2, 3), strict=True)
    }
    columns |= {name: ("series", rng.permutation(series_count) % 3) for name in ("row", "column")}
    return xr.Dataset(columns, {"time": (("series", "step"), np.zeros((series_count, step_count)))})


@given(st.integers(0, 1000), st.sampled_from(EFFECTS), st.integers(1, 8), st.booleans())
def test_block_elimination_matches_dense_algebra(seed, effects, step_count, has_position):
    rng = np.random.default_rng(seed)
    steps = build_steps(rng, 12, step_count)
    position = ["row", "column"] if has_position or not effects else []
    design = TrialDesign.from_dataset(steps, effects, position, np.arange(step_count))
    matrix, basis = design.build_matrix(steps), design.evaluate_basis(np.arange(step_count))
    size = basis.shape[1]
    factors = rng.normal(size=(matrix.shape[1] + 1, size, size + 2))
    prior, plant_prior = np.split(factors @ factors.mT, [-1])
    precision = rng.uniform(0.5, 3, (12, step_count)) * (rng.random((12, step_count)) < 0.7)
    curves, values = rng.normal(size=(12, size, 2)), rng.normal(size=(12, step_count, 2))
    weights = rng.normal(size=(matrix.shape[1], size, 3))
    solved = equations.MixedModelEquations(
        equations.BlockStructure(design, matrix),
        *map(torch.tensor, (basis, precision, prior, plant_prior[0])),
    )

    rows = precision.ravel() > 0
    features = np.kron(matrix.toarray(), basis)[rows]
    prior_matrix = torch.block_diag(*torch.tensor(prior)).numpy()
    plant_covariance = np.kron(np.eye(12), basis @ plant_prior[0] @ basis.T)[rows][:, rows]
    covariance = (
        features @ prior_matrix @ features.T + plant_covariance + np.diag(1 / precision.ravel()[rows])
    )
    columns = np.concatenate([basis @ curves, values], -1).reshape(-1, 4)[rows]
    gain = prior_matrix @ features.T @ np.linalg.inv(covariance)
    posterior_covariance, flat_weights = prior_matrix - gain @ features @ prior_matrix, weights.reshape(-1, 3)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)

    assert_close(solved.log_determinant, np.linalg.slogdet(covariance)[1])
    assert_close(
        solved.compute_gram_matrix(torch.tensor(curves), torch.tensor(values)),
        columns.T @ np.linalg.solve(covariance, columns),
    )
    assert_close(solved.solve(torch.tensor(values))[0].flatten(0, 1), gain @ columns[:, 2:])
    expected_variance = np.diag(flat_weights.T @ posterior_covariance @ flat_weights)
    assert_close(solved.compute_posterior_variance(torch.tensor(weights)), expected_variance)
    torch.manual_seed(seed)
    sampled = flat_weights.T @ solved.sample_errors(2000).flatten(0, 1).numpy()
    np.testing.assert_allclose(sampled.var(1), expected_variance, rtol=0.15)


def test_oversized_design_is_refused_before_training():
    data = pp.simulate.trial(genotypes=500, replicates=2, days=8)
    data["tray"] = ("series", np.arange(2000) // 4)
    with pytest.raises(pp.InputError, match=r"tray: 500.*the limit is"):
        pp.StateSpace("biomass", effects=["genotype", "tray"]).prepare(data)
