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

    format: Format
    path: StudyPath | None = None
    url: DatabaseUrl | None = Field(None, repr=False)
    schemas: Annotated[tuple[str, ...], OneOrMore] = ()
    synthetic: bool = False

    # How values are written.
    encoding: str = "utf-8"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    midnight: Literal["date", "time"] = "date"
    timezone: Zone | None = None
    summary_types: tuple[str, ...] = ()
    rename: Renames = Renames()

    # How long after its specimen a result is known, where the data does not say.
    lab_delay: Duration = "3h"
    culture_delay: Duration = "150h"

    # Settings that only some formats use.
    skip_tables: tuple[str, ...] = ()
    admission_codes: Annotated[tuple[str, ...], OneOrMore] = ("HOSPITAL_ADMISSION", "ADMISSION")
    discharge_codes: Annotated[tuple[str, ...], OneOrMore] = ("HOSPITAL_DISCHARGE", "DISCHARGE")
    encounter_types: VisitClasses = {}

    # The user's own files, for `format = "tables"`.
    events: Annotated[tuple[EventFiles, ...], OneOrMore] = ()
    notes: Annotated[tuple[NoteFiles, ...], OneOrMore] = ()
    stays: Annotated[tuple[StayFiles, ...], OneOrMore] = ()
    subjects: Annotated[tuple[SubjectFiles, ...], OneOrMore] = ()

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
