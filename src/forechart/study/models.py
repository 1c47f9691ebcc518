"""The [models.NAME] sections. A setting left at None is chosen from the data by a stated rule."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from forechart.study.data import EventKind
from forechart.study.section import Duration, OneOrMore, Section, StudyPath

Input = Literal["events", "notes", "demographics"]
Learner = Literal["xgboost", "logistic", "tree", "forest"]
Rate = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Section):
    inputs: Annotated[tuple[Input, ...], OneOrMore] = Field(("events", "notes"), min_length=1)
    event_kinds: Annotated[tuple[EventKind, ...], OneOrMore] | None = None
    lookback: Duration = "24h"
    seeds: int = Field(1, ge=1, le=20)

    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    encoder_revision: str | None = None
    chunk_tokens: int | None = Field(None, ge=8)
    text_pooling: Literal["mean", "first", "last"] = "mean"
    precision: Literal["float32", "bfloat16", "int8"] | None = None

    @field_validator("encoder")
    @classmethod
    def _folder_beside_the_study(cls, encoder: str, info: ValidationInfo) -> str:
        folder = (info.context or {}).get("folder", Path()) / Path(encoder).expanduser()
        return str(folder.resolve()) if folder.is_dir() else encoder


class LabSelection(Section):
    stays: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    retry_below_f1: tuple[float, float] = (30, 20)
    top_variables: PositiveInt = 10
    codes_to_carry: PositiveInt | None = None
    codes_to_keep: PositiveInt | None = None
    hard_codes_to_keep: PositiveInt | None = None


class MihstSettings(ModelSettings):
    family: Literal["mihst"]

    labs: Literal["all", "select", "paper"] | tuple[str, ...] = "all"
    lab_selection: LabSelection = LabSelection()
    lab_encoder: Literal["curve", "tp-berta"] | None = None
    lab_checkpoint: StudyPath | None = None
    pooling: bool = True
    time_embedding: bool = True
    describe_labels: bool = True
    label_bias: bool = True

    fine_tune: bool | None = None
    max_chunks: PositiveInt | None = None
    gradient_checkpointing: bool = False

    width: PositiveInt | None = None
    layers: int = Field(1, ge=1, le=24)
    heads: PositiveInt | None = None
    label_heads: PositiveInt | None = None
    feed_forward: PositiveInt | None = None
    norm: Literal["pre", "post"] = "pre"
    dropout: Rate = 0.1
    event_dropout: Rate = 0.1

    loss_weights: Literal["last", "equal", "first", "none"] | dict[str, NonNegativeFloat] = "last"
    early_moments: bool = True
    epochs: PositiveInt = 20
    patience: PositiveInt = 5
    stop_on: Literal["loss", "last_f1"] = "loss"
    stays_per_update: PositiveInt = 16
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "three_phase"] = "cosine"
    average_weights: bool = True

    @model_validator(mode="after")
    def _checkpoint_needs_its_encoder(self) -> Self:
        if self.lab_checkpoint and self.lab_encoder == "curve":
            raise ValueError('lab_checkpoint is for lab_encoder = "tp-berta".')
        return self


class HaimSettings(ModelSettings):
    family: Literal["haim"]

    learner: Learner = "xgboost"
    search: Literal["default", "haim", "none"] | dict[str, Annotated[tuple[float, ...], OneOrMore]] = "default"
    folds: int = Field(5, ge=2, le=20)
    search_moments: int = Field(20_000, ge=100)
    max_moments: int | None = Field(None, ge=100)
    windows: tuple[Duration, ...] | None = None
    top_share: float = Field(0.05, gt=0, le=1)
    min_codes: PositiveInt = 50
    note_dimensions: PositiveInt | Literal["all"] | None = None


AnyModelSettings = Annotated[MihstSettings | HaimSettings, Field(discriminator="family")]
