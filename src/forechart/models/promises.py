"""Testing a trained estimator against the promises, on any timeline."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from forechart.errors import PromiseError
from forechart.models.estimator import Estimator
from forechart.models.scoring import score_all
from forechart.tasks.moments import latest_moments
from forechart.timeline import Timeline
from forechart.timeline.schema import MOMENTS

TOLERANCE = 1e-5
_PICKLE_HEADERS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def require_no_lookahead(
    estimator: Estimator, timeline: Timeline, moments: pl.DataFrame, labels: int, sample_size: int
) -> None:
    """Raise a PromiseError if a moment's score depends on later facts, or on other subjects.

    A moment that is scored alone is handed nothing but its own past. So its score must be the same when it is scored
    beside later moments of its subject, which bring the later facts with them, and beside other subjects.
    """
    sample = moments.select(*MOMENTS).sample(min(sample_size, moments.height), seed=0)
    if sample.is_empty():
        return
    subjects = sample["subject_id"].unique()
    timeline = timeline.transformed(lambda events: events, None, subjects)  # held in memory, for many small reads
    their_moments = moments.select(*MOMENTS).join(sample, on="subject_id", how="semi")
    # Each moment again at the end of its subject's record, so that it is of the task's own kind.
    record_ends = latest_moments(timeline, None, subjects).select("subject_id", "prediction_time")
    late_moments = sample.drop("prediction_time").join(record_ends, on="subject_id").select(*MOMENTS)
    others = pl.concat([their_moments, late_moments])

    def scores(scored: pl.DataFrame, beside: pl.DataFrame | None = None) -> np.typing.NDArray[np.float32]:
        together = scored if beside is None else pl.concat([scored, beside])
        return score_all(estimator, timeline, together, labels)[: scored.height]

    one_by_one = list(sample.iter_slices(1))
    alone = np.concatenate([scores(moment) for moment in one_by_one])
    _require_same(
        alone,
        np.concatenate([scores(moment) for moment in one_by_one]),
        "when the same moment was scored again",
        "Turn off dropout and other randomness in `predict`, and keep no state between calls.",
    )
    _require_same(
        alone,
        np.concatenate([scores(moment, others.filter(subject_id=moment["subject_id"][0])) for moment in one_by_one]),
        "when later moments of the same subject were scored with it, so it reads the future",
        "Iterate over `charts`, or read only rows `first` to `stop` of `charts.events` for each moment.",
    )
    _require_same(
        alone,
        scores(sample, others),
        "when other subjects were scored with it",
        "Learn means, scales and vocabularies in `fit`, and never from the batch that is being scored.",
    )


def _require_same(
    before: np.typing.NDArray[np.float32], after: np.typing.NDArray[np.float32], when: str, fix: str
) -> None:
    if (change := float(np.abs(before - after).max())) >= TOLERANCE:
        raise PromiseError(f"A score changed by {change:.2g} {when}.", fix)


def require_shareable(folder: Path, secrets: Iterable[str]) -> None:
    """Raise a PromiseError if a file in the folder is a pickle, or holds one of the ids, paths or texts."""
    encoded = [secret.encode(encoding) for secret in secrets for encoding in ("utf-8", "utf-32-le")]  # numpy's too
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        for content in _contents(file):
            if _is_pickle(content) and file.suffix != ".safetensors":
                raise PromiseError(
                    f"The estimator saves '{file.name}' with pickle, which runs code when it is loaded.",
                    "Use JSON, safetensors or skops.",
                )
            if any(secret in content for secret in encoded):
                raise PromiseError(
                    f"The estimator's '{file.name}' holds a subject's id, the text of one subject's note, or a path.",
                    "Save only what is learnt from many subjects.",
                )


def _is_pickle(content: bytes) -> bool:
    """Return whether the bytes are a pickle, or a NumPy array of objects, which is one too."""
    is_object_array = content.startswith(b"\x93NUMPY") and b"'|O'" in content.partition(b"\n")[0]
    return is_object_array or content.startswith(_PICKLE_HEADERS)


def _contents(file: Path) -> list[bytes]:
    """Return the file's bytes: decompressed if they are compressed, and member by member if it is an archive."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            return [archive.read(name) for name in archive.namelist()]
    content = file.read_bytes()
    for module in (zlib, gzip, bz2, lzma):
        with suppress(zlib.error, lzma.LZMAError, OSError, EOFError, ValueError):
            return [module.decompress(content)]
    return [content]
