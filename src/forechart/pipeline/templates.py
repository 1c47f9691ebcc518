"""Provide the bundled templates for `init`."""

from importlib.resources import files
from pathlib import Path

from forechart.errors import InputError
from forechart.study.section import suggestion

TEMPLATES = ("icd-forecast", "ipv-screen", "outcome", "labels", "service", "condition")


def template(name: str) -> str:
    """Return the text of one of `TEMPLATES`."""
    if name not in TEMPLATES:
        raise InputError(f"No template is named '{name}'.", suggestion(name, [*TEMPLATES]))
    return bundled(name)


def bundled(name: str) -> str:
    """Return the text of a settings file that comes with the package."""
    return (files(__package__) / "studies" / f"{name}.toml").read_text(encoding="utf-8")


def write_new(path: Path, text: str) -> None:
    """Write a text file, and refuse to overwrite one that exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists.", "Move it, or give another name with --out.") from None
