"""Read MEDS 0.3 and 0.4 datasets, including the codes that its MIMIC-IV conversion uses."""

import re

import polars as pl

from forechart.codes.systems import kind_of, normalise_codes
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows
from forechart.sources.context import Files, SourceContext
from forechart.sources.facts import day_end, normalise_names, note_codes, sexes, split_pressures
from forechart.study.data import Data
from forechart.timeline.schema import DEMOGRAPHICS, STAY_KEY, TIME

_EVENT_COLUMNS = ColumnSpec(
    required=["subject_id", "time", "code"],
    optional=["numeric_value", "text_value", "stay_id", "unit", "race", "kind", "occurred_at"],
    aliases={"stay_id": ["hadm_id", "visit_id", "encounter_id"], "subject_id": ["patient_id"]},
)
_KIND_BY_PREFIX = {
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
_DEMOGRAPHIC_BY_PREFIX = {
    "GENDER": "sex",
    "SEX": "sex",
    "RACE": "race",
    "ETHNICITY": "ethnicity",
    "HOSPITAL_SITE": "site",
}
_DATE_ONLY_MEASUREMENTS = r"^(Blood Pressure|Weight|Height|BMI|eGFR)\b"
_MIN_NOTE_CHARACTERS = 200  # this much text under an unknown prefix is taken for a note
_EXPORTED_STAY_MARKER = r"^VISIT(?:_END)?/(inpatient|emergency|outpatient)$"  # as forechart's export writes it
_BILLING_PREFIX = r"^(?i)(DIAGNOSIS|PROCEDURE)//"
_ICD_PREFIX = _BILLING_PREFIX + r"ICD(?://)?(9|10)\w*//"
_OTHER_SYSTEM_PREFIX = _BILLING_PREFIX + r"(SNOMED|CPT|HCPCS)"
_PREFIX = pl.col("code").str.extract(r"^([^/]+)").str.to_uppercase()


def locate(data: Data) -> Files:
    """List the data shards, and the metadata files that are present."""
    shards = sorted(path for path in (data.path / "data").rglob("*.parquet") if not path.name.startswith("."))
    if not shards:
        raise InputError(f"{data.path} has no data/**/*.parquet.", "Point the data path at the root of a MEDS dataset.")
    metadata = {name: data.path / "metadata" / f"{name}.parquet" for name in ("codes", "subject_splits")}
    return {"data": shards} | {name: [path] for name, path in metadata.items() if path.is_file()}


def read(context: SourceContext) -> None:
    """Write the events to the timeline, and derive the stays and subjects from them, as MEDS has no such tables."""
    context.writer.ledger.assume(
        "Events are known at `time`. MEDS records no delay, so a lab may show before its result did.",
        "Weights, heights and blood pressures at midnight are dates, and known at the end of their day.",
    )
    stay_markers, demographics = [], []
    is_demographic = (_PREFIX == "MEDS_BIRTH") | _PREFIX.is_in(list(_DEMOGRAPHIC_BY_PREFIX))
    for rows in context.rows_by_spec("data", _EVENT_COLUMNS):
        events = _parse_events(rows)
        events = rows.account.drop(events, _PREFIX == "MEDS_DEATH", "a death, which is never an input")
        demographics.append(events.filter(is_demographic))
        events = events.filter(~is_demographic.fill_null(False)).with_columns(_stay_marker_columns(context.data))
        stay_markers.append(events.drop_nulls(["marker", "time"]))
        # The writer makes the markers of forechart's own export again, from the stays.
        events = events.filter(~pl.col("is_exported_marker"))
        context.writer.add_events(rows.table, _normalise_events(events, context.data))
    if stay_markers:
        markers = pl.concat(stay_markers)
        context.writer.add_stays("stays", _derive_stays(markers, context))
        context.writer.add_subjects("subjects", _derive_subjects(pl.concat(demographics), markers, context))
    for rows in context.rows("codes", ["code"], ["description"]):
        codes = _normalise_codes(rows.codes("code"))
        context.writer.describe(pl.DataFrame({"code": codes, "description": rows.text("description")}))


def _parse_events(rows: Rows) -> pl.DataFrame:
    """Parse a batch of MEDS rows into typed columns, leaving the codes in their MEDS form."""
    known_at, codes = _exact_times(rows, "time"), rows.codes("code")
    if rows.has("occurred_at"):  # forechart's own export, which adds each unit to its code
        unit_suffix = ("//" + rows.text("unit")).fill_null("")
        codes = pl.select(pl.lit(codes).str.strip_suffix(unit_suffix)).to_series()
    return pl.DataFrame(
        {
            "subject_id": rows.ids("subject_id"),
            "time": _exact_times(rows, "occurred_at").fill_null(known_at),
            "known_at": known_at,
            "code": codes,
            "numeric_value": rows.numbers("numeric_value"),
            "text_value": rows.note_text("text_value"),
            "stay_id": rows.ids("stay_id"),
            **{name: rows.text(name) for name in ("unit", "race", "kind")},
        }
    )


def _exact_times(rows: Rows, name: str) -> pl.Series:
    """Read timestamps as they are. In MEDS even midnight is exact, so they bypass the parsing of dates."""
    values = rows.column(name).values
    if values.dtype == pl.Datetime(time_zone=None):
        return values.cast(TIME)
    return rows.times(name).earliest


def _stay_marker_columns(data: Data) -> list[pl.Expr]:
    """Return the columns that mark an event as the "start" or "end" of a stay, and give the stay's type."""

    def has_prefix(*prefixes: str) -> pl.Expr:
        return pl.col("code").str.contains(f"^({'|'.join(map(re.escape, prefixes))})(/|$)")

    exported_type = pl.col("code").str.extract(_EXPORTED_STAY_MARKER)
    is_exported = exported_type.is_not_null()
    is_start = has_prefix(*data.admission_codes, "ED_REGISTRATION") | (is_exported & (_PREFIX == "VISIT"))
    is_end = has_prefix(*data.discharge_codes, "ED_OUT") | is_exported
    emergency_type = pl.when(_PREFIX.is_in(["ED_REGISTRATION", "ED_OUT"])).then(pl.lit("emergency"))
    return [
        pl.when(is_start).then(pl.lit("start")).when(is_end).then(pl.lit("end")).alias("marker"),
        pl.coalesce(exported_type, emergency_type, pl.lit("inpatient")).alias("stay_type"),
        is_exported.alias("is_exported_marker"),
    ]


def _normalise_codes(codes: pl.Series) -> pl.Series:
    """Turn MEDS codes such as DIAGNOSIS//ICD//10//I10 into codes such as ICD10CM/I10."""
    kinds = codes.str.extract(_BILLING_PREFIX).str.to_lowercase()
    icd_versions = codes.str.extract(_ICD_PREFIX, 2)
    values = codes.str.replace(_ICD_PREFIX, "").str.replace(_OTHER_SYSTEM_PREFIX, "$2")
    return normalise_codes(values, icd_versions, kinds)


def _normalise_events(events: pl.DataFrame, data: Data) -> pl.DataFrame:
    """Give each event its kind and its normalised code, and read numbers that were stored as text."""
    text, number = pl.col("text_value"), pl.col("numeric_value")
    has_unknown_kind = ~_PREFIX.is_in(list(_KIND_BY_PREFIX)) & pl.col("kind").is_null()
    is_note = (_PREFIX == "NOTE") | ((text.str.len_chars() >= _MIN_NOTE_CHARACTERS) & has_unknown_kind)
    is_date_only = pl.col("code").str.contains(_DATE_ONLY_MEASUREMENTS) & (pl.col("known_at").dt.time() == pl.time(0))
    codes = _normalise_codes(events["code"])
    kind = pl.coalesce(
        "kind",
        pl.when(is_note).then(pl.lit("note")).when(is_date_only).then(pl.lit("vital")),
        _PREFIX.replace_strict(_KIND_BY_PREFIX, default=None, return_dtype=pl.String),
        kind_of(pl.lit(codes)),
        pl.when(number.is_not_null()).then(pl.lit("lab")).otherwise(pl.lit("other")),
    )
    note_types = events["code"].str.replace(r"^(?i)NOTE/+", "")
    text_as_number = text.cast(pl.Float32, strict=False)
    text_is_number = ~is_note.fill_null(False) & text_as_number.is_finite()
    events = events.with_columns(
        kind=kind,
        code=pl.when(is_note).then(note_codes(note_types, data.summary_types)).otherwise(codes),
        known_at=pl.when(is_date_only).then(day_end(events["known_at"])).otherwise("known_at"),
        numeric_value=pl.coalesce(number, pl.when(text_is_number).then(text_as_number)),
    )
    events = events.with_columns(text_value=pl.when(number.is_null()).then(text))
    return split_pressures(events.with_columns(billing=pl.col("code").str.starts_with("DIAGNOSIS//")))


def _derive_stays(markers: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Pair each start with its end: by stay id where there is one, and otherwise with the next end."""
    starts = markers.filter(marker="start").select(*STAY_KEY, "stay_type", start="time", start_known_at="known_at")
    ends = markers.filter(marker="end").select(*STAY_KEY, "stay_type", end="time")
    context.writer.ledger.table("stays").read += starts.height

    last_ends = ends.group_by(*STAY_KEY, "stay_type").agg(pl.col("end").max())
    stays_with_id = starts.drop_nulls("stay_id").join(last_ends, on=[*STAY_KEY, "stay_type"], how="left")

    starts_without_id = starts.filter(pl.col("stay_id").is_null()).sort("start")
    stays_without_id = starts_without_id.join_asof(
        ends.drop("stay_id").sort("end"),
        left_on="start",
        right_on="end",
        by=["subject_id", "stay_type"],
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    stay_number = pl.col("start").rank("dense").over("subject_id", "stay_type")
    generated_id = pl.format("{}-{}-{}", "subject_id", "stay_type", stay_number)
    return pl.concat([stays_with_id, stays_without_id.with_columns(stay_id=generated_id)])


def _derive_subjects(demographics: pl.DataFrame, markers: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Return one row per subject, with each demographic fact as it was first recorded, and when."""
    facts = demographics.with_columns(
        field=_PREFIX.replace_strict(_DEMOGRAPHIC_BY_PREFIX, default="birth_date"),
        value=pl.coalesce("text_value", pl.col("code").str.extract(r"/+(.+)$")),
    )
    races_at_admission = markers.drop_nulls("race").with_columns(field=pl.lit("race"), value="race")
    facts = pl.concat([facts, races_at_admission.select(facts.columns)]).sort("known_at", "value")

    def first(column: str, field: str) -> pl.Expr:
        return pl.col(column).filter(pl.col("field") == field).first()

    subjects = facts.group_by("subject_id").agg(
        *(first("value", field).alias(field) for field in set(_DEMOGRAPHIC_BY_PREFIX.values())),
        *(first("known_at", field).alias(f"{field}_known_at") for field in DEMOGRAPHICS),
        birth_date=first("time", "birth_date"),
    )
    context.writer.ledger.table("subjects").read += subjects.height
    return subjects.with_columns(
        sex=sexes(subjects["sex"]),
        race=normalise_names(subjects["race"]),
        ethnicity=normalise_names(subjects["ethnicity"]),
    )
