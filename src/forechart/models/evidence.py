"""What one subject's evidence amounts to: its effect in probability, and the score once the strongest is deleted."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit

from forechart.features.signals import SIGNAL
from forechart.models.blending import logits_of
from forechart.models.deletion_evidence import EVENTS_PER_BATCH, charts_without
from forechart.models.evidence_rows import BASELINE
from forechart.models.model import Model
from forechart.models.reasons import PREDICTION, has_attributions, merged_reasons
from forechart.models.scoring import checked_scores
from forechart.timeline import Charts

_MAX_DELETED = 3  # pieces of evidence, per moment and label
_MIN_LOGIT_CHANGE = 1e-4  # below this, a slope from the change would be rounding error
_CELLS_PER_BATCH = 2_000_000


def with_effects(model: Model, evidence: pl.DataFrame, predictions: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the merged reasons with each one's `effect` in probability, and the predictions with their `origin`.

    The origin is the probability at the model's starting point. The change from there is divided among the reasons in
    proportion to their shares, except that those which raise it cannot together take it past 1. For a model with no
    attributions, the origin is null, and an effect is how far the probability falls when the reason is deleted.
    `predictions` has a `row`, a `label`, a `score`, a `probability`, and the `hours` that calibration needs.
    """
    reasons, share = merged_reasons(evidence), pl.col("share")
    if not has_attributions(model.estimator):
        cells = reasons.select(*PREDICTION, "share").join(predictions, on=PREDICTION, maintain_order="left")
        without = _calibrated(model, cells, logits_of(cells["score"].to_numpy()) - cells["share"].to_numpy())
        return reasons.with_columns(effect=cells["probability"] - without), predictions.with_columns(origin=None)

    is_baseline = pl.col("modality") == BASELINE
    totals = evidence.group_by(PREDICTION).agg(
        base=share.filter(is_baseline).sum(), net=share.filter(~is_baseline).sum()
    )
    named = reasons.group_by(PREDICTION).agg(named=share.sum(), named_up=share.clip(lower_bound=0).sum())
    cells = predictions.join(totals, on=PREDICTION, how="left", maintain_order="left")
    cells = cells.join(named, on=PREDICTION, how="left", maintain_order="left").with_columns(
        pl.col("base", "net", "named", "named_up").fill_null(0)
    )
    cells = cells.with_columns(origin=_calibrated(model, cells, cells["base"].to_numpy()))
    origin, net = pl.col("origin"), pl.col("net")
    change, up = pl.col("probability") - origin, pl.col("named_up") + (net - pl.col("named")).clip(lower_bound=0)
    slope = pl.when(net.abs() > _MIN_LOGIT_CHANGE).then(change / net).otherwise(origin * (1 - origin))
    rise = pl.min_horizontal(slope * up, 1 - origin)
    slopes = cells.select(*PREDICTION, raising=rise / up, lowering=(change - rise) / (net - up))
    effect = share * pl.when(share > 0).then("raising").otherwise("lowering")
    reasons = reasons.join(slopes, on=PREDICTION, maintain_order="left")
    reasons = reasons.with_columns(effect=pl.when(effect.is_finite()).then(effect).otherwise(0))
    return reasons.drop("raising", "lowering"), cells.select(*predictions.columns, "origin")


def _calibrated(model: Model, cells: pl.DataFrame, logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the probability that each logit would have, for its cell's label and time."""
    labels, parts = len(model.card.labels), [np.zeros(0)]
    for some in cells.select("label", "hours", score=expit(logits)).iter_slices(max(1, _CELLS_PER_BATCH // labels)):
        scores = np.repeat(some["score"].to_numpy()[:, None], labels, axis=1)
        probabilities = model.card.calibration(scores, some["hours"].to_numpy())
        parts.append(probabilities[np.arange(some.height), some["label"].to_numpy()])
    return np.concatenate(parts)


def deletion_checks(model: Model, charts: Charts, evidence: pl.DataFrame) -> pl.DataFrame:
    """Return `score_without_top`: each `row` and `label` scored again without its strongest notes, draws or signals.

    A prediction is left out if no evidence that raised its score can be traced to events.
    """
    is_deletable = (pl.col("share") > 0) & pl.col("modality").is_in(["events", "notes"]) & pl.col("event").is_not_null()
    strongest = evidence.filter(is_deletable).group_by(PREDICTION, maintain_order=True).head(_MAX_DELETED)
    of_signals = charts.events.select(SIGNAL).with_row_index("all").group_by("signal").agg("all")
    deletions = (
        strongest.join(of_signals, on="signal", how="left")
        .group_by(PREDICTION)
        .agg(events=pl.coalesce("all", "events").explode().unique().sort())
        .join(charts.moments.select("row").with_row_index("place"), on="row")
    )
    longest = charts.moments.select((pl.col("stop") - pl.col("first")).max()).item()
    parts = [deletions.clear().with_columns(score_without_top=pl.lit(None, pl.Float64))]
    for some in deletions.iter_slices(max(1, EVENTS_PER_BATCH // max(1, longest))):
        scores = checked_scores(model.estimator, charts_without(charts, some), len(model.card.labels))
        parts.append(some.with_columns(score_without_top=scores[np.arange(some.height), some["label"]].astype(float)))
    return pl.concat(parts).select(*PREDICTION, "score_without_top")
