"""Work out what a clinic would see per 1,000 predictions. Only figures that are shown anyway go into it."""

from collections.abc import Iterator, Sequence

import polars as pl

from forechart.results.findings import Findings
from forechart.results.shareable import estimates
from forechart.results.shareable.estimates import EXACT, RANGE, Row
from forechart.results.tables import PLACE
from forechart.typed_tables import first_row, where

FOUND, MISSED, FALSE_ALARMS = "found_per_1000", "missed_per_1000", "false_alarms_per_1000"
USUAL_PREVALENCE = 0.05
_PREVALENCES = (0.01, USUAL_PREVALENCE, 0.1)  # for a cohort whose own was set by sampling
_RATE_DECIMALS = 3
_MIN_FOR_WHOLE_NUMBERS = 9.95


def alarm_rows(findings: Findings, shown: pl.DataFrame) -> Iterator[Row]:
    """Yield each trained model's true and false alarms in the main split. `shown` has the suppressed metrics."""
    for model in findings.trained:
        seeds = [other.name for other in findings.models if other.section == model.name]
        for cutoff in findings.cutoffs:
            place = dict(zip(PLACE, (model.name, findings.main_split, cutoff), strict=True))
            metrics = where(shown, **place, subgroup="all")
            if len(findings.labels) > 1:
                yield from (place | row for row in _of_several_labels(findings, metrics, seeds, cutoff))
            elif size := first_row(where(findings.results.sizes, **place)):
                for prevalence, is_own in _prevalences(findings, size):
                    yield from (place | row | {"is_own": is_own} for row in at_prevalence(metrics, prevalence))


def _prevalences(findings: Findings, size: Row) -> list[tuple[float, bool]]:
    """Return the prevalences to show, each with whether it is the split's own. The report's opening uses the first."""
    stated = [findings.study.evaluation.prevalence] if findings.study.evaluation.prevalence else []
    if findings.task.controls_per_case:
        return [(value, False) for value in dict.fromkeys([*stated, USUAL_PREVALENCE, *_PREVALENCES])]
    own = float(f"{size['positive_predictions'] / size['predictions']:.3g}")
    return [*((value, False) for value in stated), (own, True)]


def at_prevalence(metrics: pl.DataFrame, prevalence: float) -> Iterator[Row]:
    """Yield the outcomes found and missed and the false alarms, if one model's `metrics` give both of its rates."""
    sensitivity, specificity = (first_row(where(metrics, metric=name)) for name in ("sensitivity", "specificity"))
    if not sensitivity or not specificity or not (_is_given(sensitivity) and _is_given(specificity)):
        return
    with_outcome, without = 1000 * prevalence, 1000 * (1 - prevalence)
    for metric, rate, at_zero, at_one in (
        (FOUND, sensitivity, 0, with_outcome),
        (MISSED, sensitivity, with_outcome, 0),
        (FALSE_ALARMS, specificity, without, 0),
    ):
        yield _rescaled(rate, at_zero, at_one) | {"metric": metric, "prevalence": prevalence}


def _is_given(rate: Row) -> bool:
    return bool(rate["form"] == RANGE or rate["value"] is not None)


def _rescaled(rate: Row, at_zero: float, at_one: float) -> Row:
    """Map a rate, as it is printed, and its interval or range onto a line with these ends."""

    def count(fraction: float) -> float:
        return at_zero + (at_one - at_zero) * round(fraction, _RATE_DECIMALS)

    low, high = (None, None) if rate["low"] is None else sorted(map(count, (rate["low"], rate["high"])))
    value = count(rate["value"]) if rate["form"] == EXACT else None
    decimals = _decimals((high or 0) if value is None else value)
    return {"form": rate["form"], "value": value, "low": low, "high": high, "decimals": decimals}


def _decimals(count: float) -> int:
    return 0 if count >= _MIN_FOR_WHOLE_NUMBERS or not count else 1


def _of_several_labels(findings: Findings, metrics: pl.DataFrame, seeds: Sequence[str], cutoff: str) -> Iterator[Row]:
    """Yield the labels per 1,000 moments that the tuned threshold flags rightly, misses, and flags wrongly.

    They have two significant figures, since the number of moments may be blurred.
    """
    recall = first_row(where(metrics, metric="micro_recall_tuned"))
    if not recall or recall["value"] is None:
        return
    counts = where(findings.results.confusion, split=findings.main_split, cutoff=cutoff).filter(
        pl.col("model").is_in(seeds)
    )
    counts = counts.join(findings.results.sizes, on=list(PLACE))
    for metric, cell in ((FOUND, "true_positives"), (MISSED, "false_negatives"), (FALSE_ALARMS, "false_positives")):
        per_1000 = counts.select((1000 * pl.col(cell) / pl.col("distinct_moments")).mean().round_sig_figs(2)).item()
        yield estimates.exact({"metric": metric, "value": per_1000, "decimals": _decimals(per_1000), "is_own": True})
