"""Read the tables that MIMIC-III and MIMIC-IV have in common."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from forechart.codes.cells import with_codes
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows, find_table
from forechart.reading.numbers import numbers_in_text
from forechart.reading.times import Times
from forechart.sources.context import SourceContext, fixed_columns, tables_to_read, warn_of_numeric_icd9
from forechart.sources.facts import day_end, normalise_names
from forechart.sources.results import PLACEHOLDER_NUMBERS, result_columns
from forechart.sources.workers import add_rows
from forechart.study.data import Data
from forechart.timeline.attributes import attribute_name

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
_ADMISSION_ATTRIBUTES = ("insurance", "language", "marital_status", "religion")
_HIDDEN = "___"  # what de-identification leaves
_FIRST_SENTENCE = r"(?s)^(.*?)[\s*]*(\.(\s\s.*)?)?$"  # without the star that marks it as abnormal
_VITAL_BY_ITEM_ID = {str(item): f"VITAL/{name}" for name, items in _ITEM_IDS_BY_VITAL.items() for item in items}


def locate_tables(data: Data, folders: dict[str, Sequence[str]]) -> dict[str, list[Path]]:
    """Find each table's files, in its module's folder or directly in the data folder."""
    wanted = tables_to_read(data, [name for tables in folders.values() for name in tables])
    files = {
        name: find_table(data.folder / module, name) or find_table(data.folder, name)
        for module, tables in folders.items()
        for name in tables
        if name in wanted
    }
    for name in ("patients", "admissions"):
        if not files.get(name):
            raise InputError(
                f"{data.folder} has no {name} table.",
                f"Point the data path at the folder of {data.format}'s CSV files.",
            )
    return files


def id_columns(rows: Rows, stay_column: str = "hadm_id") -> pl.DataFrame:
    """Return the rows' `subject_id`, `stay_id` and `file`, as a frame to which other columns can be added."""
    return pl.DataFrame({"subject_id": rows.ids("subject_id"), "stay_id": rows.ids(stay_column), "file": rows.files})


def read_admissions(context: SourceContext, race_column: str) -> pl.DataFrame:
    """Add the stays and the deaths in them, and return each subject's race as first recorded."""
    wanted = [name for name in _ADMISSION_ATTRIBUTES if attribute_name(name) in context.attribute_names]
    optional = [race_column, "deathtime", "hospital_expire_flag", *wanted]
    in_file = set(map(attribute_name, context.unused_columns("admissions", ColumnSpec(["subject_id", "hadm_id"]))))
    context.offer_attributes(name for name in _ADMISSION_ATTRIBUTES if attribute_name(name) in in_file)
    attributes = []
    races = [pl.DataFrame(schema={"subject_id": pl.String, "race": pl.String, "race_known_at": pl.Datetime("us")})]
    for rows in context.rows("admissions", ["subject_id", "hadm_id", "admittime", "dischtime"], optional):
        start = rows.exact_times("admittime")
        stays = id_columns(rows).with_columns(
            start=start.earliest,
            start_known_at=start.latest,
            end=rows.times("dischtime").latest,  # midnight is written for a patient who died later that day
            written=pl.lit(rows.table),
            stay_type=pl.lit("inpatient"),
            died=rows.booleans("hospital_expire_flag"),
        )
        context.add_stays(rows.table, stays)
        if rows.has("deathtime") or rows.has("hospital_expire_flag"):
            context.writer.add_deaths(rows.table, _deaths(rows, rows.times("deathtime")), in_stays=True)
        attributes.append(stays.select("subject_id", time="start", **context.attribute_cells(rows)))
        races.append(
            stays.select("subject_id", race=normalise_names(rows.text(race_column)), race_known_at="start_known_at")
        )
    context.add_first_attributes("admissions", attributes)
    return pl.concat(races).drop_nulls().sort("race_known_at", "race").unique("subject_id", keep="first")


def _deaths(rows: Rows, times: Times) -> pl.DataFrame:
    return id_columns(rows).with_columns(earliest=times.earliest, latest=times.latest).drop_nulls("earliest")


def patient_rows(context: SourceContext, required: Sequence[str]) -> Iterator[Rows]:
    """Yield the batches of `patients`, and add the dates of death and the further columns that they hold."""
    context.writer.coverage.deaths_fix = "Keep `dod` in the patients table, or `deathtime` in admissions."
    spec = context.with_attributes("patients", ColumnSpec(required, ["dod"], can_be_renamed=False))
    for rows in context.rows_by_spec("patients", spec):
        context.add_attributes(rows.table, rows.ids("subject_id"), context.attribute_cells(rows))
        if rows.has("dod"):
            context.writer.add_deaths(rows.table, _deaths(rows, rows.times("dod")))
        yield rows


def read_icu_stays(context: SourceContext, id_column: str) -> None:
    """Add the ICU stays."""
    context.writer.coverage.icu_stays_fix = "Add MIMIC's icustays table to the data folder."
    for rows in context.rows("icustays", ["subject_id", "hadm_id", id_column, "intime", "outtime"]):
        start = rows.exact_times("intime")
        stays = id_columns(rows).with_columns(
            icu_stay_id=rows.ids(id_column),
            start=start.earliest,
            start_known_at=start.latest,
            end=rows.exact_times("outtime").latest,
        )
        context.writer.add_icu_stays(rows.table, stays)


def read_labs(context: SourceContext) -> None:
    """Add the lab results and their descriptions. One with no `storetime` is known after the study's lab delay."""
    for rows in context.rows("d_labitems", ["itemid", "label"], ["fluid"]):
        fluid = " (" + rows.text("fluid").str.to_lowercase() + ")"
        codes = {"code": "LAB/" + rows.ids("itemid"), "description": rows.text("label") + fluid.fill_null("")}
        context.describe(pl.DataFrame(codes))
    required = ["subject_id", "itemid", "charttime", "valuenum"]
    optional = ["hadm_id", "storetime", "value", "valueuom", "comments"]
    add_rows(context, "labevents", fixed_columns(required, optional), _add_labs)


def _add_labs(context: SourceContext, rows: Rows) -> None:
    rows, times = rows_with_time(rows, "charttime")
    numbers = rows.numbers("valuenum")
    texts = _lab_texts(rows, numbers)
    labs = id_columns(rows).with_columns(
        time=times["earliest"],
        latest=times["latest"],
        known_at=rows.exact_times("storetime").latest,
        is_result=True,
        kind=pl.lit("lab"),
        code="LAB/" + rows.ids("itemid"),
        unit=rows.text("valueuom"),
        **result_columns(numbers.fill_null(numbers_in_text(texts)), texts, rows.account),
    )
    context.add_events(rows.table, context.with_known_at(rows.table, labs))


def _lab_texts(rows: Rows, numbers: pl.Series) -> pl.Series:
    """Read the results that have no number. MIMIC-IV keeps many in `comments`, as in "<0.01.  See the ranges."."""
    is_needed = numbers.is_null() | numbers.is_in(PLACEHOLDER_NUMBERS)
    values = rows.column("value").where(is_needed).text().replace(_HIDDEN, None)
    if not rows.has("comments"):
        return values
    comments = rows.column("comments").where(is_needed & values.is_null()).text()
    distinct = comments.drop_nulls().unique()
    sentences = distinct.str.extract(_FIRST_SENTENCE).replace([_HIDDEN, ""], None)
    return values.fill_null(comments.replace_strict(distinct, sentences, default=None, return_dtype=pl.String))


def rows_with_time(rows: Rows, column: str) -> tuple[Rows, pl.DataFrame]:
    """Drop the rows that have no time. Return the rest, and the `earliest` and `latest` reading of their times."""
    times = pl.DataFrame(rows.exact_times(column)._asdict())
    return rows.drop(times["earliest"].is_null(), "no time"), times.drop_nulls("earliest")


def read_billing(context: SourceContext, table: str, kind: str, code_column: str, stay_column: str = "hadm_id") -> None:
    """Add a table of ICD diagnoses or procedures, which have a stay but no time."""
    required = ["subject_id", stay_column, code_column]
    if code_column == "icd_code":  # MIMIC-III has `icd9_code`, and no column of versions
        required.append("icd_version")
    add_rows(context, table, fixed_columns(required), partial(_add_billing, kind, code_column, stay_column))


def _add_billing(kind: str, code_column: str, stay_column: str, context: SourceContext, rows: Rows) -> None:
    version = _icd_versions(rows, code_column) if rows.has("icd_version") else pl.lit("ICD9")
    events = id_columns(rows, stay_column).with_columns(
        kind=pl.lit(kind), code=rows.codes(code_column), system=version, written_system=version, billing=True
    )
    events = with_codes(events)
    context.count_systems(events["written_system"], events["code"])
    warn_of_numeric_icd9(rows, code_column, events["code"])
    context.add_events(rows.table, events)


def _icd_versions(rows: Rows, code_column: str) -> pl.Series:
    versions = rows.ids("icd_version")
    lacks_version = rows.codes(code_column).is_not_null() & ~versions.str.contains("9|10").fill_null(False)
    rows.column("icd_version").refuse(lacks_version, "codes have no ICD version", "Give each as 9 or 10.")
    return versions


def read_drugs(
    context: SourceContext, table: str, name_column: str, time_column: str, stay_column: str = "hadm_id"
) -> None:
    """Add a table of medications, each coded by its drug's name."""
    spec = fixed_columns(["subject_id", stay_column, time_column, name_column], ["stoptime"])
    add_rows(context, table, spec, partial(_add_drugs, name_column, time_column, stay_column))


def _add_drugs(name_column: str, time_column: str, stay_column: str, context: SourceContext, rows: Rows) -> None:
    is_date_only = time_column == "startdate"
    rows, times = rows_with_time(rows, time_column)
    stopped_first = rows.exact_times("stoptime").latest < times["earliest"]
    rows.account.remark("stopped before their start: kept as orders", stopped_first.sum())
    drugs = id_columns(rows, stay_column).with_columns(
        time=times["earliest"],
        known_at=day_end(times["earliest"]) if is_date_only else times["latest"],
        kind=pl.lit("medication"),
        code="DRUG/" + normalise_names(rows.text(name_column)),
    )
    context.add_events(rows.table, drugs)


def read_charted_vitals(context: SourceContext) -> None:
    """Add the vital signs from `chartevents`, and count its other rows as dropped."""
    required = ["subject_id", "hadm_id", "itemid", "charttime", "valuenum"]
    add_rows(context, "chartevents", fixed_columns(required, ["storetime", "error", "warning"]), _add_charted_vitals)


def _add_charted_vitals(context: SourceContext, rows: Rows) -> None:
    is_vital = rows.ids("itemid").is_in(list(_VITAL_BY_ITEM_ID)).fill_null(False)
    rows = rows.drop(~is_vital, "not a vital sign")
    rows = rows.drop(rows.numbers("error") == 1, "marked as an error")
    rows.account.remark("marked with a warning: kept", (rows.numbers("warning") == 1).sum())
    rows, times = rows_with_time(rows, "charttime")
    vitals = id_columns(rows).with_columns(
        time=times["earliest"],
        known_at=rows.exact_times("storetime").latest.fill_null(times["latest"]),
        kind=pl.lit("vital"),
        code=rows.ids("itemid").replace_strict(_VITAL_BY_ITEM_ID, return_dtype=pl.String),
        **result_columns(rows.numbers("valuenum"), rows.text("value"), rows.account),
    )
    context.add_events(rows.table, vitals)
