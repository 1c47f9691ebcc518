"""MIHST: a whole run, and its parts."""

import copy
import itertools
import json
import tempfile
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.metrics import roc_auc_score

import forechart
import literal
import open_data
from forechart.features.sequences import Sequence, Sequencer
from forechart.features.signals import collect_signal_stats
from forechart.features.vocabulary import Vocabulary
from forechart.models.mihst.batching import collate, group_by_length
from forechart.models.mihst.lab_selection import PAPER_LABS, named_labs
from forechart.models.mihst.network.lab_encoders import TpBertaEncoder
from forechart.models.mihst.network.label_attention import LabelAttention
from forechart.models.mihst.network.mihst import Batch, Network, NetworkConfig, weighted_temporal_loss
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.synthetic.hospital import simulate_hospital
from forechart.tasks.moments import cutoff_moments
from forechart.timeline import Timeline, TimelineWriter
from timing import compare, cpu_seconds, released_source, side_by_side

_IS_RESULT = (pl.col("kind") == "lab") & pl.col("numeric_value").is_not_null()


def _case_reports(count: int) -> list[str]:
    return list(
        itertools.islice(
            (text.decode() for path, text in open_data.members("codiesp.tar.xz") if path.suffix == ".txt"), count
        )
    )


def mihst() -> None:
    """The default MIHST on one fold of eICU, from starting Python to the report, with no note vectors cached."""
    with tempfile.TemporaryDirectory() as scratch, released_source() as released:
        data = Path(scratch) / "data"
        task = {"kind": "stay_codes", "codes": open_data.eicu(data), "cutoffs": ["2h", "6h", "24h"]}
        split = pl.when(pl.col("fold") == 0).then(pl.lit("held_out")).otherwise(pl.lit("train"))
        folds = pl.read_parquet(data / "folds/folds.parquet")
        folds.select("subject_id", split=split).write_parquet(data / "splits.parquet")
        study = open_data.study_of(data) | {"task": task, "models": {"mihst": {"family": "mihst"}}}
        study = json.loads(json.dumps(study, default=str))

        def run(name: str, source: Path | None) -> tuple[float, float]:
            out = Path(scratch) / name
            seconds = cpu_seconds(f"import forechart; forechart.run({study!r}, {str(out)!r})", source)
            scores = pl.read_parquet(out / "predictions.parquet").filter(model="mihst", split="held_out")
            return seconds, roc_auc_score(scores["outcome"], scores["score"])

        (baseline, its_auroc), (ours, auroc) = run("released", released), run("ours", None)
    compare("The default MIHST on eICU against the first release", baseline, ours, "2")
    print(f"  held-out micro-AUROC over all cutoffs: baseline {its_auroc:.3f}, forechart {auroc:.3f}")


@torch.no_grad()
def attention() -> None:
    module = LabelAttention(50, 768, 1, bias=True).eval()

    def fast(hidden: torch.Tensor) -> torch.Tensor:
        return module(hidden, torch.zeros(len(hidden)), torch.tensor([0]), torch.arange(len(hidden)))

    def one_softmax(hidden: torch.Tensor) -> torch.Tensor:
        return literal.masked_softmax_attention(module, hidden[None], torch.arange(len(hidden))[None])[0]

    for events, name, masked in [
        (256, "nn.MultiheadAttention, masked", partial(literal.masked_multihead_attention, module)),
        (256, "one masked softmax", one_softmax),
        (1024, "one masked softmax", one_softmax),
    ]:
        hidden = torch.randn(events, 768)
        baseline, ours, expected, found = side_by_side(partial(masked, hidden), partial(fast, hidden), 5)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        compare(f"Label attention at each of {events:,} events against {name}", baseline, ours, "none")


@cache
def _mimic() -> Timeline:
    return read_timeline(Data(format="mimic4", path=open_data.data_folder() / "mimic-iv-demo"), None)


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


def _collate(sequences: list[Sequence]) -> Batch:
    return collate(sequences, 16, torch.device("cpu"), torch.float32)


@torch.no_grad()
def lab_encoder() -> None:
    """Encode and map all of the demo's inpatient labs. Both sides encode each distinct result of a batch once."""
    timeline = _mimic()
    moments = cutoff_moments(timeline.stays.filter(stay_type="inpatient").with_columns(clock="start"), ["end"])
    vocabulary = Vocabulary.fit(collect_signal_stats(timeline, moments, _IS_RESULT, 0), None, age=False)
    sequencer = Sequencer(vocabulary, timedelta(0), True, None, np.empty((0, 768), np.float16))
    sequences = [sequence for charts in timeline.charts(moments, _IS_RESULT) for sequence in sequencer(charts)]
    batches = [_collate(sequences[first : first + 16]) for first in range(0, len(sequences), 16)]
    results = [(batch.signals, batch.values, batch.bins) for batch in batches]
    encoder, _, plain = _lab_encoders(len(vocabulary.signals))
    mapper = torch.nn.Linear(768, 768)

    def in_pieces(*columns: torch.Tensor) -> list[torch.Tensor]:
        return [mapper(plain(*piece)) for piece in zip(*(column.split(512) for column in columns), strict=True)]

    baseline, ours, expected, found = side_by_side(
        lambda: torch.cat([piece for columns in results for piece in in_pieces(*columns)]),
        lambda: torch.cat([encoder.mapped(mapper, *columns) for columns in results]),
        2,
    )
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
    labs = sum(len(batch.event_result) for batch in batches)
    compare(f"TP-BERTa on {labs:,} labs against its published form, batched", baseline, ours, "10")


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

    def step(logits_of, groups, optimizer: torch.optim.Optimizer) -> float:
        total = 0.0
        for group in groups:
            logits = logits_of(_collate(group))
            loss = weighted_temporal_loss(logits, outcomes.repeat(len(group), 1), weights.repeat(len(group)))
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    # With a rate of 0 every repeat gives the same loss, which the two must share.
    theirs, own = (
        torch.optim.AdamW(parameters, lr=0, fused=True)
        for parameters in ([*twin.parameters(), *learnt], network.parameters())
    )
    # The baseline pads little, as it takes four stays of similar length at a time.
    by_length = sorted(sequences, key=lambda sequence: len(sequence.hours))
    in_fours = [by_length[first : first + 4] for first in range(0, 16, 4)]
    baseline, ours, expected, loss = side_by_side(
        lambda: step(partial(literal.padded_logits, twin, encode_labs=per_event), in_fours, theirs),
        lambda: step(network, group_by_length(sequences, 4096), own),
    )
    np.testing.assert_allclose(loss, expected, rtol=1e-3)
    compare("A training step against a padded, masked batch of torch's layers", baseline, ours, "none")


def following() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        simulate_hospital(Path(scratch) / "data", 60, 0)
        study = {
            "data": {"format": "mimic3", "path": Path(scratch) / "data", "lab_delay": "0h"},
            "task": {"kind": "stay_codes", "codes": "mihst-50"},
        }
        model = forechart.run(
            {**study, "models": {"mihst": {"family": "mihst", "epochs": 1, "fine_tune": False}}},
            Path(scratch) / "run",
        ).model("mihst")
    # A time of exactly midnight would be read as a date, and known only at the end of its day.
    start, text = datetime(2020, 1, 1, 8, 30), " ".join(_case_reports(12))
    chunks = model.estimator.vectors.encoder.chunk([text])[0]
    live, hours = forechart.follow(model, "p", start=start), itertools.count(1)
    rows = []

    def new_lab() -> dict:
        rows.append(
            {
                "time": start + timedelta(hours=next(hours)),
                "kind": "lab",
                "code": "LAB/50912",
                "numeric_value": 1 + len(rows) / 50,
                "unit": "mg/dL",
            }
        )
        return rows[-1]

    def add(lab: dict) -> None:
        live.add(lab["code"], lab["time"], lab["numeric_value"], unit=lab["unit"])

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
        add(new_lab())
    live.predict()
    keys = {"subject_id": pl.lit("p"), "stay_id": pl.lit("live")}

    def chart(count: int) -> tuple[Timeline, pl.DataFrame]:
        writer = TimelineWriter(None)
        writer.add_events("events", pl.DataFrame(rows[:count]).with_columns(**keys))
        writer.add_stays("stays", pl.select(**keys, start=start, stay_type=pl.lit("inpatient")))
        return writer.finish(), pl.select(**keys, prediction_time=rows[count - 1]["time"])

    # The baseline is handed each chart ready-made, and has its notes' vectors cached.
    new_labs = [new_lab() for _ in range(20)]
    charts, arriving = iter([chart(rows.index(lab) + 1) for lab in new_labs]), iter(new_labs)
    baseline, ours, expected, found = side_by_side(
        lambda: model.predict(*next(charts)), lambda: add(next(arriving)) or live.predict(), len(new_labs)
    )
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-7)
    compare("One new event in a 100-chunk stay against scoring it again", baseline, ours, "10")
