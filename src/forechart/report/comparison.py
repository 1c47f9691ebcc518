"""Build the tables that compare models, as a paper would print them. `run` and `evaluate` both show them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import polars as pl

from forechart.report.blocks import MINUS_SIGN, Table, capitalised, listed, metric_name, with_interval
from forechart.results.shareable.comparison import ComparisonTables
from forechart.results.shareable.estimates import EXACT
from forechart.results.subgroups import MAX_SUBGROUPS, OTHERS
from forechart.typed_tables import first_row, where

_ONE_LABEL = ("auroc", "auprc", "brier", "sensitivity", "specificity", "ppv", "ppv_at_prevalence")
_SEVERAL_LABELS = (
    *("micro_auroc", "macro_auroc", "micro_f1", "macro_f1"),
    *("precision_at_5", "precision_at_8", "precision_at_15", "mean_average_precision"),
)
_SHORT_NAMES = {
    "brier": "Brier",
    "ppv": "PPV",
    "ppv_at_prevalence": "PPV",
    "mean_average_precision": "MAP",
    **{f"precision_at_{k}": f"P@{k}" for k in (5, 8, 15)},
}
_COUNT_NAMES = {"subjects": "Subjects", "moments": "moments", "positives": "positive moments"}
_MAX_UNFOLDED_ROWS = 16

_Row = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Suppressed tables, with the order and the words in which they are shown."""

    tables: ComparisonTables
    places: Sequence[tuple[str, str]]  # the splits and cutoffs to report
    models: Sequence[str]
    split_name: Callable[[str], str]
    limit: int
    title: str | None = None
    remark: str = ""  # on how the split was made, and the thresholds chosen

    def results(self) -> Iterator[Table]:
        """Yield the table of each model's headline metrics."""
        rows = [
            {"split": split, "cutoff": cutoff, "model": model} for split, cutoff in self.places for model in self.models
        ]
        caption = f"{self.remark} {self._intervals()}"
        if self.tables.seeds.height:
            caption += " A model with several seeds has their mean ± standard deviation, and the interval of that mean."
        title = f"{self.title.rstrip('.')}: performance" if self.title else "Performance"
        yield from self._table("results", title, where(self.tables.metrics, subgroup="all"), rows, caption, self._size)

    def differences(self) -> Iterator[Table]:
        """Yield the table of each model's metrics less those of each model after it."""
        rows = [
            {"split": split, "cutoff": cutoff, "model": model, "minus": minus}
            for split, cutoff in self.places
            for model, minus in combinations(self.models, 2)
        ]
        caption = (
            "Each row is the first model's figure minus the second's, on the same moments and the same resamples. "
            f"{self._intervals()} If an interval includes zero, the data cannot tell the two models apart."
        )
        if self.tables.seeds.height:
            caption += " A model with several seeds is their mean, and the interval ignores how much seeds differ."
        yield from self._table(
            "differences", "Paired differences", self.tables.differences, rows, caption, self._shared
        )

    def repeats(self) -> Iterator[Table]:
        """Yield the tables of each seed's metrics and of each fold's, with their means."""
        for name, estimates in (("seed", self.tables.seeds), ("fold", self.tables.folds)):
            estimates = estimates.with_columns(pl.col("repeat").fill_null("mean").alias(name))
            caption = f"Each {name}'s metrics, and their mean ± standard deviation. {self._intervals()}"
            if name == "fold" and self.limit:
                caption += (
                    f" If a fold has up to {self.limit} subjects of either outcome, only the mean AUROC is shown."
                )
            yield from self._table(
                f"{name}s", f"Performance by {name}", estimates, self._rows(estimates, name), caption
            )

    def subgroups(self) -> Iterator[Table]:
        """Yield the table of each model's AUROC in each subgroup that is large enough to show."""
        estimates = self.tables.metrics.filter(pl.col("subgroup") != "all")
        caption = f"{self._intervals()} Beyond a column's {MAX_SUBGROUPS} largest groups, the rest are '{OTHERS}'."
        if self.limit:
            caption += f" A group is left out if {self.limit} or fewer of its subjects have one of the outcomes."
        rows = self._rows(estimates, "subgroup")
        order = {name: place for place, name in enumerate(estimates["subgroup"].unique(maintain_order=True))}
        rows.sort(key=lambda row: (self.places.index((row["split"], row["cutoff"])), order[row["subgroup"]]))
        rows = [{name: row[name] for name in ("split", "cutoff", "subgroup", "model")} for row in rows]
        yield from self._table("subgroups", "AUROC by subgroup", estimates, rows, caption)

    def _intervals(self) -> str:
        has_intervals = self.tables.metrics["low"].is_not_null().any()
        return "Under each figure is its 95% bootstrap interval, from resampling subjects." if has_intervals else ""

    def _rows(self, estimates: pl.DataFrame, column: str) -> list[_Row]:
        """List the keys of a table's rows: each split, cutoff and model with each value of one more column."""
        return [
            {"split": split, "cutoff": cutoff, "model": model, column: value}
            for split, cutoff in self.places
            for model in self.models
            for value in where(estimates, split=split, cutoff=cutoff, model=model)[column].unique(maintain_order=True)
        ]

    def _size(self, keys: _Row) -> _Row:
        size = first_row(where(self.tables.sizes, **keys)) or {}
        return {name: size.get(name) for name in _COUNT_NAMES}

    def _shared(self, keys: _Row) -> _Row:
        return {"subjects": where(self.tables.differences, **keys)["subjects"][0]}

    def _table(
        self,
        name: str,
        title: str,
        estimates: pl.DataFrame,
        rows: Sequence[_Row],
        caption: str,
        counts_of: Callable[[_Row], _Row] = lambda _: {},
    ) -> Iterator[Table]:
        """Yield a table of the `rows` that have estimates, unless none has.

        On the page, a row's split, cutoff and counts are in the heading above it. In the CSV file, they are columns.
        """
        found = [(keys, own) for keys in rows if (own := where(estimates, **keys)).height]
        metrics = _headline_metrics(pl.concat([estimates.clear(), *(own for _, own in found)]))
        if not metrics:
            return
        headings = [self._heading(keys, counts_of(keys)) for keys, _ in found]
        order = sorted(range(len(found)), key=lambda row: headings.index(headings[row]))
        shown, written = [], []
        for keys, own in (found[row] for row in order):
            sign = "+" if "minus" in keys else ""
            cells = [with_interval(first_row(where(own, metric=metric)), sign) for metric in metrics]
            counts, names = counts_of(keys), list(keys.values())[2:]
            shown.append([f" {MINUS_SIGN} ".join(names), *cells] if sign else [*names, *cells])
            written.append([*keys.values(), *counts.values(), *cells])
        parts = dict.fromkeys(metrics, ("low", "high", "reason"))
        for_csv = Table(name, title, [*keys, *counts, *metrics], written, text_columns=len(keys), csv_parts=parts)
        text_header = ["Models"] if sign else [capitalised(key) for key in list(keys)[2:]]
        splits = dict.fromkeys(self.split_name(keys["split"]) for keys, _ in found if keys["split"] != "all")
        yield Table(
            name,
            f"{title} in {listed([f'the {split}' for split in splits])}" if splits else title,
            [*text_header, *(_SHORT_NAMES.get(metric) or metric_name(metric) for metric in metrics)],
            shown,
            " ".join(caption.split()),
            row_groups=[headings[row] for row in order],
            text_columns=len(text_header),
            folded=name != "results" and (not sign or len(shown) > _MAX_UNFOLDED_ROWS),
            for_csv=for_csv,
        )

    def _heading(self, keys: _Row, counts: _Row) -> str:
        """Return a heading such as "At 24h. Subjects: 1,200; moments: 1,500; positive moments: 130"."""
        split, cutoff = keys["split"], keys["cutoff"]
        has_one_split = len({split for split, _ in self.places}) == 1
        place = [] if has_one_split else ["Other predictions" if split == "all" else self.split_name(split)]
        place += [] if cutoff == "all" else [f"cutoff {cutoff}"]
        sizes = "; ".join(f"{_COUNT_NAMES[name]}: {count}" for name, count in counts.items() if count)
        heading = ". ".join(filter(None, [", ".join(place), sizes]))
        return capitalised(heading)


def _headline_metrics(estimates: pl.DataFrame) -> list[str]:
    """Return the metrics that a paper gives, less those that are defined for no model. The first always stays."""
    computed = set(estimates["metric"])
    defined = set(estimates.filter(pl.col("value").is_not_null() | (pl.col("form") != EXACT))["metric"])
    if "ppv_at_prevalence" in defined:
        defined.discard("ppv")  # at a cohort's own rate of the outcome, it would flatter the models
    first, *others = _SEVERAL_LABELS if _SEVERAL_LABELS[0] in computed else _ONE_LABEL
    return [first, *(metric for metric in others if metric in defined)] if first in computed else []
