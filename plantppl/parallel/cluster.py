"""Task execution on a Dask cluster. Dask is optional, so it is imported only where it is in use."""

import functools
import itertools
import operator
import sys
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import cloudpickle

from plantppl.errors import InputError

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_TIMEOUT_SECONDS = 10
PENDING_TASKS_PER_THREAD = 4
MIN_PENDING_RESULTS = 16

_is_inside_task = ContextVar("is_inside_task", default=False)


def connect_to_scheduler(address: str) -> Client:
    """Return a client of the scheduler at `address`, which is active until it is closed."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A scheduler needs Dask: pip install 'plantppl[dask]'.") from error
    try:
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot connect to a Dask scheduler at '{address}' ({error}). "
            "Pass the address that `dask scheduler` prints."
        ) from error


def get_active_client() -> Client | None:
    """Return the user's synchronous `distributed` client, or None if tasks must run locally."""
    distributed = sys.modules.get("distributed")  # a process with a client has imported it
    if distributed is None or is_inside_task():
        return None
    try:
        distributed.get_worker()
    except ValueError:
        try:
            client = distributed.Client.current()
        except ValueError:
            return None
        return None if client.asynchronous else client
    return None  # on a worker, tasks that wait for other tasks could occupy every thread and deadlock


def map_on_cluster[Item, Result](
    client: Client, function: Callable[[Item], Result], items: Iterable[Item], sum_batch_size: int = 1
) -> Iterator[Result]:
    """Yield `function(item)` in order, with only a few pending tasks per worker thread.

    Args:
        client: The client that submits the tasks.
        function: Pickled once, and shared by all tasks.
        items: One per task.
        sum_batch_size: If above 1, yield the sum of each batch of this many results, computed on a worker.

    Raises:
        InputError: `function` or an item cannot be pickled.
        ChildProcessError: A task killed every worker that tried it.
    """
    from distributed import KilledWorker

    threads_by_worker = client.nthreads()
    worker_cycle = itertools.cycle(sorted(threads_by_worker) or [None])
    max_pending_tasks = PENDING_TASKS_PER_THREAD * sum(threads_by_worker.values())
    max_pending_results = max(max_pending_tasks // sum_batch_size, MIN_PENDING_RESULTS)

    def submit_call(name: str, callee: Callable[..., Any], *arguments: Any, **placement: Any) -> Future:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # it advises `scatter`; see below
            return client.submit(callee, *arguments, key=f"plantppl_{name}-{uuid.uuid4().hex}", **placement)

    def submit_item(item: Item) -> Future:
        # Round-robin, or all tasks go to the worker that holds `function_future`, where Pyro serializes them.
        worker = next(worker_cycle)
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        return submit_call("task", _run_task, function_future, _serialize(item), **placement)

    # Dask recomputes a task if its worker dies, whereas scattered data would be lost.
    function_future = submit_call("function", cloudpickle.loads, _serialize(function))
    pending: deque[Future] = deque()
    try:
        for batch in itertools.batched(items, sum_batch_size, strict=False):
            futures = [submit_item(item) for item in batch]
            pending.append(submit_call("sum", sum_in_order, futures) if len(futures) > 1 else futures[0])
            if len(pending) >= max_pending_results:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except KilledWorker as error:
        raise ChildProcessError(
            "A task killed every Dask worker that ran it. Raise the workers' memory limit, or see their logs."
        ) from error
    finally:
        client.cancel([function_future])  # also cancels its dependents


def sum_in_order(terms: Iterable[Any]) -> Any:
    """Add `terms` from left to right. Unlike `sum`, it needs no zero element and uses no compensation."""
    return functools.reduce(operator.add, terms)


def is_inside_task() -> bool:
    """Return whether the caller runs inside `enter_task`, and so must not submit tasks itself."""
    return _is_inside_task.get()


@contextmanager
def enter_task() -> Iterator[None]:
    """Mark the block as a task, in which nested maps run locally and Dask arrays compute in this thread."""
    token = _is_inside_task.set(True)
    try:
        with _synchronous_scheduler:
            yield
    finally:
        _is_inside_task.reset(token)


class _SynchronousScheduler:
    """Makes Dask compute in the calling thread, since tasks that wait for chunks could occupy every thread.

    The setting is global to the process, so it is reference-counted across threads.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.reference_count += 1
            if self.reference_count == 1 and (dask := sys.modules.get("dask")):
                self.exit_stack.enter_context(dask.config.set(scheduler="synchronous"))

    def __exit__(self, *exception_info: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if self.reference_count == 0:
                self.exit_stack.close()


_synchronous_scheduler = _SynchronousScheduler()


@enter_task()
def _run_task[Result](function: Callable[[Any], Result], pickled_item: bytes) -> Result:
    return function(cloudpickle.loads(pickled_item))


def _serialize(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"The model or data cannot be sent to the Dask workers ({error}). Use parts and functions that "
            "can be pickled, or close the client."
        ) from error
