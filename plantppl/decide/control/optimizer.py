"""Constrained maximization over the unit box, for many independent groups at once.

A group has one vector of variables and one objective. It consists of members, each with its own constraints.
`group_index` (member,) is the group of each member.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor

MAX_OUTER_ITERATIONS = 6  # of the augmented Lagrangian method
MAX_INNER_ITERATIONS = 30  # of L-BFGS-B
INITIAL_PENALTY = 0.1
PENALTY_GROWTH = 3.0
CONSTRAINT_TOLERANCE = 0.02


class Evaluation(NamedTuple):
    """The values at points (candidate, group, variable). Both should be of order 1."""

    objective: Tensor  # (candidate, group)
    constraint_violation: Tensor  # (candidate, member, constraint); feasible if at most 0


def concatenate_evaluations(evaluations: Iterable[Evaluation]) -> Evaluation:
    """Concatenate `evaluations` along the candidate axis."""
    return Evaluation(*map(torch.cat, zip(*evaluations, strict=True)))


def select_best(points: Tensor, evaluation: Evaluation, group_index: Tensor) -> Tensor:
    """Return (group, variable): the feasible point with the highest objective, or else the least infeasible."""
    violation = _compute_max_violation(evaluation.constraint_violation, group_index)
    is_eligible = violation <= violation.amin(0).clamp(min=CONSTRAINT_TOLERANCE)
    best_indices = evaluation.objective.masked_fill(~is_eligible, -torch.inf).argmax(0)
    return points[best_indices, torch.arange(points.shape[1])]


def maximize(evaluate: Callable[[Tensor], Evaluation], initial_points: Tensor, group_index: Tensor) -> Tensor:
    """Run the augmented Lagrangian method from each of `initial_points` (candidate, group, variable).

    An infeasible constraint is relaxed by its violation at the least infeasible point that is found.

    Returns:
        The best point, (group, variable), in [0, 1].
    """

    def compute_infeasibility(points: Tensor) -> Tensor:
        return (evaluate(points).constraint_violation + CONSTRAINT_TOLERANCE).relu().square().sum()

    feasible_point = _minimize_in_box(compute_infeasibility, initial_points[:1])
    slack = evaluate(feasible_point).constraint_violation.relu()

    def evaluate_relaxed(points: Tensor) -> Evaluation:
        objective, violation = evaluate(points)
        return Evaluation(objective, violation - slack)

    def compute_lagrangian(points: Tensor) -> Tensor:
        objective, violation = evaluate_relaxed(points)
        return (multipliers + penalty * violation).relu().square().sum() / (2 * penalty) - objective.sum()

    points = initial_points
    multipliers = slack.new_zeros(())
    candidates = [feasible_point, initial_points]
    for iteration, penalty in enumerate(INITIAL_PENALTY * PENALTY_GROWTH ** np.arange(MAX_OUTER_ITERATIONS)):
        points = _minimize_in_box(compute_lagrangian, points)
        candidates.append(points)
        previous_multipliers = multipliers
        multipliers = (multipliers + penalty * evaluate_relaxed(points).constraint_violation).relu()
        has_converged = (
            (multipliers - previous_multipliers).abs().le(penalty * CONSTRAINT_TOLERANCE / 4).all()
        )
        if has_converged and iteration > 0:
            break
    # The last iterate may be slightly infeasible, so add points between it and the feasible one.
    candidates += [points.lerp(feasible_point, weight) for weight in (0.03, 0.1, 0.3)]
    evaluation = concatenate_evaluations(map(evaluate_relaxed, candidates))
    return select_best(torch.cat(candidates), evaluation, group_index)


def _compute_max_violation(violation: Tensor, group_index: Tensor) -> Tensor:
    """Return (candidate, group): the largest violation among each group's members, and at least 0."""
    by_member = torch.nn.functional.pad(violation, (0, 1)).amax(-1)
    by_group = by_member.new_zeros(len(violation), int(group_index.max()) + 1)
    return by_group.scatter_reduce(1, group_index.expand_as(by_member), by_member, "amax")


def _minimize_in_box(compute_loss: Callable[[Tensor], Tensor], initial: Tensor) -> Tensor:
    """Run L-BFGS-B from `initial`, with every variable in [0, 1]."""

    def compute_loss_and_gradient(flat_points: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            points = initial.new_tensor(flat_points).view_as(initial).requires_grad_()
            loss = compute_loss(points) + 0 * points.sum()  # differentiable even if it ignores `points`
            return loss.item(), torch.autograd.grad(loss, points)[0].numpy(force=True).ravel()

    result = minimize(
        compute_loss_and_gradient,
        initial.numpy(force=True).ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, 1),
        options={"maxiter": MAX_INNER_ITERATIONS, "maxfun": 2 * MAX_INNER_ITERATIONS},
    )
    return initial.new_tensor(result.x).view_as(initial)
