"""What a draft is made of, before it is written as TOML."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class DraftSection:
    """One section of a study. It is written commented out if there is any doubt about it."""

    name: str  # "subjects", "stays", "events", "notes", "task" or "split"
    keys: dict[str, Any]
    doubts: list[str] = field(default_factory=list)  # what a person must settle first
    remarks: list[str] = field(default_factory=list)  # what is worth checking
    suggestions: dict[str, Any] = field(default_factory=dict)  # keys that a person may want to add
    columns_read: list[str] = field(default_factory=list)  # also those that need no entry in `columns`

    @property
    def is_sure(self) -> bool:
        return not self.doubts


@dataclass
class DraftTable:
    """A table of the source, with the sections that would read it."""

    name: str
    columns: list[str] = field(default_factory=list)  # empty unless the table's header is certain
    sections: list[DraftSection] = field(default_factory=list)
    reason: str = ""  # why it has no section


@dataclass
class Draft:
    """The keys of [data], and what became of each table."""

    data: DraftSection
    tables: list[DraftTable] = field(default_factory=list)
    has_coded_stays: bool = False  # whether the task `stay_codes` would find its labels


def quoted(name: str) -> str:
    """Write a name as a TOML string. It has no control characters, so it is also safe in a comment or a terminal."""

    def escaped(character: str) -> str:
        if character in '"\\':
            return "\\" + character
        if character.isprintable():
            return character
        is_undecodable = "\ud800" <= character <= "\udfff"  # TOML cannot hold such a byte of a file's name
        return "\ufffd" if is_undecodable else f"\\U{ord(character):08x}"

    return '"' + "".join(map(escaped, name)) + '"'


def listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names))
