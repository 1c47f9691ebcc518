"""The settings that decide how note vectors are computed."""

from typing import Literal, Self

from pydantic import BaseModel


class EncoderConfig(BaseModel, frozen=True):
    """Identifies a text encoder and how it is run.

    A model stores this, so that it is never given vectors that were computed in another way.
    """

    source: str  # a Hugging Face model name, or a folder
    revision: str | None = None
    weights: str | None = None  # a fingerprint of the weights and the vocabulary
    chunk_tokens: int | None = None
    pooling: Literal["mean", "first", "last"] = "mean"
    precision: Literal["float32", "bfloat16", "int8"] | None = None  # if None, it is chosen when the encoder loads

    def with_source(self, source: str | None) -> Self:
        """Return a config that loads the same weights from another source, or this config if `source` is None."""
        return self.model_copy(update={"source": source, "revision": None}) if source else self
