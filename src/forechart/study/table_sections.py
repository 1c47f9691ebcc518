"""The sections of [data] that map the tables of an extract."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from forechart.study.mapping import MappedFiles
from forechart.study.section import Duration

StayType = Literal["inpatient", "emergency", "outpatient"]
VisitClasses = dict[str, StayType | Literal["ignore"]]
EventKind = Literal["lab", "vital", "medication", "diagnosis", "procedure", "imaging", "visit", "address", "other"]
_NAME_OF_BILLED = re.compile(
    r"diagnos[ei]s|procedure|billing|claim|(?<![a-z])(dx|px|drg|charges?)(?![a-z])", re.IGNORECASE
)
_COLUMN_OF_CODES = re.compile(
    r"(primary|secondary|principal)?.?(icd\d*|dx|diag|diagnosis|proc|procedure|px|drg|cpt).?(code|cd)?.?\d*",
    re.IGNORECASE,
)
_NAME_OF_OTHERS = re.compile(r"lab|vital|med|order|result|event", re.IGNORECASE)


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
