"""Write likely matches as a [data.rename] section, ready to paste.

The section goes into errors. So it quotes only what many subjects share, and otherwise only names that say nothing of a
patient: code systems, units, and a measurement's or a note type's other spelling.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from forechart.codes.systems import STANDARD_SYSTEMS
from forechart.models.compatibility.census import SignalCount
from forechart.models.compatibility.known import KnownSignal, KnownSignals, bare_code, system_name
from forechart.models.compatibility.profile import NOTES, SignalProfile
from forechart.models.compatibility.spellings import Evidence, Match, is_same_unit
from forechart.study.renames import Renames

_MAX_ENTRIES_PER_SECTION = 200
_MAX_UNSHARED_CHARACTERS = 24  # a longer name that few subjects have may be anyone's words
_MAX_MEDIAN_CHANGE = 0.2  # for results in an unknown unit to count as being on the same scale
_PLACEHOLDER = "its name in your data"
_COMMENTS = {
    Evidence.SPELLING: "",
    Evidence.WORDS: "a guess from its name",
    Evidence.VALUES: "a guess from its unit and values",
    Evidence.FREQUENCY: "a guess from how many subjects have it",
    Evidence.TIMING: "a guess from when it began",
}


class _Entry(NamedTuple):
    section: str
    key: str
    value: str  # as TOML
    comment: str = ""
    is_complete: bool = True  # if not, the user must fill it in, and it is written as a comment


class Suggester:
    """Writes the renames for one model."""

    def __init__(self, known: KnownSignals, profiles: Mapping[str, SignalProfile], suppress_up_to: int) -> None:
        self._known, self._profiles, self._suppress_up_to = known, profiles, suppress_up_to

    def toml(self, matches: Sequence[Match], important: Sequence[KnownSignal], reworded: Collection[str]) -> str:
        """Return the matches as TOML, with a line to fill in for each `important` signal that has none to show.

        `reworded` has the codes that come with worded results that the model does not know.
        """
        systems = _moved_systems(matches)
        entries = [_Entry("systems", old, _quoted(new)) for old, new in systems.items()]
        is_moved = {match: system_name(match.found.code) in systems for match in matches}
        # The important signals come first, as a long section is cut short.
        shown = sorted(filter(self.may_quote, matches), key=lambda match: match.known.key not in self._profiles)
        for match in shown:
            entries += self._entries(match, is_moved[match])
        settled = {match.known.key for match in matches if is_moved[match]} | {match.known.key for match in shown}
        entries += [_blank_entry(known, reworded) for known in important if known.key not in settled]

        sections = []
        for section in Renames.model_fields:
            lines = {
                (one.key.lower(), one.is_complete or one.value): _line(one) for one in entries if one.section == section
            }
            if lines:
                sections.append(
                    "\n".join([f"[data.rename.{section}]", *list(lines.values())[:_MAX_ENTRIES_PER_SECTION]])
                )
        return "\n\n".join(sections)

    def may_quote(self, match: Match) -> bool:
        """Return whether an error may say that the data has this signal."""
        found, is_respelt = match.found, match.evidence is Evidence.SPELLING
        if found.subjects > self._suppress_up_to:
            return True
        if found.kind == NOTES:
            return is_respelt
        is_plain_code = is_respelt or system_name(found.code) in STANDARD_SYSTEMS
        return found.median is not None and is_plain_code and len(found.unit or "") <= _MAX_UNSHARED_CHARACTERS

    def _entries(self, match: Match, has_moved_system: bool) -> Iterator[_Entry]:
        found, known, comment = match.found, match.known, _COMMENTS[match.evidence]
        if known.kind == NOTES:
            yield _Entry("note_types", bare_code(found.code), _quoted(bare_code(known.code)), comment)
            return
        if found.code != known.code and not (has_moved_system and bare_code(found.code) == bare_code(known.code)):
            yield _Entry("codes", found.code, _quoted(known.code), comment and f"{comment}: {known.name}")
        if known.result and found.result and found.result.lower() != known.result:
            yield _Entry("results", f"{known.code} = {found.result}", _quoted(known.result), comment)
        if known.unit is not None and not _signal_key(found, known).startswith(known.key.removesuffix(" (static)")):
            yield self._unit_entry(found, known)

    def _unit_entry(self, found: SignalCount, known: KnownSignal) -> _Entry:
        """Rename a unit only if it is surely the same. Any other needs a factor, which is the user's to give."""
        written, unit = found.unit or "", _quoted(known.unit or "")
        for_this_code = f"{known.code} [{written}]"
        if is_same_unit(written, known.unit):
            spellings = {
                one.unit.lower() for one in self._known.by_key.values() if one.unit and is_same_unit(one.unit, written)
            }
            return _Entry("units", written if written and len(spellings) == 1 else for_this_code, unit)
        profile = self._profiles.get(known.key)
        if profile and profile.values and found.median is not None and found.subjects > self._suppress_up_to:
            usual = profile.values[1]
            if usual and abs(found.median / usual - 1) <= _MAX_MEDIAN_CHANGE:
                return _Entry("units", for_this_code, unit, "a guess from its values")
        return _Entry("units", for_this_code, f"{{ unit = {unit}, factor = ? }}", "give the factor", is_complete=False)


def _signal_key(found: SignalCount, known: KnownSignal) -> str:
    """Return the key that the data's signal would have under the model's code."""
    return known.code + found.key.removeprefix(found.code)


def _moved_systems(matches: Sequence[Match]) -> dict[str, str]:
    """Return the data's systems whose codes are, unchanged, those of just one of the model's systems."""
    targets = defaultdict(set)
    for match in matches:
        found, known = match.found.code, match.known.code
        if match.evidence is Evidence.SPELLING and found != known and bare_code(found) == bare_code(known):
            targets[system_name(found)].add(system_name(known))
    moved = {old: new.pop() for old, new in targets.items() if len(new) == 1 and len(old) <= _MAX_UNSHARED_CHARACTERS}
    return {old: new for old, new in moved.items() if new == new.upper()}  # `systems` gives only capitals


def _blank_entry(known: KnownSignal, reworded: Collection[str]) -> _Entry:
    if known.result and known.code in reworded:
        return _Entry("results", f"{known.code} = {_PLACEHOLDER}", _quoted(known.result), is_complete=False)
    if known.kind == NOTES:
        return _Entry("note_types", _PLACEHOLDER, _quoted(bare_code(known.code)), is_complete=False)
    return _Entry("codes", _PLACEHOLDER, _quoted(known.code), known.name, is_complete=False)


def _line(entry: _Entry) -> str:
    line = f"{_quoted(entry.key)} = {entry.value}"
    if entry.comment:
        line += f"  # {' '.join(entry.comment.split())}"
    return line if entry.is_complete else f"# {line}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
