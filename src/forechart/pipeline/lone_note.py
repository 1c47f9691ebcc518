"""A note that comes with no other data: reading it, and making up the chart in which a model scores it."""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self

import polars as pl

from forechart.errors import InputError
from forechart.models.compatibility.known import bare_code
from forechart.models.compatibility.profile import NOTES, SignalProfile
from forechart.models.model import Model
from forechart.sources.facts import note_codes
from forechart.timeline import Timeline, TimelineWriter
from forechart.timeline.schema import MOMENTS, SUMMARY, conform

BYTE_ORDER_MARK = "\ufeff"
_ADMITTED = datetime(2020, 1, 6, 12)  # any date will do
_MIN_HOURS, _MAX_HOURS = 1, 14 * 24  # a longer wait for a type of note spans several stays
_LIKE_A_FILE_NAME = re.compile(r"[^\n]*\.(txt|text|md|note|rtf|pdf|docx?|csv)|[.~]*/\S+|[a-z]:\\[^\n]+", re.IGNORECASE)
_OTHER_FORMATS = {b"{\\rtf": "RTF", b"%PDF-": "a PDF", b"PK\x03\x04": "a Word document or an archive"}


def note_text(note: str | os.PathLike[str]) -> str:
    """Return a note's text: a string itself, or a file's characters with its line ends as they are."""
    if not isinstance(note, str):
        text = _read(Path(note))
    elif _LIKE_A_FILE_NAME.fullmatch(note) or os.path.isfile(note):  # noqa: PTH113, as Path's fails on a long text
        raise InputError("`note` looks like a file's name, but a string is the note's text.", "Give note=Path(...).")
    else:
        text = note
        _require_plain(text.encode(errors="replace"), "The note")
    if not any(character.isalnum() for character in text):
        raise InputError("The note has no text.", "Check that it is the right one, and that it was saved.")
    return text


def _read(path: Path) -> str:
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file.", "Give a text file that holds one note.")
    content = path.read_bytes()
    _require_plain(content, str(path))
    try:
        text = content.decode("utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as plain text in UTF-8.")
    return text


def _require_plain(content: bytes, name: str) -> None:
    for start, kind in _OTHER_FORMATS.items():
        if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(start):
            raise InputError(f"{name} is {kind}, in which a passage has no offsets.", "Save it as plain text.")


@dataclass(frozen=True)
class Placement:
    """The type and the time that a lone note is given. It is scored at the instant that it is filed."""

    code: str
    stay_type: str | None  # None if the model's moments name no stay
    hours: float  # into the stay
    ends_stay: bool
    in_icu: bool

    @classmethod
    def choose(cls, model: Model, note_type: str | None) -> Self:
        """Place a note where the model met its like: in the usual kind of stay, and at the usual hour."""
        task, known = model.task, _note_types(model)
        if note_type is not None:
            code = _known_code(model, note_type)
        elif not known or (task.labels_are_billing_codes and SUMMARY in known):
            code = SUMMARY
        else:
            code = max(known.values(), key=lambda one: (one.reliance, one.coverage, one.code)).code
        wait = min(max(known[code].wait_hours if code in known else 0, _MIN_HOURS), _MAX_HOURS)
        hours, ends_stay = task.usual_moment(wait, at_discharge=code == SUMMARY)
        stay_type = "inpatient" if "inpatient" in task.stay_types else next(iter(task.stay_types), None)
        return cls(code, stay_type, hours, ends_stay, task.scores_icu_stays)

    def charts(self, texts: Sequence[str]) -> tuple[Timeline, pl.DataFrame]:
        """Return a timeline in which each text is the only note of a subject, and those subjects' moments."""
        now = _ADMITTED + timedelta(hours=self.hours)
        subjects = pl.DataFrame({"subject_id": [str(number) for number in range(len(texts))]})
        subjects = subjects.with_columns(stay_id=pl.col("subject_id") if self.stay_type else None)
        writer = TimelineWriter(None)
        notes = subjects.with_columns(
            time=now, kind=pl.lit(NOTES), code=pl.lit(self.code), text_value=pl.Series(texts, dtype=pl.String)
        )
        writer.add_events("notes", notes)
        if self.stay_type:
            end = now if self.ends_stay else None
            stays = subjects.with_columns(start=_ADMITTED, end=end, stay_type=pl.lit(self.stay_type))
            writer.add_stays("stays", stays)
            if self.in_icu:
                writer.add_icu_stays("stays", stays.with_columns(icu_stay_id=pl.lit("icu")))
        return writer.finish(), conform(subjects.with_columns(prediction_time=now), MOMENTS)

    def __str__(self) -> str:
        read = f'The note is given the type "{bare_code(self.code)}" and is scored with nothing else on the chart'
        if self.stay_type is None:
            return f"{read}."
        when = "at the end of" if self.ends_stay else f"at hour {self.hours:g} of"
        return f"{read}, {when} an {'ICU' if self.in_icu else self.stay_type} stay."


def _note_types(model: Model) -> dict[str, SignalProfile]:
    signals = model.card.profile.signals if model.card.profile else []
    return {signal.code: signal for signal in signals if signal.kind == NOTES}


def _known_code(model: Model, note_type: str) -> str:
    """Return the code of a note type that the user names, as any of the training data's files might have."""
    code: str = note_codes(pl.Series([note_type.removeprefix("NOTE/")]), model.card.data.get("summary_types", ()))[0]
    known = model.expectations.note_types
    if known and code not in known:
        raise InputError(
            f"The model knows no notes of the type '{note_type}'.",
            f"Give one of these as --note-type: {', '.join(sorted(map(bare_code, known)))}.",
        )
    return code
