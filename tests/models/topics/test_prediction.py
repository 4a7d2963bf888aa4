"""The default E-step schedule of prediction, against the converged result."""

import pytest

import plantppl as pp
from plantppl.ops import topic_counts


@pytest.mark.parametrize("settings", [{}, {"alpha": 1.0}, {"alpha": 0.2}, {"topics": 5}, {"topics": 100}])
def test_default_schedule_is_close_to_converged_weights(training_cubes, held_out_cubes, settings):
    model = pp.SpectralTopics(**settings).fit(training_cubes[:4])
    difference = (
        model.predict(held_out_cubes[2])["weight"] - model.predict(held_out_cubes[2], exact=True)["weight"]
    )
    assert 0 < float(abs(difference).sum("topic", skipna=False).mean()) / 2 < 0.02


def test_default_schedule_is_close_with_many_similar_topics(monkeypatch):
    cube = pp.simulate.leaves(leaves=1, days=[9], size=(96, 96), bands=210)[0].drop_vars("labels")
    model = pp.SpectralTopics().fit(cube)
    converged = model.predict(cube[::8], exact=True)["weight"]
    for kernel in (topic_counts.run_e_step, topic_counts.run_e_step_torch):
        monkeypatch.setattr(topic_counts, "run_e_step", kernel)
        assert float(abs(model.predict(cube[::8])["weight"] - converged).sum("topic").mean()) / 2 < 0.02
