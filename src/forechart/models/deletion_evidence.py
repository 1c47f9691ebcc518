"""Evidence from a model that has no attributions of its own: how far its logit falls when a code is deleted."""

import numpy as np
import polars as pl

from forechart.features.signals import Signal, readable_name
from forechart.features.wording import describe_number
from forechart.models.blending import logits_of
from forechart.models.estimator import EVIDENCE, Estimator
from forechart.models.scoring import checked_scores
from forechart.timeline import Charts
from forechart.timeline.schema import conform

_MAX_CODES = 30  # per moment; those that were recorded longer ago are deleted a kind at a time
EVENTS_PER_BATCH = 500_000


def deletion_evidence(
    estimator: Estimator, vocabulary: list[Signal], charts: Charts, labels: list[int], label_count: int
) -> pl.DataFrame:
    """Return EVIDENCE with a row for each code and note that a moment sees. Its shares do not add up."""
    names = {signal.code: signal.name for signal in vocabulary}
    parts, longest = [pl.DataFrame(schema=EVIDENCE)], charts.moments.select((pl.col("stop") - pl.col("first")).max())
    whole = logits_of(checked_scores(estimator, charts, label_count))
    places = charts.moments.with_row_index("place")
    for moments in places.iter_slices(max(1, EVENTS_PER_BATCH // (1 + _MAX_CODES * longest.item()))):
        deletions = _deletions(charts.events, moments)
        if deletions.is_empty():
            continue
        without = logits_of(checked_scores(estimator, charts_without(charts, deletions), label_count))
        falls = whole[deletions["place"].to_numpy()] - without
        described = deletions.select("row", "events").hstack(_describe(charts.events, deletions, names))
        parts += [conform(described.with_columns(label=label, share=falls[:, label]), EVIDENCE) for label in labels]
    return pl.concat(parts)


def _deletions(events: pl.DataFrame, moments: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each moment and group of `events` to delete, whose latest event comes first."""
    seen = moments.filter(pl.col("stop") > pl.col("first")).select("place", "row", event=pl.int_ranges("first", "stop"))
    seen = seen.explode("event")
    seen = seen.hstack(events.select("kind", "code")[seen["event"]])
    seen = seen.with_columns(note=pl.when(pl.col("kind") == "note").then("event"))  # each is deleted by itself
    recency = pl.col("latest").rank("dense", descending=True).over("place")
    return (
        seen.with_columns(latest=pl.col("event").max().over("place", "code", "note"))
        .with_columns(pl.when(recency <= _MAX_CODES).then(pl.col("code", "note")))
        .group_by("place", "row", "kind", "code", "note", maintain_order=True)
        .agg(events=pl.col("event").reverse())
    )


def charts_without(charts: Charts, deletions: pl.DataFrame) -> Charts:
    """Return a chart of its own for each deletion."""
    moments = charts.moments[deletions["place"]]
    kept = [
        np.setdiff1d(np.arange(first, stop), deleted, assume_unique=True)
        for first, stop, deleted in zip(moments["first"], moments["stop"], deletions["events"].to_list(), strict=True)
    ]
    lengths, numbers = np.array([len(rows) for rows in kept]), np.arange(len(kept), dtype=np.uint32)
    stops = lengths.cumsum()
    return Charts(
        charts.events[np.concatenate(kept)].with_columns(chart=np.repeat(numbers, lengths)),
        moments.with_columns(chart=numbers, row=numbers, first=stops - lengths, stop=stops),
    )


def _describe(events: pl.DataFrame, deletions: pl.DataFrame, names: dict[str, str]) -> pl.DataFrame:
    """Describe each deletion by its code and its latest value or text."""
    latest = events.select("numeric_value", "text_value", "description")[deletions["events"].list.first()]
    rows = []
    for kind, code, number, text, wording in deletions.select("kind", "code").hstack(latest).iter_rows():
        modality = "notes" if kind == "note" else "events"
        if code is None:
            rows.append(("events", f"Older {kind} records", ""))
        else:
            detail = (text or "") if number is None else f"latest {describe_number(number)}"
            rows.append((modality, names.get(code) or readable_name(code, {code: wording} if wording else {}), detail))
    return pl.DataFrame(rows, ["modality", "source", "detail"], orient="row")
