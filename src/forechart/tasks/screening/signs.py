"""The signs of a condition in a chart: case codes, positive screens, and notes that affirm it."""

from collections.abc import Mapping
from functools import partial

import polars as pl

from forechart.cluster import map_shards
from forechart.codes.systems import ICD_DIAGNOSES, ICD_SYSTEMS, STANDARD_SYSTEMS, system_of, undotted, value_of
from forechart.errors import StudyError
from forechart.tasks.redaction.code_sets import could_match, shortest_icd_pattern
from forechart.tasks.redaction.condition import Condition
from forechart.tasks.redaction.detector import Detector
from forechart.tasks.redaction.events import IS_ON_A_SCALE, codes_on_a_scale, positive_screens, split_hidden
from forechart.tasks.redaction.notes import sentences
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_NOTE, IS_STANDING, STAY_KEY

CODE, SCREEN, NOTE = "case code", "positive screen", "note that affirms it"
_MAX_PLAUSIBLE_FRACTION = 0.2  # the message calls this "a fifth"
_MIN_CODES_TO_JUDGE_LENGTH = 20  # a few diagnoses may all be short by chance, as I10 is


def recorded_signs(timeline: Timeline, detector: Detector) -> pl.DataFrame:
    """Return the subject, the stay and the time of each `sign`. That is when it happened, not when it was billed."""
    signs_in = partial(_signs_in, timeline.descriptions(), detector, codes_on_a_scale(timeline))
    return pl.concat(map_shards(signs_in, timeline.shards))


def _signs_in(
    descriptions: Mapping[str, str], detector: Detector, on_a_scale: pl.Series, shard: pl.LazyFrame
) -> pl.DataFrame:
    events = shard.filter(IS_STANDING).collect()
    notes = events.filter(IS_NOTE)
    _, hidden = split_hidden(events.filter(~IS_NOTE), descriptions, detector)
    is_case_code = detector.condition.is_case_code()
    signs = {
        CODE: hidden.filter(is_case_code),
        SCREEN: positive_screens(hidden.filter(~is_case_code), descriptions, detector, on_a_scale),
        # Notes of the types that are left out count too.
        NOTE: notes[sentences(notes, detector).filter("affirms")["note"].unique()],
    }
    return pl.concat(rows.select(*STAY_KEY, "time", sign=pl.lit(sign)) for sign, rows in signs.items())


def coded_signs(hidden: pl.DataFrame, descriptions: Mapping[str, str], detector: Detector) -> pl.DataFrame:
    """Return the hidden events that are a `sign`, each judged by what its own chart showed by its time."""
    is_case_code = detector.condition.is_case_code()
    is_scale = IS_ON_A_SCALE.fill_null(False).cum_max().over("subject_id", "code")
    signs = [hidden.filter(is_case_code).with_columns(sign=pl.lit(CODE))]
    for (on_a_scale,), events in hidden.filter(~is_case_code).group_by(is_scale):
        screens = positive_screens(
            events, descriptions, detector, events["code"] if on_a_scale else events["code"].clear()
        )
        signs.append(screens.with_columns(sign=pl.lit(SCREEN)))
    return pl.concat(signs)


def check_case_codes_can_match(timeline: Timeline, condition: Condition) -> list[str]:
    """Raise a StudyError if the data has diagnoses and no case code could match any. If only some, return a warning."""
    by_shard = [shard.filter(kind="diagnosis").select("table", "code").unique() for shard in timeline.shards]
    codes = pl.concat(by_shard).unique().collect()
    if codes.is_empty() or not any(condition.case_codes.values()):
        return []
    code = pl.col("code")
    is_too_short = system_of(code).is_in(ICD_DIAGNOSES).fill_null(False) & (
        undotted(value_of(code)).str.len_chars() < shortest_icd_pattern(condition.case_codes)
    )
    tables = (
        codes.with_columns(
            is_case_code=condition.is_case_code(), is_known=could_match(condition.case_codes), is_too_short=is_too_short
        )
        .group_by("table")
        .agg(
            is_unknown=~pl.col("is_case_code").any() & (pl.col("is_known").mean() < 0.5),
            is_cut=pl.col("is_too_short").all() & (pl.len() >= _MIN_CODES_TO_JUDGE_LENGTH),
        )
        .sort("table")
    )
    unmatchable = tables.filter(pl.col("is_unknown") | pl.col("is_cut"))
    fix = (
        "Export whole ICD codes and map their column with its code_system, "
        "or list your own codes under [case_codes] in a condition file (`forechart init condition`)."
    )
    if unmatchable.height == tables.height:
        cause = "are cut too short" if unmatchable["is_cut"].all() else "are in no code system that the condition lists"
        raise StudyError(
            f"No case code or hidden code could ever match: the diagnoses of {' and '.join(tables['table'])} {cause}. "
            "Cases would be taken for controls, and a model would read their codes.",
            fix,
        )
    if unmatchable.height:
        return [f"No case code could match {unmatchable.height} of the {tables.height} tables of diagnoses. {fix}"]
    return []


def check_local_systems(timeline: Timeline, condition: Condition) -> list[str]:
    """Return a warning for each local code system that the condition lists and the data lacks."""
    code_sets = (condition.case_codes, condition.hidden_codes, *(screen.codes for screen in condition.screens))
    listed = {system for codes in code_sets for system in codes} - {*STANDARD_SYSTEMS, *ICD_SYSTEMS}
    if not listed:
        return []
    by_shard = (shard.select(system_of(pl.col("code").unique())) for shard in timeline.shards)
    absent = listed - set(pl.concat(by_shard).collect().to_series())
    return [
        f"The condition lists codes of the system '{system}', which the data does not have."
        for system in sorted(absent)
    ]


def check_screens(condition: Condition) -> list[str]:
    """Return a warning for each screen that can never be positive."""
    return [
        f"The condition's screen '{screen.name}' has no `positive_from` or `positive_answers`, so it is never a sign."
        for screen in condition.screens
        if screen.positive_from is None and not screen.positive_answers
    ]


def check_sign_rates(signs: pl.DataFrame, subjects: int) -> list[str]:
    """Return a warning for each kind of sign that so many subjects have that a routine line may have been misread."""
    return [
        f"Over a fifth of the subjects have a {sign}. Check in `forechart review` that no routine line counts as one."
        for sign in (SCREEN, NOTE)
        if signs.filter(sign=sign)["subject_id"].n_unique() > _MAX_PLAUSIBLE_FRACTION * subjects
    ]
