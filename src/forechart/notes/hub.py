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


def fetch_file(source: str, snapshot: Path, name: str) -> Path | None:
    """Return a file of an encoder that is in the hub's cache, or None if the encoder has no such file.

    The hub is asked only if the cache has neither the file nor a record that there is none.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    cache, commit = snapshot.parents[2], snapshot.name  # CACHE/REPOSITORY/snapshots/COMMIT
    cached = try_to_load_from_cache(source, name, cache_dir=cache, revision=commit)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(source, name, cache_dir=cache, revision=commit))
    except LocalEntryNotFoundError:  # the hub did not answer
        raise
    except EntryNotFoundError:
        return None
