"""What every section of a settings file shares: strictness, paths, durations and readable errors."""

import pkgutil
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from forechart.errors import StudyError
from forechart.errors import suggestion as suggestion

GAP = "FILL IN"  # what a drafted study has where a person must choose

_HOURS_PER_UNIT = {"h": 1, "d": 24, "w": 7 * 24, "y": 365 * 24}
_MAX_HOURS = 150 * _HOURS_PER_UNIT["y"]
_DURATION = re.compile(r"(?P<amount>\d+(?:\.\d+)?) ?(?P<unit>[hdwy])")
_FOLDER_NAME = re.compile(r"\w[\w.+-]{0,59}")


class Section(BaseModel):
    """The base class of all settings. They are immutable, and an unknown key is refused with a suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggestion(str(key), list(cls.model_fields))}")
                if gap := _path_of_gap(str(key), given[key]):
                    raise ValueError(f"'{gap}' still says \"{GAP}\". Fill it in, or comment out its section.")
        return given


def _path_of_gap(key: str, value: Any) -> str | None:
    """Return the dotted key of the first value that a draft left to be filled in."""
    if isinstance(value, Mapping):
        if any(str(inner).startswith(GAP) for inner in value):
            return key
        paths = (_path_of_gap(f"{key}.{inner}", item) for inner, item in value.items())
    elif isinstance(value, list):
        paths = (
            _path_of_gap(f"{key}.{number}" if isinstance(item, Mapping) else key, item)
            for number, item in enumerate(value, 1)
        )
    else:
        return key if isinstance(value, str) and value == GAP else None
    return next(filter(None, paths), None)


def duration(text: str) -> timedelta:
    """Parse a duration such as "12h", "2d", "4w" or "1y". A year is 365 days."""
    if parsed := _DURATION.fullmatch(text.strip().lower()):
        hours = float(parsed["amount"]) * _HOURS_PER_UNIT[parsed["unit"]]
        if hours <= _MAX_HOURS:
            return timedelta(hours=hours)
    raise ValueError(f"'{text}' is no duration. Write it like '12h', '2d', '4w' or '1y'.")


@dataclass(frozen=True)
class DurationCheck:
    """Accepts text that is a duration, or one of the `words`."""

    words: tuple[str, ...]

    def __call__(self, text: str) -> str:
        if text not in self.words:
            try:
                duration(text)
            except ValueError as error:
                alternatives = f" It may also be {' or '.join(map(repr, self.words))}." if self.words else ""
                raise ValueError(f"{error}{alternatives}") from None
        return text


def duration_or(*words: str) -> AfterValidator:
    """Return a validator of text that is a duration, or one of these words."""
    return AfterValidator(DurationCheck(words))


def _resolve_from_study_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).resolve()


def _refuse_a_number(given: Any, info: ValidationInfo) -> Any:
    """Refuse a date such as 2021, which pydantic would read as seconds since 1970."""
    if isinstance(given, int | float) or (isinstance(given, str) and given.isdigit()):
        raise ValueError(f"write a whole date, as in {info.field_name} = 2021-01-01.")
    return given


def checked_name(name: str) -> str:
    """Return the name, or refuse it if it could not also name a folder."""
    if not _FOLDER_NAME.fullmatch(name):
        raise ValueError("a name is also a folder's: use up to 60 letters, digits and . _ + -")
    return name


def as_list(given: Any) -> Any:
    """Wrap a single value in a list, so that a setting may be given as either."""
    return [given] if isinstance(given, str | int | Path | Mapping) else given


Duration = Annotated[str, duration_or()]
Day = Annotated[date, BeforeValidator(_refuse_a_number)]
StudyPath = Annotated[Path, AfterValidator(_resolve_from_study_folder)]
Name = Annotated[str, AfterValidator(checked_name)]
OneOrMore = BeforeValidator(as_list)


def chosen_by(key: str, registry: Mapping[str, str]) -> BeforeValidator:
    """Return a validator that reads a section with the settings class that its `key` names in the registry."""

    def validate(given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, Mapping):
            return given
        if key not in given:
            raise ValueError(f"'{key}' is missing. The choices are: {', '.join(registry)}.")
        name = str(given[key])
        if name not in registry:
            raise ValueError(f"'{name}' is no {key}. {suggestion(name, list(registry))}")
        return pkgutil.resolve_name(registry[name]).model_validate(given, context=info.context)

    return BeforeValidator(validate)


def relative_to(settings: Any, folder: Path) -> Any:
    """Return dumped settings in which each path within `folder` starts from there."""
    if isinstance(settings, dict):
        return {key: relative_to(value, folder) for key, value in settings.items()}
    if isinstance(settings, list):
        return [relative_to(value, folder) for value in settings]
    if isinstance(settings, str) and Path(settings).is_relative_to(folder):
        return Path(settings).relative_to(folder).as_posix()
    return settings


def without_paths(settings: Any) -> Any:
    """Return dumped settings with every path blanked, so that their fingerprint survives a move of the files."""
    if isinstance(settings, dict):
        return {key: without_paths(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [without_paths(value) for value in settings]
    return "(path)" if isinstance(settings, Path | str) and Path(settings).is_absolute() else settings


SectionT = TypeVar("SectionT", bound=Section)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, and raise a `StudyError` with a hint if that fails."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, IsADirectoryError):
        raise StudyError(f"{path} is not a file.", "Check the path; `forechart init` writes a study.") from None
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise StudyError(
            f"{path} is not valid TOML: {error}.",
            "Put text in quotes, and write Windows paths with / or in 'single quotes'.",
        ) from None


def validated(section: type[SectionT], given: Mapping[str, Any], *, folder: Path, source: str) -> SectionT:
    """Validate settings, or raise a `StudyError` that lists their problems.

    Relative paths are taken from `folder`. `source` names the settings in the error.
    """
    try:
        return section.model_validate(given, context={"folder": folder})
    except ValidationError as error:
        raise StudyError(_describe_problems(error, given, source)) from None


def _describe_problems(error: ValidationError, given: Mapping[str, Any], source: str) -> str:
    """Return one line per faulty key. A key whose type is a union has a message for each member."""
    messages_by_key: dict[str, list[str]] = {}
    for problem in error.errors():
        key = _key_path(given, problem["loc"], missing=problem["type"] == "missing")
        message = problem["msg"].removeprefix("Value error, ").replace("Field required", "is missing")
        if problem["type"] == "string_type" and type(problem["input"]) in (int, float):
            message = 'write it in quotes, and a duration with its unit, as in "24h".'
        if problem["type"] == "too_short":
            if key in messages_by_key:  # it is short only because its items were refused
                continue
            message = "is empty."
        messages_by_key.setdefault(key, []).append(message)
    lines = []
    for key, messages in messages_by_key.items():
        place = f"{source}, {key}" if key else source
        lines.append(f"{place}: {'; or '.join(dict.fromkeys(messages))}")
    return "\n".join(lines)


def _key_path(given: Any, location: tuple[int | str, ...], *, missing: bool) -> str:
    """Return the dotted keys that lead to a problem, without the names that pydantic gives to union members."""
    keys = []
    for key in location:
        if isinstance(given, Mapping) and key in given:
            keys.append(str(key))
            given = given[key]
        elif isinstance(given, list) and isinstance(key, int):
            given = given[key]
    return ".".join([*keys, str(location[-1])] if missing else keys)
