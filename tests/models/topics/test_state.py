"""The mapping between `TopicState` and the keys of a model file."""

import numpy as np
import pytest

import plantppl as pp
from plantppl.models.topics.state import TopicState

PREPARED_KEYS = {
    "recorded",
    "kept",
    "wavelength",
    "levels",
    "pmi",
    "topic_light",
    "start",
    "owner",
    "pixels",
    "owners",
    "has_images",
}
CLASS_KEYS = {"classes", "topic_class", "evidence", "diseased", "errors", "map_thresholded"}


@pytest.mark.parametrize(
    ("settings", "fit_options", "optional_keys"),
    [
        ({}, None, set()),
        ({}, {}, {"steps", "worst_fit"}),
        ({}, {"method": "svi"}, {"worst_fit"}),
        ({"classes": {"rust": [0]}}, {}, {"steps", "worst_fit", *CLASS_KEYS}),
        ({"labels": "kind"}, {}, {"steps", "worst_fit", "label_weight", *CLASS_KEYS}),
    ],
)
def test_round_trip_keeps_only_set_keys(table, settings, fit_options, optional_keys):
    model = pp.SpectralTopics(3, 12, **settings)
    data = table[:60]  # too few pixels for an out-of-distribution threshold, which is then stored as None
    if fit_options is None:
        model.prepare(data)
    else:
        model.fit(data, steps=2, **fit_options)
    stored = model.fitted_state.to_dict()
    assert set(stored) == PREPARED_KEYS | optional_keys
    np.testing.assert_equal(TopicState.from_dict(stored | {"unknown_key": 1}).to_dict(), stored)
