"""The numba form of the forward-backward pass. `plantppl.ops.chain` describes the chain and calls this.

It multiplies rescaled float64 probabilities, which is several times faster than adding logs but can underflow on
contradictory observations. So every probability is at least `PROBABILITY_FLOOR`, and the backward pass bounds how
much the observations could amplify that floor. A series whose result it could affect is flagged as inexact, and
the caller computes that series again in log space.
"""

import math

import numpy as np

from plantppl.ops.backend import kernel

LOG_PROBABILITY_FLOOR = -300.0
PROBABILITY_FLOOR = math.exp(LOG_PROBABILITY_FLOOR)
MAX_AMPLIFICATION = 1e100  # times PROBABILITY_FLOOR, this is 5e-31

compile_with_fma = kernel(fastmath={"contract"})


def run_forward_backward(logits: np.ndarray, log_likelihood: np.ndarray) -> tuple[np.ndarray, ...]:
    """Run the forward-backward algorithm.

    Args:
        logits: Shape (..., step, stage - 1).
        log_likelihood: Shape (..., step, stage).

    Returns:
        The log marginal (...); its gradient in `logits`; its gradient in `log_likelihood`, which is the smoothed
        probability; and whether each result is exact (...).
    """
    batch_shape = np.broadcast_shapes(logits.shape[:-2], log_likelihood.shape[:-2])
    log_marginal = np.empty(batch_shape, logits.dtype)
    logit_gradient = np.empty(batch_shape + logits.shape[-2:], logits.dtype)
    smoothed = np.empty(batch_shape + log_likelihood.shape[-2:], logits.dtype)
    is_exact = np.empty(batch_shape, np.bool_)
    if series_count := log_marginal.size:
        _run_batch(
            *_flatten_with_row_index(logits, batch_shape),
            *_flatten_with_row_index(log_likelihood.astype(logits.dtype, copy=False), batch_shape),
            log_marginal.reshape(-1),
            logit_gradient.reshape(series_count, *logit_gradient.shape[-2:]),
            smoothed.reshape(series_count, *smoothed.shape[-2:]),
            is_exact.reshape(-1),
        )
    return log_marginal, logit_gradient, smoothed, is_exact


def _flatten_with_row_index(
    matrices: np.ndarray, batch_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Broadcast without a copy: return one flat row per matrix, and the row index of each batch element."""
    row_count = math.prod(matrices.shape[:-2])
    row_index = np.broadcast_to(np.arange(row_count).reshape(matrices.shape[:-2]), batch_shape)
    rows = np.ascontiguousarray(matrices).reshape(row_count, matrices.shape[-2] * matrices.shape[-1])
    return rows, row_index.flatten()


@compile_with_fma
def _compute_floored_exp(x: float) -> float:
    """Return max(exp(x), PROBABILITY_FLOOR) for x <= 0, as exp(x / 1024) ** 1024. Unlike libm's, it vectorizes."""
    x = (LOG_PROBABILITY_FLOOR if x < LOG_PROBABILITY_FLOOR else x) * (
        1 / 1024
    )  # unlike max, this keeps a NaN
    y = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320 + x * (1 / 362880)))))
    y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * y)))
    for _ in range(10):
        y *= y
    return y


@compile_with_fma
def _fill_transition_probabilities(logits: np.ndarray, advance: np.ndarray, stay: np.ndarray) -> None:
    """Write sigmoid(logits) to `advance` and its complement to `stay`. All three are flat."""
    for index in range(logits.size):
        odds = _compute_floored_exp(-abs(np.float64(logits[index])))
        larger = 1 / (1 + odds)
        advance[index] = larger if logits[index] > 0 else odds * larger
        stay[index] = odds * larger if logits[index] > 0 else larger


@compile_with_fma
def fill_relative_likelihood(log_likelihood: np.ndarray, stage_count: int, likelihood: np.ndarray) -> float:
    """Write the flat (step, stage) `likelihood` over each step's maximum, and return the sum of the log maxima."""
    log_offset = 0.0
    for first_index in range(0, likelihood.size, stage_count):
        row_start = np.uint64(first_index)
        row_max = log_likelihood[row_start]
        for stage in range(np.uint64(stage_count)):
            row_max = max(row_max, log_likelihood[row_start + stage])
        for stage in range(np.uint64(stage_count)):
            likelihood[row_start + stage] = np.float64(log_likelihood[row_start + stage]) - row_max
        log_offset += row_max
    for index in range(likelihood.size):
        likelihood[index] = _compute_floored_exp(likelihood[index])
    return log_offset


@compile_with_fma
def _run_forward_pass(
    advance: np.ndarray, stay: np.ndarray, likelihood: np.ndarray, occupancy: np.ndarray, scale: np.ndarray
) -> float:
    """Return the log marginal of the relative `likelihood`.

    Write `occupancy` (step, stage), the probability of visiting each stage during a step given the earlier
    observations, and `scale` (step,), the reciprocal of each step's normalizing constant.
    """
    step_count, last_stage = advance.shape
    alpha = np.zeros(last_stage + 1)
    alpha[0] = 1.0
    log_marginal, product, previous_scale = 0.0, 1.0, 1.0
    for step in range(step_count):
        inflow, normalizer = 0.0, 0.0
        for stage in range(last_stage):
            visit_probability = alpha[stage] * previous_scale + PROBABILITY_FLOOR + inflow
            occupancy[step, stage] = visit_probability
            inflow = visit_probability * advance[step, stage]
            alpha[stage] = visit_probability * (stay[step, stage] * likelihood[step, stage])
            normalizer += alpha[stage]
        occupancy[step, last_stage] = alpha[last_stage] * previous_scale + PROBABILITY_FLOOR + inflow
        alpha[last_stage] = occupancy[step, last_stage] * likelihood[step, last_stage]
        normalizer += float(alpha[last_stage])
        scale[step] = previous_scale = 1 / normalizer
        product *= normalizer
        if product < PROBABILITY_FLOOR:
            log_marginal, product = log_marginal + np.log(product), 1.0
    return log_marginal + np.log(product)


@compile_with_fma
def _run_backward_pass(
    advance: np.ndarray,
    stay: np.ndarray,
    likelihood: np.ndarray,
    occupancy: np.ndarray,
    scale: np.ndarray,
    logit_gradient: np.ndarray,
    smoothed: np.ndarray,
) -> float:
    """Write `logit_gradient` and `smoothed`, and return a bound on the amplification of any probability."""
    step_count, last_stage = advance.shape
    beta = np.ones(last_stage + 1)
    amplification = 0.0
    for step in range(step_count - 1, -1, -1):
        scaled_beta = beta[last_stage] * scale[step] + PROBABILITY_FLOOR
        amplification += scaled_beta
        beta[last_stage] = next_stage_beta = scaled_beta * likelihood[step, last_stage]
        smoothed[step, last_stage] = occupancy[step, last_stage] * next_stage_beta
        for reverse_index in range(last_stage):
            stage = np.uint64(last_stage - 1 - reverse_index)
            scaled_beta = beta[stage] * scale[step] + PROBABILITY_FLOOR
            amplification += scaled_beta
            stay_weight = scaled_beta * (stay[step, stage] * likelihood[step, stage])
            advance_weight = advance[step, stage] * next_stage_beta
            smoothed[step, stage] = occupancy[step, stage] * stay_weight
            logit_gradient[step, stage] = occupancy[step, stage] * (
                advance_weight * stay[step, stage] - stay_weight * advance[step, stage]
            )
            beta[stage] = next_stage_beta = stay_weight + advance_weight
    return amplification


@compile_with_fma
def _run_batch(
    logits: np.ndarray,
    logit_row: np.ndarray,
    log_likelihood: np.ndarray,
    likelihood_row: np.ndarray,
    log_marginal: np.ndarray,
    logit_gradient: np.ndarray,
    smoothed: np.ndarray,
    is_exact: np.ndarray,
) -> None:
    """Write the last four arguments for each series. Consecutive series with the same row reuse its exponentials."""
    _, step_count, stage_count = smoothed.shape
    advance = np.empty((step_count, stage_count - 1))
    stay = np.empty((step_count, stage_count - 1))
    likelihood = np.empty((step_count, stage_count))
    occupancy = np.empty((step_count, stage_count))
    scale = np.empty(step_count)
    log_offset = 0.0
    for series in range(log_marginal.size):
        if series == 0 or logit_row[series] != logit_row[series - 1]:
            _fill_transition_probabilities(logits[logit_row[series]], advance.reshape(-1), stay.reshape(-1))
        if series == 0 or likelihood_row[series] != likelihood_row[series - 1]:
            log_offset = fill_relative_likelihood(
                log_likelihood[likelihood_row[series]], stage_count, likelihood.reshape(-1)
            )
        log_marginal[series] = log_offset + _run_forward_pass(advance, stay, likelihood, occupancy, scale)
        amplification = _run_backward_pass(
            advance, stay, likelihood, occupancy, scale, logit_gradient[series], smoothed[series]
        )
        is_exact[series] = amplification < MAX_AMPLIFICATION
