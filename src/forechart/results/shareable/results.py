"""Suppress the tables of metrics, curves, labels and lead times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from forechart.results.findings import Findings
from forechart.results.shareable import estimates
from forechart.results.shareable.alarms import alarm_rows
from forechart.results.shareable.comparison import ComparisonTables, compare
from forechart.results.shareable.curves import curves, separated_points, threshold_table
from forechart.results.shareable.estimates import ESTIMATE, Row
from forechart.results.shareable.metrics import Assessment
from forechart.results.shareable.plan import Plan
from forechart.results.shareable.recalibration import earlier_calibration, earlier_metrics
from forechart.results.suppression import WITHHELD, Suppression
from forechart.results.tables import PLACE
from forechart.study import FREQUENCY_BASELINE
from forechart.typed_tables import FLAG, NUMBER, TEXT, table, where

_LEAD_GRID_STEPS = 40
_DECIMALS = 3


@dataclass(frozen=True)
class ResultTables(ComparisonTables):
    """What may be shown of the metrics. Curves, thresholds and lead times are those of the first cutoff."""

    too_small: pl.DataFrame = table(split=TEXT, cutoff=TEXT)  # these have only a rough headline metric
    curves: pl.DataFrame = table(**PLACE, x=NUMBER, y=NUMBER, curve=TEXT)
    thresholds: pl.DataFrame = table(
        **PLACE,
        threshold=NUMBER,
        chosen=FLAG,
        sensitivity=NUMBER,
        specificity=NUMBER,
        ppv=NUMBER,
        alerts_per_1000=NUMBER,
    )
    # Of each trained model in the main split, the commonest label first.
    labels: pl.DataFrame = table(**PLACE, label=TEXT, subjects=TEXT, metric=TEXT, **ESTIMATE, reason=TEXT)
    # One row per group of cases: its median longest possible lead, and the median and quartiles of its leads.
    lead_times: pl.DataFrame = table(**PLACE, longest_days=NUMBER, lead_days=NUMBER, low=NUMBER, high=NUMBER)
    course: pl.DataFrame = table(model=TEXT, days=NUMBER, value=NUMBER, low=NUMBER, high=NUMBER)


def result_tables(findings: Findings, plan: Plan) -> ResultTables:
    places = findings.results.metrics.select(*PLACE).unique(maintain_order=True).iter_rows(named=True)
    parts = []
    labelled: dict[str, list[Assessment]] = {model.name: [] for model in findings.trained}
    for place in places:
        assessment = _assessment(findings, plan, place)
        before = None
        if findings.before and place["model"] == findings.before.name:
            continue
        if findings.before and place["model"] == findings.models[0].name:
            before = _assessment(findings, plan, place | {"model": findings.before.name})
            parts.append(_before_recalibration(before, assessment, place | {"model": before.model}))
        parts.append(_of_one_model(assessment, place, before))
        if place["model"] in labelled and place["split"] == findings.main_split:
            labelled[place["model"]].append(assessment)
    parts += [ResultTables.from_rows(labels=_labels(by_cutoff)) for by_cutoff in labelled.values()]
    if findings.course is not None and not any(one.is_too_small for own in labelled.values() for one in own):
        course = findings.course.with_columns(pl.col("value", "low", "high").round(_DECIMALS))
        parts.append(ResultTables(course=course))
    tables = ResultTables.concat(parts)
    counts = plan.for_participants.blurred_if(_cutoffs_differ_by_few(findings, plan))
    tables = replace(tables, sizes=ResultTables.from_rows(sizes=_sizes(findings, tables.too_small, counts)).sizes)
    seed_of = {model.name: model.section for model in findings.models}
    tables = replace(tables, **vars(compare(tables, findings.results, seed_of, counts)))
    return replace(tables, alarms=ResultTables.from_rows(alarms=alarm_rows(findings, tables.metrics)).alarms)


def _cutoffs_differ_by_few(findings: Findings, plan: Plan) -> bool:
    """Return whether a count at one cutoff, taken from that at another or from the split's, would leave a small one."""
    for split in findings.test_splits:
        sizes = where(findings.results.sizes, split=split).rename({"predictions": "moments"})
        sizes = pl.concat([sizes, where(findings.data.sizes, split=split)], how="diagonal")
        counts = [sizes["subjects"]]
        if len(findings.labels) == 1:
            for whole, part in (("subjects", "positive_subjects"), ("moments", "positive_predictions")):
                counts += [sizes[whole], sizes[part], sizes[whole] - sizes[part]]
        gaps = (gap for column in counts for gap in column.drop_nulls().unique().sort().diff())
        if plan.suppression.is_small(*gaps) and not plan.hides_size_of(split):
            return True
    return False


def _sizes(findings: Findings, too_small: pl.DataFrame, suppression: Suppression) -> Iterator[Row]:
    """Yield the counts behind each model's metrics."""
    for row in findings.results.sizes.iter_rows(named=True):
        counts = {"subjects": row["subjects"]}
        if len(findings.labels) == 1:
            counts |= {"moments": row["predictions"], "positives": row["positive_predictions"]}
        is_hidden = where(too_small, split=row["split"], cutoff=row["cutoff"]).height > 0
        yield row | {name: WITHHELD if is_hidden else suppression.count(count) for name, count in counts.items()}


def _assessment(findings: Findings, plan: Plan, place: Row) -> Assessment:
    results = findings.results.map(partial(where, **place))
    return Assessment(findings, plan, place["model"], place["split"], results)


def _before_recalibration(before: Assessment, after: Assessment, place: Row) -> ResultTables:
    findings = before.findings
    tables = ResultTables.from_rows(metrics=earlier_metrics(before, after))
    if before.is_too_small or place["cutoff"] != findings.cutoffs[0] or not _has_curves(before):
        return tables
    shown = _shown_points(after, "score", before) if findings.before and findings.before.keeps_order else None
    prevalence = findings.study.evaluation.prevalence if before.has_one_label else None
    curve = earlier_calibration(before, shown, prevalence)
    return replace(tables, curves=curve.with_columns(**{name: pl.lit(value) for name, value in place.items()}))


def _of_one_model(assessment: Assessment, place: Row, before: Assessment | None) -> ResultTables:
    tables = ResultTables.from_rows(metrics=assessment.metrics(), too_small=[place] if assessment.is_too_small else [])
    if assessment.is_too_small or place["cutoff"] != assessment.findings.cutoffs[0]:
        return tables
    figures = _curves_and_thresholds(assessment, before) | {"lead_times": _lead_times(assessment)}
    keys = {name: pl.lit(value) for name, value in place.items()}
    placed = {name: rows.with_columns(**keys) for name, rows in figures.items() if rows.height}
    return ResultTables.concat([tables, ResultTables(**placed)])


def _has_curves(assessment: Assessment) -> bool:
    """Return whether each class is large enough to be divided in two."""
    if assessment.model == FREQUENCY_BASELINE and assessment.hides_a_label:
        return False  # each step of its curves is one label's count
    return min(assessment.classes) > 2 * assessment.suppression.limit


def _shown_points(assessment: Assessment, by: str, before: Assessment | None) -> pl.DataFrame:
    points = assessment.results.operating_points
    # Flags that follow no one threshold are on no curve, but they lie close to it.
    other = before or (None if points["chosen"].any() else assessment)
    shown_elsewhere = other.confusion[:2] if other and other.confusion else None
    return separated_points(where(points, by=by), assessment.suppression, shown_elsewhere)


def _curves_and_thresholds(assessment: Assessment, before: Assessment | None) -> dict[str, pl.DataFrame]:
    """Return a model's curves and thresholds, if it has any that may be shown."""
    findings = assessment.findings
    if not _has_curves(assessment):
        return {}
    by_score, by_probability = (_shown_points(assessment, by, before) for by in ("score", "probability"))
    prevalence = findings.study.evaluation.prevalence if assessment.has_one_label else None
    lines = curves(by_score, by_probability, prevalence)
    if assessment.shows_hidden_training_rate:
        return {"curves": lines.filter(pl.col("curve").is_in(["roc", "precision_recall"]))}
    chosen = next(model.threshold for model in findings.models if model.name == assessment.model)
    return {"curves": lines, "thresholds": threshold_table(by_probability, chosen, prevalence)}


def _lead_times(assessment: Assessment) -> pl.DataFrame:
    """Summarise the cases who were found in equal groups, by their longest possible lead.

    Leads are rounded to a grid that is coarse enough that no one's dates can be read from it.
    """
    found = assessment.cases_found
    groups = assessment.suppression.group_count(found.low) if found else 0
    if not groups:
        return pl.DataFrame()
    cases = assessment.results.lead_times.drop_nulls("lead_days").select("longest_days", "lead_days").to_numpy()
    summaries = np.array(
        [
            [np.median(group[:, 0]), *np.quantile(group[:, 1], [0.5, 0.25, 0.75])]
            for group in np.array_split(cases, groups)
        ]
    )
    step = float(f"{summaries.max() / _LEAD_GRID_STEPS:.1g}")
    return pl.DataFrame((summaries / step).round() * step, ["longest_days", "lead_days", "low", "high"], orient="row")


def _labels(by_cutoff: list[Assessment]) -> Iterator[Row]:
    """Yield each label's AUROC and F1 at each cutoff.

    Curves tell the sum of all labels' counts. So if one is hidden, the others are blurred.
    """
    if not by_cutoff or any(assessment.is_too_small for assessment in by_cutoff):
        return
    plan = by_cutoff[0].plan
    suppression = plan.for_participants.blurred_if(any(assessment.hides_a_label for assessment in by_cutoff))
    subjects = max(sum(assessment.subjects) for assessment in by_cutoff)
    results = pl.concat(
        assessment.results.labels.with_columns(subjects=sum(assessment.subjects)) for assessment in by_cutoff
    )
    findings = by_cutoff[0].findings
    named = set(findings.labels) - findings.rare_labels  # an unseen code is no label
    results = results.filter(pl.col("label").is_in(list(named)))
    counts = dict(results.group_by("label").agg(pl.col("positive_subjects").max()).iter_rows())

    def as_shown(count: int) -> int:
        """Sort by the count as it is shown, or the order would tell more."""
        if count <= suppression.limit:
            return min(count, 1)
        return suppression.perturbed(count) if suppression.blurs else count

    by_label = results.partition_by("label", as_dict=True)
    for label in sorted(counts, key=lambda label: (-as_shown(counts[label]), label)):
        is_nearly_everyone = suppression.is_small(subjects - counts[label])
        count = (plan.for_participants if is_nearly_everyone else suppression).part(counts[label], subjects)
        for result in by_label[label,].iter_rows(named=True):
            row = result | {"subjects": count}
            auroc = row | {"metric": "auroc", "value": row["auroc"], "reason": "one outcome only"}
            f1 = row | {"metric": "f1", "value": row["f1"], "low": None, "high": None, "reason": "no positive outcome"}
            positives = result["positive_subjects"]
            negatives = result["subjects"] - positives
            if suppression.is_small(positives, negatives):
                yield from map(estimates.withheld, (auroc, f1))
                continue
            yield estimates.auroc_of_hidden_counts(auroc, positives, negatives or positives, suppression)
            cells = result["true_positives"], result["false_positives"], result["false_negatives"]
            yield estimates.f1(f1, cells, suppression)
