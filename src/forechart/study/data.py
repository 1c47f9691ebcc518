"""The [data] section: where the records are, and how they are written."""

import zoneinfo
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, field_validator, model_validator

from forechart.registry import SOURCES
from forechart.study.section import Duration, OneOrMore, Section, StudyPath, suggestion

StayType = Literal["inpatient", "emergency", "outpatient"]
EventKind = Literal["lab", "vital", "medication", "diagnosis", "procedure", "imaging", "visit", "address", "other"]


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


class ColumnMapping(Section):
    """Settings for a table whose `columns` may go by the user's own names."""

    COLUMNS: ClassVar[tuple[str, ...]] = ()

    columns: dict[str, str] = {}

    @model_validator(mode="after")
    def _refuse_unknown_columns(self) -> Self:
        known = (*self.COLUMNS, *getattr(self, "wide", ()))  # only `EventFiles` has wide columns
        for column in self.columns:
            if column not in known:
                raise ValueError(f"'{column}' is no column of this table. {suggestion(column, [*self.COLUMNS])}")
        return self


class MappedFiles(ColumnMapping):
    """Files that hold one kind of table, for `format = "tables"`."""

    files: Annotated[tuple[str, ...], OneOrMore]


class EventFiles(MappedFiles):
    COLUMNS = (
        *("subject_id", "time", "code", "code_system", "numeric_value", "text_value"),
        *("unit", "known_at", "stay_id", "kind", "description"),
    )

    kind: EventKind | None = None
    code_system: str | None = None
    wide: tuple[str, ...] = ()
    delay: Duration = "0h"


class NoteFiles(MappedFiles):
    COLUMNS = ("subject_id", "time", "note_type", "text", "known_at", "stay_id")

    note_type: str | None = None
    delay: Duration = "0h"


class StayFiles(MappedFiles):
    COLUMNS = ("subject_id", "stay_id", "start", "end", "stay_type")

    stay_type: StayType | None = None
    types: dict[str, StayType] = {}


class SubjectFiles(MappedFiles):
    COLUMNS = ("subject_id", "birth_date", "sex", "race", "ethnicity", "zip", "site")

    site: str | None = None


class Data(Section):
    """The [data] section of a study."""

    format: Format
    path: StudyPath
    synthetic: bool = False

    # How values are written.
    encoding: str = "utf-8"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    midnight: Literal["date", "time"] = "date"
    timezone: Zone | None = None
    summary_types: tuple[str, ...] = ()

    # Settings that only some formats use.
    lab_delay: Duration = "3h"
    skip_tables: tuple[str, ...] = ()
    admission_codes: Annotated[tuple[str, ...], OneOrMore] = ("HOSPITAL_ADMISSION", "ADMISSION")
    discharge_codes: Annotated[tuple[str, ...], OneOrMore] = ("HOSPITAL_DISCHARGE", "DISCHARGE")
    encounter_types: dict[str, StayType | Literal["ignore"]] = {}

    # The user's own files, for `format = "tables"`.
    events: Annotated[tuple[EventFiles, ...], OneOrMore] = ()
    notes: Annotated[tuple[NoteFiles, ...], OneOrMore] = ()
    stays: Annotated[tuple[StayFiles, ...], OneOrMore] = ()
    subjects: Annotated[tuple[SubjectFiles, ...], OneOrMore] = ()

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"'{name}' is no encoding. Try 'utf-8', 'cp1252' or 'utf-16'.") from None
        return name

    @model_validator(mode="after")
    def _refuse_mappings_for_other_formats(self) -> Self:
        if self.format != "tables" and (self.events or self.notes or self.stays or self.subjects):
            raise ValueError('files and columns can be mapped only with format = "tables".')
        return self
