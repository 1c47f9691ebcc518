"""What the [models.NAME] sections share. A setting left at None is chosen from the data by a stated rule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from forechart.study.section import Duration, OneOrMore, Section
from forechart.study.table_sections import EventKind

Input = Literal["events", "notes", "demographics"]
Text = Literal["terms", "vectors"]

ENSEMBLE_FAMILY = "ensemble"
DEFAULT_MODELS: dict[str, dict[str, Any]] = {
    "linear": {"family": "haim", "learner": "logistic", "text": ["terms"]},
    "trees": {"family": "haim"},
    "mihst": {"family": "mihst"},
    "ensemble": {"family": ENSEMBLE_FAMILY},
}


class ModelSection(Section):
    """The base of every [models.NAME] section."""

    family: str = Field(description="The model's family, which decides the section's other keys.")

    @classmethod
    def estimator_class(cls) -> type[Any]:
        """Return the family's `Estimator`, which is constructed from these settings."""
        raise TypeError(f"{cls.__name__} belongs to no model family.")

    def members(self, sections: Mapping[str, "ModelSection"]) -> tuple[str, ...]:
        """Name the study's sections that this one is built from, or raise a ValueError if it cannot be."""
        return ()


class ModelSettings(ModelSection):
    """What the families that learn from charts share: the inputs, and how notes are read."""

    reads_sequences: ClassVar[bool] = False  # if so, `lookback` bounds its events as well as its notes

    inputs: Annotated[tuple[Input, ...], OneOrMore] = Field(
        ("events", "notes"),
        min_length=1,
        description="The parts of the chart that the model reads. The demographics are age, sex, race and ethnicity.",
    )
    text: Annotated[tuple[Text, ...], OneOrMore] = Field(
        ("terms", "vectors"),
        min_length=1,
        description='How the model reads notes. With `"terms"` it reads their words and phrases, and with `"vectors"` '
        "it reads the text encoder's vectors.",
    )
    event_kinds: Annotated[tuple[EventKind, ...], OneOrMore] | None = Field(
        None, description='The kinds of event that the model reads. By default, it reads every kind except `"address"`.'
    )
    lookback: Duration = Field(
        "24h",
        description="How long before the start of a stay the events and notes of that stay begin. The default takes "
        "in the emergency visit that led to an admission.",
    )
    seeds: int = Field(
        1,
        ge=1,
        le=20,
        description="How many times the model is trained, each time with another seed. The repeats are saved as "
        "`NAME`, `NAME-seed2` and so on, and the report gives their mean and standard deviation.",
    )

    encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="The text encoder, as a Hugging Face id or a folder. An encoder in a folder is copied into the "
        "model's folder unless it is too large, and needs no network.",
    )
    encoder_revision: str | None = Field(
        None,
        description="The Hugging Face revision of the encoder. By default, the latest is used. The model records the "
        "commit that it used.",
    )
    chunk_tokens: int | None = Field(
        None,
        ge=8,
        description="The most tokens in one chunk of a note. The default is 24 for a frozen encoder and 512 for a "
        "fine-tuned one. If an encoder's context is longer than 512 tokens, HAIM uses the whole context, up to 4,096 "
        "tokens.",
    )
    text_pooling: Literal["mean", "first", "last"] | None = Field(
        None,
        description="How the vectors of a chunk's tokens become one vector: their mean, the first token's or the last "
        "token's. By default, the encoder's own pooling is used, or the mean if it declares none.",
    )
    text_prompt: str | None = Field(
        None,
        description='The text that is put before each chunk, such as `"query: "`. By default, the encoder\'s own '
        'prompt is used. Give `""` for no prompt.',
    )
    precision: Literal["float32", "bfloat16", "int8"] | None = Field(
        None,
        description='The number format in which a frozen encoder runs. The default is `"int8"` on a CPU if that gives '
        'nearly the same vectors, and otherwise `"float32"`.',
    )

    @field_validator("encoder")
    @classmethod
    def _folder_beside_the_study(cls, encoder: str, info: ValidationInfo) -> str:
        folder = (info.context or {}).get("folder", Path()) / Path(encoder).expanduser()
        return str(folder.resolve()) if folder.is_dir() else encoder

    def reads_notes_as(self, text: Text) -> bool:
        return "notes" in self.inputs and text in self.text

    @property
    def local_encoder(self) -> str | None:
        """The text encoder's folder, unless it comes from the hub or the model needs none."""
        return self.encoder if self.reads_notes_as("vectors") and Path(self.encoder).is_dir() else None

    def weight_folders(self) -> list[Path]:
        """List the folders of pretrained weights, so that a change to them trains the model again."""
        return [Path(self.local_encoder)] if self.local_encoder else []


class TabularSettings(ModelSettings):
    """The settings of HAIM's features, which a scikit-learn classifier gets too."""

    max_moments: int | None = Field(
        None,
        ge=100,
        description="The most training moments that the final fit uses. By default, the limit follows from the number "
        "of stays or subjects and the number of features.",
    )
    windows: tuple[Duration, ...] | None = Field(
        None,
        description="The recent windows over which statistics are computed, in addition to the whole history, such as "
        '`["30d", "1y"]`. By default, the windows are chosen from the typical length of a stay or a record.',
    )
    top_share: float = Field(
        0.05,
        gt=0,
        le=1,
        description="The fraction of each kind's codes, such as diagnoses or medications, that become features. The "
        "commonest codes are kept, up to 500 per kind.",
    )
    min_codes: PositiveInt = Field(
        50, description="How many codes of each kind become features even if `top_share` would keep fewer."
    )
    note_dimensions: PositiveInt | Literal["all"] | None = Field(
        None,
        description='The number of principal components to which each note type\'s vector is reduced, or `"all"` for '
        "no reduction. By default, 64 are kept if the model reads terms or its feature matrix is large, and otherwise "
        "all are kept.",
    )
