"""Convert the predictions of one label to the schema that meds-evaluation reads."""

import polars as pl

from forechart.errors import InputError
from forechart.models.card import ModelCard

OUTCOME = "boolean_value"
_DEFAULT_THRESHOLD = 0.5  # for a model that has none


def as_meds_predictions(card: ModelCard, predictions: pl.DataFrame) -> pl.DataFrame:
    """Return predictions of one label in the MEDS schema, with any outcomes, and without the unscored moments."""
    scored = predictions.drop_nulls("probability")
    ids = scored["subject_id"].cast(pl.Int64, strict=False)
    if not ids.cast(pl.String).equals(scored["subject_id"]):
        raise InputError(
            "MEDS needs subject ids that are plain whole numbers.",
            "Predict on the folder that `forechart export` writes.",
        )
    threshold = _DEFAULT_THRESHOLD if card.calibration.threshold is None else card.calibration.threshold
    return scored.select(
        ids,
        "prediction_time",
        *([OUTCOME] if OUTCOME in scored.columns else []),
        predicted_boolean_value=pl.col("probability") >= threshold,
        predicted_boolean_probability=pl.col("probability").cast(pl.Float32),
    )
