"""What a chart is known to record of a condition at a moment, for the person who reads its score."""

from datetime import datetime
from pathlib import Path

import polars as pl

from forechart.tasks.redaction.notes import sentences
from forechart.tasks.redaction.rules import Redaction
from forechart.tasks.screening.signs import CODE, NOTE, SCREEN, coded_signs
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_NOTE, NEVER

_SIGN = ["subject_id", "known_at", "withdrawn_at", "sign"]


def redact_and_find_signs(
    rules: Redaction, timeline: Timeline, folder: Path | None, subjects: pl.Series | None
) -> tuple[Timeline, pl.DataFrame]:
    """Return what `rules.apply` does, and each `sign` with its subject and when it was known and withdrawn."""
    descriptions, detector = timeline.descriptions(), rules.sign_detector
    has_own_detector = detector.classifier is rules.classifier

    def find(events: pl.DataFrame, judged: pl.DataFrame) -> pl.DataFrame:
        notes = events.filter(IS_NOTE)
        verdicts = judged if has_own_detector else sentences(notes, detector)
        affirming = notes[verdicts.filter("affirms")["note"].unique()].with_columns(sign=pl.lit(NOTE))
        _, hidden = rules.split_hidden(events.filter(~IS_NOTE), descriptions)
        signs = pl.concat([affirming, coded_signs(hidden, descriptions, detector)])
        return rules.retimed(signs.filter(pl.col("known_at") < NEVER).select(_SIGN).unique())

    return rules.apply_and_find(timeline, folder, subjects, find)


def stands_at(now: datetime | pl.Expr) -> pl.Expr:
    """Select the signs that were known by then and not yet withdrawn. Unlike a model, this sees a stay's own codes."""
    return (pl.col("known_at") <= now) & (pl.col("withdrawn_at") > now).fill_null(True)


def signs_in_words(signs: pl.DataFrame, moments: pl.DataFrame, rules: Redaction) -> pl.Series:
    """Return what each moment's chart records, such as "a disclosure and a positive screen", or null for nothing."""
    names = {NOTE: rules.wording.statement, CODE: "a diagnosis code", SCREEN: "a positive screen"}
    pairs = moments.select("subject_id", "prediction_time").with_row_index("moment").join(signs, on="subject_id")
    known = pairs.filter(stands_at(pl.col("prediction_time"))).group_by("moment").agg(pl.col("sign").unique())
    words = [_listed([name for sign, name in names.items() if sign in own]) for own in known["sign"].to_list()]
    nothing = pl.repeat(None, moments.height, dtype=pl.String, eager=True)
    return nothing.scatter(known["moment"], pl.Series(words, dtype=pl.String))


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
