"""Read OMOP's people with their care sites, deaths and observation periods."""

from typing import NamedTuple

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Rows
from forechart.sources.context import SourceContext
from forechart.sources.facts import normalise_names
from forechart.sources.omop import ids
from forechart.sources.omop.columns import id_columns, map_ids, paired_times
from forechart.sources.omop.concepts import Concepts
from forechart.sources.visits import are_icus

_BIRTH_YEARS = (1700, 2400)


class CareSites(NamedTuple):
    names: dict[str, str]  # by id
    icus: list[str]


def read_care_sites(context: SourceContext) -> CareSites:
    sites = CareSites({}, [])
    optional = ["care_site_name", "place_of_service_concept_id", "place_of_service_source_value"]
    for rows in context.rows("care_site", ["care_site_id"], optional):
        site_ids, names = rows.ids("care_site_id"), rows.text("care_site_name")
        sites.names.update(pl.DataFrame([site_ids, names]).drop_nulls().iter_rows())
        is_icu = rows.ids("place_of_service_concept_id").is_in(ids.ICU_DETAILS)
        is_icu |= are_icus(names) | are_icus(rows.text("place_of_service_source_value"))
        sites.icus.extend(site_ids.filter(is_icu).drop_nulls())
    return sites


def read_people(context: SourceContext, concepts: Concepts, care_sites: CareSites) -> None:
    """Add the subjects, with the ZIP codes of their locations."""
    zip_by_location: dict[str, str] = {}
    for rows in context.rows("location", ["location_id"], ["zip"]):
        zip_by_location.update(pl.DataFrame([rows.ids("location_id"), rows.ids("zip")]).drop_nulls().iter_rows())
    optional = ["year_of_birth", "month_of_birth", "day_of_birth", "birth_datetime", "location_id", "care_site_id"]
    for name in ("gender", "sex_at_birth", "race", "ethnicity"):
        optional += [f"{name}_concept_id", f"{name}_source_value"]
    spec = context.with_attributes("person", ColumnSpec(["person_id"], optional, can_be_renamed=False))
    for rows in context.rows_by_spec("person", spec):
        site_name = {"care_site_name": map_ids(rows.ids("care_site_id"), care_sites.names)} if care_sites.names else {}
        context.add_attributes(rows.table, rows.ids("person_id"), site_name | context.attribute_cells(rows))
        if not rows.has("year_of_birth") and not rows.has("birth_datetime"):
            raise InputError(f"{rows.source} has no column 'year_of_birth' or 'birth_datetime'.", "Add one of them.")
        race = _demographic(rows, concepts, "race", ids.RACES)
        ethnicity = _demographic(rows, concepts, "ethnicity", ids.ETHNICITIES)
        sexes = [*_sex_names(rows, concepts, "gender"), *_sex_names(rows, concepts, "sex_at_birth")]
        people = id_columns(rows).with_columns(
            birth_date=_birth_dates(rows),
            sex=context.read_sexes(rows.table, *sexes),
            zip=map_ids(rows.ids("location_id"), zip_by_location),
            site=rows.ids("care_site_id").replace("0", None),
            race=race,
            ethnicity=ethnicity,
        )
        context.writer.add_subjects(rows.table, people)


def _sex_names(rows: Rows, concepts: Concepts, prefix: str) -> list[pl.Series]:
    """Return each way in which a sex may be written: by its standard id, its concept's name, its source, or any id."""
    concept = concepts.look_up(rows, f"{prefix}_concept_id")
    concept_id = concept["id"].cast(pl.String)
    return [map_ids(concept_id, ids.SEXES), concept["name"], rows.text(f"{prefix}_source_value"), concept_id]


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
    names = map_ids(rows.ids(f"{prefix}_concept_id"), standard_names)
    names = names.fill_null(concepts.look_up(rows, f"{prefix}_concept_id")["name"])
    return normalise_names(names.fill_null(rows.text(f"{prefix}_source_value")))


def read_deaths(context: SourceContext) -> None:
    """Add the deaths. Most exports have the table whether or not it is filled, so an empty one records none."""
    context.writer.coverage.deaths_fix = "Add OMOP's death table."
    for rows in context.rows("death", ["person_id"], ["death_date", "death_datetime"]):
        times = paired_times(rows, "death")
        context.writer.add_deaths(
            rows.table, id_columns(rows).with_columns(earliest=times["time"], latest=times["latest"])
        )


def read_observation_periods(context: SourceContext) -> None:
    bounds = ["observation_period_start_date", "observation_period_end_date"]
    for rows in context.rows("observation_period", ["person_id"], bounds):
        start, end = (rows.times(bound) for bound in bounds)
        periods = id_columns(rows).with_columns(start=start.earliest, end=end.latest)
        context.writer.add_observation_periods(rows.table, periods)
