"""Frames in place of files.

A frame in a study stands for a Parquet file in an imaginary folder. Each verb writes those files to a private folder
before it starts, so that frames and files are read by the same code.
"""

import re
import sys
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import polars as pl
from pydantic import BaseModel

from forechart.errors import InputError, StudyError

if TYPE_CHECKING:
    import pandas as pd

Frame: TypeAlias = "pl.DataFrame | pl.LazyFrame | pd.DataFrame"
Frames = dict[str, pl.DataFrame]  # by the path of their file within the folder
T = TypeVar("T")

TABLE_SECTIONS = ("events", "notes", "stays", "subjects")
_IN_MEMORY = Path("/(in memory)").resolve()
_FILE_ENDING = re.compile(r"\.(csv|tsv|psv|txt|parquet|feather|xls[xm]?|\*)(\.gz)?$", re.IGNORECASE)


def is_frame(given: object) -> TypeGuard[Frame]:
    pandas = sys.modules.get("pandas")  # whoever has a pandas frame has imported pandas
    return isinstance(given, pl.DataFrame | pl.LazyFrame) or (
        pandas is not None and isinstance(given, pandas.DataFrame)
    )


def as_polars(frame: Frame) -> pl.DataFrame:
    """Convert a polars or pandas frame. A pandas index counts as columns if it has names."""
    if not is_frame(frame):
        raise InputError(f"A {type(frame).__name__} is no table.", "Give a polars or pandas frame, or a file's path.")
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    flat = frame.reset_index(level=named_levels) if named_levels else frame
    if flat.columns.has_duplicates:
        raise StudyError("A frame has two columns of one name.", "Rename or drop one of them.")
    return pl.DataFrame([_from_pandas(column).alias(str(name)) for name, column in flat.items()])


def _from_pandas(column: "pd.Series[Any]") -> pl.Series:
    from pyarrow import ArrowException, array

    try:
        return pl.Series(array(column, from_pandas=True))
    except (ArrowException, OverflowError):  # a column of mixed types, such as 7.2 and "120/80", is read as text
        return pl.Series(array(column.astype("string"), from_pandas=True))


def extract_frames(study: Mapping[str, Any]) -> tuple[dict[str, Any], Frames]:
    """Return the study with a path in place of each frame, and the frames."""
    frames: Frames = {}

    def replaced(given: Any, keys: tuple[str, ...]) -> Any:
        if isinstance(given, Mapping):
            return {key: replaced(value, (*keys, str(key))) for key, value in given.items()}
        if not is_frame(given):
            return given
        stem = re.sub(r"\W", "_", "_".join(key for key in keys if key not in ("task", "path"))) or "labels"
        file = f"{stem}.parquet" if f"{stem}.parquet" not in frames else f"{stem}_{len(frames)}.parquet"
        frames[file] = as_polars(given)
        return _IN_MEMORY / file

    sections = dict(study)
    if isinstance(sections.get("data"), Mapping):
        sections["data"], data_frames = extract_data_frames(sections["data"])
        frames.update(data_frames)
    return replaced(sections, ()), frames


def extract_data_frames(data: Mapping[str, Any]) -> tuple[dict[str, Any], Frames]:
    """Return the [data] section with paths in place of its frames, and the frames."""
    section, tables = dict(data), _tables_of_path(data)
    has_folder = ("path" in data or "url" in data) and not tables
    for name in TABLE_SECTIONS:
        entries = data.get(name, [])
        entries = list(entries) if isinstance(entries, list | tuple) else [entries]
        if entries:
            stems = [name] if len(entries) == 1 else [f"{name}-{number + 1}" for number in range(len(entries))]
            section[name] = [_with_files(*pair, tables) for pair in zip(entries, stems, strict=True)]
            if name in tables and [{k: v for k, v in one.items() if v} for one in section[name]] == [{"files": [name]}]:
                del section[name]  # a table under our own names needs no mapping
    if not tables:
        return dict(data), {}
    if has_folder:
        raise StudyError("data has both a `path` and frames.", "Give every table as a frame, or every one as a file.")
    for name in tables:
        if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name:
            raise StudyError(f"data: '{name}' cannot name a table.", "Use a name such as 'events' or 'hosp/patients'.")
    frames = {f"data/{name}.parquet": as_polars(frame) for name, frame in tables.items()}
    return {"format": "tables", **section, "path": _IN_MEMORY / "data"}, frames


def _tables_of_path(data: Mapping[str, Any]) -> dict[str, Frame]:
    """Return the tables of a `path` that is a dict of frames, or one frame of events."""
    path = data.get("path")
    if is_frame(path):
        return {"data/0" if data.get("format") == "meds" else "events": path}
    if not isinstance(path, Mapping):
        return {}
    if not all(map(is_frame, path.values())):
        raise StudyError("data.path is a dict, but not all of its values are frames.", "Give a frame for each table.")
    return {_FILE_ENDING.sub("", str(name)): frame for name, frame in path.items()}


def _with_files(entry: Any, stem: str, tables: dict[str, Frame]) -> Any:
    """Return a table's mapping with `files` naming entries of `tables`, to which its own frame is added."""
    mapping = {"files": entry} if is_frame(entry) else entry
    if isinstance(mapping, Mapping) and mapping.get("table") and tables:
        mapping = {**mapping, "files": mapping["table"], "table": None}
    if not isinstance(mapping, Mapping) or "files" not in mapping:
        return entry
    if is_frame(mapping["files"]):
        tables[stem] = mapping["files"]
        return {**mapping, "files": [stem]}
    patterns = [mapping["files"]] if isinstance(mapping["files"], str | Path) else mapping["files"]
    files = []
    for pattern in map(str, patterns):
        matches = [name for name in tables if fnmatch(name, _FILE_ENDING.sub("", pattern))]
        files += [f"{name}.parquet" if "/" in name else name for name in matches] or [pattern]
    return {**mapping, "files": files}


def write_frames(frames: Frames, folder: Path) -> None:
    for name, frame in frames.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame([_storable(column) for column in frame]).rechunk().write_parquet(folder / name)


def _storable(column: pl.Series) -> pl.Series:
    """Return a column of Python objects or of structs as text, since Parquet cannot hold all of those."""
    if column.dtype not in (pl.Object, pl.Struct):
        return column
    return pl.Series(column.name, [None if cell is None else str(cell) for cell in column], pl.String)


def relocated(settings: T, folder: Path) -> T:
    """Return the settings with the path of each frame pointing into the folder that `write_frames` wrote."""
    moved: Any = settings
    if isinstance(settings, Path) and settings.is_relative_to(_IN_MEMORY):
        moved = folder / settings.relative_to(_IN_MEMORY)
    elif isinstance(settings, BaseModel):
        changed = {name: relocated(getattr(settings, name), folder) for name in settings.model_fields_set}
        moved = settings.model_copy(update=changed)
    elif isinstance(settings, dict):
        moved = {key: relocated(value, folder) for key, value in settings.items()}
    elif isinstance(settings, tuple):
        moved = tuple(relocated(value, folder) for value in settings)
    result: T = moved
    return result
