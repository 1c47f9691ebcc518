"""Read renames from a table, in which a site can keep hundreds of them."""

import re
from collections import defaultdict
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from forechart.codes.systems import normalise_codes
from forechart.errors import InputError
from forechart.progress import warn
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.reading.column import BLANKS
from forechart.reading.files import TABLE_EXTENSION
from forechart.study.renames import Renames, RenamesLike, load_renames
from forechart.study.section import validated

_COLUMNS = ColumnSpec(["from", "to"], ["section", "from_system", "to_system", "factor", "offset"], can_be_renamed=False)
_SECTIONS = {name.removesuffix("s"): name for name in Renames.model_fields}
_LOINC_CODE = r"(?i)^LOINC/(LP|LA|LG|LL)?\d+-\d( |$)"


def read_renames(given: RenamesLike | None) -> Renames:
    """Read renames from a table if a path names one, and otherwise as `load_renames` does."""
    is_table = isinstance(given, str | PathLike) and TABLE_EXTENSION.search(str(given)) and not _is_toml(Path(given))
    return _read_table(Path(str(given))) if is_table else load_renames(given)


def _is_toml(path: Path) -> bool:
    """Recognise the lines that an error suggested, saved by an editor as plain text."""
    return path.suffix.lower() == ".txt" and path.is_file() and b"[data.rename" in path.read_bytes()


def _read_table(path: Path) -> Renames:
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    first_targets: dict[tuple[str, str], Any] = {}
    unfilled = 0
    for rows in read_rows(path, _COLUMNS, Conventions()):
        entries, conflicts = _entries(rows), []
        for section, old, new, factor, offset in entries.iter_rows():
            target = new if factor is None else {"unit": new, "factor": factor, "offset": offset or 0}
            key = section, re.sub(r"\s", "", old.lower())
            conflicts.append(new is not None and first_targets.setdefault(key, target) != target)
            if new is not None:
                sections[section][old] = target
        rows.column("from").refuse(pl.Series(conflicts), "names have another new name in an earlier row", "Keep one.")
        unfilled += entries["new"].null_count()
    if not sections:
        raise InputError(f"{path} renames nothing.", "Fill its columns `from` and `to`.")
    if unfilled:
        warn(f"{path}: {unfilled:,} rows have nothing under `to`, and rename nothing.")
    return validated(Renames, sections, folder=Path(), source=str(path))


def _entries(rows: Rows) -> pl.DataFrame:
    """Return each row's section, its old and new name, and any factor and offset. Codes get their systems."""
    written = rows.text("section").fill_null("code").str.to_lowercase().str.replace_all(r"[\s-]+", "_")
    sections = written.str.strip_suffix("s").replace_strict(_SECTIONS, default=None, return_dtype=pl.String)
    rows.column("section").refuse(
        sections.is_null(), "sections are unknown", f"Use: {', '.join(Renames.model_fields)}."
    )
    factors, offsets = _numbers(rows, "factor"), _numbers(rows, "offset")
    rows.column("factor").refuse(
        offsets.is_not_null() & factors.is_null(), "offsets have no factor", "Give 1 for none."
    )
    rows.column("factor").refuse(
        factors.is_not_null() & (sections != "units"), "rows convert no unit", "Set their section to units."
    )
    rows.column("factor").refuse(factors <= 0, "factors are not above 0", "Mend them.")
    old, new = (_names(rows, column, sections == "codes") for column in ("from", "to"))
    rows.require("from", old)
    return pl.DataFrame({"section": sections, "old": old, "new": new, "factor": factors, "offset": offsets})


def _numbers(rows: Rows, column: str) -> pl.Series:
    """Read a column of numbers. One that was misread as empty would leave values in the wrong unit."""
    numbers = rows.numbers(column)
    is_unread = numbers.is_null() & rows.column(column).text([*BLANKS, "NA"]).is_not_null()
    rows.column(column).refuse(is_unread, "cells are no numbers", "Write them like -17.78, or leave them empty.")
    return numbers


def _names(rows: Rows, column: str, is_code: pl.Series) -> pl.Series:
    names = rows.codes(column)
    rows.refuse_rounded(column, names)
    codes = normalise_codes(names, rows.text(f"{column}_system"))
    rows.column(column).refuse(
        is_code & codes.str.starts_with("LOINC/") & ~codes.str.contains(_LOINC_CODE),
        "cells are no LOINC codes",
        "A spreadsheet turns a code such as 2951-2 into a date, unless its column is text.",
    )
    return codes.zip_with(is_code, names)
