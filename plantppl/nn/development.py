"""Thermal time and growth curves for custom models, differentiable in every tensor argument.

Arguments broadcast, and time runs along the last axis.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus


def degrees_above(
    temperature: Tensor, base: Tensor | float, *, ceiling: Tensor | float | None = None, softness: float = 1.0
) -> Tensor:
    """Compute a smooth approximation of max(min(temperature, ceiling) - base, 0).

    The smoothing gives `base` a gradient on cold days too.

    Args:
        temperature: Temperatures of any shape, in degrees.
        base: The temperature below which there is no development.
        ceiling: The temperature above which the result stops increasing; by default none.
        softness: The scale of the softplus, in degrees. With 0, the formula is exact.

    Returns:
        Degrees above `base`, in the broadcast shape of the arguments.
    """

    def compute_excess(limit: Tensor | float) -> Tensor:
        return softplus(temperature - limit, beta=1 / softness) if softness else (temperature - limit).relu()

    return compute_excess(base) if ceiling is None else compute_excess(base) - compute_excess(ceiling)


def thermal_time(
    temperature: Tensor,
    base: Tensor | float,
    *,
    ceiling: Tensor | float | None = None,
    softness: float = 1.0,
    step: float = 1.0,
) -> Tensor:
    """Accumulate growing degree days.

    Args:
        temperature: (..., step), the mean temperature of each step.
        base: The temperature below which there is no development.
        ceiling: The temperature above which the rate stops increasing; by default none.
        softness: The smoothing at `base` and `ceiling`, in degrees, as in `degrees_above`.
        step: The length of a step, in days.

    Returns:
        (..., step), the degree days up to and including each step.
    """
    return degrees_above(temperature, base, ceiling=ceiling, softness=softness).cumsum(-1) * step


def soft_start(time: Tensor, start: Tensor | float, width: Tensor | float) -> Tensor:
    """Compute a logistic gate that rises from 0 to 1 around `start`.

    Args:
        time: Times of any shape.
        start: The time at which the gate is 0.5.
        width: The time scale. The gate is 0.27 at `start - width` and 0.73 at `start + width`.

    Returns:
        The gate, in the broadcast shape of the arguments.
    """
    return torch.sigmoid((time - start) / width)


def temperature_response(
    temperature: Tensor, base: Tensor | float, optimum: Tensor | float, ceiling: Tensor | float
) -> Tensor:
    """Compute the relative development rate as a beta function of three cardinal temperatures.

    Args:
        temperature: Temperatures of any shape.
        base: The temperature up to which the rate is 0.
        optimum: The temperature at which the rate is 1, between `base` and `ceiling`.
        ceiling: The temperature from which the rate is 0 again.

    Returns:
        The rate from 0 to 1, in the broadcast shape of the arguments.
    """
    is_in_range = (temperature > base) & (temperature < ceiling)
    # A fractional power of a negative number would make the gradient NaN.
    safe_temperature = torch.where(is_in_range, temperature, optimum)
    rising_term = (safe_temperature - base) / (optimum - base)
    falling_term = (ceiling - safe_temperature) / (ceiling - optimum)
    return is_in_range * falling_term * rising_term ** ((optimum - base) / (ceiling - optimum))


def effective_degrees(
    temperature: Tensor,
    base: Tensor | float,
    optimum: Tensor | float,
    upper: Tensor | float,
    *,
    softness: float = 1.0,
) -> Tensor:
    """Compute a triangular response: the degrees above `base` up to `optimum`, then a linear decline to 0.

    Args:
        temperature: Temperatures of any shape, in degrees.
        base: The temperature below which there is no development.
        optimum: The temperature of the fastest development.
        upper: The temperature from which there is no development, above `optimum`.
        softness: The smoothing at `base` and `optimum`, in degrees, as in `degrees_above`.

    Returns:
        Effective degrees, at least 0, in the broadcast shape of the arguments.
    """
    excess = degrees_above(temperature, optimum, softness=softness)
    capped_degrees = degrees_above(temperature - excess, base, softness=softness)
    return capped_degrees * (1 - excess / (upper - optimum)).relu()


def chill_effectiveness(
    temperature: Tensor, lower: Tensor | float, upper: Tensor | float, *, softness: float = 1.0
) -> Tensor:
    """Compute the chill or vernalization per step, as a smooth indicator of an effective temperature range.

    Args:
        temperature: Temperatures of any shape, in degrees.
        lower: The lowest effective temperature.
        upper: The highest effective temperature.
        softness: The logistic scale of both limits, in degrees. It must be above 0.

    Returns:
        Values from 0 to 1, in the broadcast shape of the arguments. Their cumulative sum is the chill in steps.
    """
    return soft_start(temperature, lower, softness) * soft_start(temperature, upper, -softness)


def chill_gate(
    chill: Tensor, requirement: Tensor | float, *, width: Tensor | float = 0.2, floor: Tensor | float = 0.0
) -> Tensor:
    """Compute the factor on the development rate that rises from `floor` to 1 as chill accumulates.

    Args:
        chill: The accumulated chill or vernalization, of any shape and in any unit.
        requirement: The chill at which the factor is halfway from `floor` to 1.
        width: The logistic scale, as a fraction of `requirement`. Near 0, the gate is a switch.
        floor: The lower asymptote, from 0 to 1. With 1, chill has no effect.

    Returns:
        The factor, in the broadcast shape of the arguments.
    """
    return floor + (1 - floor) * soft_start(chill, requirement, width * requirement)


def saturating_response(value: Tensor, curvature: Tensor | float) -> Tensor:
    """Compute a monotonic response, such as to the photoperiod, that can level off at either end.

    Args:
        value: Standardized values of any shape, such as (day length - 12 h) / 2 h.
        curvature: From -1 to 1. The slope goes from `1 - curvature` at low values to `1 + curvature` at high ones,
            so -1 saturates at high values, and 0 is the identity.

    Returns:
        The response, which is 0 with slope 1 at `value` 0, in the broadcast shape of the arguments.
    """
    return value + curvature * ((1 + value**2).sqrt() - 1)


def logistic_growth(
    time: Tensor, final: Tensor | float, middle: Tensor | float, rate: Tensor | float
) -> Tensor:
    """Evaluate a logistic growth curve.

    Args:
        time: Times of any shape.
        final: The asymptotic size.
        middle: The time of fastest growth, when the size is half of `final`.
        rate: The initial relative growth rate, per unit of time.

    Returns:
        The size, in the broadcast shape of the arguments.
    """
    return final * torch.sigmoid(rate * (time - middle))


def gompertz_growth(
    time: Tensor, final: Tensor | float, middle: Tensor | float, rate: Tensor | float
) -> Tensor:
    """Evaluate a Gompertz growth curve.

    Args:
        time: Times of any shape.
        final: The asymptotic size.
        middle: The time of fastest growth, when the size is 37% of `final`.
        rate: The relative growth rate at `middle`, per unit of time.

    Returns:
        The size, in the broadcast shape of the arguments.
    """
    return final * torch.exp(-torch.exp((rate * (middle - time)).clamp(max=math.log(1e3))))


def expolinear_growth(
    time: Tensor, slope: Tensor | float, lost_time: Tensor | float, rate: Tensor | float
) -> Tensor:
    """Evaluate an expolinear growth curve: exponential until the canopy closes, then linear.

    Args:
        time: Times of any shape.
        slope: The growth per unit of time in the linear phase.
        lost_time: The time intercept of the linear phase, which approaches `slope * (time - lost_time)`.
        rate: The relative growth rate in the exponential phase, per unit of time.

    Returns:
        The size, in the broadcast shape of the arguments.
    """
    return slope / rate * softplus(rate * (time - lost_time))


def green_up_and_down(
    time: Tensor, up: Tensor | float, down: Tensor | float, up_rate: Tensor | float, down_rate: Tensor | float
) -> Tensor:
    """Evaluate a double logistic curve of seasonal greenness, from 0 to about 1 and back.

    Args:
        time: Times of any shape.
        up: The midpoint of green-up.
        down: The midpoint of senescence.
        up_rate: The logistic rate of green-up, per unit of time.
        down_rate: The logistic rate of senescence, per unit of time.

    Returns:
        The greenness, in the broadcast shape of the arguments.
    """
    return torch.sigmoid(up_rate * (time - up)) * torch.sigmoid(down_rate * (down - time))
