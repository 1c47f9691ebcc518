"""Find where the extract itself differs by outcome: in its tables, its coding, or the dates that it covers.

Illness changes how often something is recorded. These checks look for what one class all but lacks.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta

import numpy as np
import polars as pl

from forechart.codes.systems import system_of, undotted, value_of
from forechart.results.leaks.finding import Classes, Finding, Flags, Severity
from forechart.results.leaks.sample import DERIVED_KINDS, Sample

_CONFINED = {"at_least": 0.1, "ratio": 25}
_LOPSIDED = {"at_least": 0.6, "ratio": 3}
_MOSTLY_COMPLETE, _LARGE_GAP = 0.8, 0.4  # fractions of a class, for a source that many of the other class lack
_SOURCE_NOUNS = {"table": "table", "kind": "kind of event", "system": "code system"}
_CODE = pl.col("code")
_IS_HIERARCHICAL = _CODE.str.starts_with("ICD") | value_of(_CODE).str.contains(r"^[A-Z]\d\d")  # ICD and ATC
_MIN_CUT_CODES = 2
_MIN_OWN_FRACTION = 0.5  # of a class's codes of one kind, for it to have a vocabulary of its own

# A bound of one class's records ignores its most extreme subjects, as a few old facts may have been carried over.
_STRAY_FRACTION = 0.01
_BEYOND_THE_BOUND = {"at_least": 0.2, "ratio": 10}
_DATE_SLACK = timedelta(days=90)  # over which records must run past a bound


def check_extract(sample: Sample, classes: Classes) -> Iterator[Finding]:
    """Yield the differences between the classes that the way of extracting would explain better than the outcome."""
    codes = sample.codes.filter(~pl.col("kind").is_in(DERIVED_KINDS))
    yield from _missing_sources(sample, codes, classes)
    cut = list(_cut_codes(sample, codes, classes))
    yield from cut or _own_vocabularies(codes, classes)
    yield from _dates_without_times(sample, codes, classes)
    yield from _different_periods(sample, codes, classes)


def exclusive_sources(sample: Sample, of_each_label: Iterable[Classes]) -> Iterator[Finding]:
    """Yield each table or kind of event that belongs to one class of a label, for a study with many labels.

    A source with a single code is passed over, as it is likely to be the label's own treatment.
    """
    codes = sample.codes.filter(~pl.col("kind").is_in(DERIVED_KINDS))
    by_column = {name: codes.drop_nulls(name).sort(name).partition_by(name, as_dict=True) for name in ("table", "kind")}
    sources = [
        (column, source, rows, sample.flags(rows["row"]))
        for column, parts in by_column.items()
        for (source,), rows in parts.items()
        if rows["code"].n_unique() > 1
    ]
    for classes in of_each_label:
        named = list[Flags]()
        for column, source, rows, has in sources:
            # A label's subjects may well lack one kind of care, as newborns do, but not what nearly all others have.
            for one, at_least in zip(classes.both_ways(), (_CONFINED["at_least"], _MOSTLY_COMPLETE), strict=True):
                if not one.confines(has, at_least=at_least, ratio=_CONFINED["ratio"]):
                    continue
                if column == "table":
                    named.append(has)
                    if _has_counterpart(sample, rows, by_column["table"], one):
                        continue
                elif named and np.logical_or.reduce(named)[has].all():
                    continue  # its tables account for it
                yield _one_class_source("stop", column, source, one.contrast(has))


def _one_class_source(severity: Severity, column: str, source: str, contrast: str) -> Finding:
    return Finding(
        severity,
        "one_class_source",
        source,
        f"This {_SOURCE_NOUNS[column]} has rows for {contrast}, so a model could tell them apart by it alone. "
        "Extract it for everyone in the same way, or leave it out of the study.",
    )


def _severity(has: Flags, classes: Classes) -> Severity | None:
    if classes.confines(has, **_CONFINED):
        return "stop"
    if classes.confines(has, **_LOPSIDED):
        return "warn"
    is_complete = classes.confines(has, at_least=_MOSTLY_COMPLETE, ratio=1)
    return "warn" if is_complete and has[classes.positive].mean() - has[classes.negative].mean() >= _LARGE_GAP else None


def _missing_sources(sample: Sample, codes: pl.DataFrame, classes: Classes) -> Iterator[Finding]:
    """Yield each table, kind of event and code system that one class lacks. An event counts in the first found."""
    codes = codes.with_columns(system=pl.when(pl.col("kind") != "visit").then(system_of(_CODE)))
    for column in _SOURCE_NOUNS:
        sources = codes.drop_nulls(column).sort(column).partition_by(column, as_dict=True)
        for (source,), rows in sources.items():
            has = sample.flags(rows["row"])
            for one in classes.both_ways():
                if not (severity := _severity(has, one)):
                    continue
                if rows["code"].n_unique() == 1 and has[one.positive].mean() < _LOPSIDED["at_least"]:
                    continue  # one code that a minority has may be care for the illness, and is named as a code
                if column == "table" and _has_counterpart(sample, rows, sources, one):
                    continue
                yield _one_class_source(severity, column, source, one.contrast(has))
                codes = codes.filter(pl.col(column).ne_missing(source))


def _has_counterpart(sample: Sample, rows: pl.DataFrame, tables: dict[tuple[str], pl.DataFrame], one: Classes) -> bool:
    """Return whether the other class has the same kinds of event in a table of its own, as when files were split."""
    other = one.both_ways()[1]
    return any(
        rows["kind"].is_in(table["kind"].unique().implode()).all() and _severity(sample.flags(table["row"]), other)
        for table in tables.values()
    )


def _cut_codes(sample: Sample, codes: pl.DataFrame, classes: Classes) -> Iterator[Finding]:
    """Yield each code system in which one class has shortened codes: the beginnings of codes that others have."""
    hierarchical = codes.filter(_IS_HIERARCHICAL).with_columns(code=undotted(_CODE), system=system_of(_CODE))
    for (system, kind), rows in hierarchical.sort("system", "kind").group_by("system", "kind", maintain_order=True):
        distinct = rows.select(_CODE.unique().sort())
        # In sorted order, the longer codes that a code begins come straight after it.
        cut = rows.join(distinct.filter(_CODE.shift(-1).str.starts_with(_CODE)), on="code")
        if cut["code"].n_unique() < _MIN_CUT_CODES:
            continue
        has = sample.flags(cut["row"])
        for one in classes.among(sample.flags(rows["row"])).both_ways():
            if one.confines(has, at_least=0.2, ratio=5):
                yield Finding(
                    "stop",
                    "code_precision",
                    _main_table(cut) or system or kind,
                    f"The precision of {system or kind} codes differs: {one.contrast(has)} have codes that are cut "
                    "short. Extract whole codes for everyone, or cut everyone's to the same length.",
                )


def _own_vocabularies(codes: pl.DataFrame, classes: Classes) -> Iterator[Finding]:
    """Yield each kind of event for which both classes mostly have codes or units that the other lacks."""
    for (kind,), rows in codes.sort("kind").group_by("kind", maintain_order=True):
        pairs = rows.select("row", "code", "unit").unique()
        numbers = pairs["row"].to_numpy()
        counts = (
            pairs.with_columns(positive=classes.positive[numbers], negative=classes.negative[numbers])
            .group_by("code", "unit")
            .agg(pl.col("positive", "negative").sum())
        )
        fractions = counts.select("positive", "negative").to_numpy() / np.maximum(
            [classes.positive.sum(), classes.negative.sum()], 1
        )
        is_common = counts.select(pl.max_horizontal("positive", "negative") > 10).to_series().to_numpy()
        is_own = (fractions >= _CONFINED["ratio"] * fractions[:, ::-1]) & is_common[:, None]
        totals = fractions.sum(axis=0)
        if totals.all() and ((fractions * is_own).sum(axis=0) >= _MIN_OWN_FRACTION * totals).all() and is_own.sum() > 2:
            yield Finding(
                "stop",
                "different_codes",
                kind,
                f"For this kind of event, {' and '.join(classes.names)} mostly have different codes, units or types, "
                "as if they came from two systems. Map both to one vocabulary.",
            )


def _dates_without_times(sample: Sample, codes: pl.DataFrame, classes: Classes) -> Iterator[Finding]:
    """Yield each kind of event that has times of day in one class, and only dates in the other."""
    for (kind,), rows in codes.drop_nulls("first").sort("kind").group_by("kind", maintain_order=True):
        has_clock = sample.flags(rows.filter("has_clock")["row"])
        for one in classes.among(sample.flags(rows["row"])).both_ways():
            if one.confines(has_clock, at_least=0.5, ratio=_CONFINED["ratio"]):
                yield Finding(
                    "stop",
                    "time_precision",
                    _main_table(rows) or kind,
                    f"Its {kind} events have times of day for {one.contrast(has_clock)}. "
                    "Extract the times for everyone, or only the dates.",
                )


def _different_periods(sample: Sample, codes: pl.DataFrame, classes: Classes) -> Iterator[Finding]:
    """Yield where one class's records stop at a date, or at a length of history, that the other's run past.

    The whole record is tried first. Each kind of event is tried only if that shows nothing.
    """
    dated = codes.drop_nulls("first").filter(pl.col("kind") != "demographic")
    findings = list(_bounds(sample, dated, classes, None))
    if not findings:
        for (kind,), rows in dated.sort("kind").group_by("kind", maintain_order=True):
            findings += _bounds(sample, rows, classes, kind)
    yield from findings


def _bounds(sample: Sample, rows: pl.DataFrame, classes: Classes, kind: str | None) -> Iterator[Finding]:
    """Yield the first bound, if any, that these events have in one class alone."""
    moments = sample.cohort.moments.select("prediction_time").with_row_index("row").cast({"row": pl.Int64})
    spans = rows.group_by("row").agg(pl.col("first").min(), pl.col("last").max())
    spans = moments.join(spans, on="row", how="left", maintain_order="left")
    first, last, now = (spans[name].to_numpy() for name in ("first", "last", "prediction_time"))
    source = "all records" if kind is None else _main_table(rows) or kind
    what = "records" if kind is None else f"{kind} events"
    fix = "Extract the same period for everyone."
    for one in classes.among(~np.isnat(first)).both_ways():
        bounded, others = one.names[1], one.names[0]
        if not one.negative.any():
            continue
        start = _quantile(first[one.negative], _STRAY_FRACTION)
        if _runs_past(start - first, one):
            text = f"The {what} of {bounded} begin in about {_month(start)}, and those of many {others} earlier. {fix}"
            yield Finding("stop", "record_start", source, text)
            return
        end = _quantile(last[one.negative], 1 - _STRAY_FRACTION)
        if _runs_past(last - end, one):
            text = f"The {what} of {bounded} end in about {_month(end)}, and those of many {others} later. {fix}"
            yield Finding("stop", "record_end", source, text)
            return
        longest = _quantile((now - first)[one.negative], 1 - _STRAY_FRACTION)
        if _runs_past(now - first - longest, one):
            text = f"The {what} of many {others} reach further back than those of nearly all {bounded}. {fix}"
            # One kind of care may well begin only shortly before an outcome.
            yield Finding("warn" if kind else "stop", "history_length", source, text)
            return


def _quantile(values: np.ndarray, fraction: float) -> np.ndarray:
    return np.asarray(np.sort(values)[round(fraction * (len(values) - 1))])


def _runs_past(beyond_the_bound: np.ndarray, classes: Classes) -> bool:
    return classes.confines(beyond_the_bound > np.timedelta64(_DATE_SLACK), **_BEYOND_THE_BOUND)


def _month(time: np.ndarray) -> str:
    return f"{time.astype('datetime64[M]').item():%B %Y}"


def _main_table(rows: pl.DataFrame) -> str | None:
    """Return the table that most of these rows came from."""
    table: str | None = rows["table"].drop_nulls().mode().sort().first()  # type: ignore[assignment]
    return table
