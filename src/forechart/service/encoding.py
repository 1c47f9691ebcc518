"""Encode notes in the background, so that no call waits for another patient's notes."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from forechart.notes.vectors import NoteVectors

_MAX_QUEUED_CHARTS = 200
_MAX_QUEUED_CHARACTERS = 20_000_000

_Key = tuple[NoteVectors, str]  # an encoder and a patient


@dataclass(frozen=True)
class _Job:
    characters: int
    steps: Iterator[None]
    done: Future[None]


class BackgroundEncoder:
    """One thread that fills the encoders' caches in memory. Any thread may `submit`.

    The chart with the least text goes first, so one new note does not wait for a long history. A job goes on when its
    call has ended, so the next call finds the notes encoded.
    """

    def __init__(self) -> None:
        self._jobs: dict[_Key, _Job] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None  # it runs while there are jobs
        self._is_closed = False

    def submit(self, vectors: NoteVectors, patient: str, texts: list[str]) -> Future[None] | None:
        """Queue a patient's notes, and return the job's future, or None if the queue is full.

        If the patient is in the queue already, that job's future is returned.
        """
        characters = sum(map(len, texts))
        with self._lock:
            if queued := self._jobs.get((vectors, patient)):
                return queued.done
            if self._is_closed or not self._has_room_for(characters):
                return None
            job = self._jobs[vectors, patient] = _Job(characters, vectors.warm(texts), Future())
            job.done.set_running_or_notify_cancel()  # so that a call that gives up cannot cancel it
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="forechart-encoding", daemon=True)
                self._thread.start()
            return job.done

    def close(self) -> None:
        """Stop after the current step, and drop what is queued."""
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread:
            thread.join()

    def _has_room_for(self, characters: int) -> bool:
        """Return whether the queue can take these notes. An empty one takes any, or a large chart would starve."""
        queued = sum(job.characters for job in self._jobs.values())
        fits = len(self._jobs) < _MAX_QUEUED_CHARTS and queued + characters <= _MAX_QUEUED_CHARACTERS
        return fits or not self._jobs

    def _work(self) -> None:
        while key := self._next_key():
            try:
                next(self._jobs[key].steps)
            except StopIteration:
                self._remove(key).done.set_result(None)
            except Exception as error:  # the waiting calls report it
                self._remove(key).done.set_exception(error)

    def _next_key(self) -> _Key | None:
        """Return the key of the shortest job, or None if the thread is to end."""
        with self._lock:
            if self._jobs and not self._is_closed:
                return min(self._jobs, key=lambda key: self._jobs[key].characters)
            self._thread = None
            return None

    def _remove(self, key: _Key) -> _Job:
        with self._lock:
            return self._jobs.pop(key)
