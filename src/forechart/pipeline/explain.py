"""`explain`: one subject's predictions over time, and what drove each."""

from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from forechart.codes.icd import describe_roughly
from forechart.codes.systems import undotted, value_of
from forechart.errors import InputError
from forechart.features.signals import readable
from forechart.models.evidence import COLUMNS, deletion_checks, evidence_table
from forechart.models.recognition import recognition
from forechart.pipeline.predict import DataLike, ModelLike, Reading, as_model, reading
from forechart.tasks.moments import event_moments
from forechart.timeline import Timeline
from forechart.timeline.schema import end_of_day

_MOST_MOMENTS = 40
_LABELS = 5


@dataclass(frozen=True)
class Explanation:
    """Both tables are patient data. A moment is told by `stay_id` and `prediction_time`."""

    predictions: pl.DataFrame  # as `predict` gives them, and `score_without_top`
    evidence: pl.DataFrame  # label, modality, source, detail, time, known_at, share; shares add up to the score's logit


def explain(
    model: ModelLike,
    data: DataLike,
    subject: str,
    *,
    at: datetime | pl.DataFrame | str | PathLike[str] | None = None,
    labels: list[str] | None = None,
    out: str | PathLike[str] | None = None,
    format: str | None = None,
    timezone: str | None = None,
    encoder: str | None = None,
) -> Explanation:
    """Explain a subject's moments: the time or table `at`, or else up to 40 across the last stay or the whole record.

    With `out`, also write them as an owner-only page.
    """
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out} cannot take a page.", "Give a file name that ends in .html.")
    with reading(as_model(model, encoder), data, format=format, timezone=timezone) as opened:
        trained, only = opened.model, pl.Series([str(subject).strip()])
        if only[0] not in opened.timeline.subjects["subject_id"]:
            raise InputError("That subject is not in the data.", "Write the id as the data does, leading zeros too.")
        prepared = trained.prepare(opened.timeline, None, only)
        if isinstance(at, datetime):
            at = pl.DataFrame({"subject_id": only, "prediction_time": [at]})
        moments = (
            _spread_moments(opened, prepared, only) if at is None else opened.moments(at).filter(subject_id=only[0])
        )
        moments = (
            moments.filter(trained.covers(prepared, moments))
            .unique(["stay_id", "prediction_time"])
            .sort("prediction_time", "stay_id")
        )
        if moments.is_empty():
            raise InputError(
                "That subject has no moment that the model can score.",
                "A model scores only the kinds of stay and of patient that it was trained on.",
            )
        recognition(trained, prepared, moments).require()

        predictions = trained.collect(trained.batches(prepared, moments))
        chosen = _chosen_labels(predictions, labels)
        evidence = evidence_table(trained, prepared, moments, chosen)
        checks = deletion_checks(trained, prepared, moments, evidence)
        predictions = predictions.join(
            checks, on=["stay_id", "prediction_time", "label"], nulls_equal=True, maintain_order="left"
        )
        explanation = Explanation(predictions, evidence.select(COLUMNS))
        if out is not None:
            from forechart.report.patient import write_patient_page

            events = prepared.select(
                pl.col("time").is_not_null(),
                pl.col("known_at") <= moments["prediction_time"].max(),
                subjects=only,
            )
            names = describe_roughly(events["code"].unique(), prepared.descriptions())
            events = events.with_columns(
                name=pl.Series([readable(code, names) for code in events["code"]], dtype=pl.String)
            )
            write_patient_page(Path(out), trained.card.model_dump(), predictions, evidence, events, chosen)
    return explanation


def _spread_moments(opened: Reading, prepared: Timeline, only: pl.Series) -> pl.DataFrame:
    stays = opened.stays
    if stays is not None:
        stays = stays.filter(subject_id=only[0]).tail(1)
    moments = event_moments(prepared, stays, only)
    if opened.model.card.task == "screening":
        moments = moments.with_columns(end_of_day(pl.col("prediction_time"))).unique(maintain_order=True)
    return moments[
        np.unique(np.linspace(0, moments.height - 1, min(moments.height, _MOST_MOMENTS)).round().astype(int))
    ]


def _chosen_labels(predictions: pl.DataFrame, asked: list[str] | None) -> list[str]:
    labels = predictions.group_by("label").agg(pl.col("score").last()).sort("score", "label", descending=[True, False])
    if not asked:
        return labels["label"].head(_LABELS).to_list()
    chosen = []
    for name in asked:
        label, bare = pl.col("label"), name.upper().replace(".", "")
        found = labels.filter((label == name) | (value_of(label) == name.upper()))
        if found.is_empty():
            found = labels.filter(undotted(value_of(label)) == bare)
        if found.height != 1:
            raise InputError(
                f"'{name}' does not name one label of the model.", f"Write it like '{labels['label'][0]}'."
            )
        chosen.append(found["label"][0])
    return list(dict.fromkeys(chosen))
