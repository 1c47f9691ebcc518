"""Draft a study from the files in a folder, for `init --from`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forechart.pipeline.templates import template
from forechart.sources.drafting import Draft, draft

_MODEL_SECTION = '[models.trees]\nfamily = "haim"\ninputs = ["events"]             # also "notes" and "demographics"\n'
_BEFORE_TASK_SECTION = re.compile(r"^.*?\n(?=\[task\])", re.DOTALL)


def _toml_value(value: Any) -> str:
    """Format a value as TOML on one line. Strings, numbers and lists are written as they are in JSON."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml_value(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def draft_study(folder: Path, out: Path, template_name: str | None) -> str:
    """Return the text of a study, to be saved at `out`, whose [data] reads the folder.

    The other sections are those of the named template, or else are guessed from the files too.
    """
    guessed = draft(folder)
    relative_folder = Path(os.path.relpath(folder.resolve(), out.resolve().parent))
    lines = _data_lines(guessed, relative_folder)
    if template_name:
        remaining_sections = _BEFORE_TASK_SECTION.sub("", template(template_name))
    else:
        lines += _task_and_split_lines(guessed, relative_folder)
        remaining_sections = _MODEL_SECTION
    return "\n".join(lines) + "\n\n" + remaining_sections


def _data_lines(guessed: Draft, folder: Path) -> list[str]:
    """Return the study's opening comment, its seed and its [data] sections."""
    lines = [
        "# Drafted from the names of files and columns. Check each guess, and above all that `known_at`",
        "# names the time at which a result could be seen. Paths start at this file's folder.",
        "seed = 1\n\n[data]",
        f'format = "{guessed.format}"',
        f"path = {_toml_value(folder.as_posix())}",
        '# timezone = "America/New_York"  # needed where times carry UTC offsets, as they do in FHIR',
        *(f"# Not read, as it was not recognised: {_toml_value(name)}" for name in guessed.unrecognised),
    ]
    for section, mapping in guessed.mappings:
        lines += [f"\n[[data.{section}]]", *(f"{key} = {_toml_value(value)}" for key, value in mapping.items())]
    return lines


def _task_and_split_lines(guessed: Draft, folder: Path) -> list[str]:
    """Return a [task] that suits the file of labels or cases, if there is one, and a [split] if a file gives it."""
    lines = ["\n[task]"]
    if "labels" in guessed.others:
        lines += ['kind = "labels"', *_file_lines("path", guessed.others["labels"], folder)]
    elif "cases" in guessed.others:
        lines += ['kind = "screening"', 'condition = "ipv"', *_file_lines("cases", guessed.others["cases"], folder)]
    else:
        lines += [
            'kind = "stay_codes"             # or "labels" or "screening"; `forechart init NAME` shows their keys',
            "top_codes = 50",
        ]
    if "split" in guessed.others:
        lines += ["\n[split]", *_file_lines("path", guessed.others["split"], folder)]
    return lines


def _file_lines(key: str, mapping: Mapping[str, Any], folder: Path) -> list[str]:
    """Return the line that gives a file's path under `key`, and one that maps its columns if they need it."""
    path = folder / mapping["files"]
    lines = [f"{key} = {_toml_value(path.as_posix())}"]
    if "columns" in mapping:
        lines.append(f"columns = {_toml_value(mapping['columns'])}")
    return lines
