"""Isolation of Pyro code from the user's parameter store, settings and random state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch

from plantppl.errors import InputError

CPU = torch.device("cpu")
_pyro_lock = threading.RLock()  # Pyro's handler stack is global, so concurrent threads would corrupt it

type ParamStoreState = dict[str, Any]  # as `ParamStoreDict.get_state` returns it


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return `device` as a `torch.device`, by default the CPU, or raise `InputError` if it is unusable."""
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=device or CPU)  # fails on MPS, which lacks float64
        probe.cpu()  # fails on "meta", which has no storage
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"The device '{device}' is not available here ({reason}). Use 'cpu'.") from error


@contextmanager
def isolate_pyro_state(
    seed: int = 0, device: torch.device = CPU, store: ParamStoreState | None = None, validate: bool = False
) -> Iterator[ParamStoreState]:
    """Run the block with seeded generators, a separate parameter store and no outer Pyro handlers.

    Args:
        seed: For the generators of the CPU and of `device`. Their states are restored on exit.
        device: Where the block computes.
        store: A state that an earlier call yielded. By default the store is empty.
        validate: Whether Pyro and torch validate shapes and supports.

    Yields:
        The state of the parameter store, which is updated on exit.
    """
    checks = ("distributions_pyro", "distributions_torch", "infer", "poutine")
    settings = {f"validate_{check}": validate for check in checks}
    gpu_indices = [device.index] if device.type == "cuda" else []
    with (
        _pyro_lock,
        torch.random.fork_rng(gpu_indices, device_type="cuda"),
        pyro.settings.context(module_local_params=False, **settings),
        pyro.get_param_store().scope(store) as store_state,
        pyro.poutine.block(),
    ):
        seed_generators(seed, device)
        yield store_state


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed only the CPU and `device`. `torch.manual_seed` would also reseed the user's other GPUs."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
