"""`init --from`: a study drafted from the files in a folder."""

import json
import os
import re
from pathlib import Path
from typing import Any

from forechart.pipeline.templates import template
from forechart.sources.drafting import Draft, draft

_MODEL = '[models.trees]\nfamily = "haim"\ninputs = ["events"]             # also "notes" and "demographics"\n'


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(own)}" for key, own in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def draft_study(folder: Path, out: Path, template_name: str | None) -> str:
    found = draft(folder)
    path = Path(os.path.relpath(folder.resolve(), out.resolve().parent))
    lines = [
        "# Drafted from the names of files and columns. Check each guess, and above all that `known_at`",
        "# names the time at which a result could be seen. Paths start at this file's folder.",
        "seed = 1\n\n[data]",
        f'format = "{found.format}"',
        f"path = {_toml(path.as_posix())}",
        '# timezone = "America/New_York"  # needed where times carry UTC offsets, as they do in FHIR',
        *(f"# Not read, as it was not recognised: {_toml(name)}" for name in found.unrecognised),
    ]
    for section, mapping in found.mappings:
        lines += [f"\n[[data.{section}]]", *(f"{key} = {_toml(value)}" for key, value in mapping.items())]
    if template_name:
        text = template(template_name)
        return "\n".join(lines) + "\n\n" + re.sub(r"(?s)^.*?\n(?=\[task\])", "", text)
    return "\n".join([*lines, *_task(found, path)]) + "\n\n" + _MODEL


def _task(found: Draft, folder: Path) -> list[str]:
    def table(name: str, key: str) -> list[str]:
        mapping = found.others[name]
        columns = [f"columns = {_toml(mapping['columns'])}"] if "columns" in mapping else []
        return [f"{key} = {_toml((folder / mapping['files']).as_posix())}", *columns]

    if "labels" in found.others:
        task = ['kind = "labels"', *table("labels", "path")]
    elif "cases" in found.others:
        task = ['kind = "screening"', 'condition = "ipv"', *table("cases", "cases")]
    else:
        task = [
            'kind = "stay_codes"             # or "labels" or "screening"; `forechart init NAME` shows their keys',
            "top_codes = 50",
        ]
    return ["\n[task]", *task, *(["\n[split]", *table("split", "path")] if "split" in found.others else [])]
