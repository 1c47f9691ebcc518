"""Guess a folder's format and, for an extract, what each file and column holds. A person checks the guess."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forechart.errors import InputError
from forechart.reading import ColumnSpec, find_table
from forechart.reading.files import read_header, table_files, table_name
from forechart.reading.headers import HeaderScore, normalise_name
from forechart.sources.fhir.documents import FHIR_EXTENSION

_STAY = r"(stay|visit|enc|encounter|admission|hadm|episode|spell|contact)"
_TIME_SUFFIX = r"(date)?(time|date|dt|dttm|ts|timestamp|at|on)?"
# For each standard column, the normalised names that a file may give it. The standard columns are tried in this
# order, and each takes the first matching column that is still unclaimed.
_COLUMN_PATTERNS = {
    "subject_id": (
        r"(subject|patient|pat|pt|person|member)(id|no|num|number|key|mrn|ref)?|mrn|empi|nhsnumber|"
        r"medicalrecord(number|no)"
    ),
    "stay_id": rf"{_STAY}(id|no|num|number|key|ref)|(patenc)?csn(id)?|encounter",
    "prediction_time": r"predictiontime",
    "report_date": (
        rf"(report|enrol+|enrol+ment|enrol+ed|referral|referred|disclosure){_TIME_SUFFIX}|date(of)?(enrol+(ed|ment)|"
        r"refer+(ed|al))"
    ),
    "split": r"split",
    "birth_date": r"dob|birth(date|day|year)?|(date|year)ofbirth|born",
    "known_at": (
        r"(known|store|stored|result|resulted|reported|released|signed|filed|verified|issued)(date)?(time|date|dt|"
        r"dttm|ts|at|on)|resulted|signed|issued|reported"
    ),
    "start": rf"{_STAY}?(start|begin|admit|admitted|admission|arrival|arrived|in|checkin){_TIME_SUFFIX}",
    "end": rf"{_STAY}?(end|stop|disch|discharge|discharged|departure|departed|left|out|checkout){_TIME_SUFFIX}",
    "time": (
        r".*(time|date|dttm|timestamp|dt)|when|day|(drawn|collected|taken|measured|recorded|written|given|ordered|"
        r"performed)(at|on)?"
    ),
    "text": r"(note|report|document)?(text|body|narrative|content)|note",
    "note_type": r"(note|document|doc|report)(type|kind|category|class|title)",
    "stay_type": rf"({_STAY}|patient|pat|pt)(type|class|kind)|setting",
    "code_system": r"(code|coding)(system|type|set)|vocabulary|system|icdversion",
    "unit": r"(result|value)?(units?|uom)",
    "numeric_value": r"(numeric|num|result|lab|ord|ordnum|meas)?(value|result)(num)?|reading",
    "code": (
        r".*(code|icd9|icd10|loinc|cpt|rxnorm|snomed)(cm|pcs)?|icd|dx|(lab|test|item|drug|med|medication|component|"
        r"analyte|diagnosis|exam|procedure|measure)(name|id)?"
    ),
    "description": r".*(description|desc)",
    "sex": r"sex|gender",
    "race": r"race",
    "ethnicity": r"ethnicity|ethnicgroup",
    "site": r"site|hospital|facility",
}
_POSTAL_CODE_SUFFIXES = ("zipcode", "postcode", "postalcode")  # these would otherwise match `code`
_SYSTEM_BY_COLUMN_NAME = {
    "icd10pcs": "ICD10PCS",
    "icd10": "ICD10",
    "icd9": "ICD9",
    "loinc": "LOINC",
    "cpt": "CPT",
    "rxnorm": "RXNORM",
    "snomed": "SNOMED",
}
_KIND_BY_FILE_NAME = {
    "vital": "vital",
    "lab": "lab",
    "diagnos|dx|problem": "diagnosis",
    "med|drug|rx|prescr": "medication",
    "imag|radiol": "imaging",
    "proc": "procedure",
}
_EVENT_COLUMNS = (
    "subject_id",
    "stay_id",
    "time",
    "known_at",
    "code",
    "code_system",
    "numeric_value",
    "unit",
    "description",
)
_TIMED_COLUMNS = ("subject_id", "stay_id", "time", "known_at")

_FileMapping = dict[str, Any]  # the keys of one section of a study file


@dataclass
class Draft:
    """The guessed format of a folder and, for an extract, the study sections that would read its files."""

    format: str
    mappings: list[tuple[str, _FileMapping]] = field(default_factory=list)  # each with its section under [data]
    others: dict[str, _FileMapping] = field(default_factory=dict)  # the files of labels, cases and the split
    unrecognised: list[str] = field(default_factory=list)  # the names of files that were not recognised


def draft(folder: Path) -> Draft:
    """Guess a folder's format and, if it is no standard one, what each of its files holds."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.", "Give --from the folder that holds the data.")
    if standard_format := _detect_standard_format(folder):
        return Draft(standard_format)
    study = Draft("tables")
    for path in table_files(folder):
        _add_file(study, path)
    if not study.mappings:
        raise InputError(
            f"{folder} has no table with a subject id that could be recognised.",
            "Start from `forechart init labels`, and see docs/formats/tables.md.",
        )
    return study


def _detect_standard_format(folder: Path) -> str | None:
    """Recognise MEDS, OMOP, MIMIC or FHIR by its typical files and columns."""
    if (folder / "data").is_dir() and (folder / "metadata").is_dir():
        return "meds"
    if find_table(folder, "person") and find_table(folder, "visit_occurrence"):
        return "omop"
    for path in find_table(folder / "hosp", "patients") or find_table(folder, "patients"):
        header = set(map(normalise_name, _read_unknown_header(path)))
        if "anchorage" in header:  # anchor_age
            return "mimic4"
        if {"rowid", "dob"} <= header:
            return "mimic3"
    if not table_files(folder) and any(FHIR_EXTENSION.search(path.name) for path in folder.rglob("*")):
        return "fhir"
    return None


class _GuessingSpec(ColumnSpec):
    """A spec that takes for the header the row in which the most columns can be guessed."""

    def header_score(self, row: Iterable[str | None]) -> HeaderScore:
        cells = [cell or "" for cell in row]
        return HeaderScore(len(_guess_columns(cells)), super().header_score(cells).filled_cells)


def _read_unknown_header(path: Path) -> list[str]:
    return [name.strip() for name in read_header(path, _GuessingSpec([]), "utf-8")]


def _guess_columns(header: list[str]) -> dict[str, str]:
    """Map standard column names to the file's. An exact name is preferred to one that matches a pattern."""
    candidates = [name for name in header if not normalise_name(name).endswith(_POSTAL_CODE_SUFFIXES)]
    columns: dict[str, str] = {}
    for column, pattern in _COLUMN_PATTERNS.items():
        unclaimed = [name for name in candidates if name not in columns.values()]
        matches = [name for name in unclaimed if normalise_name(name) == normalise_name(column)]
        if not matches:
            matches = [name for name in unclaimed if re.fullmatch(pattern, normalise_name(name))]
        if matches:
            columns[column] = matches[0]
    return columns


@dataclass(frozen=True)
class _GuessedFile:
    """A file with its guessed columns, which can draft its mapping for each section of a study."""

    path: Path
    header: list[str]
    columns: dict[str, str]  # from the standard name to the file's

    def mapping(self, *columns: str, **settings: Any) -> _FileMapping:
        """Draft a mapping, with those `columns` that the file names differently and those `settings` that are set."""
        renamed = {}
        for column in columns:
            if column in self.columns and normalise_name(self.columns[column]) != normalise_name(column):
                renamed[column] = self.columns[column]
        keys = {"files": self.path.name, "columns": renamed, **settings}
        return {key: value for key, value in keys.items() if value}

    def notes_mapping(self) -> _FileMapping:
        """Draft a mapping of notes. Without a column of note types, the file's name is the type."""
        self._fall_back_to_generic_name("note_type", ("category", "type", "kind", "title"))
        note_type = None if "note_type" in self.columns else table_name(self.path)
        return self.mapping(*_TIMED_COLUMNS, "note_type", "text", note_type=note_type)

    def stays_mapping(self) -> _FileMapping:
        """Draft a mapping of stays. Without a column of ends, they are outpatient visits."""
        self._fall_back_to_generic_name("stay_type", ("type", "class"))
        stay_type = None if "end" in self.columns else "outpatient"
        return self.mapping("subject_id", "stay_id", "start", "end", "stay_type", stay_type=stay_type)

    def subjects_mapping(self) -> _FileMapping:
        """Draft a mapping of subjects, with the first column that looks like a postal code as `zip`."""
        postal_columns = [name for name in self.header if re.search("zip|post", normalise_name(name))]
        if postal_columns:
            self.columns["zip"] = postal_columns[0]
        return self.mapping("subject_id", "birth_date", "sex", "race", "ethnicity", "zip", "site")

    def long_events_mapping(self) -> _FileMapping:
        """Draft a mapping of events with one code per row. The code column's name may give the code system."""
        code_column = normalise_name(self.columns["code"])
        system = next((system for word, system in _SYSTEM_BY_COLUMN_NAME.items() if word in code_column), None)
        return self.mapping(*_EVENT_COLUMNS, kind=self._event_kind(), code_system=system)

    def wide_events_mapping(self) -> _FileMapping:
        """Draft a mapping of events in which each unclaimed column holds one measurement."""
        return self.mapping(*_TIMED_COLUMNS, kind=self._event_kind(), wide=self.unclaimed_columns())

    def unclaimed_columns(self) -> list[str]:
        return [name for name in self.header if name and name not in self.columns.values()]

    def _event_kind(self) -> str | None:
        file_name = table_name(self.path).lower()
        return next((kind for pattern, kind in _KIND_BY_FILE_NAME.items() if re.search(pattern, file_name)), None)

    def _fall_back_to_generic_name(self, column: str, generic_names: tuple[str, ...]) -> None:
        """Guess a column by a name such as "type", whose meaning is clear only once the kind of table is known."""
        for name in self.header:
            if normalise_name(name) in generic_names:
                self.columns.setdefault(column, name)


def _add_file(study: Draft, path: Path) -> None:
    """Decide from its columns what a file holds, and add its mapping to the draft."""
    header = _read_unknown_header(path)
    columns = _guess_columns(header)
    holds_stays = "stay_id" in columns and "start" in columns and "code" not in columns and "text" not in columns
    if not holds_stays:
        columns = _with_time_column(columns)
    file = _GuessedFile(path, header, columns)

    if "subject_id" not in columns:
        study.unrecognised.append(path.name)
    elif "prediction_time" in columns:
        study.others.setdefault("labels", file.mapping("subject_id", "stay_id"))
    elif "split" in columns:
        study.others.setdefault("split", file.mapping("subject_id", "stay_id"))
    elif "text" in columns:
        study.mappings.append(("notes", file.notes_mapping()))
    elif holds_stays:
        study.mappings.append(("stays", file.stays_mapping()))
    elif "birth_date" in columns and "code" not in columns:
        study.mappings.append(("subjects", file.subjects_mapping()))
    elif "code" in columns:
        study.mappings.append(("events", file.long_events_mapping()))
    elif "report_date" in columns:
        study.others.setdefault("cases", file.mapping("subject_id", "report_date"))
    elif "time" in columns and file.unclaimed_columns():
        study.mappings.append(("events", file.wide_events_mapping()))
    else:
        study.unrecognised.append(path.name)


def _with_time_column(columns: dict[str, str]) -> dict[str, str]:
    """Use the `start` or `known_at` column as `time`, if there is no other."""
    substitute = columns.get("start") or columns.get("known_at")
    if "time" in columns or not substitute:
        return columns
    return {column: name for column, name in columns.items() if name != substitute} | {"time": substitute}
