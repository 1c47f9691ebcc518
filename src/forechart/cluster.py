"""Run work on shards in this process or, inside `on_cluster`, on a Dask cluster."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from forechart.errors import ForechartError, InputError, needing_extra

Item = TypeVar("Item")
Result = TypeVar("Result")

_client: ContextVar[Any] = ContextVar("client", default=None)
_CONNECT_TIMEOUT_SECONDS = 20
_TASKS_PER_WORKER = 2


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Send work on shards to the Dask scheduler at `address` within the block. With None, it stays in this process.

    Workers must have the same forechart, and see the data and the output folder at the same paths.
    """
    if address is None:
        yield
        return
    with needing_extra("cluster"):
        from distributed import Client
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise InputError(
            f"No Dask scheduler answers at {address}.", "Check the address, such as tcp://HOST:8786."
        ) from None
    token = _client.set(client)
    try:
        with client:
            yield
    finally:
        _client.reset(token)


def current_client() -> Any:
    """Return the Dask client of the enclosing `on_cluster`, or None."""
    return _client.get()


def worker_count() -> int:
    """Return the number of workers, or 0 with no cluster. A cluster whose workers are still queued counts as one."""
    client = current_client()
    return max(1, len(client.nthreads())) if client else 0


class _OpaqueTask(Generic[Item, Result]):
    """A function and its argument, wrapped so that neither the argument nor a library's message reaches Dask's log.

    Dask prints a failed task's arguments, and these are patient data.
    """

    def __init__(self, work: Callable[[Item], Result], item: Item) -> None:
        self._work, self._item = work, item

    def __call__(self) -> Result:
        try:
            return self._work(self._item)
        except (ForechartError, OSError):
            raise
        except Exception as error:
            raise RuntimeError(type(error).__name__).with_traceback(error.__traceback__) from None


def map_shards(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Apply `work` to each item, on the cluster if there is one, and yield the results in order.

    `work` must be safe to repeat, since a lost worker's tasks are run again.
    """
    client = current_client()
    if client is None:
        yield from map(work, items)
        return
    # Only a few are in flight, so finished shards do not pile up in the workers' memory.
    max_in_flight = _TASKS_PER_WORKER * worker_count()
    pending = []
    for item in items:
        pending.append(client.submit(_OpaqueTask(work, item), key=f"shard-{uuid.uuid4().hex}"))
        if len(pending) >= max_in_flight:
            yield pending.pop(0).result()
    while pending:
        yield pending.pop(0).result()


def flat_map_shards(work: Callable[[Item], Iterable[Result]], items: Sequence[Item]) -> Iterator[Result]:
    """Apply `work` to each item as `each` does, and chain the results that it yields.

    Without a cluster they are passed on one by one, and never all held at once.
    """

    def collect(item: Item) -> Iterable[Result]:
        return list(work(item))  # a worker cannot send a generator back

    for results in map_shards(work if current_client() is None else collect, items):
        yield from results
