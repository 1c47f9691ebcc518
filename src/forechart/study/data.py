"""The [data] section: where the records are, and how they are written."""

import re
import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, field_validator, model_validator

from forechart.registry import SOURCES
from forechart.study.renames import Renames
from forechart.study.section import Duration, OneOrMore, Section, StudyPath, duration, suggestion

StayType = Literal["inpatient", "emergency", "outpatient"]
VisitClasses = dict[str, StayType | Literal["ignore"]]
EventKind = Literal["lab", "vital", "medication", "diagnosis", "procedure", "imaging", "visit", "address", "other"]

# The keys of [data] that only some formats use.
_TABLES_ONLY = ("tables",)
FORMATS_BY_KEY = {
    "skip_tables": ("mimic3", "mimic4", "omop", "fhir"),
    "admission_codes": ("meds",),
    "discharge_codes": ("meds",),
    "encounter_types": ("tables", "meds", "omop", "fhir"),
    **dict.fromkeys(["events", "notes", "stays", "subjects"], _TABLES_ONLY),
}
_NAME_OF_BILLED = re.compile(
    r"diagnos[ei]s|procedure|billing|claim|(?<![a-z])(dx|px|drg|charges?)(?![a-z])", re.IGNORECASE
)
_COLUMN_OF_CODES = re.compile(
    r"(primary|secondary|principal)?.?(icd\d*|dx|diag|diagnosis|proc|procedure|px|drg|cpt).?(code|cd)?.?\d*",
    re.IGNORECASE,
)
_NAME_OF_OTHERS = re.compile(r"lab|vital|med|order|result|event", re.IGNORECASE)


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
    delay: Duration | None = None
    billed: bool | None = None  # by default, diagnoses and procedures are

    @model_validator(mode="before")
    @classmethod
    def _billed_if_named_so(cls, given: Any) -> Any:
        """Take a table with no `kind` for a bill if its file or its column of codes is named like one."""
        if not isinstance(given, Mapping) or given.get("kind") or given.get("wide") or given.get("billed") is not None:
            return given
        files, columns = given.get("files"), given.get("columns")
        names = [str(name).rpartition("/")[2] for name in (files if isinstance(files, list | tuple) else [files])]
        names.append(str(columns.get("code")) if isinstance(columns, Mapping) else "")
        is_billed = any(_NAME_OF_BILLED.search(name) and not _NAME_OF_OTHERS.search(name) for name in names)
        return {**given, "billed": True} if is_billed else given

    @model_validator(mode="after")
    def _refuse_codes_if_wide(self) -> Self:
        unused = [name for name in ("code", "numeric_value", "text_value", "description") if name in self.columns]
        if self.wide and unused:
            raise ValueError(f"a table with `wide` columns has no '{unused[0]}' column. Remove one of the two.")
        if of_codes := [name for name in self.wide if _COLUMN_OF_CODES.fullmatch(name)]:
            raise ValueError(
                f"the wide column '{of_codes[0]}' seems to hold codes, not results. Give it a [[data.events]] of its "
                f'own, with columns = {{ code = "{of_codes[0]}" }} and its code_system.'
            )
        return self


class NoteFiles(MappedFiles):
    COLUMNS = ("subject_id", "time", "note_type", "text", "known_at", "stay_id")

    note_type: str | None = None
    delay: Duration | None = None


class StayFiles(MappedFiles):
    COLUMNS = ("subject_id", "stay_id", "start", "end", "stay_type", "status")

    stay_type: StayType | None = None
    types: VisitClasses = {}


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

    def with_renames(self, renames: Renames) -> Self:
        """Return the section with these renames beside its own."""
        return self.model_copy(update={"rename": self.rename | renames}) if renames else self

    def own_splits(self) -> list[Path]:
        """Return the file in which a MEDS dataset gives its splits, if it has one. Before 0.3.3 it had another name."""
        paths = [self.path / "metadata" / f"{name}_splits.parquet" for name in ("subject", "patient")]
        return [path for path in paths if self.format == "meds" and path.is_file()][:1]

    def _is_changed(self, key: str) -> bool:
        return bool(getattr(self, key) != type(self).model_fields[key].default)
