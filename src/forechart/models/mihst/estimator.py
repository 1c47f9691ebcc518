"""MIHST as an estimator."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from scipy.special import expit

from forechart.features.reach import Reach
from forechart.features.sequences import Sequence
from forechart.features.signals import Signal, missing_input_warning
from forechart.features.terms import Terms, no_terms_warning
from forechart.models.blending import logits_of
from forechart.models.estimator import EVIDENCE, FitResult, Scores, TrainingData, TrainingTables
from forechart.models.mihst.batching import collate, group_by_length
from forechart.models.mihst.config import MihstConfig, frozen_sequencer
from forechart.models.mihst.devices import available_device
from forechart.models.mihst.evidence import SequenceEvidence
from forechart.models.mihst.fit import check_settings, train_network
from forechart.models.mihst.live import StayState
from forechart.models.mihst.network.lab_encoders import CurveEncoder, TpBertaEncoder
from forechart.models.mihst.network.mihst import Batch, Network
from forechart.models.mihst.settings import MihstSettings
from forechart.models.mihst.term_head import TermHead
from forechart.models.scoring import score_all
from forechart.notes.config import ENCODER_FOLDER
from forechart.notes.vectors import NoteVectors
from forechart.timeline import Charts, Cohort
from forechart.timeline.schema import IS_NOTE

_POSITIONS_PER_PASS = 4096
_SEQUENCES_AT_ONCE = 256


class MihstEstimator:
    method = "MIHST"

    def __init__(self, settings: MihstSettings | None = None) -> None:
        self.settings = settings or MihstSettings(family="mihst")
        self.inputs = self.settings.inputs
        self.head: TermHead | None = None

    def check(self, cohort: Cohort) -> None:
        check_settings(self.settings, cohort)

    def fit(self, data: TrainingData) -> FitResult:
        config, network, encoder, result = train_network(self.settings, data)
        if encoder and config.fine_tuned:
            # From now on it is a frozen encoder like any other, which a cluster's workers can load.
            encoder.save(data.work / "encoder")
            encoder = encoder.with_config(source=str(data.work / "encoder"), revision=None)
        self._use(config, network, NoteVectors(encoder, data.cache) if encoder else None)
        if self.settings.reads_notes_as("terms"):
            return self._fit_head(data if self.settings.early_moments else data.at_cutoffs(), result)
        return result

    def _fit_head(self, data: TrainingData, result: FitResult) -> FitResult:
        """Add the head for exact terms, if the notes have any, and return the result with its terms."""
        self.head = None
        # Without recency, time alone changes no score.
        terms = Terms.fit(data.timeline, data.train.moments, data.suppress_up_to, self.settings.lookback, recency=False)
        if terms is None:
            has_notes = missing_input_warning("notes") not in result.warnings
            return replace(result, warnings=result.warnings + [no_terms_warning(data.suppress_up_to)] * has_notes)
        self.head, table = TermHead.fit(
            terms, data, lambda cohort: logits_of(score_all(self, data.timeline, cohort.moments, len(data.labels)))
        )
        return replace(result, tables=replace(result.tables, terms=TrainingTables.of(terms=table).terms))

    def assist_fit(self, data: TrainingData) -> None:
        train_network(self.settings, data)

    def _use(self, config: MihstConfig, network: Network, vectors: NoteVectors | None) -> None:
        """Make a trained network ready to score."""
        self.config, self.vectors = config, vectors
        self.device = available_device()
        # In double precision, a stay's length and the rest of its batch move a score by no more than 1e-12.
        self.network = network.to("cpu").to(self.device, torch.float64).eval().requires_grad_(False)
        self.sequences = frozen_sequencer(config, vectors)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the network on the CPU. A cluster's worker may have no GPU, and chooses its own device."""
        state = {name: value for name, value in vars(self).items() if name not in ("device", "sequences")}
        if "network" in state and self.device.type != "cpu":
            state["network"] = copy.deepcopy(self.network).cpu()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "network" in state:
            self._use(self.config, self.network, self.vectors)

    def vocabulary(self) -> list[Signal]:
        return self.config.vocabulary.signals

    def reads(self) -> pl.Expr:
        codes = pl.col("code").is_in([signal.code for signal in self.vocabulary()])
        return codes | IS_NOTE if self.vectors or self.head else codes

    def reaches(self) -> list[Reach]:
        return [Reach(self.reads(), self.config.lookback, as_sequence=True)]

    def batch(self, sequences: list[Sequence]) -> Batch:
        return collate(sequences, self.config.shape.max_chunks, self.device, torch.float64)

    def predict(self, charts: Charts) -> Scores:
        logits = self._by_moment(charts, self.network)
        scores: Scores = expit(self.head.blend(logits, self.head.logits_at(charts)) if self.head else logits).astype(
            np.float32
        )
        return scores

    def embed(self, charts: Charts) -> NDArray[np.float32]:
        """Return the mean of the transformer's outputs over the positions that each moment sees."""

        def mean_so_far(batch: Batch) -> torch.Tensor:
            stays = self.network.hidden_states(batch).tensor_split(batch.stay_starts[1:].tolist())
            means = [stay.cumsum(0) / torch.ones_like(stay[:, :1]).cumsum(0) for stay in stays]
            return torch.cat(means)[batch.moment_position]

        return self._by_moment(charts, mean_so_far).astype(np.float32)

    def _by_moment(self, charts: Charts, forward: Callable[[Batch], torch.Tensor]) -> NDArray[np.float64]:
        """Run `forward` on batches of similar length, and return its rows in the order of the charts' moments."""
        places = pl.int_range(pl.len(), dtype=pl.UInt32)
        sequences = self.sequences(replace(charts, moments=charts.moments.with_columns(row=places)))
        rows, outputs = [], []
        while some := list(itertools.islice(sequences, _SEQUENCES_AT_ONCE)):
            for group in group_by_length(some, _POSITIONS_PER_PASS):
                rows += [sequence.rows for sequence in group]
                outputs.append(forward(self.batch(group)).cpu().numpy())
        return np.concatenate(outputs)[np.argsort(np.concatenate(rows))]

    def start_stay(self, chart: Charts) -> StayState:
        return StayState(self.network, self.sequences, self.batch, chart, self.head)

    def explain(self, charts: Charts, labels: list[int]) -> pl.DataFrame:
        table, vocabulary = [], self.config.vocabulary
        for sequence in self.sequences(charts):
            table += SequenceEvidence(self.network, self.batch, sequence, charts.events, vocabulary, self.vectors).rows(
                labels
            )
        evidence = pl.DataFrame(table, EVIDENCE, orient="row")
        return self.head.blend_evidence(evidence, charts, labels) if self.head else evidence

    def save(self, folder: Path) -> None:
        encoder = self.vectors.encoder.store_in(folder, fine_tuned=self.config.fine_tuned) if self.vectors else None
        config = self.config.model_copy(update={"encoder": encoder})
        (folder / "mihst.json").write_text(config.model_dump_json(), encoding="utf-8")
        state = self.network.state_dict()
        weights = {name: (w.float() if w.is_floating_point() else w).cpu().contiguous() for name, w in state.items()}
        save_file(weights, folder / "network.safetensors")
        if self.head:
            self.head.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.load_with_encoder(folder, None, None)

    @classmethod
    def load_with_encoder(cls, folder: Path, encoder: str | None, cache: Path | None) -> Self:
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
            given = str(folder / ENCODER_FOLDER) if config.fine_tuned else encoder
            vectors = NoteVectors.for_model(config.encoder, folder, given, cache)
        loaded = cls()
        loaded._use(config, network, vectors)
        loaded.head = TermHead.load(folder)
        return loaded
