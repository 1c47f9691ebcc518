"""What every section of a settings file shares: strictness, paths, durations and readable errors."""

import difflib
import pkgutil
import re
import tomllib
from collections.abc import Mapping
from datetime import timedelta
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

_HOURS_IN = {"h": 1, "d": 24, "w": 7 * 24, "y": 365 * 24}
_LONGEST_HOURS = 150 * 365 * 24


def suggestion(word: str, choices: list[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"The choices are: {', '.join(choices)}."


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggestion(str(key), list(cls.model_fields))}")
        return given


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([hdwy])", text.strip().lower())
    if not found or (hours := float(found[1]) * _HOURS_IN[found[2]]) > _LONGEST_HOURS:
        raise ValueError(f"'{text}' is no duration. Write it like '12h', '2d', '4w' or '1y'.")
    return timedelta(hours=hours)


def _checked_duration(text: str) -> str:
    duration(text)
    return text


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).resolve()


def checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,59}", name):
        raise ValueError("a name is also a folder's: use up to 60 letters, digits and . _ + -")
    return name


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int | Path | Mapping) else given


Duration = Annotated[str, AfterValidator(_checked_duration)]
StudyPath = Annotated[Path, AfterValidator(_beside_the_file)]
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


def without_paths(settings: Any) -> Any:
    """Return dumped settings with every path blanked, so that their fingerprint survives a move of the files."""
    if isinstance(settings, dict):
        return {key: without_paths(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [without_paths(value) for value in settings]
    return "(path)" if isinstance(settings, Path | str) and Path(settings).is_absolute() else settings


S = TypeVar("S", bound=Section)


def read_toml(path: Path) -> dict[str, Any]:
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


def validated(section: type[S], given: Mapping[str, Any], *, folder: Path, source: str) -> S:
    try:
        return section.model_validate(given, context={"folder": folder})
    except ValidationError as error:
        by_place: dict[str, list[str]] = {}
        for problem in error.errors():
            place = _place(given, problem["loc"], missing=problem["type"] == "missing")
            message = problem["msg"].removeprefix("Value error, ").replace("Field required", "is missing")
            by_place.setdefault(place, []).append(message)
        lines = [
            f"{source}{f', {place}' if place else ''}: {'; or '.join(dict.fromkeys(messages))}"
            for place, messages in by_place.items()
        ]
        raise StudyError("\n".join(lines)) from None


def _place(given: Any, location: tuple[int | str, ...], *, missing: bool) -> str:
    """The keys that lead to a problem, without the names that pydantic gives to union members."""
    keys = []
    for key in location:
        if isinstance(given, Mapping) and key in given:
            keys.append(str(key))
            given = given[key]
        elif isinstance(given, list) and isinstance(key, int):
            given = given[key]
    return ".".join([*keys, str(location[-1])] if missing else keys)
