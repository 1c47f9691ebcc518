"""The sections of [data] that map the tables of an extract."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from forechart.study.cell_values import AsValueMap, CodedFiles
from forechart.study.mapping import written_names
from forechart.study.section import Day, Duration

StayType = Literal["inpatient", "emergency", "outpatient"]
StayClass = Literal[StayType, "icu"]
VisitClasses = Annotated[dict[str, StayClass | Literal["ignore"]], AsValueMap]
EventKind = Literal["lab", "vital", "medication", "diagnosis", "procedure", "imaging", "visit", "address", "other"]
_YES_OR_NO = ("yes", "no", "unknown")
_NAME_OF_BILLED = re.compile(
    r"diagnos[ei]s|procedure|billing|claim|(?<![a-z])(dx|px|drg|charges?)(?![a-z])", re.IGNORECASE
)
_COLUMN_OF_CODES = re.compile(
    r"(primary|secondary|principal)?.?(icd\d*|dx|diag|diagnosis|proc|procedure|px|drg|cpt).?(code|cd)?.?\d*",
    re.IGNORECASE,
)
_NAME_OF_OTHERS = re.compile(r"lab|vital|med|order|result|event", re.IGNORECASE)


class TimedFiles(CodedFiles):
    """A mapped table with times, which may count from the start of a stay."""

    offsets: Literal["seconds", "minutes", "hours", "days"] | None = Field(
        None,
        description="The unit of the table's times, if they are numbers that count from the start of the stay. By "
        "default, times are read as calendar dates and times.",
    )

    def _can_be_any_value(self, column: str) -> bool:
        return super()._can_be_any_value(column) or (
            bool(self.offsets) and column in ("time", "known_at", "end", "death_time")
        )


class EventFiles(TimedFiles):
    COLUMNS = (
        *("subject_id", "time", "code", "code_system", "numeric_value", "text_value"),
        *("unit", "known_at", "stay_id", "kind", "description"),
    )
    CODED_COLUMNS: ClassVar = {"code": (), "code_system": (), "text_value": (), "kind": get_args(EventKind)}

    kind: EventKind | None = Field(
        None,
        description="The kind of the table's events, wherever a row gives no `kind`. By default, the kind is inferred "
        "from each event's code system and result.",
    )
    code_system: str | None = Field(
        None,
        description="The code system of the table's codes, wherever a row gives no `code_system`. It may be a standard "
        'such as `"ICD10CM"` or `"LOINC"`, or a name of your own.',
    )
    wide: tuple[str, ...] = Field(
        (),
        description='The columns that each hold the results of one measurement, such as `["HR", "BP"]`. Each column\'s '
        "name becomes the code of its events.",
    )
    delay: Duration | None = Field(
        None,
        description="How long after its `time` an event counts as known, where the table has no `known_at`. This "
        "delay replaces `lab_delay` and `culture_delay` for the table.",
    )
    billed: bool | None = Field(
        None,
        description="Whether the table's rows are billing codes. By default, diagnoses and procedures count as "
        "billed. Set `false` for a problem list, or for procedures that are charted as they are done: those codes are "
        "then known at their own time, and are never labels.",
    )

    @model_validator(mode="before")
    @classmethod
    def _billed_if_named_so(cls, given: Any) -> Any:
        """Take a table with no `kind` for a bill if its file or its column of codes is named like one."""
        if not isinstance(given, Mapping) or given.get("kind") or given.get("wide") or given.get("billed") is not None:
            return given
        names, columns = written_names(given), given.get("columns")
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


class NoteFiles(TimedFiles):
    COLUMNS = ("subject_id", "time", "note_type", "text", "known_at", "stay_id", "note_id", "line")
    CODED_COLUMNS: ClassVar = {"note_type": ()}

    note_type: str | None = Field(
        None,
        description='The type of the table\'s notes, such as `"radiology"`, wherever a row gives no `note_type`.',
    )
    line_separator: str = Field(
        "",
        description='The text to put between the rows of a note that is split over several rows. Set `"\\n"` if each '
        "row is one line of the page.",
    )
    end_marker: str | None = Field(
        None,
        pattern=r"^\S(.*\S)?$",
        description="The text that ends each note in a text file whose last column may hold line breaks, delimiters "
        "and quotes. RPDR's `[report_end]` is recognised without this key.",
    )
    delay: Duration | None = Field(
        None,
        description="How long after its `time` a note counts as known, where the table has no `known_at`. This delay "
        "replaces `lab_delay` and `culture_delay` for the table.",
    )


class StayFiles(TimedFiles):
    COLUMNS = ("subject_id", "stay_id", "start", "end", "stay_type", "status", "age", "died", "death_time", "site")
    CODED_COLUMNS: ClassVar = {"stay_type": get_args(StayClass), "status": (), "died": _YES_OR_NO, "site": ()}

    stay_type: StayClass | None = Field(
        None,
        description='The type of the stays whose row gives none. By default, such stays are inpatient. With `"icu"`, '
        "the table lists ICU stays within the stays of the other tables.",
    )
    types: VisitClasses = Field(
        {},
        description="The type of stay that each value of the `stay_type` column stands for, as in "
        '`{ "Day case" = "outpatient" }`. This key is short for `values.stay_type`.',
    )

    @model_validator(mode="after")
    def _refuse_two_mappings_of_types(self) -> Self:
        if self.types and "stay_type" in self.values:
            raise ValueError("`types` and `values.stay_type` say the same thing. Keep one of the two.")
        return self

    @property
    def visit_classes(self) -> dict[str, str]:
        """The type of stay that each of the table's classes stands for."""
        return {**self.types} or self.meanings("stay_type")


class SubjectFiles(CodedFiles):
    COLUMNS = (
        *("subject_id", "person_id", "birth_date", "age", "age_at", "sex", "race", "ethnicity", "zip", "site"),
        *("death_time", "deceased", "follow_up_end"),
    )
    CODED_COLUMNS: ClassVar = {
        "sex": ("female", "male", "other", "unknown"),
        "race": (),
        "ethnicity": (),
        "site": (),
        "deceased": _YES_OR_NO,
    }

    site: str | None = Field(None, description="The site of the table's subjects, wherever a row gives no `site`.")
    age_at: Day | None = Field(
        None,
        description="The day on which the subjects had the ages in the `age` column, wherever a row gives no `age_at`.",
    )
