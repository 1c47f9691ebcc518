"""The tables of a run's results. Those of its cohort and of its training lie beside `Cohort` and `FitResult`."""

from dataclasses import dataclass

import polars as pl

from forechart.typed_tables import COUNT, FLAG, NUMBER, TEXT, Tables, table

_PLACE = {"model": TEXT, "split": TEXT, "cutoff": TEXT}
_ESTIMATE = {"value": NUMBER, "low": NUMBER, "high": NUMBER}
METRICS = pl.Schema(
    {
        **_PLACE,
        "subgroup": TEXT,
        "metric": TEXT,
        **_ESTIMATE,
        "reason": TEXT,
        "subjects": COUNT,
        "positive_subjects": COUNT,
    }
)


@dataclass(frozen=True)
class MetricTables(Tables):
    """What a table of predictions shows, by model, split and cutoff."""

    metrics: pl.DataFrame = table(**METRICS)
    left_out: pl.DataFrame = table(**METRICS)  # counts of what is in no metric, each with its `reason`
    differences: pl.DataFrame = table(**_PLACE, minus=TEXT, metric=TEXT, **_ESTIMATE)
    curves: pl.DataFrame = table(**_PLACE, x=NUMBER, y=NUMBER, curve=TEXT)
    thresholds: pl.DataFrame = table(
        **_PLACE,
        threshold=NUMBER,
        chosen=FLAG,
        sensitivity=NUMBER,
        specificity=NUMBER,
        ppv=NUMBER,
        alerts_per_1000=NUMBER,
    )
    labels: pl.DataFrame = table(
        **_PLACE, label=TEXT, positive_subjects=COUNT, auroc=NUMBER, low=NUMBER, high=NUMBER, f1=NUMBER
    )
    lead_times: pl.DataFrame = table(**_PLACE, longest_days=NUMBER, lead_days=NUMBER)

    @property
    def metrics_and_counts(self) -> pl.DataFrame:
        """The rows of `metrics.csv`."""
        return pl.concat([self.metrics, self.left_out])


@dataclass(frozen=True)
class DataTables(Tables):
    """Who was studied, and what happened to the data on its way in."""

    flow: pl.DataFrame = table(cohort=TEXT, step=TEXT, unit=TEXT, excluded=COUNT, remaining=COUNT)
    sizes: pl.DataFrame = table(split=TEXT, subjects=COUNT, moments=COUNT, positive_subjects=COUNT)
    characteristics: pl.DataFrame = table(split=TEXT, characteristic=TEXT, value=TEXT, subjects=COUNT)
    ledger: pl.DataFrame = table(table=TEXT, read=COUNT, what=TEXT, rows=COUNT)
    preparation: pl.DataFrame = table(rule=TEXT, unit=TEXT, count=COUNT)
