"""The linear and Riccati recurrences, against Python loops and finite differences."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from plantppl.ops.scan import scan, scan_riccati, scan_riccati_torch, scan_torch


def sample_uniform(*shape, seed):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("solve_linear", "solve_riccati"), [(scan, scan_riccati), (scan_torch, scan_riccati_torch)]
)
@given(seed=st.integers(0, 10_000), step_count=st.integers(1, 19))
def test_recurrences_match_python_loop(solve_linear, solve_riccati, reverse, seed, step_count):
    gain, damping, forcing = sample_uniform(3, step_count, 2, seed=seed)
    linear, damped = forcing.clone(), forcing.clone()
    for step in range(step_count - 1, 0, -1) if reverse else range(1, step_count):
        source, target = (step, step - 1) if reverse else (step - 1, step)
        linear[target] += gain[step] * linear[source]
        damped[target] += gain[step] * damped[source] / (1 + damping[step] * damped[source])
    assert_close(solve_linear(gain, forcing, reverse), linear)
    assert_close(solve_riccati(gain, damping, forcing, reverse), damped)


@pytest.mark.parametrize("reverse", [False, True])
def test_compiled_recurrences_have_first_and_second_derivatives(reverse):
    inputs = [tensor.requires_grad_() for tensor in sample_uniform(3, 5, 2, seed=0)]
    for check_gradient in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check_gradient(lambda *tensors: scan_riccati(*tensors, reverse), inputs)
        assert check_gradient(lambda *tensors: scan(*tensors, reverse), inputs[:2])
