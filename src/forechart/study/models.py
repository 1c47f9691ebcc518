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

    family: str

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

    inputs: Annotated[tuple[Input, ...], OneOrMore] = Field(("events", "notes"), min_length=1)
    text: Annotated[tuple[Text, ...], OneOrMore] = Field(("terms", "vectors"), min_length=1)
    event_kinds: Annotated[tuple[EventKind, ...], OneOrMore] | None = None
    lookback: Duration = "24h"
    seeds: int = Field(1, ge=1, le=20)

    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    encoder_revision: str | None = None
    chunk_tokens: int | None = Field(None, ge=8)
    text_pooling: Literal["mean", "first", "last"] | None = None
    text_prompt: str | None = None
    precision: Literal["float32", "bfloat16", "int8"] | None = None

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

    max_moments: int | None = Field(None, ge=100)
    windows: tuple[Duration, ...] | None = None
    top_share: float = Field(0.05, gt=0, le=1)
    min_codes: PositiveInt = 50
    note_dimensions: PositiveInt | Literal["all"] | None = None
