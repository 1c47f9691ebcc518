"""Derive deaths, ICU stays and the subjects' further columns from MEDS events."""

import polars as pl

from forechart.reading import ColumnSpec, Rows
from forechart.sources.context import SourceContext
from forechart.sources.meds_stays import PREFIX, pair_in_order
from forechart.timeline.death_events import NEVER_AN_INPUT
from forechart.timeline.schema import end_of_day

ICU_START, ICU_END = "ICU_ADMISSION", "ICU_DISCHARGE"
EXPORTED_ICU_STAY = "icu_stay"  # the `kind` of the rows that forechart's export writes for an ICU stay
ATTRIBUTES_TABLE = "subject_attributes"  # of that export, in metadata/
_SUBJECT_ID = ColumnSpec(["subject_id"], can_be_renamed=False)
_SITE_PREFIXES = ("site", "care_site", "hospital", "hospital_id")
_IS_DEATH = (
    (pl.col("prefix") == "MEDS_DEATH") | (pl.col("code") == "SNOMED/419620001") | (pl.col("source_table") == "death")
)


def add_deaths(rows: Rows, events: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Add a batch's deaths, and return its other events. A death at midnight has only a date."""
    is_death = events.select(_IS_DEATH).to_series()
    deaths = events.filter(is_death)
    if deaths.height:
        known_at = pl.col("known_at")
        is_date = (known_at.dt.time() == pl.time(0)) & (context.data.midnight == "date" and not rows.has("occurred_at"))
        latest = pl.when(is_date).then(end_of_day(known_at)).otherwise(known_at)
        context.writer.add_deaths(rows.table, deaths.with_columns(earliest="time", latest=latest))
    return rows.account.drop(events, pl.lit(is_death), NEVER_AN_INPUT)


def icu_markers(events: pl.DataFrame, *, is_own_export: bool) -> pl.DataFrame:
    """Return the events that start or end an ICU stay."""
    is_marker = pl.col("prefix").is_in([ICU_START, ICU_END])
    markers = events.filter(pl.col("kind") == EXPORTED_ICU_STAY if is_own_export else is_marker).drop_nulls("time")
    return markers.select("subject_id", "icu_stay_id", "stay_id", "time", "known_at", is_start=PREFIX == ICU_START)


def derive_icu_stays(markers: pl.DataFrame, context: SourceContext) -> pl.DataFrame:
    """Pair each start of an ICU stay with its end: by the ICU stay's id where there is one, or else in order."""
    key = ["subject_id", "icu_stay_id"]
    starts = markers.filter("is_start").select(*key, "stay_id", start="time", start_known_at="known_at").unique()
    ends = markers.filter(~pl.col("is_start")).select(*key, end="known_at")
    context.ledger.table("ICU stays").read += starts.height
    with_id = starts.drop_nulls("icu_stay_id").join(ends.group_by(key).agg(pl.col("end").max()), on=key, how="left")
    has_no_id = pl.col("icu_stay_id").is_null()
    without_id = pair_in_order(starts.filter(has_no_id), ends.filter(has_no_id).drop("icu_stay_id"), ["subject_id"])
    number = pl.col("start").rank("dense").over("subject_id")
    return pl.concat([with_id, without_id.with_columns(icu_stay_id=pl.format("{}-icu-{}", "subject_id", number))])


def add_static_attributes(table: str, events: pl.DataFrame, context: SourceContext) -> None:
    """Offer each static code, such as INSURANCE//Medicare, as a further column of the subjects."""
    static = events.filter(pl.col("time").is_null()).drop_nulls("code")
    number = pl.col("numeric_value").cast(pl.String).str.strip_suffix(".0")
    value = pl.coalesce("text_value", number, pl.col("code").str.extract(r"/+(.+)$"), pl.lit("yes"))
    static = static.select("subject_id", name=PREFIX.str.to_lowercase(), value=value).drop_nulls("name")
    for (name,), rows in static.sort("name").group_by("name", maintain_order=True):
        context.add_attributes(table, rows["subject_id"], {str(name): rows["value"]})
    context.writer.add_sites(static.filter(pl.col("name").is_in(_SITE_PREFIXES)).rename({"value": "site"}))


def add_exported_attributes(context: SourceContext) -> None:
    """Add the subjects' further columns that forechart's export keeps beside the data."""
    for rows in context.rows_by_spec(ATTRIBUTES_TABLE, context.with_attributes(ATTRIBUTES_TABLE, _SUBJECT_ID)):
        context.add_attributes(rows.table, rows.ids("subject_id"), context.attribute_cells(rows))
