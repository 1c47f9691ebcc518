"""Note encoding and MIHST."""

import copy
import itertools
import tempfile
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

import forechart
import literal
from forechart.features.sequences import Sequencer
from forechart.features.signals import collect_signal_stats, signal_indices
from forechart.features.vocabulary import Vocabulary
from forechart.models.mihst.batching import collate, group_by_length
from forechart.models.mihst.lab_selection import PAPER_LABS, named_labs
from forechart.models.mihst.network.lab_encoders import TpBertaEncoder
from forechart.models.mihst.network.label_attention import LabelAttention
from forechart.models.mihst.network.mihst import Network, NetworkConfig, weighted_temporal_loss
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.notes.vectors import NoteVectors
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.synthetic.hospital import simulate_hospital
from forechart.tasks.moments import cutoff_moments
from forechart.timeline import Timeline, TimelineWriter
from open_data import data_folder, members
from timing import compare, timed

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_IS_RESULT = (pl.col("kind") == "lab") & pl.col("numeric_value").is_not_null()


def _case_reports(count: int) -> list[str]:
    return list(
        itertools.islice((text.decode() for path, text in members("codiesp.tar.xz") if path.suffix == ".txt"), count)
    )


def encoding() -> None:
    from sentence_transformers import SentenceTransformer

    notes, theirs = _case_reports(60), SentenceTransformer(MINILM, device="cpu")
    square = torch.randn(2048, 2048)
    product_rate = 2 * 2048**3 / timed(lambda: square @ square)[0] / 1e9
    for tokens in (24, 128, 512):
        encoder = TextEncoder.load(EncoderConfig(source=MINILM, chunk_tokens=tokens))
        chunked = encoder.chunk(notes)
        passages = [
            note[chunk.start : chunk.stop] for note, chunks in zip(notes, chunked, strict=True) for chunk in chunks
        ]
        theirs.max_seq_length = tokens
        baseline, expected = timed(partial(theirs.encode, passages), 1)
        with tempfile.TemporaryDirectory() as cache_folder:
            vectors = NoteVectors(encoder, Path(cache_folder))
            ours, encoded = timed(partial(vectors, notes), 1)
            rerun, _ = timed(partial(vectors, notes), 1)
        found = np.concatenate([note.vectors for note in encoded]).astype(np.float32)
        cosine = np.median((found * expected).sum(1) / np.linalg.norm(found, axis=1))
        assert cosine > 0.98
        compare(
            f"Encoding in {tokens}-token chunks ({encoder.config.precision}) against sentence-transformers",
            baseline,
            ours,
            "1.5 at 128",
        )
        count = sum(len(chunk.tokens) for chunks in chunked for chunk in chunks)
        weights = sum(parameter.numel() for parameter in encoder.network.encoder.parameters())
        print(
            f"  {count / ours:,.0f} tokens/s; {2 * weights * count / ours / 1e9:.0f} GOP/s beside a float32 "
            f"product's {product_rate:.0f}; cosine {cosine:.3f}; rerun {rerun:.3f} s"
        )


@torch.no_grad()
def attention() -> None:
    module = LabelAttention(50, 768, 1, bias=True).eval()

    def fast(hidden: torch.Tensor) -> torch.Tensor:
        return module(
            hidden[None],
            torch.zeros(1, len(hidden)),
            torch.zeros(len(hidden), dtype=torch.long),
            torch.arange(len(hidden)),
        )

    hidden = torch.randn(256, 768)
    baseline, expected = timed(lambda: literal.label_attention(module, hidden, list(range(256))), 1)
    ours, found = timed(partial(fast, hidden), 20)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    compare("Label attention at 256 events against nn.MultiheadAttention", baseline, ours, "200")
    print(
        "  "
        + "; ".join(
            f"{events:,} events {timed(partial(fast, torch.randn(events, 768)))[0] * 1000:.0f} ms"
            for events in (2560, 25_600)
        )
    )


@cache
def _mimic() -> Timeline:
    return read_timeline(Data(format="mimic4", path=data_folder() / "mimic-iv-demo"), None)


def _lab_encoders(signals: int) -> tuple[TpBertaEncoder, dict[str, torch.Tensor], literal.EncodeLabs]:
    """Our encoder, and the literal one with the same random weights."""
    torch.manual_seed(0)
    saved = literal.random_checkpoint(768, 1000 + 256)
    names = torch.cat([torch.zeros(signals, 1, dtype=torch.long), torch.randint(2, 1000, (signals, 5))], dim=1)
    encoder = TpBertaEncoder.from_published(saved, names, list(range(1000)), first_bin=1000, heads=12)
    return (
        encoder,
        saved,
        lambda own, values, bins: literal.tp_berta(
            saved, 12, torch.cat([names[own], 1000 + bins[:, None]], dim=1), values
        ),
    )


@torch.no_grad()
def lab_encoder() -> None:
    timeline = _mimic()
    vocabulary = Vocabulary.fit(
        collect_signal_stats(timeline, timeline.stays.select("subject_id", prediction_time="end"), _IS_RESULT, 0),
        None,
        age=False,
    )
    events = timeline.select(_IS_RESULT)
    signals = signal_indices(events, vocabulary.signals)
    values, bins = vocabulary.scaled(signals, events["numeric_value"].to_numpy())
    results = (
        torch.tensor(signals).long()[signals >= 0],
        torch.tensor(values)[signals >= 0],
        torch.tensor(bins).long()[signals >= 0],
    )
    encoder, _, per_event = _lab_encoders(len(vocabulary.signals))

    def fast() -> torch.Tensor:
        keys = results[0].numpy() << 32 | results[1].numpy().view(np.uint32)
        _, distinct, of_event = np.unique(keys, return_index=True, return_inverse=True)
        return encoder(*(column[distinct] for column in results))[of_event]

    baseline, expected = timed(
        lambda: torch.cat([per_event(*part) for part in zip(*(column.split(512) for column in results), strict=True)]),
        1,
    )
    ours, found = timed(fast, 2)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
    compare(f"TP-BERTa on {len(found):,} labs against the per-event encoder", baseline, ours, "10")


def training_step() -> None:
    """The paper's sizes: 16 stays with its 22 labs and 16 chunks each, five cutoffs, 50 labels, width 768."""
    timeline = _mimic()
    stays = timeline.stays.filter(stay_type="inpatient").with_columns(clock="start")
    found = collect_signal_stats(timeline, cutoff_moments(stays, ["end"]), _IS_RESULT, 0)
    labs = named_labs(PAPER_LABS, found, timeline.descriptions(), all_needed=False)
    vocabulary = Vocabulary.fit(found, {lab.key for lab in labs}, age=False)
    stays = stays.sample(16, seed=0)
    notes = stays.select(
        "subject_id",
        "stay_id",
        time="start",
        kind=pl.lit("note"),
        code=pl.lit("NOTE/note"),
        text_value=pl.lit("text"),
    )
    writer = TimelineWriter(None)
    writer.add_stays("stays", stays)
    writer.add_events("events", pl.concat([timeline.select(_IS_RESULT), notes], how="diagonal"))
    vectors = np.random.default_rng(0).normal(size=(16, 768)).astype(np.float16)
    sequencer = Sequencer(vocabulary, timedelta(0), True, lambda texts: [vectors] * len(texts), vectors[:0])
    (charts,) = writer.finish().charts(cutoff_moments(stays, ["2d", "5d", "13d", "before_summary", "end"]))
    sequences = list(sequencer(charts))

    encoder, saved, per_event = _lab_encoders(len(labs))
    shape = NetworkConfig(
        50, 1, 768, 16, 768, 1, 1, 1, 2048, pre_norm=False, dropout=0, time_embedding=False, label_bias=False
    )
    network = Network(shape, encoder)
    twin = copy.deepcopy(network)
    learnt = [tensor.requires_grad_() for tensor in saved.values() if tensor.is_floating_point()]
    outcomes, weights = (
        (torch.arange(50) % 5 == 0).long().expand(5, -1),
        torch.tensor([0.1, 0.1, 0.1, 0.1, 0.6]),
    )

    def step(losses, optimizer: torch.optim.Optimizer) -> float:
        total = 0.0
        for loss in losses:
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    def batched():
        for group in group_by_length(sequences, 4096):
            logits = network(collate(group, 16, torch.device("cpu"), torch.float32))
            yield weighted_temporal_loss(logits, outcomes.repeat(len(group), 1), weights.repeat(len(group)))

    def one_at_a_time():
        return (literal.stay_loss(literal.stay_logits(twin, stay, per_event), outcomes, weights) for stay in sequences)

    # With a rate of 0 every repeat gives the same loss, which the two must share.
    slow, fast = (
        torch.optim.AdamW([*twin.parameters(), *learnt], lr=0),
        torch.optim.AdamW(network.parameters(), lr=0, fused=True),
    )
    baseline, expected = timed(lambda: step(one_at_a_time(), slow), 2)
    ours, loss = timed(lambda: step(batched(), fast))
    np.testing.assert_allclose(loss, expected, rtol=1e-3)
    compare("A training step against the literal equations", baseline, ours, "5")


def following() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        simulate_hospital(Path(scratch) / "data", 60, 0)
        study = {
            "data": {"format": "mimic3", "path": Path(scratch) / "data"},
            "task": {"kind": "stay_codes", "codes": "mihst-50"},
        }
        model = forechart.run(
            {**study, "models": {"mihst": {"family": "mihst", "epochs": 1, "fine_tune": False}}},
            Path(scratch) / "run",
        ).model("mihst")
    start, text = datetime(2020, 1, 1), " ".join(_case_reports(12))
    chunks = model.estimator.vectors.encoder.chunk([text])[0]
    live, hours = forechart.follow(model, "p", start=start), itertools.count(1)
    rows = []

    def add_lab() -> None:
        rows.append(
            {
                "time": start + timedelta(hours=next(hours)),
                "kind": "lab",
                "code": "LAB/50912",
                "numeric_value": 1 + len(rows) / 50,
                "unit": "mg/dL",
            }
        )
        live.add("LAB/50912", rows[-1]["time"], rows[-1]["numeric_value"], unit="mg/dL")

    for first in range(0, 100, 10):
        rows.append(
            {
                "time": start + timedelta(hours=next(hours)),
                "kind": "note",
                "code": "NOTE/nursing",
                "text_value": text[chunks[first].start : chunks[first + 9].stop],
            }
        )
        live.add_note("nursing", rows[-1]["time"], rows[-1]["text_value"])
        add_lab()
    live.predict()
    ours, found = timed(lambda: add_lab() or live.predict(), 20)

    writer = TimelineWriter(None)
    keys = {"subject_id": pl.lit("p"), "stay_id": pl.lit("live")}
    writer.add_events("events", pl.DataFrame(rows).with_columns(**keys))
    writer.add_stays("stays", pl.select(**keys, start=start, stay_type=pl.lit("inpatient")))
    baseline, expected = timed(
        partial(model.predict, writer.finish(), pl.select(**keys, prediction_time=rows[-1]["time"])), 20
    )
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-7)
    compare("One new event in a 100-chunk stay against scoring it again", baseline, ours, "10")
