"""The signals and note types that a model knows, indexed for comparison with those of new data."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from forechart.features.signals import Signal
from forechart.models.compatibility.profile import NOTES, DataProfile

_DETAIL = re.compile(r"( \[(?P<unit>.*)\]| = (?P<result>.*?))?( \(static\))?", re.DOTALL)
_SEPARATORS = re.compile(r"(?<=\w)[\s_:/-]+(?=\w)|_|(?<!\d)\.|\.(?!\d)")
# forechart gives these their codes, so no data can spell them differently.
DERIVED_KINDS = ("visit", "demographic", "group", "site", "area")


@dataclass(frozen=True)
class KnownSignal:
    key: str
    kind: str
    code: str
    name: str
    unit: str | None  # None unless it is numeric; "" if it has no unit
    result: str | None

    @classmethod
    def of(cls, key: str, kind: str, code: str, name: str) -> Self:
        detail = _DETAIL.fullmatch(key.removeprefix(code))
        unit, result = (detail["unit"], detail["result"]) if detail else (None, None)
        # A key has its unit in lower case, and a name ends with it as it was written.
        if unit and (written := name.rpartition(", ")[2]).lower() == unit:
            unit = written
        return cls(key, kind, code, name, unit, result)


class KnownSignals:
    """A model's vocabulary, with the note types of its profile."""

    def __init__(self, vocabulary: Sequence[Signal], profile: DataProfile) -> None:
        self.by_key = {one.key: KnownSignal.of(one.key, one.kind, one.code, one.name) for one in vocabulary}
        for one in profile.signals:
            self.by_key.setdefault(one.key, KnownSignal.of(one.key, one.kind, one.code, bare_code(one.code)))
        self.note_types = [signal for signal in self.by_key.values() if signal.kind == NOTES]
        self.systems = {*profile.systems, *(system_name(signal.code) for signal in self.by_key.values())}
        self.met_in_training = {*self.by_key, *profile.unused_spellings}

        self.by_code: dict[str, list[KnownSignal]] = defaultdict(list)
        self.by_folded_code: dict[str, list[KnownSignal]] = defaultdict(list)
        for signal in self.by_key.values():
            if signal.kind not in (NOTES, *DERIVED_KINDS):
                self.by_code[signal.code].append(signal)
                for spelling in folded_spellings(signal.code):
                    self.by_folded_code[spelling].append(signal)

    def is_numeric(self, code: str) -> bool:
        """Return whether the model reads a number for this code."""
        return any(signal.unit is not None for signal in self.by_code.get(code, ()))


def system_name(code: str) -> str:
    """Return the part of a code before its first slash, or "" if it has none."""
    system, slash, _ = code.partition("/")
    return system if slash else ""


def bare_code(code: str) -> str:
    """Return a code without its system."""
    return code.split("/", 1)[-1]


def folded_spellings(code: str) -> list[str]:
    """Return a code with and without its system, in lower case, with no separators and no leading zeros."""
    spellings = [code, bare_code(code)]
    if code.startswith("ICD"):
        spellings.append(bare_code(code).replace(".", ""))
    return list(dict.fromkeys(_SEPARATORS.sub("", spelling.lower()).lstrip("0") for spelling in spellings))
