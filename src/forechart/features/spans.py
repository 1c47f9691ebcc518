"""The stretch of a chart that MIHST reads: one stay or, for moments that name none, the whole history."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.timeline import Charts

HOUR = 3_600_000_000  # in microseconds
_LASTING_KINDS = ["diagnosis", "group", "area"]  # these still hold after their own stay


@dataclass(frozen=True)
class Span:
    """The moments that name one stay, or none, with the events that are read for them."""

    rows: NDArray[np.int64]  # its moments, in the caller's table
    stops: NDArray[np.int64]  # each moment sees the chart's rows before its stop
    events: NDArray[np.int64]  # rows of the chart
    start: int | None  # of the stay, in microseconds
    birth: int | None


def spans(charts: Charts, lookback: timedelta) -> Iterator[Span]:
    """Yield one span per chart and stay.

    A stay's span has the events that name the stay, those since `lookback` before it began, and the lasting ones.
    """
    events = charts.events
    is_lasting = events.select(_is_lasting()).to_series().to_numpy()
    times = events["time"].to_physical().fill_null(0).to_numpy()
    # Stay ids become integers, which are quicker to compare. A stay that no moment names is -1.
    named_stays = pl.Enum(charts.moments["stay_id"].drop_nulls().unique())
    stay_index = pl.col("stay_id").cast(named_stays, strict=False).to_physical().cast(pl.Int64).fill_null(-1)
    event_stays = events.select(stay_index).to_series().to_numpy()
    groups = (
        charts.moments.group_by("chart", "stay_id", pl.col("birth_date").to_physical(), maintain_order=True)
        .agg("row", "stop", pl.col("first").first(), pl.col("stay_start").first().to_physical())
        .select("row", "stop", "first", "stay_start", "birth_date", stay_index)
    )
    for rows, stops, first, start, birth, stay in groups.iter_rows():
        seen = np.arange(first, stops[-1])
        if start is not None:
            since = start - lookback // timedelta(microseconds=1)
            seen = seen[is_lasting[seen] | (times[seen] >= since) | (event_stays[seen] == stay)]
        yield Span(np.array(rows), np.array(stops), seen, start, birth)


def _is_lasting() -> pl.Expr:
    """Return whether an event is read however old it is: a static fact, a lasting kind or a billed procedure."""
    is_billing = pl.col("billed_with").is_not_null() | pl.col("code").str.starts_with("ICD")
    is_billed_procedure = (pl.col("kind") == "procedure") & is_billing
    return pl.col("time").is_null() | pl.col("kind").is_in(_LASTING_KINDS) | is_billed_procedure
