"""Scores as a worklist: flagged, ranked, explained in words, and perhaps cut to the top few subjects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from forechart.models.model import Model
from forechart.models.reasons import reasons_for
from forechart.pipeline.score_sheet import ScoreSheet, as_frame
from forechart.progress import say, step
from forechart.tasks.moments import as_given
from forechart.tasks.screening.known_signs import signs_in_words
from forechart.timeline import Timeline

CHART_RECORDS = "chart_records"
LEFT_OUT = "left_out_by_top"  # on every row of a cut list, so that it stays with them in any file or table
_MAX_ROWS_ALL_EXPLAINED = 2000
_ROWS_EXPLAINED_IN_BULK = 100
_ROWS_PER_BATCH = 1_000_000
_CELLS = pl.Schema({"moment": pl.UInt32(), "label": pl.UInt32(), "score": pl.Float64(), "probability": pl.Float64()})


def worklist_columns(model: Model, others: Sequence[pl.Series] = (), *, is_top: bool = False) -> pl.Schema:
    return pl.Schema(
        {
            **model.columns,
            "flag": pl.Boolean(),
            "rank": pl.Int64(),
            # The readers of another task's list have no reason to learn who disclosed.
            **({CHART_RECORDS: pl.String()} if model.description.is_sensitive else {}),
            "reasons": pl.String(),
            "unscored_reason": pl.String(),
            **({LEFT_OUT: pl.Int64()} if is_top else {}),
            **{column.name: column.dtype for column in others},
        }
    )


@dataclass(frozen=True)
class Worklist:
    """Some moments to score, and what their rows show beside the scores.

    Its methods pass tables of cells, in which `moment` is a row of `moments` and `label` is a label's number.
    """

    model: Model
    prepared: Timeline
    original: Timeline  # before it was prepared
    moments: pl.DataFrame
    unscored_reasons: pl.Series  # by moment, and null for those to score
    signs: pl.DataFrame | None  # of the condition that the model redacts, whenever they became known
    others: Sequence[pl.Series]  # the other columns of the table of moments
    labels: list[int]
    scratch: Path

    def every_row(self, *, with_reasons: bool) -> Iterator[pl.DataFrame]:
        """Yield a row for each moment and label, in their order. Each label is ranked by itself."""
        sheet, labels = self._score(), len(self.labels)
        is_small = self.unscored_reasons.null_count() * labels <= _MAX_ROWS_ALL_EXPLAINED
        limit = _MAX_ROWS_ALL_EXPLAINED if is_small else _ROWS_EXPLAINED_IN_BULK
        highest = pl.DataFrame(schema=_CELLS)
        for place in range(labels):
            ranked = self._ranked(self._scored_cells(sheet, place))
            sheet.of_label(place)["rank"][ranked["moment"].to_numpy()] = np.arange(1, ranked.height + 1)
            highest = self._ranked(pl.concat([highest, ranked.head(limit)])).head(limit if with_reasons else 0)
        explained = self._explained(highest).select("moment", "label", "reasons")
        if with_reasons and not is_small:
            say(f"Reasons are given for the {limit} rows of highest probability. With --top, every row has them.")

        moments_per_batch = max(1, _ROWS_PER_BATCH // labels)
        for first in range(0, self.moments.height, moments_per_batch):
            stop = min(first + moments_per_batch, self.moments.height)
            cells = as_frame(sheet.read(first, stop)).with_columns(
                moment=np.repeat(np.arange(first, stop, dtype=np.uint32), labels),
                label=np.tile(np.array(self.labels, np.uint32), stop - first),
            )
            yield self._rows(cells.join(explained, on=["moment", "label"], how="left", maintain_order="left"))

    def top(self, count: int, *, with_unscored: bool) -> pl.DataFrame:
        """Return the subjects of highest probability in order, each once, with their highest moment and label.

        With `with_unscored`, the subjects who have no score follow them.
        """
        sheet, best = self._score(), pl.DataFrame(schema=_CELLS)
        for place in range(len(self.labels)):
            ranked = self._ranked(pl.concat([best, self._scored_cells(sheet, place)]))
            best = ranked.filter(self.moments["subject_id"][ranked["moment"]].is_first_distinct()).head(count)
        rows = self._rows(self._explained(best.with_row_index("rank", 1)))
        if with_unscored:
            rows = pl.concat([rows, self._unscored_subjects()])
        scored = as_given(self.moments).filter(self.unscored_reasons.is_null()).n_unique() * len(self.labels)
        rows = rows.with_columns(pl.lit(scored - best.height, pl.Int64).alias(LEFT_OUT))
        return rows[list(worklist_columns(self.model, self.others, is_top=True))]

    def _unscored_subjects(self) -> pl.DataFrame:
        """Return a row for each subject who has no scored moment, and for each moment that names no subject."""
        subjects = self.moments["subject_id"]
        is_scored = subjects.is_in(subjects.filter(self.unscored_reasons.is_null()).implode())
        numbers = (subjects.is_null() | (subjects.is_first_distinct() & ~is_scored)).arg_true()
        cells = pl.DataFrame({"moment": numbers}).with_columns(
            label=self.labels[0], score=np.nan, probability=np.nan, rank=0, reasons=None
        )
        rows = self._rows(cells)
        if len(self.labels) == 1:
            return rows
        of_labels = [name for name in ("label", "description") if name in self.model.columns]
        return rows.with_columns(pl.lit(None, pl.String).alias(name) for name in of_labels)

    @cached_property
    def chart_records(self) -> pl.Series:
        """What each moment's chart records of the condition, by the time that its row shows, or null."""
        if self.signs is None or self.model.task.rules is None:
            return pl.repeat(None, self.moments.height, dtype=pl.String, eager=True)
        return signs_in_words(self.signs, as_given(self.moments), self.model.task.rules)

    def _score(self) -> ScoreSheet:
        sheet = ScoreSheet(self.scratch / "scores", len(self.labels), self.moments.height)
        numbers = self.unscored_reasons.is_null().arg_true().to_numpy()
        with step("Scoring", len(numbers)) as advance:
            for batch in self.model.batches(self.prepared, self.moments[numbers]):
                rows, scores, probabilities = (
                    batch[name].to_numpy().reshape(-1, len(self.model.card.labels))
                    for name in ("row", "score", "probability")
                )
                sheet.write(numbers[rows[:, 0]], scores[:, self.labels], probabilities[:, self.labels])
                advance(len(rows))
        return sheet

    def _scored_cells(self, sheet: ScoreSheet, place: int) -> pl.DataFrame:
        cells = as_frame(sheet.of_label(place)).with_row_index("moment").filter(pl.col("score").is_not_nan())
        return cells.with_columns(label=pl.lit(self.labels[place], pl.UInt32)).select(*_CELLS)

    def _ranked(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Sort cells by probability and score, the highest first, and any ties by subject, time and label."""
        keys = ["probability", "score", pl.lit(self._tie_order[cells["moment"]]), "label"]
        return cells.sort(keys, descending=[True, True, False, False])

    @cached_property
    def _tie_order(self) -> pl.Series:
        """Each moment's place by subject and time, so that no rank depends on the order of the user's table."""
        order = pl.arg_sort_by("subject_id", "prediction_time", "stay_id", "cutoff", maintain_order=True)
        return as_given(self.moments).select(order).to_series().arg_sort()

    def _explained(self, cells: pl.DataFrame) -> pl.DataFrame:
        if cells.is_empty():
            return cells.with_columns(reasons=pl.lit(None, pl.String))
        with step("Finding reasons"):
            reasons = reasons_for(
                self.model, self.prepared, self.original, self.moments, cells.select("moment", "label")
            )
        return cells.with_columns(reasons=reasons)

    def _rows(self, cells: pl.DataFrame) -> pl.DataFrame:
        numbers, threshold = cells["moment"], self.model.card.calibration.threshold
        predictions = self.model.as_predictions(
            as_given(self.moments[numbers]), *(cells[name].to_numpy() for name in ("label", "score", "probability"))
        )
        rows = predictions.with_columns(
            self.chart_records[numbers].alias(CHART_RECORDS),
            flag=pl.col("probability") >= pl.lit(threshold, pl.Float64),
            rank=cells["rank"].cast(pl.Int64).replace(0, None),
            reasons=cells["reasons"].cast(pl.String),
            unscored_reason=self.unscored_reasons[numbers],
        )
        return rows.select(*worklist_columns(self.model)).hstack([column[numbers] for column in self.others])
