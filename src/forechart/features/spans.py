"""The stretch of a chart that MIHST reads: one stay or, for moments that name none, the whole history."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.timeline import Charts

HOUR = 3_600_000_000  # in microseconds
_CARRIED_KINDS = ["diagnosis", "procedure", "group", "area"]  # these still hold after their own stay


@dataclass(frozen=True)
class Span:
    rows: NDArray[np.int64]  # its moments, in the caller's table
    stops: NDArray[np.int64]  # each moment sees the chart's rows before its stop
    events: NDArray[np.int64]  # rows of the chart
    start: int | None  # of the stay, in microseconds
    birth: int | None


def spans(charts: Charts, lookback: timedelta) -> Iterator[Span]:
    events = charts.events
    is_billing = pl.col("billed_with").is_not_null() | pl.col("code").str.starts_with("ICD")
    carried = events.select(
        pl.col("time").is_null()
        | (pl.col("kind").is_in(_CARRIED_KINDS) & (is_billing | (pl.col("kind") != "procedure")))
    )
    always, times = carried.to_series().to_numpy(), events["time"].to_physical().fill_null(0).to_numpy()
    stay_numbers = pl.Enum(charts.moments["stay_id"].drop_nulls().unique())
    stay_number = pl.col("stay_id").cast(stay_numbers, strict=False).to_physical().cast(pl.Int64).fill_null(-1)
    filed_under = events.select(stay_number).to_series().to_numpy()
    groups = (
        charts.moments.group_by("chart", "stay_id", maintain_order=True)
        .agg("row", "stop", pl.col("first").first(), pl.col("stay_start", "birth_date").first().to_physical())
        .select("row", "stop", "first", "stay_start", "birth_date", stay_number)
    )
    for rows, stops, first, start, birth, stay in groups.iter_rows():
        seen = np.arange(first, stops[-1])
        if start is not None:
            since = start - lookback // timedelta(microseconds=1)
            seen = seen[always[seen] | (times[seen] >= since) | (filed_under[seen] == stay)]
        yield Span(np.array(rows), np.array(stops), seen, start, birth)
