"""The OMOP Common Data Model, 5.3 and 5.4."""

from dataclasses import dataclass

import polars as pl

from forechart.errors import InputError
from forechart.reading import Rows, find_table
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import (
    VITAL_CODES,
    day_end,
    group_names,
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
    prefix: str
    time: str  # before _date and _datetime
    kind: str


_DOMAINS = {
    "condition_occurrence": Domain("condition", "condition_start", "diagnosis"),
    "procedure_occurrence": Domain("procedure", "procedure", "procedure"),
    "drug_exposure": Domain("drug", "drug_exposure_start", "medication"),
    "measurement": Domain("measurement", "measurement", "lab"),
    "observation": Domain("observation", "observation", "other"),
}
_TABLES = ("person", "location", "visit_occurrence", *_DOMAINS, "note", "death", "concept")
_VISITS = dict.fromkeys(["9201", "262", "8717", "32037"], "inpatient") | dict.fromkeys(["9203", "8870"], "emergency")
_RACES = {
    "8527": "white",
    "8516": "black or african american",
    "8515": "asian",
    "8657": "american indian or alaska native",
    "8557": "native hawaiian or other pacific islander",
}
_ETHNICITIES = {"38003563": "hispanic or latino", "38003564": "not hispanic or latino"}
# Problem lists, chief complaints and orders are written during care. Any other type may come from a bill.
_TYPES_KNOWN_AT_ONCE = ["32840", "38000245", "32822", "42894222", "32833", "38000275"]
_SUMMARY_TYPES = ["32823", "44814637"]


def locate(data: Data) -> Files:
    files = {table: [] if table in data.skip_tables else find_table(data.path, table) for table in _TABLES}
    if not files["person"]:
        raise InputError(f"{data.path} has no person table.", "Point the data path at the folder of OMOP tables.")
    return files


def read(context: SourceContext) -> None:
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


def _when(rows: Rows, stem: str) -> tuple[pl.Series, pl.Series]:
    time = rows.times(f"{stem}_datetime").earliest.fill_null(rows.times(f"{stem}_date").earliest)
    return time, pl.select(pl.when(time == time.dt.truncate("1d")).then(day_end(time)).otherwise(time)).to_series()


def _keys(rows: Rows) -> pl.DataFrame:
    return pl.DataFrame(
        {"subject_id": rows.ids("person_id"), "stay_id": rows.ids("visit_occurrence_id").replace("0", None)}
    )


def _named(ids: pl.Series, names: dict[str, str]) -> pl.Series:
    return ids.replace_strict(names, default=None, return_dtype=pl.String)


def _read_people(context: SourceContext, concepts: Concepts) -> None:
    zips: dict[str, str] = {}
    for rows in context.rows("location", ["location_id"], ["zip"]):
        zips.update(pl.DataFrame([rows.ids("location_id"), rows.text("zip")]).drop_nulls().iter_rows())
    optional = ["month_of_birth", "day_of_birth", "location_id", "care_site_id"]
    optional += [
        f"{name}_{part}" for name in ("gender", "race", "ethnicity") for part in ("concept_id", "source_value")
    ]
    for rows in context.rows("person", ["person_id", "year_of_birth"], optional):
        year, month, day = (
            rows.numbers(f"{part}_of_birth").cast(pl.Int32, strict=False) for part in ("year", "month", "day")
        )
        born = pl.format("{}-{}-{}", year, month.fill_null(1), day.fill_null(1)).str.to_datetime(
            "%Y-%m-%d", strict=False
        )
        groups = {
            name: group_names(
                _named(rows.ids(f"{name}_concept_id"), known)
                .fill_null(concepts.look_up(rows, f"{name}_concept_id")["name"])
                .fill_null(rows.text(f"{name}_source_value"))
            )
            for name, known in (("race", _RACES), ("ethnicity", _ETHNICITIES))
        }
        people = _keys(rows).with_columns(
            birth_date=born,
            sex=_named(rows.ids("gender_concept_id"), {"8507": "male", "8532": "female"}).fill_null(
                sexes(rows.text("gender_source_value"))
            ),
            zip=_named(rows.ids("location_id"), zips),
            site=rows.ids("care_site_id"),
            **groups,
        )
        context.writer.add_subjects(rows.table, people)


def _read_visits(context: SourceContext) -> None:
    required = ["person_id", "visit_occurrence_id", "visit_concept_id", "visit_start_date", "visit_end_date"]
    types = _VISITS | dict(context.data.encounter_types)
    for rows in context.rows("visit_occurrence", required, ["visit_start_datetime", "visit_end_datetime"]):
        start, start_known_at = _when(rows, "visit_start")
        stays = _keys(rows).with_columns(
            start=start,
            start_known_at=start_known_at,
            end=_when(rows, "visit_end")[1],
            stay_type=_named(rows.ids("visit_concept_id"), types).fill_null("outpatient"),
        )
        context.writer.add_stays(
            rows.table,
            rows.account.drop(stays, pl.col("stay_type") == "ignore", "a type that the study ignores"),
        )


def _read_domain(context: SourceContext, concepts: Concepts, table: str, domain: Domain) -> None:
    prefix = domain.prefix
    optional = [f"{prefix}_{name}" for name in ("source_value", "source_concept_id", "type_concept_id")]
    optional += [
        f"{domain.time}_datetime",
        "visit_occurrence_id",
        "value_as_number",
        "value_as_string",
        "value_as_concept_id",
    ]
    optional += ["value_source_value", "unit_concept_id", "unit_source_value"]
    for rows in context.rows(table, ["person_id", f"{prefix}_concept_id", f"{domain.time}_date"], optional):
        time, known_at = _when(rows, domain.time)
        codes = concepts.codes(rows, prefix, domain.kind, time)
        context.writer.describe(codes)
        answer, unit = (concepts.look_up(rows, name) for name in ("value_as_concept_id", "unit_concept_id"))
        written = rows.text("value_as_string").fill_null(answer["name"]).fill_null(rows.text("value_source_value"))
        code = pl.col("code")
        kind = (
            pl.when(code.is_in(VITAL_CODES)).then(pl.lit("vital"))
            .when(code.str.contains(r"^ICD(9|10)CM/")).then(pl.lit("diagnosis"))
            .when(code.str.contains(r"^CPT/7\d{4}$")).then(pl.lit("imaging"))
            .otherwise(pl.lit(domain.kind))
        )  # fmt: skip
        events = _keys(rows).with_columns(
            codes["code"],
            time=time,
            unit=unit["value"]
            .fill_null(rows.text("unit_source_value"))
            .fill_null("OMOP/" + unit["id"].cast(pl.String)),
            billing=~rows.ids(f"{prefix}_type_concept_id").is_in(_TYPES_KNOWN_AT_ONCE).fill_null(False)
            & (domain.kind in ("diagnosis", "procedure")),
            **result_columns(rows.numbers("value_as_number"), written),
        )
        reported = pl.when(kind == "lab").then(pl.col("time") + duration(context.data.lab_delay))
        events = events.with_columns(kind=kind, known_at=pl.max_horizontal(known_at, reported))
        events = rows.account.drop(events, pl.col("time").is_null(), "no time")
        context.writer.add_events(rows.table, split_pressures(events))


def _read_notes(context: SourceContext, concepts: Concepts) -> None:
    optional = [
        "note_datetime",
        "note_type_concept_id",
        "note_class_concept_id",
        "note_title",
        "visit_occurrence_id",
    ]
    for rows in context.rows("note", ["person_id", "note_date", "note_text"], optional):
        time, known_at = _when(rows, "note")
        own_class, own_type = (concepts.look_up(rows, f"note_{name}_concept_id")["name"] for name in ("class", "type"))
        title = rows.text("note_title")
        named = pl.when(own_class.str.to_lowercase() != title.str.to_lowercase()).then(own_class + ": " + title)
        is_summary = rows.ids("note_type_concept_id").is_in(_SUMMARY_TYPES) | (
            note_codes(title, context.data.summary_types) == SUMMARY
        )
        note_type = pl.coalesce(
            pl.when(is_summary).then(pl.lit("discharge summary")), named, own_class, title, own_type
        )
        context.add_notes(
            rows.table,
            _keys(rows).with_columns(
                time=time, known_at=known_at, note_type=note_type, text_value=rows.note_text("note_text")
            ),
        )
