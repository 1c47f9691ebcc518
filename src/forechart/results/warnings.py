"""What should worry the reader of a run. These sentences go into the shareable report, so hold no small count."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import only
from forechart.results.findings import Findings, split_name
from forechart.study.tasks import Screening

_FEW_SUBJECTS = 50
_TOO_GOOD = 0.98
_MUCH_DROPPED = 0.2
_UNBALANCED = 0.1


def worries(findings: Findings, by_model: dict[str, list[str]]) -> Iterator[str]:
    yield from _leaks(findings)
    yield from _weak_evidence(findings)
    shared: dict[str, list[str]] = {}
    for model in findings.trained:
        skipped = (
            [f"Calibration and threshold tuning were skipped: {model.calibration_skipped}."]
            if model.calibration_skipped
            else []
        )
        for warning in (*by_model.get(model.name, ()), *skipped):
            shared.setdefault(warning, []).append(model.name)
    for warning, models in shared.items():
        yield f"{', '.join(models)}: {warning}"
    yield from _cohort_and_data(findings)


def _leaks(findings: Findings) -> Iterator[str]:
    task = findings.task
    if isinstance(task, Screening) and task.follow_up == "all":
        yield (
            'follow_up = "all" is the paper\'s design: days after the report are scored too, so a model may be reading '
            "the consequences of a disclosure. These figures overstate what screening could do."
        )
    if (audit := findings.rows("audit")).height:
        first = audit.row(0, named=True)
        more = f" The leak audit lists {audit.height - 1} more." if audit.height > 1 else ""
        yield f"Possible leak: '{first['feature']}' {first['finding']} for '{first['label']}'.{more}"


def _weak_evidence(findings: Findings) -> Iterator[str]:
    if findings.main_split in (None, "tuning"):
        yield "There is no held-out split, so there is no unbiased estimate of performance."
    for split in findings.test_splits:
        sizes = only(findings.rows("sizes", split=split))
        if sizes and sizes["positive_subjects"] < _FEW_SUBJECTS:
            yield (
                f"The {split_name(split)} has fewer than {_FEW_SUBJECTS} subjects with the outcome, "
                "so its figures are rough."
            )
    here = {"split": findings.main_split, "cutoff": findings.cutoffs[0], "metric": findings.headline_metric}
    unproven = []
    for model in findings.trained:
        row = only(findings.rows("metrics", model=model.name, subgroup="all", **here))
        gain = only(findings.rows("differences", model=model.name, minus=findings.baseline, **here))
        if row and (row["value"] or 0) > _TOO_GOOD and findings.cutoffs[0] != "end":
            yield f"{model.name} is nearly perfect, which in clinical data more often means a leak than a good model."
        if gain and gain["low"] is not None and gain["low"] <= 0:
            unproven.append(model.name)
    if unproven:
        yield f"Not shown to beat the baseline {findings.baseline}: {', '.join(unproven)}."


def _cohort_and_data(findings: Findings) -> Iterator[str]:
    dropped = findings.tables["ledger"].filter(
        pl.col("what").str.starts_with("dropped"),
        ~pl.col("what").str.contains("not a vital|never an input|not read"),
        pl.col("rows") > _MUCH_DROPPED * pl.col("read"),
    )
    for table, what in dropped.select("table", "what").iter_rows():
        yield f"Over a fifth of the rows of '{table}' were {what}."
    unknown = findings.tables["flow"].filter(
        pl.col("step").str.ends_with("not in the data"),
        pl.col("excluded") > _MUCH_DROPPED * (pl.col("excluded") + pl.col("remaining")),
    )
    for cohort, unit in unknown.select("cohort", "unit").iter_rows():
        yield (
            f"Over a fifth of the {unit} of '{cohort}' have ids that are not in the data. "
            "Check that all files use one id."
        )
    if "balance" in findings.tables:
        unbalanced = findings.tables["balance"].filter(pl.col("difference_after").abs() > _UNBALANCED)["cohort"]
        if len(unbalanced):
            yield (
                "Cases and controls still differ after matching in: "
                f"{', '.join(unbalanced.unique(maintain_order=True))}."
            )
        if findings.tables["bands"].filter(pl.col("controls") < pl.col("wanted")).height:
            yield "Some age bands had too few controls; the participants section lists them."
