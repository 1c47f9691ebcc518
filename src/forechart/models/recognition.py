"""How much of some new data a model recognises. Scoring passes over unknown codes, so this is said aloud."""

from dataclasses import dataclass

import polars as pl

from forechart.errors import InputError
from forechart.features.signals import IS_NOTE, SIGNAL
from forechart.models.model import Model
from forechart.timeline import Timeline

LEAST_SHARE = 0.05
_FEWEST_TO_JUDGE = 10
# Every format gives visits and demographics alike, so they prove nothing about the rest.
_OWN_CODES = ~pl.col("kind").is_in(["note", "visit", "demographic", "address", "group", "site", "area"])


@dataclass(frozen=True)
class Recognition:
    events: int | None  # none for an input that the model does not read
    known: int
    notes: int | None

    @property
    def is_next_to_none(self) -> bool:
        return self.events is not None and self.events >= _FEWEST_TO_JUDGE and self.known < LEAST_SHARE * self.events

    def require(self) -> str:
        """A sentence for the user, or a refusal."""
        parts = []
        if self.events is not None:
            parts.append(
                f"recognises {self.known:,} of {self.events:,} events ({self.known / max(1, self.events):.0%})"
            )
        if self.notes is not None:
            parts.append(f"reads {self.notes:,} notes")
        sentence = f"The model {' and '.join(parts) or 'reads no events or notes'}."
        if self.is_next_to_none:
            raise InputError(
                sentence,
                "Its scores would mean nothing. Use the codes and units of its training data, or train anew.",
            )
        return sentence


def recognition(model: Model, prepared: Timeline, moments: pl.DataFrame) -> Recognition:
    """Over the kinds of event that the model reads, in the charts of the subjects to be scored."""
    kinds = pl.col("kind").is_in(list({signal.kind for signal in model.scorer.signals}))
    is_known = SIGNAL.is_in([signal.key for signal in model.scorer.signals])
    events = known = notes = 0
    for shard in prepared.events(subjects=moments["subject_id"].unique()):
        own = shard.filter(_OWN_CODES, kinds, pl.col("billed_with").is_null() | (model.card.task != "stay_codes"))
        events, known = events + own.height, known + own.filter(is_known).height
        notes += shard.filter(IS_NOTE).height
    inputs = model.card.inputs
    return Recognition(events if "events" in inputs else None, known, notes if "notes" in inputs else None)
