"""Read the OMOP Common Data Model, versions 5.3 and 5.4."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import polars as pl

from forechart.codes.cells import icd_values_in, may_hold_several
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows, find_table
from forechart.reading.numbers import numbers_in_text
from forechart.reading.sql.source import SqlSource, SqlTable
from forechart.sources import omop_ids as ids
from forechart.sources.context import Files, SourceContext, SqlTables, tables_to_read
from forechart.sources.facts import normalise_names, note_codes
from forechart.sources.omop_concepts import Concepts
from forechart.sources.results import VITAL_CODES, is_report, result_columns, split_pressures
from forechart.sources.visits import VisitClasses, are_icus
from forechart.sources.workers import add_rows
from forechart.study.data import Data
from forechart.study.sql import Sql
from forechart.timeline.death_events import DEATH_SUMMARY, is_fatal
from forechart.timeline.schema import SUMMARY, end_of_day


@dataclass(frozen=True)
class Domain:
    """How one of OMOP's clinical tables names its columns, and the kind of event that it holds."""

    prefix: str  # before _concept_id, _source_value and so on
    time_prefix: str  # before _date and _datetime
    kind: str


class _CareSites(NamedTuple):
    names: dict[str, str]  # by id
    icus: list[str]


_DISCHARGED_TO = ("discharged_to", "discharge_to")  # in version 5.4, and in 5.3
_DOMAINS = {
    "condition_occurrence": Domain("condition", "condition_start", "diagnosis"),
    "procedure_occurrence": Domain("procedure", "procedure", "procedure"),
    "drug_exposure": Domain("drug", "drug_exposure_start", "medication"),
    "measurement": Domain("measurement", "measurement", "lab"),
    "observation": Domain("observation", "observation", "other"),
}
_TABLES = (
    "person",
    "location",
    "care_site",
    "visit_occurrence",
    "visit_detail",
    *_DOMAINS,
    "note",
    "death",
    "observation_period",
    "concept",
)

# These change what a fact means, in ways that no event can hold.
_FIELDS_THAT_ARE_ONLY_COUNTED = {
    "qualifier_concept_id": "have a qualifier, which is not read",
    "modifier_concept_id": "have a modifier, which is not read",
    "value_as_datetime": "have a time as their value, which is not read",
}
_NAME_OF_A_BILL = r"(?i)claim|billing|header|detail|discharge"
_MAX_HOURS_BEHIND_UTC = 11
_BILLED_SOURCE_VALUE = r"(?i)^((MS|APR).?)?DRG\b|^99[2-4]\d\d$|^G0\d{3}$"  # a DRG, or a code for the visit itself
_BIRTH_YEARS = (1700, 2400)
_TIME_OF_DAY = r"^(\d{1,2}:\d\d(?::\d\d)?)$"
_ICD_DIAGNOSIS = r"^ICD(9|10)CM/"
_CPT_RADIOLOGY = r"^CPT/7\d{4}$"


def locate(data: Data) -> Files:
    """Find the files of each table that the study does not skip. Only `person` is required."""
    files = {table: find_table(data.folder, table) for table in tables_to_read(data, _TABLES)}
    if not files.get("person"):
        raise InputError(f"{data.folder} has no person table.", "Point the data path at the folder of OMOP tables.")
    return files


def locate_sql(data: Data, source: SqlSource) -> SqlTables:
    """Find the same tables in a database."""
    tables = {
        name: [SqlTable(source, Sql(table=name), name)] if source.has(name) else []
        for name in tables_to_read(data, _TABLES)
    }
    if not tables.get("person"):
        raise InputError("The database shows no person table.", 'Name its schemas under [data]: schemas = ["cdm"].')
    return tables


def read(context: SourceContext) -> None:
    """Write the subjects, stays, events and notes to the timeline."""
    context.writer.ledger.assume(
        "OMOP does not say when a fact was known, so each is known at its own time, or at the end of its date.",
        "Conditions and procedures wait for their visit's end, unless their type is a problem list, chief complaint or "
        "order. So does a row of any table whose type is a claim or a bill.",
        "A source value that is valid in both ICD-9 and ICD-10, with no source concept, is ICD-9 before October 2015.",
    )
    concepts = Concepts(context)
    care_sites = _read_care_sites(context)
    _read_people(context, concepts, care_sites)
    _read_visits(context, concepts)
    _read_icu_details(context, concepts, care_sites)
    for table, domain in _DOMAINS.items():
        _read_domain(context, concepts, table, domain)
    _read_notes(context, concepts)
    _read_deaths(context)
    _read_observation_periods(context)


def _columns(required: Sequence[str], optional: Sequence[str], *time_prefixes: str) -> ColumnSpec:
    """Return a table's columns. For each of the `time_prefixes`, it needs a _date column, a _datetime one or both."""
    dates = {f"{prefix}_date": [f"{prefix}_datetime"] for prefix in time_prefixes}
    datetimes = [f"{prefix}_datetime" for prefix in time_prefixes]
    return ColumnSpec([*required, *dates], [*optional, *datetimes], aliases=dates, can_be_renamed=False)


def _times(rows: Rows, prefix: str) -> pl.DataFrame:
    """Read a pair of _datetime and _date columns, as the `time` and the `latest` instant that it could mean.

    Where the two disagree, the _datetime is a filler or a placeholder, and the later one holds.
    """
    timed = rows.times(f"{prefix}_datetime")
    is_one_column = rows.headers.get(f"{prefix}_date") == rows.headers.get(f"{prefix}_datetime")
    dated = timed if is_one_column else rows.times(f"{prefix}_date")
    times = pl.DataFrame(
        {"time": timed.earliest, "latest": timed.latest, "date": dated.earliest, "date_end": dated.latest}
    )
    # The date may be that of UTC, where the time has been converted.
    slack = timedelta(hours=_MAX_HOURS_BEHIND_UTC if rows.conventions.timezone else 0)
    is_earlier = (pl.col("latest") + slack < pl.col("date")).fill_null(False)
    rows.account.remark(
        "have a time on an earlier day than their date: read at the date", times.filter(is_earlier).height
    )
    takes_date = is_earlier | pl.col("time").is_null()
    return times.select(
        time=pl.when(takes_date).then("date").otherwise("time"),
        latest=pl.when(takes_date).then("date_end").otherwise("latest"),
        is_placeholder=timed.is_placeholder | dated.is_placeholder,
    )


def _id_columns(rows: Rows) -> pl.DataFrame:
    """Return the rows' `subject_id` and `stay_id`. A visit id of 0 means that there is no visit."""
    return pl.DataFrame(
        {
            "subject_id": rows.ids("person_id"),
            "stay_id": rows.ids("visit_occurrence_id").replace("0", None),
            "file": rows.files,
        }
    )


def _map_ids(ids: pl.Series, values: dict[str, str]) -> pl.Series:
    """Replace each id with its value, or with null if it has none."""
    return ids.replace_strict(values, default=None, return_dtype=pl.String)


def _read_care_sites(context: SourceContext) -> _CareSites:
    sites = _CareSites({}, [])
    optional = ["care_site_name", "place_of_service_concept_id", "place_of_service_source_value"]
    for rows in context.rows("care_site", ["care_site_id"], optional):
        site_ids, names = rows.ids("care_site_id"), rows.text("care_site_name")
        sites.names.update(pl.DataFrame([site_ids, names]).drop_nulls().iter_rows())
        is_icu = rows.ids("place_of_service_concept_id").is_in(ids.ICU_DETAILS)
        is_icu |= are_icus(names) | are_icus(rows.text("place_of_service_source_value"))
        sites.icus.extend(site_ids.filter(is_icu).drop_nulls())
    return sites


def _read_people(context: SourceContext, concepts: Concepts, care_sites: _CareSites) -> None:
    """Add the subjects, with the ZIP codes of their locations."""
    zip_by_location: dict[str, str] = {}
    for rows in context.rows("location", ["location_id"], ["zip"]):
        zip_by_location.update(pl.DataFrame([rows.ids("location_id"), rows.ids("zip")]).drop_nulls().iter_rows())
    optional = ["year_of_birth", "month_of_birth", "day_of_birth", "birth_datetime", "location_id", "care_site_id"]
    for name in ("gender", "sex_at_birth", "race", "ethnicity"):
        optional += [f"{name}_concept_id", f"{name}_source_value"]
    spec = context.with_attributes("person", ColumnSpec(["person_id"], optional, can_be_renamed=False))
    for rows in context.rows_by_spec("person", spec):
        site_name = {"care_site_name": _map_ids(rows.ids("care_site_id"), care_sites.names)} if care_sites.names else {}
        context.add_attributes(rows.table, rows.ids("person_id"), site_name | context.attribute_cells(rows))
        if not rows.has("year_of_birth") and not rows.has("birth_datetime"):
            raise InputError(f"{rows.source} has no column 'year_of_birth' or 'birth_datetime'.", "Add one of them.")
        race = _demographic(rows, concepts, "race", ids.RACES)
        ethnicity = _demographic(rows, concepts, "ethnicity", ids.ETHNICITIES)
        sexes = [*_sex_names(rows, concepts, "gender"), *_sex_names(rows, concepts, "sex_at_birth")]
        people = _id_columns(rows).with_columns(
            birth_date=_birth_dates(rows),
            sex=context.read_sexes(rows.table, *sexes),
            zip=_map_ids(rows.ids("location_id"), zip_by_location),
            site=rows.ids("care_site_id").replace("0", None),
            race=race,
            ethnicity=ethnicity,
        )
        context.writer.add_subjects(rows.table, people)


def _sex_names(rows: Rows, concepts: Concepts, prefix: str) -> list[pl.Series]:
    """Return each way in which a sex may be written: by its standard id, its concept's name, its source, or any id."""
    concept = concepts.look_up(rows, f"{prefix}_concept_id")
    concept_id = concept["id"].cast(pl.String)
    return [_map_ids(concept_id, ids.SEXES), concept["name"], rows.text(f"{prefix}_source_value"), concept_id]


def _birth_dates(rows: Rows) -> pl.Series:
    """Read the birth date, or else combine its year, month and day. A missing month or day is taken as the first."""
    year, month, day = (
        rows.numbers(f"{part}_of_birth").cast(pl.Int32, strict=False) for part in ("year", "month", "day")
    )
    written = pl.select(
        pl.format("{}-{}-{}", year, month.replace(0, 1).fill_null(1), day.replace(0, 1).fill_null(1))
    ).to_series()
    combined = written.str.to_datetime("%Y-%m-%d", time_unit="us", strict=False)
    combined = pl.select(pl.when(year.is_between(*_BIRTH_YEARS)).then(combined)).to_series()
    births = rows.births("birth_datetime")
    # Where it disagrees with the year, which is the required field, the datetime is a filler.
    is_consistent = (births.dt.year() == year).fill_null(births.is_not_null())
    births = births.dt.truncate("1d").zip_with(is_consistent, combined)
    rows.account.remark("have no birth date that can be read", births.null_count())
    return births


def _demographic(rows: Rows, concepts: Concepts, prefix: str, standard_names: dict[str, str]) -> pl.Series:
    """Name a race or ethnicity by its standard concept, else by the vocabulary, else by its source value."""
    names = _map_ids(rows.ids(f"{prefix}_concept_id"), standard_names)
    names = names.fill_null(concepts.look_up(rows, f"{prefix}_concept_id")["name"])
    return normalise_names(names.fill_null(rows.text(f"{prefix}_source_value")))


def _read_visits(context: SourceContext, concepts: Concepts) -> None:
    """Add the visits as stays, classified by their concept, its name or their source value."""
    required = ["person_id", "visit_occurrence_id", "visit_concept_id"]
    optional = ["visit_type_concept_id", "visit_source_value", "care_site_id"]
    optional += [f"{prefix}_{name}" for prefix in _DISCHARGED_TO for name in ("concept_id", "source_value")]
    spec = _columns(required, optional, "visit_start", "visit_end")
    add_rows(context, "visit_occurrence", spec, partial(_add_visits, concepts))


def _add_visits(concepts: Concepts, context: SourceContext, rows: Rows) -> None:
    classes = VisitClasses(context.data.encounter_types, ids.VISIT_NAMES)
    start, end = _times(rows, "visit_start"), _times(rows, "visit_end")
    concept = concepts.look_up(rows, "visit_concept_id")
    is_still_patient = (rows.ids("visit_type_concept_id") == ids.STILL_PATIENT).fill_null(False)
    rows.account.remark("are of patients who are still there: read as open", is_still_patient.sum())
    names = (rows.ids("visit_concept_id"), concept["name"], rows.text("visit_source_value"))
    stays = (
        _id_columns(rows)
        .hstack(classes.columns(*names))
        .with_columns(
            start=start["time"],
            start_known_at=start["latest"],
            end=end["latest"],
            is_open=is_still_patient | (end["is_placeholder"] & end["latest"].is_null()),
            died=_ended_in_death(rows, concepts),
            site=rows.ids("care_site_id").replace("0", None),
        )
    )
    context.add_stays(rows.table, stays)


def _ended_in_death(rows: Rows, concepts: Concepts) -> pl.Expr:
    """Read from where each visit was discharged to whether it ended in death. It is null where that is not given."""
    readings = []
    for prefix in _DISCHARGED_TO:
        is_death = pl.when(rows.ids(f"{prefix}_concept_id") == ids.PATIENT_DIED).then(True)
        words = (concepts.look_up(rows, f"{prefix}_concept_id")["name"], rows.text(f"{prefix}_source_value"))
        readings += [is_death, *(is_fatal(pl.lit(written)) for written in words)]
    return pl.max_horizontal(readings)


def _read_icu_details(context: SourceContext, concepts: Concepts, care_sites: _CareSites) -> None:
    """Add the visit details that are intensive care by their concept, their source value or their care site."""
    context.writer.coverage.icu_stays_fix = "Give them in visit_detail, with the concept 32037, Intensive Care."
    optional = [
        *("visit_detail_id", "visit_occurrence_id", "visit_detail_concept_id", "visit_detail_source_value"),
        *(f"visit_detail_{bound}_{name}" for bound in ("start", "end") for name in ("date", "datetime")),
        "care_site_id",
    ]
    add_rows(
        context, "visit_detail", _columns(["person_id"], optional), partial(_add_icu_details, concepts, care_sites)
    )


def _add_icu_details(concepts: Concepts, care_sites: _CareSites, context: SourceContext, batch: Rows) -> None:
    classes = VisitClasses(context.data.encounter_types)
    concept_ids, concept = batch.ids("visit_detail_concept_id"), concepts.look_up(batch, "visit_detail_concept_id")
    is_icu = concept_ids.is_in(ids.ICU_DETAILS) | batch.ids("care_site_id").is_in(care_sites.icus)
    for names in (concept_ids, concept["name"], batch.text("visit_detail_source_value")):
        is_icu |= classes.columns(names)["is_icu"]
    rows = batch.drop(~is_icu.fill_null(False), "not intensive care")
    start, end = _times(rows, "visit_detail_start"), _times(rows, "visit_detail_end")
    details = _id_columns(rows).with_columns(
        icu_stay_id="detail/" + rows.ids("visit_detail_id"),
        start=start["time"],
        start_known_at=start["latest"],
        end=end["latest"],
        is_part=True,
    )
    context.writer.add_icu_stays(rows.table, details)


def _read_deaths(context: SourceContext) -> None:
    """Add the deaths. Most exports have the table whether or not it is filled, so an empty one records none."""
    context.writer.coverage.deaths_fix = "Add OMOP's death table."
    for rows in context.rows("death", ["person_id"], ["death_date", "death_datetime"]):
        times = _times(rows, "death")
        context.writer.add_deaths(
            rows.table, _id_columns(rows).with_columns(earliest=times["time"], latest=times["latest"])
        )


def _read_observation_periods(context: SourceContext) -> None:
    bounds = ["observation_period_start_date", "observation_period_end_date"]
    for rows in context.rows("observation_period", ["person_id"], bounds):
        start, end = (rows.times(bound) for bound in bounds)
        periods = _id_columns(rows).with_columns(start=start.earliest, end=end.latest)
        context.writer.add_observation_periods(rows.table, periods)


def _read_domain(context: SourceContext, concepts: Concepts, table: str, domain: Domain) -> None:
    """Add the events of one clinical table, and the descriptions of their codes."""
    optional = [
        *(f"{domain.prefix}_{name}" for name in ("source_value", "source_concept_id", "type_concept_id")),
        *("visit_occurrence_id", "condition_status_concept_id", "measurement_time"),
        *("procedure_end_date", "procedure_end_datetime", "unit_concept_id", "unit_source_value"),
        *("value_as_number", "value_as_string", "value_as_concept_id", "value_source_value"),
        "operator_concept_id",
        *_FIELDS_THAT_ARE_ONLY_COUNTED,
    ]
    spec = _columns(["person_id", f"{domain.prefix}_concept_id"], optional, domain.time_prefix)
    add_rows(context, table, spec, partial(_add_events, concepts, domain))


def _add_events(concepts: Concepts, domain: Domain, context: SourceContext, rows: Rows) -> None:
    rows, is_extra = _with_one_code_per_row(rows, f"{domain.prefix}_source_value")
    times = _with_time_of_day(_times(rows, domain.time_prefix), rows)
    if rows.has("procedure_end_date") or rows.has("procedure_end_datetime"):
        times = times.with_columns(latest=pl.max_horizontal("latest", _times(rows, "procedure_end")["latest"]))
    is_from_bill = _is_from_bill(rows, concepts, domain)
    codes = concepts.codes(rows, domain.prefix, domain.kind, times["time"], is_from_bill)
    context.describe(codes)
    context.count_systems(codes["written_system"], codes["code"])
    _count_unread_fields(rows)
    events = _id_columns(rows).with_columns(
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
    comparators = rows.ids("operator_concept_id").replace_strict(ids.COMPARATORS, default=None, return_dtype=pl.String)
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


def _read_notes(context: SourceContext, concepts: Concepts) -> None:
    optional = ["note_type_concept_id", "note_class_concept_id", "note_title", "visit_occurrence_id"]
    add_rows(context, "note", _columns(["person_id", "note_text"], optional, "note"), partial(_add_notes, concepts))


def _add_notes(concepts: Concepts, context: SourceContext, rows: Rows) -> None:
    standard_type = _map_ids(rows.ids("note_type_concept_id"), ids.NOTE_TYPES)
    notes = _id_columns(rows).with_columns(
        *_times(rows, "note"),
        note_type=_note_types(rows, concepts, standard_type, context.data),
        wording=standard_type,
        text_value=rows.note_text("note_text"),
    )
    notes = notes.with_columns(
        code="note_type",
        known_at=pl.lit(None, notes["time"].dtype),
        is_result=is_report(pl.concat_str("note_type", "wording", separator=" ", ignore_nulls=True)),
    )
    context.add_notes(rows.table, context.with_known_at(rows.table, notes))


def _note_types(rows: Rows, concepts: Concepts, standard_type: pl.Series, data: Data) -> pl.Expr:
    """Name each note's type by its class and title, or else by its type concept. Discharge summaries get one name."""
    class_name = concepts.look_up(rows, "note_class_concept_id")["name"]
    type_name = concepts.look_up(rows, "note_type_concept_id")["name"]
    title = rows.text("note_title")
    class_and_title = pl.when(class_name.str.to_lowercase() != title.str.to_lowercase()).then(class_name + ": " + title)
    says_summary = [note_codes(name, data.summary_types) == SUMMARY for name in (standard_type, title, class_name)]
    is_of_death = pl.any_horizontal(name.str.contains(DEATH_SUMMARY) for name in (title, class_name))
    summary_name = pl.when(is_of_death).then(pl.lit("death summary")).otherwise(pl.lit("discharge summary"))
    summary = pl.when(pl.any_horizontal(says_summary)).then(summary_name)
    return pl.coalesce(summary, class_and_title, class_name, title, type_name, standard_type)
