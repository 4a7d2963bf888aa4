"""Held-out error and coverage of the default `StateSpace`, on Brix and on growing crops."""

import argparse
import json

import pandas as pd
from brix_data import load_arizona_task, load_wageningen_task
from common import get_data_directory, print_table
from scipy.stats import gmean

import plantppl as pp

# Each task is (name, loader, fold options, the lowest MAE among the baselines in the data's description).
GROUP_TASKS = [
    ("Arizona by block", load_arizona_task, {"groups": "block"}, 0.249),
    ("Arizona by treatment", load_arizona_task, {"groups": "treatment"}, 0.284),
    ("Wageningen by series", load_wageningen_task, {}, 0.247),
]
FORWARD_TASKS = [
    ("Arizona forward", load_arizona_task, {"forward": True}, 0.352),
    ("Wageningen forward", load_wageningen_task, {"forward": True}, 0.526),
]
GROWTH_DATA_SETS = [
    "soybean-biomass-dssat",
    "wheat-biomass-maricopa",
    "wheat-biomass-australia",
    "grass-growth-swiss",
    "maize-phenoarch",
]
BASELINES = ["mean by date", "last label", "boosted trees"]


def build_growth_task(name):
    """Return the task that the `task.json` of the data set `name` describes."""
    directory = get_data_directory(f"series/{name}")
    task = json.loads((directory / "task.json").read_text())

    def load_task():
        return pp.StateSpace(task["target"], task["sensors"], task["drivers"]), pp.read_series(
            directory / "tidy.csv"
        )

    return name, load_task, {"groups": "fold"}, task["best_baseline_mae"]


def print_scores(tasks, seed):
    """Print the scores of each task, and the geometric mean of the MAE relative to the reference."""
    rows, ratios, all_predictions = [], [], []
    for name, load_task, fold_options, reference_mae in tasks:
        model, data = load_task()
        predictions = pp.evaluate.held_out_predictions(model, data, seed=seed, **fold_options)
        scores = pp.evaluate.score(model, predictions)
        model_scores = scores.loc["model"]
        baseline_maes = [scores["mae"].get(baseline, "") for baseline in BASELINES]
        rows.append(
            [
                name,
                int(model_scores["n"]),
                model_scores["mae"],
                f"{model_scores['coverage']:.0%}",
                int((predictions.loc[predictions["method"] == "model", "lower"] < 0).sum()),
                reference_mae,
                model_scores["mae"] / reference_mae,
                *baseline_maes,
            ]
        )
        ratios.append(model_scores["mae"] / reference_mae)
        all_predictions.append(predictions)
    print_table(
        ["Task", "Labels", "Error", "Coverage", "Negative bounds", "Best reference", "Ratio", *BASELINES],
        rows,
    )
    pooled = pd.concat(all_predictions).query("method == 'model'")
    coverage = pooled["observed"].between(pooled["lower"], pooled["upper"]).mean()
    print(f"Seed {seed}: {gmean(ratios):.3f} of the best reference, pooled coverage {coverage:.1%}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0])
    parser.add_argument("--tasks", nargs="+", choices=["brix", "forward", "growth"])
    arguments = parser.parse_args()
    tasks = {
        "brix": GROUP_TASKS,
        "forward": FORWARD_TASKS,
        "growth": list(map(build_growth_task, GROWTH_DATA_SETS)),
    }
    for seed in arguments.seeds:
        for name in arguments.tasks or tasks:
            print_scores(tasks[name], seed)
