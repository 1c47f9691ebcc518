"""Signals: the kinds of event that a model tells apart.

A signal is a code with its unit or its short text result. So a lab in two units is two signals, and so are a test's
"positive" and "negative".
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from forechart.codes.icd import describe_with_fallback
from forechart.features.spans import HOUR
from forechart.study.models import ModelSettings
from forechart.timeline import Charts, Timeline
from forechart.timeline.schema import IS_NOTE
from forechart.timeline.wording import is_widely_shared

OLDEST_AGE = 90  # de-identified records hide ages above 89
_MAX_TEXT_RESULT_BYTES = 24  # a longer one is free text, not a category
_STATIC_SUFFIX = " (static)"
_MAX_VALUES_PER_SIGNAL = 5000
_MICRO_SIGNS = "[\u00b5\u03bc]"  # the micro sign and the Greek mu
_NAME_TEMPLATES = {  # by code system
    "VISIT": "{} visit",
    "VISIT_END": "end of {} visit",
    "SEX": "sex: {}",
    "RACE": "race: {}",
    "ETHNICITY": "ethnicity: {}",
    "CPT": "procedure or study CPT {}",
    **dict.fromkeys(["DRUG", "VITAL", "NOTE", "GROUP", "SITE", "AREA"], "{}"),
}
# A note's type is stored in lower case. Later in a name, "ed" is more often education.
_NOTE_ABBREVIATIONS = re.compile(r"^e[dr]\b|\b([cmnps]?icu|h&p|e[ck]g|ct|mri)\b")

_NORMALISED_UNIT = pl.col("unit").str.to_lowercase().str.replace_all(r"\s", "").str.replace_all(_MICRO_SIGNS, "u")
_HAS_TEXT_RESULT = ~IS_NOTE & (pl.col("text_value").str.len_bytes() <= _MAX_TEXT_RESULT_BYTES)
_CODE_WITH_DETAIL = (
    pl.when(pl.col("numeric_value").is_not_null())
    .then(pl.col("code") + " [" + _NORMALISED_UNIT.fill_null("") + "]")
    .when(_HAS_TEXT_RESULT)
    .then(pl.col("code") + " = " + pl.col("text_value").str.to_lowercase())
    .otherwise("code")
)
# An undated event is a separate signal. Otherwise it would count as the timed one, known from birth.
_IS_UNDATED = pl.col("time").is_null() & (pl.col("kind") != "demographic")
_SUFFIX = pl.when(_IS_UNDATED).then(pl.lit(_STATIC_SUFFIX)).otherwise(pl.lit(""))
SIGNAL = (_CODE_WITH_DETAIL + _SUFFIX).alias("signal")  # each event's `Signal.key`


class Signal(BaseModel, frozen=True):
    """One signal. Its `key` identifies it, and its `name` is for people to read."""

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
    subjects: dict[str, int]  # how many have each signal
    values: dict[str, NDArray[np.float32]]  # a sample for each numeric signal, if one was asked for
    distinct: dict[str, int]  # the number of signals per kind, rare ones included
    records: pl.DataFrame  # per moment: hours `in_stay` and `in_record`

    def missing_input_warnings(self, settings: ModelSettings) -> list[str]:
        """Return a warning for each of the model's inputs that no training moment has."""
        input_of_kind = {"note": "notes", "demographic": "demographics"}
        signals = [signal for signal in self.signals if not signal.code.startswith("VISIT_END/")]
        present = {input_of_kind.get(signal.kind, "events") for signal in signals}
        return [missing_input_warning(name) for name in settings.inputs if name not in present]


def missing_input_warning(name: str) -> str:
    return f"The training moments have no {name} to learn from."


def kinds_read(settings: ModelSettings) -> pl.Expr:
    """Return the filter for the events that a model's `inputs` and `event_kinds` ask for."""
    kind = pl.col("kind")
    if settings.event_kinds:
        is_event = kind.is_in(settings.event_kinds)
    else:
        is_event = ~kind.is_in(["note", "demographic", "address"])
    filters = {"events": is_event, "notes": IS_NOTE, "demographics": kind == "demographic"}
    return pl.any_horizontal(filters[name] for name in settings.inputs)


def seen_events(charts: Charts) -> pl.DataFrame:
    """Return the events that at least one moment may see, with their row number in `event`."""
    size = charts.events.height + 1
    opening, closing = (np.bincount(charts.moments[end].to_numpy(), minlength=size) for end in ("first", "stop"))
    return charts.events.with_row_index("event").filter(np.cumsum(opening - closing)[:-1] > 0)


def distinct_events(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    """Return one example of each sort of event, with its `signal`, and the row of each event's example.

    Events of one sort agree in all that decides their signal. Building a key for every event takes five times as long.
    """
    is_numeric = pl.col("numeric_value").is_not_null()
    result = pl.when(~is_numeric & _HAS_TEXT_RESULT).then("text_value")
    sorts = events.select("kind", "code", "unit", result, is_numeric, pl.col("time").is_null()).hash_rows()
    firsts = sorts.arg_unique()
    examples = events.select("kind", "code", "unit", "text_value", "numeric_value", "time")[firsts]
    example_rows = sorts.replace_strict(sorts[firsts], range(len(firsts)), return_dtype=pl.UInt32)
    return examples.with_columns(SIGNAL), example_rows.alias("example")


def signal_indices(events: pl.DataFrame, signals: Sequence[Signal]) -> NDArray[np.int32]:
    """Return each event's index in `signals`, or -1 if it is none of them."""
    keys = pl.Enum([signal.key for signal in signals])
    examples, example_rows = distinct_events(events)
    indices = examples["signal"].cast(keys, strict=False).to_physical().cast(pl.Int32).fill_null(-1)
    return indices[example_rows].to_numpy()


def collect_signal_stats(
    timeline: Timeline, moments: pl.DataFrame, reads: pl.Expr, suppress_up_to: int, *, sample_values: bool = True
) -> SignalStats:
    """Count the signals that the moments may see among the events that `reads` selects, and sample their values.

    A signal that `suppress_up_to` or fewer subjects have is left out, since its name could identify them.
    """
    shard_counts, records = [], []
    sample = pl.DataFrame(schema={"signal": pl.String, "numeric_value": pl.Float32, "hash": pl.UInt64})
    for charts in timeline.charts(moments, reads):
        events = seen_events(charts)
        examples, example_rows = distinct_events(events)
        records.append(elapsed_hours(charts))
        pairs = events.select("subject_id", example_rows).unique()
        shard_counts.append(_count_subjects(examples[pairs["example"]].hstack(pairs)))
        if sample_values:
            sample = _update_sample(sample, events.with_columns(examples["signal"][example_rows]))
    if not records:
        return SignalStats([], {}, {}, {}, pl.DataFrame())
    counts = (
        pl.concat(shard_counts)
        .group_by("signal")
        .agg(pl.col("code", "kind", "unit", "numeric", "static").min(), pl.col("subjects").sum())
        .sort("subjects", "signal", descending=[True, False])
    )
    common = counts.filter(is_widely_shared(pl.col("subjects"), suppress_up_to))
    descriptions = describe_with_fallback(common["code"], timeline.descriptions())
    samples = sample.sort("numeric_value").partition_by("signal", as_dict=True)
    return SignalStats(
        signals=[_signal(row, descriptions) for row in common.iter_rows(named=True)],
        subjects=dict(common.select("signal", "subjects").iter_rows()),
        values={str(key): rows["numeric_value"].to_numpy() for (key,), rows in samples.items()},
        distinct=dict(counts["kind"].value_counts().iter_rows()),
        records=pl.concat(records),
    )


def _count_subjects(events: pl.DataFrame) -> pl.DataFrame:
    """Return one row per signal, with its properties and the number of subjects who have it."""
    return events.group_by("signal").agg(
        pl.col("code", "kind", "unit").min(),
        numeric=pl.col("numeric_value").is_not_null().any(),
        static=pl.col("time").is_null().all(),
        subjects=pl.col("subject_id").n_unique(),
    )


def _update_sample(sample: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Merge a shard's numeric values into a running sample, which keeps those with the lowest hashes per signal.

    Drawing by hash keeps the sample the same however the subjects fall into shards.
    """
    event_hash = pl.struct("subject_id", "time", "numeric_value").hash(0)
    values = events.drop_nulls("numeric_value").select("signal", "numeric_value", hash=event_hash)
    lowest = pl.all().bottom_k_by("hash", _MAX_VALUES_PER_SIGNAL)
    return pl.concat([sample, values]).group_by("signal").agg(lowest).explode("numeric_value", "hash")


def elapsed_hours(charts: Charts) -> pl.DataFrame:
    """Return each moment's hours since its stay began, since its first known event, and since its stay ended."""
    timed = charts.events.lazy().filter(pl.col("time").is_not_null(), ~IS_NOTE)
    firsts = timed.group_by("chart").agg(first_known=pl.col("known_at").min()).collect()

    def since(start: str) -> pl.Expr:
        hours = (pl.col("prediction_time") - pl.col(start)).dt.total_microseconds() / HOUR
        return pl.when(hours >= 0).then(hours)

    moments = charts.moments.join(firsts, on="chart", how="left", maintain_order="left")
    return moments.select(in_stay=since("stay_start"), in_record=since("first_known"), after_stay=since("stay_end"))


def readable_name(code: str, descriptions: Mapping[str, str]) -> str:
    """Return a code's name for people: its description, a phrase made from the code, or else the code itself."""
    system, _, value = code.partition("/")
    if code in descriptions:
        return f"{descriptions[code]} ({value})" if system.startswith("ICD") else descriptions[code]
    for suffix in (" systolic", " diastolic"):
        if code.endswith(suffix):
            return readable_name(code.removesuffix(suffix), descriptions) + suffix
    if system not in _NAME_TEMPLATES:
        return code
    name = _NAME_TEMPLATES[system].format(value.strip("/"))
    if system == "NOTE":
        name = _NOTE_ABBREVIATIONS.sub(lambda found: found[0].upper(), name)
    return name[:1].upper() + name[1:]


def _signal(row: dict[str, object], descriptions: Mapping[str, str]) -> Signal:
    """Build a signal from its row of counts. Its name ends with its unit or its text result."""
    key, code = str(row["signal"]), str(row["code"])
    if not row["numeric"]:
        detail = key.removeprefix(code).removesuffix(_STATIC_SUFFIX)
    elif row["unit"]:
        detail = f", {row['unit']}"
    else:
        detail = ""
    return Signal.model_validate({**row, "key": key, "name": readable_name(code, descriptions) + detail})
