import numpy as np
import pytest

import plantppl as pp
from plantppl.models.stages.state import GrowthStageState

OPTIONAL_KEYS = {"typical_inputs", "sensor_mean", "sensor_sd", "sensor_weight"}


@pytest.mark.parametrize(
    ("settings", "expected_optional_keys"),
    [({}, set()), ({"temperature": "temp", "drivers": "variety", "sensors": "ndvi"}, OPTIONAL_KEYS)],
    ids=["calendar", "weather and sensors"],
)
def test_state_round_trip_omits_unset_keys_and_ignores_unknown_keys(settings, expected_optional_keys):
    stored = pp.GrowthStages("stage", **settings).prepare(pp.simulate.field(years=2, plots=2)).scaling
    assert OPTIONAL_KEYS & set(stored) == expected_optional_keys
    np.testing.assert_equal(GrowthStageState.from_dict(stored | {"unknown": 1}).to_dict(), stored)
