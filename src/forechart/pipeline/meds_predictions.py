"""Predictions of one outcome in the schema that meds-evaluation reads."""

from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.models.card import ModelCard
from forechart.reading import ColumnSpec, Conventions, read_rows


def as_meds_predictions(
    card: ModelCard, predictions: pl.DataFrame, moments: Path | None, conventions: Conventions
) -> pl.DataFrame:
    """`boolean_value` is copied from the table of moments, where that is a label table."""
    if len(card.labels) > 1:
        raise InputError("The MEDS schema holds one outcome, and this model has several labels.", "Leave out --schema.")
    ids = predictions["subject_id"].cast(pl.Int64, strict=False)
    if not ids.cast(pl.String).equals(predictions["subject_id"]):
        raise InputError(
            "MEDS needs subject ids that are plain whole numbers.",
            "Predict on the folder that `forechart export` writes.",
        )
    batches = (
        list(read_rows(moments, ColumnSpec(["subject_id"], ["boolean_value"]), conventions, "outcomes"))
        if moments
        else []
    )
    outcomes = (
        {"boolean_value": pl.concat([rows.booleans("boolean_value") for rows in batches])}
        if batches and batches[0].has("boolean_value")
        else {}
    )
    threshold = 0.5 if card.calibration.threshold is None else card.calibration.threshold
    return predictions.select(
        ids,
        "prediction_time",
        **outcomes,
        predicted_boolean_value=pl.col("probability") >= threshold,
        predicted_boolean_probability=pl.col("probability").cast(pl.Float32),
    ).drop_nulls("predicted_boolean_probability")
