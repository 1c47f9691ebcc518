"""Hold events between their reading and their shard's turn: in memory, and on disk once they are too many."""

import io
import shutil
import uuid
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from forechart.timeline.schema import conform
from forechart.timeline.staging import STAGED_EVENTS

_BUFFER_BYTES = 96 * 2**20
_MIN_BYTES_PER_EVENT = 100  # polars estimates short strings at far less than they take


class _Segment(NamedTuple):
    """Where one shard's events lie in a staged file, as Parquet."""

    path: Path
    start: int
    size: int

    def read(self) -> pl.DataFrame:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return conform(pl.read_parquet(file.read(self.size)), STAGED_EVENTS)


@dataclass(frozen=True)
class StagedShard:
    """One shard's events, with the columns of STAGED_EVENTS."""

    in_memory: pl.DataFrame
    segments: list[_Segment]

    def read(self) -> pl.DataFrame:
        return pl.concat([*(segment.read() for segment in self.segments), self.in_memory])


def _sample_hash() -> int:
    """Return the hash of a fixed text, which may differ between releases of polars and between processors."""
    return int(pl.Series(["subject"]).hash(0).item())


class EventBuffer:
    """Collects batches of events, and gives them back by shard. With no folder, all stay in memory.

    With `shards=None`, their number follows from how many events there turn out to be.
    """

    def __init__(self, folder: Path | None, shards: int | None) -> None:
        self._folder, self._shards = folder, shards
        self._batches: list[pl.DataFrame] = []
        self._bytes = 0.0
        self._segments: dict[int, list[_Segment]] = defaultdict(list)
        self._sample_hash = _sample_hash()

    def fork(self) -> "EventBuffer":
        """Return an empty buffer for another process, which `merge` takes back.

        It writes to the same folder if it can tell each subject's shard as this one would.
        """
        knows_shards = self._shards is not None and self._sample_hash == _sample_hash()
        return EventBuffer(self._folder if knows_shards else None, self._shards)

    def merge(self, other: "EventBuffer") -> None:
        for shard, segments in other._segments.items():
            self._segments[shard] += segments
        for events in other._batches:
            self.add(events)

    def shard_of_subject(self) -> pl.Expr:
        return pl.col("subject_id").hash(0) % (self._shards or 1)

    def add(self, events: pl.DataFrame) -> None:
        self._batches.append(events)
        self._bytes += max(events.estimated_size(), events.height * _MIN_BYTES_PER_EVENT)
        if self._bytes > _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """Move the events from memory to one new file, if there is a folder."""
        if not self._folder or not self._batches:
            return
        self._folder.mkdir(exist_ok=True)
        path = self._folder / uuid.uuid4().hex  # other processes may be writing there too
        with path.open("wb") as file:
            for shard, events in self._take_by_shard().items():
                encoded = io.BytesIO()
                events.write_parquet(encoded, compression="lz4", statistics=False)
                self._segments[shard].append(_Segment(path, file.tell(), encoded.tell()))
                file.write(encoded.getbuffer())

    def shards(self) -> list[StagedShard]:
        """Return every shard's events. They can be read until `delete_files` is called."""
        if self._shards is None:
            unsharded = self._segments.pop(0, [])
            self._shards = len(unsharded) + 1
            for segment in unsharded:
                self._batches.append(segment.read())
                self.flush()
                segment.path.unlink()
        in_memory = {shard: conform(events, STAGED_EVENTS) for shard, events in self._take_by_shard().items()}
        no_events = pl.DataFrame(schema=STAGED_EVENTS)
        return [StagedShard(in_memory.get(shard, no_events), self._segments[shard]) for shard in range(self._shards)]

    def delete_files(self) -> None:
        if self._folder and self._folder.exists():
            shutil.rmtree(self._folder)

    def _take_by_shard(self) -> dict[int, pl.DataFrame]:
        """Empty the memory, and return what it held. Columns that are empty may be left out, as they cost time."""
        batches, self._batches, self._bytes = self._batches, [], 0
        events = pl.concat(batches or [pl.DataFrame(schema=STAGED_EVENTS)])
        if events.is_empty():
            return {}
        if (self._shards or 1) == 1:
            return {0: events}
        events = events.drop(column.name for column in events if column.null_count() == events.height)
        parts = events.with_columns(shard=self.shard_of_subject()).partition_by(
            "shard", as_dict=True, include_key=False
        )
        return {shard: part for (shard,), part in parts.items()}
