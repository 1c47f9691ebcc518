"""Building TP-BERTa's lab encoder, from its published checkpoint or from scratch."""

import pickle
import re
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from forechart.errors import StudyError
from forechart.models.mihst.network.lab_encoders import TpBertaEncoder
from forechart.storage import read_json

NAME_TOKENS = 5  # a signal's name is cut to this many tokens
_WEIGHT_FILES = ("pytorch_models/best/pytorch_model.bin", "pytorch_model.bin", "model.safetensors")
_LOADING_ERRORS = (OSError, LookupError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError)


def from_scratch(names: list[str], width: int, heads: int) -> TpBertaEncoder:
    """Build a randomly initialised encoder whose vocabulary is the words of the signals' names."""
    token_ids: dict[str, int] = {}  # from 1, as 0 is CLS
    tokenized_names = []
    for name in names:
        words = re.findall(r"\w+", name.lower())
        tokenized_names.append([token_ids.setdefault(word, len(token_ids) + 1) for word in words])
    table, vocabulary = _name_table(tokenized_names, cls_token=0)
    return TpBertaEncoder(table, len(vocabulary), width, heads)


def from_checkpoint(folder: Path, names: list[str]) -> TpBertaEncoder:
    """Load the pretrained encoder from an unpacked TP-BERTa checkpoint, for the signals with these names."""
    try:
        weights = _load_weights(folder)
        tokenizer = transformers.RobertaTokenizer.from_pretrained(folder)
        heads = read_json(folder / "config.json")["num_attention_heads"]
        tokenized_names = [tokenizer(name, add_special_tokens=False)["input_ids"] for name in names]
        table, vocabulary = _name_table(tokenized_names, tokenizer.cls_token_id)
        first_bin_token = tokenizer.mask_token_id + 1  # the magnitude tokens follow RoBERTa's vocabulary
        return TpBertaEncoder.from_published(weights, table, vocabulary, first_bin_token, heads)
    except _LOADING_ERRORS as error:
        detail = f" (it lacks {error})" if isinstance(error, KeyError) else ""
        raise StudyError(
            f"{folder} is not a TP-BERTa checkpoint{detail}.",
            f"Give the unpacked folder, with config.json, the tokenizer's files and {_WEIGHT_FILES[0]}.",
        ) from None


def _load_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Read the first weight file that the folder has, without running any pickled code."""
    for name in _WEIGHT_FILES:
        path = folder / name
        if path.is_file():
            return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    raise FileNotFoundError(folder / _WEIGHT_FILES[0])


def _name_table(tokenized_names: list[list[int]], cls_token: int) -> tuple[torch.Tensor, list[int]]:
    """Return the names as indices into a vocabulary of only the tokens in use, and that vocabulary.

    The table has one row per name: CLS, then the name's tokens, padded with -1.
    """
    used_tokens = {token for name in tokenized_names for token in name[:NAME_TOKENS]}
    vocabulary = [cls_token, *sorted(used_tokens - {cls_token})]
    index_of = {token: index for index, token in enumerate(vocabulary)}
    table = torch.full((max(1, len(tokenized_names)), 1 + NAME_TOKENS), -1)
    table[:, 0] = index_of[cls_token]
    for row, name in enumerate(tokenized_names):
        indices = [index_of[token] for token in name[:NAME_TOKENS]]
        table[row, 1 : 1 + len(indices)] = torch.tensor(indices, dtype=torch.long)
    return table, vocabulary
