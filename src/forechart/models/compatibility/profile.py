"""The record of a model's training data, which is part of its card."""

from typing import Literal

from pydantic import BaseModel

# Reliance is how far a model's logits move without an input: their mean squared change over their variance.
NOTICEABLE_RELIANCE = 0.01
NOTES = "note"


class WordingProfile(BaseModel, frozen=True):
    """What the text of the training notes, or of one type of them, was like."""

    familiar: float  # the mean fraction of a note's words that are in `DataProfile.note_words`
    is_english: bool
    is_varied: bool  # false if a few stock texts made up many of the notes


class InputProfile(BaseModel, frozen=True):
    """How usual an input was in training, and how much the model relies on it."""

    kind: str
    reliance: float
    coverage: float  # at least this fraction of subjects had it
    wait_hours: float = 0.0  # how far into a record it typically first appeared
    awaits: Literal["an ended stay", "discharge"] | None = None  # as billing codes and discharge summaries do
    had_stopped: bool = False  # partway through the training data, so that the same in new data is no fault
    wording: WordingProfile | None = None  # of notes that the model relies on


class KindProfile(InputProfile, frozen=True):
    """A kind of event, or all notes."""

    recognised: float = 1.0  # the fraction of a subject's signals of this kind that the model knows
    signals_per_subject: float = 1.0  # known ones, among the subjects who had the kind
    reliance_on_minor_signals: float = 0.0  # on all those together that have no profile of their own
    names_matter: bool = True  # false if the scores stay the same under other codes or note types

    @property
    def key(self) -> str:
        return f"kind: {self.kind}"


class SignalProfile(InputProfile, frozen=True):
    """A note type, or a signal that the model relies on."""

    key: str
    code: str
    unit: str | None = None
    had_other_units: bool = False  # often, but in too few subjects for those to be named
    values: tuple[float, float, float] | None = None  # the 10th, 50th and 90th percentile of subjects' medians


class DataProfile(BaseModel, frozen=True):
    """What the training split had. It names only what more than `suppress_up_to` subjects share, and counts nothing."""

    suppress_up_to: int
    kinds: list[KindProfile] = []
    signals: list[SignalProfile] = []
    note_words: list[str] = []  # the commonest, in alphabetical order; empty unless the model relies on notes
    systems: list[str] = []
    unused_spellings: list[str] = []  # signals that resemble one of the model's, but that it did not use then either
    is_measured: bool = True  # false where it is assumed from the vocabulary of a model that has no record
