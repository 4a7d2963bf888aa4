"""A thread pool for functions that release the GIL, within the user's thread limit."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

from threadpoolctl import threadpool_info

PENDING_RESULTS_PER_THREAD = 16  # bounds the memory of results that the caller has not consumed

# Overrides torch's thread count, such as in a fold, where torch is limited to one thread. 0 means unset.
thread_count_override = ContextVar("thread_count_override", default=0)


def get_thread_count() -> int:
    """Return the thread limit: the override, else torch's, else NumPy's if torch is not imported."""
    if override := thread_count_override.get():
        return override
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return min((pool["num_threads"] for pool in threadpool_info()), default=1)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` in order, so that a sum of the results does not depend on the thread count."""
    pool_size = min(len(items), max_threads or len(items))
    if pool_size > 1:  # without torch, reading the limit scans every loaded library
        pool_size = min(pool_size, get_thread_count())
    if pool_size <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(pool_size) as pool:
        for batch in itertools.batched(items, PENDING_RESULTS_PER_THREAD * pool_size, strict=False):
            yield from pool.map(function, batch)
