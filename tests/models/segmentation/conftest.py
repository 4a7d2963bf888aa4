import pytest

import plantppl as pp
from plantppl.models.segmentation import estimator


@pytest.fixture(scope="session")
def make_model():
    def make_model(**settings):
        measures = {f"{name}_fraction": pp.measures.Fraction(name) for name in ("leaf", "lesion")}
        return pp.Segmentation(["soil", "leaf", "lesion"], measures, **settings)

    return make_model


@pytest.fixture(scope="session")
def fitted_model(make_model):
    return make_model().fit(pp.simulate.rosette(size=32), steps=250)


@pytest.fixture(scope="session")
def held_out_data():
    return pp.simulate.rosette(size=32, seed=1)


@pytest.fixture(scope="session")
def small_data():
    return pp.simulate.rosette(plants=3, days=4, size=16)


@pytest.fixture
def short_calibration(monkeypatch):
    """Fit the measurement noise for two steps, in tests that do not need calibrated intervals."""
    monkeypatch.setattr(estimator, "CALIBRATION_TRAINING", estimator.CALIBRATION_TRAINING.changed(steps=2))
