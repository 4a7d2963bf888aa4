import pytest
import torch

from plantppl.infer.isolation import isolate_pyro_state
from plantppl.nn.blocks import MIN_CONVOLUTION_UNITS, DenseBlock


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5), (4, 2, 1, 5)])
def test_convolutional_dense_block_matches_linear_layer(shape):
    with isolate_pyro_state():
        layer = DenseBlock(5, MIN_CONVOLUTION_UNITS).double()
        values = torch.randn(shape).double()
        grad_output = torch.randn(*shape[:-1], MIN_CONVOLUTION_UNITS)
    hidden = (values @ layer.linear.weight.T + layer.linear.bias).relu()
    variance, mean = torch.var_mean(hidden.flatten(0, -2), 0, correction=0)
    outputs = layer(values), (hidden - mean) / (variance + 1e-5).sqrt()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, layer.linear.weight, grad_output) for output in outputs)
    )
