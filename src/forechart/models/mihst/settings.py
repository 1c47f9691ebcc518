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
    stays: tuple[PositiveInt, PositiveInt, PositiveInt] | None = Field(
        None,
        description="In each of the three rounds, a lab is a candidate if more than this many training stays measure "
        "it. By default, the paper's 5,000, 2,000 and 500 are scaled down for a smaller cohort.",
    )
    retry_below_f1: tuple[float, float] = Field(
        (30, 20),
        description="A label is fitted again in the second and the third round if its F1, in percent, is still below "
        "these values. A label that ends below the first value counts as hard.",
    )
    top_variables: PositiveInt = Field(
        10, description="How many of the largest coefficients in each label's regression count as important."
    )
    codes_to_carry: PositiveInt | None = Field(
        None,
        description="A lab is kept if it is important to this many labels after the first round. By default, the "
        "paper's 20 of 50 is scaled to the number of labels.",
    )
    codes_to_keep: PositiveInt | None = Field(
        None,
        description="A lab is kept if it is important to this many labels after the last round. By default, the "
        "paper's 10 of 50 is scaled to the number of labels.",
    )
    hard_codes_to_keep: PositiveInt | None = Field(
        None,
        description="A lab is kept if it is important to this many hard labels. By default, the paper's 5 of 50 is "
        "scaled to the number of labels.",
    )


class MihstSettings(ModelSettings):
    reads_sequences = True

    family: Literal["mihst"] = Field(
        description="Trains a causal transformer on the sequence of a chart's notes and events."
    )
    preset: Literal["paper"] | None = Field(
        None,
        description='With `"paper"`, the model starts from the published network and training settings. Any other key '
        "in the section overrides the preset.",
    )

    labs: Literal["all", "select", "paper"] | tuple[str, ...] = Field(
        "all",
        description='The labs that the model reads. `"select"` runs the paper\'s selection procedure, and `"paper"` '
        "takes the 22 labs that the paper chose. You may also list names or codes.",
    )
    lab_selection: LabSelection = Field(
        LabSelection(), description='The thresholds of the selection procedure, for `labs = "select"`.'
    )
    lab_encoder: Literal["curve", "tp-berta"] | None = Field(
        None,
        description='How a measured value becomes a vector. `"curve"` learns a piecewise linear path for each '
        'measurement, and `"tp-berta"` is the paper\'s encoder. The default is `"tp-berta"` if `lab_checkpoint` is '
        'set, and otherwise `"curve"`.',
    )
    lab_checkpoint: StudyPath | None = Field(None, description="The folder of TP-BERTa's published weights.")
    pooling: bool = Field(
        True, description="Whether the events that share a timestamp are pooled into one position of the sequence."
    )
    time_embedding: bool = Field(
        True, description="Whether each position is given an embedding of the time since admission."
    )
    describe_labels: bool = Field(
        True, description="Whether each label's attention query is initialised from the description of its code."
    )
    label_bias: bool = Field(
        True, description="Whether each label's bias is initialised from its frequency in training."
    )

    fine_tune: bool | None = Field(
        None,
        description="Whether the text encoder is trained too. By default, it is trained on a GPU and frozen on a CPU. "
        "A model that reads only terms has no encoder to train.",
    )
    max_chunks: PositiveInt | None = Field(
        None,
        description="The most chunks of notes in one attention window, which the paper calls N_max. By default, a "
        "window holds as many chunks as make 8,192 tokens.",
    )
    gradient_checkpointing: bool = Field(
        False,
        description="Whether fine-tuning recomputes the encoder's activations, which takes less memory and more time.",
    )

    width: PositiveInt | None = Field(
        None,
        description="The width of the network's vectors. By default, it is the text encoder's width or, for a model "
        "with no notes, follows from the number of distinct codes.",
    )
    layers: int = Field(1, ge=1, le=24, description="The number of transformer layers.")
    heads: PositiveInt | None = Field(
        None,
        description="The number of attention heads in the transformer, which must divide the width. By default, it "
        "follows from the width and the data.",
    )
    label_heads: PositiveInt | None = Field(
        None,
        description="The number of heads in the label-wise attention, which must divide the width. By default, it "
        "follows from the inputs and the number of labels.",
    )
    feed_forward: PositiveInt | None = Field(
        None,
        description="The width of the transformer's feed-forward layer. By default, it equals the network's width, or "
        "is 128 for a small cohort whose charts are mostly events.",
    )
    norm: Literal["pre", "post"] = Field(
        "pre",
        description='Whether layer normalisation comes before or after each part of a transformer layer. `"post"` is '
        "the paper's layer, with its random initialisation.",
    )
    dropout: Rate = Field(0.1, description="The network's dropout rate.")
    event_dropout: Rate = Field(0.1, description="The fraction of events that are left out at random in training.")

    loss_weights: Literal["last", "equal", "first", "none"] | dict[str, NonNegativeFloat] = Field(
        "last",
        description='How the loss weighs the cutoffs. `"last"` and `"first"` give that cutoff a weight of 0.6 and '
        'divide the rest evenly, `"equal"` weighs all cutoffs alike, and `"none"` trains on the last cutoff alone. '
        "You may also give your own weights, such as `{ 2d = 1, end = 3 }`.",
    )
    early_moments: bool = Field(
        True,
        description="Whether a forecast of stay codes is trained at moments throughout each open stay. With `false`, "
        "the model is trained at the cutoffs alone, as in the paper, and will misread a stay that is still open.",
    )
    epochs: PositiveInt | None = Field(
        None,
        description="The most epochs to train for. The default is enough for 1,000 updates, but at least 20 and at "
        "most 60.",
    )
    patience: PositiveInt | None = Field(
        None,
        description="How many epochs may follow the best one before training stops early. The default is 5, or 2 once "
        "the tuning loss is clearly rising.",
    )
    stop_on: Literal["loss", "last_f1"] = Field(
        "loss",
        description="The measure on the tuning split that early stopping watches: the loss, or the micro-F1 at the "
        "last cutoff.",
    )
    stays_per_update: PositiveInt | None = Field(
        None,
        description="The batch size, in stays. Gradients accumulate over as many passes as memory requires. The "
        "default is a hundredth of the training stays, but at least 4 and at most 16.",
    )
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="One learning rate for the whole network, except that the text encoder's rate is at most 5e-5. By "
        "default, each group of parameters has a rate of its own.",
    )
    weight_decay: NonNegativeFloat = Field(0.01, description="The weight decay of the AdamW optimiser.")
    schedule: Literal["cosine", "three_phase"] = Field(
        "cosine",
        description='The learning rate schedule. `"cosine"` is a warm-up and then a cosine decay, and `"three_phase"` '
        "is the paper's one-cycle schedule.",
    )
    average_weights: bool = Field(
        True,
        description="Whether the model keeps an exponential moving average (EMA) of its weights in training, and "
        "predicts with that average.",
    )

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
