import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from plantppl.decide.control import optimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@settings(max_examples=8)
@given(st.integers(0, 10_000))
def test_maximize_solves_linear_programs(seed):
    rng = np.random.default_rng(seed)
    coefficients, constraint_matrices = rng.uniform(0, 0.2, (2, 6)), rng.uniform(0, 3, (2, 3, 6))

    def evaluate(points):
        violation = torch.einsum("gcv,sgv->sgc", torch.tensor(constraint_matrices), points) - 3
        return optimizer.Evaluation((points * torch.tensor(coefficients)).sum(-1), violation)

    solution = optimizer.maximize(evaluate, torch.ones(1, 2, 6).double(), torch.arange(2))
    objective, violation = evaluate(solution[None])
    expected = [
        -linprog(-row, matrix, [3] * 3, bounds=(0, 1)).fun
        for row, matrix in zip(coefficients, constraint_matrices, strict=True)
    ]
    assert violation.max() <= optimizer.CONSTRAINT_TOLERANCE
    np.testing.assert_allclose(objective[0], expected, rtol=0.02)
