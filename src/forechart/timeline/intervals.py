"""Look up each row's stay by time, without pairing every row with every stay of its subject."""

import polars as pl


def last_at_or_before(rows: pl.DataFrame, time: pl.Expr, stays: pl.DataFrame, stay_time: pl.Expr) -> pl.DataFrame:
    """Join each row to the stay of its subject with the latest `stay_time` that is not after the row's `time`.

    Rows with no such stay are left out. Of stays that tie, the last in `stays` is taken.
    """
    timed_stays = stays.with_columns(joined_at=stay_time).drop_nulls("joined_at").sort("joined_at", maintain_order=True)
    timed_rows = rows.with_columns(joined_at=time).drop_nulls("joined_at").sort("joined_at")
    joined = timed_rows.join_asof(
        timed_stays.with_columns(is_found=True), on="joined_at", by="subject_id", check_sortedness=False
    )
    return joined.filter("is_found").drop("joined_at", "is_found")


def last_to_end(rows: pl.DataFrame, time: pl.Expr, stays: pl.DataFrame, start: pl.Expr, end: pl.Expr) -> pl.DataFrame:
    """Join each row to the stay that ends last, among those of its subject that have begun by the row's `time`.

    So if any stay covers that time, this one does. Of stays that end together, the last in `stays` is taken.
    """
    ranked = stays.sort(end, maintain_order=True).with_row_index("rank").sort(start, "rank")
    leaders = ranked.filter(pl.col("rank") == pl.col("rank").cum_max().over("subject_id"))
    return last_at_or_before(rows, time, leaders.drop("rank"), start)
