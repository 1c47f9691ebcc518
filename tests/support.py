"""Small charts, tables and encoders for tests. Times are hours after the start of 2020."""

import contextlib
import csv
import io
import re
import sys
import textwrap
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

import polars as pl
from polars.testing import assert_frame_equal

from forechart.cli import main
from forechart.report.cells import as_shown
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.timeline import TimelineWriter
from forechart.timeline.schema import EVENTS, MOMENTS, STAYS, SUBJECTS

REPOSITORY = Path(__file__).parents[1]
EPOCH = datetime(2020, 1, 1)
INSTANT = timedelta(microseconds=1)


def hour(hours):
    return None if hours is None else EPOCH + timedelta(hours=hours)


def event(code, at, value=None, *, known=None, stay=None, subject="p", kind="lab", text=None, unit=None):
    return {
        "subject_id": subject,
        "time": hour(at),
        "known_at": hour(at if known is None else known),
        "kind": kind,
        "code": code,
        "numeric_value": value,
        "text_value": text,
        "unit": unit,
        "stay_id": stay,
    }


def note(text, at, note_type="physician", **more):
    return event(f"NOTE/{note_type}", at, kind="note", text=text, **more)


def diagnosis(code, at, **more):
    return event(code, at, kind="diagnosis", **more)


def stay(name, start, end, stay_type="inpatient", subject="p"):
    return {
        "subject_id": subject,
        "stay_id": name,
        "start": hour(start),
        "end": hour(end),
        "stay_type": stay_type,
    }


def timeline_of(events=(), stays=(), subjects=(), shards=1):
    writer = TimelineWriter(None, shards)
    writer.ledger.table("events").read = len(events)
    writer.add_events("events", pl.DataFrame(list(events), EVENTS))
    writer.add_stays("stays", pl.DataFrame(list(stays), STAYS))
    writer.add_subjects("subjects", pl.DataFrame(list(subjects), SUBJECTS))
    return writer.finish()


def moments_at(*hours, stay=None, subject="p"):
    return pl.DataFrame([(subject, stay, hour(at), "all") for at in hours], MOMENTS, orient="row")


def write_files(folder, **files):
    """Each keyword is a CSV file's name, and its text may be indented."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return folder


def read(folder, format="tables", **settings):
    return read_timeline(Data(format=format, path=folder, **settings), None)


def assert_same_timeline(timeline, expected, subjects=None):
    def tables(one):
        chosen = pl.lit(True) if subjects is None else pl.col("subject_id").is_in(subjects.implode())
        return one.select(chosen).drop("table"), one.stays.filter(chosen), one.subjects.filter(chosen).drop("shard")

    assert tables(expected)[0].height
    for table, other in zip(tables(timeline), tables(expected), strict=True):
        assert_frame_equal(table.sort("subject_id", maintain_order=True), other.sort("subject_id", maintain_order=True))


def known_at(timeline, code):
    return timeline.select(pl.col("code") == code)["known_at"].to_list()


def shown_table(path):
    """Read a shareable CSV file as its page shows it, with each cell in one piece."""
    header, *rows = as_shown([*csv.reader(path.read_text(encoding="utf-8").splitlines(keepends=True))])
    names = [name or f"column_{number}" for number, name in enumerate(header)]
    return pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")


def command(*arguments):
    """Run the command line in this process, and return its exit code and all that it printed."""
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["forechart", *map(str, arguments)]),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0, printed.getvalue()
    return 0, printed.getvalue()


def small_mihst(encoder, **settings):
    return {"family": "mihst", "encoder": encoder, "fine_tune": False, "width": 32, "epochs": 2, **settings}


def tiny_encoder(folder, architecture):
    """A random model of a real architecture, with a word for each word of the simulators."""
    import tokenizers
    import torch
    import transformers

    sources = "".join(path.read_text() for path in sorted((REPOSITORY / "src/forechart/synthetic").glob("*.py")))
    words = ["<s>", "<pad>", "</s>", "<unk>", ".", *sorted(set(re.findall(r"[a-z]+", sources.lower())))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    core.normalizer = tokenizers.normalizers.Lowercase()
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    is_decoder = architecture == "llama"
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A" if is_decoder else "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        **({} if is_decoder else {"pad_token": "<pad>"}),
    }
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    positions = {"bert": 128, "roberta": 130, "longformer": 1026, "llama": 1024}[architecture]
    own = {"attention_window": 16} if architecture == "longformer" else {}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=positions,
        pad_token_id=None if is_decoder else 1,
        **own,
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def tp_berta_folder(folder, width=24, heads=12):
    """A small checkpoint with the published layout, whose tokens are single characters."""
    import json

    import torch

    import literal

    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *map(chr, range(33, 127)), "\u0120", "<mask>"]
    (folder / "pytorch_models/best").mkdir(parents=True)
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(vocabulary)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "config.json").write_text(json.dumps({"model_type": "roberta", "num_attention_heads": heads}))
    torch.manual_seed(0)
    saved = literal.random_checkpoint(width, len(vocabulary) + 274)
    torch.save(saved, folder / "pytorch_models/best/pytorch_model.bin")
    return saved, vocabulary
