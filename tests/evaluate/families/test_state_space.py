import numpy as np
import pytest

import plantppl as pp

DATA = pp.simulate.greenhouse(beds=6, trusses=2, days=40, seed=3)
MODEL = pp.StateSpace("brix", "stem", ["irrigation", "vpd"])


def test_model_beats_date_mean_on_held_out_beds():
    scores = pp.cross_validate(MODEL, DATA, groups="bed", folds=2)
    assert list(scores) == ["mae", "rmse", "rae", "rse", "crps", "coverage", "n"]
    assert (scores["n"] == DATA.brix.count().item()).all()
    assert scores.mae["model"] < scores.mae["mean by date"]
    assert not MODEL.fitted


@pytest.mark.parametrize("folds", [{"groups": "bed"}, {"forward": True}])
def test_predictions_do_not_depend_on_scored_labels(folds):
    def predict_held_out(data):
        return pp.evaluate.held_out_predictions(MODEL, data, first=1, steps=10, **folds)

    original = predict_held_out(DATA)
    is_masked = (
        DATA.time >= original.time.min() if "forward" in folds else DATA.series.isin(original.series.unique())
    )
    shifted = predict_held_out(DATA.assign(brix=DATA.brix + 2 * is_masked))
    np.testing.assert_allclose(shifted.observed, original.observed + 2)
    np.testing.assert_array_equal(shifted[["estimate", "lower"]], original[["estimate", "lower"]])


def test_last_label_baseline_uses_last_label_of_series():
    rows = pp.evaluate.held_out_predictions(MODEL, DATA, forward=True, first=1, steps=2)
    row = rows[rows.method == "last label"].iloc[0]
    bed = DATA.sel(series=row.series)
    assert row.estimate == bed.brix[bed.time < row.time].dropna("step")[-1]


def test_time_varying_group_column_is_rejected():
    with pytest.raises(pp.InputError, match="'vpd' changes over time"):
        pp.cross_validate(MODEL, DATA, groups="vpd")


def test_series_name_column_can_define_groups():
    data = pp.read_series(pp.to_table(DATA).rename(columns={"series": "Plot"}), series="Plot")
    rows = pp.evaluate.held_out_predictions(MODEL, data, groups="plot", folds=2, first=1, steps=2)
    assert set(rows.series) == set(sorted(DATA.series.values)[::2])


def test_forward_validation_rejects_folds():
    with pytest.raises(pp.InputError, match="sampling dates"):
        pp.cross_validate(MODEL, DATA, forward=True, folds=2)
