"""One subject's real chart, marked with what a model does not read and with any record of its condition."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.codes.icd import describe_with_fallback
from forechart.features.wording import clinical_name
from forechart.models.estimator import HasReach
from forechart.models.model import Model
from forechart.models.scoring import events_read_by
from forechart.study.section import duration
from forechart.tasks.redaction.marking import MarkedNote, mark_notes
from forechart.tasks.redaction.notes import LEFT_OUT_RULE
from forechart.tasks.redaction.rules import Redaction
from forechart.tasks.screening.known_signs import stands_at
from forechart.tasks.screening.signs import NOTE, coded_signs
from forechart.timeline import Timeline
from forechart.timeline.ledger import Ledger
from forechart.timeline.schema import IS_NOTE, NEVER
from forechart.timeline.visibility import open_charts

# `start` and `stop` are characters of a note. `sign` is null for what is withheld but is no sign of the condition.
_FLAGS = pl.Schema({"fact": pl.UInt32(), "start": pl.Int64(), "stop": pl.Int64(), "sign": pl.String()})
_USUAL_LOOKBACK = "24h"
FACT_OF_EVENT = pl.col("table").cast(pl.UInt32, strict=False)  # of an event of `MarkedChart.prepared`


@dataclass(frozen=True)
class MarkedChart:
    """A subject's facts, in the order in which they became known. No fact's marks depend on a later fact."""

    timeline: Timeline
    facts: pl.DataFrame  # the events, each with its number in `fact`, its `name`, and whether it `is_read`
    notes: dict[int, MarkedNote]  # by fact; empty if the model redacts nothing
    flags: pl.DataFrame  # the signs of the condition, and what else is withheld because it may bear on it
    prepared: Timeline  # in which each event, however it was derived, names its fact
    lookback: timedelta  # how far before a stay the model reads all of the chart

    @classmethod
    def of(cls, model: Model, timeline: Timeline, subjects: pl.Series) -> Self:
        facts = timeline.select(pl.col("known_at") < NEVER, subjects=subjects).with_row_index("fact")
        # No model reads `table`, and every step of preparation keeps it.
        numbered = facts.with_columns(table=pl.col("fact").cast(pl.String)).drop("fact")
        own = timeline.subjects.filter(pl.col("subject_id").is_in(subjects.implode())).with_columns(shard=0)
        prepared = model.prepare(replace(timeline, shards=(numbered.lazy(),), subjects=own, ledger=Ledger()))
        kept, read = (
            prepared.select(*conditions).select(FACT_OF_EVENT).to_series().drop_nulls().implode()
            for conditions in ([], [events_read_by(model.estimator)])
        )
        descriptions = prepared.descriptions()
        facts = facts.with_columns(
            name=_names(facts, descriptions).replace(_names_of_screens(model.task.rules)),
            is_kept=pl.col("fact").is_in(kept),
            is_read=pl.col("fact").is_in(read),
        )
        notes, flags = (
            _mark(facts, model.task.rules, descriptions) if model.task.rules else ({}, pl.DataFrame(schema=_FLAGS))
        )
        reaches = model.estimator.reaches() if isinstance(model.estimator, HasReach) else []
        lookback = max((duration(reach.lookback) for reach in reaches), default=duration(_USUAL_LOOKBACK))
        return cls(timeline, facts, notes, flags, prepared, lookback)

    @property
    def signs(self) -> pl.DataFrame:
        """The facts that record the condition."""
        return self.facts.join(self.flags.drop_nulls("sign"), on="fact", how="semi", maintain_order="left")

    def at(self, moments: pl.DataFrame) -> tuple[pl.DataFrame, NDArray[np.bool_]]:
        """Return the moments with what was known of their stay and subject, and which facts each of them shows."""
        (task,) = self.timeline.shard_tasks(moments)
        charts = open_charts(self.facts, task.stays, task.moments)
        views, facts = charts.moments.sort("row"), charts.events["fact"].to_numpy()
        is_shown, signs = np.zeros((views.height, self.facts.height), bool), self.signs
        for row, first, stop, now in views.select("row", "first", "stop", "prediction_time").iter_rows():
            is_shown[row, facts[first:stop]] = True
            # A stay's own billing codes are kept from its moments, but a sign never is.
            is_shown[row, signs.filter(stands_at(now))["fact"].to_numpy()] = True
        people = self.timeline.subjects.select("subject_id", "sex", "sex_known_at")
        views = views.join(people, on="subject_id", how="left", maintain_order="left")
        is_sex_known = (pl.col("sex_known_at") <= pl.col("prediction_time")).fill_null(True)
        return views.with_columns(sex=pl.when(is_sex_known).then("sex")), is_shown


def _names(facts: pl.DataFrame, descriptions: dict[str, str]) -> pl.Series:
    """Name each fact from the dictionaries, or else by its own row's wording."""
    known = describe_with_fallback(facts["code"].unique(), descriptions)
    wordings = facts.select("code", "description")
    names = {
        (code, own): clinical_name(code, {code: own} if own and code not in known else known)
        for code, own in wordings.unique().iter_rows()
    }
    return pl.Series([names[wording] for wording in wordings.iter_rows()], dtype=pl.String)


def _names_of_screens(rules: Redaction | None) -> dict[str, str]:
    """Name the codes of the condition's screens, for data that has no dictionary."""
    return {
        f"{system}/{code}": f"{screen.name} ({system} {code})"
        for screen in (rules.condition.screens if rules else ())
        for system, codes in screen.codes.items()
        for code in codes
    }


def _mark(
    facts: pl.DataFrame, rules: Redaction, descriptions: dict[str, str]
) -> tuple[dict[int, MarkedNote], pl.DataFrame]:
    """Return the notes as the rules divide them, and the flags."""
    notes, detector = facts.filter(IS_NOTE), rules.sign_detector
    marked = mark_notes(notes, rules.detector)
    judged = marked if detector.classifier is rules.classifier else mark_notes(notes, detector)
    rows: list[tuple[int, int | None, int | None, str | None]] = []
    for fact, note, verdicts in zip(notes["fact"], marked, judged, strict=True):
        if signs := verdicts.spans(lambda sentence: sentence.affirms):
            rows += [(fact, start, stop, NOTE) for start, stop in signs]
        elif any(sentence.rule == LEFT_OUT_RULE for sentence in note.sentences):
            rows.append((fact, None, None, None))
        else:
            rows += [(fact, start, stop, None) for start, stop in note.spans(lambda sentence: sentence.mentions)]
    hidden = facts.filter(~IS_NOTE, ~pl.col("is_kept"), pl.col("kind") != "address")
    signs_by_fact = dict(coded_signs(hidden, descriptions, detector).select("fact", "sign").iter_rows())
    is_flagged = pl.col("time").is_not_null() | pl.col("fact").is_in(list(signs_by_fact))
    rows += [(fact, None, None, signs_by_fact.get(fact)) for fact in hidden.filter(is_flagged)["fact"]]
    flags = pl.DataFrame(rows, _FLAGS, orient="row").sort("fact", maintain_order=True)
    return dict(zip(notes["fact"], marked, strict=True)), flags
