"""The reasons to doubt a run's figures. They go into the shareable report, so they hold no small count."""

from collections.abc import Iterator

import polars as pl

from forechart.results.findings import Findings, split_name
from forechart.results.left_out import UNSCORED
from forechart.results.suppression import Suppression
from forechart.typed_tables import first_row, where

_FEW_SUBJECTS = 50
_TOO_GOOD = 0.98
_MUCH_DROPPED = 0.2
_UNBALANCED = 0.1


def find_warnings(findings: Findings) -> list[str]:
    """Return the reasons to doubt a run's figures, the gravest first."""
    sources = (_leaks, _unscored, _weak_evidence, _from_training, _cohort_and_data)
    return [warning for source in sources for warning in source(findings)]


def _from_training(findings: Findings) -> Iterator[str]:
    """Yield each warning once, with the names of the models that it concerns."""
    shared: dict[str, list[str]] = {}
    for model in findings.trained:
        warnings = list(model.warnings)
        if model.calibration_skipped:
            warnings.append(f"Calibration and threshold tuning were skipped: {model.calibration_skipped}.")
        for warning in warnings:
            shared.setdefault(warning, []).append(model.name)
    for warning, models in shared.items():
        yield f"{', '.join(models)}: {warning}"


def _unscored(findings: Findings) -> Iterator[str]:
    """Yield a count of each split's unscored moments. A run's models all leave out the same ones."""
    suppression = Suppression(findings.study.report.suppress_up_to)
    unscored = where(findings.results.left_out, model=findings.models[0].name, metric=UNSCORED)
    counts = unscored.group_by("split", "reason", maintain_order=True).agg(
        pl.col("value").sum().cast(pl.Int64), pl.col("subjects").max()
    )
    for split, reason, moments, subjects in counts.iter_rows():
        total = where(findings.data.sizes, split=split)["moments"].item()
        count = "Some" if suppression.is_small(subjects) else suppression.part(moments, total).capitalize()
        yield (
            f"{count} of the {suppression.count(total)} moments in the {split_name(split)} got no score, "
            f"and are in no metric: {reason}."
        )


def _leaks(findings: Findings) -> Iterator[str]:
    yield from findings.task.warnings
    if (audit := findings.leaks) is not None and audit.height:
        first = audit.row(0, named=True)
        more = f" The leak audit lists {audit.height - 1} more." if audit.height > 1 else ""
        yield f"Possible leak: '{first['feature']}' {first['finding']} for '{first['label']}'.{more}"


def _weak_evidence(findings: Findings) -> Iterator[str]:
    if findings.main_split in (None, "tuning"):
        yield "There is no held-out split, so there is no unbiased estimate of performance."
    for split in findings.test_splits:
        sizes = first_row(where(findings.data.sizes, split=split))
        if sizes and sizes["positive_subjects"] < _FEW_SUBJECTS:
            yield (
                f"The {split_name(split)} has fewer than {_FEW_SUBJECTS} subjects with the outcome, "
                "so its figures are rough."
            )
    here = {"split": findings.main_split, "cutoff": findings.cutoffs[0], "metric": findings.headline_metric}
    unproven = []
    for model in findings.trained:
        row = first_row(where(findings.results.metrics, model=model.name, subgroup="all", **here))
        gain = first_row(where(findings.results.differences, model=model.name, minus=findings.baseline, **here))
        if row and (row["value"] or 0) > _TOO_GOOD and findings.cutoffs[0] != "end":
            yield f"{model.name} is nearly perfect, which in clinical data more often means a leak than a good model."
        if gain and gain["low"] is not None and gain["low"] <= 0:
            unproven.append(model.name)
    if unproven:
        yield f"Not shown to beat the baseline {findings.baseline}: {', '.join(unproven)}."


def _cohort_and_data(findings: Findings) -> Iterator[str]:
    dropped = findings.data.ledger.filter(
        pl.col("what").str.starts_with("dropped"),
        ~pl.col("what").str.contains("not a vital|never an input|not read"),
        pl.col("rows") > _MUCH_DROPPED * pl.col("read"),
    )
    for table, what in dropped.select("table", "what").iter_rows():
        yield f"Over a fifth of the rows of '{table}' were {what}."
    unknown = findings.data.flow.filter(
        pl.col("step").str.ends_with("not in the data"),
        pl.col("excluded") > _MUCH_DROPPED * (pl.col("excluded") + pl.col("remaining")),
    )
    for cohort, unit in unknown.select("cohort", "unit").iter_rows():
        yield (
            f"Over a fifth of the {unit} of '{cohort}' have ids that are not in the data. "
            "Check that all files use one id."
        )
    if findings.cohort.balance.height:
        unbalanced = findings.cohort.balance.filter(pl.col("difference_after").abs() > _UNBALANCED)["cohort"]
        if len(unbalanced):
            yield (
                "Cases and controls still differ after matching in: "
                f"{', '.join(unbalanced.unique(maintain_order=True))}."
            )
        if findings.cohort.age_bands.filter(pl.col("controls") < pl.col("wanted")).height:
            yield "Some age bands had too few controls; the participants section lists them."
