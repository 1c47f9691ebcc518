"""Read the tables that MIMIC-III and MIMIC-IV have in common."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from forechart.codes.systems import normalise_codes
from forechart.errors import InputError, StudyError
from forechart.reading import Rows, find_table
from forechart.sources.context import SourceContext
from forechart.sources.facts import day_end, normalise_names, result_columns
from forechart.study.data import Data
from forechart.study.section import duration, suggestion

_ITEM_IDS_BY_VITAL = {
    "heart rate": (211, 220045),
    "systolic pressure": (51, 442, 455, 6701, 220050, 220179),
    "diastolic pressure": (8368, 8440, 8441, 8555, 220051, 220180),
    "mean pressure": (52, 443, 456, 6702, 220052, 220181, 225312),
    "respiratory rate": (615, 618, 220210, 224690),
    "temperature (F)": (678, 223761),
    "temperature (C)": (676, 223762),
    "oxygen saturation": (646, 220277),
}
_VITAL_BY_ITEM_ID = {str(item): f"VITAL/{name}" for name, items in _ITEM_IDS_BY_VITAL.items() for item in items}


def locate_tables(data: Data, folders: dict[str, Sequence[str]]) -> dict[str, list[Path]]:
    """Find each table's files, in its module's folder or directly in the data folder."""
    names = [name for tables in folders.values() for name in tables]
    skipped = [name.lower() for name in data.skip_tables]
    for name in skipped:
        if name not in names:
            raise StudyError(f"skip_tables: '{name}' is not read from {data.format}.", suggestion(name, names))
    files = {
        name: find_table(data.path / module, name) or find_table(data.path, name)
        for module, tables in folders.items()
        for name in tables
        if name not in skipped
    }
    for name in ("patients", "admissions"):
        if not files.get(name):
            raise InputError(
                f"{data.path} has no {name} table.",
                f"Point the data path at the folder of {data.format}'s CSV files.",
            )
    return files


def id_columns(rows: Rows, stay_column: str = "hadm_id") -> pl.DataFrame:
    """Return the rows' `subject_id` and `stay_id`, as a frame to which other columns can be added."""
    return pl.DataFrame({"subject_id": rows.ids("subject_id"), "stay_id": rows.ids(stay_column)})


def read_admissions(context: SourceContext, race_column: str) -> pl.DataFrame:
    """Add the stays, and return each subject's race as first recorded."""
    races = [pl.DataFrame(schema={"subject_id": pl.String, "race": pl.String, "race_known_at": pl.Datetime("us")})]
    for rows in context.rows("admissions", ["subject_id", "hadm_id", "admittime", "dischtime"], [race_column]):
        start = rows.times("admittime")
        stays = id_columns(rows).with_columns(
            start=start.earliest,
            start_known_at=start.latest,
            end=rows.times("dischtime").latest,
            stay_type=pl.lit("inpatient"),
        )
        context.writer.add_stays(rows.table, stays)
        races.append(
            stays.select("subject_id", race=normalise_names(rows.text(race_column)), race_known_at="start_known_at")
        )
    return pl.concat(races).drop_nulls().sort("race_known_at", "race").unique("subject_id", keep="first")


def read_labs(context: SourceContext) -> None:
    """Add the lab results and their descriptions. One with no `storetime` is known after the study's lab delay."""
    for rows in context.rows("d_labitems", ["itemid", "label"], ["fluid"]):
        fluid = " (" + rows.text("fluid").str.to_lowercase() + ")"
        codes = {"code": "LAB/" + rows.ids("itemid"), "description": rows.text("label") + fluid.fill_null("")}
        context.writer.describe(pl.DataFrame(codes))
    delay = duration(context.data.lab_delay)
    required = ["subject_id", "itemid", "charttime", "valuenum"]
    for rows in context.rows("labevents", required, ["hadm_id", "storetime", "value", "valueuom"]):
        rows, times = rows_with_time(rows, "charttime")
        labs = id_columns(rows).with_columns(
            time=times["earliest"],
            known_at=rows.times("storetime").latest.fill_null(times["latest"] + delay),
            kind=pl.lit("lab"),
            code="LAB/" + rows.ids("itemid"),
            unit=rows.text("valueuom"),
            **result_columns(rows.numbers("valuenum"), rows.text("value")),
        )
        context.writer.add_events(rows.table, labs)


def rows_with_time(rows: Rows, column: str) -> tuple[Rows, pl.DataFrame]:
    """Drop the rows that have no time. Return the rest, and the `earliest` and `latest` reading of their times."""
    times = pl.DataFrame(rows.exact_times(column)._asdict())
    return rows.drop(times["earliest"].is_null(), "no time"), times.drop_nulls()


def read_billing(context: SourceContext, table: str, kind: str, code_column: str, stay_column: str = "hadm_id") -> None:
    """Add a table of ICD diagnoses or procedures, which have a stay but no time."""
    has_version = code_column == "icd_code"  # MIMIC-III has `icd9_code`, and no column of versions
    required = ["subject_id", stay_column, code_column]
    if has_version:
        required.append("icd_version")
    for rows in context.rows(table, required):
        codes = normalise_codes(rows.codes(code_column), rows.text("icd_version") if has_version else "ICD9", kind)
        context.writer.add_events(rows.table, id_columns(rows, stay_column).with_columns(kind=pl.lit(kind), code=codes))


def read_drugs(
    context: SourceContext, table: str, name_column: str, time_column: str, stay_column: str = "hadm_id"
) -> None:
    """Add a table of medications, each coded by its drug's name."""
    is_date_only = time_column == "startdate"
    for rows in context.rows(table, ["subject_id", stay_column, time_column, name_column]):
        rows, times = rows_with_time(rows, time_column)
        drugs = id_columns(rows, stay_column).with_columns(
            time=times["earliest"],
            known_at=day_end(times["earliest"]) if is_date_only else times["latest"],
            kind=pl.lit("medication"),
            code="DRUG/" + normalise_names(rows.text(name_column)),
        )
        context.writer.add_events(rows.table, drugs)


def read_charted_vitals(context: SourceContext) -> None:
    """Add the vital signs from `chartevents`, and count its other rows as dropped."""
    required = ["subject_id", "hadm_id", "itemid", "charttime", "valuenum"]
    for rows in context.rows("chartevents", required, ["storetime", "error"]):
        is_vital = rows.ids("itemid").is_in(list(_VITAL_BY_ITEM_ID)).fill_null(False)
        rows = rows.drop(~is_vital, "not a vital sign")
        rows = rows.drop(rows.text("error") == "1", "marked as an error")
        rows, times = rows_with_time(rows, "charttime")
        vitals = id_columns(rows).with_columns(
            time=times["earliest"],
            known_at=rows.times("storetime").latest.fill_null(times["latest"]),
            kind=pl.lit("vital"),
            code=rows.ids("itemid").replace_strict(_VITAL_BY_ITEM_ID, return_dtype=pl.String),
            numeric_value=rows.numbers("valuenum"),
        )
        context.writer.add_events(rows.table, vitals)
