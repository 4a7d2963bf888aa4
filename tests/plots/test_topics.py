import numpy as np
import pytest
from matplotlib import pyplot

import plantppl as pp

INVALID_MATHTEXT = "$\\bad{$"


@pytest.fixture(scope="module")
def model_and_cubes():
    cubes = pp.simulate.leaves(leaves=2, days=(6, 10), size=(16, 32), bands=20)
    yield pp.SpectralTopics(4, label_names=["healthy", INVALID_MATHTEXT]).fit(cubes), cubes
    pyplot.close("all")


def test_topic_spectra_and_word_clouds_plot_selected_topics(model_and_cubes):
    model, _ = model_and_cubes
    panel = pp.plots.topic_spectra(model, topics=[2]).axes[0]
    np.testing.assert_array_equal(panel.lines[-1].get_ydata(), model.topic_spectra()["spectrum"][2])
    assert pp.plots.word_clouds(model, topics=[2], words=5).axes[0].images[0].get_array().std() > 0
    with pytest.raises(pp.InputError, match="no topic 9"):
        pp.plots.topic_spectra(model, topics=[9])


def test_topic_spectra_shows_ticks_only_on_outer_panels(model_and_cubes):
    figure = pp.plots.topic_spectra(model_and_cubes[0], columns=3)
    has_tick_labels = [axes.xaxis.get_visible() and bool(axes.get_xticklabels()) for axes in figure.axes]
    assert has_tick_labels == [False, True, True, True]
    assert [axes.yaxis.get_visible() for axes in figure.axes] == [True, False, False, True]


def test_topic_maps_includes_rare_class(model_and_cubes):
    cube = model_and_cubes[1][1]
    model = pp.SpectralTopics(14).fit(cube)
    rarest = int(model.predict(cube)["weight"].sum(["y", "x"]).argmin("topic"))
    figure = pp.plots.topic_maps(model.name_topics({"rust": [rarest]}).predict(cube))
    assert f"Topic {rarest} rust" in [axes.get_title("left") for axes in figure.axes]


def test_maps_and_curves_plot_results_without_parsing_mathtext(model_and_cubes):
    model, cubes = model_and_cubes
    result, progress = model.predict(cubes[1]), model.progress(cubes)
    maps, curves = pp.plots.topic_maps(result, topics=[1]), pp.plots.progress_curves(progress)
    np.testing.assert_array_equal(maps.axes[1].images[0].get_array(), result["weight"][..., 1])
    np.testing.assert_array_equal(curves.axes[0].lines[1].get_ydata(), progress["diseased_share"][1])
    maps.draw_without_rendering()
    curves.draw_without_rendering()
    assert INVALID_MATHTEXT in [text.get_text() for text in maps.legends[0].get_texts()]
