"""Write a drafted study as TOML, for `init --from`, and say what became of each table."""

import json
import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forechart.pipeline.templates import template
from forechart.sources.drafting import Draft, DraftSection, DraftTable, draft_database, draft_folder
from forechart.sources.drafting.plan import listed, quoted
from forechart.sources.drafting.tables import DATA_SECTIONS
from forechart.study.section import GAP
from forechart.study.sql import names_a_database

_LINE_WIDTH = 120
_OPENING = """\
## Drafted from the names and first rows of the tables. Check each section, and above all that `known_at` names the
## time at which a row could first be seen. To use a section that is commented out, remove the first # of its lines
## and fill in its gaps. Paths start at this file's folder.
seed = 1"""
_STAY_CODES_TASK = """\
[task]
kind = "stay_codes"             # or "labels" or "screening"; `forechart init NAME` shows their keys
top_codes = 50"""
_LABELS_TASK = f"""\
[task]
kind = "labels"
path = "{GAP}"              # subject_id, prediction_time, boolean_value"""
_NO_TASK = (
    "## Choose one [task]. `forechart init outcome`, `labels`, `ipv-screen` and `icd-forecast` show their keys.\n"
)
_MODEL_SECTION = """\
## One quick model. Delete this section to train the four default models, which is slower and usually more accurate.
[models.trees]
family = "haim"
inputs = ["{}"]             # any of "events", "notes" and "demographics\""""
_BEFORE_TASK_SECTION = re.compile(r"^.*?\n(?=\[task\])", re.DOTALL)


class DraftedStudy(NamedTuple):
    text: str
    summary: str  # for the terminal


def draft_study(source: Path, out: Path, template_name: str | None) -> DraftedStudy:
    """Draft a study, to be saved at `out`, whose [data] reads a folder or a database.

    The other sections are those of the named template, or else are drafted from the tables too.
    """
    rest = _BEFORE_TASK_SECTION.sub("", template(template_name)).rstrip() if template_name else None
    draft = draft_database(str(source)) if names_a_database(str(source)) else draft_folder(source)
    if rest:
        _give_way_to_template(draft)
    folder = out.resolve().parent
    blocks = [_OPENING, _section_text(draft.data, folder)]
    # The sections of the task come last, so that a line added under [data] cannot end up in one.
    for table in sorted(
        draft.tables, key=lambda table: (bool(table.sections) and not _is_chart(table), not _is_placed(table))
    ):
        blocks.append(_table_text(table, folder))
    blocks += [rest] if rest else _default_sections(draft)
    summary = _summary(draft)
    if not rest and not _has_task(draft):
        summary.append("The study has no [task] yet. Choose one from those that are commented out.")
    return DraftedStudy("\n\n".join(blocks) + "\n", "\n".join(summary))


def _sections(draft: Draft) -> list[DraftSection]:
    return [section for table in draft.tables for section in table.sections]


def _is_placed(table: DraftTable) -> bool:
    return any(section.is_sure for section in table.sections)


def _is_chart(table: DraftTable) -> bool:
    return any(section.name in DATA_SECTIONS for section in table.sections)


def _give_way_to_template(draft: Draft) -> None:
    for section in _sections(draft):
        if section.name not in DATA_SECTIONS and section.is_sure:
            section.doubts.append(f"The template has its own [{section.name}]. Copy to it the keys that it needs.")


def _default_sections(draft: Draft) -> list[str]:
    """Return a task, unless a table gives one, and a model. The task is commented out if a table may give another."""
    sections = _sections(draft)
    sure = {section.name for section in sections if section.is_sure}
    model = _MODEL_SECTION.format("notes" if "notes" in sure and "events" not in sure else "events")
    if "task" in sure:
        return [model]
    if _has_task(draft):
        return [_STAY_CODES_TASK, model]
    return [_NO_TASK + textwrap.indent(_STAY_CODES_TASK if draft.has_coded_stays else _LABELS_TASK, "# "), model]


def _has_task(draft: Draft) -> bool:
    tasks = [section for section in _sections(draft) if section.name == "task"]
    return any(task.is_sure for task in tasks) if tasks else draft.has_coded_stays


def _table_text(table: DraftTable, folder: Path) -> str:
    """Return a table's sections, under a comment that lists the columns which a person may still want."""
    if not _is_placed(table):
        heading = _comment(f"NOT PLACED: {quoted(table.name)}. {table.reason}")
        heading += _comment(f"Its columns are {listed(table.columns)}.") if table.columns else []
    else:
        unread = _unread_columns(table)
        heading = _comment(f"Not read from {quoted(table.name)}: {listed(unread)}.") if unread else []
    sections = "\n\n".join(_section_text(section, folder) for section in table.sections)
    return "\n".join([*heading, sections]).rstrip()


def _unread_columns(table: DraftTable) -> list[str]:
    read = {name for section in table.sections if section.is_sure for name in section.columns_read}
    return [name for name in table.columns if name not in read]


def _section_text(section: DraftSection, folder: Path) -> str:
    header = f"[[data.{section.name}]]" if section.name in DATA_SECTIONS else f"[{section.name}]"
    keys = section.keys
    if any(key.startswith("columns.") for key in section.suggestions):  # TOML cannot add to an inline table
        keys = {key: value for key, value in keys.items() if key != "columns"}
        keys |= {f"columns.{column}": name for column, name in section.keys.get("columns", {}).items()}
    lines = [header, *_key_lines(keys, folder)]
    lines += [f"# {line}" for line in _key_lines(section.suggestions, folder)]
    if not section.is_sure:
        lines = [f"# {line}" for line in lines]
    comments = [line for text in (*section.doubts, *section.remarks) for line in _comment(text)]
    return "\n".join(comments + lines)


def _key_lines(keys: Mapping[str, Any], folder: Path) -> list[str]:
    return [f"{key} = {_query(value) if key == 'query' else _toml_value(value, folder)}" for key, value in keys.items()]


def _query(query: str) -> str:
    """Write a query as a literal string, in which its quotes need no backslashes."""
    return f"'''{query}'''" if query.isprintable() and "''" not in query else quoted(query)


def _toml_value(value: Any, folder: Path) -> str:
    """Format a value as TOML on one line. A path is made to start at the folder."""
    if isinstance(value, Path):
        relative = Path(os.path.relpath(value.resolve(), folder)).as_posix()
        return quoted(f"./{relative}" if relative.startswith("~") else relative)
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, list):
        return "[" + ", ".join(_toml_value(item, folder) for item in value) + "]"
    if isinstance(value, dict):
        keys = {key if key.isidentifier() else quoted(key): item for key, item in value.items()}
        return "{ " + ", ".join(_key_lines(keys, folder)) + " }"
    return json.dumps(value)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _comment(text: str) -> list[str]:
    """Wrap prose as comment lines. They begin with two # signs, so they stay comments if a block is uncommented."""
    lines = textwrap.wrap(_printable(text), _LINE_WIDTH - len("## "), break_long_words=False, break_on_hyphens=False)
    return [f"## {line}" for line in lines]


def _summary(draft: Draft) -> list[str]:
    """List the tables that were placed and as what, and the others with their reasons."""
    placed, others = [], []
    for table in draft.tables:
        sure = dict.fromkeys(section.name for section in table.sections if section.is_sure)
        doubts = [doubt for section in table.sections for doubt in section.doubts]
        if sure:
            placed.append(f"  {quoted(table.name)}: {', '.join(sure)}{' (in part)' if doubts else ''}")
        else:
            others.append(f"  {quoted(table.name)}: {_printable(table.reason or doubts[0])}")
    lines = []
    if draft.data.keys["format"] != "tables":
        lines.append(f"The data is in the format {draft.data.keys['format']}, which needs no mapping.")
    elif not draft.tables:
        lines.append("No table was found.")
    lines += ["Placed:", *placed] if placed else []
    lines += ["Not placed:", *others] if others else []
    return [*lines, *draft.data.remarks]
