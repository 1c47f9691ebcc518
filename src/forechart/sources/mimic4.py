"""MIMIC-IV: the hosp module, and the ed, note and icu modules where they are present."""

from datetime import timedelta

import polars as pl

from forechart.reading import Rows
from forechart.sources import mimic
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import day_end, result_columns, sexes, split_pressures
from forechart.study.data import Data

_MODULES = {
    "hosp": (
        *("patients", "admissions", "d_labitems", "labevents"),
        *("diagnoses_icd", "procedures_icd", "prescriptions", "omr"),
    ),
    "ed": ("edstays", "diagnosis", "triage", "vitalsign", "pyxis"),
    "note": ("discharge", "radiology"),
    "icu": ("chartevents",),
}
_ED_VITALS = {
    "temperature": "temperature (F)",
    "heartrate": "heart rate",
    "resprate": "respiratory rate",
    "o2sat": "oxygen saturation",
    "sbp": "systolic pressure",
    "dbp": "diastolic pressure",
    "pain": "pain score",
    "acuity": "triage acuity",
}
_TRIAGE_DELAY = timedelta(hours=1)


def locate(data: Data) -> Files:
    return mimic.locate_tables(data, dict(_MODULES))


def read(context: SourceContext) -> None:
    context.writer.ledger.assume(
        f"Labs and notes are known at `storetime`. A lab with none is known {context.data.lab_delay} after its draw.",
        "A discharge note is known no earlier than the end of its chart date.",
        "Prescriptions are known at `starttime`, `omr` rows at the end of their day, and triage 1h after arrival.",
    )
    races = mimic.read_admissions(context, race_column="race")
    for rows in context.rows("patients", ["subject_id", "gender", "anchor_age", "anchor_year"]):
        year = (rows.numbers("anchor_year") - rows.numbers("anchor_age")).cast(pl.Int32, strict=False)
        subjects = {
            "subject_id": rows.ids("subject_id"),
            "sex": sexes(rows.text("gender")),
            "birth_date": (year.cast(pl.String) + "-01-01").str.to_datetime("%Y-%m-%d", strict=False),
        }
        context.writer.add_subjects(rows.table, pl.DataFrame(subjects).join(races, on="subject_id", how="left"))
    mimic.read_labs(context)
    mimic.read_billing(context, "diagnoses_icd", "diagnosis", "icd_code")
    mimic.read_billing(context, "procedures_icd", "procedure", "icd_code")
    mimic.read_drugs(context, "prescriptions", name="drug", time="starttime")
    mimic.read_charted_vitals(context)
    _read_outpatient_measurements(context)
    _read_emergency_department(context)
    _read_notes(context)


def _read_outpatient_measurements(context: SourceContext) -> None:
    for rows in context.rows("omr", ["subject_id", "chartdate", "result_name", "result_value"]):
        rows, when = mimic.timed(rows, "chartdate")
        measured = mimic.keys(rows).with_columns(
            time=when["earliest"],
            known_at=day_end(when["earliest"]),
            kind=pl.lit("vital"),
            code="VITAL/" + rows.text("result_name"),
            **result_columns(rows.numbers("result_value"), rows.text("result_value")),
        )
        context.writer.add_events(rows.table, split_pressures(measured))


def _read_emergency_department(context: SourceContext) -> None:
    arrivals: dict[str, object] = {}
    for rows in context.rows("edstays", ["subject_id", "stay_id", "intime", "outtime"], ["hadm_id"]):
        stays = mimic.keys(rows, "stay_id").with_columns(
            start=rows.times("intime").earliest,
            end=rows.times("outtime").latest,
            stay_type=pl.lit("emergency"),
            admission_id=rows.ids("hadm_id"),
        )
        context.writer.add_stays(rows.table, stays)
        arrivals.update(stays.select("stay_id", "start").drop_nulls().iter_rows())
    mimic.read_billing(context, "diagnosis", "diagnosis", "icd_code", stay="stay_id")
    mimic.read_drugs(context, "pyxis", name="name", time="charttime", stay="stay_id")
    for rows in context.rows("triage", ["subject_id", "stay_id"], list(_ED_VITALS)):
        arrived = rows.ids("stay_id").replace_strict(arrivals, default=None, return_dtype=pl.Datetime("us"))
        _add_vitals(context, rows, arrived, arrived + _TRIAGE_DELAY)
    for rows in context.rows("vitalsign", ["subject_id", "stay_id", "charttime"], list(_ED_VITALS)):
        _add_vitals(context, rows, *rows.times("charttime"))


def _add_vitals(context: SourceContext, rows: Rows, time: pl.Series, known_at: pl.Series) -> None:
    values = {f"VITAL/{name}": rows.numbers(column) for column, name in _ED_VITALS.items()}
    wide = mimic.keys(rows, "stay_id").with_columns(time=time, known_at=known_at, kind=pl.lit("vital"), **values)
    wide = rows.account.drop(wide, pl.col("time").is_null(), "no time")
    wide = rows.account.drop(wide, pl.all_horizontal(pl.col(list(values)).is_null()), "no value")
    index = [name for name in wide.columns if name not in values]
    long = wide.unpivot(list(values), index=index, variable_name="code", value_name="numeric_value")
    context.writer.add_events(rows.table, long.drop_nulls("numeric_value"))


def _read_notes(context: SourceContext) -> None:
    for table in _MODULES["note"]:
        for rows in context.rows(table, ["subject_id", "hadm_id", "charttime", "text"], ["storetime"]):
            charted = rows.times("charttime")
            earliest = day_end(charted.earliest) if table == "discharge" else charted.latest
            notes = mimic.keys(rows).with_columns(
                time=charted.earliest,
                known_at=pl.max_horizontal(rows.times("storetime").latest, earliest),
                note_type=pl.lit(table),
                text_value=rows.note_text("text"),
            )
            context.add_notes(rows.table, notes)
