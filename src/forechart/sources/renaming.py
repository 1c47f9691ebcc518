"""Apply a study's [data.rename] to events, of any format. Each row is renamed by itself."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from forechart.codes.systems import kind_of, normalise_codes, system_of, value_of
from forechart.sources.facts import note_codes
from forechart.sources.results import is_report
from forechart.study.data import Data
from forechart.study.renames import Conversion, Renames
from forechart.timeline import Ledger, TableAccount
from forechart.timeline.schema import IS_BILLING, IS_NOTE

_MICRO_SIGNS = ["\u00b5", "\u03bc"]  # the micro sign and the Greek mu
_PRESSURE_PARTS = (" systolic", " diastolic")
_OPTIONAL_COLUMNS = {"numeric_value": pl.Float64, "text_value": pl.String, "unit": pl.String, "billing": pl.Boolean}
_LEDGER_FIELD = "rename"


def rename_events(events: pl.DataFrame, data: Data, account: TableAccount, ledger: Ledger) -> pl.DataFrame:
    """Return the events under their new names, and count those that changed.

    The source has already settled when each was known, so a new name can delay a fact but never bring it forward.
    """
    renames = data.rename
    if not renames or events.is_empty():
        return events
    absent = (pl.lit(None, dtype).alias(name) for name, dtype in _OPTIONAL_COLUMNS.items() if name not in events)
    written = events.with_columns(absent).cast({"text_value": pl.String, "unit": pl.String})
    renamed = _with_new_codes(written, data, ledger)
    renamed = _with_new_units(renamed, renames.units, ledger)
    renamed = _with_new_results(renamed, renames.results, ledger)
    differs = (renamed[name].ne_missing(written[name]) for name in ("code", "unit", "numeric_value", "text_value"))
    account.remark("events are renamed by [data.rename]", pl.select(pl.any_horizontal(differs).sum()).item())
    return renamed


def rename_codes(codes: pl.Series, renames: Renames, ledger: Ledger) -> pl.Series:
    """Return each code's new name. An entry of `codes` may name it as written, or with its new system."""
    if not renames.systems and not renames.codes:
        return codes
    distinct = codes.unique().to_frame("code")
    code = pl.col("code")
    systems = _look_up("systems", renames.systems, ledger, distinct.select(system_of(code).fill_null("")).to_series())
    prefix = pl.when(systems != "").then(pl.lit(systems).str.to_uppercase() + "/").otherwise(pl.lit(""))
    moved = distinct.select(pl.when(systems.is_not_null()).then(prefix + value_of(code))).to_series()
    parts = {old + part: new + part for old, new in renames.codes.items() for part in _PRESSURE_PARTS}
    listed = _look_up("codes", parts | renames.codes, ledger, distinct["code"], moved)
    new_codes = normalise_codes(listed.fill_null(moved), None).fill_null(distinct["code"])
    return codes.replace(distinct["code"], new_codes)


def with_renamed_reports(events: pl.DataFrame, renames: Renames) -> pl.DataFrame:
    """Mark a note as a result if its new type is a report's, so that it waits as such a note did in training."""
    if not renames.note_types:
        return events
    written = pl.col("note_type") if "note_type" in events else pl.col("code").str.extract("^NOTE/(.*)")
    new_types = _look_up("note_types", renames.note_types, Ledger(), events.select(written).to_series())
    return events.with_columns(is_result=pl.col("is_result") | is_report(pl.lit(new_types)))


def renamed_note_code(note_type: str, data: Data) -> str:
    """Return the code that a note of this type ends up with."""
    note = pl.DataFrame({"kind": "note", "code": note_codes(pl.Series([note_type]), data.summary_types)})
    return str(rename_events(note, data, TableAccount(), Ledger())["code"].item())


def new_codes(data: Data) -> frozenset[str]:
    """Return the codes that the entries for codes and note types can give a FHIR chart, whose codes have systems."""
    targets = [new for old, new in data.rename.codes.items() if "/" in old]
    codes = normalise_codes(pl.Series(targets, dtype=pl.String), None).drop_nulls()
    notes = note_codes(pl.Series(list(data.rename.note_types.values()), dtype=pl.String), data.summary_types)
    return frozenset([*notes, *(code + part for code in codes for part in ("", *_PRESSURE_PARTS))])


def unmatched_renames(renames: Renames, ledger: Ledger) -> list[str]:
    """List the sections of which some entries matched no row, with their number."""
    counts = {}
    for section, names in renames:
        matched = ledger.mappings.get(f"{_LEDGER_FIELD} {section}", {})
        spellings = ("", *_PRESSURE_PARTS)
        counts[section] = sum(all(name + part not in matched for part in spellings) for name in names if name)
    return [f"{count} of {section}" for section, count in counts.items() if count]


def _with_new_codes(events: pl.DataFrame, data: Data, ledger: Ledger) -> pl.DataFrame:
    """Rename codes and note types. A code that becomes a billing code is held back as one."""
    code = pl.col("code")
    others, types = events.select(
        others=pl.when(IS_NOTE).then(None).otherwise(code), types=pl.when(IS_NOTE).then(value_of(code))
    )
    new_types = _look_up("note_types", data.rename.note_types, ledger, types)
    new_note_code = pl.when(new_types.is_not_null()).then(note_codes(new_types, data.summary_types))
    new_codes = events.select(pl.coalesce(new_note_code, rename_codes(others, data.rename, ledger), code)).to_series()
    is_renamed = pl.lit(new_codes != events["code"])
    billing = pl.when(is_renamed & IS_BILLING).then(True).otherwise("billing")
    return events.with_columns(billing=pl.coalesce("billing", IS_BILLING), code=new_codes).with_columns(
        billing=billing, kind=pl.coalesce(pl.when(is_renamed).then(kind_of(code)), "kind")
    )


def _with_new_units(events: pl.DataFrame, units: Mapping[str, str | Conversion], ledger: Ledger) -> pl.DataFrame:
    if not units:
        return events
    unit = pl.when(pl.col("numeric_value").is_not_null()).then(pl.col("unit").fill_null(""))
    entries = _matching_entries("units", units, ledger, *events.select(pl.col("code") + " [" + unit + "]", unit))
    conversions = {name: Conversion(unit=new, factor=1) if isinstance(new, str) else new for name, new in units.items()}

    def field(name: str, dtype: type[pl.DataType]) -> pl.Expr:
        values = {entry: getattr(conversion, name) for entry, conversion in conversions.items()}
        return pl.lit(entries).replace_strict(values, default=None, return_dtype=dtype)

    converted = pl.col("numeric_value") * field("factor", pl.Float64) + field("offset", pl.Float64)
    return events.with_columns(
        numeric_value=pl.coalesce(converted, "numeric_value"),
        unit=pl.when(entries.is_null()).then("unit").otherwise(field("unit", pl.String).replace("", None)),
    )


def _with_new_results(events: pl.DataFrame, results: Mapping[str, str], ledger: Ledger) -> pl.DataFrame:
    if not results:
        return events
    result = pl.when(~IS_NOTE & pl.col("numeric_value").is_null()).then("text_value")
    new_results = _look_up("results", results, ledger, *events.select(pl.col("code") + " = " + result, result))
    return events.with_columns(text_value=pl.coalesce(new_results, "text_value"))


def _look_up(section: str, names: Mapping[str, str], ledger: Ledger, *spellings: pl.Series) -> pl.Series:
    """Return each row's new name, or null if no entry matches it."""
    entries = _matching_entries(section, names, ledger, *spellings)
    return entries.replace_strict(names, default=None, return_dtype=pl.String) if names else entries


def _matching_entries(section: str, names: Mapping[str, Any], ledger: Ledger, *spellings: pl.Series) -> pl.Series:
    """Return the key of `names` that matches each row, trying its `spellings` in turn, and record which matched."""
    keys = pl.Series(list(names), dtype=pl.String)
    by_folded_key = dict(zip(_folded(keys), keys, strict=True))
    entries = pl.repeat(None, len(spellings[0]), dtype=pl.String, eager=True)
    for spelling in spellings if names else ():
        entries = entries.fill_null(
            _folded(spelling).replace_strict(by_folded_key, default=None, return_dtype=pl.String)
        )
    for key, rows in entries.drop_nulls().value_counts().iter_rows():
        ledger.count_mapping(f"{_LEDGER_FIELD} {section}", key, str(names[key]), rows)
    return entries


def _folded(names: pl.Series) -> pl.Series:
    """Return the names without case or spaces, as signals compare units."""
    return names.cast(pl.String).str.to_lowercase().str.replace_all(r"\s", "").str.replace_many(_MICRO_SIGNS, ["u"])
