"""How note vectors are made."""

from typing import Literal, Self

from pydantic import BaseModel


class EncoderConfig(BaseModel, frozen=True):
    """How vectors were made. A model stores it, so that it is never given vectors of another make."""

    source: str
    revision: str | None = None
    weights: str | None = None  # a fingerprint
    chunk_tokens: int | None = None
    pooling: Literal["mean", "first", "last"] = "mean"
    precision: Literal["float32", "bfloat16", "int8"] | None = None  # left open, the encoder chooses

    def moved_to(self, source: str | None) -> Self:
        """The same weights, found in another place."""
        return self.model_copy(update={"source": source, "revision": None}) if source else self
