import numpy as np
import pytest

import plantppl as pp


def test_topic_spectra_and_top_words_match_class_means(table):
    model = pp.SpectralTopics(3, labels="kind").fit(100 * table)
    topics = model.topic_spectra()
    truth = 100 * table.groupby("kind").mean()
    np.testing.assert_allclose(topics["spectrum"], truth.sel(kind=topics["topic_class"].values), atol=2)
    np.testing.assert_allclose(topics["share"], 1 / 3, atol=0.01)
    words = model.top_words(4)
    assert len(words) == 12 and words["probability"].max() == topics["probability"].max()
    for word in words.itertuples():
        assert word.wavelength == pytest.approx(table["wavelength"].values[word.band])
        assert word.reflectance == pytest.approx(float(truth.sel(kind=word.topic_class)[word.band]), abs=3)
