"""The state-space paper's two baseline networks, with the preprocessing and training loop of `StateSpace`."""

from typing import override

import torch
from torch import nn

import plantppl as pp
from plantppl.infer.training import Training
from plantppl.models.state_space.batch import StateSpaceEstimates
from plantppl.models.state_space.paper.module import forward_fill_sensors


class Regressor(pp.StateSpace):
    """An MLP or a stacked LSTM from the day's sensors and drivers to the target. Its interval has zero width."""

    def __init__(self, network="MLP", dropout=0.2, parts=None, **settings):
        super().__init__(**settings)
        self.settings |= {"network": network, "dropout": dropout}
        self.training = Training(steps=300, learning_rate=0.003, least_gain=1e-9)  # the search sets the steps

    @override
    def _build_module(self):
        layout = super()._build_module().layout
        return RegressionNetwork(layout, *(self.settings[name] for name in ("network", "units", "dropout")))


class RegressionNetwork(nn.Module):
    components = ["estimate"]

    def __init__(self, layout, kind, units, dropout):
        super().__init__()
        self.layout = layout
        input_size = len(layout.sensors) + len(layout.inputs)
        self.is_recurrent = kind != "MLP"
        if self.is_recurrent:
            self.body = nn.LSTM(input_size, units, num_layers=2, dropout=dropout, batch_first=True)
        else:
            input_layers = [nn.Linear(input_size, units), nn.ReLU(), nn.Dropout(dropout)]
            self.body = nn.Sequential(*input_layers, nn.Linear(units, units), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(units, len(layout.targets)))

    def forward(self, batch):
        hidden = self.body(torch.cat([forward_fill_sensors(batch.sensors), batch.drivers], -1).float())
        return self.head(hidden[0] if self.is_recurrent else hidden).double()

    def prepare_batch(self, batch):
        return batch

    def compute_loss(self, batch):
        return (self(batch) - batch.targets)[~batch.targets.isnan()].square().sum()

    def build_predictor(self):
        def estimate(batch, smooth):
            mean = self(batch)
            return StateSpaceEstimates(mean, 0 * mean, 0 * mean, mean, 0 * mean)

        return estimate
