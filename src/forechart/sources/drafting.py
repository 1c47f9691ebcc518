"""Guessing a folder's format and, for an extract, what each file and column is. A person checks the guess."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forechart.errors import InputError
from forechart.reading import ColumnSpec, find_table
from forechart.reading.headers import plain
from forechart.reading.tables import read_header, table_files, table_name
from forechart.sources.fhir.documents import FHIR_ENDING

_STAY = r"(stay|visit|enc|encounter|admission|hadm|episode|spell|contact)"
_WHEN = r"(date)?(time|date|dt|dttm|ts|timestamp|at|on)?"
_GUESSES = {  # the first column that matches is taken, and each is taken once, in this order
    "subject_id": (
        r"(subject|patient|pat|pt|person|member)(id|no|num|number|key|mrn|ref)?|mrn|empi|nhsnumber|"
        r"medicalrecord(number|no)"
    ),
    "stay_id": rf"{_STAY}(id|no|num|number|key|ref)|(patenc)?csn(id)?|encounter",
    "prediction_time": r"predictiontime",
    "report_date": (
        rf"(report|enrol+|enrol+ment|enrol+ed|referral|referred|disclosure){_WHEN}|date(of)?(enrol+(ed|ment)|"
        r"refer+(ed|al))"
    ),
    "split": r"split",
    "birth_date": r"dob|birth(date|day|year)?|(date|year)ofbirth|born",
    "known_at": (
        r"(known|store|stored|result|resulted|reported|released|signed|filed|verified|issued)(date)?(time|date|dt|"
        r"dttm|ts|at|on)|resulted|signed|issued|reported"
    ),
    "start": rf"{_STAY}?(start|begin|admit|admitted|admission|arrival|arrived|in|checkin){_WHEN}",
    "end": rf"{_STAY}?(end|stop|disch|discharge|discharged|departure|departed|left|out|checkout){_WHEN}",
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
_SYSTEMS = {
    "icd10pcs": "ICD10PCS",
    "icd10": "ICD10",
    "icd9": "ICD9",
    "loinc": "LOINC",
    "cpt": "CPT",
    "rxnorm": "RXNORM",
    "snomed": "SNOMED",
}
_KINDS = {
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


@dataclass
class Draft:
    format: str
    mappings: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # each with its section
    others: dict[str, dict[str, Any]] = field(default_factory=dict)  # labels, cases, split
    unplaced: list[str] = field(default_factory=list)


def draft(folder: Path) -> Draft:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.", "Give --from the folder that holds the data.")
    if known := _known_format(folder):
        return Draft(known)
    found = Draft("tables")
    for path in table_files(folder):
        _place(path, found)
    if not found.mappings:
        raise InputError(
            f"{folder} has no table with a subject id that could be recognised.",
            "Start from `forechart init labels`, and see docs/formats/tables.md.",
        )
    return found


def _known_format(folder: Path) -> str | None:
    if (folder / "data").is_dir() and (folder / "metadata").is_dir():
        return "meds"
    if find_table(folder, "person") and find_table(folder, "visit_occurrence"):
        return "omop"
    for path in find_table(folder / "hosp", "patients") or find_table(folder, "patients"):
        header = set(map(plain, _header(path)))
        if "anchorage" in header or {"rowid", "dob"} <= header:
            return "mimic4" if "anchorage" in header else "mimic3"
    return (
        "fhir" if not table_files(folder) and any(FHIR_ENDING.search(path.name) for path in folder.rglob("*")) else None
    )


class _AnyGuess(ColumnSpec):
    def fit(self, row: Any) -> tuple[int, int]:
        return len(_guessed([cell or "" for cell in row])), super().fit(row)[1]


def _header(path: Path) -> list[str]:
    return [name.strip() for name in read_header(path, _AnyGuess([]), "utf-8")]


def _guessed(header: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for ours, pattern in _GUESSES.items():
        free = [
            name
            for name in header
            if name not in found.values() and not plain(name).endswith(("zipcode", "postcode", "postalcode"))
        ]
        if fitting := [name for name in free if plain(name) == plain(ours)] or [
            name for name in free if re.fullmatch(pattern, plain(name))
        ]:
            found[ours] = fitting[0]
    return found


def _place(path: Path, found: Draft) -> None:
    header = _header(path)
    guessed = _guessed(header)

    def mapping(*ours: str, **more: Any) -> dict[str, Any]:
        columns = {name: guessed[name] for name in ours if name in guessed and plain(guessed[name]) != plain(name)}
        return {
            "files": path.name,
            **({"columns": columns} if columns else {}),
            **{k: v for k, v in more.items() if v},
        }

    if "subject_id" not in guessed:
        found.unplaced.append(path.name)
        return
    is_stay = {"stay_id", "start"} <= set(guessed) and not {"code", "text"} & set(guessed)
    if not is_stay and "time" not in guessed and (time := guessed.get("start") or guessed.get("known_at")):
        guessed = {ours: theirs for ours, theirs in guessed.items() if theirs != time} | {"time": time}
    kind = next((kind for words, kind in _KINDS.items() if re.search(words, table_name(path).lower())), None)
    if "prediction_time" in guessed:
        found.others.setdefault("labels", mapping("subject_id", "stay_id"))
    elif "split" in guessed:
        found.others.setdefault("split", mapping("subject_id", "stay_id"))
    elif "text" in guessed:
        guessed.setdefault(
            "note_type",
            next((name for name in header if plain(name) in ("category", "type", "kind", "title")), "note_type"),
        )
        note_type = None if guessed["note_type"] in header else table_name(path)
        found.mappings.append(
            (
                "notes",
                mapping("subject_id", "stay_id", "time", "known_at", "note_type", "text", note_type=note_type),
            )
        )
    elif is_stay:
        guessed.setdefault(
            "stay_type", next((name for name in header if plain(name) in ("type", "class")), "stay_type")
        )
        found.mappings.append(
            (
                "stays",
                mapping(
                    "subject_id",
                    "stay_id",
                    "start",
                    "end",
                    "stay_type",
                    stay_type="end" not in guessed and "outpatient",
                ),
            )
        )
    elif "birth_date" in guessed and "code" not in guessed:
        guessed["zip"] = next((name for name in header if re.search("zip|post", plain(name))), "zip")
        found.mappings.append(
            ("subjects", mapping("subject_id", "birth_date", "sex", "race", "ethnicity", "zip", "site"))
        )
    elif "code" in guessed:
        system = next((system for word, system in _SYSTEMS.items() if word in plain(guessed["code"])), None)
        found.mappings.append(("events", mapping(*_EVENT_COLUMNS, kind=kind, code_system=system)))
    elif "report_date" in guessed:
        found.others.setdefault("cases", mapping("subject_id", "report_date"))
    elif "time" in guessed and (wide := [name for name in header if name and name not in guessed.values()]):
        found.mappings.append(("events", mapping("subject_id", "stay_id", "time", "known_at", kind=kind, wide=wide)))
    else:
        found.unplaced.append(path.name)
