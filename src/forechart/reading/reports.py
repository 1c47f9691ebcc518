"""Stream delimited files whose last column is unquoted text that runs up to a marker, as RPDR's reports do."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from forechart.errors import InputError
from forechart.timeline import TableAccount

_DATE = re.compile(r"\s*\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}")


def ends_rows_with(marker: str, sample: str, delimiter: str, width: int) -> bool:
    """Check whether the marker ends the rows of a file with `width` columns, by what follows it in the sample.

    In a quoted file that merely keeps the marker in its text, that is a closing quote or more prose.
    """
    if re.search(rf'{re.escape(marker)}\s*"({re.escape(delimiter)}|$)', sample, re.MULTILINE):
        return False
    next_lines = re.findall(rf"{re.escape(marker)}[ \t\x1a]*$\s*(?=(.*))", sample, re.MULTILINE)
    return any(not line or line.count(delimiter) >= width - 1 for line in next_lines)


def read_reports(
    lines: Iterable[tuple[int, str]],
    header: list[str],
    delimiter: str,
    marker: str,
    path: Path,
    account: TableAccount,
    *,
    is_last: bool,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each report's first line, and its cells. Delimiters and quotes in its text are text.

    `is_last` says that the file ends with these lines, so that they may have a footer.
    """
    row = 0
    cells: list[str] = []  # of the report that is open, without its text
    text: list[str] = []
    stray_rows: list[int] = []
    for number, line in lines:
        if not cells:
            first_cells = line.split(delimiter, len(header) - 1)
            names = [cell.strip("\ufeff \t\n") for cell in first_cells]
            if not line.strip(f" \t\n\x1a{delimiter}") or names == [name.strip() for name in header]:
                continue
            if len(first_cells) < len(header):
                stray_rows.append(number)
                continue
            if stray_rows:  # a report follows, so they are no footer
                raise _stray_row_error(path, stray_rows[0], marker)
            row, cells, line = number, first_cells[:-1], first_cells[-1]
        elif _starts_report_like(cells, line, delimiter):
            raise _unended_error(path, row, marker)
        is_ended = line.rstrip().endswith(marker)
        text.append(line.rstrip().removesuffix(marker) if is_ended else line)
        if is_ended:
            yield row, [*cells, "".join(text)]
            cells, text = [], []
    if cells:
        raise _unended_error(path, row, marker)
    if stray_rows and not is_last:
        raise _stray_row_error(path, stray_rows[0], marker)
    account.count_footer(len(stray_rows))


def _starts_report_like(cells: list[str], line: str, delimiter: str) -> bool:
    """Check whether a line has as many cells as a report, with an id and dates of the same form.

    Without this, a lost marker would put the next patient's report into this one.
    """
    if line.count(delimiter) < len(cells):
        return False
    others = line.split(delimiter)
    dates = [position for position, cell in enumerate(cells) if _DATE.match(cell)]
    return bool(dates) and all(_form(cells[position]) == _form(others[position]) for position in (0, *dates))


def _form(cell: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))


def _stray_row_error(path: Path, row: int, marker: str) -> InputError:
    return InputError(
        f"{path}, row {row}: this follows '{marker}', but does not have the header's columns.",
        "Check that the marker ends each report, and appears nowhere else.",
    )


def _unended_error(path: Path, row: int, marker: str) -> InputError:
    return InputError(
        f"{path}, row {row}: this report is not ended by '{marker}'.",
        "Add the marker, and check that the file is whole.",
    )
