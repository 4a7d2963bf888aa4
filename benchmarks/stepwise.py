"""The state-space paper's continuous model in naive Pyro, with a sample site for each step."""

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.nn.functional import softplus


class GaussianNetwork(nn.Module):
    """A network with one hidden layer that returns a diagonal normal distribution."""

    def __init__(self, input_size, output_size, unit_count):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(input_size, unit_count), nn.ReLU(), nn.Linear(unit_count, 2 * output_size)
        )

    def forward(self, *inputs):
        mean, raw_scale = self.layers(torch.cat(inputs, -1)).chunk(2, -1)
        return dist.Normal(mean, softplus(raw_scale) + 1e-3).to_event(1)


class StepwiseModule(nn.Module):
    """Missing labels are masked, which omits the paper's q(x | y), so its timing is a lower bound."""

    def __init__(self, sensor_count, driver_count, unit_count=128, state_size=8):
        super().__init__()
        self.state_size = state_size
        self.transition = GaussianNetwork(state_size + driver_count, state_size, unit_count)
        self.target = GaussianNetwork(state_size + driver_count, 1, unit_count)
        self.sensor = GaussianNetwork(state_size + driver_count, sensor_count, unit_count)
        self.lstm = nn.LSTM(1 + sensor_count + driver_count, unit_count, batch_first=True)
        self.combiner = GaussianNetwork(state_size + unit_count, state_size, unit_count)

    def model(self, target, sensors, drivers):
        pyro.module("stepwise", self)
        state = drivers.new_zeros(len(drivers), self.state_size)
        is_measured = ~target[..., 0].isnan()
        target = target.nan_to_num()
        with pyro.plate("series", len(drivers)):
            for step, step_drivers in enumerate(drivers.unbind(1)):
                state = pyro.sample(f"z{step}", self.transition(state, step_drivers))
                pyro.sample(f"y{step}", self.sensor(state, step_drivers), obs=sensors[:, step])
                pyro.sample(
                    f"x{step}",
                    self.target(state, step_drivers).mask(is_measured[:, step]),
                    obs=target[:, step],
                )

    def guide(self, target, sensors, drivers):
        state = drivers.new_zeros(len(drivers), self.state_size)
        hidden_states, _ = self.lstm(torch.cat([target.nan_to_num(), sensors, drivers], -1))
        with pyro.plate("series", len(drivers)):
            for step, step_hidden in enumerate(hidden_states.unbind(1)):
                state = pyro.sample(f"z{step}", self.combiner(state, step_hidden))


def build_stepwise_step(batch):
    """Return a function that runs one SVI step on `batch`, with Pyro's validation disabled as in plantppl."""
    tensors = batch.targets.float(), batch.sensors.float().nan_to_num(), batch.drivers.float()
    module = StepwiseModule(batch.sensors.shape[-1], batch.drivers.shape[-1])
    svi = pyro.infer.SVI(
        module.model, module.guide, pyro.optim.ClippedAdam({"lr": 1e-3}), pyro.infer.Trace_ELBO()
    )

    def run_step():
        with pyro.validation_enabled(False):
            svi.step(*tensors)

    pyro.clear_param_store()
    return run_step
