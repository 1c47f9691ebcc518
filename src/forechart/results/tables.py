"""The tables of a run's results. Those of its cohort and of its training lie beside `Cohort` and `FitResult`."""

from dataclasses import dataclass

import polars as pl

from forechart.typed_tables import COUNT, FLAG, NUMBER, TEXT, Tables, table

PAIRED_WITH = "paired with: "
PLACE = {"model": TEXT, "split": TEXT, "cutoff": TEXT}
_ESTIMATE = {"value": NUMBER, "low": NUMBER, "high": NUMBER}
_SIZE = dict.fromkeys(
    ["predictions", "positive_predictions", "subjects", "positive_subjects", "negative_subjects"], COUNT
)
_CONFUSION = dict.fromkeys(["true_positives", "false_positives", "false_negatives", "true_negatives"], COUNT)
METRICS = pl.Schema(
    {
        **PLACE,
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
    sizes: pl.DataFrame = table(**PLACE, **_SIZE, distinct_moments=COUNT)
    # In these four, a model that has several seeds is their mean. A difference has the size of what both scored.
    differences: pl.DataFrame = table(**PLACE, minus=TEXT, metric=TEXT, **_ESTIMATE, **_SIZE)
    seed_means: pl.DataFrame = table(**METRICS, sd=NUMBER)
    folds: pl.DataFrame = table(**METRICS, sd=NUMBER, fold=TEXT)
    fold_means: pl.DataFrame = table(**METRICS, sd=NUMBER)
    confusion: pl.DataFrame = table(**PLACE, **_CONFUSION)
    # Each subgroup at the first cutoff of the pooled test splits, and whether it clearly does worse than everyone.
    fairness: pl.DataFrame = table(**METRICS, **_CONFUSION, is_worse=FLAG)
    # The predictions that reach a threshold on the score or the probability (`by`), counted and summed by class.
    # Where points lie too close together to be shown, the one with the lowest `priority` number is kept.
    operating_points: pl.DataFrame = table(
        **PLACE,
        by=TEXT,
        lowest_flagged=NUMBER,
        highest_unflagged=NUMBER,
        true_positives=COUNT,
        false_positives=COUNT,
        positive_sum=NUMBER,
        negative_sum=NUMBER,
        priority=COUNT,
        chosen=FLAG,
        in_table=FLAG,
        is_bin_edge=FLAG,
    )
    labels: pl.DataFrame = table(
        **PLACE,
        label=TEXT,
        positive_subjects=COUNT,
        auroc=NUMBER,
        low=NUMBER,
        high=NUMBER,
        f1=NUMBER,
        true_positives=COUNT,  # these three are at a score of 0.5, as F1 is
        false_positives=COUNT,
        false_negatives=COUNT,
    )
    lead_times: pl.DataFrame = table(**PLACE, longest_days=NUMBER, lead_days=NUMBER)

    @property
    def metrics_and_counts(self) -> pl.DataFrame:
        """The rows of `metrics.csv`."""
        folds = self.folds.with_columns(subgroup="fold: " + pl.col("fold")).select(list(METRICS))
        means = [*_means_as_metrics(self.seed_means, "seeds"), *_means_as_metrics(self.fold_means, "folds")]
        return pl.concat([self.metrics, folds, *means, self.left_out])

    @property
    def differences_as_metrics(self) -> pl.DataFrame:
        """The differences as rows of `metrics.csv`, such as `auroc_difference` in the subgroup "paired with: trees"."""
        rows = self.differences.with_columns(
            subgroup=PAIRED_WITH + pl.col("minus"),
            metric=pl.col("metric") + "_difference",
            reason=pl.lit(None, TEXT),
        )
        return rows.select(list(METRICS))


def _means_as_metrics(means: pl.DataFrame, repeats: str) -> list[pl.DataFrame]:
    """Return means and standard deviations as metrics of their own, such as `auroc_sd_over_seeds`."""
    metric, nothing = pl.col("metric"), pl.lit(None, NUMBER)
    deviations = means.with_columns(metric=metric + f"_sd_over_{repeats}", value="sd", low=nothing, high=nothing)
    return [means.with_columns(metric=metric + f"_mean_over_{repeats}").drop("sd"), deviations.drop("sd")]


@dataclass(frozen=True)
class DataTables(Tables):
    """Who was studied, and what happened to the data on its way in."""

    flow: pl.DataFrame = table(cohort=TEXT, step=TEXT, unit=TEXT, excluded=COUNT, remaining=COUNT)
    sizes: pl.DataFrame = table(split=TEXT, subjects=COUNT, moments=COUNT, positive_subjects=COUNT)
    characteristics: pl.DataFrame = table(split=TEXT, characteristic=TEXT, value=TEXT, subjects=COUNT)
    # Each split's subjects by their age at their first moment, the years of their first and last, and their site.
    coverage: pl.DataFrame = table(split=TEXT, age=COUNT, first_year=COUNT, last_year=COUNT, site=TEXT, subjects=COUNT)
    ledger: pl.DataFrame = table(table=TEXT, read=COUNT, what=TEXT, rows=COUNT)
    preparation: pl.DataFrame = table(rule=TEXT, unit=TEXT, count=COUNT)
