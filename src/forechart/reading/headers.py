"""Recognise a table's header row, and find the requested columns in it."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from forechart.errors import InputError

HEADER_SEARCH_ROWS = 30
RPDR_END_MARKER = "[report_end]"
_MIN_SUGGESTION_SIMILARITY = 0.7


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """Return a column name in lower case, without spaces or punctuation other than % and #."""
    return re.sub(r"[^\w%#]|_", "", name.casefold())


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare field by field, and the highest wins."""

    matched_columns: int
    filled_cells: int  # counted only up to two, which is enough to tell a header from a title


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read from a table, under their standard names, and what the file may call them."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)  # from the standard name to the user's
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names to try, in order
    quotes_with_tabs: bool = True  # if False, a quote in a tab-separated file may be an ordinary character
    can_be_renamed: bool = True  # whether the study has a `columns` key for this table
    end_marker: str = RPDR_END_MARKER  # in a text file that has it, it ends the last column and the row
    rename_option: str | None = None  # the command's option that maps this table's columns, if it has one

    def locate(self, header: Sequence[str], source: str) -> dict[str, int]:
        """Return each column's position in the header. Raise an InputError if one is missing or repeated."""
        matches = self._matching_positions(header)
        for column in (*self.required, *self.renamed):
            if column not in matches:
                # Only a row that looks like a header may be quoted; any other could hold patient data.
                quotable_names = header if matches else []
                raise self._missing_column_error(column, quotable_names, source)
        for column, positions in matches.items():
            if len(positions) > 1:
                raise InputError(f"{source} has two columns named '{self.renamed.get(column, column)}'.", "Remove one.")
        return {column: positions[0] for column, positions in matches.items()}

    def asks_for(self, name: str) -> bool:
        """Check whether a file's column of this name would be read."""
        return any(normalise_name(name) in names for names in self._names_by_column.values())

    def is_header(self, row: Sequence[str]) -> bool:
        """Check whether a row has every required column, and there are enough of those to be sure."""
        return len(self.required) > 1 and set(self.required) <= set(self._matching_positions(row))

    def header_score(self, row: Iterable[str | None]) -> HeaderScore:
        """Score how much a row looks like the header: first by its column names, then by not being a title."""
        cells = [cell or "" for cell in row]
        filled_cells = sum(bool(cell.strip()) for cell in cells)
        return HeaderScore(len(self._matching_positions(cells)), min(filled_cells, 2))

    def _matching_positions(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return, for each column that the header has, every position at which it appears."""
        header_names = [normalise_name(name) for name in header]
        matches = {}
        for column, accepted in self._names_by_column.items():
            for name in accepted:
                if name in header_names:
                    matches[column] = [position for position, other in enumerate(header_names) if other == name]
                    break
        return matches

    @cached_property
    def _names_by_column(self) -> dict[str, list[str]]:
        return {column: self._accepted_names(column) for column in (*self.required, *self.optional)}

    def _accepted_names(self, column: str) -> list[str]:
        """List the normalised names that a column may have in the file, the preferred one first."""
        if column in self.renamed:
            return [normalise_name(self.renamed[column])]
        mapped_to_other_columns = {normalise_name(name) for name in self.renamed.values()}
        names = map(normalise_name, (column, *self.aliases.get(column, ())))
        return [name for name in names if name not in mapped_to_other_columns]

    def _missing_column_error(self, column: str, header: Sequence[str], source: str) -> InputError:
        name = self.renamed.get(column, column)
        header_names = [header_name.lower() for header_name in header]
        nearest = difflib.get_close_matches(name, header_names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
        hint = f" (the nearest is '{nearest[0]}')" if nearest else ""
        mapping = f' A study can also map yours: columns = {{ {column} = "..." }}.' if self.can_be_renamed else ""
        if self.rename_option:
            mapping = f" You can also name yours, as in {self.rename_option} {column}=YOURS."
        return InputError(f"{source} has no column '{name}'{hint}.", f"Add or rename it.{mapping}")
