"""HAIM's fusion: every modality's features, side by side."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.numpy import load_file, save_file
from scipy import sparse

from forechart.cluster import current_client, flat_map_shards
from forechart.features.history import Feature, History
from forechart.features.pooled_notes import PooledNotes
from forechart.features.rows import FeatureRows, Matrix, stack_in_order
from forechart.features.signals import OLDEST_AGE, Signal, collect_signal_stats, elapsed_hours, kinds_read
from forechart.features.terms import Terms, no_terms_warning
from forechart.notes.config import EncoderConfig
from forechart.notes.vectors import NoteVectors
from forechart.study.models import TabularSettings
from forechart.timeline import Charts, Cohort, Timeline
from forechart.timeline.cohort import OPEN_STAY
from forechart.timeline.schema import IS_NOTE, years_between

Clock = Literal["in_stay", "in_record", "after_stay", "age", "date"]

_CLOCKS = {
    "in_stay": Feature("Hours since the stay began", "events", "Time in care", "in_stay"),
    "in_record": Feature("Hours since the record began", "events", "Time in care", "in_record"),
    "after_stay": Feature("Hours since the stay ended", "events", "Time in care", "after_stay"),
    "age": Feature("Age", "demographics", "Age", "age"),
    "date": Feature("Date", "events", "Date", "date"),
}
_CELLS_PER_BLOCK = 2**24
_MOMENTS_PER_THREAD = 1000
_MAX_TRAINING_CELLS = 400_000_000  # 1.6 GB of features
_CELLS_PER_TERM = 6  # a value and its column, and the copies of both that fitting makes
_MOMENTS_NEVER_SUBSAMPLED = 50_000
_MOMENTS_PER_STAY = 8
_MAX_WHOLE_NOTE_CELLS = 20_000_000
_FITS_PER_SEARCH = 10
_PCA_COMPONENTS = 64
_STANDARD_CONTEXT_TOKENS = 512
_SETTINGS_FILE, _PROJECTION_FILE = "haim.json", "notes.safetensors"


class _SavedFeatures(BaseModel, frozen=True):
    """The part of `TabularFeatures` that is saved as JSON."""

    history: History
    clocks: list[Clock]
    note_types: list[Signal]
    encoder: EncoderConfig | None
    terms: Terms | None = None


@dataclass(frozen=True)
class TabularFeatures:
    """One row of numbers per moment: history statistics, then clocks, then pooled note vectors, and apart its terms."""

    history: History
    clocks: list[Clock]
    notes: PooledNotes | None = None
    terms: Terms | None = None

    @classmethod
    def fit(
        cls,
        settings: TabularSettings,
        timeline: Timeline,
        train: Cohort,
        moments: int,
        cache: Path | None,
        suppress_up_to: int,
    ) -> tuple[Self, list[str]]:
        """Choose the features from the training moments. Also return a warning for each input that is absent.

        `moments` is the size of the study's own training cohort, which decides whether note vectors are kept whole.
        """
        stats = collect_signal_stats(timeline, train.moments, kinds_read(settings), suppress_up_to, sample_values=False)
        clocks: list[Clock] = ["in_stay", "in_record"] if "events" in settings.inputs else []
        # Whatever else it reads, a model must be able to tell a short stay that has ended from one that has just begun.
        if OPEN_STAY in train.cutoffs:
            clocks.append("after_stay")
        if "demographics" in settings.inputs:
            clocks.append("age")
        notes, terms, warnings = None, None, stats.missing_input_warnings(settings)
        note_types = [signal for signal in stats.signals if signal.kind == "note"]
        if note_types and settings.reads_notes_as("terms"):
            terms = Terms.fit(timeline, train.moments, suppress_up_to, settings.lookback, recency=True)
            warnings += [] if terms else [no_terms_warning(suppress_up_to)]
        if note_types and settings.reads_notes_as("vectors"):
            vectors = _note_vectors(settings, cache)
            dimensions = note_dimensions(settings, moments, len(train.labels), len(note_types) * vectors.encoder.width)
            notes = PooledNotes.fit(timeline, train.moments, note_types, dimensions, settings.lookback, vectors)
        return cls(History.fit(settings, stats), clocks, notes, terms), warnings

    def save(self, folder: Path) -> None:
        notes = self.notes
        saved = _SavedFeatures(
            history=self.history,
            clocks=self.clocks,
            note_types=notes.types if notes else [],
            encoder=notes.vectors.encoder.store_in(folder) if notes else None,
            terms=self.terms,
        )
        (folder / _SETTINGS_FILE).write_text(saved.model_dump_json(), encoding="utf-8")
        if notes:
            save_file({"projection": notes.projection, "centre": notes.centre}, folder / _PROJECTION_FILE)

    @classmethod
    def load(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self:
        """Load saved features. `encoder` overrides where the text encoder is loaded from."""
        saved = _SavedFeatures.model_validate_json((folder / _SETTINGS_FILE).read_bytes())
        notes = None
        if saved.encoder:
            vectors = NoteVectors.for_model(saved.encoder, folder, encoder, cache)
            pca = load_file(folder / _PROJECTION_FILE)
            notes = PooledNotes(saved.note_types, pca["projection"], pca["centre"], saved.history.lookback, vectors)
        return cls(saved.history, saved.clocks, notes, saved.terms)

    def max_moments(self, settings: TabularSettings, cohort: Cohort) -> int:
        """Return how many of a cohort's moments to train on. One subject's moments are much alike."""
        worth_keeping = max(_MOMENTS_NEVER_SUBSAMPLED, _MOMENTS_PER_STAY * cohort.count_stays())
        return settings.max_moments or min(worth_keeping, _MAX_TRAINING_CELLS // self._cells_per_moment)

    def frame(self, charts: Charts, terms: Sequence[int]) -> pl.DataFrame:
        """Return the moments' dense features and these terms, under readable names. A repeated name is numbered."""
        uses = Counter[str]()
        names = []
        for name in [*(column.name for column in self.columns), *map(self.term_name, terms)]:
            uses[name] += 1
            names.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
        matrix = np.concatenate([block.with_terms(terms) for _, block in self.blocks(charts)])
        return pl.DataFrame(matrix, names, orient="row", nan_to_null=True)

    def term_name(self, column: int) -> str:
        assert self.terms
        term, word = self.terms.terms[column], self.terms.word(column)
        return f"Term: {term}" if term in word else f"Term: {term} (as in {word})"

    @property
    def _cells_per_moment(self) -> int:
        return max(1, len(self.columns) + (_CELLS_PER_TERM * self.terms.per_subject if self.terms else 0))

    @cached_property
    def columns(self) -> list[Feature]:
        return [
            *self.history.features,
            *(_CLOCKS[clock] for clock in self.clocks),
            *(self.notes.features if self.notes else ()),
        ]

    @property
    def reads(self) -> pl.Expr:
        """The filter for the events that the features need."""
        codes = pl.col("code").is_in([signal.code for signal in self.history.signals])
        return codes | IS_NOTE if self.notes or self.terms else codes

    def blocks(self, charts: Charts) -> Iterator[tuple[pl.DataFrame, FeatureRows]]:
        """Yield a shard's moments in consecutive blocks, each with its features."""
        write_rows, terms_at = self._row_writer(charts), self._term_reader(charts)
        moments_per_block = max(1, _CELLS_PER_BLOCK // self._cells_per_moment)
        for first in range(0, charts.moments.height, moments_per_block):
            moments = charts.moments[first : first + moments_per_block]
            matrix = np.empty((moments.height, len(self.columns)), np.float32)
            write_rows(first, matrix, np.arange(moments.height))
            yield moments, FeatureRows(matrix, terms_at(moments))

    def rows(self, timeline: Timeline, moments: pl.DataFrame) -> FeatureRows:
        """Return the features, in the order of `moments`. They are built on the cluster if there is one."""
        matrix = np.empty((moments.height, len(self.columns)), np.float32)
        terms = []
        if current_client():
            tasks = timeline.shard_tasks(moments)
            for block_moments, block in flat_map_shards(lambda task: self.blocks(task.charts(self.reads)), tasks):
                rows = block_moments["row"].to_numpy()
                matrix[rows] = block.dense
                terms.append((rows, block.terms))
        else:
            for charts in timeline.charts(moments, self.reads):
                rows = charts.moments["row"].to_numpy().astype(np.int64)
                self._row_writer(charts)(0, matrix, rows)
                terms.append((rows, self._term_reader(charts)(charts.moments)))
        return FeatureRows(matrix, stack_in_order(terms, len(self.terms.terms) if self.terms else 0))

    def _term_reader(self, charts: Charts) -> Callable[[pl.DataFrame], sparse.csr_array]:
        """Find the terms of a shard's notes once, and return a function that gives those of some of its moments."""
        if self.terms is None:
            return lambda moments: sparse.csr_array((moments.height, 0), dtype=np.float32)
        return partial(self.terms.matrix, self.terms.read(charts))

    def _row_writer(self, charts: Charts) -> Callable[[int, Matrix, NDArray[np.int64]], None]:
        """Prepare a shard's events once, and return a function that writes features from them.

        `write_rows(first, out, rows)` fills these `rows` of `out` with consecutive moments, beginning at `first`.
        """
        series = self.history.series(charts)
        notes = self.notes.encode(charts) if self.notes else None
        clocks = self._clocks(charts) if self.clocks else np.empty((charts.moments.height, 0))
        after_history = len(self.history.features)
        after_clocks = after_history + len(self.clocks)

        def write_rows(first: int, out: Matrix, rows: NDArray[np.int64]) -> None:
            def write_part(part: NDArray[np.int64]) -> None:
                moments = charts.moments.slice(first + int(part[0]), len(part))
                self.history.fill(series, moments, out, rows[part])
                if self.notes and notes:
                    self.notes.fill(notes, moments, out, rows[part], after_clocks)

            thread_count = min(pl.thread_pool_size(), 1 + len(rows) // _MOMENTS_PER_THREAD)
            parts = np.array_split(np.arange(len(rows)), thread_count)
            with ThreadPoolExecutor(len(parts)) as threads:
                list(threads.map(write_part, parts))
            out[rows, after_history:after_clocks] = clocks[first : first + len(rows)]

        return write_rows

    def _clocks(self, charts: Charts) -> NDArray[np.float64]:
        """Return the clock features, which are elapsed hours, age and date, with one row per moment."""
        now = pl.col("prediction_time")
        age = years_between(pl.col("birth_date"), now).clip(0, OLDEST_AGE)
        clocks = charts.moments.select(age=age, date=now.dt.epoch("d")).hstack(elapsed_hours(charts))
        return clocks.select(pl.col(self.clocks).cast(pl.Float64)).to_numpy()


def note_dimensions(settings: TabularSettings, moments: int, labels: int, whole_columns: int) -> int | None:
    """Return how many principal components of a note vector to keep, or None to keep it whole.

    PCA loses detail, so it is used only where terms supply that, or where whole vectors would be slow to train on.
    """
    if settings.note_dimensions:
        return None if settings.note_dimensions == "all" else settings.note_dimensions
    cells = moments * whole_columns * max(labels, _FITS_PER_SEARCH)
    return None if cells <= _MAX_WHOLE_NOTE_CELLS and "terms" not in settings.text else _PCA_COMPONENTS


def _note_vectors(settings: TabularSettings, cache: Path | None) -> NoteVectors:
    """Load the encoder. One with a long context was chosen for that, so by default it gets all of it."""
    vectors = NoteVectors.for_settings(settings, cache)
    if settings.chunk_tokens is None and vectors.encoder.context_length > _STANDARD_CONTEXT_TOKENS:
        return NoteVectors(vectors.encoder.with_config(chunk_tokens=vectors.encoder.context_length), cache)
    return vectors
