"""Find the reasons to doubt a run's figures. They go into the shareable report, so they hold no small count."""

from collections.abc import Iterator

import polars as pl

from forechart.results.findings import Findings
from forechart.results.leaks.acceptance import idle_acceptances
from forechart.results.left_out import UNSCORED
from forechart.results.shareable.plan import Plan
from forechart.results.suppression import is_exact
from forechart.results.table_names import shareable_name
from forechart.typed_tables import first_row, where

_MIN_POSITIVE_SUBJECTS = 50
_MAX_PLAUSIBLE_AUROC = 0.98
_MAX_DROPPED_FRACTION = 0.2  # the messages call this "a fifth"
_MAX_STANDARDISED_DIFFERENCE = 0.1
_DROPPED_BY_DESIGN = "not a vital|never an input|not read"  # a pattern for the ledger's reasons


def find_warnings(findings: Findings) -> list[str]:
    """Return the reasons to doubt a run's figures, the gravest first."""
    return [
        *_possible_leaks(findings),
        *_unscored_moments(findings),
        *_weak_test_splits(findings),
        *_doubtful_performance(findings),
        *_nobody_flagged(findings),
        *_no_gain_from_recalibration(findings),
        *_training_warnings(findings),
        *_dropped_rows(findings),
        *_unknown_ids(findings),
        *_poor_matching(findings),
    ]


def _training_warnings(findings: Findings) -> Iterator[str]:
    """Yield each warning once, with the names of the models that it concerns."""
    models_by_warning: dict[str, list[str]] = {}
    for model in findings.trained:
        warnings = list(model.warnings)
        if model.calibration_skipped:
            warnings.append(f"Calibration and threshold tuning were skipped: {model.calibration_skipped}.")
        for warning in warnings:
            models_by_warning.setdefault(warning, []).append(model.name)
    for warning, models in models_by_warning.items():
        yield f"{', '.join(models)}: {warning}"


def _unscored_moments(findings: Findings) -> Iterator[str]:
    """Yield a count of each split's unscored moments. A run's models all leave out the same ones."""
    plan = Plan.of(findings)
    suppression = plan.for_participants
    unscored = where(findings.results.left_out, model=findings.models[0].name, metric=UNSCORED)
    counts = unscored.group_by("split", "reason", maintain_order=True).agg(
        pl.col("value").sum().cast(pl.Int64), pl.col("subjects").max()
    )
    for split, reason, moments, subjects in counts.iter_rows():
        total = where(findings.data.sizes, split=split)["moments"].item()
        is_hidden = plan.hides_size_of(split) or suppression.is_small(subjects)
        if is_hidden or not is_exact(suppression.bounds_of_parts([moments, total - moments])[0]):
            count = "Some of the"
        else:
            count = f"{suppression.count(moments).capitalize()} of the {suppression.count(total)}"
        yield f"{count} moments in the {findings.split_name(split)} got no score, and are in no metric: {reason}."


def _possible_leaks(findings: Findings) -> Iterator[str]:
    """Yield the task's own warnings, and a pointer to the findings of the leak checks."""
    yield from findings.task.warnings
    sources = [
        shareable_name(source, findings.study) for source in findings.leaks["source"].unique(maintain_order=True)
    ]
    if sources:
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        yield f"Possible leak: the leak checks name '{sources[0]}'{more}."
    if idle := idle_acceptances(findings.leaks, findings.study):
        yield f"{len(idle)} of the entries of `accept` under [leaks] match no finding's source, and do nothing."


def _weak_test_splits(findings: Findings) -> Iterator[str]:
    """Warn if there is no held-out split, and of each test split that has few subjects with the outcome."""
    if findings.main_split in (None, "tuning"):
        yield "There is no held-out split, so there is no unbiased estimate of performance."
    small = findings.data.sizes.filter(pl.col("positive_subjects") < _MIN_POSITIVE_SUBJECTS)["split"].to_list()
    names = [findings.split_name(split) for split in findings.test_splits if split in small]
    too_few = f"fewer than {_MIN_POSITIVE_SUBJECTS} subjects with the outcome"
    if len(names) == 1:
        yield f"The {names[0]} has {too_few}, so its figures are rough."
    elif names:
        yield f"Each of these has {too_few}, so its figures are rough: {', '.join(names)}."


def _doubtful_performance(findings: Findings) -> Iterator[str]:
    """Warn of models that are too good to be true, and of those that are not shown to beat the baseline."""
    is_at_end_of_stay = findings.cutoffs[0] == "end"  # the whole chart is known then, so a high AUROC is plausible
    filters = {"split": findings.main_split, "cutoff": findings.cutoffs[0], "metric": findings.headline_metric}
    unproven = []
    for model in findings.trained:
        estimate = first_row(where(findings.results.metrics, model=model.name, subgroup="all", **filters))
        gain = first_row(where(findings.results.differences, model=model.name, minus=findings.baseline, **filters))
        if estimate and (estimate["value"] or 0) > _MAX_PLAUSIBLE_AUROC and not is_at_end_of_stay:
            yield f"{model.name} is nearly perfect, which in clinical data more often means a leak than a good model."
        if gain and gain["low"] is not None and gain["low"] <= 0:
            unproven.append(model.name)
    if unproven:
        yield f"These models are not shown to beat the baseline, {findings.baseline}: {', '.join(unproven)}."


def _nobody_flagged(findings: Findings) -> Iterator[str]:
    """Warn of the models whose threshold no moment of a split reaches."""
    flagged = (pl.col("true_positives") + pl.col("false_positives")).sum()
    counts = findings.results.confusion.group_by("split", "model", maintain_order=True).agg(flagged=flagged)
    silent = counts.filter(pl.col("model").is_in([model.name for model in findings.trained]), flagged=0)
    advice = "Lower the threshold"
    if alerts := findings.study.evaluation.alerts_per_1000:
        advice = f"So few moments can be too few to meet alerts_per_1000 = {alerts:g}. Raise it"
    for (split,), models in silent.group_by("split", maintain_order=True):
        yield (
            f"{', '.join(models['model'])}: the threshold flags nobody in the {findings.split_name(split)}. "
            f"{advice}, or add subjects."
        )


def _no_gain_from_recalibration(findings: Findings) -> Iterator[str]:
    """Warn if a recalibrated model's Brier score is higher than it was, on average over the cutoffs."""
    if findings.before is None:
        return
    briers = where(findings.results.metrics, split=findings.main_split, subgroup="all", metric="brier")
    means = dict(briers.drop_nulls("value").group_by("model").agg(pl.col("value").mean()).iter_rows())
    if means.get(findings.models[0].name, 0) > means.get(findings.before.name, 1):
        yield (
            "Recalibration did not lower the Brier score of the held-out subjects. The old probabilities may have "
            "been right already, or there may be too few cases to improve on them."
        )


def _dropped_rows(findings: Findings) -> Iterator[str]:
    """Warn of each source table that lost many of its rows for a reason that was not intended."""
    dropped = findings.data.ledger.filter(
        pl.col("what").str.starts_with("dropped"),
        ~pl.col("what").str.contains(_DROPPED_BY_DESIGN),
        pl.col("rows") > _MAX_DROPPED_FRACTION * pl.col("read"),
    )
    for table, what in dropped.select("table", "what").iter_rows():
        yield f"Over a fifth of the rows of '{shareable_name(table, findings.study)}' were {what}."


def _unknown_ids(findings: Findings) -> Iterator[str]:
    """Warn of each cohort whose file names many ids that are not in the data."""
    unknown = findings.data.flow.filter(
        pl.col("step").str.ends_with("not in the data"),
        pl.col("excluded") > _MAX_DROPPED_FRACTION * (pl.col("excluded") + pl.col("remaining")),
    )
    for cohort, unit in unknown.select("cohort", "unit").iter_rows():
        yield (
            f"Over a fifth of the {unit} of '{cohort}' have ids that are not in the data. "
            "Check that all files use one id."
        )


def _poor_matching(findings: Findings) -> Iterator[str]:
    """Warn if matching left cases and controls unalike, or found too few controls."""
    balance = findings.cohort.balance
    if balance.is_empty():
        return
    unbalanced = balance.filter(pl.col("difference_after").abs() > _MAX_STANDARDISED_DIFFERENCE)
    if unbalanced.height:
        cohorts = unbalanced["cohort"].unique(maintain_order=True)
        yield f"Cases and controls still differ after matching in these cohorts: {', '.join(cohorts)}."
    if findings.cohort.age_bands.filter(pl.col("controls") < pl.col("wanted")).height:
        yield "Some age bands had too few controls. The report's section on participants lists them."
