"""Make the record of a model's training data. Every figure in it is rounded, so that no count follows from it."""

from collections import Counter
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from typing import Literal

import numpy as np
import polars as pl

from forechart.features.signals import Signal
from forechart.models.compatibility.census import Census
from forechart.models.compatibility.known import KnownSignals, system_name
from forechart.models.compatibility.profile import (
    NOTES,
    NOTICEABLE_RELIANCE,
    DataProfile,
    InputProfile,
    KindProfile,
    SignalProfile,
)
from forechart.models.compatibility.reliance import Ablation
from forechart.models.compatibility.spellings import find_respellings
from forechart.models.compatibility.stops import Calendar
from forechart.models.compatibility.wording import describe_wording, measure_notes, notes_of, sample_notes, shared_words
from forechart.models.estimator import Estimator, TrainingData
from forechart.timeline import Timeline
from forechart.timeline.schema import SUMMARY

_FRACTION_STEPS = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
_MIN_FRACTION_IN_OTHER_UNITS = 0.01
_ASSUMED_COVERAGE = 0.5
_ASSUMED_RELIANCE_ON_MINOR_SIGNALS = 0.1
_DEFAULT_SUPPRESS_UP_TO = 10


def fit_profile(estimator: Estimator, vocabulary: Sequence[Signal], data: TrainingData) -> DataProfile:
    """Describe the training split, and measure how much the trained estimator relies on each part of it."""
    census, ablation, limit = (
        Census.take(data.timeline, data.train.moments),
        Ablation(estimator, data),
        data.suppress_up_to,
    )
    shared = {key: count for key, count in census.signals.items() if count.subjects > limit}
    note_types = [key for key, count in shared.items() if count.kind == NOTES]
    used = {signal.key for signal in vocabulary if signal.kind != NOTES} | set(note_types)
    rows = census.rows.with_columns(is_used=pl.col("signal").is_in(list(used)))

    kinds = {
        kind: _kind_profile(kind, rows.filter(kind=kind), census.subjects, ablation, limit)
        for kind in _shared_values(rows, pl.col("kind"), limit)
    }
    # Who is in the data may change, so nothing is asked of single demographic values.
    candidates = {
        kind: [key for key, count in shared.items() if count.kind == kind and key in used]
        for kind in kinds
        if kind != "demographic"
    }
    reliance = ablation.reliance_on_signals(candidates, {kind: profile.reliance for kind, profile in kinds.items()})
    for kind, profile in kinds.items():
        if profile.reliance:
            on_the_rest = _rounded(ablation.reliance_on_kind(kind, list(reliance)), 1)
            kinds[kind] = profile.model_copy(update={"reliance_on_minor_signals": on_the_rest})
    signals = [
        _signal_profile(rows.filter(signal=key), reliance.get(key, 0), census.subjects, limit)
        for key in shared
        if key in reliance or key in note_types
    ]
    systems = {code: system_name(code) for code in rows["code"].unique()}
    system = pl.col("code").replace_strict(systems, default=None, return_dtype=pl.String)
    described = DataProfile(
        suppress_up_to=limit, kinds=list(kinds.values()), signals=signals, systems=_shared_values(rows, system, limit)
    )
    described = _with_wording(_with_stops(described, census), data.timeline, census)
    return _with_unused_spellings(described, vocabulary, census)


def assumed_profile(vocabulary: Sequence[Signal], note_types: Sequence[Signal], inputs: Sequence[str]) -> DataProfile:
    """Return a profile for a model that was saved without one. It is taken to rely a little on all that it knows."""
    signals = [signal for signal in (*vocabulary, *note_types) if inputs]
    kinds = dict.fromkeys([*(signal.kind for signal in signals), *([NOTES] if "notes" in inputs else [])])
    return DataProfile(
        suppress_up_to=_DEFAULT_SUPPRESS_UP_TO,
        kinds=[
            KindProfile(
                kind=kind,
                reliance=NOTICEABLE_RELIANCE,
                coverage=_ASSUMED_COVERAGE,
                recognised=0,
                reliance_on_minor_signals=_ASSUMED_RELIANCE_ON_MINOR_SIGNALS,
                names_matter=kind != NOTES or bool(note_types),
            )
            for kind in kinds
        ],
        signals=[
            SignalProfile(key=signal.key, code=signal.code, kind=NOTES, reliance=NOTICEABLE_RELIANCE, coverage=0)
            for signal in note_types
        ],
        is_measured=False,
    )


def _with_stops(profile: DataProfile, census: Census) -> DataProfile:
    """Mark the inputs that stopped appearing partway through the training data."""
    calendar = Calendar(census)

    def marked(one: InputProfile, keys: Sequence[str], care_kind: str | None = None) -> InputProfile:
        return one.model_copy(update={"had_stopped": bool(one.reliance and calendar.find_stop(keys, care_kind))})

    kinds = [
        marked(kind, [key for key, found in census.signals.items() if found.kind == kind.kind])
        for kind in profile.kinds
    ]
    signals = [marked(signal, [signal.key], signal.kind) for signal in profile.signals]
    return profile.model_copy(update={"kinds": kinds, "signals": signals})


def _with_wording(profile: DataProfile, timeline: Timeline, census: Census) -> DataProfile:
    """Record what the text of the notes was like, if the model relies on them."""
    if not any(kind.kind == NOTES and kind.reliance for kind in profile.kinds):
        return profile
    sample = sample_notes(timeline, census)
    words = shared_words(sample, profile.suppress_up_to)
    notes = measure_notes(sample, words)

    def described(one: InputProfile) -> InputProfile:
        if one.kind != NOTES or not one.reliance:
            return one
        return one.model_copy(update={"wording": describe_wording(notes_of(one, notes), profile.suppress_up_to)})

    kinds, signals = list(map(described, profile.kinds)), list(map(described, profile.signals))
    return profile.model_copy(update={"note_words": words, "kinds": kinds, "signals": signals})


def _with_unused_spellings(profile: DataProfile, vocabulary: Sequence[Signal], census: Census) -> DataProfile:
    """Record the other forms that signals already took in training, so that new data is not refused for them."""
    named, unnamed_events = [], Counter[str]()
    for match in find_respellings(KnownSignals(vocabulary, profile), census.signals.values()):
        if match.found.subjects > profile.suppress_up_to:
            named.append(match.found.key)
        elif match.found.code == match.known.code:
            unnamed_events[match.known.key] += match.found.events
    signals = [
        signal.model_copy(update={"had_other_units": True})
        if unnamed_events[signal.key] >= _MIN_FRACTION_IN_OTHER_UNITS * census.signals[signal.key].events
        else signal
        for signal in profile.signals
    ]
    return profile.model_copy(update={"signals": signals, "unused_spellings": named})


def _shared_values(rows: pl.DataFrame, value: pl.Expr, limit: int) -> list[str]:
    """Return the values that more than `limit` subjects have."""
    counts = rows.group_by(value=value).agg(pl.col("subject_id").n_unique())
    return counts.filter(pl.col("subject_id") > limit)["value"].sort().to_list()


def _kind_profile(kind: str, rows: pl.DataFrame, subjects: int, ablation: Ablation, limit: int) -> KindProfile:
    reliance = ablation.reliance_on_kind(kind)
    names_matter = reliance >= NOTICEABLE_RELIANCE and ablation.names_matter(kind)
    used = rows.filter("is_used")
    readable = used if names_matter and kind != NOTES else rows
    return KindProfile(
        kind=kind,
        reliance=_rounded(reliance) if reliance >= NOTICEABLE_RELIANCE else 0,
        coverage=_coverage(readable, subjects, limit),
        wait_hours=_typical_wait(readable, limit),
        awaits=_awaits(readable),
        recognised=_step_below(used.height / rows.height),
        signals_per_subject=_rounded(used.height / rows["subject_id"].n_unique(), 1, ROUND_FLOOR),
        names_matter=names_matter,
    )


def _signal_profile(rows: pl.DataFrame, reliance: float, subjects: int, limit: int) -> SignalProfile:
    medians, values = rows["numeric_value"].drop_nulls().to_numpy(), None
    if len(medians) > 2 * limit:
        # The outer percentiles move inward until more than `limit` subjects lie beyond each.
        tail = min(0.5, max(0.1, (limit + 1) / len(medians)))
        low, middle, high = np.quantile(medians, [tail, 0.5, 1 - tail]).tolist()
        values = (_rounded(low, 2, ROUND_FLOOR), _rounded(middle), _rounded(high, 2, ROUND_CEILING))
    key, code, kind, unit = rows.select(pl.col("signal", "code", "kind", "unit").min()).row(0)
    return SignalProfile(
        key=key,
        code=code,
        kind=kind,
        unit=unit if len(medians) else None,
        reliance=_rounded(reliance),
        coverage=_coverage(rows, subjects, limit),
        wait_hours=_typical_wait(rows, limit),
        awaits=_awaits(rows),
        values=values,
    )


def _coverage(rows: pl.DataFrame, subjects: int, limit: int) -> float:
    """Return a lower bound on the fraction of subjects in `rows`. No small group follows from it, in or out."""
    count = rows["subject_id"].n_unique()
    return _step_below(min(count, subjects - limit - 1) / subjects) if count > limit else 0.0


def _typical_wait(rows: pl.DataFrame, limit: int) -> float:
    waits = rows.group_by("subject_id").agg(pl.col("wait_hours").min())["wait_hours"].to_numpy()
    return _rounded(float(np.median(waits)), 1, ROUND_FLOOR) if len(waits) > limit else 0.0


def _awaits(rows: pl.DataFrame) -> Literal["an ended stay", "discharge"] | None:
    """Return what most subjects had to wait for, before they had any of these rows."""
    comes_at_discharge = (pl.col("code") == SUMMARY) | pl.col("code").str.starts_with("VISIT_END/")
    subjects = rows.group_by("subject_id").agg(
        at_discharge=comes_at_discharge.all(), is_billed=pl.col("billed_with").is_not_null().all()
    )
    if 2 * subjects["at_discharge"].sum() > subjects.height:
        return "discharge"
    return "an ended stay" if 2 * subjects["is_billed"].sum() > subjects.height else None


def _step_below(fraction: float) -> float:
    return max(step for step in _FRACTION_STEPS if step <= max(fraction, 0))


def _rounded(number: float, digits: int = 2, direction: str = ROUND_HALF_EVEN) -> float:
    """Round to so many significant digits."""
    return float(Context(prec=digits, rounding=direction).create_decimal(f"{number:.6g}"))
