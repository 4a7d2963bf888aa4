import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

import plantppl as pp
from plantppl.evaluate.segmentation import iou
from plantppl.measures import Area, Fraction, Share
from plantppl.models.segmentation.diagnostics import compute_held_out_r2
from plantppl.models.segmentation.measurement_model import EstimateTable

CLASSES = ["soil", "leaf", "lesion"]
pytestmark = pytest.mark.usefixtures("short_calibration")


def test_share_alone_is_rejected_unless_it_covers_every_class(small_data):
    data = small_data.assign(severity=small_data["lesion_fraction"] / small_data["plant_fraction"])
    with pytest.raises(pp.InputError, match="leaves out 'soil'"):
        pp.Segmentation(CLASSES, {"severity": Share("lesion", of="leaf")}).prepare(data)
    pp.Segmentation(["soil", "plant"], {"plant_fraction": Share("plant", of="soil")}).prepare(data)


def test_unseparated_classes_warn(small_data):
    with pytest.warns(UserWarning, match="separates 'leaf' from 'lesion'"):
        pp.Segmentation(CLASSES, {"plant_fraction": Fraction(["leaf", "lesion"])}).prepare(small_data)


def test_area_in_other_units_than_pixel_size_is_rejected():
    data = pp.simulate.rosette(plants=6, days=6, size=32)
    data = data[["image"]].assign(area=(data["true_mask"] > 0).sum(["y", "x"]) * 0.2**2)
    with pytest.raises(pp.InputError, match="pixel_size"):
        pp.Segmentation(["soil", "plant"], {"area": Area("plant")}, backbone="color").fit(data, steps=200)


def test_unrelated_measurements_are_rejected(held_out_data):
    shuffled = np.random.default_rng(0).permutation(held_out_data["plant_fraction"].values)
    model = pp.Segmentation(
        ["soil", "plant"], {"cover": Fraction("plant")}, independent=True, backbone="color"
    )
    with pytest.raises(pp.InputError, match="better than its mean"):
        model.fit(held_out_data.assign(cover=("frame", shuffled)), steps=150)
    assert not model.fitted


@pytest.mark.parametrize("seed", [0, 1])
def test_rare_class_is_found_with_each_seed(make_model, seed):
    data, held_out = (
        pp.simulate.rosette(plants=count, days=6, size=24, seed=index) for index, count in enumerate((4, 1))
    )
    result = make_model().fit(data, seed=seed).predict(held_out[["image"]])
    assert iou(result, held_out["true_mask"])["lesion"] > 0.8


def test_held_out_r2_matches_scikit_learn_and_ignores_outlier():
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(30, 1, generator=generator)
    mean = values + 0.1 * torch.randn(30, 1, generator=generator)
    values[0] = 1e6
    is_held_out = torch.arange(30)[:, None] < 25
    estimates = EstimateTable(mean, mean, mean, mean, values, torch.arange(30), torch.zeros(30), is_held_out)
    assert compute_held_out_r2(estimates, ["cover"])["cover"] == pytest.approx(
        r2_score(values[1:25], mean[1:25])
    )


def test_class_measured_as_zero_everywhere_is_accepted(make_model, small_data):
    data = small_data.assign(
        leaf_fraction=small_data["plant_fraction"], lesion_fraction=0 * small_data["lesion_fraction"]
    )
    result = make_model(backbone="color").fit(data, steps=100).predict(data)
    assert (result["mask"] != 2).all()


def test_auto_adds_backbone_without_held_out_evidence(fake_backbone, small_data):
    model = pp.Segmentation(["soil", "plant"], {"plant_fraction": Fraction("plant")})
    assert model.fit(small_data.isel(frame=slice(4)), steps=100).backbone == "dinov2"
