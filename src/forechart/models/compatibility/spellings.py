"""Find the signals of new data that are a model's own under another spelling, or in another unit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import Enum, auto

from forechart.codes.systems import ICD_SYSTEMS, STANDARD_SYSTEMS
from forechart.models.compatibility.census import SignalCount
from forechart.models.compatibility.known import (
    DERIVED_KINDS,
    KnownSignal,
    KnownSignals,
    bare_code,
    folded_spellings,
    system_name,
)
from forechart.models.compatibility.profile import NOTES

_GENERIC_NOTE_WORDS = {"note", "report", "document", "documentation", "entry", "text", "clinical"}
_MIN_NOTE_TYPE_SIMILARITY = 0.9
_UNIT_SPELLINGS = {
    r"\bper\b": "/",
    r"lit(re|er)s?": "l",
    r"met(re|er)s?": "m",
    r"gram(me)?s?|gms?\b": "g",
    r"moles?": "mol",
    r"equivalents?": "eq",
    r"(international.?)?units?|\[?iu\]?": "u",
    r"kilo": "k",
    r"deci": "d",
    r"centi": "c",
    r"milli": "m",
    r"micro|mc(?=[glm])|[\u00b5\u03bc]": "u",
    r"nano": "n",
    r"pico": "p",
    r"percent|pct": "%",
    r"minutes?": "min",
    r"seconds?|secs?": "s",
    r"bpm": "/min",
    r"beats|breaths|insp|deg(rees?)?|\u00b0": "",
    r"cel(sius)?$": "c",
    r"fahrenheit": "f",
    r"x?10[*^e]3|thou(sand)?|^k(?=/)": "k",
    r"x?10[*^e](?=\d)": "e",
    r"[\s\[\]{}()_]|\.$": "",
}


class Evidence(Enum):
    """Why a signal of the data is taken for one of the model's."""

    SPELLING = auto()  # of its code or note type; its unit may differ
    WORDS = auto()  # its name or description has the other's words
    VALUES = auto()  # its unit and values are alike
    FREQUENCY = auto()  # about as many subjects have it
    TIMING = auto()  # it began when the other stopped


@dataclass(frozen=True)
class Match:
    found: SignalCount
    known: KnownSignal
    evidence: Evidence


def find_respellings(known: KnownSignals, signals: Iterable[SignalCount]) -> list[Match]:
    """Match each signal that training did not have to the model's signal that it seems to be."""
    unmet = (found for found in signals if found.key not in known.met_in_training and found.kind not in DERIVED_KINDS)
    matches = (_match_note_type(known, found) if found.kind == NOTES else _match_code(known, found) for found in unmet)
    return [match for match in matches if match]


def is_same_unit(first: str | None, second: str | None) -> bool:
    """Return whether two units differ at most in spelling, as "mmol/litre" and "mmol/L" do."""
    return _plain_unit(first or "") == _plain_unit(second or "")


def words_of(text: str) -> set[str]:
    return {word.removesuffix("s") or word for word in re.findall(r"[^\W_]+", text.lower())}


def _plain_unit(unit: str) -> str:
    unit = unit.lower().strip()
    for pattern, plain in _UNIT_SPELLINGS.items():
        unit = re.sub(pattern, plain, unit)
    return unit


def _match_note_type(known: KnownSignals, found: SignalCount) -> Match | None:
    def telling_words(code: str) -> set[str]:
        words = words_of(bare_code(code))
        return words - _GENERIC_NOTE_WORDS or words

    words = telling_words(found.code)
    for note_type in known.note_types:
        first, second = ("".join(sorted(one)) for one in (words, telling_words(note_type.code)))
        has_same_numbers = re.findall(r"\d+", found.code) == re.findall(r"\d+", note_type.code)
        if has_same_numbers and SequenceMatcher(None, first, second).ratio() >= _MIN_NOTE_TYPE_SIMILARITY:
            return Match(found, note_type, Evidence.SPELLING)
    contained = [note_type for note_type in known.note_types if set() < telling_words(note_type.code) < words]
    return Match(found, max(contained, key=lambda one: len(one.code)), Evidence.WORDS) if contained else None


def _match_code(known: KnownSignals, found: SignalCount) -> Match | None:
    is_known_code = found.code in known.by_code
    if is_known_code:
        candidates = known.by_code[found.code]
    else:
        spelt_alike = (
            one for spelling in folded_spellings(found.code) for one in known.by_folded_code.get(spelling, ())
        )
        candidates = [one for one in spelt_alike if _could_be_same_system(known, found.code, one.code)]
    if found.median is not None:
        numeric = [one for one in candidates if one.unit is not None]
        candidates = [one for one in numeric if is_same_unit(one.unit, found.unit)] or numeric
        # The same number without a time, or with one, is another signal but no other spelling.
        candidates = [one for one in candidates if not found.key.startswith(one.key.removesuffix(" (static)"))]
    elif is_known_code:  # a result that training did not have is usually just a rare one
        return None
    else:
        result = found.result and found.result.lower()
        candidates = [one for one in candidates if one.unit is None and one.result == result]
    if not candidates:
        return None
    return Match(found, min(candidates, key=lambda one: one.kind != found.kind), Evidence.SPELLING)


def _could_be_same_system(known: KnownSignals, found_code: str, known_code: str) -> bool:
    """Return whether the systems are one, or the data's is new. Two standard systems may share a value by chance."""
    found_system, known_system = system_name(found_code), system_name(known_code)
    standard = (*STANDARD_SYSTEMS, *ICD_SYSTEMS)
    if found_system.lower() == known_system.lower():
        return known_system not in ICD_SYSTEMS  # those have one spelling already
    return found_system not in known.systems and not (found_system in standard and known_system in standard)
