"""Print the commands' results as tables for a terminal."""

import csv
import sys
from itertools import groupby
from pathlib import Path

import polars as pl

from forechart.cli.comparisons import comparisons
from forechart.pipeline.check import Check
from forechart.pipeline.explain_note import CodedNote
from forechart.pipeline.finished import Run
from forechart.report.blocks import format_number
from forechart.report.cells import as_shown
from forechart.report.note import shown_labels, shown_signs
from forechart.report.notebook import headline_table
from forechart.report.terminal import print_findings, print_frame, print_table
from forechart.results.findings import SYNTHETIC
from forechart.results.suppression import WITHHELD

_METRICS_PER_CUTOFF = 3  # in Table 1
_EVALUATION_COLUMNS = {  # each metric's heading and decimals
    "predictions": ("scores", 0),
    "observed": ("observed", 0),
    "expected": ("expected", 1),
    "auroc": ("AUROC", 3),
    "micro_auroc": ("micro-AUROC", 3),
    "flag_rate": ("flag rate", 3),
    "ppv": ("PPV", 3),
    "sensitivity": ("sensitivity", 3),
}


def print_check(check: Check) -> None:
    """Print what a study reads, and what it assumes about when facts became known."""
    print_findings(check.sections(), check.captions(), check.assumptions, check.warnings)


def print_coded_note(coded: CodedNote) -> None:
    """Print what a note's page shows: any record of the model's condition, and each label with its passages."""
    model, rules = coded.model, coded.model.task.rules
    if rules and (signs := shown_signs(coded.text, coded.marked)):
        print(f"\nThe note records {rules.condition.name}: {rules.wording.statement}")
        for sign in signs:
            print(f'  "{_printable(sign)}"')
        print(f"Act on the record, whatever the figures below. {rules.wording.next_step}".rstrip())
    for label in shown_labels(model, coded.text, coded.table()):
        code = f"  ({label['code']})" if label["code"] in model.card.descriptions else ""
        print(f"\n{_printable(label['name'])}: {label['figure']}{code}")
        for passage in label["passages"]:
            offsets = f"[{passage['start']}:{passage['end']}]"
            print(f'  {offsets:<13} "{_printable(passage["quote"])}"')
        if not label["passages"]:
            print("  No passage raises it.")
    print("\nEach passage is text[start:end] of the file, and the strongest comes first.")


def _printable(text: str) -> str:
    """Return a text as one line that the output can encode, without the control characters that command a terminal."""
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "replace").decode(encoding)


def print_run(run: Run) -> None:
    """Print a run's headline metrics, the paper's tables if it has them, its leaks, its warnings and its path."""
    title, headlines = headline_table(run.metrics)
    if headlines.height:  # each interval goes under its value, to fit a terminal
        stacked = headlines.with_columns(pl.exclude("model").str.replace(" (", "\n(", literal=True))
        print_table(title, [name.replace(", ", "\n") for name in stacked.columns], stacked.iter_rows())
    for heading, table in comparisons(run.metrics).items():
        print_frame(heading, table)
    if (path := run.path / "tables" / "table_1.csv").is_file():
        print_table("Table 1. Performance (%)", *_merge_cutoff_columns(*_read_csv(path)))
    if (path := run.path / "tables" / "table_2.csv").is_file():
        print_table("Table 2. Micro-F1 in the tuning split (%)", *_read_csv(path))
    if (path := run.path / "tables" / "recalibration.csv").is_file():
        header, rows = _read_csv(path)
        print_table("Recalibration, in the held-out split", header, rows)
        if any(WITHHELD in row for row in rows):
            print("A figure is withheld if it could reveal a small count. metrics.csv has the exact figures.")
    print()
    for severity, _, source, finding in run.leaks.iter_rows():
        print(f"Leak check ({severity}), {source}: {finding}")
    if run.best:
        print(f"Best in the tuning split: {run.best}")
    for warning in run.warnings:
        print(f"Note: {warning}")
    if run.is_synthetic:
        print(SYNTHETIC)
    print(f"Report: {run.report}")


def print_evaluation(metrics: pl.DataFrame, by: str | None) -> None:
    """Print each model's exact figures, overall and by group."""
    rows = metrics.filter(pl.col("metric").is_in(list(_EVALUATION_COLUMNS))).drop_nulls("value")
    rows = rows.remove(pl.col("subgroup").str.starts_with("fold: ") & (by != "fold"))
    # A table compares one model's groups or, if there are no groups, the models.
    has_groups = (rows["subgroup"] != "all").any()
    compared, heading = ("subgroup", by or "") if has_groups else ("model", "model")
    shared = ("model", "split", "cutoff") if has_groups else ("split", "cutoff")
    for place, own in rows.group_by(shared, maintain_order=True):
        values = {(row, metric): value for row, metric, value in own.select(compared, "metric", "value").rows()}
        columns = {metric: column for metric, column in _EVALUATION_COLUMNS.items() if metric in own["metric"]}
        cells = [
            [
                row.removeprefix(f"{by}: "),
                *(format_number(values.get((row, metric)), decimals) for metric, (_, decimals) in columns.items()),
            ]
            for row in own[compared].unique(maintain_order=True)
        ]
        title = ", ".join(name for name in place if name != "all") or "Results"
        print_table(f"{title} (exact; do not share)", [heading, *(name for name, _ in columns.values())], cells)
    for heading, table in comparisons(metrics).items():
        print_frame(heading, table)


def _read_csv(path: Path) -> tuple[list[str], list[list[str]]]:
    header, *rows = as_shown([*csv.reader(path.read_text(encoding="utf-8").splitlines())])
    return header, rows


def _merge_cutoff_columns(header: list[str], rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Put Table 1's three metrics per cutoff into one cell, to fit a terminal."""
    cutoff_per_column = [heading.rpartition(" ")[0] for heading in header[1:]]  # from, say, "2d F1"
    merged_header = ["Model", *(f"{cutoff}\nF1  AUC  P@5" for cutoff, _ in groupby(cutoff_per_column))]
    merged_rows = []
    for model, *cells in rows:
        starts = range(0, len(cells), _METRICS_PER_CUTOFF)
        merged_rows.append([model, *(" ".join(cells[start : start + _METRICS_PER_CUTOFF]) for start in starts)])
    return merged_header, merged_rows


def print_audit(services: pl.DataFrame, results: pl.DataFrame, remarks: pl.DataFrame) -> None:
    """Print the two tables that summarise the audit store, and then its remarks."""
    print_frame("Services", services.with_columns(pl.selectors.float().round(3)))
    print_frame("Results", results)
    print(
        "\nDrift is the population stability index against tuning, from 100 scored calls. Over 0.25 is a large shift."
    )
    for service, is_scored, detail, calls in remarks.iter_rows():
        print(f"\n{service}, {calls:,} {'scored' if is_scored else 'unscored'} call{'s' * (calls != 1)}: {detail}")
    if any("[data.rename" in detail for detail in remarks["detail"]):
        print("\nTo apply [data.rename] lines, check them, save them in a file, and name it as the service's `rename`.")
