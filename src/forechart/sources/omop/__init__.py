"""Read the OMOP Common Data Model, versions 5.3 and 5.4."""

from forechart.errors import InputError
from forechart.reading import find_table
from forechart.reading.sql.source import SqlSource, SqlTable
from forechart.sources.context import Files, SourceContext, SqlTables, tables_to_read
from forechart.sources.omop.concepts import Concepts
from forechart.sources.omop.events import DOMAINS, read_domain
from forechart.sources.omop.notes import read_notes
from forechart.sources.omop.people import read_care_sites, read_deaths, read_observation_periods, read_people
from forechart.sources.omop.visits import read_icu_details, read_visits
from forechart.study.data import Data
from forechart.study.sql import Sql

_TABLES = (
    "person",
    "location",
    "care_site",
    "visit_occurrence",
    "visit_detail",
    *DOMAINS,
    "note",
    "death",
    "observation_period",
    "concept",
)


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
    care_sites = read_care_sites(context)
    read_people(context, concepts, care_sites)
    read_visits(context, concepts)
    read_icu_details(context, concepts, care_sites)
    for table, domain in DOMAINS.items():
        read_domain(context, concepts, table, domain)
    read_notes(context, concepts)
    read_deaths(context)
    read_observation_periods(context)
