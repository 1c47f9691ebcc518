"""The further columns of the subjects, such as insurance, which subgroups and matching use and models never see."""

import re
from collections.abc import Sequence

import polars as pl

from forechart.errors import StudyError, suggestion
from forechart.timeline.demographics import MULTIPLE
from forechart.timeline.ledger import Ledger

STANDARD_COLUMNS = ("sex", "race", "ethnicity", "zip", "site")  # of `Timeline.subjects`
ATTRIBUTES = pl.Schema(dict.fromkeys(["subject_id", "name", "value"], pl.String()))
STAGED_ATTRIBUTES = pl.Schema({**ATTRIBUTES, "table": pl.String()})
_WITH_COMMA = r"^(-?\d+),(\d+)$"
_WITH_THOUSANDS = r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"


def attribute_name(written: str) -> str:
    """Return a column's name without its case, spacing and punctuation, which make no difference in a header."""
    return re.sub(r"[^\w%#]|_", "", written.casefold())


def as_numbers(texts: pl.Series) -> pl.Series:
    """Return the number in each cell, such as "27,5", "$45,000" or "12%", and null where it holds no finite one."""
    bare = texts.str.replace(r"^[$€£]\s*|\s*[%€]$", "")
    if (bare.str.contains(_WITH_COMMA) & ~bare.str.contains(_WITH_THOUSANDS)).any():
        bare = bare.str.replace(_WITH_COMMA, "$1.$2")
    bare = bare.zip_with(~bare.str.contains(_WITH_THOUSANDS).fill_null(False), bare.str.replace_all(",", ""))
    numbers = bare.cast(pl.Float64, strict=False)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def finalize_attributes(attributes: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Return one value per subject and name, which is "multiple" if their rows state several."""
    value = pl.col("value")
    merged = (
        attributes.drop_nulls()
        .group_by("subject_id", "name")
        .agg(value.max(), pl.col("table").max(), has_several=value.n_unique() > 1)
    )
    for table, name, count in merged.filter("has_several").group_by("table", "name").len().iter_rows():
        ledger.table(table).remark(f"subjects have more than one {name}: read as {MULTIPLE}", count)
    merged = merged.with_columns(value=pl.when("has_several").then(pl.lit(MULTIPLE)).otherwise(value))
    return merged.select(list(ATTRIBUTES)).sort("name", "subject_id")


def subject_columns(
    names: Sequence[str], subjects: pl.DataFrame, attributes: pl.DataFrame, available: Sequence[str]
) -> pl.DataFrame:
    """Return `subject_id` and a column of text for each name. Raise a StudyError for one that is not `available`."""
    table = subjects.select("subject_id")
    for name in dict.fromkeys(names):
        key = attribute_name(name)
        values = attributes.filter(name=key).drop("name")
        if values.is_empty() and key in STANDARD_COLUMNS:
            values = subjects.select("subject_id", value=key)
        elif key == attribute_name("subject_id"):
            raise StudyError("Subjects cannot be grouped by their own id.", f"Remove '{name}'.")
        elif values.is_empty() and key not in map(attribute_name, available):
            choices = dict.fromkeys([*STANDARD_COLUMNS, *(other.lower() for other in available)])
            raise StudyError(f"The data's subjects have no column '{name}'.", suggestion(name, list(choices)))
        table = table.join(values.rename({"value": name}), on="subject_id", how="left", maintain_order="left")
    return table
