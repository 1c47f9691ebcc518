"""`explain` for a subject: each moment's likeliest labels, their evidence, and the patient page."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.models.evidence import deletion_checks, with_effects
from forechart.models.marked_chart import FACT_OF_EVENT, MarkedChart
from forechart.models.model import Model
from forechart.models.quotes import with_cuts_marked
from forechart.models.reasons import PREDICTION, has_attributions, readable_evidence
from forechart.models.scoring import events_read_by
from forechart.pipeline.inference import (
    InferenceData,
    unscored_reasons,
    warn_if_uncalibrated,
    warn_of_unsuitable_moments,
)
from forechart.pipeline.label_names import find_labels
from forechart.pipeline.no_moments import no_moment_error
from forechart.pipeline.user_tables import MomentsTable
from forechart.progress import warn
from forechart.report.patient import PageScores, write_patient_page
from forechart.tasks.moments import GIVEN_TIME, one_moment
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import ALWAYS, MOMENTS, NEVER, STAY_KEY
from forechart.timeline.visibility import stay_hours

_MOMENT = ["stay_id", "prediction_time"]
_EVIDENCE_COLUMNS = [*_MOMENT, "label", "modality", "source", "detail", "time", "known_at", "share"]
_MOMENTS_ALL_SHOWN = 40
_GROWTH_DIVISOR = 15  # after those, a step is a fifteenth of the moments so far
# The page has reasons for every label of a small model, and otherwise for each moment's likeliest.
_MAX_LABELS_ALL_EXPLAINED, _LIKELIEST_EXPLAINED = 25, 10


@dataclass(frozen=True)
class Request:
    """What to explain, and where the page goes."""

    subjects: pl.Series  # the one subject
    table: MomentsTable | None
    labels: list[str] | None
    top: int
    out: Path | None


def explain_subject(opened: InferenceData, request: Request) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the predictions and the evidence for each moment's own labels, and write any page."""
    model, subjects = opened.model, request.subjects
    asked = [model.card.labels.index(label) for label in find_labels(model.card.labels, request.labels or [])]
    given = None if request.table is None else _given_moments(opened, request.table, subjects)
    prepared, chart = opened.prepare(subjects), MarkedChart.of(model, opened.timeline, subjects)
    horizon = NEVER if given is None else given.select(pl.col(GIVEN_TIME).max()).item()
    try:
        views = _moments_to_show(opened, prepared, subjects, given)
        moments = views.filter(pl.col("unscored").is_null()).select(*MOMENTS)
        opened.require_fit(prepared, moments, is_latest=given is None)
    except InputError as refusal:
        if request.out is None or model.task.rules is None:
            raise
        raise _with_page_of_chart(refusal, model, chart, request, horizon) from None
    warn_if_uncalibrated(model)

    cells = _ranked_predictions(model, prepared, moments)
    is_listed = pl.col("label").is_in(asked) if asked else pl.col("rank") < request.top
    on_page = len(model.card.labels) if len(model.card.labels) <= _MAX_LABELS_ALL_EXPLAINED else _LIKELIEST_EXPLAINED
    cells = cells.with_columns(is_listed=is_listed)
    explained = cells.filter(is_listed | (pl.col("rank") < (on_page if request.out else 0)))
    (charts,) = chart.prepared.charts(moments, events_read_by(model.estimator))
    evidence = _evidence(model, chart, charts, explained)
    if request.out is not None:
        reasons, explained = with_effects(model, evidence, explained)
        facts = charts.events.select("kind", "code", "unit", "numeric_value", "text_value", "time", FACT_OF_EVENT)
        scores = PageScores(cells, explained, reasons, facts.rename({"table": "fact"}), are_chosen=bool(asked))
        write_patient_page(request.out, model, chart, _with_later_chart(views, model, chart, horizon), scores)

    listed = cells.filter("is_listed").sort(PREDICTION)
    evidence = evidence.join(listed, on=PREDICTION, how="semi", maintain_order="left")
    checks = listed.join(deletion_checks(model, charts, evidence), on=PREDICTION, how="left", maintain_order="left")
    numbers = (listed[name].to_numpy() for name in ("label", "score", "probability"))
    predictions = model.as_predictions(moments[listed["row"]], *numbers).with_columns(checks["score_without_top"])
    evidence = with_cuts_marked(evidence, model.task.rules, opened.timeline)
    evidence = evidence.hstack(moments[evidence["row"]].select(_MOMENT))
    return predictions, evidence.with_columns(label=pl.Series(model.card.labels)[evidence["label"]]).select(
        _EVIDENCE_COLUMNS
    )


def _given_moments(opened: InferenceData, table: MomentsTable, subjects: pl.Series) -> pl.DataFrame:
    moments = opened.given_moments(table, may_have_gaps=True).filter(subject_id=subjects[0])
    if moments["prediction_time"].null_count() == moments.height:
        problem = "has no row for that subject" if moments.is_empty() else "gives that subject no time"
        raise InputError(f"The table of moments {problem}.", "Add one, or leave out --at.")
    return moments


def _moments_to_show(
    opened: InferenceData, prepared: Timeline, subjects: pl.Series, given: pl.DataFrame | None
) -> pl.DataFrame:
    """Return the subject's moments in order. `unscored` says why a moment gets no score, and at least one gets one."""
    model = opened.model
    if given is None:
        moments = model.task.serving_moments(prepared, latest_only=False, subjects=subjects)
        if moments.is_empty():
            raise no_moment_error(model, opened.timeline, prepared, subjects)
        moments = _spread_out(moments, prepared)
    else:
        moments = given.select(*MOMENTS)
    moments = moments.unique(_MOMENT).sort("prediction_time", "stay_id")
    reasons = unscored_reasons(model, prepared, moments)
    if not reasons.has_nulls():
        raise InputError(
            f"None of that subject's moments gets a score: {'; '.join(reasons.unique().sort())}.",
            "If that is wrong or missing, mend it in the data or in the table of moments. "
            "A model scores only the patients and moments that it was trained for.",
        )
    warn_of_unsuitable_moments(model, prepared, moments)
    moments = moments.with_columns(unscored=reasons).drop_nulls("prediction_time")
    return moments.with_columns(is_mistimed=model.task.is_mistimed(prepared, moments.select(*MOMENTS)))


def _spread_out(moments: pl.DataFrame, prepared: Timeline) -> pl.DataFrame:
    """Return some moments of the last stay or, if they name none, of the whole record."""
    stays = prepared.stays.join(moments, on=STAY_KEY, how="semi", maintain_order="left")
    if stays.height:
        moments = moments.filter(stay_id=stays["stay_id"][-1])
    return moments[places_shown(moments.height)]


def places_shown(count: int) -> list[int]:
    """Choose among `count` moments: the first 40, then ever fewer, and the last.

    The spacing never depends on the count, since the timeline of an early moment would then show how long a stay lasts.
    """
    places, place = [], 0
    while place < count - 1:
        places.append(place)
        place += 1 if place < _MOMENTS_ALL_SHOWN else place // _GROWTH_DIVISOR
    return [*places, count - 1]


def _ranked_predictions(model: Model, prepared: Timeline, moments: pl.DataFrame) -> pl.DataFrame:
    """Return every label's prediction at each moment, the likeliest first, with its `rank` from 0 at that moment."""
    cells = pl.concat(model.batches(prepared, moments)).select("row", "score", "probability", label="column")
    cells = cells.sort("row", "probability", "score", "label", descending=[False, True, True, False])
    hours = stay_hours(moments, prepared.stays)[cells["row"].to_numpy()]
    return cells.with_columns(rank=pl.int_range(pl.len()).over("row"), hours=hours)


def _evidence(model: Model, chart: MarkedChart, charts: Charts, wanted: pl.DataFrame) -> pl.DataFrame:
    descriptions = chart.prepared.descriptions()
    # A wording that a later row brings must not name what an earlier moment shows.
    first_rows = charts.events.unique("code", keep="first").drop_nulls("description")
    descriptions = dict(first_rows.select("code", "description").iter_rows()) | descriptions
    arguments = model.estimator, model.vocabulary, len(model.card.labels), descriptions
    try:
        return readable_evidence(*arguments, charts, wanted.select(PREDICTION))
    except Exception:  # the user's own code may fail in any way on a chart that lacks a code
        if has_attributions(model.estimator):
            raise
        raise InputError(
            "The model gives no explanations: it cannot score a chart from which a code is deleted.",
            "Give its estimator an `explain` method, or let it score a chart that lacks any code.",
        ) from None


def _with_later_chart(views: pl.DataFrame, model: Model, chart: MarkedChart, horizon: datetime) -> pl.DataFrame:
    """Add a last view, which keeps the score before it, for what became known after the last moment.

    A screen needs it for any fact, since its last moment may precede the visit. Another model needs it for a sign.
    """
    facts = chart.facts if model.description.is_sensitive else chart.signs
    later = facts.filter(pl.col("known_at").is_between(views["prediction_time"][-1], horizon, "right"))
    views = views.with_columns(keeps_score=False)
    if later.is_empty():
        return views
    return pl.concat([views, views.tail(1).with_columns(prediction_time=later["known_at"][-1], keeps_score=True)])


def _with_page_of_chart(
    refusal: InputError, model: Model, chart: MarkedChart, request: Request, horizon: datetime
) -> InputError:
    """Write the page without a score, and return the refusal with word of it.

    This is done whatever the chart holds, so that no log can show whether it records the condition.
    """
    assert request.out
    known = chart.facts.filter(pl.col("known_at") > ALWAYS)["known_at"]
    if horizon == NEVER and known.is_empty():
        return refusal
    view = one_moment(request.subjects[0], None, known[-1] if horizon == NEVER else horizon)
    view = view.with_columns(unscored=pl.lit(refusal.problem), is_mistimed=False, keeps_score=False)
    write_patient_page(request.out, model, chart, view, None)
    warn(f"{request.out} has the chart without a score. Read it: it shows any record of the condition.")
    return refusal
