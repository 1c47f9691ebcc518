"""Where work on shards is done: in this process or, inside `on_cluster`, on a Dask cluster."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from forechart.errors import ForechartError, InputError, needing_extra

Item = TypeVar("Item")
Result = TypeVar("Result")

_client: ContextVar[Any] = ContextVar("client", default=None)
_SECONDS_TO_CONNECT = 20
_TASKS_PER_WORKER = 2


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Workers must have the same forechart, and see the data and the output folder at the same paths."""
    if address is None:
        yield
        return
    with needing_extra("cluster"):
        from distributed import Client
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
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
    return _client.get()


def worker_count() -> int:
    """0 with no cluster. A cluster whose workers are still in a queue counts as one."""
    return max(1, len(current_client().nthreads())) if current_client() else 0


class _Task(Generic[Item, Result]):
    """Dask prints a failed task's arguments in its log, and these are patient data. This shows none."""

    def __init__(self, work: Callable[[Item], Result], item: Item) -> None:
        self._work, self._item = work, item

    def __call__(self) -> Result:
        try:
            return self._work(self._item)
        except (ForechartError, OSError):
            raise
        except Exception as error:
            raise RuntimeError(type(error).__name__).with_traceback(error.__traceback__) from None


def each(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Results in order. `work` must be safe to repeat, since a lost worker's tasks are run again."""
    client = current_client()
    if client is None:
        yield from map(work, items)
        return
    # Only a few are in flight, so finished shards do not pile up in the workers' memory.
    ahead = _TASKS_PER_WORKER * worker_count()
    pending = []
    for item in items:
        pending.append(client.submit(_Task(work, item), key=f"shard-{uuid.uuid4().hex}"))
        if len(pending) >= ahead:
            yield pending.pop(0).result()
    while pending:
        yield pending.pop(0).result()


def streamed(work: Callable[[Item], Iterable[Result]], items: Sequence[Item]) -> Iterator[Result]:
    """As `each`, for work that gives its results bit by bit. Here they are never all held at once."""
    for results in each(work if current_client() is None else lambda item: list(work(item)), items):
        yield from results
