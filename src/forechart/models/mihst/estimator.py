"""A trained MIHST: scoring, explaining, saving and loading."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from forechart.features.sequences import Sequence, Sequencer
from forechart.features.signals import IS_NOTE, Signal
from forechart.features.vocabulary import Vocabulary
from forechart.models.estimator import EVIDENCE, Block
from forechart.models.mihst.batching import by_size, collate
from forechart.models.mihst.evidence import position_evidence
from forechart.models.mihst.network.lab_encoders import CurveEncoder, TpBertaEncoder
from forechart.models.mihst.network.mihst import Batch, Network, NetworkConfig
from forechart.notes.config import EncoderConfig
from forechart.notes.vectors import NoteVectors
from forechart.study.section import duration
from forechart.timeline import Charts
from forechart.timeline.schema import conform

_POSITIONS_PER_PASS = 4096
_SEQUENCES_AT_ONCE = 256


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


class MihstEstimator:
    def __init__(self, config: MihstConfig, network: Network, vectors: NoteVectors | None) -> None:
        self.config, self.vectors = config, vectors
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # In double precision, a stay's length and its company move a score by no more than 1e-12.
        self.network = network.to("cpu").to(self.device, torch.float64).eval().requires_grad_(False)
        self.sequences = frozen_sequencer(config, vectors)

    @property
    def reads(self) -> pl.Expr:
        codes = pl.col("code").is_in([signal.code for signal in self.config.vocabulary.signals])
        return codes | IS_NOTE if self.vectors else codes

    @property
    def signals(self) -> list[Signal]:
        return self.config.vocabulary.signals

    def batch(self, sequences: list[Sequence]) -> Batch:
        return collate(sequences, self.config.shape.max_chunks, self.device, torch.float64)

    def score(self, charts: Charts) -> Iterator[Block]:
        sequences = self.sequences(charts)
        while some := list(itertools.islice(sequences, _SEQUENCES_AT_ONCE)):
            for group in by_size(some, _POSITIONS_PER_PASS):
                scores = self.network(self.batch(group)).sigmoid().float().cpu().numpy()
                yield np.concatenate([sequence.rows for sequence in group]), scores

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        parts = [pl.DataFrame(schema=EVIDENCE)]
        for sequence in self.sequences(charts):
            batch = self.batch([sequence])
            hidden, clock = self.network.contextualise(batch), self.network.clock(batch)
            scores, values, constant = self.network.label_attention.terms(hidden, clock, torch.tensor(labels))
            described = position_evidence(sequence, charts.events, self.config.vocabulary, self.vectors)
            for row, last in zip(sequence.rows, sequence.moment_position, strict=True):
                weights = scores[0, ..., : last + 1].softmax(-1)
                shares = (weights * values[0, ..., : last + 1]).sum(1)  # labels, positions
                shares[:, 0] += constant
                parts += [
                    described[: last + 1].with_columns(row=row, label=label, share=own).pipe(conform, EVIDENCE)
                    for label, own in zip(labels, shares.cpu().numpy(), strict=True)
                ]
        return pl.concat(parts)

    def save(self, folder: Path) -> None:
        (folder / "mihst.json").write_text(self.config.model_dump_json(), encoding="utf-8")
        state = self.network.state_dict()
        weights = {name: (w.float() if w.is_floating_point() else w).cpu().contiguous() for name, w in state.items()}
        save_file(weights, folder / "network.safetensors")
        if self.vectors and self.config.fine_tuned:
            self.vectors.encoder.save(folder / "encoder")

    @classmethod
    def load(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self:
        config = MihstConfig.model_validate_json((folder / "mihst.json").read_bytes())
        weights = load_file(folder / "network.safetensors")
        lab_width = weights["modality_mapper.0.weight"].shape[1]
        lab_encoder: CurveEncoder | TpBertaEncoder
        if config.tp_berta_heads:
            words = len(weights["lab_encoder.words.weight"])
            lab_encoder = TpBertaEncoder(weights["lab_encoder.names"], words, lab_width, config.tp_berta_heads)
        else:
            lab_encoder = CurveEncoder(len(config.vocabulary.signals), lab_width)
        network = Network(config.shape, lab_encoder)
        network.load_state_dict(weights)
        vectors = None
        if config.encoder:
            recipe = config.encoder.moved_to(str(folder / "encoder") if config.fine_tuned else encoder)
            vectors = NoteVectors.load(recipe, cache)
        return cls(config, network, vectors)
