"""The numba form of `plantppl.ops.chain_thresholds`, with the floor and the flag of `plantppl.ops.cpu.chain`.

The shifts of a series are the innermost loop, so that it vectorizes. G is the probability that a stage has begun,
and `margin` is its logit, as in `plantppl.ops.chain.compute_threshold_logits`.
"""

import numpy as np

from plantppl.ops.cpu.chain import (
    LOG_PROBABILITY_FLOOR,
    MAX_AMPLIFICATION,
    PROBABILITY_FLOOR,
    compile_with_fma,
    fill_relative_likelihood,
)

MAX_SHIFT = 100.0
MAX_MARGIN = MAX_SHIFT - LOG_PROBABILITY_FLOOR  # beyond this, a probability is below the floor at every shift
MIN_INCREMENT = 1e-12
# The rows of `workspace`, each a flat (step, stage - 1, shift) array that the backward pass needs.
SURVIVAL, ADVANCE, STAY, OCCUPANCY = range(4)
LOGIT_GRADIENT = OCCUPANCY  # the backward pass overwrites that row


@compile_with_fma
def _compute_increment_factors(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 - exp(-increment) at each of `values`, and the derivative of its log in the increment."""
    factors, log_derivatives = np.ones(values.size), np.zeros(values.size)
    for index in range(1, values.size):
        increment = values[index] - values[index - 1]
        factors[index] = -np.expm1(-max(increment, MIN_INCREMENT))
        log_derivatives[index] = 1 / factors[index] - 1 if increment >= MIN_INCREMENT else 0.0
    return factors, log_derivatives


@compile_with_fma
def _fill_transition_probabilities(
    progress: np.ndarray,
    thresholds: np.ndarray,
    shifts: np.ndarray,
    progress_factors: np.ndarray,
    threshold_factors: np.ndarray,
    workspace: np.ndarray,
) -> None:
    """Write 1 - G and the probabilities of advancing and staying to `workspace`."""
    step_count, last_stage, shift_count = progress.size, thresholds.size, shifts.size
    survival, advance, stay = workspace[SURVIVAL], workspace[ADVANCE], workspace[STAY]
    row_size = last_stage * shift_count
    # The odds that a stage has begun, over those of the previous stage. Stage 0 has always begun.
    odds_ratio = np.repeat(np.append(0.0, np.exp(thresholds[:-1] - thresholds[1:])), shift_count)
    shift_odds = np.exp(shifts)
    odds = np.empty(row_size)
    stay_weight = np.repeat(threshold_factors, shift_count)
    previous_survival = np.ones(row_size)
    for step in range(step_count):
        for stage in range(last_stage):
            unshifted_odds = np.exp(min(max(progress[step] - thresholds[stage], -MAX_MARGIN), MAX_MARGIN))
            for shift in range(np.uint64(shift_count)):
                odds[np.uint64(stage * shift_count) + shift] = unshifted_odds * shift_odds[shift]
        row_start = np.uint64(step * row_size)
        progress_factor = progress_factors[step]
        for index in range(np.uint64(row_size)):
            advance_weight = (odds[index] + odds_ratio[index]) * previous_survival[index] * progress_factor
            scale = 1 / (advance_weight + stay_weight[index])
            advance[row_start + index], stay[row_start + index] = (
                advance_weight * scale,
                stay_weight[index] * scale,
            )
            survival[row_start + index] = previous_survival[index] = 1 / (1 + odds[index])


@compile_with_fma
def _run_forward_pass(
    workspace: np.ndarray, likelihood: np.ndarray, scale: np.ndarray, last_occupancy: np.ndarray
) -> np.ndarray:
    """Return the log marginal (shift,) of the relative `likelihood` (step, stage).

    Write the occupancy to `workspace`, or for the last stage to `last_occupancy` (step, shift), and the reciprocal
    of each normalizing constant to `scale` (step, shift).
    """
    step_count, shift_count = scale.shape
    last_stage = likelihood.shape[1] - 1
    advance, stay, occupancy = workspace[ADVANCE], workspace[STAY], workspace[OCCUPANCY]
    alpha = np.zeros((last_stage + 1, shift_count))
    inflow, normalizer = np.empty(shift_count), np.empty(shift_count)
    log_marginal = np.zeros(shift_count)
    product, previous_scale = np.ones(shift_count), np.ones(shift_count)
    alpha[0] = 1.0
    for step in range(step_count):
        inflow[:], normalizer[:] = 0.0, 0.0
        for stage in range(last_stage):
            row_start = np.uint64((step * last_stage + stage) * shift_count)
            stage_likelihood = likelihood[step, stage]
            for shift in range(np.uint64(shift_count)):
                visit_probability = (
                    alpha[stage, shift] * previous_scale[shift] + PROBABILITY_FLOOR + inflow[shift]
                )
                occupancy[row_start + shift] = visit_probability
                inflow[shift] = visit_probability * advance[row_start + shift]
                alpha[stage, shift] = stay_weight = (
                    visit_probability * stay[row_start + shift] * stage_likelihood
                )
                normalizer[shift] += stay_weight
        for shift in range(np.uint64(shift_count)):
            visit_probability = (
                alpha[last_stage, shift] * previous_scale[shift] + PROBABILITY_FLOOR + inflow[shift]
            )
            last_occupancy[step, shift] = visit_probability
            alpha[last_stage, shift] = stay_weight = visit_probability * likelihood[step, last_stage]
            scale[step, shift] = previous_scale[shift] = 1 / (normalizer[shift] + stay_weight)
            product[shift] *= normalizer[shift] + stay_weight
            if product[shift] < PROBABILITY_FLOOR:
                log_marginal[shift], product[shift] = log_marginal[shift] + np.log(product[shift]), 1.0
    return log_marginal + np.log(product)


@compile_with_fma
def _run_backward_pass(
    workspace: np.ndarray,
    likelihood: np.ndarray,
    scale: np.ndarray,
    last_occupancy: np.ndarray,
    shift_probability: np.ndarray,
    smoothed: np.ndarray,
) -> float:
    """Write `smoothed` and the row `LOGIT_GRADIENT`, and return a bound on the amplification of any probability."""
    step_count, shift_count = scale.shape
    last_stage = likelihood.shape[1] - 1
    advance, stay, occupancy = workspace[ADVANCE], workspace[STAY], workspace[OCCUPANCY]
    beta = np.empty((last_stage + 1, shift_count))
    next_stage_beta = np.empty(shift_count)
    amplification = np.zeros(shift_count)
    for stage_index in range(last_stage + 1):
        beta[stage_index] = shift_probability
    for step in range(step_count - 1, -1, -1):
        stage_probability = 0.0
        for shift in range(np.uint64(shift_count)):
            scaled_beta = beta[last_stage, shift] * scale[step, shift] + PROBABILITY_FLOOR
            amplification[shift] += scaled_beta
            beta[last_stage, shift] = next_stage_beta[shift] = scaled_beta * likelihood[step, last_stage]
            stage_probability += last_occupancy[step, shift] * next_stage_beta[shift]
        smoothed[step, last_stage] = stage_probability
        for reverse_index in range(last_stage):
            stage = np.uint64(last_stage - 1 - reverse_index)
            row_start = np.uint64((step * last_stage + last_stage - 1 - reverse_index) * shift_count)
            stage_likelihood = likelihood[step, stage]
            stage_probability = 0.0
            for shift in range(np.uint64(shift_count)):
                index = row_start + shift
                scaled_beta = beta[stage, shift] * scale[step, shift] + PROBABILITY_FLOOR
                amplification[shift] += scaled_beta
                stay_weight = scaled_beta * stay[index] * stage_likelihood
                advance_weight = advance[index] * next_stage_beta[shift]
                stage_probability += occupancy[index] * stay_weight
                occupancy[index] *= advance_weight * stay[index] - stay_weight * advance[index]
                beta[stage, shift] = next_stage_beta[shift] = stay_weight + advance_weight
            smoothed[step, stage] = stage_probability
    return amplification.sum()


@compile_with_fma
def _accumulate_input_gradients(
    workspace: np.ndarray,
    progress_log_derivatives: np.ndarray,
    threshold_log_derivatives: np.ndarray,
    progress_gradient: np.ndarray,
    threshold_gradient: np.ndarray,
    shift_gradient: np.ndarray,
) -> None:
    """Backpropagate the row `LOGIT_GRADIENT` of `workspace`, and add the result to the last three arguments."""
    step_count, last_stage, shift_count = progress_gradient.size, threshold_gradient.size, shift_gradient.size
    survival, logit_gradient = workspace[SURVIVAL], workspace[LOGIT_GRADIENT]
    row_size = last_stage * shift_count
    margin_gradient_sum, logit_gradient_sum = np.zeros(row_size), np.zeros(row_size)  # over the steps
    margin_gradient = np.empty(row_size)
    zero_row = np.zeros(row_size)
    for step in range(step_count):
        step_gradient = logit_gradient[step * row_size : (step + 1) * row_size]
        step_survival = survival[step * row_size : (step + 1) * row_size]
        next_step_gradient = (
            logit_gradient[(step + 1) * row_size : (step + 2) * row_size]
            if step + 1 < step_count
            else zero_row
        )
        # A margin enters three logits: its own, the next step's and the next stage's.
        for index in range(np.uint64(row_size)):
            margin_gradient[index] = step_gradient[index] - next_step_gradient[index] * (
                1 - step_survival[index]
            )
        for index in range(np.uint64(row_size - shift_count)):
            margin_gradient[index] -= step_gradient[index + np.uint64(shift_count)] * step_survival[index]
        step_margin_total, step_logit_total = 0.0, 0.0
        for index in range(np.uint64(row_size)):
            margin_gradient_sum[index] += margin_gradient[index]
            logit_gradient_sum[index] += step_gradient[index]
            step_margin_total += margin_gradient[index]
            step_logit_total += step_gradient[index]
        progress_gradient[step] += step_margin_total + step_logit_total * progress_log_derivatives[step]
        progress_gradient[step - 1] -= step_logit_total * progress_log_derivatives[step]
    for stage in range(last_stage):
        stage_slice = slice(stage * shift_count, (stage + 1) * shift_count)
        increment_term = logit_gradient_sum[stage_slice].sum() * threshold_log_derivatives[stage]
        threshold_gradient[stage] -= margin_gradient_sum[stage_slice].sum() + increment_term
        threshold_gradient[stage - 1] += increment_term
        for shift in range(shift_count):
            shift_gradient[shift] += margin_gradient_sum[stage * shift_count + shift]


@compile_with_fma
def run_forward_backward(
    progress: np.ndarray,
    thresholds: np.ndarray,
    shifts: np.ndarray,
    log_likelihood: np.ndarray,
    log_weights: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Run the forward-backward algorithm on a mixture of chains.

    Args:
        progress: Shape (series, step).
        thresholds: Shape (series, stage - 1).
        shifts: Shape (series, shift).
        log_likelihood: Shape (series, step, stage).
        log_weights: Shape (shift,).

    Returns:
        The log joint (series, shift); the gradients of the log marginal in the first four arguments; and whether
        each result is exact (series,).
    """
    series_count, step_count, stage_count = log_likelihood.shape
    shift_count = log_weights.size
    log_joint = np.empty((series_count, shift_count))
    progress_gradient = np.zeros_like(progress)
    threshold_gradient = np.zeros_like(thresholds)
    shift_gradient = np.zeros_like(shifts)
    smoothed = np.empty_like(log_likelihood)
    is_exact = np.empty(series_count, np.bool_)

    workspace = np.empty((4, step_count * (stage_count - 1) * shift_count))
    likelihood = np.empty((step_count, stage_count))
    scale = np.empty((step_count, shift_count))
    last_occupancy = np.empty((step_count, shift_count))
    for series in range(series_count):
        progress_factors, progress_log_derivatives = _compute_increment_factors(progress[series])
        threshold_factors, threshold_log_derivatives = _compute_increment_factors(thresholds[series])
        _fill_transition_probabilities(
            progress[series],
            thresholds[series],
            shifts[series],
            progress_factors,
            threshold_factors,
            workspace,
        )
        log_offset = fill_relative_likelihood(
            log_likelihood[series].reshape(-1), stage_count, likelihood.reshape(-1)
        )
        log_joint[series] = (
            _run_forward_pass(workspace, likelihood, scale, last_occupancy) + log_weights + log_offset
        )
        shift_weight = np.exp(log_joint[series] - log_joint[series].max())
        amplification = _run_backward_pass(
            workspace, likelihood, scale, last_occupancy, shift_weight / shift_weight.sum(), smoothed[series]
        )
        _accumulate_input_gradients(
            workspace,
            progress_log_derivatives,
            threshold_log_derivatives,
            progress_gradient[series],
            threshold_gradient[series],
            shift_gradient[series],
        )
        is_exact[series] = amplification < MAX_AMPLIFICATION and np.abs(shifts[series]).max() < MAX_SHIFT
    return log_joint, progress_gradient, threshold_gradient, shift_gradient, smoothed, is_exact
