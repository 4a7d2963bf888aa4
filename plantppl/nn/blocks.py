"""The networks of the state-space paper: He-initialized layers with ReLU and batch normalization."""

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, conv2d

MIN_CONVOLUTION_UNITS = 64

type LSTMState = tuple[Tensor, Tensor]


class DenseBlock(nn.Module):
    """A fully connected layer, ReLU and batch normalization, on the last axis.

    It uses batch statistics only in training mode with gradients enabled, so a prediction never depends on
    the rest of the batch. `mean` and `variance` are the running statistics.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, input_size: int, units: int) -> None:
        super().__init__()
        self.linear = _initialize_he(nn.Linear(input_size, units))
        self.gain = nn.Parameter(torch.ones(units))
        self.shift = nn.Parameter(torch.zeros(units))
        self.register_buffer("mean", torch.zeros(units))
        self.register_buffer("variance", torch.ones(units))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self._apply_linear_relu(inputs).flatten(0, -2)
        use_batch_statistics = self.training and torch.is_grad_enabled() and len(rows) > 1
        rows = batch_norm(rows, self.mean, self.variance, self.gain, self.shift, use_batch_statistics)
        return rows.view(*inputs.shape[:-1], -1)

    def _apply_linear_relu(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or self.linear.out_features < MIN_CONVOLUTION_UNITS:
            return self.linear(inputs).relu()
        # As a 1 x 1 convolution the product runs in oneDNN, which on an AMD processor is twice as fast as MKL.
        images = inputs.reshape(-1, inputs.shape[-2], 1, inputs.shape[-1]).movedim(-1, 1)
        return conv2d(images, self.linear.weight[..., None, None], self.linear.bias).relu_().movedim(1, -1)


class OutputHeads(nn.Module):
    """A hidden layer and a linear output for each of `output_sizes`. The outputs are concatenated."""

    def __init__(self, units: int, output_sizes: list[int]) -> None:
        super().__init__()
        # The gain is small because a log sd that starts far from 0 overflows.
        self.branches = nn.ModuleList(
            nn.Sequential(DenseBlock(units, units), _initialize_he(nn.Linear(units, size), gain=0.1))
            for size in output_sizes
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([branch(inputs) for branch in self.branches], -1)


def build_gaussian_mlp(input_size: int, units: int, output_size: int) -> nn.Module:
    """Return a network with a shared hidden layer, one head for the means and one for the log sds."""
    return nn.Sequential(DenseBlock(input_size, units), OutputHeads(units, [output_size, output_size]))


class RecurrentBlock(nn.Module):
    """An LSTM over (..., step, input), followed by `OutputHeads`."""

    def __init__(self, input_size: int, units: int, output_sizes: list[int]) -> None:
        super().__init__()
        self.lstm = _initialize_he(nn.LSTM(input_size, units, batch_first=True))
        self.branches = OutputHeads(units, output_sizes)

    def forward(self, inputs: Tensor, lstm_state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
        """Return the outputs (..., step, output) and the LSTM state after the last step."""
        # cuDNN computes no gradients in `eval` mode, which is the mode after a fit or a load.
        self.lstm.train(torch.is_grad_enabled())
        hidden, final_state = self.lstm(inputs.reshape(-1, *inputs.shape[-2:]), lstm_state)
        return self.branches(hidden).view(*inputs.shape[:-1], -1), final_state


def _initialize_he[Layer: nn.Module](layer: Layer, gain: float = 1.0) -> Layer:
    """Apply He normal initialization, times `gain`, to the weight matrices of `layer`, and return it."""
    for weight in layer.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=gain * (2 / weight.shape[1]) ** 0.5)
    return layer
