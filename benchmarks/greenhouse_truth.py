"""The true objective of an irrigation schedule in the simulated greenhouse, and its optimum."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import toeplitz
from scipy.optimize import minimize
from scipy.special import expit, logit

import plantppl as pp

BED_COUNT = 1000
START_DAY, TARGET_DAY = 35, 75  # the first and last planned days
PLANNED_DAY_COUNT = TARGET_DAY + 1 - START_DAY
INITIAL_IRRIGATION = 1.0  # litres per day, before START_DAY
CONFIDENCE = 0.9


def build_smoothing_matrix(half_life):
    """Return the matrix (day, day) of an exponential moving average."""
    decay = 0.5 ** (1 / half_life)
    return np.tril(toeplitz((1 - decay) * decay ** np.arange(TARGET_DAY + 1)))


class GreenhouseOracle:
    """The true response of many beds to irrigation, under one season's weather.

    It restates the simulator's equations, for speed and gradients, and recovers each bed's latent values from two
    simulations. A schedule is the litres on each planned day, (planned day,).
    """

    def __init__(self, seed):
        self.seed = seed
        dry, wet = self.simulate(0.0), self.simulate(1.0)
        stress_filter = build_smoothing_matrix(2)
        dry_deficit, wet_deficit = (
            (logit(np.linalg.solve(stress_filter, data["true_stress"].values.T).T) + 0.5) / 5
            for data in (dry, wet)
        )
        self.demand = dry_deficit
        self.efficiency = dry_deficit - wet_deficit
        sensitivity = 0.45 + 0.55 * np.exp(-(((wet["warmth"].values[0] - 850) / 550) ** 2))
        self.brix_weights = 5.2 * (build_smoothing_matrix(12)[TARGET_DAY] * sensitivity) @ stress_filter
        stem_response = 1.3 * np.eye(TARGET_DAY + 1) + 0.7 * build_smoothing_matrix(25)
        self.stem_weights = -stem_response[START_DAY:] @ stress_filter
        stress = self.compute_daily_stress(np.ones(PLANNED_DAY_COUNT))
        self.unstressed_brix = wet["true_brix"].values[:, TARGET_DAY] - stress @ self.brix_weights
        self.unstressed_stem = wet["stem"].values[:, START_DAY:] - stress @ self.stem_weights.T

    def simulate(self, irrigation):
        data = pp.simulate.greenhouse(beds=BED_COUNT, trusses=1, seed=self.seed, irrigation=irrigation)
        return data.isel(step=slice(TARGET_DAY + 1))

    def compute_daily_stress(self, schedule):
        """Return the stress before smoothing, (bed, day)."""
        irrigation = np.r_[np.full(START_DAY, INITIAL_IRRIGATION), schedule]
        return expit(5 * (self.demand - irrigation * self.efficiency) - 0.5)

    def compute_outcome(self, schedule):
        """Return the Brix on the target day (bed,) and the stem diameter (bed, planned day)."""
        stress = self.compute_daily_stress(schedule)
        return (
            self.unstressed_brix + stress @ self.brix_weights,
            self.unstressed_stem + stress @ self.stem_weights.T,
        )

    def assert_matches_simulator(self, schedule):
        data = self.simulate(
            np.r_[np.full(START_DAY, INITIAL_IRRIGATION), schedule, np.ones(82 - TARGET_DAY)]
        )
        brix, stem = self.compute_outcome(schedule)
        np.testing.assert_allclose(brix, data["true_brix"][:, TARGET_DAY], atol=1e-6)
        np.testing.assert_allclose(stem, data["stem"][:, START_DAY:], atol=1e-6)


@dataclass
class IrrigationProblem:
    """Maximize the fraction of beds that reach `min_brix`, minus `cost` per litre.

    On each day, the fraction `CONFIDENCE` of the stems must be at least `min_stem`, and the litres within `bounds`.
    """

    oracle: GreenhouseOracle
    min_brix: float
    cost: float
    min_stem: float
    bounds: tuple

    def compute_objective(self, schedule):
        brix, _ = self.oracle.compute_outcome(schedule)
        return (brix >= self.min_brix).mean() - self.cost * schedule.sum()

    def compute_feasible_fraction(self, schedule):
        """Return the fraction of beds that satisfy `min_stem` on the worst day."""
        _, stem = self.oracle.compute_outcome(schedule)
        return (stem >= self.min_stem).mean(0).min()

    def make_feasible(self, schedule):
        """Add to every day of `schedule` the smallest constant that satisfies the stem constraint."""
        for increment in np.arange(0, 2, 0.002):
            candidate = np.minimum(schedule + increment, self.bounds[1])
            if self.compute_feasible_fraction(candidate) >= CONFIDENCE:
                break
        return candidate

    def find_best_constant_schedule(self):
        schedules = [np.full(PLANNED_DAY_COUNT, amount) for amount in np.linspace(*self.bounds, 201)]
        feasible = (
            schedule for schedule in schedules if self.compute_feasible_fraction(schedule) >= CONFIDENCE
        )
        return max(feasible, key=self.compute_objective)

    def optimize_schedule(self, *initial_schedules):
        """Return the best of `initial_schedules` and of SLSQP runs from each, on a slightly smoothed problem."""
        oracle = self.oracle
        quantile_rank = round(BED_COUNT * (1 - CONFIDENCE))
        quantile_window = slice(quantile_rank - 10, quantile_rank + 10)

        def compute_stress_gradient(schedule):
            stress = oracle.compute_daily_stress(schedule)
            return (-5 * oracle.efficiency * stress * (1 - stress))[:, START_DAY:]

        def compute_loss_and_gradient(schedule):
            success = expit((oracle.compute_outcome(schedule)[0] - self.min_brix) / 0.04)
            stress_term = (success * (1 - success) / 0.04) @ compute_stress_gradient(schedule)
            gradient = stress_term * oracle.brix_weights[START_DAY:] / BED_COUNT
            return self.cost * schedule.sum() - success.mean(), self.cost - gradient

        def compute_margin(schedule):
            return np.sort(oracle.compute_outcome(schedule)[1], 0)[quantile_window].mean(0) - self.min_stem

        def compute_margin_jacobian(schedule):
            bed_indices = np.argsort(oracle.compute_outcome(schedule)[1], 0)[quantile_window]
            return compute_stress_gradient(schedule)[bed_indices].mean(0) * oracle.stem_weights[:, START_DAY:]

        solutions = [
            minimize(
                compute_loss_and_gradient,
                schedule,
                jac=True,
                method="SLSQP",
                bounds=[self.bounds] * PLANNED_DAY_COUNT,
                constraints={"type": "ineq", "fun": compute_margin, "jac": compute_margin_jacobian},
                options={"maxiter": 80, "ftol": 1e-5},
            ).x
            for schedule in initial_schedules
        ]
        return max(map(self.make_feasible, [*solutions, *initial_schedules]), key=self.compute_objective)
