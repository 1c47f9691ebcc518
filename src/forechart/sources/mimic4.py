"""Read MIMIC-IV: the hosp module, and the ed, note and icu modules where they are present."""

from datetime import timedelta
from functools import partial

import polars as pl

from forechart.reading import Rows
from forechart.reading.numbers import numbers_in_text
from forechart.sources import mimic
from forechart.sources.context import Files, SourceContext, fixed_columns
from forechart.sources.facts import day_end
from forechart.sources.results import has_value, result_columns, split_pressures
from forechart.sources.workers import add_rows
from forechart.study.data import Data
from forechart.timeline.death_events import is_fatal

_TABLES_BY_MODULE = {
    "hosp": (
        *("patients", "admissions", "d_labitems", "labevents"),
        *("diagnoses_icd", "procedures_icd", "prescriptions", "omr"),
    ),
    "ed": ("edstays", "diagnosis", "triage", "vitalsign", "pyxis"),
    "note": ("discharge", "radiology"),
    "icu": ("icustays", "chartevents"),
}
_ED_VITAL_BY_COLUMN = {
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
DEATH_FOLLOW_UP = timedelta(days=365)  # `dod` is censored one year after the last discharge


def locate(data: Data) -> Files:
    """Find the tables of each module."""
    return mimic.locate_tables(data, dict(_TABLES_BY_MODULE))


def read(context: SourceContext) -> None:
    """Write the stays, subjects, events and notes to the timeline."""
    context.writer.ledger.assume(
        "Labs and notes are known at `storetime`.",
        "A discharge note is known no earlier than the end of its chart date.",
        "Prescriptions are known at `starttime`, `omr` rows at the end of their day, and triage 1h after arrival.",
    )
    races = mimic.read_admissions(context, race_column="race")
    _read_patients(context, races)
    context.writer.coverage.death_follow_up = DEATH_FOLLOW_UP
    mimic.read_icu_stays(context, "stay_id")
    mimic.read_labs(context)
    mimic.read_billing(context, "diagnoses_icd", "diagnosis", "icd_code")
    mimic.read_billing(context, "procedures_icd", "procedure", "icd_code")
    mimic.read_drugs(context, "prescriptions", name_column="drug", time_column="starttime")
    mimic.read_charted_vitals(context)
    _read_outpatient_measurements(context)
    _read_emergency_department(context)
    _read_notes(context)


def _read_patients(context: SourceContext, races: pl.DataFrame) -> None:
    """Add the subjects. MIMIC-IV gives only an age in an anchor year, so each birth date is a January 1."""
    for rows in mimic.patient_rows(context, ["subject_id", "gender", "anchor_age", "anchor_year"]):
        birth_year = (rows.numbers("anchor_year") - rows.numbers("anchor_age")).cast(pl.Int32, strict=False)
        subjects = {
            "subject_id": rows.ids("subject_id"),
            "sex": context.read_sexes(rows.table, rows.text("gender")),
            "birth_date": (birth_year.cast(pl.String) + "-01-01").str.to_datetime("%Y-%m-%d", strict=False),
        }
        context.writer.add_subjects(rows.table, pl.DataFrame(subjects).join(races, on="subject_id", how="left"))


def _read_outpatient_measurements(context: SourceContext) -> None:
    """Add the weights, blood pressures and other results in `omr`, which have a date but no time."""
    spec = fixed_columns(["subject_id", "chartdate", "result_name", "result_value"])
    add_rows(context, "omr", spec, _add_outpatient_measurements)


def _add_outpatient_measurements(context: SourceContext, rows: Rows) -> None:
    rows, times = mimic.rows_with_time(rows, "chartdate")
    measurements = mimic.id_columns(rows).with_columns(
        time=times["earliest"],
        known_at=day_end(times["earliest"]),
        kind=pl.lit("vital"),
        code="VITAL/" + rows.text("result_name"),
        **_free_text_results(rows, "result_value"),
    )
    context.add_events(rows.table, split_pressures(measurements))


def _free_text_results(rows: Rows, column: str) -> dict[str, pl.Series | pl.Expr]:
    """Read a column that people typed into, where "7,8" is two ratings and no decimal comma."""
    texts = rows.text(column)
    return result_columns(numbers_in_text(texts), texts, rows.account)


def _read_emergency_department(context: SourceContext) -> None:
    """Add the ed module's stays, diagnoses, medications and vital signs. Triage takes its time from the arrival."""
    arrival_by_stay: dict[str, object] = {}
    for rows in context.rows("edstays", ["subject_id", "stay_id", "intime", "outtime"], ["hadm_id", "disposition"]):
        start = rows.exact_times("intime")
        stays = mimic.id_columns(rows, "stay_id").with_columns(
            start=start.earliest,
            start_known_at=start.latest,
            written=pl.lit(rows.table),
            end=rows.times("outtime").latest,
            stay_type=pl.lit("emergency"),
            admission_id=rows.ids("hadm_id"),
            died=pl.when(is_fatal(pl.lit(rows.text("disposition")))).then(True),
        )
        context.add_stays(rows.table, stays)
        arrival_by_stay.update(stays.select("stay_id", "start_known_at").drop_nulls().iter_rows())
    mimic.read_billing(context, "diagnosis", "diagnosis", "icd_code", stay_column="stay_id")
    mimic.read_drugs(context, "pyxis", name_column="name", time_column="charttime", stay_column="stay_id")
    vitals = list(_ED_VITAL_BY_COLUMN)
    add_rows(context, "triage", fixed_columns(["subject_id", "stay_id"], vitals), partial(_add_triage, arrival_by_stay))
    add_rows(context, "vitalsign", fixed_columns(["subject_id", "stay_id", "charttime"], vitals), _add_timed_ed_vitals)


def _add_triage(arrival_by_stay: dict[str, object], context: SourceContext, rows: Rows) -> None:
    arrival = rows.ids("stay_id").replace_strict(arrival_by_stay, default=None, return_dtype=pl.Datetime("us"))
    _add_ed_vitals(context, rows, arrival, arrival + _TRIAGE_DELAY)


def _add_timed_ed_vitals(context: SourceContext, rows: Rows) -> None:
    _add_ed_vitals(context, rows, *rows.exact_times("charttime")[:2])


def _add_ed_vitals(context: SourceContext, rows: Rows, time: pl.Series, known_at: pl.Series) -> None:
    """Add one event per value of a batch that has one column per vital sign."""
    common = mimic.id_columns(rows, "stay_id").with_columns(time=time, known_at=known_at, kind=pl.lit("vital"))
    rows, common = rows.drop(time.is_null(), "no time"), common.drop_nulls("time")
    parts, has_event = [], pl.repeat(False, common.height, eager=True)
    for column, name in _ED_VITAL_BY_COLUMN.items():
        is_typed = column == "pain"
        results = (
            _free_text_results(rows, column)
            if is_typed
            else result_columns(rows.numbers(column), rows.text(column), rows.account)
        )
        cells = common.with_columns(code=pl.lit(f"VITAL/{name}"), is_extra=has_event, **results)
        has_event = has_event | cells.select(has_value()).to_series()
        parts.append(cells.filter(has_value()))
    rows.account.count_dropped("no value", int((~has_event).sum()))
    context.add_events(rows.table, split_pressures(pl.concat(parts)))


def _read_notes(context: SourceContext) -> None:
    """Add the discharge and radiology notes, each known at its `storetime` but never before it was charted."""
    for table in _TABLES_BY_MODULE["note"]:
        add_rows(
            context, table, fixed_columns(["subject_id", "hadm_id", "charttime", "text"], ["storetime"]), _add_notes
        )


def _add_notes(context: SourceContext, rows: Rows) -> None:
    table = rows.table
    chart_time = rows.exact_times("charttime")
    latest = day_end(chart_time.earliest) if table == "discharge" else chart_time.latest
    notes = mimic.id_columns(rows).with_columns(
        time=chart_time.earliest,
        latest=latest,
        known_at=rows.exact_times("storetime").latest,
        note_type=pl.lit(table),
        code=pl.lit(table),
        is_result=table == "radiology",
        text_value=rows.note_text("text"),
    )
    notes = context.with_known_at(rows.table, notes)
    context.add_notes(rows.table, notes.with_columns(known_at=pl.max_horizontal("known_at", "latest")))
