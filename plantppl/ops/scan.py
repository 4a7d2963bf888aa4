"""The linear and Riccati recurrences over time from which the Kalman filter and smoother are built.

Tensors are (..., step, channel), and a coefficient at step t links steps t - 1 and t in either direction.
The torch implementations are parallel prefix scans of log2(step) passes. On the CPU, one compiled sequential loop is
many times faster.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from plantppl.ops.backend import is_numba_compatible, kernel


def scan(decay: Tensor, forcing: Tensor, reverse: bool = False) -> Tensor:
    """Solve the linear recurrence x[t] = decay[t] * x[t-1] + forcing[t], from x[-1] = 0.

    Args:
        decay: Broadcastable to (..., step, channel).
        forcing: Broadcastable to (..., step, channel).
        reverse: Solve x[t] = decay[t+1] * x[t+1] + forcing[t] from the last step instead.

    Returns:
        x, of shape (..., step, channel).
    """
    if is_numba_compatible(forcing):
        return _ScanFunction.apply(*torch.broadcast_tensors(decay.to(forcing.dtype), forcing), reverse)
    return scan_torch(decay, forcing, reverse)


def scan_riccati(gain: Tensor, damping: Tensor, forcing: Tensor, reverse: bool = False) -> Tensor:
    """Solve the Riccati recurrence x[t] = gain[t] * x[t-1] / (1 + damping[t] * x[t-1]) + forcing[t], from x[-1] = 0.

    Run forward, it gives a Kalman filter's variances; in reverse, a smoother's precisions.

    Args:
        gain: Non-negative, broadcastable to (..., step, channel).
        damping: Non-negative, broadcastable to (..., step, channel).
        forcing: Non-negative, broadcastable to (..., step, channel).
        reverse: Compute x[t] from x[t+1], with `gain` and `damping` at step t + 1, instead.

    Returns:
        x, of shape (..., step, channel).
    """
    if is_numba_compatible(forcing):
        coefficients = torch.broadcast_tensors(gain.to(forcing.dtype), damping.to(forcing.dtype), forcing)
        return _RiccatiFunction.apply(*coefficients, reverse)
    return scan_riccati_torch(gain, damping, forcing, reverse)


def shift_forward(values: Tensor, lag: int = 1, fill_value: float = 0.0) -> Tensor:
    """Return values[t - lag] at each step t of (..., step, channel), with `fill_value` at the first `lag` steps."""
    return pad(values, (0, 0, lag, 0), value=fill_value)[..., : values.shape[-2], :]


def shift_backward(values: Tensor) -> Tensor:
    """Return values[t + 1] at each step t of (..., step, channel), with 0 at the last step."""
    return pad(values[..., 1:, :], (0, 0, 0, 1))


def scan_torch(decay: Tensor, forcing: Tensor, reverse: bool = False) -> Tensor:
    """Implement `scan` on any device."""
    decay, forcing = torch.broadcast_tensors(decay, forcing)
    if reverse:
        return scan_torch(shift_backward(decay).flip(-2), forcing.flip(-2)).flip(-2)
    for level in range((forcing.shape[-2] - 1).bit_length()):
        forcing = forcing + decay * shift_forward(forcing, 2**level)
        decay = decay * shift_forward(decay, 2**level)
    return forcing


def scan_riccati_torch(gain: Tensor, damping: Tensor, forcing: Tensor, reverse: bool = False) -> Tensor:
    """Implement `scan_riccati` on any device. The maps of its steps are closed under composition."""
    gain, damping, forcing = torch.broadcast_tensors(gain, damping, forcing)
    if reverse:
        return scan_riccati_torch(
            shift_backward(gain).flip(-2), shift_backward(damping).flip(-2), forcing.flip(-2)
        ).flip(-2)
    for level in range((forcing.shape[-2] - 1).bit_length()):
        lagged_gain = shift_forward(gain, 2**level)
        lagged_damping = shift_forward(damping, 2**level)
        lagged_forcing = shift_forward(forcing, 2**level)
        attenuation = 1 / (1 + damping * lagged_forcing)
        forcing = forcing + gain * lagged_forcing * attenuation
        damping = lagged_damping + damping * lagged_gain * attenuation
        gain = gain * lagged_gain * attenuation**2
    return forcing


class _ScanFunction(torch.autograd.Function):
    """The compiled linear recurrence. Its adjoint is the same recurrence in the opposite direction."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, forcing: Tensor, reverse: bool) -> Tensor:
        states = _run_recurrence(decay, None, forcing, reverse)
        ctx.save_for_backward(decay, states)
        ctx.reverse = reverse
        return states

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor | None, Tensor, None]:
        decay, states = ctx.saved_tensors
        adjoint = scan(decay, grad_states, not ctx.reverse)
        if not ctx.needs_input_grad[0]:
            return None, adjoint, None
        grad_decay = shift_forward(adjoint) * states if ctx.reverse else adjoint * shift_forward(states)
        return grad_decay, adjoint, None


class _RiccatiFunction(torch.autograd.Function):
    """The compiled Riccati recurrence. Its adjoint is a linear recurrence in the opposite direction."""

    @staticmethod
    def forward(ctx: Any, gain: Tensor, damping: Tensor, forcing: Tensor, reverse: bool) -> Tensor:
        states = _run_recurrence(gain, damping, forcing, reverse)
        ctx.save_for_backward(gain, damping, states)
        ctx.reverse = reverse
        return states

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        gain, damping, states = ctx.saved_tensors
        source_states = states if ctx.reverse else shift_forward(states)
        attenuation = (1 + damping * source_states).reciprocal()
        adjoint = scan(gain * attenuation * attenuation, grad_states, not ctx.reverse)
        damped_states = source_states * attenuation
        grad_gain = damped_states * (shift_forward(adjoint) if ctx.reverse else adjoint)
        return grad_gain, -grad_gain * gain * damped_states, adjoint, None


def _run_recurrence(gain: Tensor, damping: Tensor | None, forcing: Tensor, reverse: bool) -> Tensor:
    """Run the compiled loop on tensors of one shape (..., step, channel). It is linear if `damping` is None."""
    flat_shape = (forcing.shape[:-2].numel(), *forcing.shape[-2:])
    states = forcing.detach().clone(memory_format=torch.contiguous_format)

    def to_array(tensor: Tensor) -> np.ndarray:
        return tensor.detach().contiguous().numpy().reshape(flat_shape)

    _scan_inplace(to_array(gain), None if damping is None else to_array(damping), to_array(states), reverse)
    return states


@kernel()
def _scan_inplace(gain: np.ndarray, damping: np.ndarray | None, states: np.ndarray, reverse: bool) -> None:
    """Overwrite `states`, which holds the forcing, with the solution. All arrays are (batch, step, channel)."""
    batch_size, step_count, channel_count = states.shape
    for batch_index in range(batch_size):
        for iteration in range(1, step_count):
            step = step_count - iteration if reverse else iteration
            source, target = (step, step - 1) if reverse else (step - 1, step)
            for channel in range(channel_count):
                state = states[batch_index, source, channel]
                if damping is not None:
                    state /= 1 + damping[batch_index, step, channel] * state
                states[batch_index, target, channel] += gain[batch_index, step, channel] * state
