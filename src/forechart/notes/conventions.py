"""How an encoder's makers meant it to be used: its pooling, normalisation and prompt.

They are read from the files that sentence-transformers saves beside the weights.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from forechart.errors import StudyError
from forechart.notes.config import EncoderConfig, Pooling
from forechart.notes.hub import fetch_file
from forechart.progress import warn
from forechart.storage import read_json

_MODULES_FILE = "modules.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
# Each mode under its present name and its older one
_POOLINGS: dict[tuple[str, str], Pooling] = {
    ("cls", "pooling_mode_cls_token"): "first",
    ("mean", "pooling_mode_mean_tokens"): "mean",
    ("max", "pooling_mode_max_tokens"): "max",
    ("lasttoken", "pooling_mode_lasttoken"): "last",
    ("weightedmean", "pooling_mode_weightedmean_tokens"): "weighted_mean",
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"): "sum_over_sqrt_length",
}
# The default encoder's conventions are known, so a cache that lacks those files needs no network.
_NORMALISED = ("sentence-transformers/all-MiniLM-L6-v2",)
# E5's prompt is in none of its files. Its model card asks for this one when vectors serve as features.
_E5_NAME, _E5_PROMPT = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?"), "query: "


def with_conventions(config: EncoderConfig, folder: Path) -> EncoderConfig:
    """Return the config with the encoder's own pooling and prompt, where it leaves them open."""
    is_open = config.pooling is None or config.prompt is None
    if is_open and not config.is_local and config.source not in _NORMALISED:
        _fetch_files(config.source, folder)
    try:
        own = _own_pooling(config.source, folder) if config.pooling is None else {}
        if config.prompt is None:
            own["prompt"] = _own_prompt(config.source, folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise StudyError(
            f"The pooling or the prompt of the encoder '{config.source}' cannot be read from its files.",
            "Download all of its files again, or set text_pooling and text_prompt.",
        ) from None
    return config.model_copy(update=own)


def _fetch_files(source: str, snapshot: Path) -> None:
    """Add the files of conventions to a cached encoder. Transformers leaves them out of its downloads."""
    fetch = partial(fetch_file, source, snapshot)
    try:
        if modules := fetch(_MODULES_FILE):
            if pooling_file := _pooling_file(_module_paths(modules)):
                fetch(pooling_file)
            fetch(_PROMPTS_FILE)
    except Exception:  # the hub's client, the network and a read-only cache each have their own errors
        warn(
            f"The cached copy of the encoder '{source}' may lack the files that give its pooling and prompt, and they "
            "could not be downloaded. Without them, the mean of its tokens is used, which may not be what its authors "
            "intended. Give a folder with all of its files as `encoder`, or set text_pooling and text_prompt."
        )


def _module_paths(file: Path) -> dict[str, str]:
    """Return each module's subfolder, by the name of its class."""
    return {module["type"].rpartition(".")[2]: module["path"] for module in read_json(file)}


def _pooling_file(modules: dict[str, str]) -> str | None:
    return f"{modules['Pooling']}/config.json" if "Pooling" in modules else None


def _own_pooling(source: str, folder: Path) -> dict[str, Any]:
    modules = _module_paths(folder / _MODULES_FILE) if (folder / _MODULES_FILE).is_file() else {}
    if not (pooling_file := _pooling_file(modules)):
        return {"pooling": "mean", "normalise": source in _NORMALISED}
    saved = read_json(folder / pooling_file)
    named = saved.get("pooling_mode") or []
    named = [named] if isinstance(named, str) else named
    modes = [pooling for (name, flag), pooling in _POOLINGS.items() if name in named or saved.get(flag)]
    if len(modes) != 1:
        raise StudyError(f"The encoder '{source}' pools its tokens in {len(modes)} ways.", "Set text_pooling to one.")
    return {"pooling": modes[0], "normalise": "Normalize" in modules, "pools_prompt": saved.get("include_prompt", True)}


def _own_prompt(source: str, folder: Path) -> str:
    """Return the encoder's default prompt, or else its prompt for documents."""
    saved = read_json(folder / _PROMPTS_FILE) if (folder / _PROMPTS_FILE).is_file() else {}
    prompts = saved.get("prompts") or {}
    for name in (saved.get("default_prompt_name"), *_DOCUMENT_PROMPTS):
        if prompts.get(name):
            return str(prompts[name])
    return _E5_PROMPT if _E5_NAME.fullmatch(Path(source).name.lower()) else ""
