"""`export`: a study as a MEDS dataset, in which each fact's `time` is the time at which it became known."""

import re
from os import PathLike
from pathlib import Path

import meds
import numpy as np
import polars as pl
from pyarrow import parquet

from forechart.codes.icd import describe
from forechart.pipeline.folder import VERSION, RunFolder, claimed
from forechart.pipeline.preparation import prepare_study, read_without_task
from forechart.progress import say, step
from forechart.scratch import cleanup_on_termination
from forechart.storage import replacing, write_json
from forechart.study import StudyLike, load_study
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import ALWAYS, EVENTS, NEVER, conform

_EXTRA_COLUMNS = ("occurred_at", "kind", "unit", "stay_id")


def export(study: StudyLike, out: str | PathLike[str]) -> None:
    """Write a study's timeline as a MEDS dataset, with its labels and splits if it has a task.

    Each fact's ``time`` is the time at which it became known. If the task redacts, so does the export.

    Parameters
    ----------
    study : path, dict or Study
        The study. It needs only its ``[data]``.
    out : path
        A new folder, or that of an earlier export. It is patient data.

    Examples
    --------
    >>> forechart.export("study.toml", "meds")
    >>> pl.read_parquet("meds/data/0.parquet").columns[:3]
    ['subject_id', 'time', 'code']
    """
    study = load_study(study)
    with cleanup_on_termination(), claimed(Path(out), "export") as folder:
        try:
            study = study.with_frames_saved(folder.work / "inputs")
            if study.task:
                prepared = prepare_study(study, folder)
                _write_dataset(study.data.path.name, prepared.prepared, prepared.cohort, folder)
            else:
                _write_dataset(study.data.path.name, read_without_task(study.data, folder), None, folder)
        finally:  # it holds the notes as they were before redaction
            folder.remove(folder.work)


def _write_dataset(name: str, timeline: Timeline, cohort: Cohort | None, folder: RunFolder) -> None:
    out, numbers = folder.path, _subject_numbers(timeline.subjects["subject_id"])
    folder.remove(out / "metadata", out / "labels")  # without its metadata, a half-written export is no dataset
    with replacing(out / "metadata") as metadata:
        metadata.mkdir()
        codes = _write_data(timeline, numbers, out / "data")
        descriptions = describe(codes["own_code"].unique(), timeline.descriptions())
        described = codes.select(
            "code",
            description=pl.col("own_code").replace_strict(descriptions, default=None, return_dtype=pl.String),
            parent_codes=pl.lit(None, pl.List(pl.String)),
        )
        _write(described, meds.CodeMetadataSchema, metadata / "codes.parquet")
        if not numbers["number"].cast(pl.String).equals(numbers["subject_id"]):
            numbers.select(subject_id="number", source_id="subject_id").write_parquet(metadata / "subject_ids.parquet")
            say("MEDS needs whole-number ids, so subjects are numbered. metadata/subject_ids.parquet has the key.")
        if cohort:
            splits = _numbered(cohort.subjects, numbers).select("subject_id", "split")
            _write(splits, meds.SubjectSplitSchema, metadata / "subject_splits.parquet")
            _write_labels(cohort, numbers, out / "labels").write_parquet(metadata / "labels.parquet")
        about = {
            "dataset_name": name,
            "etl_name": "forechart",
            "etl_version": VERSION,
            "meds_version": meds.__version__,
        }
        write_json(metadata / "dataset.json", {**about, "other_extension_columns": _EXTRA_COLUMNS})


def _subject_numbers(ids: pl.Series) -> pl.DataFrame:
    numbers = ids.cast(pl.Int64, strict=False)
    if not numbers.cast(pl.String).equals(ids):
        numbers = pl.int_range(1, len(ids) + 1, eager=True)
    return pl.DataFrame({"subject_id": ids, "number": numbers})


def _numbered(table: pl.DataFrame, numbers: pl.DataFrame) -> pl.DataFrame:
    return table.join(numbers, on="subject_id", maintain_order="left").with_columns(subject_id="number")


def _write(table: pl.DataFrame, schema: type, path: Path) -> None:
    parquet.write_table(schema.align(table.to_arrow()), path)  # type: ignore[attr-defined]


def _write_data(timeline: Timeline, numbers: pl.DataFrame, place: Path) -> pl.DataFrame:
    """Returns the codes as written, beside our own."""
    codes, withheld = [pl.DataFrame(schema={"code": pl.String, "own_code": pl.String})], 0
    with replacing(place) as folder, step("Writing MEDS", len(timeline.shards)) as advance:
        folder.mkdir()
        for (shard,), subjects in timeline.subjects.group_by("shard"):
            births = subjects.drop_nulls("birth_date").with_columns(
                time="birth_date", known_at="birth_date", code=pl.lit(meds.birth_code)
            )
            sites = subjects.drop_nulls("site").with_columns(known_at=ALWAYS, code="HOSPITAL_SITE/" + pl.col("site"))
            events = pl.concat(
                [
                    timeline.select(subjects=subjects["subject_id"]),
                    conform(births, EVENTS),
                    conform(sites, EVENTS),
                ]
            )
            withheld += events.filter(pl.col("known_at") >= NEVER).height
            # With its unit in its code, no other tool can pool one lab's two units.
            events = _numbered(events.filter(pl.col("known_at") < NEVER), numbers).with_columns(
                own_code="code",
                code=pl.col("code") + ("//" + pl.col("unit")).fill_null(""),
                occurred_at="time",
                time=pl.when(pl.col("known_at") > ALWAYS).then("known_at"),
            )
            rows = events.sort("subject_id", "time", maintain_order=True).select(
                "subject_id", "time", "code", "numeric_value", "text_value", *_EXTRA_COLUMNS
            )
            _write(rows, meds.DataSchema, folder / f"{shard}.parquet")
            codes.append(events.select("code", "own_code").unique())
            advance(1)
    if withheld:
        say(f"{withheld:,} billing codes of stays that have not ended are left out.")
    return pl.concat(codes).unique("code").sort("code")


def _write_labels(cohort: Cohort, numbers: pl.DataFrame, place: Path) -> pl.DataFrame:
    """A MEDS label table holds one outcome, so each label and cutoff has its own. Returns their index."""
    moments, index = _numbered(cohort.moments, numbers), []
    with replacing(place) as folder:
        folder.mkdir()
        for number, label in enumerate(cohort.labels):
            outcomes = cohort.outcome(number)
            labelled = moments.with_columns(boolean_value=outcomes == 1)[np.flatnonzero(outcomes >= 0)]
            for order, cutoff in enumerate(cohort.cutoffs):
                name = (
                    "labels"
                    if len(cohort.labels) == len(cohort.cutoffs) == 1
                    else re.sub(r"[^\w.-]", "_", f"{number + 1}-{label[:60]}-{order + 1}-{cutoff[:30]}")
                )
                table = labelled.filter(cutoff=cutoff).select("subject_id", "prediction_time", "boolean_value")
                _write(table.sort("subject_id", "prediction_time"), meds.LabelSchema, folder / f"{name}.parquet")
                index.append((label, cutoff, f"labels/{name}.parquet"))
    return pl.DataFrame(index, ["label", "cutoff", "file"], orient="row")
