"""Check each CUDA path against the CPU's results, and print both speeds: `make gpu-check`.

It needs no data and no model hub, as patients are simulated and encoders have random weights of real shapes.
It exits with 1 if a result differs by more than its tolerance, and with 2 if there is no GPU.
"""

import argparse
import multiprocessing
import os
import random
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import polars as pl
import tokenizers
import torch
import transformers

import forechart
from forechart.models.mihst.estimator import MihstEstimator
from forechart.models.scoring import score_all
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.pipeline.folder import claimed
from forechart.pipeline.preparation import prepare_study
from forechart.pipeline.training import training_data
from forechart.synthetic.hospital import simulate_hospital
from timing import timed


class Size(NamedTuple):
    width: int  # of the encoders
    layers: int
    vocabulary: int
    chunk_tokens: int  # also Longformer's window
    chunks: int  # that the device encodes
    cpu_chunks: int  # the first of those, which the CPU encodes too
    patients: int  # for the frozen encoder
    long_patients: int  # for fine-tuning; each stay fills the paper's 16 chunks


SIZES = {"paper": Size(768, 12, 50_265, 512, 1000, 32, 60, 12), "tiny": Size(16, 1, 1000, 16, 12, 4, 12, 12)}
# The title, the result on the device, the result that it is held against, and the tolerance of their `difference`.
CHECKS = [
    ("Encoding in float32", "device float32", "cpu float32", 0.01),
    ("  in other batches", "device float32 alone", "device float32", 0),
    ("Encoding in bfloat16", "device bfloat16", "cpu float32", 0.1),
    ("  in other batches", "device bfloat16 alone", "device bfloat16", 0),
    ("Longformer, on tiny notes", "device longformer", "cpu longformer", 0.01),
    ("  in other batches", "device longformer alone", "device longformer", 0),
    ("MIHST trained, frozen encoder", "device frozen trained", "cpu frozen trained", 0.1),
    ("  trained again", "device frozen again", "device frozen trained", 0),
    ("  that model scored on the CPU", "device frozen scored", "cpu frozen scored", 0.02),
    ("MIHST fine-tuned, as in the paper", "device paper trained", "cpu paper trained", 0.1),
    ("  that model scored on the CPU", "device paper scored", "cpu paper scored", 0.02),
]
XGBOOST = "XGBoost: skipped. forechart has no CUDA path for it: it depends on xgboost-cpu, and grows trees on the CPU."
NO_GPU = "There is no GPU: torch {} sees no CUDA device, so nothing was checked. A +cpu build of torch never sees one."


class Result(NamedTuple):
    values: np.ndarray  # one row per chunk or moment
    per_second: float
    unit: str


def write_inputs(folder, size):
    """Write two simulated hospitals, one with very long notes, and encoders that know their words."""
    simulate_hospital(folder / "frozen", size.patients, seed=1)
    simulate_hospital(folder / "paper", size.long_patients, seed=1)
    notes = pl.read_csv(folder / "paper/NOTEEVENTS.csv", infer_schema=False).rename(str.lower)
    words = sorted(set(re.findall(r"[a-z]+", " ".join(notes["text"]).lower())))
    rng, words_per_stay = random.Random(0), 16 * size.chunk_tokens
    lengths = notes.select(words_per_stay // pl.len().over("hadm_id") + 1).to_series()
    filler = pl.Series([" ".join(rng.choices(words, k=length)) for length in lengths])
    notes.with_columns(text=pl.col("text") + " " + filler).write_csv(folder / "paper/NOTEEVENTS.csv")

    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    ids = {word: number for number, word in enumerate([*special.values(), *words])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    core.normalizer, core.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 2)])
    for architecture, windows in (("roberta", 1), ("longformer", 8)):
        config = transformers.AutoConfig.for_model(
            architecture,
            vocab_size=size.vocabulary,
            hidden_size=size.width,
            intermediate_size=4 * size.width,
            num_hidden_layers=size.layers,
            num_attention_heads=max(size.width // 64, 1),
            max_position_embeddings=windows * size.chunk_tokens + 2,
            attention_window=size.chunk_tokens,
            hidden_dropout_prob=0.0,  # each device would draw other random numbers
            attention_probs_dropout_prob=0.0,
        )
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder / architecture)
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder / architecture)


def encode(folder, size, side):
    """Yield the vectors of random chunks. The device also encodes the first few alone, and in reverse."""
    cases = [("float32", "roberta", "float32", size.chunk_tokens - 2), ("longformer", "longformer", "float32", 6)]
    if side == "device":
        cases.append(("bfloat16", "roberta", "bfloat16", size.chunk_tokens - 2))
    for name, architecture, precision, max_words in cases:
        config = EncoderConfig(source=str(folder / architecture), precision=precision, pooling="mean")
        encoder = TextEncoder.load(config.model_copy(update={"chunk_tokens": size.chunk_tokens}))
        rng = random.Random(0)
        chunks = [(0, *rng.choices(range(4, 100), k=rng.randint(1, max_words)), 2) for _ in range(size.chunks)]
        first = chunks[: size.cpu_chunks]
        if side == "device":  # which also warms it up
            yield f"{name} alone", Result(encoder.encode(first[::-1])[::-1], 0, "")
        chunks = chunks if side == "device" else first
        seconds, vectors = timed_on_device(encoder.encode, chunks)
        yield name, Result(vectors[: len(first)], sum(map(len, chunks)) / seconds, "tokens")


def train(folder, size, side):
    """Yield the scores of a model that this side trained, and of the model that the device trained and saved."""
    shared = {"family": "mihst", "encoder": str(folder / "roberta"), "text": ["vectors"], "precision": "float32"}
    shared |= {"epochs": 1, "stays_per_update": 4, "dropout": 0, "event_dropout": 0}
    paper = {"preset": "paper", "chunk_tokens": size.chunk_tokens, "feed_forward": min(2048, 4 * size.width)}
    for name, settings in (("frozen", {"fine_tune": False, "width": min(128, size.width)}), ("paper", paper)):
        study = {
            "data": {"format": "mimic3", "path": str(folder / name)},
            "task": {"kind": "stay_codes", "top_codes": 3, "cutoffs": ["2d", "end"]},
            "report": {"suppress_up_to": 0},  # or so few patients would share no code that a model may read
            "models": {"mihst": shared | settings},
        }
        with claimed(folder / f"run-{name}", "run") as run:
            prepared = prepare_study(forechart.load_study(study), run, quiet=True)
            repeats = ["trained", "again"] if (side, name) == ("device", "frozen") else ["trained"]
            for repeat in repeats:
                estimator = MihstEstimator(prepared.study.models["mihst"])
                data = training_data(prepared, estimator, 1, Path(tempfile.mkdtemp(dir=folder)))
                seconds, _ = timed_on_device(estimator.fit, data)
                stays = data.train.moments["stay_id"].n_unique()
                yield f"{name} {repeat}", Result(score(estimator, prepared).values, stays / seconds, "stays")
            saved = folder / f"saved-{name}"
            if side == "device":
                saved.mkdir()
                estimator.save(saved)
            yield f"{name} scored", score(MihstEstimator.load(saved), prepared)


def score(estimator, prepared):
    cohort = prepared.cohort
    seconds, scores = timed_on_device(score_all, estimator, prepared.prepared, cohort.moments, len(cohort.labels))
    return Result(scores, len(scores) / seconds, "moments")


def timed_on_device(function, *arguments):
    """Return the seconds until the device has finished one call, and the call's result."""

    def finished():
        result = function(*arguments)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return result

    return timed(finished, runs=1)


def measure(folder, size, side):
    """Run every path on whichever device forechart finds in this process."""
    results = {}
    for steps in (encode, train):
        for name, result in steps(folder, size, side):
            print(f"Done: {side} {name}", file=sys.stderr)
            results[f"{side} {name}"] = result
    return results


def measure_without_gpu(folder, size):
    """Run the CPU's side. forechart takes any GPU that it sees, and only a new process can be kept from seeing one."""
    if not torch.cuda.is_available():
        return measure(folder, size, "cpu")
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="-1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(measure, folder, size, "cpu").result()


def difference(values, expected):
    """Return the root mean square error, as a fraction of how much the expected rows differ from their mean."""
    values, expected = values.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(values - expected) / np.linalg.norm(expected - expected.mean(axis=0))


def report(results):
    """Print a line for each check, and return whether all passed. A difference of NaN fails."""
    print(f"{'':34} {'Difference':>10} {'Tolerance':>9} {'':6} {'Device':>9} {'CPU':>9}")
    failures = 0
    for title, name, reference, tolerance in CHECKS:
        result, expected = results[name], results[reference]
        error = difference(result.values, expected.values)
        passes = error <= tolerance
        failures += not passes
        speeds = f"{result.per_second:9,.2f} {expected.per_second:9,.2f} {result.unit}/s"
        line = f"{title:34} {error:10.2g} {tolerance:9g} {'ok' if passes else 'FAILED':6}"
        print(f"{line} {speeds}" if reference.startswith("cpu") else line)
    print(XGBOOST)
    print(f"{failures} of {len(CHECKS)} checks failed." if failures else f"All {len(CHECKS)} checks passed.")
    return not failures


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests only this script")
    parser.add_argument("--size", choices=SIZES, default="paper")
    options = parser.parse_args(arguments)
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"} if options.device == "cpu" else {}
    with mock.patch.dict(os.environ, hidden), tempfile.TemporaryDirectory() as scratch:
        if options.device == "cuda" and not torch.cuda.is_available():
            print(NO_GPU.format(torch.__version__))
            return 2
        name = torch.cuda.get_device_name() if options.device == "cuda" else "The CPU (no CUDA path is checked)"
        print(f"{name} against the CPU with {torch.get_num_threads()} threads, torch {torch.__version__}")
        transformers.logging.disable_progress_bar()
        folder, size = Path(scratch).resolve(), SIZES[options.size]
        write_inputs(folder, size)
        results = measure(folder, size, "device")
        if options.device == "cuda":
            print(f"Peak memory on the GPU: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        return 0 if report(results | measure_without_gpu(folder, size)) else 1


if __name__ == "__main__":
    sys.exit(main())
