import numpy as np

import plantppl as pp


def test_figures_show_ratings_and_do_not_parse_names_as_math(tmp_path):
    data = pp.simulate.field(years=2, plots=1).assign_coords(series=np.array([r"$\bad{$", "b"], object))
    model = pp.GrowthStages("stage", temperature="temp").fit(data, steps=5)
    result = model.predict(data, draws=4)
    probability_figure = pp.plots.stage_probabilities(result, data, model)
    onset_figure = pp.plots.onsets(result)
    assert len(probability_figure.axes[0].collections[-1].get_offsets()) == data["stage"][0].count()
    expected_days = (result["onset"][:, 1] - data["start"]) / np.timedelta64(1, "D")
    assert list(onset_figure.axes[0].lines[0].get_xdata()) == list(expected_days)
    for figure in (probability_figure, onset_figure):
        figure.savefig(tmp_path / "figure.png", dpi=30)
