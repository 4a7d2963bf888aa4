"""Held-out predictions of the measurements of `SpectralTopics`, beside partial least squares regression (PLSR)."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from plantppl.evaluate.calibration import compute_coverage_columns
from plantppl.evaluate.metrics import build_gaussian_rows
from plantppl.models.topics import SpectralTopics
from plantppl.models.topics.corpus.cubes import Cube
from plantppl.models.topics.measurements.data import MeasurementData, collect_measurements

MAX_COMPONENTS = 25
INNER_FOLD_COUNT = 5


class PlsrBaseline:
    """PLSR of the measurement `index` of `data` on the centered mean spectra.

    Attributes:
        component_count: The number of components, chosen by cross-validation on `data`.
        sd: The root mean square error of that cross-validation.
    """

    def __init__(self, data: MeasurementData, index: int) -> None:
        is_observed = np.isfinite(data.values[:, index])
        spectra, values = data.statistics[is_observed, 0].astype(float), data.values[is_observed, index]
        folds = np.arange(len(values)) % INNER_FOLD_COUNT
        max_components = min(MAX_COMPONENTS, spectra.shape[1], int((folds != 0).sum()) - 1)
        errors = np.empty((len(values), max_components))
        for fold in range(INNER_FOLD_COUNT):
            is_test = folds == fold
            regression = _fit_plsr(spectra[~is_test], values[~is_test], max_components)
            # The components are nested, so one fit gives the predictions of every smaller one.
            terms = regression.transform(spectra[is_test]) * regression.y_loadings_[0]
            errors[is_test] = (values[~is_test].mean() - values[is_test])[:, None] + terms.cumsum(1)
        rmse = np.sqrt((errors**2).mean(0))
        self.component_count, self.sd = int(rmse.argmin()) + 1, float(rmse.min())
        self.regression = _fit_plsr(spectra, values, self.component_count)

    def compute_vip(self) -> np.ndarray:
        """Return the variable importance in projection (band,). Its mean square is 1."""
        regression = self.regression
        explained = (regression.x_scores_**2).sum(0) * regression.y_loadings_[0] ** 2
        return np.sqrt(len(regression.x_weights_) * regression.x_weights_**2 @ explained / explained.sum())


def predict_held_out_measurements(
    fitted: SpectralTopics, cubes: Sequence[Cube], interval: float, levels: Sequence[float]
) -> pd.DataFrame:
    """Return a row for each measured value of `cubes` and each method: the model, PLSR and the training mean."""
    state, predictor = fitted.fitted_state, fitted.build_measurement_predictor()
    assert state.measurements is not None and predictor is not None
    held_out = collect_measurements(cubes, state.bands, predictor.names)
    if held_out is None:
        return pd.DataFrame()
    results = {
        level: pd.DataFrame(
            predictor.predict_statistics(held_out.statistics, level), columns=predictor.variable_names
        )
        for level in {interval, *levels}
    }
    tables = []
    for index, name in enumerate(predictor.names):
        is_observed = np.isfinite(held_out.values[:, index])
        if not is_observed.any():
            continue
        rows = pd.DataFrame({"target": name, "observed": held_out.values[is_observed, index]})
        bounds = {
            level: list(result.loc[is_observed, [f"{name}_lower", f"{name}_upper"]].to_numpy().T)
            for level, result in results.items()
        }
        covered = compute_coverage_columns(rows["observed"].to_numpy(), bounds.__getitem__, levels)
        estimate, (lower, upper) = results[interval][name].to_numpy()[is_observed], bounds[interval]
        plsr = PlsrBaseline(state.measurements, index)
        training_values = pd.Series(state.measurements.values[:, index])
        tables += [
            rows.assign(method="model", estimate=estimate, lower=lower, upper=upper, **covered),
            build_gaussian_rows(
                "PLSR", rows, plsr.regression.predict(held_out.statistics[is_observed, 0]), plsr.sd, interval
            ),
            build_gaussian_rows("mean", rows, training_values.mean(), training_values.std(), interval),
        ]
    return pd.concat(tables, ignore_index=True).drop(columns="crps") if tables else pd.DataFrame()


def _fit_plsr(spectra: np.ndarray, values: np.ndarray, component_count: int) -> Any:
    from sklearn.cross_decomposition import PLSRegression

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "y residual is constant")  # the remaining components are then zero
        return PLSRegression(component_count, scale=False).fit(spectra, values)
