import math

import pytest
import torch
from torch.testing import assert_close

from plantppl import nn

TEMPERATURE = torch.tensor([-3.0, 5, 8, 20, 35], dtype=torch.float64)


def test_thermal_time_sums_degrees_between_base_and_ceiling():
    expected = torch.tensor([0.0, 0, 3, 18, 43], dtype=torch.float64)
    assert_close(nn.thermal_time(TEMPERATURE, 5, ceiling=30, softness=0), expected)
    assert_close(
        nn.thermal_time(TEMPERATURE, 5, ceiling=30, softness=0.01, step=0.5), expected / 2, atol=0.01, rtol=0
    )


def test_temperature_response_peaks_at_optimum_with_finite_gradients():
    cardinal_temperatures = torch.tensor([5.0, 20, 30], dtype=torch.float64, requires_grad=True)
    rate = nn.temperature_response(TEMPERATURE, *cardinal_temperatures)
    assert rate.tolist() == pytest.approx([0, 0, 2.2 * 0.2**1.5, 1, 0])
    assert torch.autograd.grad(rate.sum(), cardinal_temperatures)[0].isfinite().all()


def test_growth_curves_match_limits_and_midpoints():
    time = torch.tensor([-1e4, 40, 1e4])
    assert nn.logistic_growth(time, 8, 40, 0.1).tolist() == pytest.approx([0, 4, 8])
    assert nn.gompertz_growth(time, 8, 40, 0.1).tolist() == pytest.approx([0, 8 / math.e, 8])
    assert nn.expolinear_growth(time, 2, 40, 0.1).tolist() == pytest.approx([0, 20 * math.log(2), 19920])
    assert nn.green_up_and_down(time, 40, 400, 0.1, 0.1).tolist() == pytest.approx([0, 0.5, 0])
    assert nn.soft_start(time, 40, 5).tolist() == pytest.approx([0, 0.5, 1])


def test_effective_degrees_is_triangular():
    temperature = torch.tensor([0.0, 5, 15, 25, 30, 35, 40])
    actual = nn.effective_degrees(temperature, 5.0, 25.0, 35.0, softness=0)
    assert actual.tolist() == [0, 0, 10, 20, 10, 0, 0]


def test_chill_functions_match_closed_forms():
    effectiveness = nn.chill_effectiveness(torch.tensor([-9.0, 0, 4, 8, 17]), 0.0, 8.0, softness=0.1)
    assert_close(effectiveness, torch.tensor([0, 0.5, 1, 0.5, 0]))
    gate = nn.chill_gate(torch.tensor([0.0, 50, 100]), 50.0, width=0.01, floor=0.2)
    assert_close(gate, torch.tensor([0.2, 0.6, 1]))


def test_saturating_response_has_documented_slopes():
    value = torch.tensor([-1e4, 0, 1e4], requires_grad=True)
    nn.saturating_response(value, -0.6).sum().backward()
    assert_close(value.grad, torch.tensor([1.6, 1, 0.4]))
