"""Read the OMOP Common Data Model, versions 5.3 and 5.4."""

from dataclasses import dataclass

import polars as pl

from forechart.errors import InputError
from forechart.reading import Rows, find_table
from forechart.reading.times import Times
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import (
    VITAL_CODES,
    day_end,
    normalise_names,
    note_codes,
    result_columns,
    sexes,
    split_pressures,
)
from forechart.sources.omop_concepts import Concepts
from forechart.study.data import Data
from forechart.study.section import duration
from forechart.timeline.schema import SUMMARY


@dataclass(frozen=True)
class Domain:
    """How one of OMOP's clinical tables names its columns, and the kind of event that it holds."""

    prefix: str  # before _concept_id, _source_value and so on
    time_prefix: str  # before _date and _datetime
    kind: str


_DOMAINS = {
    "condition_occurrence": Domain("condition", "condition_start", "diagnosis"),
    "procedure_occurrence": Domain("procedure", "procedure", "procedure"),
    "drug_exposure": Domain("drug", "drug_exposure_start", "medication"),
    "measurement": Domain("measurement", "measurement", "lab"),
    "observation": Domain("observation", "observation", "other"),
}
_TABLES = ("person", "location", "visit_occurrence", *_DOMAINS, "note", "death", "concept")

# Standard concept ids, which are understood even if the dataset has no vocabulary.
_STAY_TYPES = {
    **dict.fromkeys(["9201", "262", "8717", "32037"], "inpatient"),
    **dict.fromkeys(["9203", "8870"], "emergency"),
}
_SEXES = {"8507": "male", "8532": "female"}
_RACES = {
    "8527": "white",
    "8516": "black or african american",
    "8515": "asian",
    "8657": "american indian or alaska native",
    "8557": "native hawaiian or other pacific islander",
}
_ETHNICITIES = {"38003563": "hispanic or latino", "38003564": "not hispanic or latino"}
# Problem lists, chief complaints and orders are written during care. Any other type may come from a bill.
_TYPES_WRITTEN_DURING_CARE = ["32840", "38000245", "32822", "42894222", "32833", "38000275"]
_DISCHARGE_SUMMARY_TYPES = ["32823", "44814637"]

_ICD_DIAGNOSIS = r"^ICD(9|10)CM/"
_CPT_RADIOLOGY = r"^CPT/7\d{4}$"


def locate(data: Data) -> Files:
    """Find the files of each table that the study does not skip. Only `person` is required."""
    files = {table: [] if table in data.skip_tables else find_table(data.path, table) for table in _TABLES}
    if not files["person"]:
        raise InputError(f"{data.path} has no person table.", "Point the data path at the folder of OMOP tables.")
    return files


def read(context: SourceContext) -> None:
    """Write the subjects, stays, events and notes to the timeline."""
    context.writer.ledger.assume(
        "OMOP does not say when a fact was known. A time of midnight is taken as unknown, "
        "and so as the end of that day.",
        f"Measurements other than vital signs are known {context.data.lab_delay} after their time (lab_delay).",
        (
            "Conditions and procedures wait for their visit's end, unless their type is a problem list, "
            "chief complaint or order."
        ),
        "A source value that is valid in both ICD-9 and ICD-10, with no source concept, is ICD-9 before October 2015.",
    )
    concepts = Concepts(context)
    _read_people(context, concepts)
    _read_visits(context)
    for table, domain in _DOMAINS.items():
        _read_domain(context, concepts, table, domain)
    _read_notes(context, concepts)
    for rows in context.rows("death", ["person_id"]):
        rows.account.count_dropped("a death, which is never an input", rows.frame.height)


def _times(rows: Rows, prefix: str) -> Times:
    """Read a pair of _datetime and _date columns. Midnight stands for an unknown time of day."""
    time = rows.times(f"{prefix}_datetime").earliest.fill_null(rows.times(f"{prefix}_date").earliest)
    is_midnight = time == time.dt.truncate("1d")
    return Times(time, pl.select(pl.when(is_midnight).then(day_end(time)).otherwise(time)).to_series(), time.is_null())


def _id_columns(rows: Rows) -> pl.DataFrame:
    """Return the rows' `subject_id` and `stay_id`. A visit id of 0 means that there is no visit."""
    return pl.DataFrame(
        {"subject_id": rows.ids("person_id"), "stay_id": rows.ids("visit_occurrence_id").replace("0", None)}
    )


def _map_ids(ids: pl.Series, values: dict[str, str]) -> pl.Series:
    """Replace each id with its value, or with null if it has none."""
    return ids.replace_strict(values, default=None, return_dtype=pl.String)


def _read_people(context: SourceContext, concepts: Concepts) -> None:
    """Add the subjects, with the ZIP codes of their locations."""
    zip_by_location: dict[str, str] = {}
    for rows in context.rows("location", ["location_id"], ["zip"]):
        zip_by_location.update(pl.DataFrame([rows.ids("location_id"), rows.text("zip")]).drop_nulls().iter_rows())
    optional = ["month_of_birth", "day_of_birth", "location_id", "care_site_id"]
    for name in ("gender", "race", "ethnicity"):
        optional += [f"{name}_concept_id", f"{name}_source_value"]
    for rows in context.rows("person", ["person_id", "year_of_birth"], optional):
        birth_date = _birth_dates(rows)
        race = _demographic(rows, concepts, "race", _RACES)
        ethnicity = _demographic(rows, concepts, "ethnicity", _ETHNICITIES)
        people = _id_columns(rows).with_columns(
            birth_date=birth_date,
            sex=_map_ids(rows.ids("gender_concept_id"), _SEXES).fill_null(sexes(rows.text("gender_source_value"))),
            zip=_map_ids(rows.ids("location_id"), zip_by_location),
            site=rows.ids("care_site_id"),
            race=race,
            ethnicity=ethnicity,
        )
        context.writer.add_subjects(rows.table, people)


def _birth_dates(rows: Rows) -> pl.Expr:
    """Combine the year, month and day of birth. A missing month or day is taken as the first."""
    year = rows.numbers("year_of_birth").cast(pl.Int32, strict=False)
    month = rows.numbers("month_of_birth").cast(pl.Int32, strict=False).fill_null(1)
    day = rows.numbers("day_of_birth").cast(pl.Int32, strict=False).fill_null(1)
    return pl.format("{}-{}-{}", year, month, day).str.to_datetime("%Y-%m-%d", strict=False)


def _demographic(rows: Rows, concepts: Concepts, prefix: str, standard_names: dict[str, str]) -> pl.Series:
    """Name a race or ethnicity by its standard concept, else by the vocabulary, else by its source value."""
    names = _map_ids(rows.ids(f"{prefix}_concept_id"), standard_names)
    names = names.fill_null(concepts.look_up(rows, f"{prefix}_concept_id")["name"])
    return normalise_names(names.fill_null(rows.text(f"{prefix}_source_value")))


def _read_visits(context: SourceContext) -> None:
    """Add the visits as stays. One of an unknown type is an outpatient visit."""
    required = ["person_id", "visit_occurrence_id", "visit_concept_id", "visit_start_date", "visit_end_date"]
    stay_types = _STAY_TYPES | dict(context.data.encounter_types)
    for rows in context.rows("visit_occurrence", required, ["visit_start_datetime", "visit_end_datetime"]):
        start = _times(rows, "visit_start")
        stays = _id_columns(rows).with_columns(
            start=start.earliest,
            start_known_at=start.latest,
            end=_times(rows, "visit_end").latest,
            stay_type=_map_ids(rows.ids("visit_concept_id"), stay_types).fill_null("outpatient"),
        )
        stays = rows.account.drop(stays, pl.col("stay_type") == "ignore", "a type that the study ignores")
        context.writer.add_stays(rows.table, stays)


def _read_domain(context: SourceContext, concepts: Concepts, table: str, domain: Domain) -> None:
    """Add the events of one clinical table, and the descriptions of their codes."""
    required = ["person_id", f"{domain.prefix}_concept_id", f"{domain.time_prefix}_date"]
    optional = [
        f"{domain.prefix}_source_value",
        f"{domain.prefix}_source_concept_id",
        f"{domain.prefix}_type_concept_id",
        f"{domain.time_prefix}_datetime",
        "visit_occurrence_id",
        "value_as_number",
        "value_as_string",
        "value_as_concept_id",
        "value_source_value",
        "unit_concept_id",
        "unit_source_value",
    ]
    for rows in context.rows(table, required, optional):
        times = _times(rows, domain.time_prefix)
        codes = concepts.codes(rows, domain.prefix, domain.kind, times.earliest)
        context.writer.describe(codes)
        events = _id_columns(rows).with_columns(
            codes["code"],
            time=times.earliest,
            unit=_units(rows, concepts),
            billing=_may_come_from_bill(rows, domain),
            **result_columns(rows.numbers("value_as_number"), _result_texts(rows, concepts)),
        )
        kind = _event_kind(domain)
        lab_result_time = pl.when(kind == "lab").then(pl.col("time") + duration(context.data.lab_delay))
        events = events.with_columns(kind=kind, known_at=pl.max_horizontal(times.latest, lab_result_time))
        events = rows.account.drop(events, pl.col("time").is_null(), "no time")
        context.writer.add_events(rows.table, split_pressures(events))


def _units(rows: Rows, concepts: Concepts) -> pl.Series:
    """Name each unit by its concept's code, else by its source value, else by its concept id."""
    unit = concepts.look_up(rows, "unit_concept_id")
    return unit["value"].fill_null(rows.text("unit_source_value")).fill_null("OMOP/" + unit["id"].cast(pl.String))


def _result_texts(rows: Rows, concepts: Concepts) -> pl.Series:
    """Read each result as text: its string, else its concept's name, else its source value."""
    concept_names = concepts.look_up(rows, "value_as_concept_id")["name"]
    return rows.text("value_as_string").fill_null(concept_names).fill_null(rows.text("value_source_value"))


def _may_come_from_bill(rows: Rows, domain: Domain) -> pl.Series:
    """Mark the diagnoses and procedures whose type does not show that they were written during care."""
    types = rows.ids(f"{domain.prefix}_type_concept_id")
    is_written_during_care = types.is_in(_TYPES_WRITTEN_DURING_CARE).fill_null(False)
    return ~is_written_during_care & (domain.kind in ("diagnosis", "procedure"))


def _event_kind(domain: Domain) -> pl.Expr:
    """Return the kind of event that a code implies, or else that of its table."""
    code = pl.col("code")
    return (
        pl.when(code.is_in(VITAL_CODES))
        .then(pl.lit("vital"))
        .when(code.str.contains(_ICD_DIAGNOSIS))
        .then(pl.lit("diagnosis"))
        .when(code.str.contains(_CPT_RADIOLOGY))
        .then(pl.lit("imaging"))
        .otherwise(pl.lit(domain.kind))
    )


def _read_notes(context: SourceContext, concepts: Concepts) -> None:
    optional = ["note_datetime", "note_type_concept_id", "note_class_concept_id", "note_title", "visit_occurrence_id"]
    for rows in context.rows("note", ["person_id", "note_date", "note_text"], optional):
        times = _times(rows, "note")
        note_type = _note_types(rows, concepts, context.data)
        notes = _id_columns(rows).with_columns(
            time=times.earliest, known_at=times.latest, note_type=note_type, text_value=rows.note_text("note_text")
        )
        context.add_notes(rows.table, notes)


def _note_types(rows: Rows, concepts: Concepts, data: Data) -> pl.Expr:
    """Name each note's type by its class and title, or else by its type concept. Discharge summaries get one name."""
    class_name = concepts.look_up(rows, "note_class_concept_id")["name"]
    type_name = concepts.look_up(rows, "note_type_concept_id")["name"]
    title = rows.text("note_title")
    class_and_title = pl.when(class_name.str.to_lowercase() != title.str.to_lowercase()).then(class_name + ": " + title)
    has_summary_type = rows.ids("note_type_concept_id").is_in(_DISCHARGE_SUMMARY_TYPES)
    has_summary_title = note_codes(title, data.summary_types) == SUMMARY
    summary = pl.when(has_summary_type | has_summary_title).then(pl.lit("discharge summary"))
    return pl.coalesce(summary, class_and_title, class_name, title, type_name)
