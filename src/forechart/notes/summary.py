"""What is needed of an encoder besides its weights. It is cached, so that an int8 encoder starts without torch."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import constants
from pydantic import BaseModel

from forechart.caches import usable_folder
from forechart.notes.int8.weights import ARCHITECTURES
from forechart.storage import file_fingerprint, fingerprint, read_json

_LOADED_SUFFIXES = (".json", ".txt", ".model", ".safetensors", ".bin")


class EncoderSummary(BaseModel, frozen=True):
    """An encoder's fingerprints, sizes and tokenizer."""

    fingerprint: str
    format_1_fingerprint: str
    width: int
    context_length: int  # the most tokens that one chunk can have
    parameters: int
    can_quantise: bool
    survives_int8: bool = False  # only an encoder that might run in int8 is tested
    tokenizer: str  # in the JSON of the tokenizers library


def cache_folder() -> Path:
    """Return the folder for summaries and int8 networks. It holds no patient data."""
    return usable_folder(f"{constants.HF_ASSETS_CACHE}/forechart/int8/default")


def summary_path(folder: Path) -> Path | None:
    """Return where the summary of the encoder in `folder` is cached, or None if it could not run in int8.

    The name is a hash of the encoder's files and of the code that reads them.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):  # loading the encoder will say what is wrong with it
        if read_json(folder / "config.json")["model_type"] in ARCHITECTURES:
            files = {path.name: file_fingerprint(path) for path in folder.iterdir() if path.suffix in _LOADED_SUFFIXES}
            key = fingerprint(files, package_fingerprint(), version("transformers"), version("tokenizers"))
            return cache_folder() / f"{key}.json"
    return None


def read_summary(path: Path | None) -> EncoderSummary | None:
    """Return a cached summary, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return EncoderSummary.model_validate_json(path.read_bytes()) if path else None
    return None


def package_fingerprint() -> str:
    """Hash the code that encodes notes."""
    return fingerprint([file_fingerprint(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])
