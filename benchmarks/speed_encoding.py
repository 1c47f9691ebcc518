"""Note encoding with MiniLM, against a batched int8 session of ONNX Runtime."""

import itertools
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.notes.vectors import NoteVectors
from open_data import members
from timing import compare, cpu_seconds, released_source, side_by_side

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS = 12_000  # in each kind of work
_BASELINE_BATCH_TOKENS = (512, 2048)


class _HiddenStates(torch.nn.Module):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.network = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.network(input_ids=tokens, attention_mask=mask).last_hidden_state


def _baseline_sessions(encoder: TextEncoder) -> list[onnxruntime.InferenceSession]:
    """Export and quantise MiniLM by ONNX Runtime's recipe, without and with its optimiser for transformers."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        logging.disable(logging.WARNING)
        encoder.save(Path(folder))
        plain, fused, int8 = (f"{folder}/{name}.onnx" for name in ("plain", "fused", "int8"))
        example, names = torch.tensor([[1, 1, 1], [1, 1, 0]]), ["tokens", "mask"]
        axes = {name: {0: "rows", 1: "length"} for name in names}
        module = _HiddenStates(folder).eval()
        torch.onnx.export(
            module, (example, example + 0), plain, dynamo=False, input_names=names, dynamic_axes=axes, opset_version=17
        )
        optimize_model(plain, "bert").save_model_to_file(fused)
        sessions = []
        for path in (plain, fused):
            settings = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(path, int8, ["MatMul", "Attention"], weight_type=QuantType.QInt8, **settings)
            sessions.append(onnxruntime.InferenceSession(int8, options))
        logging.disable(logging.NOTSET)
    return sessions


def _baseline(session: onnxruntime.InferenceSession, size: int, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """Tokenize, sort by length, and encode in padded batches of about `size` tokens."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    vectors = np.empty((len(rows), 384), np.float32)
    while order:
        length = len(rows[order[0]])
        count = max(1, size // length)
        batch, order = order[:count], order[count:]
        tokens = np.array([rows[index] + [0] * (length - len(rows[index])) for index in batch])
        mask = tokens > 0
        (hidden,) = session.run(None, {"tokens": tokens, "mask": mask.astype(np.int64)})
        vectors[batch] = (hidden * mask[..., None]).sum(1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _notes(tokenizer: Tokenizer, lengths: list[int]) -> list[str]:
    """Cut CodiEsp's case reports into distinct notes of at most these lengths, in turn."""
    reports = (text.decode() for path, text in members("codiesp.tar.xz") if path.suffix == ".txt")
    words = " ".join(itertools.islice(reports, 80)).split()
    sizes = [len(encoding) for encoding in tokenizer.encode_batch_fast(words, add_special_tokens=False)]
    starts, notes, first = np.cumsum([0, *sizes]), [], 0
    for length in itertools.cycle(lengths):
        if starts[first] >= _TOKENS:
            break
        stop = np.searchsorted(starts, starts[first] + length - 2, "right") - 1
        notes.append(" ".join(words[first:stop]))
        first = stop
    return list(dict.fromkeys(filter(None, notes)))


def _encode(encoder: TextEncoder, notes: list[str]) -> np.ndarray:
    return np.concatenate([note.vectors for note in NoteVectors(encoder)(notes)]).astype(np.float32)


def encoding() -> None:
    torch.set_num_threads(1)
    encoder = TextEncoder.load(EncoderConfig(source=MINILM, chunk_tokens=512, precision="int8"))
    sessions = _baseline_sessions(encoder)
    tokenizer = Tokenizer.from_str(encoder.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    mixed = np.random.default_rng(0).lognormal(4, 0.9, 500).clip(10, 512).astype(int).tolist()
    for work, lengths in {"20-token notes": [20], "notes of mixed lengths": mixed, "512-token notes": [512]}.items():
        notes = _notes(tokenizer, lengths)
        variants = [partial(_baseline, *own, tokenizer) for own in itertools.product(sessions, _BASELINE_BATCH_TOKENS)]
        best = variants[0]
        for other in variants[1:]:  # keep the fastest on a part of the notes
            part = sorted(notes, key=len)[len(notes) * 5 // 12 : len(notes) * 7 // 12]
            kept, tried, _, _ = side_by_side(partial(best, part), partial(other, part), 2)
            best = other if tried < kept else best
        baseline, ours, expected, found = side_by_side(partial(best, notes), partial(_encode, encoder, notes))
        compare(f"Encoding {work}", baseline, ours, "1.2")

        sample = slice(None, None, 4)
        exact = _encode(encoder.with_config(precision="float32"), notes[sample])
        theirs, own = ((vectors[sample] * exact).sum(1).mean() for vectors in (expected, found))
        assert own >= theirs > 0.97
        tokens = sum(map(len, tokenizer.encode_batch_fast(notes)))
        print(f"  {tokens / ours:,.0f} tokens/s; cosine with float32 {own:.4f}, and the baseline's {theirs:.4f}")


def encoder_start() -> None:
    """Import, load MiniLM and encode one note, in a new process, with an empty cache and then with a filled one."""
    work = (
        "from forechart.notes.encoder import TextEncoder; from forechart.notes.{} as Config; "
        f"encoder = TextEncoder.load(Config(source='{MINILM}')); encoder.encode([(101, 2003, 102)])"
    )
    with released_source() as released, tempfile.TemporaryDirectory() as cache:
        for start in ("The first", "A later"):
            run = partial(cpu_seconds, HF_ASSETS_CACHE=cache, HF_HUB_OFFLINE="1")
            baseline = run(work.format("recipe import EncoderRecipe"), released)
            compare(f"{start} start of the encoder", baseline, run(work.format("config import EncoderConfig")), "none")
