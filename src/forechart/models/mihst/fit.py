"""Building and training MIHST's network. Every default that depends on the data is chosen here."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from forechart.cluster import flat_map_shards
from forechart.errors import StudyError
from forechart.features.sequences import Sequencer
from forechart.features.signals import SignalStats, collect_signal_stats, kinds_read
from forechart.features.vocabulary import Vocabulary
from forechart.models.estimator import FitResult, TrainingData, TrainingTables
from forechart.models.mihst import tp_berta
from forechart.models.mihst.config import MihstConfig, frozen_sequencer
from forechart.models.mihst.examples import Examples, cutoff_weights, moment_weights
from forechart.models.mihst.lab_selection import PAPER_LABS, named_labs, select_labs
from forechart.models.mihst.learner import Learner
from forechart.models.mihst.network.lab_encoders import CurveEncoder, TpBertaEncoder
from forechart.models.mihst.network.mihst import Network, NetworkConfig
from forechart.models.mihst.settings import MihstSettings
from forechart.models.mihst.store import SequenceStore
from forechart.models.mihst.training import Trainer
from forechart.models.mihst.warm_start import warm_start
from forechart.notes.encoder import TextEncoder
from forechart.notes.vectors import NoteVectors, encoder_config
from forechart.progress import say
from forechart.storage import fingerprint
from forechart.study.section import duration
from forechart.timeline import Cohort
from forechart.timeline.cohort import OPEN_STAY

_WINDOW_TOKENS = 16 * 512  # the paper's N_max chunks
_FINE_TUNED_CHUNK_TOKENS = 512
_MAX_WIDTH_WITHOUT_NOTES = 256
_CHANNELS_PER_SIGNAL = 4
_WIDTH_MULTIPLE = 64
_HEAD_WIDTH = 32
_NARROW_WIDTH = 128
_MAX_STAYS_IF_NARROW = 6000  # larger cohorts have not been compared
_TP_BERTA_HEADS = 12
_MAX_LABEL_HEADS = 2048  # over all labels
_FEW_LABELS = 8
_LABEL_HEADS_FOR_FEW_LABELS = 8
_PADDING_TOKEN = -1
_STAY_END = "VISIT_END/"


def check_settings(settings: MihstSettings, cohort: Cohort) -> None:
    """Check the settings early, so that a mistake does not wait until other models have trained."""
    cutoff_weights(settings.loss_weights, cohort.cutoffs)
    encoder = _text_encoder(settings, _should_fine_tune(settings)) if settings.reads_notes_as("vectors") else None
    _network_config(settings, len(cohort.labels), Vocabulary(signals=[], scales={}, note_types=[]), encoder)
    if settings.lab_checkpoint:
        tp_berta.from_checkpoint(settings.lab_checkpoint, [])


def train_network(
    settings: MihstSettings, data: TrainingData
) -> tuple[MihstConfig, Network, TextEncoder | None, FitResult]:
    """Build the network and train it. Under `accelerate launch`, every process runs this."""
    if not settings.early_moments:
        data = data.at_cutoffs()
    stats = collect_signal_stats(
        data.timeline, data.train.moments, _events_read(settings, data.train), data.suppress_up_to
    )
    labs, lab_table = _choose_labs(settings, data.at_cutoffs(), stats)
    vocabulary = Vocabulary.fit(stats, labs, age="demographics" in settings.inputs)
    if not settings.reads_notes_as("vectors"):
        vocabulary = vocabulary.model_copy(update={"note_types": []})
    fine_tune = bool(vocabulary.note_types) and _should_fine_tune(settings)
    encoder = _text_encoder(settings, fine_tune) if vocabulary.note_types else None

    torch.manual_seed(data.seed)
    shape = _network_config(settings, len(data.train.labels), vocabulary, encoder)
    lab_encoder = _lab_encoder(settings, vocabulary, shape)
    config = MihstConfig(
        shape=shape,
        vocabulary=vocabulary,
        lookback=settings.lookback,
        pooling=settings.pooling,
        tp_berta_heads=lab_encoder.heads if isinstance(lab_encoder, TpBertaEncoder) else None,
        encoder=encoder.config if encoder else None,
        fine_tuned=fine_tune,
    )

    vectors = NoteVectors(encoder, data.cache) if encoder and not fine_tune else None
    sequencer = frozen_sequencer(config, vectors)
    if encoder and fine_tune:
        sequencer = _with_token_chunks(sequencer, encoder)
    train = _examples(settings, data, data.train, sequencer)
    tuning = _examples(settings, data, data.tuning, sequencer)
    with closing(train.sequences), closing(tuning.sequences):
        if encoder and not fine_tune:
            config = config.model_copy(update={"shape": _narrowed(shape, settings, train.sequences)})
        network = Network(config.shape, lab_encoder)
        warm_start(network, data, train.sequences, encoder, describe_labels=settings.describe_labels)
        learner = Learner(network, encoder if fine_tune else None)
        epochs, warnings = Trainer(
            learner, settings, train, tuning, data.seed, _checkpoint_path(config, data.work)
        ).run()
    warnings = warnings + stats.missing_input_warnings(settings)
    return config, network, encoder, FitResult(warnings, TrainingTables.of(epochs=epochs, labs=lab_table))


def _checkpoint_path(config: MihstConfig, work: Path) -> Path:
    """Name the checkpoint after the network and its encoder, as the hardware decides some of their defaults."""
    place_of_encoder = {"source", "is_local", "revision"}
    built = config.model_dump(mode="json", exclude={"vocabulary": True, "encoder": place_of_encoder})
    path = work / f"checkpoint-{fingerprint(built)}.pt"
    if not path.exists() and any(work.glob("checkpoint*.pt")):
        say("  Training starts again, since this machine's defaults, such as fine_tune, are not its checkpoint's.")
    return path


def _events_read(settings: MihstSettings, train: Cohort) -> pl.Expr:
    """Return the filter for the model's inputs.

    A model that trains on both open and ended stays also reads the stay's end, whatever its inputs. Otherwise it
    could not tell a short stay that is over from one that has only begun.
    """
    if OPEN_STAY in train.cutoffs:
        return kinds_read(settings) | pl.col("code").str.starts_with(_STAY_END)
    return kinds_read(settings)


def _choose_labs(
    settings: MihstSettings, data: TrainingData, stats: SignalStats
) -> tuple[set[str] | None, pl.DataFrame]:
    """Return the keys of the labs to read, or None for all, and the report's table of them."""
    if settings.labs == "all" or "events" not in settings.inputs:
        return None, pl.DataFrame()
    if settings.labs == "select":
        labs, table = select_labs(data, stats, settings.lab_selection, duration(settings.lookback))
    else:
        names = PAPER_LABS if isinstance(settings.labs, str) else settings.labs
        labs = named_labs(names, stats, data.timeline.descriptions(), all_needed=names is not PAPER_LABS)
        table = pl.DataFrame({"lab": [lab.name for lab in labs]}, {"lab": pl.String})
        table = table.with_columns(stays=None, codes=None, hard_codes=None)
    return {lab.key for lab in labs}, table


def _should_fine_tune(settings: MihstSettings) -> bool:
    return torch.cuda.is_available() if settings.fine_tune is None else settings.fine_tune


def _text_encoder(settings: MihstSettings, fine_tune: bool) -> TextEncoder:
    """Load the text encoder. For fine-tuning it is in float32, with chunks of the paper's length by default."""
    config = encoder_config(settings)
    if not fine_tune:
        return TextEncoder.load(config)
    encoder = TextEncoder.load(config.model_copy(update={"precision": "float32"}))
    if settings.gradient_checkpointing:
        encoder.network.activation_checkpointing_enable({"use_reentrant": False})
    chunk_tokens = settings.chunk_tokens or min(_FINE_TUNED_CHUNK_TOKENS, encoder.context_length)
    return encoder.with_config(chunk_tokens=chunk_tokens)


def _network_config(
    settings: MihstSettings, labels: int, vocabulary: Vocabulary, encoder: TextEncoder | None
) -> NetworkConfig:
    """Return the network's sizes, with a default for each that the settings leave open."""
    width = settings.width or _default_width(settings, vocabulary, encoder)
    for name, heads in {"heads": settings.heads, "label_heads": settings.label_heads}.items():
        if heads and width % heads:
            raise StudyError(f"{name} = {heads} does not divide the width, {width}.", "Change one of them.")
    return NetworkConfig(
        labels=labels,
        note_types=len(vocabulary.note_types) + 1,
        text_width=encoder.width if encoder else width,
        max_chunks=settings.max_chunks or (_WINDOW_TOKENS // encoder.chunk_tokens if encoder else 1),
        width=width,
        layers=settings.layers,
        heads=settings.heads or math.gcd(width, max(1, width // _HEAD_WIDTH)),
        label_heads=settings.label_heads or _default_label_heads(width, labels, vocabulary, reads_notes=bool(encoder)),
        feed_forward=settings.feed_forward or width,
        pre_norm=settings.norm == "pre",
        dropout=settings.dropout,
        time_embedding=settings.time_embedding,
        label_bias=settings.label_bias,
    )


def _narrowed(shape: NetworkConfig, settings: MihstSettings, stays: SequenceStore) -> NetworkConfig:
    """Give a small cohort whose positions are mostly events a transformer that is narrower than its text.

    Events need few channels, and text still reaches the labels at its whole width along the residual path.
    """
    is_chosen = settings.heads or settings.feed_forward or not shape.pre_norm
    if is_chosen or len(stays) > _MAX_STAYS_IF_NARROW or shape.width <= _NARROW_WIDTH:
        return shape
    # A stay's first position is its empty state.
    sizes = [(len(stay.hours) - 1, len(stay.chunks)) for stay in map(stays.__getitem__, range(len(stays)))]
    positions, chunks = np.sum(sizes, axis=0)
    if positions - chunks <= chunks:
        return shape
    return replace(shape, attention_width=_NARROW_WIDTH, heads=_NARROW_WIDTH // _HEAD_WIDTH, feed_forward=_NARROW_WIDTH)


def _default_width(settings: MihstSettings, vocabulary: Vocabulary, encoder: TextEncoder | None) -> int:
    """Return the text encoder's width or, with no notes, a few channels per signal, rounded up to suit the heads."""
    if encoder:
        return encoder.width
    channels = min(max(1, _CHANNELS_PER_SIGNAL * len(vocabulary.signals)), _MAX_WIDTH_WITHOUT_NOTES)
    multiple = math.lcm(_WIDTH_MULTIPLE, settings.heads or 1, settings.label_heads or 1)
    return multiple * math.ceil(channels / multiple)


def _default_label_heads(width: int, labels: int, vocabulary: Vocabulary, *, reads_notes: bool) -> int:
    """Return the number of attention heads per label. It always divides the width."""
    channel_pairs = width // 2
    if not reads_notes and width % _CHANNELS_PER_SIGNAL == 0 and labels * channel_pairs <= _MAX_LABEL_HEADS:
        return channel_pairs
    if labels < _FEW_LABELS:
        return math.gcd(width, _LABEL_HEADS_FOR_FEW_LABELS)
    # Text is best read with the whole width, but events need a head that the text does not take up.
    reads_events = any(not signal.code.startswith(_STAY_END) for signal in vocabulary.signals)
    return math.gcd(width, 2 if reads_events else 1)


def _lab_encoder(
    settings: MihstSettings, vocabulary: Vocabulary, shape: NetworkConfig
) -> CurveEncoder | TpBertaEncoder:
    names = [signal.name for signal in vocabulary.signals]
    if settings.lab_checkpoint:
        return tp_berta.from_checkpoint(settings.lab_checkpoint, names)
    if settings.lab_encoder == "tp-berta":
        return tp_berta.from_scratch(names, shape.width, math.gcd(shape.width, _TP_BERTA_HEADS))
    return CurveEncoder(len(names), shape.width)


def _with_token_chunks(sequencer: Sequencer, encoder: TextEncoder) -> Sequencer:
    """Return a sequencer whose chunks are padded tokens rather than vectors, for fine-tuning."""
    chunker, chunk_tokens = encoder.chunk, encoder.chunk_tokens  # a worker needs no more of the encoder

    def read_tokens(texts: list[str]) -> list[NDArray[Any]]:
        notes = []
        for chunks in chunker(texts):
            padded = np.full((len(chunks), chunk_tokens), _PADDING_TOKEN, np.int32)
            for row, chunk in zip(padded, chunks, strict=True):
                row[: len(chunk.tokens)] = chunk.tokens
            notes.append(padded)
        return notes

    return replace(sequencer, read_chunks=read_tokens, no_chunks=np.empty((0, chunk_tokens), np.int32))


def _examples(settings: MihstSettings, data: TrainingData, cohort: Cohort, sequencer: Sequencer) -> Examples:
    """Build and store a cohort's sequences, with each moment's weight in the loss."""
    tasks = data.timeline.shard_tasks(cohort.moments)
    sequences = SequenceStore(
        flat_map_shards(lambda task: sequencer(task.charts(_events_read(settings, data.train))), tasks), data.work
    )
    weights = moment_weights(settings.loss_weights, data.train_at_cutoffs.cutoffs, cohort)
    stay_ends = np.flatnonzero([signal.code.startswith(_STAY_END) for signal in sequencer.vocabulary.signals])
    return Examples(sequences, cohort, weights, never_dropped=stay_ends)
