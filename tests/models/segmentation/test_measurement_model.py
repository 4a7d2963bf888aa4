import pyro
import pytest
import torch

from plantppl.infer.isolation import isolate_pyro_state
from plantppl.infer.training import RunContext, minimize_loss
from plantppl.models.segmentation.estimator import CALIBRATION_TRAINING
from plantppl.models.segmentation.measurement_model import EstimateTable, MeasurementModel


def simulate_measurements(noise, track_count, step_count=10):
    """Sample sequentially from the documented likelihood, with one measurement for each draw in `noise`."""
    mean = 2 * torch.rand(track_count, step_count, len(noise["memory"]))
    sensitivity_sd = 0.1 * torch.rand_like(mean)
    scale = (
        noise["noise_floor"] ** 2
        + noise["noise_counting"] ** 2 * mean
        + (noise["noise_relative"] * mean) ** 2
        + (noise["noise_leaning"] * sensitivity_sd) ** 2
    ).sqrt()
    correlation = noise["persistence"] / (1 + noise["persistence"]) * (-1 / noise["memory"]).exp()
    errors = pyro.distributions.StudentT(4.0).sample(mean.shape)
    for step in range(1, step_count):
        innovation = (1 - correlation**2).sqrt() * errors[:, step]
        errors[:, step] = correlation * errors[:, step - 1].clamp(-3, 3) + innovation
    values = mean + scale * errors
    mean, sensitivity_sd, values = (tensor.flatten(0, 1) for tensor in (mean, sensitivity_sd, values))
    frames = torch.arange(track_count * step_count)
    track, time = frames // step_count, (frames % step_count).double()
    return EstimateTable(mean, mean[:, None], sensitivity_sd, 0 * mean, values, track, time)


def test_intervals_are_calibrated_on_prior_predictive_data():
    with isolate_pyro_state(0):
        module = MeasurementModel(list("abcdefgh"), [1.0] * 8, True, {})
        true_noise = module.scales.sample_prior()
        training_data = simulate_measurements(true_noise, 10)
        test_data = simulate_measurements(true_noise, 100)
        compute_loss = pyro.infer.Trace_ELBO().differentiable_loss
        minimize_loss(
            lambda _: compute_loss(module.model, module.guide, training_data),
            module.parameters(),
            CALIBRATION_TRAINING,
            RunContext(),
        )
        for interval in (0.5, 0.9):
            _, lower, upper = module.predict_interval(test_data, interval)
            coverage = ((lower < test_data.values) & (test_data.values < upper)).float().mean()
            assert coverage == pytest.approx(interval, abs=0.05)
