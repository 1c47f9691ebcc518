"""Find a time of prediction that depends on the outcome, such as 48 hours for cases and discharge for controls."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.leaks.finding import USUAL_BAR, Bar, Classes, Finding
from forechart.tasks.moments import name_current_stays
from forechart.timeline.schema import STAY_KEY

_TELLING_AUROC = 0.8
_FIXED_FOR_ONE_CLASS = {"at_least": 0.5, "ratio": 5}
_FIX = "Choose every moment by one rule that does not look at the outcome, such as 48 hours after admission."


def check_timing(
    moments: pl.DataFrame, stays: pl.DataFrame, names: tuple[str, str], bar: Bar = USUAL_BAR
) -> Iterator[Finding]:
    """Yield the first way, if any, in which the times of these moments tell the classes apart."""
    has_outcome = moments["has_outcome"].to_numpy()
    classes = Classes(has_outcome, ~has_outcome, names, bar)
    now = pl.col("prediction_time")
    in_stays = name_current_stays(moments, stays, even_if_closed=True).join(
        stays, on=STAY_KEY, how="left", maintain_order="left"
    )
    minutes = in_stays.select(
        since_start=(now - pl.col("start")).dt.total_minutes(),
        before_end=(pl.col("end") - now).dt.total_minutes(),
        of_day=(now - now.dt.truncate("1d")).dt.total_minutes(),
        calendar=now.dt.epoch("s") // 60,
    ).cast(pl.Float64)
    ways = [
        _fixed_for_one_class(minutes["since_start"].to_numpy(), classes, "at one fixed time into the stay"),
        _fixed_for_one_class(minutes["before_end"].to_numpy(), classes, "at discharge, or a fixed time from it"),
        _telling_order(minutes["since_start"].to_numpy(), classes, "hours since admission"),
        _telling_order(minutes["calendar"].to_numpy(), classes, "dates"),
        _fixed_for_one_class(minutes["calendar"].to_numpy(), classes, "on one and the same date"),
        _fixed_for_one_class(minutes["of_day"].to_numpy(), classes, "at one fixed time of day"),
    ]
    if way := next(filter(None, ways), None):
        yield Finding(
            "stop",
            "prediction_time",
            "prediction_time",
            f"The time of prediction depends on the outcome: {way}. {_FIX}",
        )


def _fixed_for_one_class(minutes: NDArray[np.float64], classes: Classes, when: str) -> str | None:
    """Say so if most of one class has the very same value, and few of the other."""
    for one in classes.among(~np.isnan(minutes)).both_ways():
        values, counts = np.unique(minutes[one.positive], return_counts=True)
        if len(values) and one.confines(is_usual := minutes == values[counts.argmax()], **_FIXED_FOR_ONE_CLASS):
            return f"{one.contrast(is_usual)} are first scored {when}"
    return None


def _telling_order(minutes: NDArray[np.float64], classes: Classes, what: str) -> str | None:
    """Say so if the values alone rank the classes well."""
    if (auroc := classes.auroc(minutes)) >= _TELLING_AUROC:
        return f"the {what} alone tell {' from '.join(classes.names)}, with an AUROC of about {auroc:.1f}"
    return None
