"""The main reasons for a prediction, in words. The patient page, the worklist and the service's cards show these."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeGuard

import polars as pl

from forechart.features.signals import Signal, readable_name
from forechart.features.wording import better_names
from forechart.models.deletion_evidence import deletion_evidence
from forechart.models.estimator import EVIDENCE, Estimator, Explains
from forechart.models.evidence_rows import BASELINE, REMAINDER, first_results, in_whole_charts
from forechart.models.model import Model
from forechart.models.quotes import IS_QUOTE, with_cuts_marked, with_quotes
from forechart.models.scoring import map_charts
from forechart.notes.vectors import NotEncoded
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import conform

_NO_REASON = "Nothing in the chart raises this score."
_NO_REASON_AFTER_REDACTION = "Nothing that the model read raises this score. It does not read the whole chart."
_NEEDS_WHOLE_CHARTS = "The model gives no reasons: it cannot score a chart from which a code is deleted."
_SEPARATOR = " | "
_REASONS_PER_ROW = 3
_SPARE_REASONS = 6  # in case some of the strongest are hidden
_MAX_DETAIL_CHARACTERS = 400
_MIN_RELATIVE_ATTRIBUTION = 0.05  # of the strongest reason, for another to be given
_MAX_MERGED = 30  # pieces of evidence per moment and label, from which its reasons are made
_MOMENTS_PER_BATCH = 200
# A model explains every label of a call at every moment of it. A call may do this much more than is asked for.
_MAX_WASTE_RATIO, _FREE_EXPLANATIONS = 1.25, 16
PREDICTION = ["row", "label"]

# Given reasons with their `source`, `detail` and `code`, it says which must not be shown.
Hides = Callable[[pl.DataFrame], pl.Series]


def readable_evidence(
    estimator: Estimator,
    vocabulary: list[Signal],
    label_count: int,
    descriptions: Mapping[str, str],
    charts: Charts,
    wanted: pl.DataFrame,
) -> pl.DataFrame:
    """Return the evidence for each `row` and `label` that is `wanted`, the strongest first.

    It gains its first `event` with that event's subject, code and times, and the text of any `note` that it quotes.
    """
    labels_of = dict(wanted.group_by("row").agg("label").iter_rows())
    parts = []
    for places, labels in _groups_of_like_labels(charts, labels_of):
        moments = charts.moments[places]
        own_charts, rows = Charts(charts.events, moments).only(pl.col("chart").is_in(moments["chart"].implode()))
        parts.append(in_whole_charts(any_evidence(estimator, vocabulary, own_charts, labels, label_count), rows))
    events = charts.events.select("subject_id", "code", "time", "known_at", note="text_value").with_row_index("event")
    evidence = (
        pl.concat(parts)
        .join(wanted.cast(pl.UInt32), on=PREDICTION, how="semi", maintain_order="left")
        .sort(*PREDICTION, "share", descending=[False, False, True], maintain_order=True)
        .with_columns(event=pl.col("events").list.first())
        .join(events, on="event", how="left", maintain_order="left")
    )
    evidence = _with_names(evidence, better_names(vocabulary, descriptions))
    return with_quotes(evidence, charts, estimator, label_count)


def _with_names(evidence: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """Replace each bare code by its name, in all but quotations."""
    if not names:
        return evidence
    bare = re.compile(rf"(?:^|(?<=; ))(?:{'|'.join(map(re.escape, names))})(?![\w./-])")
    texts = evidence.remove(IS_QUOTE).select(pl.col("source").append(pl.col("detail")).drop_nulls().unique())
    renamed = {text: bare.sub(lambda code: names[code[0]], text) for text in texts.to_series()}
    return evidence.with_columns(pl.col("source", "detail").replace(renamed)) if renamed else evidence


def merged_reasons(evidence: pl.DataFrame) -> pl.DataFrame:
    """Return the strongest evidence for and against each prediction, in order, with one row for each thing.

    What several models or views say of one signal, draw or passage is summed, under the words of the strongest.
    """
    size = pl.col("share").abs()
    candidates = (
        evidence.filter(~pl.col("modality").is_in([BASELINE, REMAINDER]), size > 0)
        .sort(*PREDICTION, size, descending=[False, False, True], maintain_order=True)
        .filter(pl.int_range(pl.len()).over(*PREDICTION, pl.col("share") > 0) < _MAX_MERGED)
    )
    about = pl.when(~IS_QUOTE).then(pl.coalesce("signal", "source"))
    things = candidates.select(*PREDICTION, pl.when(pl.col("signal").is_null()).then("event"), about, "start", "stop")
    leaders, spans = [], dict[tuple[Any, ...], list[tuple[int, int | None, int | None]]]()
    for number, (*thing, start, stop) in enumerate(things.iter_rows()):
        earlier = spans.setdefault(tuple(thing), [])
        leaders.append(next((leader for leader, *span in earlier if _is_nested(start, stop, *span)), number))
        if leaders[-1] == number:
            earlier.append((number, start, stop))
    return (
        candidates.group_by(pl.Series("leader", leaders, pl.UInt32), maintain_order=True)
        .agg(pl.exclude("share").first(), pl.col("share").sum())
        .drop("leader")
        .sort(*PREDICTION, "share", descending=[False, False, True], maintain_order=True)
    )


def _is_nested(start: int | None, stop: int | None, other_start: int | None, other_stop: int | None) -> bool:
    """Return whether one passage lies within the other. Evidence that quotes nothing merges only with its like."""
    if start is None or stop is None or other_start is None or other_stop is None:
        return start == other_start
    return (start - other_start) * (stop - other_stop) <= 0


def main_reasons(evidence: pl.DataFrame, count: int, hides: Hides | None = None) -> pl.DataFrame:
    """Return up to `count` reasons for each prediction: what most raises its score."""
    share, rank = pl.col("share"), pl.int_range(pl.len()).over(PREDICTION)
    ranked = merged_reasons(evidence).filter(share > 0)
    if hides:
        ranked = ranked.filter(rank < count + _SPARE_REASONS)
        ranked = ranked.filter(~hides(ranked))
    return ranked.filter(rank < count, share >= _MIN_RELATIVE_ATTRIBUTION * share.max().over(PREDICTION))


def _in_words(source: str, detail: str | None, time: datetime | None, note_type: str | None) -> str:
    """Write one piece of evidence on one line. A passage is quoted after its note's type."""
    detail = " ".join((detail or "").split())
    detail = detail if note_type else first_results(detail)
    if len(detail) > _MAX_DETAIL_CHARACTERS:
        detail = detail[: _MAX_DETAIL_CHARACTERS - 1] + "…"
    if note_type:
        source, detail = readable_name(note_type, {}), f'"{detail}"' if detail else "the note as a whole"
    when = f", {time:%d %b %Y %H:%M}" if time else ""
    return " ".join(source.split()) + when + (f": {detail}" if detail else "")


def reasons_for(
    model: Model,
    prepared: Timeline,
    original: Timeline | None,
    moments: pl.DataFrame,
    wanted: pl.DataFrame,
    count: int = _REASONS_PER_ROW,
    hides: Hides | None = None,
) -> pl.Series:
    """Return one line of up to `count` reasons for each row of `wanted`, whose `moment` and `label` are numbers.

    `original` is the timeline before it was prepared, which shows where redaction has cut a quotation.
    """
    asked = wanted.select(pl.col("moment").unique(maintain_order=True)).with_row_index("row")
    cells = wanted.join(asked, on="moment", maintain_order="left").select(pl.col(PREDICTION).cast(pl.UInt32))
    # A cluster's workers are sent these, and not the whole model.
    estimator, known = model.estimator, prepared.descriptions()
    descriptions = {signal.code: known[signal.code] for signal in model.vocabulary if signal.code in known}
    find_evidence = partial(readable_evidence, estimator, model.vocabulary, len(model.card.labels), descriptions)

    def explain(charts: Charts) -> pl.DataFrame | None:
        try:
            evidence = find_evidence(charts, cells.join(charts.moments, on="row", how="semi"))
        except Exception as error:  # the user's own code may fail in any way on a chart that lacks a code
            if has_attributions(estimator) or isinstance(error, NotEncoded):
                raise
            return None
        return main_reasons(evidence, count, hides)

    lines = [cells.clear().with_columns(reason=pl.lit(None, pl.String))]
    explained = []
    for rows, reasons in map_charts(explain, estimator, prepared, moments[asked["moment"]], _MOMENTS_PER_BATCH):
        if reasons is None:
            lines.append(
                cells.filter(pl.col("row").is_in(rows)).unique().with_columns(reason=pl.lit(_NEEDS_WHOLE_CHARTS))
            )
        else:
            explained.append(reasons)
    if explained:  # all at once, since judging a few notes costs much the same as judging many
        lines.append(_as_lines(with_cuts_marked(pl.concat(explained), model.task.rules, original)))
    found = cells.join(pl.concat(lines), on=PREDICTION, how="left", maintain_order="left")
    return found["reason"].fill_null(_NO_REASON_AFTER_REDACTION if model.task.rules else _NO_REASON)


def _as_lines(reasons: pl.DataFrame) -> pl.DataFrame:
    """Join each prediction's reasons into one line. A summary of many events has no time of its own."""
    time = pl.when(pl.col("signal").is_null()).then("time")
    cells = reasons.select("source", "detail", time, note_type=pl.when(IS_QUOTE).then("code"))
    worded = reasons.with_columns(reason=pl.Series([_in_words(*row) for row in cells.iter_rows()], dtype=pl.String))
    return worded.group_by(PREDICTION).agg(pl.col("reason").str.join(_SEPARATOR))


def any_evidence(
    estimator: Estimator, vocabulary: list[Signal], charts: Charts, labels: list[int], label_count: int
) -> pl.DataFrame:
    """Return EVIDENCE from the estimator's own attributions or, if it has none, from deletions."""
    if has_attributions(estimator):
        return conform(estimator.explain(charts, labels), EVIDENCE)
    return deletion_evidence(estimator, vocabulary, charts, labels, label_count)


def has_attributions(estimator: object) -> TypeGuard[Explains]:
    """Return whether an estimator has evidence of its own, which adds up to the logit."""
    return all(isinstance(one, Explains) for one in (estimator, *getattr(estimator, "estimators", ())))


def _groups_of_like_labels(charts: Charts, labels_of: Mapping[int, list[int]]) -> Iterator[tuple[list[int], list[int]]]:
    """Split the moments into groups that want much the same labels, and yield each group's places and labels."""
    wanted = [set(labels_of[row]) for row in charts.moments["row"]]
    places, labels, asked = list[int](), set[int](), 0
    for place in sorted(range(len(wanted)), key=lambda place: sorted(wanted[place])):
        own = wanted[place]
        if (len(places) + 1) * len(labels | own) > _MAX_WASTE_RATIO * (asked + len(own)) + _FREE_EXPLANATIONS:
            yield sorted(places), sorted(labels)
            places, labels, asked = [], set(), 0
        places.append(place)
        labels, asked = labels | own, asked + len(own)
    yield sorted(places), sorted(labels)
