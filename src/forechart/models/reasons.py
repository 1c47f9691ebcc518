"""The main reasons for a prediction, in words. The worklist and the service's cards both show these."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import TypeGuard

import polars as pl

from forechart.features.signals import Signal, readable_name
from forechart.models.deletion_evidence import deletion_evidence
from forechart.models.estimator import EVIDENCE, Estimator, Explains
from forechart.models.evidence import ranked_and_dated
from forechart.models.model import Model
from forechart.models.scoring import map_charts
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import conform

_NO_REASON = "Nothing in the chart raises this score."
_NEEDS_WHOLE_CHARTS = "The model gives no reasons: it cannot score a chart from which a code is deleted."
_SEPARATOR = " | "
_REASONS_PER_ROW = 3
_SPARE_REASONS = 6  # in case some of the strongest are hidden
_MAX_DETAIL_CHARACTERS = 160
_MIN_RELATIVE_ATTRIBUTION = 0.05  # of the strongest reason, for another to be given
_MOMENTS_PER_BATCH = 200
# A model explains every label of a call at every moment of it. A call may do this much more than is asked for.
_MAX_WASTE_RATIO, _FREE_EXPLANATIONS = 1.25, 16

# Given reasons with their `source`, `detail` and `code`, it says which must not be shown.
Hides = Callable[[pl.DataFrame], pl.Series]


def main_reasons(evidence: pl.DataFrame, count: int, hides: Hides | None = None) -> pl.DataFrame:
    """Return up to `count` rows of `row`, `label` and `reason` for each prediction: what most raises its score.

    `evidence` is ranked and dated. What several models say of one signal or passage counts once, and a passage is not
    given after one that holds it or lies within it.
    """
    prediction, share = ["row", "label"], pl.col("share")
    is_passage = (pl.col("modality") == "notes") & pl.col("event").is_not_null()
    rank = pl.int_range(pl.len()).over(prediction)
    ranked = (
        evidence.filter(share > 0, pl.col("modality") != "baseline")
        .group_by(
            *prediction, "event", about=pl.when(is_passage).then("detail").otherwise("source"), maintain_order=True
        )
        .agg(share.sum(), pl.col("modality", "source", "detail", "code", "time").first())
        .sort(*prediction, share, descending=[False, False, True], maintain_order=True)
    )
    detail, previous = pl.col("detail"), pl.col("detail").shift()
    overlaps = detail.str.contains(previous, literal=True) | previous.str.contains(detail, literal=True)
    ranked = ranked.remove(
        is_passage, overlaps, *(pl.col(key) == pl.col(key).shift() for key in (*prediction, "event"))
    )
    if hides:
        ranked = ranked.filter(rank < count + _SPARE_REASONS)
        ranked = ranked.filter(~hides(ranked))
    strongest = ranked.filter(rank < count, share >= _MIN_RELATIVE_ATTRIBUTION * share.max().over(prediction))
    cells = strongest.select("source", "detail", "time", note_type=pl.when(is_passage).then("code"))
    return strongest.select(
        *prediction, reason=pl.Series([_in_words(*row) for row in cells.iter_rows()], dtype=pl.String)
    )


def _in_words(source: str, detail: str, time: datetime | None, note_type: str | None) -> str:
    """Write one piece of evidence on one line. A passage is quoted after its note's type."""
    detail = " ".join(detail.split())
    if len(detail) > _MAX_DETAIL_CHARACTERS:
        detail = detail[: _MAX_DETAIL_CHARACTERS - 1] + "…"
    if note_type:
        source, detail = readable_name(note_type, {}), f'"{detail}"'
    when = f", {time:%d %b %Y %H:%M}" if time else ""
    return " ".join(source.split()) + when + (f": {detail}" if detail else "")


def reasons_for(
    model: Model,
    prepared: Timeline,
    moments: pl.DataFrame,
    wanted: pl.DataFrame,
    count: int = _REASONS_PER_ROW,
    hides: Hides | None = None,
) -> pl.Series:
    """Return one line of up to `count` reasons for each row of `wanted`, whose `moment` and `label` are numbers."""
    by_moment = wanted.group_by("moment", maintain_order=True).agg("label").with_row_index("row")
    labels_of = [set(labels) for labels in by_moment["label"].to_list()]
    # A cluster's workers are sent these, and not the whole model.
    estimator, vocabulary, label_count = model.estimator, model.vocabulary, len(model.card.labels)

    def explain(charts: Charts, labels: list[int]) -> pl.DataFrame:
        try:
            evidence = any_evidence(estimator, vocabulary, charts, labels, label_count)
        except Exception:  # the user's own code may fail in any way on a chart that lacks a code
            if _has_attributions(estimator):
                raise
            rows = charts.moments.select("row").join(pl.DataFrame({"label": labels}, {"label": pl.UInt32}), how="cross")
            return rows.with_columns(reason=pl.lit(_NEEDS_WHOLE_CHARTS))
        return main_reasons(ranked_and_dated(evidence, charts), count, hides)

    def explain_batch(charts: Charts) -> pl.DataFrame:
        return pl.concat(explain(*group) for group in _groups_of_like_labels(charts, labels_of))

    batches = map_charts(explain_batch, estimator, prepared, moments[by_moment["moment"]], _MOMENTS_PER_BATCH)
    lines = (
        pl.concat(reasons for _, reasons in batches).group_by("row", "label").agg(pl.col("reason").str.join(_SEPARATOR))
    )
    lines = lines.join(by_moment.select("row", "moment"), on="row")
    return wanted.join(lines, on=["moment", "label"], how="left", maintain_order="left")["reason"].fill_null(_NO_REASON)


def any_evidence(
    estimator: Estimator, vocabulary: list[Signal], charts: Charts, labels: list[int], label_count: int
) -> pl.DataFrame:
    """Return EVIDENCE from the estimator's own attributions or, if it has none, from deletions."""
    if _has_attributions(estimator):
        return conform(estimator.explain(charts, labels), EVIDENCE)
    return deletion_evidence(estimator, vocabulary, charts, labels, label_count)


def _has_attributions(estimator: object) -> TypeGuard[Explains]:
    return all(isinstance(one, Explains) for one in (estimator, *getattr(estimator, "estimators", ())))


def _groups_of_like_labels(charts: Charts, labels_of: list[set[int]]) -> Iterator[tuple[Charts, list[int]]]:
    """Split the charts into groups of moments that want much the same labels, and yield each with those labels."""
    wanted = [labels_of[row] for row in charts.moments["row"]]
    places, labels, asked = list[int](), set[int](), 0
    for place in sorted(range(len(wanted)), key=lambda place: sorted(wanted[place])):
        own = wanted[place]
        if (len(places) + 1) * len(labels | own) > _MAX_WASTE_RATIO * (asked + len(own)) + _FREE_EXPLANATIONS:
            yield _take(charts, places), sorted(labels)
            places, labels, asked = [], set(), 0
        places.append(place)
        labels, asked = labels | own, asked + len(own)
    yield _take(charts, places), sorted(labels)


def _take(charts: Charts, places: list[int]) -> Charts:
    moments = charts.moments[sorted(places)]
    return Charts(charts.events, moments).only(pl.col("chart").is_in(moments["chart"].implode()))[0]
