import numpy as np
import pytest

import plantppl as pp


@pytest.fixture(scope="module")
def data():
    return pp.simulate.greenhouse(beds=6, trusses=1, days=40)


@pytest.fixture
def model():
    return pp.StateSpace("brix")


def test_search_selects_informative_sensor(model, data, capfd):
    result = pp.search(model, data, {"sensors": [[], ["stem"]]}, trials=4, folds=2, first=1, steps=20)
    assert result.best == {"sensors": ["stem"]}
    assert result.model.settings["sensors"] == ["stem"] and len(result.model.scaling["spans"]) == 6
    assert result.trials["crps"].is_monotonic_increasing and len(result.trials) == 2
    expected = pp.cross_validate(model.clone(sensors="stem"), data, folds=2, first=1, steps=20)
    assert result.trials["crps"].iloc[0] == pytest.approx(expected.loc["model", "crps"])
    assert not model.fitted
    assert capfd.readouterr() == ("", "")


def test_search_tries_no_values_twice(model, data, capfd):
    space = {"seed": (1, 6), "steps": [1, 2]}
    result = pp.search(model, data.isel(step=slice(12)), space, trials=20, folds=2, first=1, refit=False)
    assert len(result.trials) == len(result.trials[["seed", "steps"]].drop_duplicates()) == 12
    assert len(result.model.history.loss) == result.best["steps"]
    assert capfd.readouterr() == ("", "")


def test_nested_search_ignores_held_out_labels(model, data):
    def predict_held_out(dataset):
        def fit_with_search(training):
            space = {"learning_rate": (0.01, 0.3), "steps": (2, 5), "seed": [1, 2]}
            return pp.search(model, training, space, trials=2, folds=2, first=1, refit=False).model

        rows = pp.evaluate.held_out_predictions(model, dataset, folds=3, first=1, fit=fit_with_search)
        return rows.query("method == 'model'")

    rows = predict_held_out(data)
    perturbed = data.assign(brix=data["brix"] + data["series"].isin(rows["series"]))
    np.testing.assert_array_equal(predict_held_out(perturbed)["estimate"], rows["estimate"])


@pytest.mark.filterwarnings("ignore:Encountered NaN")
def test_failed_trials_are_listed_last(model, data):
    options = {"folds": 2, "first": 1, "steps": 4, "refit": False}
    result = pp.search(model, data, {"learning_rate": [1e30, 0.05]}, trials=4, **options)
    assert result.best == {"learning_rate": 0.05} and np.isnan(result.trials["crps"].iloc[-1])
    with pytest.raises(pp.FitError, match="No trial"):
        pp.search(model, data, {"learning_rate": [1e30]}, trials=1, **options)


def test_search_maximizes_accuracy_for_stages():
    data = pp.simulate.field()
    model = pp.GrowthStages("stage", temperature="temp")
    result = pp.search(
        model, data, {"steps": (1, 4)}, trials=2, metric="accuracy", folds=2, first=1, refit=False
    )
    assert result.trials["accuracy"].is_monotonic_decreasing and result.trials["accuracy"].iloc[-1] > 0


def test_segmentation_search_defaults_to_mae():
    model = pp.Segmentation(["soil", "plant"], {"plant_fraction": pp.measures.Fraction("plant")})
    data = pp.simulate.rosette(plants=2, days=3, size=16)
    assert pp.search(model, data, {"steps": [3]}, trials=1, first=1, refit=False).trials["mae"].item() > 0


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "at least one trial"),
        ({"steps": (5, 2)}, {}, "list of choices"),
        ({"clip": (1, np.inf)}, {}, "list of choices"),
        ({"latent": ("discrete", "layered")}, {}, "list of choices"),
        ({"stepz": [2]}, {}, "no option 'stepz'"),
        ({"steps": [2]}, {"metric": "coverage"}, "metric must be"),
        ({"steps": [2]}, {"metric": "iou", "first": 1}, "metric must be"),
    ],
)
def test_search_rejects_invalid_arguments(model, data, space, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.search(model, data, space, **options)
