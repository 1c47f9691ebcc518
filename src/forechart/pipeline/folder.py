"""The run folder. It takes one run at a time, never replaces someone else's files, and keeps finished steps."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from forechart.errors import InputError
from forechart.models.card import read_card
from forechart.progress import say
from forechart.storage import (
    PARTIAL_PREFIX,
    atomic_write,
    file_fingerprint,
    fingerprint,
    private_folder,
    read_json,
    write_json,
)

FORMAT = 2
VERSION = version("forechart")
_MANIFEST, _LOCK = "manifest.json", ".lock"
SHAREABLE = ("report.html", "figures", "tables")
LEAKS_FILE = "leaks.csv"
BASELINES_FOLDER = "baselines"
RESULT_FILES = ("predictions.parquet", "metrics.csv", LEAKS_FILE, *SHAREABLE)
# All that forechart keeps in a folder of its own, at the top level.
_RESERVED = (
    *(*RESULT_FILES, "cohort.parquet"),
    *("models", BASELINES_FOLDER, "folds", "training", "superseded", "inputs", "work"),
)
_EXPORTED = ("data", "metadata", "labels")


def read_manifest(path: Path) -> dict[str, Any] | None:
    """Return the folder's manifest, if forechart wrote one there."""
    try:
        manifest: dict[str, Any] = read_json(path / _MANIFEST)
        is_newer = manifest["forechart"] and manifest["format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if is_newer:
        raise InputError(f"{path} was written by a newer forechart.", "Upgrade, or choose another folder.")
    return manifest


def _stamped(manifest: dict[str, Any] | None, purpose: str) -> dict[str, Any]:
    """Return the manifest, or a new one, with the version and format that are about to write to its folder."""
    return (manifest or {"purpose": purpose, "steps": {}}) | {"forechart": VERSION, "format": FORMAT}


class RunFolder:
    """A locked folder, whose manifest records the key of each finished step."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self.manifest = path, manifest
        self.work = private_folder(path / "work")
        self.cache = self.work / "vectors"
        self.models = path / "models"
        self.training = path / "training"  # what training found. A model cannot be reported again without it.
        self.inputs = path / "inputs"  # the frames that the study was given

    def folds(self, count: int) -> list["RunFolder"]:
        """Return a folder for each fold of a cross-validation. They share this one's lock and note vectors.

        Any further folds of an earlier run are kept under `superseded`, where they cannot pass for this run's.
        """
        for place in sorted(self.path.glob("folds/*")):
            if place.name.isdigit() and int(place.name) > count:
                say(f"The earlier fold {place.name} is now in {self._supersede(place, f'fold {place.name}')}")
        folders = []
        for number in range(1, count + 1):
            path = private_folder(private_folder(self.path / "folds") / str(number))
            folder = RunFolder(path, _stamped(read_manifest(path), "fold"))
            folder.cache = self.cache
            folders.append(folder)
        return folders

    def install_model(self, draft: Path, name: str) -> None:
        """Move a saved model into place. A different one that was there is kept, under `superseded`."""
        place = private_folder(self.models) / name
        if place.exists() and _files_of(place) == _files_of(draft):
            self.remove(place)
        elif place.exists():
            say(f"{name}: the earlier model is now in {self._supersede(place, name)}")
        draft.rename(place)

    def _supersede(self, place: Path, name: str) -> Path:
        """Move a folder to the next free number under `superseded/NAME`, and return that path."""
        earlier = private_folder(private_folder(self.path / "superseded") / name)
        return place.rename(next(path for number in itertools.count(1) if not (path := earlier / str(number)).exists()))

    def record(self, **entries: Any) -> None:
        self.manifest.update(entries)
        write_json(self.path / _MANIFEST, self.manifest)

    def is_done(self, name: str, key: str, *outputs: Path) -> bool:
        return self.manifest["steps"].get(name, {}).get("key") == key and all(path.exists() for path in outputs)

    @contextmanager
    def doing(self, name: str, key: str) -> Iterator[None]:
        """Record a step once it is done. Its old record goes first, so a kill cannot leave outputs under that key."""
        self.manifest["steps"].pop(name, None)
        self.record()
        started = time.monotonic()
        yield
        self.manifest["steps"][name] = {"key": key, "seconds": round(time.monotonic() - started, 1)}
        self.record()

    def cached_table(self, name: str, key: Any, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Return a step's table, which is computed only if all that `key` holds is new."""
        path, key = self.work / f"{name}.parquet", fingerprint(key)
        if not self.is_done(name, key, path):
            with self.doing(name, key), atomic_write(path) as draft:
                compute().write_parquet(draft)
        return pl.read_parquet(path, glob=False)

    def remove(self, *paths: Path) -> None:
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _files_of(model: Path) -> dict[str, str]:
    return {file.relative_to(model).as_posix(): file_fingerprint(file) for file in model.rglob("*") if file.is_file()}


def refuse_reserved(path: Path) -> None:
    """Refuse to write in the place of a run's own files, or into a folder that is made to be shared."""
    resolved = path.resolve()
    for folder in resolved.parents:
        top_name = resolved.relative_to(folder).parts[0].lower()
        manifest = read_manifest(folder)
        reserved = _EXPORTED if manifest and manifest.get("purpose") == "export" else _RESERVED
        if (manifest and top_name in reserved) or _is_model_folder(folder):
            raise InputError(
                f"{path} would replace or lie among the files of {folder}, which may be shared.",
                "Write it somewhere else.",
            )


def _is_model_folder(folder: Path) -> bool:
    try:
        read_card(folder)
    except (InputError, OSError):
        return False
    return True


@contextmanager
def claimed(path: Path, purpose: str) -> Iterator[RunFolder]:
    """Lock a new folder, or one that was made for the same purpose, and clear away what a killed run left in it."""
    refuse_reserved(path)
    manifest = read_manifest(path)
    own_leftovers = (_LOCK, PARTIAL_PREFIX, ".DS_Store")
    if path.is_file() or (
        manifest is None and path.exists() and any(not p.name.startswith(own_leftovers) for p in path.iterdir())
    ):
        raise InputError(f"{path} holds files that are not a forechart {purpose}.", "Give --out a new or empty folder.")
    if manifest and manifest["purpose"] != purpose:
        raise InputError(f"{path} holds a forechart {manifest['purpose']}.", f"Give the {purpose} a folder of its own.")
    lock = FileLock(private_folder(path) / _LOCK, mode=0o600)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {path}.", "Wait for it, or choose another folder.") from None
    try:
        manifest = _stamped(read_manifest(path), purpose)
        write_json(path / _MANIFEST, manifest)
        folder = RunFolder(path, manifest)
        folder.remove(*list(path.rglob(f"{PARTIAL_PREFIX}*")))
        yield folder
    finally:
        lock.release()
