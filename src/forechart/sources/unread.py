"""List the files in a dataset's folder that are not read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from forechart.reading.files import TABLE_EXTENSION, table_name
from forechart.sources import locate_files, queried_files
from forechart.study.data import Data

_NEVER_DATA = (".toml", ".md", ".py")
_MAX_LISTED = 50
_ENDINGS_OF_PARTS = ("part", "copy", "new", "old", "final", "backup", "csv", "tsv", "zip", "q1", "q2", "q3", "q4", "v2")


class UnreadFiles(NamedTuple):
    """The files and whole folders that are not read, by their paths within the dataset."""

    like_read_ones: list[str]  # such as "events (2).csv", which is probably meant to be read
    others: list[str]

    def warning(self) -> str | None:
        if not self.like_read_ones:
            return None
        return (
            f"These are not read, though they are named like a table that is: {_listed(self.like_read_ones)}. "
            "To read one, name it as a numbered part, such as events_2.csv, or list it under `files`."
        )

    def remark(self) -> str | None:
        return f"These files in the data's folder are not read: {_listed(self.others)}." if self.others else None


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def unread_files(data: Data, read_elsewhere: Iterable[Path] = ()) -> UnreadFiles:
    """List what the format leaves unread, apart from files that the study reads for labels, cases or splits."""
    if data.path is None:
        return UnreadFiles([], [])
    files = locate_files(data)
    located = [path for paths in files.values() for path in paths]
    read = {*located, *read_elsewhere, *queried_files(data, data.queries)}
    folders_in_use = {parent for path in read for parent in path.parents}
    table_names = {table_name(path).lower().rstrip("0123456789_-. ") for path in located} | set(files)
    table_names.discard("")

    def unread_in(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path in folders_in_use:
                yield from unread_in(path)
            elif path not in read and not path.name.startswith((".", "~$")) and path.suffix not in _NEVER_DATA:
                yield path

    unread = UnreadFiles([], [])
    for path in unread_in(data.path) if data.path.is_dir() else ():
        name = path.name.lower()
        could_be_table = path.is_dir() or TABLE_EXTENSION.search(name) or name.endswith((".zip", ".bz2", ".xz", ".zst"))
        is_alike = could_be_table and any(_begins_with_word(name, table) for table in table_names)
        listed = unread.like_read_ones if is_alike else unread.others
        listed.append(path.relative_to(data.path).as_posix() + "/" * path.is_dir())
    return unread


def _begins_with_word(name: str, table: str) -> bool:
    """Check whether a name is the table's, followed by a number, a bracket or a word such as "copy"."""
    rest = name.removeprefix(table).lstrip("_-. ")
    return name.startswith(table) and (not rest[:1].isalpha() or rest.startswith(_ENDINGS_OF_PARTS))
