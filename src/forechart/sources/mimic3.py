"""Read MIMIC-III, as PhysioNet publishes it."""

from datetime import timedelta

import polars as pl

from forechart.reading import Rows
from forechart.sources import mimic
from forechart.sources.context import Files, SourceContext, fixed_columns
from forechart.sources.facts import day_end
from forechart.sources.results import is_report
from forechart.sources.workers import add_rows
from forechart.study.data import Data

_TABLES = (
    *("patients", "admissions", "icustays", "d_labitems", "labevents", "noteevents"),
    *("diagnoses_icd", "procedures_icd", "prescriptions", "chartevents"),
)
_DEATH_FOLLOW_UP = timedelta(days=90)  # of `dod`; it is longer for CareVue's patients, but this holds for all


def locate(data: Data) -> Files:
    """Find the tables, which all lie in one folder."""
    return mimic.locate_tables(data, {".": _TABLES})


def read(context: SourceContext) -> None:
    """Write the stays, subjects, events and notes to the timeline."""
    context.writer.ledger.assume(
        "Labs and radiology reports have no result time.",
        "Notes are known at `storetime`, else `charttime`, else the end of `chartdate`.",
        "Prescriptions are known at the end of their start date, and vital signs at `storetime`.",
    )
    races = mimic.read_admissions(context, race_column="ethnicity")
    _read_patients(context, races)
    context.writer.coverage.death_follow_up = _DEATH_FOLLOW_UP
    mimic.read_icu_stays(context, "icustay_id")
    mimic.read_labs(context)
    mimic.read_billing(context, "diagnoses_icd", "diagnosis", "icd9_code")
    mimic.read_billing(context, "procedures_icd", "procedure", "icd9_code")
    mimic.read_drugs(context, "prescriptions", name_column="drug", time_column="startdate")
    mimic.read_charted_vitals(context)
    _read_notes(context)


def _read_patients(context: SourceContext, races: pl.DataFrame) -> None:
    """Add the subjects, each with the race from their first admission that records one."""
    for rows in mimic.patient_rows(context, ["subject_id", "gender", "dob"]):
        subjects = {
            "subject_id": rows.ids("subject_id"),
            "sex": context.read_sexes(rows.table, rows.text("gender")),
            "birth_date": rows.births("dob"),
        }
        context.writer.add_subjects(rows.table, pl.DataFrame(subjects).join(races, on="subject_id", how="left"))


def _read_notes(context: SourceContext) -> None:
    """Add the notes, each known at its `storetime`. A report that has none is delayed as a lab is."""
    required = ["subject_id", "hadm_id", "chartdate", "category", "text"]
    add_rows(context, "noteevents", fixed_columns(required, ["charttime", "storetime", "iserror"]), _add_notes)


def _add_notes(context: SourceContext, rows: Rows) -> None:
    rows = rows.drop(rows.numbers("iserror") == 1, "marked as an error")
    chart_time = rows.exact_times("charttime")
    chart_date = rows.times("chartdate").earliest
    notes = mimic.id_columns(rows).with_columns(
        time=chart_time.earliest.fill_null(chart_date),
        latest=chart_time.latest.fill_null(day_end(chart_date)),
        known_at=rows.exact_times("storetime").latest,
        note_type=rows.text("category").replace("Nursing/other", "Nursing"),
        text_value=rows.note_text("text"),
    )
    notes = notes.with_columns(code="note_type", is_result=is_report(pl.col("note_type")))
    context.add_notes(rows.table, context.with_known_at(rows.table, notes))
