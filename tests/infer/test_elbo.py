import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO

from plantppl.infer.elbo import DeviceELBO
from plantppl.infer.isolation import isolate_pyro_state


@pytest.mark.parametrize(
    "distribution_class", [dist.Exponential, dist.Poisson], ids=["rsample", "score function"]
)
@pytest.mark.parametrize(
    "options", [{}, {"num_particles": 3}, {"num_particles": 3, "vectorize_particles": True}]
)
def test_loss_and_gradient_match_trace_elbo(distribution_class, options):
    rate = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)

    def sample_size(rate):
        with pyro.plate("plant", 6, subsample=torch.arange(3)), pyro.poutine.mask(mask=torch.arange(3) > 0):
            return pyro.sample("size", distribution_class(rate))

    def model():
        size = sample_size(torch.ones(3))
        pyro.sample("total", dist.Normal(size.sum(-1, keepdim=True), rate[0]), obs=torch.tensor(4.0))

    def compute_loss_and_gradient(elbo):
        with isolate_pyro_state():
            loss = elbo(max_plate_nesting=1, **options).differentiable_loss(model, lambda: sample_size(rate))
        return loss, torch.autograd.grad(loss, rate)

    torch.testing.assert_close(compute_loss_and_gradient(DeviceELBO), compute_loss_and_gradient(Trace_ELBO))
