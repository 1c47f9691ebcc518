"""A trained MIHST's `mihst.json`: all that is needed to build its network and sequences again."""

import numpy as np
from pydantic import BaseModel

from forechart.features.sequences import Sequencer
from forechart.features.vocabulary import Vocabulary
from forechart.models.mihst.network.mihst import NetworkConfig
from forechart.notes.config import EncoderConfig
from forechart.notes.vectors import NoteVectors
from forechart.study.section import duration


class MihstConfig(BaseModel, frozen=True):
    shape: NetworkConfig
    vocabulary: Vocabulary
    lookback: str
    pooling: bool
    tp_berta_heads: int | None
    encoder: EncoderConfig | None
    fine_tuned: bool


def frozen_sequencer(config: MihstConfig, vectors: NoteVectors | None) -> Sequencer:
    return Sequencer(
        config.vocabulary,
        duration(config.lookback),
        config.pooling,
        (lambda texts: [note.vectors for note in vectors(texts)]) if vectors else None,
        np.empty((0, config.shape.text_width), np.float16),
    )
