"""Finding an encoder's files, in a folder or in the Hugging Face cache."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from forechart.caches import usable_folder
from forechart.errors import StudyError
from forechart.notes.config import EncoderConfig


def download_folder() -> Path:
    """Return the cache that downloads go to."""
    return usable_folder(constants.HF_HUB_CACHE)


def find_folder(config: EncoderConfig) -> Path | None:
    """Return the folder that has this encoder, or None if it must be downloaded.

    A folder in the hub's cache is named after the commit. Given a name and not that folder, the hub's client would go
    to the network even for files that it has, and a firewall would make it wait.
    """
    from huggingface_hub import try_to_load_from_cache

    if Path(config.source).is_dir():
        return Path(config.source)
    if Path(config.source).is_absolute():
        raise StudyError(
            f"The encoder's folder {config.source} is not there.",
            "If it has moved, give its new place with --encoder, or with `encoder=` in Python.",
        )
    for cache in (constants.HF_HUB_CACHE, download_folder()):  # the usual one may be filled, yet read-only
        with suppress(ValueError, OSError, RuntimeError):  # not a name on the hub, or a cache that cannot be read
            cached = try_to_load_from_cache(config.source, "config.json", cache_dir=cache, revision=config.revision)
            if isinstance(cached, str):
                return Path(cached).parent
    return None
