"""Give predictions the characteristics that define their subgroups, from their own columns or a table of subjects."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.prediction_tables import SUBJECT_ALIASES
from forechart.progress import warn
from forechart.reading import ColumnSpec, Conventions, read_rows
from forechart.results.subgroups import NOT_RECORDED, banded, subgroup_column


def with_characteristics(
    rows: pl.DataFrame, names: Sequence[str], subjects: list[Path] | pl.DataFrame | None, conventions: Conventions
) -> pl.DataFrame:
    """Return the predictions with each characteristic's groups. A value of their own comes before the subject's."""
    columns = list(map(subgroup_column, names))
    if subjects is not None:
        people = _read_subjects(subjects, names, conventions)
        _count_unlisted(rows["subject_id"].drop_nulls().unique(), people["subject_id"])
        joined = rows.select("subject_id").join(people, on="subject_id", how="left", maintain_order="left")
        rows = rows.with_columns(pl.col(column).fill_null(joined[column]) for column in columns)
    for name, column in zip(names, columns, strict=True):
        if rows[column].is_null().all():
            raise InputError(
                f"No table has values in a column '{name}'.",
                "Name a column of the predictions, or of a table that you give with --subjects.",
            )
    return rows.with_columns(banded(rows[column]).alias(column) for column in columns)


def _read_subjects(table: list[Path] | pl.DataFrame, names: Sequence[str], conventions: Conventions) -> pl.DataFrame:
    wanted = ColumnSpec(["subject_id"], list(names), aliases={"subject_id": SUBJECT_ALIASES}, can_be_renamed=False)
    batches = [
        pl.DataFrame(
            {"subject_id": rows.ids("subject_id"), **{subgroup_column(name): rows.text(name) for name in names}}
        )
        for rows in read_rows(table, wanted, conventions, "subjects")
    ]
    if not batches:
        raise InputError("The table of subjects has no rows.")
    people = pl.concat(batches).drop_nulls("subject_id").unique()
    if repeated := people.filter(pl.col("subject_id").is_duplicated())["subject_id"].n_unique():
        raise InputError(
            f"{repeated:,} subjects have rows that differ in the table of subjects.",
            "Keep one row per subject. What changes between moments belongs in a column of the predictions.",
        )
    return people


def _count_unlisted(scored: pl.Series, listed: pl.Series) -> None:
    unlisted = int((~scored.is_in(listed.implode())).sum())
    if unlisted == len(scored):
        raise InputError("The table of subjects has none of the predictions' ids.", "Check that both use one id.")
    if unlisted:
        warn(f"{unlisted:,} of {len(scored):,} subjects are not in the table of subjects, and are '{NOT_RECORDED}'.")
