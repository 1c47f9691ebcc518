"""Complete the predictions of tools that list only each moment's likeliest labels.

Scored as they stand, such lists would lack every label that they missed, and so have too high a recall.
"""

from collections.abc import Iterator

import polars as pl

_LABELLED_MOMENT = ["cutoff", "subject_id", "stay_id", "prediction_time", "label"]
_OWN_MOMENT = ["model", "split", *_LABELLED_MOMENT[:-1]]
_OF_ONE_LABEL = ("label", "score", "probability", "outcome", "flag")
_MIN_LABELS = 5  # fewer may be separate outcomes, each with moments of its own
_MIN_FRACTION_SHORT = 0.9  # of the moments, which sets a shortlist apart from a table with a few gaps


def find_shortlists(rows: pl.DataFrame) -> list[str]:
    """Return the models that leave some of their own labels out of nearly every moment."""
    if rows["label"].n_unique() < _MIN_LABELS:
        return []
    # A run's unseen codes have rows only where they are true, with a score of 0.
    own = rows.filter((pl.col("score") != 0).any().over("model", "label"))
    moments = own.with_columns(labels=pl.col("label").n_unique().over("model")).group_by(*_OWN_MOMENT, "labels").len()
    is_short = (pl.col("len") < pl.col("labels")) & (pl.col("labels") >= _MIN_LABELS)
    models = moments.group_by("model").agg(short=is_short.mean()).filter(pl.col("short") >= _MIN_FRACTION_SHORT)
    return sorted(models["model"])


def omitted_predictions(rows: pl.DataFrame, models: list[str], outcomes: pl.DataFrame | None) -> pl.DataFrame:
    """Return a row with the lowest score for each label that these models left out, where its outcome can be known.

    That is from the other models' rows, or later from a table of undated `outcomes`.
    """
    if not models or (outcomes is not None and ("outcome_time" in outcomes.columns or "label" not in outcomes.columns)):
        return rows.clear()
    listed = rows.filter(pl.col("model").is_in(models))
    moments = _moments(listed.drop_nulls("score"))
    if outcomes is None:
        known = rows.drop_nulls("outcome").select(*_LABELLED_MOMENT, "outcome").unique(_LABELLED_MOMENT)
        every = moments.join(known, on=_LABELLED_MOMENT[:-1], nulls_equal=True)
    else:
        labels = rows["label"].unique()
        # Where no model shows its whole set of labels, any true label may have been missed.
        if rows["model"].n_unique() == len(models) and outcomes["label"].is_in(labels.implode()).any():
            labels = pl.concat([labels, outcomes["label"].drop_nulls()]).unique()
        every = moments.join(labels.to_frame(), how="cross")
        keys = [name for name in ("subject_id", "stay_id") if name in outcomes.columns and rows[name].count()]
        every = every.join(outcomes, on=keys + ["label"] * ("outcome" in outcomes.columns), how="semi")
    omitted = every.join(listed, on=[*_OWN_MOMENT, "label"], how="anti", nulls_equal=True)
    # Such as the column of a subgroup, if that is the label itself.
    copies = [name for name, kind in rows.schema.items() if kind == pl.String and rows[name].equals(rows["label"])]
    omitted = omitted.with_columns(pl.col("label").alias(name) for name in copies)
    return pl.concat([rows.clear(), omitted], how="diagonal").sort(*_OWN_MOMENT, "label")


def _moments(listed: pl.DataFrame) -> pl.DataFrame:
    """Return a row per moment, with all that its labels share and the prediction for a label that is left out."""
    shared = pl.exclude(*_OWN_MOMENT, *_OF_ONE_LABEL)
    moments = listed.group_by(_OWN_MOMENT).agg(
        shared.first(), pl.col("score", "probability").min(), flag=pl.when(pl.col("flag").count() > 0).then(False)
    )
    lowest = pl.col("score", "probability").min().over("model")
    return moments.with_columns(pl.when(lowest < 0).then(lowest - 1).otherwise(0.0).name.keep())


def shortlist_notices(models: list[str], omitted: pl.DataFrame) -> Iterator[str]:
    """Say what became of the labels that each of these models left out."""
    completed = set(omitted["model"].unique())
    for model in models:
        handling = (
            "The others get the lowest score, so a true one is a miss."
            if model in completed
            else "Nothing says which of the others were true. If they were left out for their low scores, its recall, "
            "F1 and mean average precision are too high: give every true label with --outcomes."
        )
        yield f"The model '{model}' lists only some of its labels for each moment. {handling}"
