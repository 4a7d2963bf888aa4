"""The state-space paper's experiment, on the greenhouse simulator and on the Arizona tomatoes.

    python benchmarks/paper_experiment.py [simulator] [arizona] [variants] [options]

Four folds by bed. In each, a quarter of the other beds is the validation set, and every method trains on the rest.
"""

import argparse
import sys
import time
import warnings

import brix_data
import numpy as np
import pandas as pd
import xarray as xr
from common import print_table
from regressors import Regressor
from sklearn.decomposition import PCA

import plantppl as pp
from plantppl.evaluate.folds import split_groups
from plantppl.evaluate.metrics import compute_numeric_scores

FOLD_COUNT = 4
LATENT_TYPES = ("continuous", "discrete", "layered")
SUPERVISION = {"supervised": True, "semi-supervised": False}
# The paper's table 1, with irrigation added: its beds did not differ in a recorded driver.
ENVIRONMENT_COLUMNS = ["irrigation", "temp", "radiation", "vpd"]
AGE_COLUMNS = ["fruit_age", "warmth"]


def load_simulator_experiment():
    """Return the data, the columns, and the driver roles of each variant of the paper's model."""
    data = pp.simulate.greenhouse()
    columns = {
        "target": "brix",
        "sensors": ["stem"],
        "drivers": [*ENVIRONMENT_COLUMNS, *AGE_COLUMNS, "co2", "truss"],
    }
    shared_roles = {"stage": AGE_COLUMNS, "target": ["co2", "radiation", "truss"], "sensor": []}
    state_drivers = {
        "continuous": ENVIRONMENT_COLUMNS + AGE_COLUMNS,
        "discrete": ENVIRONMENT_COLUMNS,
        "layered": ENVIRONMENT_COLUMNS,
    }
    return data, columns, {latent: shared_roles | {"state": state} for latent, state in state_drivers.items()}


def load_arizona_experiment():
    model, data = brix_data.load_arizona_task()
    # The two cultivars of a treatment and block share one lysimeter, so together they are a bed.
    data["bed"] = ("series", [name.split("-", 1)[1] for name in data["series"].values])
    data["age"] = data["step"].astype(float).broadcast_like(data["time"])
    sensors, drivers = model.settings["sensors"], model.settings["drivers"]
    columns = {"target": "brix", "sensors": sensors, "drivers": [*drivers, "age"]}
    return data, columns, {latent: {"stage": ["age"]} for latent in LATENT_TYPES}


def drop_unlabeled_days(data):
    """Remove the unlabeled days of each series, including their sensor values."""
    is_unlabeled = data["brix"].isnull().values
    step_indices = np.argsort(is_unlabeled, axis=1, kind="stable")[:, : (~is_unlabeled).sum(1).max()]
    labeled_data = data.drop_vars(["step", "time"]).isel(step=xr.Variable(("series", "visit"), step_indices))
    labeled_data = labeled_data.rename(visit="step").assign_coords(step=np.arange(step_indices.shape[1]))
    return labeled_data.assign_coords(time=labeled_data["step"].where(labeled_data["brix"].notnull()).T)


def iter_methods(data, columns, roles, options):
    """Yield each method's name, model, data and search space. A space of None uses the defaults."""

    def build_paper_model(latent, supervised, **sizes):
        return pp.StateSpace(
            **columns,
            latent=latent,
            architecture="paper",
            supervised=supervised,
            roles=roles[latent],
            **sizes,
        )

    rate_space = {"learning_rate": (0.003, 0.03)}
    steps = options.steps
    base_space = rate_space | {"regression": (1.0, 100.0), "anneal": [steps // 2, 10_000], "steps": [steps]}
    state_space = {"state_size": [2, 4, 8]}
    stage_space = {"stages": [4, 8]}
    spaces = {
        "continuous": base_space | state_space,
        "discrete": base_space | stage_space,
        "layered": base_space | state_space | stage_space,
    }
    for latent in LATENT_TYPES:
        for label, supervised in SUPERVISION.items():
            yield (
                f"paper, {latent}, {label}",
                build_paper_model(latent, supervised, units=options.units),
                data,
                spaces[latent],
            )
    supervised_model = build_paper_model("continuous", True, units=options.units)
    yield (
        "paper, continuous, labelled days only",
        supervised_model,
        drop_unlabeled_days(data),
        spaces["continuous"],
    )
    if "true_brix" in data:
        for label, supervised in SUPERVISION.items():
            yield (
                f"paper, continuous, {label}, full size",
                build_paper_model("continuous", supervised),
                data,
                None,
            )

    space = rate_space | {"dropout": (0.0, 0.5), "steps": (steps // 2, 2 * steps)}
    for network in ("MLP", "stacked LSTM"):
        yield network, Regressor(network, **columns, architecture="paper", units=options.units), data, space
    for latent in LATENT_TYPES:
        yield f"structured, {latent}", pp.StateSpace(**columns, latent=latent), data, None


def fit_with_search(model, space, data, fold, trials):
    if space is None:
        return model.clone().fit(
            data.isel(series=~split_groups(data["bed"].values, FOLD_COUNT)[0]), progress=False
        )
    split_options = {"groups": "bed", "folds": FOLD_COUNT, "first": 1, "refit": False}
    return pp.search(
        model, data, space, trials=trials, metric="mae", seed=fold, progress=False, **split_options
    ).model


def tabulate_predictions(result, test):
    columns = {"estimate": "brix", "lower": "brix_lower", "upper": "brix_upper"}
    rows = {name: result[source].values.ravel() for name, source in columns.items()}
    rows |= {"observed": test["brix"].values.ravel()}
    rows |= {"truth": test["true_brix"].values.ravel()} if "true_brix" in test else {}
    return pd.DataFrame(rows).dropna(subset="observed")


def compute_latent_correlations(result, test, sensors):
    """Return the absolute correlation of the state's first two principal components with each signal."""
    state = result["state"].values.reshape(-1, result.sizes["component"])
    is_present = ~np.isnan(state).any(1)
    state = state[is_present]
    components = pd.DataFrame(PCA(2).fit_transform(state))
    signals = {name: test[name].values for name in sensors}
    if "stem" in sensors:
        signals["shrinkage"] = np.maximum.accumulate(signals["stem"], 1) - signals["stem"]
    return {
        f"PC{index + 1}, {name}": abs(components[index].corr(pd.Series(values.ravel()[is_present])))
        for name, values in signals.items()
        for index in components
    }


def run_experiment(full_data, columns, roles, options):
    score_rows = []
    mean_correlations = {}
    for name, model, data, space in iter_methods(full_data, columns, roles, options):
        if options.only not in name:
            continue
        tables, correlations = [], []
        for fold, is_test in enumerate(split_groups(data["bed"].values, FOLD_COUNT)):
            test = data.isel(series=is_test)
            fitted_model = fit_with_search(model, space, data.isel(series=~is_test), fold, options.trials)
            result = fitted_model.predict(test.drop_vars("brix"))
            tables.append(tabulate_predictions(result, test).assign(method=name, fold=fold))
            if name.startswith("paper") and data is full_data:
                correlations.append(compute_latent_correlations(result, test, columns["sensors"]))
        score_rows.append(summarize_predictions(pd.concat(tables, ignore_index=True)))
        if correlations:
            mean_correlations[name] = pd.DataFrame(correlations).mean()
        print(*score_rows[-1].values(), f"{time.process_time():.0f} s of CPU", sep="; ", file=sys.stderr)
    print_table(score_rows[0], [row.values() for row in score_rows])
    if "true_brix" in full_data:
        print(
            f"The true value itself has an MAE of {abs(full_data['true_brix'] - full_data['brix']).mean():.3f}.\n"
        )
    table = pd.DataFrame(mean_correlations).T.round(2)
    print_table(["Method", *table], [[name, *row] for name, row in table.iterrows()])


def summarize_predictions(rows):
    """Return one method's table row."""
    scores = compute_numeric_scores(rows).iloc[0]
    error = (rows["estimate"] - rows["observed"]).abs()
    mae_by_fold = error.groupby(rows["fold"]).mean()
    width = rows["upper"] - rows["lower"]
    cells = {"Method": rows["method"].iloc[0], "MAE": f"{scores['mae']:.3f}"}
    cells["In the folds"] = f"{mae_by_fold.min():.2f} to {mae_by_fold.max():.2f}"
    cells |= {name.upper(): f"{scores[name]:.3f}" for name in ("rmse", "rae", "rse")}
    if "truth" in rows:
        cells["MAE from the truth"] = f"{(rows['estimate'] - rows['truth']).abs().mean():.3f}"
    cells["Coverage"] = f"{scores['coverage']:.0%}" if width.any() else ""
    return cells | {"r(width, error)": f"{error.corr(width):.2f}" if width.any() else ""}


def benchmark_variants():
    """Score our discrete and layered models on the two Arizona tasks, with their defaults."""
    rows = []
    for groups in ("block", "treatment"):
        for latent in LATENT_TYPES[1:]:
            scores = pp.cross_validate(
                *brix_data.load_arizona_task(latent=latent), groups=groups, progress=False
            )
            model_scores = scores.loc["model"]
            baselines = scores.loc[["mean by date", "boosted trees"], "mae"]
            rows.append([groups, latent, model_scores["mae"], f"{model_scores['coverage']:.0%}", *baselines])
    print_table(["Held out by", "Latent", "MAE", "Coverage", "Mean by date", "Boosted trees"], rows)


EXPERIMENT_LOADERS = {"simulator": load_simulator_experiment, "arizona": load_arizona_experiment}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["simulator", "arizona", "variants"])
    parser.add_argument("--trials", type=int, default=3, help="search trials per method and fold")
    parser.add_argument("--units", type=int, default=32, help="hidden units; the paper uses 128")
    parser.add_argument("--steps", type=int, default=200, help="passes over the training beds")
    parser.add_argument("--only", default="", help="run only the methods whose name contains this text")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        print(f"## {part}\n")
        if part == "variants":
            benchmark_variants()
        else:
            run_experiment(*EXPERIMENT_LOADERS[part](), options)
