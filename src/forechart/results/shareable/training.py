"""Suppress the tables of what training found."""

from dataclasses import dataclass

import polars as pl

from forechart.results.findings import Findings
from forechart.results.shareable.plan import Plan
from forechart.typed_tables import COUNT, FLAG, NUMBER, TEXT, Tables, table

_SIGNIFICANT_FIGURES = 4
_COLOUR_STEPS = 4  # the exact mean of a yes-or-no feature would count those in the group who have it


@dataclass(frozen=True)
class ModelTables(Tables):
    """What may be shown of `TrainingTables`."""

    epochs: pl.DataFrame = table(model=TEXT, epoch=COUNT, train_loss=NUMBER, tuning_loss=NUMBER, kept=FLAG)
    labs: pl.DataFrame = table(model=TEXT, lab=TEXT, stays=TEXT, codes=COUNT, hard_codes=COUNT)
    search: pl.DataFrame = table(model=TEXT, label=TEXT, settings=TEXT, auroc=NUMBER, chosen=FLAG)
    contributions: pl.DataFrame = table(model=TEXT, level=TEXT, group=TEXT, mean_abs_shap=NUMBER)
    terms: pl.DataFrame = table(model=TEXT, label=TEXT, term=TEXT, effect=NUMBER)
    blend: pl.DataFrame = table(model=TEXT, member=TEXT, weight=NUMBER)
    # One row per group of tuning moments. `mean_abs_shap` is that of the whole feature.
    shap_points: pl.DataFrame = table(model=TEXT, feature=TEXT, shap=NUMBER, rank=NUMBER, mean_abs_shap=NUMBER)


def model_tables(findings: Findings, plan: Plan) -> ModelTables:
    training = findings.training
    # Nearly every stay has the commonest labs, so their counts lie just under the size of the training split.
    stays = [plan.for_size_of("train").blurred_if(True).count(count) for count in training.labs["stays"]]
    tables = ModelTables(
        epochs=training.epochs,
        labs=training.labs.with_columns(stays=pl.Series(stays, dtype=pl.String)),
        search=training.search.remove(pl.col("label").is_in(list(findings.rare_labels))),
        contributions=training.contributions,
        terms=training.terms,
        blend=training.blend,
        shap_points=_grouped_shap_points(findings, plan),
    )
    return tables.map(lambda rows: rows.with_columns(pl.col(pl.Float64).round_sig_figs(_SIGNIFICANT_FIGURES)))


def _grouped_shap_points(findings: Findings, plan: Plan) -> pl.DataFrame:
    """Average each feature's points in equal groups of similar SHAP value, since single moments could be counted."""
    parts = []
    if findings.tuning_subjects > plan.suppression.limit:
        for points in findings.training.shap_points.partition_by("model", "feature"):
            if groups := plan.for_size_of("tuning").group_count(points.height):
                parts.append(_averaged(points, groups))
    return pl.concat(parts) if parts else pl.DataFrame()


def _averaged(points: pl.DataFrame, groups: int) -> pl.DataFrame:
    shap, rank = pl.col("shap"), pl.col("rank").fill_nan(None)
    is_mostly_recorded = rank.is_not_null().mean() >= 0.5
    return (
        points.sort("shap", "rank")
        .with_columns(group=pl.int_range(pl.len()) * groups // pl.len(), mean_abs_shap=shap.abs().mean())
        .group_by("model", "feature", "mean_abs_shap", "group", maintain_order=True)
        .agg(shap.mean(), rank=pl.when(is_mostly_recorded).then((rank.mean() * _COLOUR_STEPS).round() / _COLOUR_STEPS))
    )
