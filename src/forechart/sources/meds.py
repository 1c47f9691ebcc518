"""Read MEDS 0.3 and 0.4 datasets, as its MIMIC-IV conversion and meds_etl's OMOP conversion write them."""

from typing import NamedTuple

import polars as pl
from pydantic import BaseModel, ValidationError

from forechart.codes.roles import role_of_event, with_roles
from forechart.codes.systems import kind_of, normalise_codes
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows
from forechart.reading.numbers import numbers_in_text
from forechart.sources import mimic4
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import note_columns
from forechart.sources.meds_outcomes import (
    ATTRIBUTES_TABLE,
    EXPORTED_ICU_STAY,
    add_deaths,
    add_exported_attributes,
    add_static_attributes,
    derive_icu_stays,
    icu_markers,
)
from forechart.sources.meds_stays import derive_stays, derive_subjects, with_markers
from forechart.sources.results import has_value, is_report, is_vital_sign, result_columns, split_pressures
from forechart.sources.workers import map_rows
from forechart.study.data import Data
from forechart.timeline.coverage import Coverage
from forechart.timeline.schema import SUMMARY, TIME, end_of_day

_EVENT_COLUMNS = ColumnSpec(
    required=["subject_id", "time", "code"],
    optional=[
        *("numeric_value", "text_value", "stay_id", "icu_stay_id", "unit", "race"),
        *("source_table", "end"),  # of a conversion from OMOP
        *("kind", "occurred_at", "billed", "withdrawn_at"),  # of forechart's own export
    ],
    aliases={
        "stay_id": ["hadm_id", "visit_id", "encounter_id", "visit_occurrence_id"],
        "subject_id": ["patient_id"],
        "source_table": ["table", "omop_table"],
    },
    can_be_renamed=False,
)
_KIND_BY_OMOP_TABLE = {
    **dict.fromkeys(["condition", "condition_occurrence"], "diagnosis"),
    **dict.fromkeys(["procedure", "procedure_occurrence"], "procedure"),
    "drug_exposure": "medication",
    "measurement": "lab",
    "note": "note",
}
_KIND_BY_PREFIX = {
    "LAB": "lab",
    "MICROBIOLOGY": "lab",
    "VITAL": "vital",
    "MEDICATION": "medication",
    "DRUG": "medication",
    "INFUSION_START": "medication",
    "INFUSION_END": "medication",
    "DIAGNOSIS": "diagnosis",
    "PROCEDURE": "procedure",
    "NOTE": "note",
    "ZIP": "address",
}
_CHARTED_PROCEDURE = r"^PROCEDURE//(START|END)//"  # timed at the bedside, in MIMIC's intensive care units
_DATE_ONLY_MEASUREMENTS = r"^(Blood Pressure|Weight|Height|BMI|eGFR)\b"
_MIN_NOTE_CHARACTERS = 200  # this much text under an unknown prefix is taken for a note
_BILLING_PREFIX = r"^(?i)(DIAGNOSIS|PROCEDURE)//"
_ICD_PREFIX = _BILLING_PREFIX + r"ICD(?://)?(9|10)\w*//"
_OTHER_SYSTEM_PREFIX = _BILLING_PREFIX + r"(SNOMED|CPT|HCPCS)"


class _Dataset(BaseModel):
    """What is read of metadata/dataset.json."""

    dataset_name: str | None = None
    forechart_coverage: Coverage | None = None  # of forechart's own export


class _Derived(NamedTuple):
    """The events of a batch from which stays and subjects are derived, once all have been read."""

    stay_markers: pl.DataFrame
    demographics: pl.DataFrame
    icu_markers: pl.DataFrame
    admissions: list[pl.DataFrame]  # with the subjects' further columns, if the study names any


def locate(data: Data) -> Files:
    """List the data shards, and the metadata files that are present."""
    shards = sorted(path for path in (data.folder / "data").rglob("*.parquet") if not path.name.startswith("."))
    if not shards:
        raise InputError(
            f"{data.folder} has no data/**/*.parquet.", "Point the data path at the root of a MEDS dataset."
        )
    named = {"codes": "codes.parquet", "dataset": "dataset.json", ATTRIBUTES_TABLE: f"{ATTRIBUTES_TABLE}.parquet"}
    metadata = {table: list((data.folder / "metadata").glob(name)) for table, name in named.items()}
    metadata["subject_splits"] = data.own_splits()
    return {"data": shards} | {name: paths for name, paths in metadata.items() if paths}


def read(context: SourceContext) -> None:
    """Write the events to the timeline, with the stays and subjects that are derived from them."""
    context.ledger.assume(
        "MEDS does not say when a fact was known, so each is known at its `time`.",
        "Midnight is a date for discharges, for weights, heights and blood pressures, and in a conversion from OMOP.",
    )
    for rows in context.rows("codes", ["code"], ["description"]):
        codes = _normalise_codes(rows.codes("code"))
        context.describe(pl.DataFrame({"code": codes, "description": rows.text("description")}))
    if batches := list(map_rows(context, "data", context.with_attributes("data", _EVENT_COLUMNS), _add_events)):
        markers = pl.concat(batch.stay_markers for batch in batches)
        demographics = pl.concat(batch.demographics for batch in batches)
        if "admission_codes" in context.data.model_fields_set and not (markers["marker"] == "start").any():
            context.ledger.table("stays").warn("setting matches no event: admission_codes", 1, "Check its prefixes.")
        context.add_stays("stays", derive_stays(markers, context))
        context.writer.add_subjects("subjects", derive_subjects(demographics, markers, context))
        context.add_first_attributes("data", [rows for batch in batches for rows in batch.admissions])
        if (icu_events := pl.concat(batch.icu_markers for batch in batches)).height:
            context.writer.add_icu_stays("ICU stays", derive_icu_stays(icu_events, context))
    add_exported_attributes(context)
    _describe_coverage(context)


def _add_events(context: SourceContext, rows: Rows) -> _Derived:
    is_own_export = rows.has("occurred_at")  # whose times already allow for every rule
    attributes = {f"({name})": cells for name, cells in context.attribute_cells(rows).items()}
    events = add_deaths(rows, with_markers(_parse_events(rows).with_columns(**attributes), context.data), context)
    add_static_attributes(rows.table, events, context)
    icu = icu_markers(events, is_own_export=is_own_export)
    demographics = events.filter("is_demographic").drop(*attributes)
    events = events.filter(~pl.col("is_demographic"), pl.col("kind").ne_missing(EXPORTED_ICU_STAY))
    admissions = []
    if attributes:
        admitted = events.filter(marker="start", stay_type="inpatient")
        admissions.append(admitted.select("subject_id", "time", **{name[1:-1]: name for name in attributes}))
        events = events.drop(*attributes)
    if not is_own_export:
        events = _with_dates_at_day_end(events, context.data)
    stay_markers = events.drop_nulls(["marker", "time"])
    events = _normalise_events(events.filter(~pl.col("is_only_marker")), rows, context)
    if not is_own_export:
        events = context.with_known_at(rows.table, events.with_columns(latest="known_at", known_at=pl.lit(None, TIME)))
    context.add_events(rows.table, split_pressures(events))
    return _Derived(stay_markers, demographics, icu, admissions)


def _describe_coverage(context: SourceContext) -> None:
    """Say how to supply deaths and ICU stays, and take from `dataset.json` how far deaths are recorded."""
    coverage = context.writer.coverage
    coverage.deaths_fix = "Give each as a MEDS_DEATH event."
    coverage.icu_stays_fix = "Give each as an ICU_ADMISSION and an ICU_DISCHARGE event."
    for path in context.files.get("dataset", []):
        try:
            dataset = _Dataset.model_validate_json(path.read_bytes())
        except ValidationError:
            context.ledger.assume("metadata/dataset.json cannot be read, and is passed over.")
            continue
        if dataset.forechart_coverage:
            coverage.deaths = dataset.forechart_coverage.deaths
            coverage.death_follow_up = dataset.forechart_coverage.death_follow_up
        elif (dataset.dataset_name or "").upper().replace("_", "-").startswith("MIMIC-IV"):
            coverage.death_follow_up = mimic4.DEATH_FOLLOW_UP


def _parse_events(rows: Rows) -> pl.DataFrame:
    """Parse a batch of MEDS rows into typed columns, leaving the codes in their MEDS form."""
    is_from_omop = rows.has("source_table") or rows.has("end")
    time = rows.times("time") if is_from_omop else rows.exact_times("time")
    codes = rows.codes("code")
    if rows.has("occurred_at"):  # forechart's own export, which adds each unit to its code
        unit_suffix = ("//" + rows.text("unit")).fill_null("")
        codes = pl.select(pl.lit(codes).str.strip_suffix(unit_suffix)).to_series()
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "file": rows.files,
            "time": rows.exact_times("occurred_at").earliest.fill_null(time.earliest),
            "known_at": time.latest,
            "had_placeholder": time.is_placeholder,
            "end": rows.times("end").latest,
            "withdrawn_at": rows.exact_times("withdrawn_at").earliest,
            "code": codes,
            "numeric_value": rows.numbers("numeric_value"),
            "text_value": rows.note_text("text_value"),
            "stay_id": rows.ids("stay_id"),
            "icu_stay_id": rows.ids("icu_stay_id"),
            "billed": rows.booleans("billed"),
            "source_table": rows.text("source_table").str.to_lowercase(),
            **{name: rows.text(name) for name in ("unit", "race", "kind")},
        }
    )


def _with_dates_at_day_end(events: pl.DataFrame, data: Data) -> pl.DataFrame:
    """Move the midnights that MIMIC-IV writes for a date, at a discharge or an outpatient's measurement."""
    known_at = pl.col("known_at")
    is_midnight = (known_at.dt.time() == pl.time(0)) & (data.midnight == "date")
    is_measurement = (pl.col("code").str.contains(_DATE_ONLY_MEASUREMENTS) & is_midnight).fill_null(False)
    is_date = is_measurement | ((pl.col("marker") == "end") & is_midnight)
    return events.with_columns(
        known_at=pl.when(is_date).then(end_of_day(known_at)).otherwise(known_at),
        kind=pl.coalesce("kind", pl.when(is_measurement).then(pl.lit("vital"))),
    )


def _normalise_codes(codes: pl.Series) -> pl.Series:
    """Turn MEDS codes such as DIAGNOSIS//ICD//10//I10 into codes such as ICD10CM/I10."""
    kinds = codes.str.extract(_BILLING_PREFIX).str.to_lowercase()
    icd_versions = codes.str.extract(_ICD_PREFIX, 2)
    values = codes.str.replace(_ICD_PREFIX, "").str.replace(_OTHER_SYSTEM_PREFIX, "$2")
    return normalise_codes(values, icd_versions, kinds)


def _normalise_events(events: pl.DataFrame, rows: Rows, context: SourceContext) -> pl.DataFrame:
    """Give each event its kind and its normalised code, and read numbers that were stored as text."""
    text, kind = pl.col("text_value"), pl.col("kind")
    distinct = events.select("code", "prefix").unique("code")
    codes = _normalise_codes(distinct["code"])
    distinct = distinct.with_columns(
        *with_roles(codes.to_frame("code")).drop("code"),
        normalised=codes,
        wording=pl.Series([context.dictionary.get(code) for code in codes], dtype=pl.String),
        by_prefix=pl.col("prefix").replace_strict(_KIND_BY_PREFIX, default=None, return_dtype=pl.String),
        by_system=kind_of(pl.lit(codes)),
        is_vital=is_vital_sign(codes),
        is_charted=pl.col("code").str.contains(_CHARTED_PROCEDURE),
    )
    events = events.join(distinct.drop("prefix"), on="code", how="left", maintain_order="left")

    by_table = pl.col("source_table").replace_strict(_KIND_BY_OMOP_TABLE, default=None, return_dtype=pl.String)
    long_text = pl.when(text.str.len_chars() >= _MIN_NOTE_CHARACTERS).then(pl.lit("note"))
    events = events.with_columns(kind=pl.coalesce(kind, "by_prefix", by_table, long_text, "by_system"))
    may_be_number = events.select(pl.when(kind.ne_missing("note")).then(text)).to_series()
    numbers = events["numeric_value"].fill_null(numbers_in_text(may_be_number))
    events = events.with_columns(**result_columns(numbers, events["text_value"], rows.account))
    lab = pl.when(numbers.is_not_null()).then(pl.lit("lab"))
    events = events.with_columns(
        kind=pl.coalesce(kind, role_of_event(), lab, pl.lit("other")),
        is_untyped_result=kind.is_null() & role_of_event().is_null() & has_value() & pl.col("source_table").is_null(),
    )

    is_note = kind == "note"
    notes = events.filter(is_note)
    note_types = notes["wording"].zip_with(
        ~notes["code"].str.contains("^(?i)NOTE") & notes["wording"].is_not_null(),
        notes["code"].str.replace(r"^(?i)NOTE/+", ""),
    )
    notes = notes.with_columns(**note_columns(note_types, context.data.summary_types))
    notes = notes.with_columns(is_result=is_report(pl.col("code")) & (pl.col("code") != SUMMARY))
    context.count_note_types(note_types, notes["code"])
    others = events.filter(~is_note).with_columns(
        code="normalised", is_result=((kind == "lab") | pl.col("is_untyped_result")) & ~pl.col("is_vital")
    )
    context.count_systems(others["prefix"], others["code"])
    is_billed = kind.is_in(["diagnosis", "procedure"]) & ~pl.col("is_charted")
    return pl.concat([notes, others], how="diagonal").with_columns(
        billing=pl.coalesce("billed", pl.when(is_billed).then(True)),
        known_at=pl.when(kind == "procedure").then(pl.max_horizontal("known_at", "end")).otherwise("known_at"),
    )
