"""Finding the header of a table, and the wanted columns in it."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from forechart.errors import InputError

HEADER_SEARCH_ROWS = 30


def plain(name: str) -> str:
    """A column name without its case, spaces and punctuation."""
    return re.sub(r"[^\w%#]|_", "", name.casefold())


@dataclass(frozen=True)
class ColumnSpec:
    required: Sequence[str]
    optional: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)  # from our name to the user's
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    quotes_with_tabs: bool = True

    def places(self, header: Sequence[str]) -> dict[str, list[int]]:
        given = [plain(name) for name in header]
        taken = {plain(theirs) for theirs in self.renamed.values()}
        places = {}
        for ours in (*self.required, *self.optional):
            usual = [name for name in map(plain, (ours, *self.aliases.get(ours, ()))) if name not in taken]
            for name in [plain(self.renamed[ours])] if ours in self.renamed else usual:
                if name in given:
                    places[ours] = [place for place, found in enumerate(given) if found == name]
                    break
        return places

    def locate(self, header: Sequence[str], source: str) -> dict[str, int]:
        places = self.places(header)
        for ours in (*self.required, *self.renamed):
            if ours not in places:
                name = self.renamed.get(ours, ours)
                # Only a row that looks like a header may be quoted; any other could hold patient data.
                near = difflib.get_close_matches(name, [h.lower() for h in header] if places else [], 1, 0.7)
                hint = f" (the nearest is '{near[0]}')" if near else ""
                raise InputError(
                    f"{source} has no column '{name}'{hint}.",
                    f'Add or rename it. A study can also map yours: columns = {{ {ours} = "..." }}.',
                )
        for ours, found in places.items():
            if len(found) > 1:
                raise InputError(f"{source} has two columns named '{self.renamed.get(ours, ours)}'.", "Remove one.")
        return {ours: found[0] for ours, found in places.items()}

    def fit(self, row: Iterable[str | None]) -> tuple[int, int]:
        """How much a row looks like the header: by its wanted names, then by being more than a title."""
        cells = [cell or "" for cell in row]
        filled = sum(bool(cell.strip()) for cell in cells)
        return len(self.places(cells)), min(filled, 2)
