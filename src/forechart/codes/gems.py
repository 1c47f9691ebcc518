"""The General Equivalence Mappings (GEMs), which translate between ICD-9 and ICD-10.

A GEM row links a `source` code to a `target`. In scenario 0, a source's targets are alternatives. In any other, the
source is a combination, and needs one target from each of the scenario's choice lists.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import polars as pl

from forechart.codes.icd import billable_values, read_data_file
from forechart.codes.systems import ICD_DIAGNOSES, OTHER_VERSION, category_of, normalise_codes, undotted
from forechart.errors import InputError

_DIAGNOSIS_FILES = {"ICD10CM": "icd9toicd10cmgem.csv", "ICD9CM": "icd10cmtoicd9gem.csv"}  # by the targets' system
_ROW = r"""^["'\s]*([\w.]+)["'\s,;|]+([\w.]+)["'\s,;|]+(\d{5})\b"""  # source, target and flags
_NO_MAP, _SCENARIO, _CHOICE_LIST = 1, 3, 4  # places among the five flags
_ICD10_PCS_LENGTH = 7
_FILE_ADVICE = "Give gem_i9pcs.txt or gem_pcsi9.txt as CMS publishes it, with its leading zeros."

# Given distinct codes, returns a row of `code` and `label` for each label that one of them has.
Labeller = Callable[[pl.Series], pl.DataFrame]


def read_procedure_gem(path: Path) -> list[str]:
    """Read a procedure GEM of either direction, as CMS's text or NBER's CSV, into lines of source, target and flags."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        raise InputError(f"{path} cannot be read.", _FILE_ADVICE) from None
    rows = []
    for number, line in enumerate(lines, 1):
        if not re.search(r"\d{2}", line) or "flags" in line.lower():  # an empty row, or the header
            continue
        row = re.match(_ROW, line.upper().replace(".", ""))
        if row is None or not _is_procedure_row(*row.groups()):
            raise InputError(f"{path}, row {number}: this is no row of a procedure GEM.", _FILE_ADVICE)
        rows.append(" ".join(row.groups()))
    if not rows:
        raise InputError(f"{path} has no row of a procedure GEM.", _FILE_ADVICE)
    return rows


def _is_procedure_row(source: str, target: str, flags: str) -> bool:
    icd9, icd10 = (target, source) if len(source) == _ICD10_PCS_LENGTH else (source, target)
    is_icd9, is_icd10 = icd9 in billable_values("ICD9PCS"), len(icd10) == _ICD10_PCS_LENGTH
    return is_icd9 or is_icd10 if flags[_NO_MAP] == "1" else is_icd9 and is_icd10


def gem_into(system: str, procedure_rows: Sequence[str]) -> pl.DataFrame:
    """Return the GEM whose targets are in a system. A source that has no equivalent has a null `target`.

    No package carries the GEMs of procedures, so those come from `read_procedure_gem`, and may be empty.
    """
    if system in ICD_DIAGNOSES:
        return _diagnosis_gem(system)
    rows = pl.Series(procedure_rows, dtype=pl.String)
    is_from_icd10 = rows.str.find(" ") == _ICD10_PCS_LENGTH
    return _parse(rows.filter(is_from_icd10 == (system == "ICD9PCS")), system)


@cache
def _diagnosis_gem(system: str) -> pl.DataFrame:
    return _parse(pl.Series(read_data_file(_DIAGNOSIS_FILES[system]).decode().splitlines()), system)


def _parse(lines: pl.Series, system: str) -> pl.DataFrame:
    source, target, flags = lines.str.extract_groups(_ROW).struct.unnest().drop_nulls()
    return pl.select(
        source=normalise_codes(source, OTHER_VERSION[system]),
        target=pl.when(flags.str.slice(_NO_MAP, 1) == "0").then(normalise_codes(target, system)),
        scenario=flags.str.slice(_SCENARIO, 1).cast(pl.UInt8),
        choice_list=flags.str.slice(_CHOICE_LIST, 1).cast(pl.UInt8),
    )


def rows_for(codes: pl.Series, gem: pl.DataFrame) -> pl.DataFrame:
    """Return the GEM's rows for each distinct `code`.

    A code that the GEM lacks, being cut short, retired or recent, may be any source that shares its longest prefix.
    """
    sources = gem.select(pl.col("source").unique()).with_columns(key=undotted(pl.col("source"))).sort("key")
    keys = sources["key"].to_list()

    def sharing_a_prefix(key: str, shortest: int) -> list[str]:
        for length in range(len(key), shortest - 1, -1):
            if found := keys[bisect_left(keys, key[:length]) : bisect_left(keys, key[:length] + "~")]:
                return found
        return []

    code = pl.col("code")
    distinct = codes.unique().to_frame("code").with_columns(key=undotted(code))
    lacking = distinct.join(sources, on="key", how="anti").with_columns(category_of(code).str.len_chars().alias("n"))
    nearest = [
        (name, found) for name, key, shortest in lacking.iter_rows() for found in sharing_a_prefix(key, shortest)
    ]
    entries = pl.concat([distinct, pl.DataFrame(nearest, distinct.schema, orient="row")])
    return entries.join(sources, on="key").join(gem, on="source").drop("key")


def translate(rows: pl.DataFrame, labels_of: Labeller) -> pl.DataFrame:
    """Return each `label` that the targets of a `code` have, and whether it `is_certain`. `rows` are of `rows_for`.

    A label is certain if the code has it whichever scenario and whichever alternatives are chosen.
    """
    scenario = ["code", "source", "scenario"]
    choice_list = [*scenario, "choice_list"]
    rows = rows.with_columns(
        alternatives=pl.len().over(choice_list), scenarios=pl.struct("source", "scenario").n_unique().over("code")
    )
    labels = labels_of(rows["target"].drop_nulls().unique()).rename({"code": "target"})
    return (
        rows.join(labels, on="target")
        .group_by(*choice_list, "label", "scenarios")
        .agg(has_it=pl.len() == pl.col("alternatives").first())
        .group_by(*scenario, "label", "scenarios")
        .agg(pl.col("has_it").any())
        .group_by("code", "label")
        .agg(is_certain=pl.col("has_it").sum() == pl.col("scenarios").first())
    )
