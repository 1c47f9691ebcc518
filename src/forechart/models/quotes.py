"""The words that a piece of evidence quotes from its note: whole sentences, with a mark wherever text was cut."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl

from forechart.models.estimator import Estimator, Explains
from forechart.models.note_passages import sentence_ends
from forechart.models.scoring import checked_scores
from forechart.notes.vectors import NotEncoded
from forechart.tasks.redaction.marking import Cut, find_cuts
from forechart.tasks.redaction.rules import Redaction
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import IS_NOTE

IS_QUOTE = (pl.col("modality") == "notes") & pl.col("event").is_not_null()
CUT_MARK = "[…]"
_MAX_QUOTE_CHARACTERS = 240  # a longer passage is narrowed to one sentence
_NARROWED_PER_DIRECTION = 9  # per moment and label, since narrowing may mean encoding each sentence
_SENTENCE_STOPS = tuple(".!?;:\"')\u201d\u3002\uff01\u0964\r\n")

Span = tuple[int, int]


def with_quotes(evidence: pl.DataFrame, charts: Charts, estimator: Estimator, label_count: int) -> pl.DataFrame:
    """Set `start`, `stop` and `detail` to the sentences that each piece of evidence from a note quotes.

    `evidence` is ranked and dated. Where no passage of a note stands out, its `detail` is empty.
    """
    rank = pl.col("share").abs().rank("ordinal", descending=True).over("row", "label", pl.col("share") > 0)
    evidence = evidence.with_columns(is_strong=rank <= _NARROWED_PER_DIRECTION).with_row_index("number")
    rows = evidence.filter(IS_QUOTE).select("number", "event", "detail", "start", "stop", "label", "share", "is_strong")
    notes = _Notes(charts, estimator, label_count)
    quoted: list[tuple[int, int | None, int | None, str]] = []
    for number, event, detail, start, stop, label, share, is_strong in rows.iter_rows():
        sentences = notes.sentences(event, detail, start, stop)
        if is_strong and len(sentences) > 1 and sentences[-1][1] - sentences[0][0] > _MAX_QUOTE_CHARACTERS:
            scores = notes.scores_alone(event, sentences)[:, label]
            sentences = (sentences[int((scores * np.sign(share)).argmax())],) if np.ptp(scores) else ()
        if sentences:
            start, stop = sentences[0][0], sentences[-1][1]
            quoted.append((number, start, stop, quote(notes.text(event), start, stop)))
        else:
            quoted.append((number, None, None, ""))
    changes = pl.DataFrame(quoted, evidence.select("number", "start", "stop", "detail").schema, orient="row")
    return evidence.update(changes, on="number", include_nulls=True).drop("number", "is_strong")


class _Notes:
    """The sentences of some charts' notes. Its methods are cached, since many moments quote one passage."""

    def __init__(self, charts: Charts, estimator: Estimator, label_count: int) -> None:
        self._charts, self._estimator, self._label_count = charts, estimator, label_count
        self.text = cache(charts.events["text_value"].__getitem__)
        self._ends = cache(lambda event: sorted({*sentence_ends(self.text(event)), len(self.text(event))}))
        self.sentences, self.scores_alone = cache(self._sentences), cache(self._scores_alone)

    def _sentences(self, event: int, detail: str | None, start: int | None, stop: int | None) -> tuple[Span, ...]:
        """Return the sentences that a passage touches. With no `start`, the passage is found by its `detail`."""
        text, ends = self.text(event), self._ends(event)
        if start is None or stop is None:
            if not detail or detail not in text:
                return ()
            start = text.index(detail)
            stop = start + len(detail)
        start, stop = _stripped(text, start, stop)
        spans = (
            _stripped(text, *span)
            for span in pairwise(ends[bisect_right(ends, start) - 1 : bisect_left(ends, stop) + 1])
        )
        return tuple(span for span in spans if span[0] < span[1])

    def _scores_alone(self, event: int, sentences: tuple[Span, ...]) -> np.ndarray:
        """Score each sentence as the only fact on a chart, at the time that its note became known."""
        count, note = len(sentences), self._charts.events[event]
        numbers = np.arange(count, dtype=np.uint32)
        texts = pl.Series([self.text(event)[start:stop] for start, stop in sentences])
        events = note[[0] * count].with_columns(chart=numbers, text_value=texts)
        moments = self._charts.moments.clear(count).with_columns(
            subject_id=events["subject_id"],
            prediction_time=events["known_at"],
            chart=numbers,
            row=numbers,
            first=numbers.astype(np.int64),
            stop=numbers.astype(np.int64) + 1,
        )
        try:
            return checked_scores(self._estimator, Charts(events, moments), self._label_count)
        except Exception as error:  # the user's own model may need more of a chart than one sentence
            if isinstance(self._estimator, Explains) or isinstance(error, NotEncoded):
                raise
            return np.zeros((count, self._label_count))


def _stripped(text: str, start: int, stop: int) -> Span:
    passage = text[start:stop]
    start += len(passage) - len(passage.lstrip())
    return start, start + len(passage.strip())


def quote(text: str, start: int, stop: int, cuts: Sequence[Cut] = ()) -> str:
    """Return a passage, with a mark at each cut in or beside it, and an ellipsis where it splits a sentence."""
    inner = [cut.offset for cut in cuts if start < cut.offset < stop]
    beside = {cut.offset for cut in cuts if not cut.is_boilerplate}
    words = f" {CUT_MARK} ".join(text[first:last].strip() for first, last in pairwise([start, *inner, stop]))
    if start in beside:
        words = f"{CUT_MARK} {words}"
    elif (before := text[:start].rstrip(" \t")) and not before.endswith(_SENTENCE_STOPS):
        words = f"…{words}"
    if stop + 1 in beside:  # a space follows each sentence that is kept
        return f"{words} {CUT_MARK}"
    after = text[stop:].lstrip(" \t")
    return f"{words}…" if after[:1] not in "\r\n" and not words.endswith(_SENTENCE_STOPS) else words


def with_cuts_marked(evidence: pl.DataFrame, rules: Redaction | None, original: Timeline | None) -> pl.DataFrame:
    """Mark in each quotation where redaction removed text. `original` is the timeline before it was prepared.

    The evidence has each note's `subject_id` and `time`, and in `note` its text as the model read it.
    """
    has_quote = IS_QUOTE & pl.col("start").is_not_null()
    quoted = evidence.with_row_index("number").filter(has_quote)
    if rules is None or original is None or quoted.is_empty():
        return evidence
    notes = original.select(IS_NOTE, subjects=quoted["subject_id"].unique())
    cuts = find_cuts(notes.join(quoted, on=["subject_id", "time"], how="semi", nulls_equal=True), rules.detector)
    rows = quoted.select("subject_id", "time", "note", "start", "stop").iter_rows()
    details = [
        quote(note, start, stop, cuts.get((subject, time, note), ())) for subject, time, note, start, stop in rows
    ]
    return evidence.with_columns(evidence["detail"].clone().scatter(quoted["number"], details))
