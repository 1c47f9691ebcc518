"""Export a study as a MEDS dataset, in which each fact's `time` is the time at which it became known."""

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
from forechart.sources.meds_outcomes import ATTRIBUTES_TABLE, EXPORTED_ICU_STAY, ICU_END, ICU_START
from forechart.storage import atomic_write, write_json
from forechart.study import StudyLike, load_study
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import ALWAYS, EVENTS, NEVER, conform

_EXTRA_COLUMNS = ("occurred_at", "kind", "unit", "stay_id", "icu_stay_id", "billed", "withdrawn_at")
_EXPORTED_EVENTS = pl.Schema({**EVENTS, "icu_stay_id": pl.String()})
_UNSAFE_IN_FILE_NAME = re.compile(r"[^\w.-]")
_MAX_LABEL_CHARACTERS = 60  # in a file's name
_MAX_CUTOFF_CHARACTERS = 30


def export(study: StudyLike, out: str | PathLike[str]) -> None:
    """Write a study's data as a MEDS dataset, with its labels and splits if it has a task.

    Each fact's ``time`` is the time at which it became known. If the task redacts a condition, the exported data is
    redacted too.

    Parameters
    ----------
    study : path or dict or Study
        The study. Only its ``[data]`` section is required.
    out : path
        A new folder, or the folder of an earlier export. It will hold patient data.

    Examples
    --------
    >>> forechart.export("study.toml", "meds")
    >>> pl.read_parquet("meds/data/0.parquet").columns[:3]
    ['subject_id', 'time', 'code']
    """
    study = load_study(study)
    with cleanup_on_termination(), claimed(Path(out), "export") as folder:
        try:
            study = study.with_frames_saved(folder.inputs)
            name = study.data.path.name if study.data.path else "database"
            if study.task:
                prepared = prepare_study(study, folder)
                _write_dataset(name, prepared.prepared, prepared.cohort, folder)
            else:
                _write_dataset(name, read_without_task(study, folder), None, folder)
        finally:  # the work folder holds the notes as they were before redaction
            folder.remove(folder.work, folder.inputs)


def _write_dataset(name: str, timeline: Timeline, cohort: Cohort | None, folder: RunFolder) -> None:
    """Write the data, the labels if there is a cohort, and the metadata, which appears last."""
    out = folder.path
    id_map = _integer_ids(timeline.subjects["subject_id"])
    folder.remove(out / "metadata", out / "labels")  # without its metadata, a half-written export is no dataset
    with atomic_write(out / "metadata") as metadata:
        metadata.mkdir()
        codes = _write_data(timeline, id_map, out / "data")
        _write_meds_table(_code_metadata(codes, timeline), meds.CodeMetadataSchema, metadata / "codes.parquet")
        ids_changed = not id_map["meds_id"].cast(pl.String).equals(id_map["subject_id"])
        if ids_changed:
            id_map.select(subject_id="meds_id", source_id="subject_id").write_parquet(metadata / "subject_ids.parquet")
            say("MEDS needs whole-number ids, so subjects are numbered. metadata/subject_ids.parquet has the key.")
        if timeline.attributes.height:  # among the events, they would be any model's inputs
            columns = timeline.attributes.pivot("name", index="subject_id", values="value")
            _with_meds_ids(columns, id_map).drop("meds_id").write_parquet(metadata / f"{ATTRIBUTES_TABLE}.parquet")
        if cohort:
            splits = _with_meds_ids(cohort.subjects, id_map).select("subject_id", "split")
            _write_meds_table(splits, meds.SubjectSplitSchema, metadata / "subject_splits.parquet")
            if "fold" in cohort.subjects.columns:
                folds = _with_meds_ids(cohort.subjects, id_map).select("subject_id", "fold")
                folds.write_parquet(metadata / "subject_folds.parquet")
            label_index = _write_labels(cohort, id_map, out / "labels")
            label_index.write_parquet(metadata / "labels.parquet")
        description = {
            "dataset_name": name,
            "etl_name": "forechart",
            "etl_version": VERSION,
            "meds_version": meds.__version__,
            "other_extension_columns": _EXTRA_COLUMNS,
            "forechart_coverage": timeline.coverage.model_dump(mode="json", include={"deaths", "death_follow_up"}),
        }
        write_json(metadata / "dataset.json", description)


def _integer_ids(ids: pl.Series) -> pl.DataFrame:
    """Map each `subject_id` to an integer `meds_id`: itself if all ids are plain integers, or else a serial number."""
    integers = ids.cast(pl.Int64, strict=False)
    if not integers.cast(pl.String).equals(ids):
        integers = pl.int_range(1, len(ids) + 1, eager=True)
    return pl.DataFrame({"subject_id": ids, "meds_id": integers})


def _with_meds_ids(table: pl.DataFrame, id_map: pl.DataFrame) -> pl.DataFrame:
    return table.join(id_map, on="subject_id", maintain_order="left").with_columns(subject_id="meds_id")


def _write_meds_table(table: pl.DataFrame, schema: type, path: Path) -> None:
    """Write a table as Parquet, with the column order and types of a MEDS schema."""
    parquet.write_table(schema.align(table.to_arrow()), path)  # type: ignore[attr-defined]


def _code_metadata(codes: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Give each exported code the description of its code in the timeline."""
    descriptions = describe(codes["timeline_code"].unique(), timeline.descriptions())
    return codes.select(
        "code",
        description=pl.col("timeline_code").replace_strict(descriptions, default=None, return_dtype=pl.String),
        parent_codes=pl.lit(None, pl.List(pl.String)),
    )


def _write_data(timeline: Timeline, id_map: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Write one file of events per shard. Return each `code` as written, beside its `timeline_code`."""
    codes = [pl.DataFrame(schema={"code": pl.String, "timeline_code": pl.String})]
    never_known = 0
    with atomic_write(path) as folder, step("Writing MEDS", len(timeline.shards)) as advance:
        folder.mkdir()
        for (shard,), subjects in timeline.subjects.group_by("shard"):
            events = _all_events(timeline, subjects)
            never_known += events.filter(pl.col("known_at") >= NEVER).height
            events = _as_meds_events(events.filter(pl.col("known_at") < NEVER), id_map)
            rows = events.sort("subject_id", "time", maintain_order=True).select(
                "subject_id", "time", "code", "numeric_value", "text_value", *_EXTRA_COLUMNS
            )
            _write_meds_table(rows, meds.DataSchema, folder / f"{shard}.parquet")
            codes.append(events.select("code", "timeline_code").unique())
            advance(1)
    if never_known:
        say(f"{never_known:,} facts that are not yet known, such as an open stay's codes, are left out.")
    return pl.concat(codes).unique("code").sort("code")


def _all_events(timeline: Timeline, subjects: pl.DataFrame) -> pl.DataFrame:
    """Return the subjects' events, with their births, sites, deaths and ICU stays, since MEDS has no other tables."""
    births = subjects.drop_nulls("birth_date").with_columns(
        time="birth_date", known_at="birth_date", code=pl.lit(meds.birth_code)
    )
    sites = subjects.drop_nulls("site").with_columns(known_at=ALWAYS, code="HOSPITAL_SITE/" + pl.col("site"))
    is_dated = pl.col("latest") < NEVER
    deaths = timeline.deaths.join(subjects, on="subject_id", how="semi").with_columns(
        time=pl.when(pl.col("earliest") > ALWAYS).then("earliest"),
        known_at=pl.when(is_dated).then("latest").otherwise(ALWAYS),
        code=pl.lit(meds.death_code),
    )
    icu_stays = timeline.icu_stays.join(subjects, on="subject_id", how="semi").with_columns(
        kind=pl.lit(EXPORTED_ICU_STAY)
    )
    icu_starts = icu_stays.with_columns(time="start", known_at="start_known_at", code=pl.lit(ICU_START))
    icu_ends = icu_stays.drop_nulls("end").with_columns(time="end", known_at="end", code=pl.lit(ICU_END))
    parts = (timeline.select(subjects=subjects["subject_id"]), births, sites, icu_starts, icu_ends, deaths)
    return pl.concat([conform(part, _EXPORTED_EVENTS) for part in parts])


def _as_meds_events(events: pl.DataFrame, id_map: pl.DataFrame) -> pl.DataFrame:
    """Give events their MEDS ids, codes and times. A static fact has no time."""
    unit_suffix = ("//" + pl.col("unit")).fill_null("")
    return _with_meds_ids(events, id_map).with_columns(
        timeline_code="code",
        code=pl.col("code") + unit_suffix,  # with its unit in its code, no other tool can pool one lab's two units
        occurred_at="time",
        billed=pl.col("billed_with").is_not_null(),
        time=pl.when(pl.col("known_at") > ALWAYS).then("known_at"),
    )


def _write_labels(cohort: Cohort, id_map: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Write one file per label and cutoff, as a MEDS label table holds one outcome. Return an index of the files."""
    moments = _with_meds_ids(cohort.moments, id_map)
    files = []
    with atomic_write(path) as folder:
        folder.mkdir()
        for label_index, label in enumerate(cohort.labels):
            outcomes = cohort.outcome(label_index)
            known_rows = np.flatnonzero(outcomes >= 0)
            labelled = moments.with_columns(boolean_value=outcomes == 1)[known_rows]
            for cutoff_index, cutoff in enumerate(cohort.cutoffs):
                name = _label_file_name(cohort, label_index, cutoff_index)
                table = labelled.filter(cutoff=cutoff).select("subject_id", "prediction_time", "boolean_value")
                _write_meds_table(table.sort("subject_id", "prediction_time"), meds.LabelSchema, folder / name)
                files.append((label, cutoff, f"labels/{name}"))
    return pl.DataFrame(files, ["label", "cutoff", "file"], orient="row")


def _label_file_name(cohort: Cohort, label_index: int, cutoff_index: int) -> str:
    """Name a label table's file. The numbers in it keep names distinct when their text is shortened or replaced."""
    if len(cohort.labels) == len(cohort.cutoffs) == 1:
        return "labels.parquet"
    label = cohort.labels[label_index][:_MAX_LABEL_CHARACTERS]
    cutoff = cohort.cutoffs[cutoff_index][:_MAX_CUTOFF_CHARACTERS]
    return _UNSAFE_IN_FILE_NAME.sub("_", f"{label_index + 1}-{label}-{cutoff_index + 1}-{cutoff}") + ".parquet"
