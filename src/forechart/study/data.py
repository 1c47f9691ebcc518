"""The [data] section: where the records are, and how they are written."""

import zoneinfo
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from forechart.registry import SOURCES
from forechart.study.renames import Renames
from forechart.study.section import Duration, OneOrMore, Section, StudyPath, duration, suggestion
from forechart.study.sql import DatabaseUrl, names_a_database
from forechart.study.table_sections import (
    EventFiles,
    NoteFiles,
    StayFiles,
    SubjectFiles,
    VisitClasses,
)

# The keys of [data] that only some formats use.
_TABLES_ONLY = ("tables",)
FORMATS_BY_KEY = {
    **dict.fromkeys(["url", "schemas"], ("tables", "omop")),
    "skip_tables": ("tables", "mimic3", "mimic4", "omop", "fhir"),
    "admission_codes": ("meds",),
    "discharge_codes": ("meds",),
    "encounter_types": ("tables", "meds", "omop", "fhir"),
    **dict.fromkeys(["events", "notes", "stays", "subjects"], _TABLES_ONLY),
}


def _known_zone(name: str) -> str:
    if name not in zoneinfo.available_timezones():
        raise ValueError(f"'{name}' is no time zone. Use a name like 'America/New_York' or 'UTC'.")
    return name


def _known_format(name: str) -> str:
    if name not in SOURCES:
        raise ValueError(f"'{name}' is no format. {suggestion(name, list(SOURCES))}")
    return name


Format = Annotated[str, AfterValidator(_known_format)]
Zone = Annotated[str, AfterValidator(_known_zone)]


class Data(Section):
    """The [data] section of a study."""

    format: Format = Field(
        description='The format of the data: `"mimic3"`, `"mimic4"`, `"meds"`, `"omop"`, `"fhir"` or `"tables"`.'
    )
    path: StudyPath | None = Field(None, description="The folder that holds the data. Give either `path` or `url`.")
    url: DatabaseUrl | None = Field(
        None,
        repr=False,
        description='The SQLAlchemy URL of a database that holds the data. Write `"${WAREHOUSE_URL}"` to take the URL '
        "from that environment variable.",
    )
    schemas: Annotated[tuple[str, ...], OneOrMore] = Field(
        (),
        description='The database schemas in which to look for tables, such as `["cdm", "vocabulary"]`. By default, '
        "the database user's own default schema is used.",
    )
    synthetic: bool = Field(
        False,
        description="Whether the data is simulated. If so, the report, the models and the service's cards are marked "
        "as synthetic.",
    )

    # How values are written.
    encoding: str = Field("utf-8", description='The encoding of text files, such as `"cp1252"` or `"utf-16"`.')
    date_order: Literal["dmy", "mdy"] | None = Field(
        None,
        description="Whether the day or the month comes first in a date such as 03/04/2020. By default, the order is "
        "inferred from each file.",
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark in a number such as 1,234. By default, the mark is inferred from each file."
    )
    midnight: Literal["date", "time"] = Field(
        "date",
        description='How to read a time of exactly 00:00. With `"date"`, it is read as a date with no time, so the '
        'fact counts as known at the end of that day. Choose `"time"` if your midnights are real times.',
    )
    timezone: Zone | None = Field(
        None, description='The time zone to which times with a UTC offset are converted, such as `"America/New_York"`.'
    )
    summary_types: tuple[str, ...] = Field(
        (),
        description="Your note types that are discharge summaries, in addition to those that are recognised by name.",
    )
    rename: Renames = Field(
        Renames(), description="New names for the data's code systems, codes, units, results and note types."
    )

    lab_delay: Duration = Field(
        "3h",
        description="How long after its own time a lab result or a report counts as known, where the data gives no "
        "result time.",
    )
    culture_delay: Duration = Field(
        "150h",
        description="How long after its own time a culture or a pathology result counts as known, where the data "
        "gives no result time.",
    )

    # Settings that only some formats use.
    skip_tables: tuple[str, ...] = Field(
        (),
        description="The MIMIC tables, OMOP tables or FHIR resource types to leave unread. In the `tables` format, "
        'listing `"events"`, `"notes"`, `"stays"` or `"subjects"` stops a table of that name from being read without '
        "a mapping.",
    )
    admission_codes: Annotated[tuple[str, ...], OneOrMore] = Field(
        ("HOSPITAL_ADMISSION", "ADMISSION"), description="The prefixes of the MEDS codes that start a stay."
    )
    discharge_codes: Annotated[tuple[str, ...], OneOrMore] = Field(
        ("HOSPITAL_DISCHARGE", "DISCHARGE"), description="The prefixes of the MEDS codes that end a stay."
    )
    encounter_types: VisitClasses = Field(
        {},
        description="The type of stay that each of your visit classes stands for, as in "
        '`{ "Day case" = "outpatient" }`.',
    )

    # The user's own files, for `format = "tables"`.
    events: Annotated[tuple[EventFiles, ...], OneOrMore] = Field(
        (), description="The mappings of your tables of events, each in a `[[data.events]]` section."
    )
    notes: Annotated[tuple[NoteFiles, ...], OneOrMore] = Field(
        (), description="The mappings of your tables of notes, each in a `[[data.notes]]` section."
    )
    stays: Annotated[tuple[StayFiles, ...], OneOrMore] = Field(
        (), description="The mappings of your tables of stays, each in a `[[data.stays]]` section."
    )
    subjects: Annotated[tuple[SubjectFiles, ...], OneOrMore] = Field(
        (), description="The mappings of your tables of subjects, each in a `[[data.subjects]]` section."
    )

    @field_validator("path", mode="before")
    @classmethod
    def _refuse_a_url(cls, path: Any) -> Any:
        """Refuse a URL before it becomes a path, which messages quote."""
        if names_a_database(str(path)):
            raise ValueError('this names a database. Give it as `url`, such as url = "${WAREHOUSE_URL}".')
        return path

    @model_validator(mode="after")
    def _folder_or_database(self) -> Self:
        if (self.path is None) == (self.url is None):
            raise ValueError("give either `path`, for files, or `url`, for a database.")
        if self.schemas and not self.url:
            raise ValueError("'schemas' applies only to a database, which `url` names.")
        return self

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"'{name}' is no encoding. Try 'utf-8', 'cp1252' or 'utf-16'.") from None
        return name

    @model_validator(mode="after")
    def _refuse_keys_that_do_not_apply(self) -> Self:
        for key, formats in FORMATS_BY_KEY.items():
            if self.format not in formats and self._is_changed(key):
                raise ValueError(f"'{key}' does not apply to the format {self.format}, only to: {', '.join(formats)}.")
        delays = [table.delay for table in self.events] + [table.delay for table in self.notes]
        has_own_delays = bool(self.events) and all(delays)
        for key in ("lab_delay", "culture_delay"):
            if has_own_delays and self._is_changed(key) and duration(getattr(self, key)):
                raise ValueError(
                    f"'{key}' does not apply, as every table has a `delay` of its own. Remove one of the two."
                )
        return self

    @property
    def folder(self) -> Path:
        """The `path` of data that is in files."""
        assert self.path is not None
        return self.path

    @property
    def queries(self) -> list[str]:
        mappings = (*self.subjects, *self.stays, *self.events, *self.notes)
        return [mapping.query for mapping in mappings if mapping.query]

    @property
    def uses_sql(self) -> bool:
        """Whether some rows come from a database or a query, so that no file's fingerprint shows a change."""
        return bool(self.url or self.queries)

    def with_renames(self, renames: Renames) -> Self:
        """Return the section with these renames beside its own."""
        return self.model_copy(update={"rename": self.rename | renames}) if renames else self

    def own_splits(self) -> list[Path]:
        """Return the file in which a MEDS dataset gives its splits, if it has one. Before 0.3.3 it had another name."""
        if self.format != "meds":
            return []
        paths = [self.folder / "metadata" / f"{name}_splits.parquet" for name in ("subject", "patient")]
        return [path for path in paths if path.is_file()][:1]

    def _is_changed(self, key: str) -> bool:
        return bool(getattr(self, key) != type(self).model_fields[key].default)
