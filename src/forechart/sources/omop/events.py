"""Read OMOP's conditions, procedures, drugs, measurements and observations as events."""

from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from forechart.codes.cells import icd_values_in, may_hold_several
from forechart.reading import Rows
from forechart.reading.numbers import numbers_in_text
from forechart.sources.context import SourceContext
from forechart.sources.omop import ids
from forechart.sources.omop.columns import id_columns, map_ids, paired_times, table_spec
from forechart.sources.omop.concepts import Concepts
from forechart.sources.results import VITAL_CODES, result_columns, split_pressures
from forechart.sources.workers import add_rows
from forechart.timeline.schema import end_of_day


@dataclass(frozen=True)
class Domain:
    """How one of OMOP's clinical tables names its columns, and the kind of event that it holds."""

    prefix: str  # before _concept_id, _source_value and so on
    time_prefix: str  # before _date and _datetime
    kind: str


DOMAINS = {
    "condition_occurrence": Domain("condition", "condition_start", "diagnosis"),
    "procedure_occurrence": Domain("procedure", "procedure", "procedure"),
    "drug_exposure": Domain("drug", "drug_exposure_start", "medication"),
    "measurement": Domain("measurement", "measurement", "lab"),
    "observation": Domain("observation", "observation", "other"),
}

# These change what a fact means, in ways that no event can hold.
_FIELDS_THAT_ARE_ONLY_COUNTED = {
    "qualifier_concept_id": "have a qualifier, which is not read",
    "modifier_concept_id": "have a modifier, which is not read",
    "value_as_datetime": "have a time as their value, which is not read",
}
_NAME_OF_A_BILL = r"(?i)claim|billing|header|detail|discharge"
_BILLED_SOURCE_VALUE = r"(?i)^((MS|APR).?)?DRG\b|^99[2-4]\d\d$|^G0\d{3}$"  # a DRG, or a code for the visit itself
_TIME_OF_DAY = r"^(\d{1,2}:\d\d(?::\d\d)?)$"
_ICD_DIAGNOSIS = r"^ICD(9|10)CM/"
_CPT_RADIOLOGY = r"^CPT/7\d{4}$"


def read_domain(context: SourceContext, concepts: Concepts, table: str, domain: Domain) -> None:
    """Add the events of one clinical table, and the descriptions of their codes."""
    optional = [
        *(f"{domain.prefix}_{name}" for name in ("source_value", "source_concept_id", "type_concept_id")),
        *("visit_occurrence_id", "condition_status_concept_id", "measurement_time"),
        *("procedure_end_date", "procedure_end_datetime", "unit_concept_id", "unit_source_value"),
        *("value_as_number", "value_as_string", "value_as_concept_id", "value_source_value"),
        "operator_concept_id",
        *_FIELDS_THAT_ARE_ONLY_COUNTED,
    ]
    spec = table_spec(["person_id", f"{domain.prefix}_concept_id"], optional, domain.time_prefix)
    add_rows(context, table, spec, partial(_add_events, concepts, domain))


def _add_events(concepts: Concepts, domain: Domain, context: SourceContext, rows: Rows) -> None:
    rows, is_extra = _with_one_code_per_row(rows, f"{domain.prefix}_source_value")
    times = _with_time_of_day(paired_times(rows, domain.time_prefix), rows)
    if rows.has("procedure_end_date") or rows.has("procedure_end_datetime"):
        times = times.with_columns(latest=pl.max_horizontal("latest", paired_times(rows, "procedure_end")["latest"]))
    is_from_bill = _is_from_bill(rows, concepts, domain)
    codes = concepts.codes(rows, domain.prefix, domain.kind, times["time"], is_from_bill)
    context.describe(codes)
    context.count_systems(codes["written_system"], codes["code"])
    _count_unread_fields(rows)
    events = id_columns(rows).with_columns(
        codes["code"],
        *times,
        is_extra=is_extra,
        known_at=pl.lit(None, times["time"].dtype),
        wording=rows.codes(f"{domain.prefix}_source_value"),
        unit=_units(rows, concepts),
        billing=pl.when(is_from_bill | _waits_for_visit(rows, domain)).then(True),
        **_results(rows, concepts),
    )
    events = events.with_columns(kind=_event_kind(domain))
    events = events.with_columns(
        is_result=(pl.col("kind") == "lab") | _is_filed_lab(rows), had_placeholder="is_placeholder"
    )
    # A billed fact can take its visit's time.
    is_undated = pl.col("time").is_null() & ~pl.col("billing").fill_null(False) & ~pl.col("is_placeholder")
    events = context.with_known_at(rows.table, rows.account.drop(events, is_undated, "no time"))
    context.add_events(rows.table, split_pressures(events))


def _with_one_code_per_row(rows: Rows, column: str) -> tuple[Rows, pl.Series]:
    """Repeat each row whose source value lists several ICD codes, once for each. Also mark the repeats."""
    cells = rows.codes(column)
    candidates = cells.unique().to_frame("cell").filter(may_hold_several(pl.col("cell")))["cell"]
    lists = {cell: values for cell in candidates if (values := icd_values_in(cell))}
    if not lists:
        return rows, pl.repeat(False, len(cells), eager=True)
    listed = pl.Series(column, [lists.get(cell, [cell]) for cell in cells], pl.List(pl.String))
    frame = rows.frame.with_columns(listed).with_row_index("listed").explode(column)
    return replace(rows, frame=frame.drop("listed")), ~frame["listed"].is_first_distinct()


def _is_filed_lab(rows: Rows) -> pl.Series:
    """Mark the observations that came from a laboratory, as cultures often do."""
    return rows.ids("observation_type_concept_id").is_in(ids.TYPES_FROM_LABS).fill_null(False)


def _with_time_of_day(times: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    """Complete the dates of measurements with `measurement_time`, where that is a time of day other than midnight."""
    if not rows.has("measurement_time"):
        return times
    clock = rows.text("measurement_time").str.extract(_TIME_OF_DAY)
    clock = clock.str.to_time("%H:%M:%S", strict=False).fill_null(clock.str.to_time("%H:%M", strict=False))
    timed = pl.col("time").dt.combine(pl.lit(clock))
    is_completed = (pl.col("latest") == end_of_day(pl.col("time"))) & (timed > pl.col("time"))
    return times.with_columns(
        pl.when(is_completed).then(timed).otherwise(name).alias(name) for name in ("time", "latest")
    )


def _count_unread_fields(rows: Rows) -> None:
    for name, remark in _FIELDS_THAT_ARE_ONLY_COUNTED.items():
        if rows.has(name):
            rows.account.remark(remark, (rows.ids(name) != "0").sum())
    is_preliminary = rows.ids("condition_status_concept_id").is_in(ids.PRELIMINARY_STATUSES)
    rows.account.remark("are preliminary diagnoses: read as diagnoses", is_preliminary.sum())


def _units(rows: Rows, concepts: Concepts) -> pl.Series:
    """Name each unit by its concept's code, else by its source value, else by its concept id."""
    unit = concepts.look_up(rows, "unit_concept_id")
    return unit["value"].fill_null(rows.text("unit_source_value")).fill_null("OMOP/" + unit["id"].cast(pl.String))


def _results(rows: Rows, concepts: Concepts) -> dict[str, pl.Series | pl.Expr]:
    """Read each result: its number, else its string, its concept's name, its source value or its concept's id."""
    concept = concepts.look_up(rows, "value_as_concept_id")
    texts = rows.text("value_as_string").fill_null(concept["name"]).fill_null(rows.text("value_source_value"))
    numbers = rows.numbers("value_as_number")
    rows.account.remark(
        "have a number and a coded result: read as the number",
        (numbers.is_not_null() & concept["id"].is_not_null()).sum(),
    )
    numbers = numbers.fill_null(numbers_in_text(texts))
    comparators = map_ids(rows.ids("operator_concept_id"), ids.COMPARATORS)
    texts = comparators.zip_with(comparators.is_not_null() & numbers.is_not_null(), texts)
    return result_columns(numbers, texts.fill_null("OMOP/" + concept["id"].cast(pl.String)), rows.account)


def _is_from_bill(rows: Rows, concepts: Concepts, domain: Domain) -> pl.Series:
    """Mark the rows whose type or status says that they come from a claim, a bill or the discharge."""
    type_concept = concepts.look_up(rows, f"{domain.prefix}_type_concept_id")
    has_billed_type = type_concept["id"].cast(pl.String).is_in(ids.TYPES_FROM_BILLS)
    is_final = rows.ids("condition_status_concept_id").is_in(ids.FINAL_STATUSES)
    return (has_billed_type | type_concept["name"].str.contains(_NAME_OF_A_BILL) | is_final).fill_null(False)


def _waits_for_visit(rows: Rows, domain: Domain) -> pl.Series:
    """Mark the diagnoses and procedures that may not have been written during care, and the backdated drugs."""
    types = rows.ids(f"{domain.prefix}_type_concept_id")
    if domain.kind in ("diagnosis", "procedure"):
        return ~types.is_in(ids.TYPES_WRITTEN_DURING_CARE).fill_null(False)
    if domain.kind == "other":
        return rows.codes("observation_source_value").str.contains(_BILLED_SOURCE_VALUE).fill_null(False)
    return types.is_in(ids.TYPES_OF_PAST_MEDICATIONS).fill_null(False) & (domain.kind == "medication")


def _event_kind(domain: Domain) -> pl.Expr:
    """Return the kind of event that a code implies, or else that of its table."""
    code = pl.col("code")
    return (
        pl.when(code.is_in(VITAL_CODES))
        .then(pl.lit("vital"))
        .when(code.str.contains(_ICD_DIAGNOSIS))
        .then(pl.lit("diagnosis"))
        .when(code.str.contains(_CPT_RADIOLOGY))
        .then(pl.lit("imaging"))
        .otherwise(pl.lit(domain.kind))
    )
