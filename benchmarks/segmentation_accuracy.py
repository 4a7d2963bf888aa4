"""The accuracy of masks, intervals and masses on public data. Only the "-masks" parts see masks."""

import argparse
from functools import partial

import numpy as np
import xarray as xr
from common import get_data_directory, print_table
from frames_common import CLASSES, create_fraction_model, load_splits, load_true_masks

import plantppl as pp
from plantppl.evaluate.families import get_evaluator
from plantppl.evaluate.segmentation import iou


def compute_coverage(result, name, truth):
    return float(((result[f"{name}_lower"] <= truth) & (truth <= result[f"{name}_upper"])).mean())


def score_masks(name, seed):
    train, test = load_splits(name)
    model = create_fraction_model(name).fit(train, seed=seed)
    result = model.predict(test.drop_vars(list(model.measures)))
    row = {f"{label} IoU": value for label, value in iou(result, load_true_masks(name, test))[1:].items()}
    row |= {f"{column} coverage": compute_coverage(result, column, test[column]) for column in model.measures}
    row |= {f"{column} held-out R²": score for column, score in model.held_out_r2.items()}
    row["uses the backbone"] = model.backbone != "color"
    if model.fitted_state.layout.has_time:
        conditioned = model.predict(test, maps=False)
        for column in model.measures:
            row["coverage, given earlier measurements"] = compute_coverage(conditioned, column, test[column])
            row["error"] = float(abs(result[column] - test[column]).mean())
            row["error, given them"] = float(abs(conditioned[column] - test[column]).mean())
    return row


def score_supervised_masks(name, seed):
    """Give the same model the true training masks, as scribbles that cover every pixel."""
    train, test = load_splits(name)
    train = train.assign(scribbles=(("frame", "y", "x"), load_true_masks(name, train).astype(np.int8)))
    backbone = "color" if name in ("komatsuna", "wheat-ews") else "dinov2"  # what "auto" selects
    model = create_fraction_model(name, backbone=backbone).fit(train, seed=seed)
    scores = iou(model.predict(test.drop_vars(list(model.measures))), load_true_masks(name, test))
    return {f"{label} IoU": value for label, value in scores[1:].items()}


def score_noisy_sequences(seed, noise_sd=0.25):
    rng = np.random.default_rng(seed)
    train, test = (
        split.assign(image=split["image"] + noise_sd * rng.standard_normal(split["image"].shape, np.float32))
        for split in load_splits("komatsuna")
    )
    row = {}
    for label, independent in (("sequence IoU", False), ("single-frame IoU", True)):
        model = create_fraction_model("komatsuna", independent=independent, backbone="color").fit(
            train, seed=seed
        )
        result = model.predict(test.drop_vars("plant_fraction"))
        row[label] = iou(result, load_true_masks("komatsuna", test))["plant"]
    return row


def score_pasture(seed):
    frames = pp.read_frames(get_data_directory("frames/pasture-biomass") / "measurements.csv")
    is_held_out = (frames["split"] == "test").values
    plant_classes = ["green", "clover", "dead"]
    measures = {f"{name}_g": pp.measures.Amount(name) for name in plant_classes}
    measures["total_g"] = pp.measures.Amount(plant_classes)
    model = pp.Segmentation(["soil", *plant_classes], measures)
    predictions = get_evaluator(model).predict_group_fold(
        model, frames, is_held_out, partial(model.fit, seed=seed), 0.9
    )
    scores = pp.evaluate.score(model, predictions)
    row = {}
    for name in measures:
        row[f"{name} R²"] = 1 - scores["rse"][name, "model"]
        row[f"{name} forest R²"] = 1 - scores["rse"][name, "colour forest"]
        row[f"{name} coverage"] = scores["coverage"][name, "model"]
    return row


def score_electrode(seed, noise_sd=0.3):
    """Observe every eighth slice. The scan has only labels, so render channels of contrast 1, 0.6 and -0.4."""
    phase = xr.load_dataset(get_data_directory("frames/electrode") / "volume.nc")["phase"].values
    image = np.random.default_rng(seed).standard_normal((len(phase), 3, *phase.shape[1:]), np.float32)
    image = noise_sd * image + phase[:, None] * np.float32([1, 0.6, -0.4])[:, None, None]
    z = np.arange(len(phase))
    fraction = phase.mean((1, 2))
    is_observed = z % 8 == 0
    data = xr.Dataset(
        {"image": (("frame", "channel", "y", "x"), image[is_observed])}, {"z": ("frame", z[is_observed])}
    )
    model = pp.Segmentation(["pore", "particle"], {"share": pp.measures.Fraction("particle")}, slices=z)
    model.fit(data.assign(share=("frame", fraction[is_observed])), seed=seed)
    result = model.predict(data, all_slices=True)

    squared_errors = []
    for index in z[~is_observed]:
        lower_z = index // 8 * 8
        upper_z = min(lower_z + 8, z[is_observed][-1])
        weight = index % 8 / 8
        estimates = result["image"].values[index], (1 - weight) * image[lower_z] + weight * image[upper_z]
        squared_errors.append([np.mean((estimate - image[index]) ** 2) for estimate in estimates])
    model_rmse, linear_rmse = np.sqrt(np.mean(squared_errors, 0))
    inferred = result.isel(frame=~is_observed)
    return {
        "seen IoU": iou(result.isel(frame=is_observed), phase[is_observed])["particle"],
        "unseen IoU": iou(inferred, phase[~is_observed])["particle"],
        "image RMSE": model_rmse,
        "linear RMSE": linear_rmse,
        "stated sd": float(np.sqrt((inferred["image_sd"] ** 2).mean())),
        "slice coverage": compute_coverage(inferred, "share", fraction[~is_observed]),
        "whole, true": fraction.mean(),
        **{f"whole, {bound}": float(result[f"share_whole_{bound}"][0]) for bound in ("lower", "upper")},
    }


def score_simulated_volume(seed):
    """Observe one slice at each time, and measure only the whole volume."""
    name = "cavity_fraction"
    model = pp.Segmentation(
        ["tissue", "cavity"], {name: pp.measures.Fraction("cavity", whole=True)}, slices=range(8)
    )
    model.fit(pp.simulate.volume(series=4, seed=seed), seed=seed)
    test_settings = {"series": 6, "seed": 100 + seed}
    truth = pp.simulate.volume(**test_settings, whole=True)
    result = model.predict(pp.simulate.volume(**test_settings).drop_vars(name), all_slices=True)
    is_observed = truth["seen"].values
    return {
        "seen IoU": iou(result.isel(frame=is_observed), truth["true_mask"][is_observed])["cavity"],
        "unseen IoU": iou(result.isel(frame=~is_observed), truth["true_mask"][~is_observed])["cavity"],
        "error": float(abs(result[name] - truth[name]).mean()),
        "coverage": compute_coverage(result, name, truth[name]),
    }


BENCHMARKS = {name: partial(score_masks, name) for name in CLASSES} | {
    **{f"{name}-masks": partial(score_supervised_masks, name) for name in CLASSES},
    "noisy": score_noisy_sequences,
    "pasture": score_pasture,
    "electrode": score_electrode,
    "volume": score_simulated_volume,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for part in arguments.parts:
        rows = [BENCHMARKS[part](seed) for seed in arguments.seeds]
        header = [part, *(f"seed {seed}" for seed in arguments.seeds)]
        print_table(header, [[key, *(float(row[key]) for row in rows)] for key in rows[0]])
