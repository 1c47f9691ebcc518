"""MEDS 0.3 and 0.4, with the code spellings of its MIMIC-IV conversion."""

import re

import polars as pl

from forechart.codes.systems import kind_of, spell_codes
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import day_end, group_names, note_codes, sexes, split_pressures
from forechart.study.data import Data
from forechart.timeline.schema import DEMOGRAPHICS, STAY_KEY, TIME

_WANTED = ColumnSpec(
    required=["subject_id", "time", "code"],
    optional=["numeric_value", "text_value", "stay_id", "unit", "race", "kind", "occurred_at"],
    aliases={"stay_id": ["hadm_id", "visit_id", "encounter_id"], "subject_id": ["patient_id"]},
)
_KINDS = {
    "LAB": "lab",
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
_DEMOGRAPHICS = {
    "GENDER": "sex",
    "SEX": "sex",
    "RACE": "race",
    "ETHNICITY": "ethnicity",
    "HOSPITAL_SITE": "site",
}
_DATED_MEASUREMENTS = r"^(Blood Pressure|Weight|Height|BMI|eGFR)\b"
_SHORTEST_NOTE = 200
_PREFIX = pl.col("code").str.extract(r"^([^/]+)").str.to_uppercase()


def locate(data: Data) -> Files:
    shards = sorted(p for p in (data.path / "data").rglob("*.parquet") if not p.name.startswith("."))
    if not shards:
        raise InputError(f"{data.path} has no data/**/*.parquet.", "Point the data path at the root of a MEDS dataset.")
    metadata = {name: data.path / "metadata" / f"{name}.parquet" for name in ("codes", "subject_splits")}
    return {"data": shards} | {name: [path] for name, path in metadata.items() if path.is_file()}


def read(context: SourceContext) -> None:
    context.writer.ledger.assume(
        "Events are known at `time`. MEDS records no delay, so a lab may show before its result did.",
        "Weights, heights and blood pressures at midnight are dates, and known at the end of their day.",
    )
    marks, facts = [], []
    for rows in context.mapped_rows("data", _WANTED):
        events = _events(rows)
        events = rows.account.drop(events, _PREFIX == "MEDS_DEATH", "a death, which is never an input")
        is_fact = (_PREFIX == "MEDS_BIRTH") | _PREFIX.is_in(list(_DEMOGRAPHICS))
        facts.append(events.filter(is_fact))
        events = events.filter(~is_fact.fill_null(False)).with_columns(_stay_marks(context.data))
        marks.append(events.drop_nulls(["mark", "time"]))
        # The writer makes these again from the stays.
        context.writer.add_events(rows.table, _spelled(events.filter(~pl.col("made_by_us")), context.data))
    if marks:
        context.writer.add_stays("stays", _stays(pl.concat(marks), context))
        context.writer.add_subjects("subjects", _subjects(pl.concat(facts), pl.concat(marks), context))
    for rows in context.rows("codes", ["code"], ["description"]):
        context.writer.describe(
            pl.DataFrame({"code": _codes(rows.codes("code")), "description": rows.text("description")})
        )


def _events(rows: Rows) -> pl.DataFrame:
    # In MEDS a timestamp is exact, midnight too, so times do not go through the reading of dates.
    def times(name: str) -> pl.Series:
        values = rows.column(name).values
        return values.cast(TIME) if values.dtype == pl.Datetime(time_zone=None) else rows.times(name).earliest

    known_at, codes = times("time"), rows.codes("code")
    if rows.has("occurred_at"):  # our own export, which adds each unit to its code
        codes = pl.select(pl.lit(codes).str.strip_suffix(("//" + rows.text("unit")).fill_null(""))).to_series()
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "time": times("occurred_at").fill_null(known_at),
            "known_at": known_at,
            "code": codes,
            "numeric_value": rows.numbers("numeric_value"),
            "text_value": rows.note_text("text_value"),
            "stay_id": rows.ids("stay_id"),
            **{name: rows.text(name) for name in ("unit", "race", "kind")},
        }
    )


def _stay_marks(data: Data) -> list[pl.Expr]:
    def starts_with(prefixes: tuple[str, ...]) -> pl.Expr:
        return pl.col("code").str.contains(f"^({'|'.join(map(re.escape, prefixes))})(/|$)")

    own_type = pl.col("code").str.extract(r"^VISIT(?:_END)?/(inpatient|emergency|outpatient)$")
    starts = starts_with((*data.admission_codes, "ED_REGISTRATION")) | (own_type.is_not_null() & (_PREFIX == "VISIT"))
    ends = starts_with((*data.discharge_codes, "ED_OUT")) | own_type.is_not_null()
    usual_type = pl.when(_PREFIX.is_in(["ED_REGISTRATION", "ED_OUT"])).then(pl.lit("emergency"))
    return [
        pl.when(starts).then(pl.lit("start")).when(ends).then(pl.lit("end")).alias("mark"),
        pl.coalesce(own_type, usual_type, pl.lit("inpatient")).alias("stay_type"),
        own_type.is_not_null().alias("made_by_us"),
    ]


def _codes(codes: pl.Series) -> pl.Series:
    icd = r"^(?i)(DIAGNOSIS|PROCEDURE)//ICD(?://)?(9|10)\w*//"
    kinds = codes.str.extract(r"^(?i)(DIAGNOSIS|PROCEDURE)//").str.to_lowercase()
    values = codes.str.replace(icd, "").str.replace(r"^(?i)(DIAGNOSIS|PROCEDURE)//(SNOMED|CPT|HCPCS)", "$2")
    return spell_codes(values, codes.str.extract(icd, 2), kinds)


def _spelled(events: pl.DataFrame, data: Data) -> pl.DataFrame:
    is_note = (_PREFIX == "NOTE") | (
        (pl.col("text_value").str.len_chars() >= _SHORTEST_NOTE)
        & ~_PREFIX.is_in(list(_KINDS))
        & pl.col("kind").is_null()
    )
    is_dated = pl.col("code").str.contains(_DATED_MEASUREMENTS) & (pl.col("known_at").dt.time() == pl.time(0))
    spelled = _codes(events["code"])
    kind = pl.coalesce(
        "kind",
        pl.when(is_note).then(pl.lit("note")).when(is_dated).then(pl.lit("vital")),
        _PREFIX.replace_strict(_KINDS, default=None, return_dtype=pl.String),
        kind_of(pl.lit(spelled)),
        pl.when(pl.col("numeric_value").is_not_null()).then(pl.lit("lab")).otherwise(pl.lit("other")),
    )
    note_types = events["code"].str.replace(r"^(?i)NOTE/+", "")
    number = pl.col("text_value").cast(pl.Float32, strict=False)
    events = events.with_columns(
        kind=kind,
        code=pl.when(is_note).then(note_codes(note_types, data.summary_types)).otherwise(spelled),
        known_at=pl.when(is_dated).then(day_end(events["known_at"])).otherwise("known_at"),
        numeric_value=pl.coalesce(
            pl.col("numeric_value"), pl.when(~is_note.fill_null(False) & number.is_finite()).then(number)
        ),
    )
    events = events.with_columns(text_value=pl.when(pl.col("numeric_value").is_null()).then("text_value"))
    return split_pressures(events.with_columns(billing=pl.col("code").str.starts_with("DIAGNOSIS//")))


def _stays(marks: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Pair each start with its end: by stay id where there is one, and otherwise with the next end."""
    starts = marks.filter(pl.col("mark") == "start").select(
        *STAY_KEY, "stay_type", start="time", start_known_at="known_at"
    )
    ends = marks.filter(pl.col("mark") == "end").select(*STAY_KEY, "stay_type", end="time")
    context.writer.ledger.table("stays").read += starts.height
    named = starts.drop_nulls("stay_id").join(
        ends.group_by(*STAY_KEY, "stay_type").agg(pl.col("end").max()),
        on=[*STAY_KEY, "stay_type"],
        how="left",
    )
    unnamed = (
        starts.filter(pl.col("stay_id").is_null())
        .sort("start")
        .join_asof(
            ends.drop("stay_id").sort("end"),
            left_on="start",
            right_on="end",
            by=["subject_id", "stay_type"],
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        .with_columns(
            stay_id=pl.format(
                "{}-{}-{}",
                "subject_id",
                "stay_type",
                pl.col("start").rank("dense").over("subject_id", "stay_type"),
            )
        )
    )
    return pl.concat([named, unnamed])


def _subjects(facts: pl.DataFrame, marks: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Return one row per subject, with each demographic fact as it was first recorded, and when."""
    facts = facts.with_columns(
        field=_PREFIX.replace_strict(_DEMOGRAPHICS, default="birth_date"),
        value=pl.coalesce("text_value", pl.col("code").str.extract(r"/+(.+)$")),
    )
    at_admission = marks.drop_nulls("race").with_columns(field=pl.lit("race"), value="race")
    facts = pl.concat([facts, at_admission.select(facts.columns)]).sort("known_at", "value")

    def first(column: str, field: str) -> pl.Expr:
        return pl.col(column).filter(pl.col("field") == field).first()

    subjects = facts.group_by("subject_id").agg(
        *(first("value", field).alias(field) for field in set(_DEMOGRAPHICS.values())),
        *(first("known_at", field).alias(f"{field}_known_at") for field in DEMOGRAPHICS),
        birth_date=first("time", "birth_date"),
    )
    context.writer.ledger.table("subjects").read += subjects.height
    return subjects.with_columns(
        sex=sexes(subjects["sex"]),
        race=group_names(subjects["race"]),
        ethnicity=group_names(subjects["ethnicity"]),
    )
