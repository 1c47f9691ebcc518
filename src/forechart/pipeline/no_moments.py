"""Say why some subjects have no moment that a model can score, and what would give them one."""

import polars as pl

from forechart.errors import InputError
from forechart.models.model import Model
from forechart.timeline import Timeline
from forechart.timeline.schema import ALWAYS, NEVER

_IS_DATED = pl.col("known_at").is_between(ALWAYS, NEVER, "none")
_GIVE_MOMENTS = "give the moments with --at"


def no_moment_error(model: Model, timeline: Timeline, prepared: Timeline, subjects: pl.Series | None) -> InputError:
    """Return the error for one subject, or for the whole data, from whose charts the task could choose no moment."""
    start = "The data gives no moment to score" if subjects is None else "That subject has no moment to score"
    reason, fix = _reason_and_fix(model, timeline if subjects is None else timeline.only(subjects), prepared)
    return InputError(f"{start}: {reason}.", fix)


def _reason_and_fix(model: Model, timeline: Timeline, prepared: Timeline) -> tuple[str, str]:
    subjects, wanted = timeline.subjects["subject_id"], model.task.stay_types
    if subjects.is_empty():
        return "no row of it was read", "Run `forechart check` to see what is read and dropped."
    types = timeline.stays["stay_type"].unique().sort().to_list()
    if wanted and not set(wanted) & set(types):
        reason = f"the model scores within {' or '.join(wanted)} stays, and there "
        if types:
            return (
                f"{reason}are only {' and '.join(types)} ones",
                "If those are misread, map their class with encounter_types under [data]. Otherwise train a model on "
                "such stays.",
            )
        fix = "Add a row to `stays`, with the subject, a stay id, its start and any end."
        if "notes" in model.card.inputs:
            fix += " To code one note with no other data, use `forechart explain MODEL --note FILE`."
        return f"{reason}is no stay", fix
    if model.task.scores_icu_stays and timeline.icu_stays.is_empty():
        return "the model scores within ICU stays, and there is none", "Add the ICU stays, with their times."
    latest = model.task.serving_moments(prepared, latest_only=True, subjects=subjects)
    if reasons := model.task.exclusion_reasons(prepared, latest).drop_nulls().unique().sort().to_list():
        return "; ".join(reasons), "A model scores only patients who are at risk. Check the times in the data."
    if not _has_dated_event(timeline, subjects):
        return "no event or note has a time at which it was known", f"Add their times, or {_GIVE_MOMENTS}."
    if not _has_dated_event(prepared, subjects):
        return "the model's redaction removes every dated event and note", f"Add more of the chart, or {_GIVE_MOMENTS}."
    if wanted:
        return (
            f"the model scores {model.description.timing}, and no stay shows that it has reached that time",
            f"Check the stays' starts and ends, or {_GIVE_MOMENTS}.",
        )
    return (
        f"the model scores {model.description.timing}, and the chart shows no such time",
        f"Add the visits that are missing, with their times, or {_GIVE_MOMENTS}.",
    )


def _has_dated_event(timeline: Timeline, subjects: pl.Series) -> bool:
    return any(events.height for events in timeline.events(_IS_DATED, subjects=subjects))
