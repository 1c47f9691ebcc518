"""Where redaction removes text from a note, so that a page or a quotation can show it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.tasks.redaction.detector import Detector
from forechart.tasks.redaction.notes import BOILERPLATE_RULE, sentence_offsets, sentences


class Cut(NamedTuple):
    offset: int  # in the redacted text, of the sentence that follows
    is_boilerplate: bool


class Sentence(NamedTuple):
    start: int  # this and `stop` are characters of the note as it was written
    stop: int
    rule: str | None  # that removes it
    affirms: bool
    mentions: bool


@dataclass(frozen=True)
class MarkedNote:
    """A note's sentences, and where in the note each character lies that a model reads, white space apart."""

    sentences: list[Sentence]
    kept_offsets: NDArray[np.int64]
    redacted: str

    def span_as_written(self, start: int, stop: int) -> tuple[int, int]:
        """Return where in the note a passage of its redacted text lies."""
        first, last = np.searchsorted(self._offsets_in_redacted, [start, stop])
        return int(self.kept_offsets[first]), int(self.kept_offsets[last - 1]) + 1

    def shifted(self, characters: int) -> "MarkedNote":
        """Return the marks of the same note with this much white space before it."""
        moved = [one._replace(start=one.start + characters, stop=one.stop + characters) for one in self.sentences]
        return MarkedNote(moved, self.kept_offsets + characters, self.redacted)

    @property
    def removed_spans(self) -> list[list[int]]:
        """The start and stop of each run of sentences that redaction removes."""
        return self.spans(lambda sentence: bool(sentence.rule))

    def spans(self, is_wanted: Callable[[Sentence], bool]) -> list[list[int]]:
        """Return the start and stop of each run of wanted sentences."""
        runs = (list(run) for wanted, run in groupby(self.sentences, is_wanted) if wanted)
        return [[run[0].start, run[-1].stop] for run in runs]

    @cached_property
    def _offsets_in_redacted(self) -> NDArray[np.intp]:
        return np.flatnonzero([not character.isspace() for character in self.redacted])


def mark_notes(notes: pl.DataFrame, detector: Detector) -> list[MarkedNote]:
    """Find each note's sentences in its text, with the verdicts on them."""
    by_note, marked = _sentences_by_note(notes, detector), []
    for number, text in enumerate(notes["text_value"].fill_null("")):
        rows = by_note[number]
        located = list(zip(sentence_offsets(text, [row[0] for row in rows]), rows, strict=True))
        found = [
            Sentence(own[0], own[-1] + 1, rule, *map(bool, verdicts)) for own, (_, rule, *verdicts) in located if own
        ]
        kept = [offset for own, (_, rule, *_) in located if rule is None for offset in own]
        marked.append(MarkedNote(found, np.array(kept, np.int64), _redacted(rows)))
    return marked


def find_cuts(notes: pl.DataFrame, detector: Detector) -> dict[tuple[str, datetime, str], list[Cut]]:
    """Return the cuts in each note, by its subject, its time and its redacted text."""
    by_note, found = _sentences_by_note(notes, detector), {}
    for number, (subject, time) in enumerate(notes.select("subject_id", "time").iter_rows()):
        offset, is_boilerplate_at = 0, dict[int, bool]()
        for text, rule, *_ in by_note[number]:
            if rule is None:
                offset += len(text) + 1
            else:
                is_boilerplate_at[offset] = is_boilerplate_at.get(offset, True) and rule == BOILERPLATE_RULE
        found[subject, time, _redacted(by_note[number])] = [Cut(*cut) for cut in is_boilerplate_at.items()]
    return found


_Judged = tuple[str, str | None, bool, bool]  # a sentence's text, the rule that removes it, `affirms` and `mentions`


def _sentences_by_note(notes: pl.DataFrame, detector: Detector) -> dict[int, list[_Judged]]:
    by_note = defaultdict(list)
    for row in sentences(notes, detector).select("note", "text", "rule", "affirms", "mentions").iter_rows():
        by_note[row[0]].append(row[1:])
    return by_note


def _redacted(judged: list[_Judged]) -> str:
    return " ".join(text for text, rule, *_ in judged if rule is None)
