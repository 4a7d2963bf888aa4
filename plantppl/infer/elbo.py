"""A `Trace_ELBO` that does not synchronize with the GPU."""

from collections.abc import Callable
from typing import Any

from pyro.distributions.util import is_identically_zero
from pyro.infer import Trace_ELBO
from pyro.poutine import Trace


class DeviceELBO(Trace_ELBO):
    """The value and gradient of `Trace_ELBO`, without its device-to-host copy of each site's term."""

    def differentiable_loss(
        self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Return the negative ELBO, averaged over particles. It is a float if there is no sample site."""
        particles = self._get_traces(model, guide, args, kwargs)
        return sum(self._compute_particle_loss(*traces) for traces in particles) / self.num_particles

    def _compute_particle_loss(self, model_trace: Trace, guide_trace: Trace) -> Any:
        model_sites = [site for site in model_trace.nodes.values() if site["type"] == "sample"]
        guide_sites = [site for site in guide_trace.nodes.values() if site["type"] == "sample"]
        if all(is_identically_zero(site["score_parts"].score_function) for site in guide_sites):
            guide_log_prob = sum(site["log_prob_sum"] for site in guide_sites)
            return guide_log_prob - sum(site["log_prob_sum"] for site in model_sites)
        # A site without `rsample` needs Pyro's score-function estimator.
        loss, surrogate = self._differentiable_loss_particle(model_trace, guide_trace)
        return loss + (surrogate - surrogate.detach())
