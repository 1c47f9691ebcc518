"""How much of some new data a model recognises. Scoring passes over unknown codes, so the user is told."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from forechart.errors import InputError
from forechart.features.signals import SIGNAL
from forechart.models.model import Model
from forechart.timeline import Timeline
from forechart.timeline.schema import EVENTS, IS_NOTE

_MIN_RECOGNISED_FRACTION = 0.05
_WELL_RECOGNISED_FRACTION = 0.5
_MIN_EVENTS_TO_JUDGE = 10
# Every format gives visits and demographics alike, so they prove nothing about the rest.
_HAS_LOCAL_CODE = ~pl.col("kind").is_in(["note", "visit", "demographic", "address", "group", "site", "area"])


@dataclass(frozen=True)
class Recognition:
    inputs: tuple[str, ...]  # the model's
    events: int
    recognised: int
    notes: int

    def __add__(self, other: Self) -> "Recognition":
        return Recognition(
            self.inputs, self.events + other.events, self.recognised + other.recognised, self.notes + other.notes
        )

    @property
    def is_next_to_none(self) -> bool:
        return self.events >= _MIN_EVENTS_TO_JUDGE and self.recognised < _MIN_RECOGNISED_FRACTION * self.events

    @property
    def is_poor(self) -> bool:
        return self.recognised < _WELL_RECOGNISED_FRACTION * self.events

    @property
    def is_empty(self) -> bool:
        """Whether the model reads events or notes, and the charts hold none of either."""
        return bool({"events", "notes"} & set(self.inputs)) and not self.events and not self.notes

    def require(self) -> str:
        """Return a sentence for the user, or refuse data of which the model recognises next to nothing."""
        parts = []
        if "events" in self.inputs:
            fraction = self.recognised / max(1, self.events)
            parts.append(f"recognises {self.recognised:,} of {self.events:,} events ({fraction:.0%})")
        if "notes" in self.inputs:
            parts.append(f"reads {self.notes:,} notes")
        sentence = f"The model {' and '.join(parts) or 'reads no events or notes'}."
        if self.is_next_to_none:
            raise InputError(
                sentence, "Its scores would mean nothing. Use the codes and units of its training data, or train anew."
            )
        return sentence


def is_recognised(model: Model) -> pl.Expr:
    return SIGNAL.is_in([signal.key for signal in model.vocabulary])


def count_recognised(model: Model, events: pl.DataFrame) -> Recognition:
    """Count the events of the kinds that the model reads, and those of them that it met in training."""
    kinds = {signal.kind for signal in model.vocabulary} if "events" in model.card.inputs else set()
    judged = events.filter(_HAS_LOCAL_CODE, pl.col("kind").is_in(list(kinds)))
    if model.task.labels_are_billing_codes:  # most of those are outcomes, and not inputs
        judged = judged.filter(pl.col("billed_with").is_null())
    recognised = judged.filter(is_recognised(model))
    return Recognition(tuple(model.card.inputs), judged.height, recognised.height, events.filter(IS_NOTE).height)


def recognition(model: Model, prepared: Timeline, moments: pl.DataFrame) -> Recognition:
    """Count over the charts of the subjects who are to be scored."""
    shards = prepared.events(subjects=moments["subject_id"].unique())
    nothing = count_recognised(model, pl.DataFrame(schema=EVENTS))
    return sum((count_recognised(model, events) for events in shards), nothing)
