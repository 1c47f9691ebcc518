"""Run work on shards in this process or, inside `on_cluster`, on a Dask cluster."""

import pickle
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from forechart.errors import ForechartError, ForechartWarning, InputError, needing_extra

Item = TypeVar("Item")
Result = TypeVar("Result")
Value = TypeVar("Value")

_client: ContextVar[Any] = ContextVar("client", default=None)
_CONNECT_TIMEOUT_SECONDS = 20
_TASKS_PER_WORKER = 2
# A block of a compressed file is sent with its task, and is no sign of a mistake.
_DASK_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1GB"}


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Send work on shards to the Dask scheduler at `address` within the block. With None, it stays in this process.

    Workers must have the same forechart, and see the data and the output folder at the same paths.
    """
    if address is None:
        yield
        return
    with needing_extra("cluster"):
        import dask
        from distributed import Client
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise InputError(
            f"No Dask scheduler answers at {address}.", "Check the address, such as tcp://HOST:8786."
        ) from None
    if not client.nthreads():
        message = f"The Dask scheduler at {address} has no workers yet. The work will wait until one joins."
        warnings.warn(message, ForechartWarning, stacklevel=3)
    token = _client.set(client)
    try:
        with client, dask.config.set(_DASK_SETTINGS):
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
    for _, future in _in_flight(lambda item: _submit_work(work, item), items):
        yield future.result()


def _submit_work(work: Callable[[Item], Any], item: Item) -> Any:
    """Start a task that applies `work` to `item`, and that unpickles them itself.

    Unpickling can fail, as when it loads an encoder that a worker lacks. If Dask did it, the worker would die and the
    caller would wait for ever. The scheduler would also load each encoder.
    """
    from distributed.protocol.pickle import dumps

    return _submit(_OpaqueTask(_unpickle_and_apply, dumps((work, item))))


def _unpickle_and_apply(pickled: bytes) -> Any:
    work, item = pickle.loads(pickled)
    return work(item)


def _submit(task: Callable[..., Any], *arguments: Any) -> Any:
    """Start a task under a random name. Dask's own would be a hash of the arguments."""
    return current_client().submit(task, *arguments, key=f"shard-{uuid.uuid4().hex}")


def _in_flight(submit: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
    """Yield each item with its future, with only a few more under way, so that results do not pile up on workers.

    If `items` raises an error, those before it are yielded first, as they would be without a cluster.
    """
    max_in_flight = _TASKS_PER_WORKER * worker_count()
    pending: deque[tuple[Item, Any]] = deque()
    failure = None
    try:
        for item in items:
            pending.append((item, submit(item)))
            if len(pending) >= max_in_flight:
                yield pending.popleft()
    except ForechartError as error:
        failure = error
    while pending:
        yield pending.popleft()
    if failure:
        raise failure


def flat_map_shards(work: Callable[[Item], Iterable[Result]], items: Sequence[Item]) -> Iterator[Result]:
    """Apply `work` to each item as `map_shards` does, and chain the results that it yields.

    Without a cluster they are passed on one by one, and never all held at once.
    """

    def collect(item: Item) -> Iterable[Result]:
        return list(work(item))  # a worker cannot send a generator back

    for results in map_shards(work if current_client() is None else collect, items):
        yield from results


class _Box(Generic[Value]):
    """A value on a worker, wrapped so that Dask can neither print it nor search it for tasks."""

    def __init__(self, value: Value, size: int = 0) -> None:
        self.value, self._size = value, size

    def __sizeof__(self) -> int:
        """Tell Dask the size, so that it moves a task to the value, and not the value to a task."""
        return self._size


@dataclass(frozen=True)
class Held(Generic[Value]):
    """A value that stays on the worker that made it, for as long as this object lives."""

    _future: Any
    _position: int

    def get(self) -> Value:
        """Fetch the value into this process."""
        _, values = self._future.result().value
        value: Value = values[self._position]
        return value


def hold_on_workers(
    work: Callable[[Item], tuple[Result, list[Value]]], items: Iterable[Item], size_of: Callable[[Value], float]
) -> Iterator[tuple[Result, list[Held[Value]]]]:
    """Apply `work` to each item on the cluster, and yield the results in order. Its values stay on the workers."""

    def make(item: Item) -> _Box[tuple[Result, list[Value]]]:
        result, values = work(item)
        return _Box((result, values), int(sum(map(size_of, values))))

    def submit(item: Item) -> tuple[Any, Any]:
        made = _submit_work(make, item)
        return made, _submit(_without_values, made)

    for _, (made, summary) in _in_flight(submit, items):
        result, count = summary.result().value
        yield result, [Held(made, position) for position in range(count)]


def _without_values(made: _Box[tuple[Result, list[Any]]]) -> _Box[tuple[Result, int]]:
    result, values = made.value
    return _Box((result, len(values)))


def try_on_workers(
    work: Callable[[Item, list[Value]], Result], jobs: Iterable[tuple[Item, Sequence[Held[Value]]]]
) -> Iterator[tuple[Item, Sequence[Held[Value]], Result | None]]:
    """Apply `work` to each job's item and values on the cluster, and yield the jobs in order with their results.

    The result is None where it raised a ForechartError. `work` is sent only once, so it may carry large tables.
    """
    shared = _submit_work(_Box, work)

    def submit(job: tuple[Item, Sequence[Held[Value]]]) -> Any:
        item, held = job
        task = _Box((item, [value._position for value in held]))
        return _submit(_try, shared, task, *(value._future for value in held))

    for (item, held), future in _in_flight(submit, jobs):
        yield item, held, future.result().value


def _try(work: _Box[Any], task: _Box[tuple[Any, list[int]]], *made: _Box[tuple[Any, list[Any]]]) -> _Box[Any]:
    item, positions = task.value
    values = [box.value[1][position] for box, position in zip(made, positions, strict=True)]
    try:
        return _Box(_OpaqueTask(partial(work.value, item), values)())
    except ForechartError:
        return _Box(None)
