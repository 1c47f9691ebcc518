"""What MIMIC-III and MIMIC-IV share."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from forechart.codes.systems import spell_codes
from forechart.errors import InputError, StudyError
from forechart.reading import Rows, find_table
from forechart.sources.context import SourceContext
from forechart.sources.facts import day_end, group_names, result_columns
from forechart.study.data import Data
from forechart.study.section import duration, suggestion

_VITALS = {
    "heart rate": (211, 220045),
    "systolic pressure": (51, 442, 455, 6701, 220050, 220179),
    "diastolic pressure": (8368, 8440, 8441, 8555, 220051, 220180),
    "mean pressure": (52, 443, 456, 6702, 220052, 220181, 225312),
    "respiratory rate": (615, 618, 220210, 224690),
    "temperature (F)": (678, 223761),
    "temperature (C)": (676, 223762),
    "oxygen saturation": (646, 220277),
}
_VITAL_OF_ITEM = {str(item): f"VITAL/{name}" for name, items in _VITALS.items() for item in items}


def locate_tables(data: Data, folders: dict[str, Sequence[str]]) -> dict[str, list[Path]]:
    """Each table, in its module's folder or directly in the data folder."""
    names = [name for tables in folders.values() for name in tables]
    skipped = [name.lower() for name in data.skip_tables]
    for name in skipped:
        if name not in names:
            raise StudyError(f"skip_tables: '{name}' is not read from {data.format}.", suggestion(name, names))
    found = {
        name: find_table(data.path / module, name) or find_table(data.path, name)
        for module, tables in folders.items()
        for name in tables
        if name not in skipped
    }
    for name in ("patients", "admissions"):
        if not found.get(name):
            raise InputError(
                f"{data.path} has no {name} table.",
                f"Point the data path at the folder of {data.format}'s CSV files.",
            )
    return found


def keys(rows: Rows, stay: str = "hadm_id") -> pl.DataFrame:
    return pl.DataFrame({"subject_id": rows.ids("subject_id"), "stay_id": rows.ids(stay)})


def read_admissions(context: SourceContext, race_column: str) -> pl.DataFrame:
    """Add the stays, and return each subject's race as first recorded."""
    races = [pl.DataFrame(schema={"subject_id": pl.String, "race": pl.String, "race_known_at": pl.Datetime("us")})]
    for rows in context.rows("admissions", ["subject_id", "hadm_id", "admittime", "dischtime"], [race_column]):
        start = rows.times("admittime")
        stays = keys(rows).with_columns(
            start=start.earliest,
            start_known_at=start.latest,
            end=rows.times("dischtime").latest,
            stay_type=pl.lit("inpatient"),
        )
        context.writer.add_stays(rows.table, stays)
        races.append(
            stays.select("subject_id", race=group_names(rows.text(race_column)), race_known_at="start_known_at")
        )
    return pl.concat(races).drop_nulls().sort("race_known_at", "race").unique("subject_id", keep="first")


def read_labs(context: SourceContext) -> None:
    for rows in context.rows("d_labitems", ["itemid", "label"], ["fluid"]):
        fluid = " (" + rows.text("fluid").str.to_lowercase() + ")"
        codes = {"code": "LAB/" + rows.ids("itemid"), "description": rows.text("label") + fluid.fill_null("")}
        context.writer.describe(pl.DataFrame(codes))
    delay = duration(context.data.lab_delay)
    required = ["subject_id", "itemid", "charttime", "valuenum"]
    for rows in context.rows("labevents", required, ["hadm_id", "storetime", "value", "valueuom"]):
        rows, when = timed(rows, "charttime")
        labs = keys(rows).with_columns(
            time=when["earliest"],
            known_at=rows.times("storetime").latest.fill_null(when["latest"] + delay),
            kind=pl.lit("lab"),
            code="LAB/" + rows.ids("itemid"),
            unit=rows.text("valueuom"),
            **result_columns(rows.numbers("valuenum"), rows.text("value")),
        )
        context.writer.add_events(rows.table, labs)


def timed(rows: Rows, column: str) -> tuple[Rows, pl.DataFrame]:
    """The rows that have a time, with its `earliest` and `latest` reading."""
    when = pl.DataFrame(rows.times(column)._asdict())
    return rows.drop(when["earliest"].is_null(), "no time"), when.drop_nulls()


def read_billing(context: SourceContext, table: str, kind: str, code: str, stay: str = "hadm_id") -> None:
    versioned = ["icd_version"] if code == "icd_code" else []
    for rows in context.rows(table, ["subject_id", stay, code, *versioned]):
        codes = spell_codes(rows.codes(code), rows.text("icd_version") if versioned else "ICD9", kind)
        context.writer.add_events(rows.table, keys(rows, stay).with_columns(kind=pl.lit(kind), code=codes))


def read_drugs(context: SourceContext, table: str, name: str, time: str, stay: str = "hadm_id") -> None:
    for rows in context.rows(table, ["subject_id", stay, time, name]):
        rows, when = timed(rows, time)
        drugs = keys(rows, stay).with_columns(
            time=when["earliest"],
            known_at=day_end(when["earliest"]) if time == "startdate" else when["latest"],
            kind=pl.lit("medication"),
            code="DRUG/" + group_names(rows.text(name)),
        )
        context.writer.add_events(rows.table, drugs)


def read_charted_vitals(context: SourceContext) -> None:
    required = ["subject_id", "hadm_id", "itemid", "charttime", "valuenum"]
    for rows in context.rows("chartevents", required, ["storetime", "error"]):
        rows = rows.drop(~rows.ids("itemid").is_in(list(_VITAL_OF_ITEM)).fill_null(False), "not a vital sign")
        rows, when = timed(rows.drop(rows.text("error") == "1", "marked as an error"), "charttime")
        vitals = keys(rows).with_columns(
            time=when["earliest"],
            known_at=rows.times("storetime").latest.fill_null(when["latest"]),
            kind=pl.lit("vital"),
            code=rows.ids("itemid").replace_strict(_VITAL_OF_ITEM, return_dtype=pl.String),
            numeric_value=rows.numbers("valuenum"),
        )
        context.writer.add_events(rows.table, vitals)
