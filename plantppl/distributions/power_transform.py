"""The shifted Box-Cox transform, as a bijection of the real line."""

from torch import Tensor
from torch.distributions import Transform, constraints


class InverseBoxCox(Transform):
    """Maps a signal to a value, so that constant noise on the signal grows with the value.

    The signal is the Box-Cox transform of `value + offset`, rescaled to equal the value, with slope 1, at `center`.
    It continues along its tangent below 0 and above `limit`, so every value has a signal and none explodes.

    Args:
        power: From 0 (the logarithm) to 1 (the identity).
        offset: A positive shift, which makes 0 a valid value.
        center: A typical value, from 0 to `limit`.
        limit: The largest value that follows the power law.
    """

    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, power: float, offset: float, center: float, limit: float) -> None:
        super().__init__()
        self.power, self.offset, self.center, self.limit = power, offset, center, limit
        self.scale = center + offset

    def _call(self, signal: Tensor) -> Tensor:
        clamped = signal.clamp(*self._inverse(signal.new_tensor([0.0, self.limit])))
        relative = (clamped - self.center) / self.scale
        log_ratio = (self.power * relative).log1p() / self.power if self.power else relative
        slope = ((1 - self.power) * log_ratio).exp()
        return self.center + self.scale * log_ratio.expm1() + (signal - clamped) * slope

    def _inverse(self, value: Tensor) -> Tensor:
        log_ratio = self._compute_log_ratio(value)
        relative = (self.power * log_ratio).expm1() / self.power if self.power else log_ratio
        slope = ((self.power - 1) * log_ratio).exp()
        return self.center + self.scale * relative + (value - value.clamp(0, self.limit)) * slope

    def log_abs_det_jacobian(self, signal: Tensor, value: Tensor) -> Tensor:
        return (1 - self.power) * self._compute_log_ratio(value)

    def _compute_log_ratio(self, value: Tensor) -> Tensor:
        return ((value.clamp(0, self.limit) + self.offset) / self.scale).log()
