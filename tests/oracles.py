"""Metrics worked out slowly, with scikit-learn."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sk


def slow_metrics(rows):
    outcomes, scores = rows["outcome"].to_numpy(), rows["score"].to_numpy()
    if len(set(outcomes)) < 2:
        return {"auroc" if rows["label"].n_unique() == 1 else "micro_auroc": None}
    if rows["label"].n_unique() == 1:
        return {
            "auroc": sk.roc_auc_score(outcomes, scores),
            "auprc": sk.average_precision_score(outcomes, scores),
            "brier": sk.brier_score_loss(outcomes, rows["probability"]),
        }
    labels = [(own["outcome"].to_numpy(), own["score"].to_numpy()) for own in rows.partition_by("label")]
    found = {
        "micro_auroc": sk.roc_auc_score(outcomes, scores),
        "macro_auroc": np.mean([sk.roc_auc_score(y, s) for y, s in labels if len(set(y)) == 2]),
        "micro_f1": sk.f1_score(outcomes, scores >= 0.5),
        "micro_recall": sk.recall_score(outcomes, scores >= 0.5),
        "macro_f1": np.mean([sk.f1_score(y, s >= 0.5) for y, s in labels if y.any()]),
    }
    moments = rows.partition_by("subject_id", "stay_id", "prediction_time")
    for k in (5, 8, 15):
        if len(labels) >= k and all(own["score"].is_unique().all() for own in moments):
            found[f"precision_at_{k}"] = np.mean([own.top_k(k, by="score")["outcome"].sum() / k for own in moments])
    return found


def assert_metrics_match_scikit_learn(predictions, metrics):
    for (model, split, cutoff), rows in predictions.group_by("model", "split", "cutoff"):
        own = metrics.filter(pl.col("subgroup") == "all", model=model, split=split, cutoff=cutoff)
        expected = slow_metrics(rows)
        assert {name: own.filter(metric=name)["value"].item() for name in expected} == pytest.approx(expected)
        assert own.filter(pl.col("value").is_null())["reason"].null_count() == 0
