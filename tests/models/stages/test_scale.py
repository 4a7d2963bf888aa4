import numpy as np
import pytest

from plantppl import InputError
from plantppl.models.stages.scale import StageScale, normalize_stage_setting


@pytest.mark.parametrize(
    ("stages", "ratings", "expected_labels", "expected_indices"),
    [
        (None, [13, np.nan, 59, 31], [13, 31, 59], [0, -1, 2, 1]),
        (None, ["rest", "bud ", "Rest", "bud", "bloom"], ["Rest", "bud", "bloom"], [0, 1, 0, 1, 2]),
        ([30, 50], [13, 30, 49, 85], [0, 30, 50], [0, 1, 1, 2]),
        (None, ["GS25", "GS24", "gs 31"], [24, 25, 31], [1, 0, 2]),
        ([30, 50], ["BBCH 13", "BBCH-55"], [0, 30, 50], [0, 2]),
        (["Z30", "Z50"], ["z50", "Z30"], ["Z30", "Z50"], [1, 0]),
        ([1, 2, 3], [1, 3], [1, 2, 3], [0, 2]),
        ({"stem": 30, "ear": 50}, [13, 55], ["before stem", "stem", "ear"], [0, 2]),
        ({"leaf": 0, "ear": 50}, ["Leaf", "55"], ["leaf", "ear"], [0, 1]),
        (["a", "b", "c"], [0, 2], ["a", "b", "c"], [0, 2]),
        (["V2", "V10", "R1"], [" r1", "V2"], ["V2", "V10", "R1"], [2, 0]),
    ],
)
def test_ratings_map_to_stage_indices(stages, ratings, expected_labels, expected_indices):
    ratings = np.array([ratings], object if isinstance(ratings[0], str) else float)
    scale = StageScale.from_ratings(normalize_stage_setting(stages), ratings, "stage")
    assert scale.labels == expected_labels
    assert scale.encode_ratings(ratings, "stage")[0].tolist() == expected_indices


@pytest.mark.parametrize("stages", [[50, 30], ["a", "A"], ["a", 3], {"a": "b"}, 1, 500, []])
def test_invalid_stage_setting_is_rejected(stages):
    with pytest.raises(InputError):
        normalize_stage_setting(stages)


def test_error_names_unknown_rating():
    with pytest.raises(InputError, match="'blom'"):
        StageScale(["bud", "bloom"]).encode_ratings(np.array([["blom"]], object), "stage")
