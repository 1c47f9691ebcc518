"""Derive stays and subjects from MEDS events, as the format has no tables of them."""

import re

import polars as pl

from forechart.sources.context import SourceContext
from forechart.sources.facts import normalise_names
from forechart.sources.visits import VisitClasses
from forechart.study.data import Data
from forechart.timeline.death_events import is_fatal
from forechart.timeline.schema import DEMOGRAPHICS, STAY_KEY, UNCLASSIFIED

PREFIX = pl.col("code").str.extract(r"^([^/]+)").str.to_uppercase()
_DEMOGRAPHIC_BY_PREFIX = {
    "GENDER": "sex",
    "SEX": "sex",
    "RACE": "race",
    "ETHNICITY": "ethnicity",
    "HOSPITAL_SITE": "site",
}
_OMOP_BIRTH_CODES = ["SNOMED/184099003", "SNOMED/3950001"]
_IS_DEMOGRAPHIC = (
    (PREFIX == "MEDS_BIRTH") | PREFIX.is_in(list(_DEMOGRAPHIC_BY_PREFIX)) | pl.col("code").is_in(_OMOP_BIRTH_CODES)
).fill_null(False)

# As forechart's export writes them.
_EXPORTED_STAY_MARKER = rf"^VISIT(?:_END)?/(inpatient|emergency|outpatient|{UNCLASSIFIED})$"
# As meds_etl writes an OMOP visit: one row, with its `end`.
_IS_OMOP_VISIT = pl.coalesce(
    pl.col("source_table").is_in(["visit", "visit_occurrence"]),
    pl.col("code").str.contains(r"^(Visit|CMS Place of Service)/"),
)
_PLACES_OF_SERVICE = {
    "21": "inpatient",
    **dict.fromkeys(["20", "23"], "emergency"),
    **dict.fromkeys(["02", "11", "12", "19", "22", "24"], "outpatient"),
}


def with_markers(events: pl.DataFrame, data: Data) -> pl.DataFrame:
    """Add what each event's code says of subjects and stays, which is worked out once per code.

    `marker` says whether it is the "start" or "end" of a stay, or a "whole" one. `is_demographic` says whether it is a
    fact about the subject, and `prefix` is its code's first part.
    """
    key = ["code", "source_table"]
    distinct = events.select(key).unique()
    distinct = distinct.with_columns(
        *_stay_marker_columns(data, distinct["code"].unique()), is_demographic=_IS_DEMOGRAPHIC, prefix=PREFIX
    )
    return events.join(distinct, on=key, how="left", nulls_equal=True, maintain_order="left")


def _stay_marker_columns(data: Data, codes: pl.Series) -> list[pl.Expr]:
    def has_prefix(*prefixes: str) -> pl.Expr:
        return pl.col("code").str.contains(f"^({'|'.join(map(re.escape, prefixes))})(/|$)")

    exported_type = pl.col("code").str.extract(_EXPORTED_STAY_MARKER)
    is_exported = exported_type.is_not_null()
    is_admission = has_prefix(*data.admission_codes)
    is_start = is_admission | has_prefix("ED_REGISTRATION") | (is_exported & (PREFIX == "VISIT"))
    is_end = has_prefix(*data.discharge_codes, "ED_OUT") | is_exported
    is_whole = _IS_OMOP_VISIT & ~is_start & ~is_end
    marker = (
        pl.when(is_whole).then(pl.lit("whole")).when(is_start).then(pl.lit("start")).when(is_end).then(pl.lit("end"))
    )
    emergency_type = pl.when(PREFIX.is_in(["ED_REGISTRATION", "ED_OUT"])).then(pl.lit("emergency"))
    discharges = codes.filter(codes.to_frame("code").select(has_prefix(*data.discharge_codes)).to_series())
    are_fatal = pl.select(is_fatal(pl.lit(discharges.str.extract(r"//(.+)$")))).to_series()
    died = pl.col("code").replace_strict(discharges, are_fatal, default=None, return_dtype=pl.Boolean)
    return [
        died.alias("died"),
        marker.alias("marker"),
        pl.coalesce(exported_type, emergency_type, pl.lit("inpatient")).alias("stay_type"),
        # The writer makes these again from the stays, each part at its own time and with no word of a death.
        (is_exported | died | (_IS_OMOP_VISIT & marker.is_not_null())).fill_null(False).alias("is_only_marker"),
    ]


def derive_stays(markers: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Give each start its own `end`, or else pair it with one: by stay id where there is one, or else in order."""
    starts = _classified(markers.filter(pl.col("marker") != "end"), context)
    starts = starts.select(
        *STAY_KEY,
        "stay_type",
        "written",
        "began_in_emergency",
        "is_icu",
        start="time",
        start_known_at="known_at",
        own_end="end",
    )
    ends = markers.filter(marker="end").select(*STAY_KEY, "stay_type", "died", end="known_at")
    account = context.ledger.table("stays")
    account.read += starts.height
    account.remark(
        "ends of stays have no start", ends.drop_nulls(STAY_KEY).join(starts, on=STAY_KEY, how="anti").height
    )

    last_ends = ends.group_by(*STAY_KEY, "stay_type").agg(pl.col("died", "end").max())
    stays_with_id = starts.drop_nulls("stay_id").join(last_ends, on=[*STAY_KEY, "stay_type"], how="left")

    starts_without_id = starts.filter(pl.col("stay_id").is_null())
    stays_without_id = pair_in_order(starts_without_id, ends.drop("stay_id"), ["subject_id", "stay_type"])
    stay_number = pl.col("start").rank("dense").over("subject_id", "stay_type")
    generated_id = pl.format("{}-{}-{}", "subject_id", "stay_type", stay_number)
    stays = pl.concat([stays_with_id, stays_without_id.with_columns(stay_id=generated_id)])
    return stays.with_columns(end=pl.coalesce("own_end", "end"))


def pair_in_order(starts: pl.DataFrame, ends: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """Join each `start` to the next `end` of its group."""
    paired = starts.sort("start").join_asof(
        ends.sort("end"),
        left_on="start",
        right_on="end",
        by=by,
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    # An end that follows the next start is that stay's, so this one's was never entered.
    is_own_end = (pl.col("end") <= pl.col("start").shift(-1).over(by)).fill_null(True)
    return paired.with_columns(pl.when(is_own_end).then(name).alias(name) for name in ends.columns if name not in by)


def _classified(starts: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Classify the stays: by the study's mapping of a code, and then by what the code or its description says."""
    codes, is_whole = starts["code"], starts["marker"] == "whole"
    place = codes.str.extract(r"^CMS Place of Service/(.+)").replace_strict(_PLACES_OF_SERVICE, default=None)
    descriptions = codes.replace_strict(context.dictionary, default=None, return_dtype=pl.String)
    names = starts.select(
        pl.when(is_whole).then("code").otherwise(pl.col("code").str.extract(r"^(.+?)(//|$)")).alias("written"),
        pl.when(is_whole).then(pl.coalesce(place, codes.str.extract(r"/(.+)"))).otherwise("stay_type").alias("name"),
        pl.when(is_whole).then(descriptions).alias("description"),
    )
    classes = VisitClasses(context.data.encounter_types).columns(*names)
    return starts.with_columns(
        classes["stay_type"], classes["began_in_emergency"], names["written"], is_icu=classes["is_icu"] & is_whole
    )


def derive_subjects(demographics: pl.DataFrame, markers: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Return one row per subject, with each demographic fact as it was first recorded, and when."""
    # OMOP's races are numbers, which the dictionary names.
    name = pl.col("code").replace_strict(context.dictionary, default=None, return_dtype=pl.String)
    value = pl.col("code").str.extract(r"/+(.+)$")
    facts = demographics.with_columns(
        field=PREFIX.replace_strict(_DEMOGRAPHIC_BY_PREFIX, default="birth_date"),
        value=pl.coalesce(
            "text_value", pl.when(value.str.contains(r"^[\d.]+$") & (PREFIX == "RACE")).then(name), value
        ),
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
    context.ledger.table("subjects").read += subjects.height
    return subjects.with_columns(
        sex=context.read_sexes("subjects", subjects["sex"]),
        race=normalise_names(subjects["race"]),
        ethnicity=normalise_names(subjects["ethnicity"]),
    )
