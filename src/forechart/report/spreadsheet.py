"""Guard CSV files against formula injection."""

import polars as pl

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
_PLAIN_NUMBER = r"^[+-]?\d+(\.\d+)?$"
_ID_COLUMNS = ("subject_id", "stay_id", "case_id", "control_id")
_HARMLESS_ID = r"^[+\-@][\w.:/@+-]*$"  # it can call no function, and name no program or other file


def escape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula. An id such as -x0 stays as it is."""

    def escaped(position: int) -> pl.Expr:
        text, name = pl.nth(position), table.columns[position]
        is_harmless = text.str.contains(_PLAIN_NUMBER) | (text.str.contains(_HARMLESS_ID) & (name in _ID_COLUMNS))
        is_formula = text.str.contains(_FORMULA_START) & ~is_harmless
        return pl.when(is_formula).then("'" + text).otherwise(text)

    texts = [position for position, dtype in enumerate(table.dtypes) if dtype == pl.String]
    return table.with_columns(escaped(position).alias(table.columns[position]) for position in texts)
