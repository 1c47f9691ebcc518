"""The rules for a subject's race and ethnicity, where several rows give them."""

import polars as pl

from forechart.timeline.ledger import Ledger

MULTIPLE = "multiple"
_NOT_STATED = (
    r"^(u|unk|ni|asku|\?)$|unknown|declin|refus|unable|unavail|unspecified|undisclosed|unreported|prefer.? not|"
    r"cho+ses? not|not (recorded|reported|specified|stated|asked|available|obtained|given|known)|"
    r"no (information|matching)"
)


def with_one_race(subjects: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Give all of a subject's rows one race and one ethnicity, which is "multiple" if they state several.

    A value such as "declined" gives way to any other.
    """
    if not subjects["subject_id"].is_duplicated().any():
        return subjects
    for name in ("race", "ethnicity"):
        value = pl.col(name)
        stated = value.filter(~value.str.contains(_NOT_STATED))
        rows = subjects.drop_nulls(name).filter(pl.col("subject_id").is_duplicated())
        merged = rows.group_by("subject_id").agg(
            pl.col("table").max(),
            merged=pl.when(stated.n_unique() > 1)
            .then(pl.lit(MULTIPLE))
            .otherwise(pl.coalesce(stated.max(), value.max())),
            has_several=stated.n_unique() > 1,
        )
        for table, count in merged.filter("has_several")["table"].value_counts().iter_rows():
            ledger.table(table).remark(f"subjects have more than one {name}: read as {MULTIPLE}", count)
        joined = subjects.join(merged.select("subject_id", "merged"), on="subject_id", how="left")
        subjects = joined.with_columns(pl.coalesce("merged", name).alias(name)).drop("merged")
    return subjects
