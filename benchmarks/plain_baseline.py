"""The plain baseline that a researcher would try first. It uses none of forechart's code.

For each label, it is the mean logit of two models. One is logistic regression on TF-IDF beside standardised values.
The other is shallow XGBoost on those values beside the 200 words and word pairs with the highest chi-squared.
"""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit, logit
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import chi2
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

_SELECTED_TERMS = 200
_TREES = 100
_VALUE_SCALE = 0.1  # beside TF-IDF rows of unit length


def features(folder: Path, moments: pl.DataFrame) -> pl.DataFrame:
    """Return each moment's text so far, and each signal's mean, minimum and maximum so far."""
    table = moments.select("subject_id", time="prediction_time").with_row_index("row").sort("time")
    texts = table.select("row", text=pl.lit(""))
    if (folder / "notes.parquet").exists():
        notes = pl.read_parquet(folder / "notes.parquet").join(table, on="subject_id", suffix="_now")
        so_far = notes.filter(pl.col("time") <= pl.col("time_now")).sort("time", "text")
        texts = texts.update(so_far.group_by("row").agg(pl.col("text").str.join("\n")), on="row")

    events = pl.read_parquet(folder / "events.parquet").sort("time", "code")
    if "code_system" in events.columns:
        events = events.filter(pl.col("code_system").is_null())  # the diagnoses are the labels
    value = pl.col("numeric_value")
    for (code,), rows in sorted(events.partition_by("code", as_dict=True).items()):
        is_flag = rows["numeric_value"].is_null().all()
        running = {"mean": value.cum_sum() / value.cum_count(), "min": value.cum_min(), "max": value.cum_max()}
        columns = {f"{code} {name}": statistic.over("subject_id") for name, statistic in running.items()}
        rows = rows.select("subject_id", "time", **({code: pl.lit(1.0)} if is_flag else columns))
        table = table.join_asof(rows, on="time", by="subject_id", check_sortedness=False)
        table = table.with_columns(pl.col(code).fill_null(0)) if is_flag else table
    return table.join(texts, on="row").sort("row").drop("row", "subject_id", "time").with_columns(constant=0)


def scores(train: pl.DataFrame, outcomes: NDArray[np.int8], test: pl.DataFrame) -> dict[str, NDArray[np.float64]]:
    """Fit on the `train` features, and return the scores of the `test` ones: by each model, and by their mean."""
    both = pl.concat([train, test], how="diagonal").select(train.columns)
    texts, values = both["text"].to_list(), both.drop("text").cast(pl.Float32).to_numpy()
    fitted, scored = slice(0, train.height), slice(train.height, None)
    scaling = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()).fit(values[fitted])
    for_linear = sparse.csr_matrix(scaling.transform(values).clip(-5, 5) * _VALUE_SCALE)
    present = None
    if any(texts):
        tf_idf = TfidfVectorizer(min_df=2, sublinear_tf=True).fit(texts[fitted]).transform(texts)
        for_linear = sparse.hstack([tf_idf, for_linear], format="csr")
        present = CountVectorizer(min_df=2, binary=True, ngram_range=(1, 2)).fit(texts[fitted]).transform(texts).tocsc()

    linear, trees = [], []
    for outcome in outcomes.T:
        regression = LogisticRegression(C=3, solver="liblinear").fit(for_linear[fitted], outcome)
        linear.append(regression.decision_function(for_linear[scored]))
        for_trees = values
        if present is not None:
            chosen = np.argsort(-np.nan_to_num(chi2(present[fitted], outcome)[0]))[:_SELECTED_TERMS]
            for_trees = np.hstack([values, present[:, chosen].toarray()])
        boosted = XGBClassifier(n_estimators=_TREES, max_depth=2, learning_rate=0.1).fit(for_trees[fitted], outcome)
        trees.append(logit(boosted.predict_proba(for_trees[scored])[:, 1].astype(np.float64)))
    logits = {"plain linear": np.transpose(linear), "plain trees": np.transpose(trees)}
    logits["plain baseline"] = (logits["plain linear"] + logits["plain trees"]) / 2
    return {name: expit(part) for name, part in logits.items()}
