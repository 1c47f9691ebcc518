"""Convert the predictions of one label to the schema that meds-evaluation reads."""

from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.models.card import ModelCard
from forechart.reading import ColumnSpec, Conventions, read_rows

_DEFAULT_THRESHOLD = 0.5  # for a model that has none


def as_meds_predictions(
    card: ModelCard, predictions: pl.DataFrame, moments: Path | None, conventions: Conventions
) -> pl.DataFrame:
    """Return predictions in the MEDS schema, without the moments that got no score.

    `boolean_value` is copied from the table of moments, where that is a label table.
    """
    if len(card.labels) > 1:
        raise InputError("The MEDS schema holds one outcome, and this model has several labels.", "Leave out --schema.")
    ids = predictions["subject_id"].cast(pl.Int64, strict=False)
    if not ids.cast(pl.String).equals(predictions["subject_id"]):
        raise InputError(
            "MEDS needs subject ids that are plain whole numbers.",
            "Predict on the folder that `forechart export` writes.",
        )
    outcomes = _outcome_column(moments, conventions) if moments else {}
    threshold = _DEFAULT_THRESHOLD if card.calibration.threshold is None else card.calibration.threshold
    return predictions.select(
        ids,
        "prediction_time",
        **outcomes,
        predicted_boolean_value=pl.col("probability") >= threshold,
        predicted_boolean_probability=pl.col("probability").cast(pl.Float32),
    ).drop_nulls("predicted_boolean_probability")


def _outcome_column(moments: Path, conventions: Conventions) -> dict[str, pl.Series]:
    """Read `boolean_value` from a table of moments, and return it by name, or nothing if the table lacks it."""
    batches = list(read_rows(moments, ColumnSpec(["subject_id"], ["boolean_value"]), conventions, "outcomes"))
    if not batches or not batches[0].has("boolean_value"):
        return {}
    return {"boolean_value": pl.concat([rows.booleans("boolean_value") for rows in batches])}
