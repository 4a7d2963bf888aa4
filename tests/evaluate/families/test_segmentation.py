import numpy as np
import pytest
import xarray as xr

import plantppl as pp
from plantppl.evaluate.families.segmentation import ADAPTER


def test_held_out_measurements_do_not_leak_into_predictions():
    data = pp.simulate.rosette(plants=3, days=4, size=16)
    model = pp.Segmentation(["soil", "plant"], {"mass": pp.measures.Amount("plant")})
    is_held_out = (data.series == "plant03").values
    training_indices = []

    def fit_model(training):
        training_indices.append(training.indices)
        return model if model.fitted else model.fit(training, steps=5)

    for predict, split, is_excluded in (
        (ADAPTER.predict_group_fold, is_held_out, is_held_out),
        (ADAPTER.predict_forward_fold, 2, data.time.values >= 2),
    ):
        changed = data.assign(mass=data.mass * np.where(is_excluded, 2, 1))
        original, perturbed = (predict(model, dataset, split, fit_model, 0.9) for dataset in (data, changed))
        assert not is_excluded[training_indices[-1]].any()
        assert set(original.method) == {"model", "colour forest", "mean"}
        np.testing.assert_allclose(original.estimate, perturbed.estimate)
        np.testing.assert_allclose(2 * original.observed, perturbed.observed)


def test_iou_ignores_invalid_pixels():
    result = xr.Dataset({"mask": (("y", "x"), [[0, 1, 1, -1]])}, {"label": ["soil", "plant"]})
    assert list(pp.evaluate.segmentation.iou(result, [[0, 0, 1, 1]])) == pytest.approx([0.5, 0.5])
