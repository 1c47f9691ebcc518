"""Write a table as LaTeX, with the rules of the booktabs package."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from forechart.report.blocks import MINUS_SIGN, MISSING, Table
from forechart.report.cells import Cell

_ESCAPES = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # the \\ before a row would take them as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "±": r"$\pm$",
    MINUS_SIGN: "$-$",
}
_GREEK_LETTER = re.compile(r"GREEK SMALL LETTER (?!OMICRON)([A-Z]+)")
_NUMBER_OF_TABLE = re.compile(r"^Table \d+\. ")  # the document gives its own
_LINES_PER_PAGE = 40
_MAX_UNWRAPPED_CHARACTERS = 32
_WRAPPED_WIDTH = 0.7  # of a line, for all columns of long text together
# A table that is too wide shrinks if the document loads graphicx, and compiles if it does not.
_FIT_TO_THE_LINE = r"\providecommand{\resizebox}[3]{#3}\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def escape(text: str) -> str:
    """Return LaTeX that prints the text as it is, on one line."""
    words = " ".join(unicodedata.normalize("NFC", text).split())
    return "".join(map(_escape_character, words)).replace("--", "-{}-")


def _escape_character(character: str) -> str:
    if letter := _GREEK_LETTER.fullmatch(unicodedata.name(character, "")):
        return f"$\\{letter[1].lower().replace('lamda', 'lambda')}$"
    kind, _, code = unicodedata.decomposition(character).partition(" ")
    if kind in ("<super>", "<sub>") and " " not in code:
        return rf"\text{kind[1:-1]}script{{{_escape_character(chr(int(code, 16)))}}}"
    return _ESCAPES.get(character, character if character.isprintable() else "")


def to_latex(table: Table, notice: str = "") -> str:
    """Return a `table` environment, or several if one page is too short. The `notice` ends the caption."""
    has_intervals = any(Cell.parse(cell).low for row in table.rows for cell in row[table.text_columns :])
    rows_per_page = _LINES_PER_PAGE // (2 if has_intervals else 1)
    title = _NUMBER_OF_TABLE.sub("", table.title)
    caption = escape(f"{title}. {table.caption} {notice}")
    label = re.sub(r"[^A-Za-z0-9]+", "-", table.name)
    pages = []
    for start in range(0, max(1, len(table.rows)), rows_per_page):
        heading = rf"{{\raggedright {escape(title)}, continued.\par}}"
        lines = [
            r"\begin{table}[htbp]",
            r"\centering",
            heading if start else rf"\caption{{{caption}}}\label{{tab:{label}}}",
            r"\smallskip\small",
            _FIT_TO_THE_LINE,
            rf"\begin{{tabular}}{{{_alignments(table, has_intervals)}}}",
            r"\toprule",
            *_header(table),
            *_body(table, range(len(table.rows))[start : start + rows_per_page]),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
        pages.append("\n".join(lines) + "\n")
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\\clearpage\n".join(pages)


def _alignments(table: Table, has_intervals: bool) -> str:
    is_long = [
        any(len(row[position] or "") > _MAX_UNWRAPPED_CHARACTERS for row in table.rows)
        for position in range(table.text_columns)
    ]
    wrapped = rf"p{{{_WRAPPED_WIDTH / max(1, sum(is_long)):.2f}\linewidth}}"
    return "".join(wrapped if long else "l" for long in is_long) + ("c" if has_intervals else "r") * len(
        table.header[table.text_columns :]
    )


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _header(table: Table) -> Iterator[str]:
    if table.column_groups:
        yield _line([rf"\multicolumn{{{span}}}{{c}}{{{escape(name)}}}" for name, span in table.column_groups])
        end = 0
        for name, span in table.column_groups:
            end += span
            if name:
                yield rf"\cmidrule(lr){{{end - span + 1}-{end}}}"
    yield _line([escape(name) for name in table.header])


def _body(table: Table, positions: range) -> Iterator[str]:
    """Yield the rows under their headings. Intervals go on a line of their own, under their values."""
    for heading, group in groupby(positions, lambda position: table.row_groups[position] if table.row_groups else ""):
        yield r"\midrule"
        if heading:
            yield _line([rf"\multicolumn{{{len(table.header)}}}{{l}}{{\itshape {escape(heading)}}}"])
        for position in group:
            row = table.rows[position]
            texts, cells = row[: table.text_columns], [Cell.parse(text) for text in row[table.text_columns :]]
            yield _line([*(escape(text or "") for text in texts), *map(_value, cells)])
            if any(cell.low for cell in cells):
                yield _line([*[""] * len(texts), *map(_interval, cells)]) + "[2pt]"


def _value(cell: Cell) -> str:
    if cell.reason and cell.reason.startswith(MISSING):
        return "--"
    return escape(str(cell._replace(low=None)))


def _interval(cell: Cell) -> str:
    return rf"{{\scriptsize {escape(f'({cell.low}, {cell.high})')}}}" if cell.low else ""
