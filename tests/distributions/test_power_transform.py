import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import boxcox

from plantppl.distributions.power_transform import InverseBoxCox

POWERS = st.sampled_from([0.0, 0.5, 0.75, 1.0])


@settings(max_examples=20, derandomize=True)
@given(power=POWERS, center=st.floats(0.5, 50))
def test_signal_is_affine_in_scipy_boxcox(power, center):
    values = np.linspace(0, 100, 11)
    signal = InverseBoxCox(power, 2.0, center, 100.0).inv(torch.tensor(values))
    np.testing.assert_allclose(
        signal, center + (center + 2) * boxcox((values + 2) / (center + 2), power), atol=1e-9
    )


@settings(max_examples=30, derandomize=True)
@given(power=POWERS, signal=st.floats(-1e3, 1e3))
def test_inverse_and_jacobian_hold_on_real_line(power, signal):
    transform = InverseBoxCox(power, 2.0, 30.0, 100.0)
    signals = torch.tensor([signal - 1e-5, signal, signal + 1e-5], dtype=torch.float64)
    values = transform(signals)
    torch.testing.assert_close(transform.inv(values), signals)
    slope = transform.log_abs_det_jacobian(signals, values)[1].exp()
    torch.testing.assert_close(slope, (values[2] - values[0]) / 2e-5, rtol=1e-4, atol=0)
