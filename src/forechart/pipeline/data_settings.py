"""The [data] section that a model keeps, and the one with which it reads new data."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from forechart.errors import InputError
from forechart.models.model import Model
from forechart.pipeline.rename_check import require_renames_keep_redaction
from forechart.pipeline.rename_table import read_renames
from forechart.pipeline.sql_arguments import refuse_url_in_command
from forechart.study.data import Data
from forechart.study.frames import (
    TABLE_SECTIONS,
    Frame,
    Frames,
    as_polars,
    extract_data_frames,
    is_frame,
)
from forechart.study.renames import RenamesLike
from forechart.study.section import read_toml, validated
from forechart.study.sql import names_a_database

DataLike: TypeAlias = "str | PathLike[str] | Mapping[str, Any] | Data | Frame"
_KEYS_OF_ANY_FORMAT = ("timezone", "summary_types", "rename")


def portable_settings(data: Data) -> dict[str, Any]:
    """Return the [data] section for a model's card: without its URL, its queries or any absolute path."""

    def within_the_folder(pattern: str) -> str:
        path = Path(pattern)
        if not path.is_absolute():
            return pattern
        return path.relative_to(data.path).as_posix() if data.path and path.is_relative_to(data.path) else path.name

    settings = data.model_dump(
        mode="json", exclude={"path", "url", "schemas", "synthetic"}, exclude_none=True, exclude_defaults=True
    )
    for section in TABLE_SECTIONS:
        for mapping in settings.get(section, []):
            mapping.pop("query", None)
            if "table" not in mapping:
                mapping["files"] = [within_the_folder(pattern) for pattern in mapping.get("files", [])]
    return settings | {"lab_delay": data.lab_delay, "culture_delay": data.culture_delay}


def data_settings(
    trained_with: Mapping[str, Any], data: DataLike, overrides: Mapping[str, Any], rename: RenamesLike | None = None
) -> tuple[Data, Frames]:
    """Return the [data] section for new data, and any frames in it.

    A study file or a dict of [data] keys says everything. A folder, a database or bare frames take the format and
    the mapping of the training data. `rename` adds to either.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if overrides.get("format", trained_with["format"]) != trained_with["format"]:
        trained_with = _for_format(trained_with, overrides["format"])
    folder, source = Path(), "The data settings"
    section: Mapping[str, Any]
    if isinstance(data, Data):
        section = data.model_dump(exclude_unset=True)
    elif isinstance(data, Mapping):
        section = _for_frames(trained_with, data) if data and all(map(_is_frames, data.values())) else data
    elif not isinstance(data, str | PathLike):
        if not is_frame(data):
            raise InputError(f"A {type(data).__name__} cannot be read as data.", "Give a folder, a frame or a dict.")
        is_meds = trained_with["format"] == "meds"
        section = {**trained_with, "path": data} if is_meds else _for_frames(trained_with, {"events": data})
    elif names_a_database(str(data)):
        if not isinstance(data, str):
            refuse_url_in_command(str(data), "--data")
        section = {**trained_with, "url": str(data)}
    elif Path(data).suffix == ".toml":
        section, folder, source = read_toml(Path(data)).get("data", {}), Path(data).parent, f"{data}, [data]"
    else:
        section = {**trained_with, "path": Path(data)}
    section, frames = extract_data_frames({**section, **overrides})
    return validated(Data, section, folder=folder, source=source).with_renames(read_renames(rename)), frames


def data_settings_for(
    model: Model, data: DataLike, overrides: Mapping[str, Any], rename: RenamesLike | None
) -> tuple[Data, Frames]:
    """Return the `data_settings` of what a model is to read. Refuse renames that would undo its redaction."""
    settings, frames = data_settings(model.card.data, data, overrides, rename)
    require_renames_keep_redaction(settings, model.task.rules)
    return settings, frames


def _is_frames(given: Any) -> bool:
    return is_frame(given) or (isinstance(given, list | tuple) and bool(given) and all(map(is_frame, given)))


def _for_format(trained_with: Mapping[str, Any], data_format: str) -> dict[str, Any]:
    """Return those of the training data's settings that also hold for data of another format."""
    return {key: value for key, value in trained_with.items() if key in _KEYS_OF_ANY_FORMAT} | {"format": data_format}


def _for_frames(trained_with: Mapping[str, Any], frames: Mapping[str, Any]) -> dict[str, Any]:
    """Return the [data] section for frames that are named after the training data's files, or after our own tables."""
    if not set(frames) <= set(TABLE_SECTIONS):
        return {**trained_with, "path": frames}
    if trained_with["format"] != "tables":
        trained_with = _for_format(trained_with, "tables")
    section = {key: value for key, value in trained_with.items() if key not in TABLE_SECTIONS}
    for name, given in frames.items():
        tables = [as_polars(frame) for frame in (given if isinstance(given, list | tuple) else [given])]
        mappings = trained_with.get(name) or [{}]
        if len(mappings) not in (1, len(tables)):
            raise InputError(
                f"The model was trained on {len(mappings)} tables of {name}, and each has its own mapping.",
                "Give a list with a frame for each, in the study's order, or name each frame after its file.",
            )
        section[name] = [_mapping_of(table, mappings[place % len(mappings)]) for place, table in enumerate(tables)]
    return section


def _mapping_of(table: pl.DataFrame, trained_with: Mapping[str, Any]) -> dict[str, Any]:
    """Return a training table's mapping for a frame, whose columns may go by the file's names or by ours."""
    renamed = {
        column: header
        for column, header in trained_with.get("columns", {}).items()
        if header in table.columns or column not in table.columns
    }
    return {**trained_with, "columns": renamed, "files": table, "table": None}
