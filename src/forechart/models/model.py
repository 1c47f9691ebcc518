"""A trained model and its folder. Evaluation, `predict`, `explain` and the service all score through it."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from forechart.errors import InputError
from forechart.models.calibration import Calibration
from forechart.models.estimator import Scorer, scored
from forechart.models.frequency import FrequencyEstimator
from forechart.storage import file_fingerprint, fingerprint, read_json, replacing
from forechart.tasks.screening.rules import ChartRules
from forechart.timeline import Timeline
from forechart.timeline.schema import MOMENTS, conform, years_between

FORMAT = 1
Family = Literal["mihst", "haim", "frequency"]

PREDICTIONS = pl.Schema(
    {
        "model": pl.String(),
        **MOMENTS,
        "label": pl.String(),
        "score": pl.Float64(),
        "probability": pl.Float64(),
    }
)
_ROWS_PER_BATCH = 2_000_000


class Card(BaseModel, frozen=True):
    """What a model predicts and how it reads data. It names no subject and no path to any data."""

    format: int = FORMAT
    version: str
    name: str
    family: Family
    task: Literal["stay_codes", "labels", "screening"]
    labels: list[str]
    descriptions: dict[str, str]
    stay_types: list[str]  # where its training moments named stays
    inputs: list[str]
    data: dict[str, Any]
    synthetic: bool
    cohort: str  # a fingerprint
    calibration: Calibration = Calibration()
    score_deciles: list[float] = []  # in tuning, to measure drift against
    score_shares: list[float] = []  # between those; ties make them uneven
    files: dict[str, str] = {}

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.files, self.calibration.model_dump())


@dataclass(frozen=True)
class Model:
    card: Card
    scorer: Scorer
    rules: ChartRules | None = None

    def predict(self, timeline: Timeline, moments: pl.DataFrame) -> pl.DataFrame:
        """A row for each moment and label, in the moments' order."""
        prepared = self.prepare(timeline, None, moments["subject_id"].unique())
        return self.collect(self.batches(prepared, moments))

    def collect(self, batches: Iterator[pl.DataFrame]) -> pl.DataFrame:
        if not (parts := list(batches)):
            return pl.DataFrame(schema=self.columns)
        return pl.concat(parts).sort("row", "column").drop("row", "column")

    @property
    def columns(self) -> pl.Schema:
        return pl.Schema({**PREDICTIONS, **({"description": pl.String()} if self.card.descriptions else {})})

    def prepare(self, timeline: Timeline, folder: Path | None, subjects: pl.Series | None = None) -> Timeline:
        return self.rules.apply(timeline, folder, subjects) if self.rules else timeline

    def batches(self, prepared: Timeline, moments: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Predictions in bounded pieces, each with its moment's `row` and its label's `column`."""
        moments = conform(moments, MOMENTS).with_columns(pl.col("cutoff").fill_null("all"))
        labels = pl.DataFrame({"label": self.card.labels}).with_row_index("column")
        labels = labels.with_columns(
            description=pl.col("label").replace_strict(self.card.descriptions, default=None, return_dtype=pl.String)
        )
        covered = self.covers(prepared, moments).to_numpy()
        step = max(1, _ROWS_PER_BATCH // labels.height)
        for rows, scores in scored(self.scorer, prepared, moments):
            for first in range(0, len(rows), step):
                own = np.repeat(rows[first : first + step], labels.height).astype(np.uint32)
                flat = np.where(covered[own], scores[first : first + step].ravel(), np.nan).astype(np.float64)
                batch = moments[own].hstack(labels[np.arange(len(own)) % labels.height])
                batch = batch.with_columns(
                    model=pl.lit(self.card.name),
                    row=own,
                    score=flat,
                    probability=self.card.calibration(flat),
                )
                yield batch.with_columns(pl.col("score", "probability").fill_nan(None)).select(
                    *self.columns, "row", "column"
                )

    def covers(self, timeline: Timeline, moments: pl.DataFrame) -> pl.Series:
        """A screening model abstains outside the population that it was trained on."""
        if self.rules is None:
            return pl.repeat(True, moments.height, eager=True)
        condition = self.rules.condition
        people = moments.join(timeline.subjects, on="subject_id", how="left", maintain_order="left")
        age = years_between(pl.col("birth_date"), pl.col("prediction_time"))
        covered = age.is_between(condition.min_age or 0, condition.max_age or 1000)
        if condition.sexes:
            covered &= pl.col("sex").is_in(condition.sexes)
        return people.select(covered.fill_null(False)).to_series()

    def save(self, path: str | PathLike[str]) -> None:
        path = Path(path)
        if path.exists() and not (path / "model.json").is_file() and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} holds something other than a model.", "Choose a new folder.")
        with replacing(path) as folder:
            folder.mkdir()
            self.scorer.save(folder)
            if self.rules:
                (folder / "rules.json").write_text(self.rules.model_dump_json(), encoding="utf-8")
            files = {
                file.relative_to(folder).as_posix(): file_fingerprint(file)
                for file in sorted(folder.rglob("*"))
                if file.is_file()
            }
            card = self.card.model_copy(update={"files": files})
            (folder / "model.json").write_text(card.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str], *, encoder: str | None = None, cache: Path | None = None) -> Self:
        """`encoder` says where the text encoder now lies, and `cache` is a folder to keep note vectors in."""
        folder = Path(path)
        card = read_card(folder)
        # A model without its redaction rules would still score, so every file is checked.
        for name, expected in card.files.items():
            if not (folder / name).is_file() or file_fingerprint(folder / name) != expected:
                raise InputError(f"{folder / name} is missing or has changed.", "Copy the whole model folder again.")
        scorer: Scorer
        if card.family == "mihst":
            from forechart.models.mihst.estimator import MihstEstimator

            scorer = MihstEstimator.load(folder, encoder, cache)
        elif card.family == "haim":
            from forechart.models.haim.estimator import HaimEstimator

            scorer = HaimEstimator.load(folder, encoder, cache)
        else:
            scorer = FrequencyEstimator.load(folder)
        rules = (
            ChartRules.model_validate_json((folder / "rules.json").read_bytes()) if card.task == "screening" else None
        )
        return cls(card, scorer, rules)


def read_card(folder: Path) -> Card:
    if not (folder / "model.json").is_file():
        raise InputError(f"{folder} is not a model folder.", "Give a folder like RUN/models/NAME.")
    try:
        stored = read_json(folder / "model.json")
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder} is in format {stored['format']}, and this forechart reads up to {FORMAT}.",
                "Upgrade forechart.",
            )
        return Card.model_validate(stored)
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / 'model.json'} is damaged.", "Copy the whole model folder again.") from None
