import pytest

import plantppl as pp
from plantppl.models.segmentation.state import SegmentationState

VOLUME_KEYS = {"field", "ring_signal", "ring_variance"}


@pytest.mark.parametrize("independent", [False, True])
def test_state_round_trips_and_ignores_unknown_keys(independent):
    data = pp.simulate.volume(series=1, steps=3, depth=3, size=(16, 16))
    measures = {"slice_fraction": pp.measures.Fraction("cavity")}
    stored = pp.Segmentation(["tissue", "cavity"], measures, independent=independent).prepare(data).scaling
    assert VOLUME_KEYS & stored.keys() == (set() if independent else VOLUME_KEYS)
    restored = SegmentationState.from_dict(stored | {"unknown_key": 1}).to_dict()
    assert list(restored) == list(stored)
    assert all(restored[key] is value for key, value in stored.items())
