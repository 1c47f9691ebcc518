"""Remember what the rules made of each note and wording, for a caller that prepares much the same charts often.

This is sound because each event is judged by its own row alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import polars as pl

_MAX_CHARACTERS = 50_000_000
_CHARACTERS_PER_ENTRY = 200  # stands for Python's own overhead


class Memory:
    """The verdicts of one set of rules. It holds patients' text, is never written, and starts afresh when full."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Any, ...], Any] = {}
        self._characters = 0
        self._lock = threading.Lock()

    def recall(self, step: str, keys: pl.DataFrame, judge: Callable[[list[int]], pl.Series]) -> list[Any]:
        """Return a verdict for each row of `keys`, which are text. `judge` is given the rows that are new."""
        rows = [(step, *row) for row in keys.iter_rows()]
        with self._lock:
            verdicts = {row: self._verdicts[row] for row in rows if row in self._verdicts}
        if new := {row: number for number, row in enumerate(rows) if row not in verdicts}:
            judged = dict(zip(new, judge(list(new.values())), strict=True))
            self._store(judged)
            verdicts |= judged
        return [verdicts[row] for row in rows]

    def _store(self, judged: dict[tuple[Any, ...], Any]) -> None:
        characters = sum(_CHARACTERS_PER_ENTRY + len(str(entry)) for entry in judged.items())
        with self._lock:
            if self._characters + characters > _MAX_CHARACTERS:
                self._verdicts, self._characters = {}, 0
            self._verdicts |= judged
            self._characters += characters

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the rules use this memory within the block."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


_in_use = ContextVar[Memory | None]("redaction_memory", default=None)


def memory_in_use() -> Memory | None:
    return _in_use.get()
