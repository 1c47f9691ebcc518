"""Writing that a kill cannot leave half done, readable by the owner alone."""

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
_CODE_SUFFIXES = (".py", ".toml", ".html", ".css", ".js")


def private_folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    path.chmod(0o700)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at. It takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=path.parent))
    try:
        draft = scratch / "new" / path.name
        draft.parent.mkdir()
        yield draft
        for written in (draft, *draft.rglob("*")):
            if written.is_file():
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
            written.chmod(0o700 if written.is_dir() else 0o600)
        if draft.is_dir() and path.is_dir():
            path.rename(scratch / "old")
        draft.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def file_fingerprint(path: Path) -> str:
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
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
