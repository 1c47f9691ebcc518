"""Share the processor among calls: how many are let in, which thread scores each, and when one is given up."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from forechart.notes.vectors import NotEncoded, cached_only
from forechart.service.encoding import BackgroundEncoder
from forechart.service.protocol import Refusal
from forechart.sources.fhir.documents import Entry

FULL = "the service is full"
STILL_ENCODING = "the chart's notes are still being encoded"
TOO_SLOW = "the chart could not be scored in time"

# A chart with more than either takes about half a second or longer to read and redact.
_LARGE_CHART_RESOURCES = 4000
_LARGE_CHART_CHARACTERS = 300_000
_MAX_TURN_SECONDS = 0.2

T = TypeVar("T")


class _Places:
    """A number of places for calls, which only the event loop takes and gives back."""

    def __init__(self, count: int, reason: str) -> None:
        self._free, self._reason = count, reason

    @contextmanager
    def take(self) -> Iterator[None]:
        if not self._free:
            raise Refusal(503, self._reason)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


class Scheduler:
    """Runs each service's scoring in two threads, one of which is for large charts, and encodes notes in another."""

    def __init__(self, max_calls: int) -> None:
        self.admit = _Places(max_calls, FULL).take
        # Cold and large charts hold their places for long, so together they may have only half of them.
        self._slow_places = _Places(max(1, max_calls // 2), "the service is full of large or new charts")
        self._lanes: dict[tuple[str, bool], ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "forechart-scoring")
        )
        self._turn = threading.Lock()
        self._encoder = BackgroundEncoder()

    async def run(
        self, score: Callable[[], T], service: str, patient: str, resources: Sequence[Entry], deadline: float
    ) -> T:
        """Return what `score` returns, or refuse with 503. It is called again once any new notes have been encoded.

        It may outlast the `deadline`, which is on the event loop's clock, so it must not write to the audit store.
        """
        is_large, reason = _is_large(resources), TOO_SLOW

        def attempt() -> "asyncio.Future[T | Future[None]]":
            work = score if is_large else partial(self._in_turn, score)
            return asyncio.wrap_future(self._lanes[service, is_large].submit(self._score_or_queue, work, patient))

        try:
            async with asyncio.timeout_at(deadline):
                result = None if is_large else await attempt()
                if result is not None and not isinstance(result, Future):
                    return result
                with self._slow_places.take():
                    result = result or await attempt()
                    while isinstance(result, Future):
                        reason = STILL_ENCODING
                        await asyncio.wrap_future(result)
                        reason = TOO_SLOW
                        result = await attempt()
                    return result
        except TimeoutError:
            raise Refusal(503, reason) from None

    def _in_turn(self, score: Callable[[], T]) -> T:
        """Let the services score in turns, or a quick one would take most of the GIL. None waits long for another."""
        has_turn = self._turn.acquire(timeout=_MAX_TURN_SECONDS)
        try:
            return score()
        finally:
            if has_turn:
                self._turn.release()

    def _score_or_queue(self, score: Callable[[], T], patient: str) -> T | Future[None]:
        """Score a chart from cached vectors, or queue its new notes and return their future."""
        try:
            with cached_only():
                return score()
        except NotEncoded as missing:
            encoded = self._encoder.submit(missing.vectors, patient, missing.texts)
        if encoded is None:
            raise Refusal(503, "too many notes are waiting to be encoded")
        return encoded

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)
        self._encoder.close()


def _is_large(resources: Sequence[Entry]) -> bool:
    if len(resources) > _LARGE_CHART_RESOURCES:
        return True
    notes = (entry.content for entry in resources if entry.type in ("DocumentReference", "DiagnosticReport", "Binary"))
    return _characters_in(list(notes)) > _LARGE_CHART_CHARACTERS


def _characters_in(documents: list[Any]) -> int:
    """Count the characters of all the strings in some JSON values."""
    count = 0
    while documents:
        value = documents.pop()
        if isinstance(value, str):
            count += len(value)
        elif isinstance(value, dict):
            documents += value.values()
        elif isinstance(value, list):
            documents += value
    return count
