"""Write files atomically and for their owner alone, and fingerprint files and settings."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"
_CODE_SUFFIXES = (".py", ".toml", ".html", ".css", ".js", ".svg", ".tsv")
_OWNER_ONLY_FOLDER = 0o700
_OWNER_ONLY_FILE = 0o600


def private_folder(path: Path) -> Path:
    """Create a folder if need be, make it owner-only, and return it."""
    path.mkdir(parents=True, exist_ok=True, mode=_OWNER_ONLY_FOLDER)
    path.chmod(_OWNER_ONLY_FOLDER)
    return path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which replaces `path` when the block ends without an error.

    A process that is killed therefore never leaves `path` half written.
    """
    path.parent.mkdir(parents=True, exist_ok=True, mode=_OWNER_ONLY_FOLDER)
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=path.parent))
    try:
        draft = scratch / "new" / path.name
        draft.parent.mkdir()
        yield draft
        _sync_and_restrict(draft)
        if draft.is_dir() and path.is_dir():  # a folder cannot replace one that has files in it
            path.rename(scratch / "old")
        draft.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _sync_and_restrict(root: Path) -> None:
    """Flush a file, or every file in a folder, to disk, and make all of it owner-only."""
    for path in (root, *root.rglob("*")):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        path.chmod(_OWNER_ONLY_FOLDER if path.is_dir() else _OWNER_ONLY_FILE)


def write_text(path: Path, text: str) -> None:
    """Write an owner-only UTF-8 file atomically."""
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write an owner-only JSON file atomically."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def file_fingerprint(path: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def code_fingerprint(*left_out: str) -> str:
    """Hash forechart's own files, less the subpackages that are `left_out`.

    Cached work is keyed by this and not by the version number, which stays the same while the code is being changed.
    """
    package = Path(__file__).parent
    files = {path.relative_to(package).as_posix(): path for path in package.rglob("*") if path.suffix in _CODE_SUFFIXES}
    return fingerprint({name: file_fingerprint(path) for name, path in files.items() if not name.startswith(left_out)})


def fingerprint(*parts: Any) -> str:
    """Return the SHA-256 of values written as JSON with sorted keys. Any other kind of value counts as its `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
