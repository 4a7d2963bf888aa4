"""Cubes that resemble no topic get no share, however the model was trained."""

import pyro
import pytest

import plantppl as pp


@pytest.mark.parametrize("has_labels", [True, False])
def test_plain_svi_model_withholds_share_of_reversed_bands(training_cubes, has_labels):
    model = pp.SpectralTopics().prepare(training_cubes)
    with pyro.get_param_store().scope():
        svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.01}), model.elbo)
        svi.step(model.batch(training_cubes, pixels=100))
    model.name_topics(training_cubes if has_labels else {"lesion": [0]})
    cube = training_cubes[1]
    with pytest.warns(UserWarning, match="unlike the training data"):
        shares = model.shares([cube, cube.copy(data=cube.values[..., ::-1])])
    assert shares["diseased_share"].isnull().values.tolist() == [False, True]
