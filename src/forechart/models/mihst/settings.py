"""The settings of `family = "mihst"`. A setting left at None is chosen from the data by a stated rule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from forechart.study.models import ModelSettings
from forechart.study.section import Section, StudyPath, as_list

Rate = Annotated[float, Field(ge=0, lt=1)]

# The network and its training as published. The choice of events is the study's.
PAPER: dict[str, Any] = {
    "text": ["vectors"],
    "encoder": "pminervini/RoBERTa-base-PM-M3-Voc-hf",
    "fine_tune": True,
    "text_pooling": "first",
    "chunk_tokens": 512,
    "max_chunks": 16,
    "lab_encoder": "tp-berta",
    "heads": 1,
    "label_heads": 1,
    "feed_forward": 2048,
    "norm": "post",
    "time_embedding": False,
    "label_bias": False,
    "event_dropout": 0,
    "loss_weights": "last",
    "early_moments": False,
    "learning_rate": 5e-5,
    "weight_decay": 0,
    "schedule": "three_phase",
    "epochs": 20,
    "stays_per_update": 16,
    "stop_on": "last_f1",
    "patience": 3,
    "average_weights": False,
}


class LabSelection(Section):
    stays: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    retry_below_f1: tuple[float, float] = (30, 20)
    top_variables: PositiveInt = 10
    codes_to_carry: PositiveInt | None = None
    codes_to_keep: PositiveInt | None = None
    hard_codes_to_keep: PositiveInt | None = None


class MihstSettings(ModelSettings):
    reads_sequences = True

    family: Literal["mihst"]
    preset: Literal["paper"] | None = None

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
    epochs: PositiveInt | None = None
    patience: PositiveInt | None = None
    stop_on: Literal["loss", "last_f1"] = "loss"
    stays_per_update: PositiveInt | None = None
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "three_phase"] = "cosine"
    average_weights: bool = True

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or given.get("preset") != "paper":
            return given
        has_terms_alone = as_list(given.get("text")) in (["terms"], ("terms",))
        return {**PAPER, **({"fine_tune": False} if has_terms_alone else {}), **given}

    @model_validator(mode="after")
    def _fine_tuning_needs_an_encoder(self) -> Self:
        if self.fine_tune and "vectors" not in self.text:
            raise ValueError(
                'terms alone have no encoder to fine-tune. Add "vectors" to text, or set fine_tune = false.'
            )
        return self

    @model_validator(mode="after")
    def _checkpoint_needs_its_encoder(self) -> Self:
        if self.lab_checkpoint and self.lab_encoder == "curve":
            raise ValueError('lab_checkpoint is for lab_encoder = "tp-berta".')
        return self

    @classmethod
    def estimator_class(cls) -> type[Any]:
        from forechart.models.mihst.estimator import MihstEstimator  # imports torch

        return MihstEstimator

    def weight_folders(self) -> list[Path]:
        return [*super().weight_folders(), *([self.lab_checkpoint] if self.lab_checkpoint else [])]
