"""Signals: what models tell apart. A lab in two units is two signals, as are a test's worded results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from forechart.codes.icd import describe_with_fallback
from forechart.study.models import ModelSettings
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import IS_NOTE, MIN_SUBJECTS

OLDEST_AGE = 90  # de-identified records hide ages above 89
_LONGEST_WORDED_RESULT = 24
_STATIC = " (static)"
_SAMPLED_VALUES = 5000

_unit = pl.col("unit").str.to_lowercase().str.replace_all(r"\s", "").str.replace_all("[\u00b5\u03bc]", "u")
_is_worded = ~IS_NOTE & (pl.col("text_value").str.len_bytes() <= _LONGEST_WORDED_RESULT)
SIGNAL = (
    pl.when(pl.col("numeric_value").is_not_null())
    .then(pl.col("code") + " [" + _unit.fill_null("") + "]")
    .when(_is_worded)
    .then(pl.col("code") + " = " + pl.col("text_value").str.to_lowercase())
    .otherwise("code")
    # A row that merely lacks its time must not pass for the timed signal, known from birth.
    + pl.when(pl.col("time").is_null() & (pl.col("kind") != "demographic")).then(pl.lit(_STATIC)).otherwise(pl.lit(""))
).alias("signal")


class Signal(BaseModel, frozen=True):
    key: str
    code: str
    kind: str
    name: str
    numeric: bool
    static: bool


@dataclass(frozen=True)
class SignalStats:
    """The signals that training moments can see, commonest first."""

    signals: list[Signal]
    subjects: dict[str, int]
    values: dict[str, NDArray[np.float32]]  # a sample for each numeric signal
    distinct: dict[str, int]  # signals by kind, the rare ones too
    records: pl.DataFrame  # by moment: hours `in_stay` and `in_record`

    def absent(self, settings: ModelSettings) -> list[str]:
        """A warning for each input that training found none of."""
        inputs = {"note": "notes", "demographic": "demographics"}
        present = {inputs.get(s.kind, "events") for s in self.signals if not s.code.startswith("VISIT_END/")}
        return [
            f"The training moments have no {name} to learn from." for name in settings.inputs if name not in present
        ]


def kinds_read(settings: ModelSettings) -> pl.Expr:
    kind = pl.col("kind")
    events = (
        kind.is_in(settings.event_kinds) if settings.event_kinds else ~kind.is_in(["note", "demographic", "address"])
    )
    wanted = {"events": events, "notes": IS_NOTE, "demographics": kind == "demographic"}
    return pl.any_horizontal(wanted[name] for name in settings.inputs)


def seen_events(charts: Charts) -> pl.DataFrame:
    """The events that some moment sees, with their row in `event`."""
    stops = charts.moments.group_by("chart").agg(pl.col("stop").max())
    events = charts.events.with_row_index("event").join(stops, on="chart", maintain_order="left")
    return events.filter(pl.col("event") < pl.col("stop")).drop("stop")


def numbered(events: pl.DataFrame, signals: Sequence[Signal]) -> NDArray[np.int32]:
    """Each event's place among the signals, or -1."""
    keys = pl.Enum([signal.key for signal in signals])
    places = events.select(SIGNAL.cast(keys, strict=False).to_physical().cast(pl.Int32).fill_null(-1))
    return places.to_series().to_numpy()


def collect_signal_stats(timeline: Timeline, moments: pl.DataFrame, reads: pl.Expr) -> SignalStats:
    counts, sample, records = [], [], []
    # Drawing by a hash keeps the sample the same however the subjects fall into shards.
    draw = pl.struct("subject_id", "time", "numeric_value").hash(0)
    for charts in timeline.charts(moments, reads):
        events = seen_events(charts).with_columns(SIGNAL)
        records.append(elapsed_hours(charts))
        counts.append(
            events.group_by("signal").agg(
                pl.col("code", "kind", "unit").min(),
                numeric=pl.col("numeric_value").is_not_null().any(),
                static=pl.col("time").is_null().all(),
                subjects=pl.col("subject_id").n_unique(),
            )
        )
        sample.append(events.drop_nulls("numeric_value").select("signal", "numeric_value", draw=draw))
        lowest = pl.all().bottom_k_by("draw", _SAMPLED_VALUES)
        sample = [pl.concat(sample).group_by("signal").agg(lowest).explode("numeric_value", "draw")]
    if not counts:
        return SignalStats([], {}, {}, {}, pl.DataFrame())
    found = (
        pl.concat(counts)
        .group_by("signal")
        .agg(pl.col("code", "kind", "unit", "numeric", "static").min(), pl.col("subjects").sum())
        .sort("subjects", "signal", descending=[True, False])
    )
    # What only one or two subjects have cannot be learnt, and its name could point to them.
    common = found.filter(pl.col("subjects") >= MIN_SUBJECTS)
    names = describe_with_fallback(common["code"], timeline.descriptions())
    values = sample[0].sort("numeric_value").partition_by("signal", as_dict=True)
    return SignalStats(
        signals=[_signal(row, names) for row in common.iter_rows(named=True)],
        subjects=dict(common.select("signal", "subjects").iter_rows()),
        values={str(key): part["numeric_value"].to_numpy() for (key,), part in values.items()},
        distinct=dict(found["kind"].value_counts().iter_rows()),
        records=pl.concat(records),
    )


def elapsed_hours(charts: Charts) -> pl.DataFrame:
    """Return each moment's hours since its stay began, since its first known event, and since its stay ended."""
    timed = charts.events.filter(pl.col("time").is_not_null(), ~IS_NOTE)
    firsts = timed.group_by("chart").agg(first_known=pl.col("known_at").min())

    def since(start: str) -> pl.Expr:
        hours = (pl.col("prediction_time") - pl.col(start)).dt.total_microseconds() / 3_600_000_000
        return pl.when(hours >= 0).then(hours)

    moments = charts.moments.join(firsts, on="chart", how="left", maintain_order="left")
    return moments.select(in_stay=since("stay_start"), in_record=since("first_known"), after_stay=since("stay_end"))


def readable(code: str, descriptions: Mapping[str, str]) -> str:
    system, _, value = code.partition("/")
    if code in descriptions:
        return f"{descriptions[code]} ({value})" if system.startswith("ICD") else descriptions[code]
    for part in (" systolic", " diastolic"):
        if code.endswith(part):
            return readable(code.removesuffix(part), descriptions) + part
    wordings = {"VISIT": "{} visit", "VISIT_END": "end of {} visit", "SEX": "sex: {}", "RACE": "race: {}"}
    wordings |= {"ETHNICITY": "ethnicity: {}"} | dict.fromkeys(["DRUG", "VITAL", "NOTE", "GROUP", "SITE", "AREA"], "{}")
    wordings |= {"CPT": "procedure or study CPT {}"}
    if system not in wordings:
        return code
    name = wordings[system].format(value.strip("/"))
    return name[:1].upper() + name[1:]


def _signal(row: dict[str, object], descriptions: Mapping[str, str]) -> Signal:
    key, code = str(row["signal"]), str(row["code"])
    detail = (
        (f", {row['unit']}" if row["unit"] else "") if row["numeric"] else key.removeprefix(code).removesuffix(_STATIC)
    )
    return Signal.model_validate({**row, "key": key, "name": readable(code, descriptions) + detail})
