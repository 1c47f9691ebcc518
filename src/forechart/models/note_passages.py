"""The passages of one note, with their offsets, and how much each adds to a label's logit."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

_BREAK = re.compile(
    r"(?<!\b(?:dr|mr|ms|pt|vs))(?<!\bmrs)(?<!\b[a-z\d])[.!?;]+[\"')\u201d]?(?=\s)"  # not "Dr.", "E. coli" or "1."
    r"|(?<=\d[.,/]\d)[.!?;](?=\s)"  # but "38.5."
    r"|[\u3002\uff01\u0964]"  # the full stops of Chinese, Japanese and Hindi
    r"|(?P<line>\r\n?|\n)",
    re.IGNORECASE,
)
_WORD = re.compile(r"\S+")
_STARTS_IN_LOWER_CASE = re.compile(r"[ \t]*[a-z]")
_MIN_WRAPPED_LINE_LENGTH = 50
_MAX_WORDS = 60  # a longer run has no stops, and is cut into pieces
_MIN_PULL = 1e-9  # so that a share is divided even if no passage pulls its way


@dataclass(frozen=True)
class NotePassages:
    """A note's sentences. They do not overlap, and together they hold all that a model reads of the note."""

    spans: NDArray[np.int64]  # the start and end of each in the note as it was given
    read_spans: NDArray[np.int64]  # and in the text that the model reads

    @classmethod
    def of(cls, given: str, read: str, offsets: list[int]) -> "NotePassages":
        """Divide a note. `offsets` says where in `given` each character of `read` lies, white space apart."""
        in_given = np.array(offsets, np.int64)
        in_read = np.array(visible_offsets(read), np.int64)
        sentence = np.searchsorted(sentence_ends(given), in_given, "right")
        follows_a_cut = np.diff(np.searchsorted(visible_offsets(given), in_given), prepend=-1) > 1
        firsts = np.flatnonzero((np.diff(sentence, prepend=-1) > 0) | follows_a_cut)
        lasts = np.append(firsts[1:], len(in_given)) - 1
        return cls(*(np.column_stack([places[firsts], places[lasts] + 1]) for places in (in_given, in_read)))

    def shares(self, evidence: pl.DataFrame, logits_alone: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each passage's part of the note's `evidence` for one label.

        An encoder's share belongs to a chunk or to the whole note. It is divided among the passages there by how far
        each one, scored as a note by itself, lies from the median passage in the share's direction.
        """
        pulls = logits_alone - np.median(logits_alone)
        starts, stops = self.read_spans.T
        shares = np.zeros(len(starts))
        for share, start, stop in evidence.select("share", "start", "stop").iter_rows():
            overlaps = np.ones(len(starts), bool) if start is None else (starts < stop) & (stops > start)
            weights = (pulls[overlaps] * np.sign(share)).clip(_MIN_PULL)
            shares[overlaps] += share * weights / weights.sum()
        return shares


def visible_offsets(text: str) -> list[int]:
    """Return the offset of each character that is not white space."""
    return [offset for offset, character in enumerate(text) if not character.isspace()]


def sentence_ends(text: str) -> list[int]:
    """Return the offset after each sentence. A line break ends one, unless the line looks wrapped."""
    ends, line_start = [0], 0
    for found in _BREAK.finditer(text):
        is_wrapped = False
        if found["line"]:
            is_long = found.start() - line_start >= _MIN_WRAPPED_LINE_LENGTH
            is_wrapped, line_start = is_long and bool(_STARTS_IN_LOWER_CASE.match(text, found.end())), found.end()
        if not is_wrapped:
            ends.append(found.end())
    cuts = [
        word.start()
        for start, end in zip(ends, [*ends[1:], len(text)], strict=True)
        for word in list(_WORD.finditer(text, start, end))[_MAX_WORDS::_MAX_WORDS]
    ]
    return sorted(ends + cuts)
