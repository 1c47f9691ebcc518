"""Checks and messages for data that was given as frames, and has been written to files to be read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forechart.errors import InputError
from forechart.progress import warn
from forechart.sources import locate_files
from forechart.study.data import Data


def require_frames_read(data: Data) -> None:
    """Refuse a frame whose name is that of no table. A standard format has tables that are never read, so only warn."""
    read = {path for paths in locate_files(data).values() for path in paths}
    unread = sorted(path.stem for path in data.folder.rglob("*.parquet") if path not in read)
    if unread and data.format == "tables":
        raise InputError(
            f"No table is named '{unread[0]}', so that frame would not be read.",
            "Name it events, notes, stays or subjects, or after a file of the training data.",
        )
    if unread:
        warn(f"These frames are not read: {', '.join(unread)}.")


@contextmanager
def naming_frames(folder: Path) -> Iterator[None]:
    """Have errors name the frame, and not its file in a temporary folder."""
    try:
        yield
    except InputError as error:
        file = re.escape(str(folder.resolve())) + r"(?:[\\/]data)?[\\/](\S+?)\.parquet"
        problem = re.sub(file, r"The frame '\1'", error.problem)
        if problem == error.problem:
            raise
        raise InputError(problem, error.fix) from None
