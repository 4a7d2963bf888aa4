"""In each family, a custom prior, network or likelihood is used, saved and loaded."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import xarray as xr

import plantppl as pp


class Network(torch.nn.Module):
    """Takes any number of inputs."""

    def __init__(self, outputs):
        super().__init__()
        self.layer = torch.nn.Linear(1, outputs)

    def forward(self, values):
        return self.layer(values[..., :1]).tanh()


def create_tempered_likelihood(weights, topics, dependence, length):
    return pp.distributions.RegularizedTopics(
        0.5 * weights + 0.5 / weights.shape[-1], topics, dependence, length
    )


def compute_blurred_log_likelihood(error, reach, stages):
    indices = torch.arange(stages)
    return (-(indices[:, None] - indices).abs() / (0.5 + error[..., None, None])).log_softmax(-1)


PARTS = {
    "state-space": {
        "prior": ("noise", dist.HalfNormal(0.1)),
        "network": ("target_network", Network(3)),
        "likelihood": ("likelihood", dist.Laplace),
    },
    "stages": {
        "prior": ("base_temperature", dist.Uniform(8.0, 10.0)),
        "network": ("network", Network(1)),
        "likelihood": ("rating_likelihood", compute_blurred_log_likelihood),
    },
    "topics": {
        "prior": ("prior", lambda alpha: dist.Dirichlet(alpha + 1)),
        "network": ("encoder", Network(4)),
        "likelihood": ("likelihood", create_tempered_likelihood),
    },
    "segmentation": {
        "prior": ("noise_floor", dist.HalfNormal(0.5)),
        "network": ("network", torch.nn.Linear),
        "likelihood": ("likelihood", dist.Laplace),
    },
}


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    from plantppl.models.segmentation import estimator

    monkeypatch.setattr(estimator, "CALIBRATION_TRAINING", estimator.CALIBRATION_TRAINING.changed(steps=3))


def test_lazy_networks_infer_input_size(tmp_path):
    data = pp.simulate.greenhouse(beds=2, trusses=1, days=20)
    parts = {"sensor_network": torch.nn.LazyLinear(1), "target_network": torch.nn.LazyLinear(3)}
    model = pp.StateSpace("brix", "stem", "vpd", parts=parts).fit(data, steps=3)
    model.save(tmp_path / "model.nc")
    xr.testing.assert_identical(
        pp.load(tmp_path / "model.nc", parts=parts).predict(data), model.predict(data)
    )


@pytest.mark.parametrize("role", ["prior", "network", "likelihood"])
def test_custom_part_is_used_saved_and_required_by_load(family, role, tmp_path):
    default_model, data, options = family
    name, part = PARTS[default_model.kind][role]
    options = options | ({"method": "svi"} if default_model.kind == "topics" else {})
    model = type(default_model)(**default_model.settings, parts={name: part}).fit(data, **options)
    result = model.predict(data)
    assert np.isfinite(model.history.loss).all()
    assert not result.identical(default_model.clone().fit(data, **options).predict(data))
    assert all(np.isfinite(values).all() for values in model.posterior(data, draws=2).log_likelihood.values())

    model.save(tmp_path / "model.nc")
    xr.testing.assert_identical(pp.load(tmp_path / "model.nc", parts={name: part}).predict(data), result)
    with pytest.raises(pp.InputError, match=f"parts={{'{name}'"):
        pp.load(tmp_path / "model.nc")
