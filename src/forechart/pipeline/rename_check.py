"""Refuse a rename that would carry something past redaction, which sees only the new names."""

import polars as pl

from forechart.codes.systems import normalise_codes
from forechart.errors import StudyError
from forechart.sources.facts import note_codes
from forechart.sources.renaming import rename_events
from forechart.study.data import Data
from forechart.tasks.redaction.code_sets import example_codes
from forechart.tasks.redaction.events import split_hidden
from forechart.tasks.redaction.notes import judge_note_types
from forechart.tasks.redaction.rules import Redaction, hidden_icd9_codes
from forechart.timeline import Ledger, TableAccount

_MAX_NAMED = 10
_PLAIN_CODE = "0"  # for a result that is renamed under every code


def require_renames_keep_redaction(data: Data, rules: Redaction | None) -> None:
    """Raise a StudyError if redaction would hide a code, result or note type, but not under its new name.

    The renames are tried on made-up events, so the verdict needs no data and holds for later extracts too.
    """
    if rules is None or not data.rename:
        return
    if exposed := [*_exposed_events(data, rules), *_exposed_note_types(data, rules)]:
        more = f" and {len(exposed) - _MAX_NAMED:,} more" if len(exposed) > _MAX_NAMED else ""
        raise StudyError(
            f"The renames would let models read what redaction hides: {', '.join(exposed[:_MAX_NAMED])}{more}.",
            "Remove those entries from the renames, or give new names that the condition hides too.",
        )


def _exposed_events(data: Data, rules: Redaction) -> list[str]:
    icd9_codes = hidden_icd9_codes(rules.condition)
    events = _events_to_try(data, rules, icd9_codes)
    renamed = _renamed(events, data)
    is_changed = (events["code"] != renamed["code"]) | events["text_value"].ne_missing(renamed["text_value"])
    if not is_changed.any():
        return []
    hidden = split_hidden(events.filter(is_changed), {}, rules.detector, icd9_codes)[1]
    kept = split_hidden(renamed.filter(is_changed), {}, rules.detector, icd9_codes)[0]
    return hidden.join(kept, on="name", how="semi")["name"].unique().sort().to_list()


def _events_to_try(data: Data, rules: Redaction, icd9_codes: list[str]) -> pl.DataFrame:
    """Return an event for each code and result that the renames name, and for each code that the condition lists."""
    condition, written = rules.condition, pl.Series(list(data.rename.codes), dtype=pl.String)
    code_sets = (condition.case_codes, condition.hidden_codes, *(screen.codes for screen in condition.screens))
    listed = [code for codes in code_sets for code in example_codes(codes)]
    codes = dict.fromkeys([*listed, *icd9_codes, *written, *normalise_codes(written, None).drop_nulls()])
    rows: list[tuple[str, str, str | None]] = [(code, code, None) for code in codes]
    for key in data.rename.results:
        code, _, result = key.rpartition("=")
        rows.append((key, code.strip() or _PLAIN_CODE, result.strip()))
    events = pl.DataFrame(rows, dict.fromkeys(("name", "code", "text_value"), pl.String), orient="row")
    return events.with_columns(kind=pl.lit("other"), description=pl.lit(None, pl.String))


def _exposed_note_types(data: Data, rules: Redaction) -> list[str]:
    if not data.rename.note_types:
        return []
    types = pl.Series(list(data.rename.note_types))
    notes = pl.DataFrame({"kind": "note", "code": note_codes(types, data.summary_types)})
    old, new = (judge_note_types(rows, rules.detector) for rows in (notes, _renamed(notes, data)))
    loses_a_rule = old["is_left_out_type"] | (old["is_report_type"] & ~new["is_report_type"])
    return types.filter(loses_a_rule & ~new["is_left_out_type"]).to_list()


def _renamed(events: pl.DataFrame, data: Data) -> pl.DataFrame:
    return rename_events(events, data, TableAccount(), Ledger())
