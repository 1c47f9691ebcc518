"""Rewrite the generated parts of the reference pages from the settings' descriptions and the commands' help.

A page marks each such part, and everything outside the marks is written by hand:

    <!-- generated: keys forechart.study.data:Data -->
    <!-- end generated -->

`keys CLASS BASE` leaves out the keys that the class shares with that base, and `command NAME` describes a command.
"""

import argparse
import json
import pkgutil
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer.main
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from forechart.cli.commands import app
from forechart.study.data import FORMATS_BY_KEY, Data
from forechart.study.section import DurationCheck, OneOrMore
from forechart.study.sql import Sql

PAGES = sorted((Path(__file__).parents[1] / "docs" / "reference").glob("*.md"))

_PART = re.compile(r"(<!-- generated: (\w+) (.*?) -->\n).*?(<!-- end generated -->)", re.DOTALL)
# What a command's help writes plainly and a page sets in code type: options, variables, sections, columns and paths.
_LITERAL = re.compile(r"--[\w-]+|'\$\{\w+\}'|\[[\w.]+\]|(?<= )\.\w+|[\w/-]*\w[_/=:.]\w[\w/=]*")
_NOUNS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    date: "date",
    Path: "path",
    Sql: "SQL source",
}
_LISTED_LAST = ("columns", "offsets", "redact")  # inherited keys, which make sense only after a section's own
_BOUNDS = {"ge": "of at least", "gt": "above", "le": "at most", "lt": "below"}


def regenerated(text: str) -> str:
    """Return a page's text with each of its generated parts written anew."""

    def rewrite(part: re.Match[str]) -> str:
        opening, kind, arguments, closing = part.groups()
        write = {"keys": describe_keys, "command": describe_command}[kind]
        return f"{opening}\n{write(*arguments.split())}\n\n{closing}"

    return _PART.sub(rewrite, text)


def describe_keys(section: str, base: str | None = None) -> str:
    """Return a list of the keys of a settings class, without those that it shares with `base`."""
    shared = key_entries(pkgutil.resolve_name(base)) if base else []
    return "\n".join(entry for entry in key_entries(pkgutil.resolve_name(section)) if entry not in shared)


def key_entries(section: type[BaseModel]) -> list[str]:
    """Return an entry per key, with the required keys first."""
    fields = sorted(section.model_fields.items(), key=lambda item: (not item[1].is_required(), item[0] in _LISTED_LAST))
    entries = []
    for key, field in fields:
        facts = [type_in_words(field.annotation, field.metadata), _default_in_words(field)]
        description = field.description or ""
        if key == "columns" and section.COLUMNS:
            description += f" The columns are {_listed(map(_code, section.COLUMNS), 'and')}."
        if section is Data and key in FORMATS_BY_KEY:
            facts.append(f"only for {_listed(map(_code, FORMATS_BY_KEY[key]), 'and')}")
        entries.append(_entry(key, facts, description))
    return entries


def type_in_words(annotation: Any, markers: Sequence[Any] = (), *, plural: bool = False) -> str:
    """Name the values that a type accepts. `markers` are its validators and constraints."""
    return _listed(_alternatives(annotation, markers, plural), "or")


def _alternatives(annotation: Any, markers: Sequence[Any], plural: bool) -> list[str]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        added = [inner for one in parts[1:] for inner in (one.metadata if isinstance(one, FieldInfo) else [one])]
        return _alternatives(parts[0], [*markers, *added], plural)
    if origin in (Union, UnionType):
        return [words for part in parts if part is not NoneType for words in _alternatives(part, markers, plural)]
    if origin is Literal:
        return [_value(part) for part in parts]
    ending = "s" if plural else ""
    if origin is tuple:
        items = type_in_words(parts[0], plural=True)
        if OneOrMore in markers and not plural:
            return [f"one or more of {items}" if get_origin(parts[0]) is Literal else f"one or more {items}"]
        return [f"list{ending} of {items}" if parts[-1] is Ellipsis else f"list{ending} of {len(parts)} {items}"]
    if origin is dict:
        keys = f", whose keys are {type_in_words(parts[0])}" if get_origin(parts[0]) is Literal else ""
        return [f"map{ending} of {type_in_words(parts[1], plural=True)}{keys}"]
    for marker in markers:
        if isinstance(check := getattr(marker, "func", None), DurationCheck):
            return [f"duration{ending}", *map(_value, check.words)]
    noun = "section" if annotation not in _NOUNS and issubclass(annotation, BaseModel) else _NOUNS[annotation]
    return [noun + ending + _bounds_in_words(markers)]


def _bounds_in_words(markers: Sequence[Any]) -> str:
    bounds = {name: getattr(marker, name) for name in _BOUNDS for marker in markers if hasattr(marker, name)}
    if bounds.keys() == {"ge", "le"}:
        return f" from {bounds['ge']:,} to {bounds['le']:,}"
    return " and".join(f" {_BOUNDS[name]} {bound:,}" for name, bound in bounds.items())


def _default_in_words(field: FieldInfo) -> str:
    """Name a key's default. A default that is empty, or is a whole section, is left to the description."""
    if field.is_required():
        return "required"
    if field.default in (None, ()) or isinstance(field.default, BaseModel | dict):
        return ""
    return f"default {_value(field.default)}"


def describe_command(name: str) -> str:
    """Return a command's help, its usage, and a list of its arguments and options."""
    command = typer.main.get_command(app).commands[name]
    usage, entries = ["forechart", name], []
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        spelling = parameter.metavar if is_argument else f"{parameter.opts[0]} {parameter.metavar or ''}".strip()
        if parameter.required or is_argument:
            usage.append(spelling if parameter.required else f"[{spelling}]")
        has_default = parameter.default is not None and parameter.default is not False
        facts = ["required" if parameter.required else "", f"default {_code(parameter.default)}" if has_default else ""]
        entries.append(_entry(spelling, facts, _LITERAL.sub(r"`\g<0>`", parameter.help)))
    if any(parameter.param_type_name == "option" and not parameter.required for parameter in command.params):
        usage.append("[OPTIONS]")
    return "\n\n".join([command.help, f"```text\n{' '.join(usage)}\n```", "\n".join(entries)])


def _entry(name: str, facts: list[str], description: str) -> str:
    brackets = f" ({'; '.join(filter(None, facts))})" if any(facts) else ""
    return f"- **{_code(name)}**{brackets}<br>\n  {description}"


def _value(value: Any) -> str:
    """Write a value as a TOML file would have it."""
    return _code(json.dumps(value, default=str))


def _code(text: Any) -> str:
    return f"`{text}`"


def _listed(items: Iterable[str], conjunction: str) -> str:
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def main() -> None:
    parser = argparse.ArgumentParser(description="Rewrite the generated parts of the reference pages.")
    parser.add_argument("--check", action="store_true", help="Write nothing, and fail if a page is out of date.")
    only_checks = parser.parse_args().check
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if (current := regenerated(text)) == text:
            continue
        if only_checks:
            sys.exit(f"{page} is out of date. Run `make docs`, and commit the result.")
        page.write_text(current, encoding="utf-8")
        print(f"Rewrote {page}")


if __name__ == "__main__":
    main()
