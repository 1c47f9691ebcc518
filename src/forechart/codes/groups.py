"""Read tables that put ICD codes into groups, such as CCSR, CCS and the phecode maps."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl
from pydantic import BaseModel

from forechart.codes.icd import billable_under
from forechart.codes.systems import (
    ICD_DIAGNOSES,
    ICD_SYSTEMS,
    normalise_codes,
    system_of,
    systems_of,
    undotted,
)
from forechart.codes.validity import possible_systems
from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, Rows, read_rows
from forechart.reading.headers import normalise_name

COLUMNS = ("code", "group", "description", "system")
UNDER = "*"  # after a member that also stands for every code under it

_ICD9, _ICD10 = ("ICD9CM", "ICD9PCS"), ("ICD10CM", "ICD10PCS")
_SYSTEMS_BY_NAME = {
    "ICD9": _ICD9,
    "ICD9CM": _ICD9,  # also the name of its volume of procedures
    "ICD9PCS": ("ICD9PCS",),
    "ICD10": _ICD10,
    "ICD10CM": ("ICD10CM",),
    "ICD10PCS": ("ICD10PCS",),
}
_ALIASES = {
    "code": ["icd_code", "icd", *(f"{name}{ending}" for name in _SYSTEMS_BY_NAME for ending in (" code", ""))],
    "group": ["phecode", "CCSR category 1", "CCSR category", "PRCCSR", "CCS category", "CCSR", "category", "label"],
    "system": ["vocabulary_id", "vocabulary", "code_system", "icd_version", "flag"],
}
_GENERAL_DESCRIPTIONS = ["group_description", "phecode_string", "phecode_str", "phenotype"]
_FURTHER_GROUPS = [f"CCSR category {number}" for number in range(2, 10)]
_PADDING = "' \u00a0"  # HCUP's files have single quotes around cells, and spaces within those
_WILDCARD = r"\.?[*%]$|\.x+$"
_MAX_UNREADABLE_FRACTION = 0.01  # published tables have a few rows for headings and invalid codes


class Groups(BaseModel, frozen=True):
    """Named groups of ICD codes."""

    members: dict[str, str] = {}  # each group's codes, with spaces between them
    descriptions: dict[str, str] = {}

    def table(self) -> pl.DataFrame:
        """Return a row of `label` and `member` for each code of each group."""
        table = pl.DataFrame(list(self.members.items()), {"label": pl.String, "member": pl.String}, orient="row")
        return table.with_columns(pl.col("member").str.split(" ")).explode("member")

    def labels_of(self, codes: pl.Series) -> pl.DataFrame:
        """Return a row of `code` and `label` for each group that one of these distinct codes is in."""
        members, key = self.table().select("label", key=undotted(pl.col("member"))), undotted(pl.col("code"))
        lengths = members.filter(pl.col("key").str.ends_with(UNDER))["key"].str.len_chars().unique() - len(UNDER)
        keys = [key, *(key.str.head(length) + UNDER for length in lengths)]
        candidates = pl.concat(codes.to_frame("code").with_columns(key=one) for one in keys)
        return candidates.join(members, on="key").select("code", "label").unique()


def read_groups(paths: Sequence[Path], columns: Mapping[str, str], conventions: Conventions) -> Groups:
    """Read tables that have a code and one or more groups in each row."""
    tables = [_read_table(path, columns, conventions) for path in paths]
    _refuse_namesakes(tables)
    # "Heart failure" and "heart failure" are one group, which is spelt as in its first row.
    rows = pl.concat(tables).with_columns(pl.col("group").first().over(pl.col("group").str.to_lowercase()))
    members = rows.group_by("group").agg(pl.col("member").unique().sort().str.join(" ")).sort("group")
    described = rows.drop_nulls("description").unique("group", keep="first", maintain_order=True).sort("group")
    return Groups(
        members=dict(members.iter_rows()), descriptions=dict(described.select("group", "description").iter_rows())
    )


def _read_table(path: Path, columns: Mapping[str, str], conventions: Conventions) -> pl.DataFrame:
    """Return a row of `member`, `group` and `description` for each group of each code."""
    further = [] if "group" in columns else _FURTHER_GROUPS
    group_columns = {"group": "description"} | {name: f"{name} description" for name in further}
    aliases = _ALIASES | {"description": _description_names(columns.get("group"))}
    spec = ColumnSpec(["code", "group"], ["system", *further, *group_columns.values()], columns, aliases)
    conventions.ledger.tables.pop(path.name, None)
    batches = [_read_rows(rows, group_columns) for rows in read_rows(path, spec, conventions, path.name)]
    if not sum(batch.height for batch in batches):
        raise InputError(f"{path} puts no ICD code in a group.", "Give a table with the columns code and group.")
    rows = _with_one_system(pl.concat(batches), path)
    rows = rows.with_columns(code=normalise_codes(rows["value"], rows["system"]))
    # A column that differs within a group describes its codes, and not the group.
    if rows.select(pl.col("description").drop_nulls().n_unique().over("group").gt(1).mean()).item() > 1 / 2:
        rows = rows.with_columns(description=pl.lit(None, pl.String))
    is_heading = pl.col("code").is_in(_headings(rows["code"].unique()))
    member = pl.when(is_heading).then("code").otherwise(pl.col("code") + UNDER)
    return rows.select("group", "description", member=member)


def _description_names(group: str | None) -> list[str]:
    """List the names that the column of descriptions may have, beside this column of groups."""
    if group is None:
        return [*(f"{name} description" for name in _ALIASES["group"]), *_GENERAL_DESCRIPTIONS]
    group = group.strip(_PADDING)
    as_in_ccsr = re.sub(r" (IP|OP)$", r" description \1", group)
    names = [f"{group} description", f"{group} label", f"{group} string", *([as_in_ccsr] * (as_in_ccsr != group))]
    return names + _GENERAL_DESCRIPTIONS * (normalise_name(group) in ("phecode", "group"))


def _read_rows(rows: Rows, group_columns: Mapping[str, str]) -> pl.DataFrame:
    """Return each `group` of each row, with its code's `value` and the `systems` that this may be in."""

    def cells(rows: Rows, name: str) -> pl.Series:
        return rows.codes(name).str.strip_chars(_PADDING).replace("", None)

    rows = rows.drop(cells(rows, "code").is_null(), "no code")
    written = cells(rows, "code").str.replace(_WILDCARD, "").str.to_uppercase()
    header = normalise_name(rows.headers["code"]).upper().removesuffix("CODE")
    given = cells(rows, "system").str.replace(r"\.0$", "").fill_null(header if header in _SYSTEMS_BY_NAME else "ICD")
    names = systems_of(written, given).replace("ICD", None)
    is_other = ~names.is_in(list(_SYSTEMS_BY_NAME)).fill_null(True)
    values = written.str.replace(r"^ICD[^/:]*[/:]+", "")
    systems = pl.Series(
        [_systems_of_value(*pair) for pair in zip(values, names, strict=True)], dtype=pl.List(pl.String)
    )
    is_unreadable = (systems.list.len() == 0) & ~is_other
    if is_unreadable.sum() > _MAX_UNREADABLE_FRACTION * len(values):
        advice = "Write one code or category in each row, as text and with its leading zeros."
        rows.column("code").fail(is_unreadable, "cells are no ICD code", advice)
    rows.account.count_dropped("not of an ICD system", int(is_other.sum()))
    rows.account.count_dropped("no ICD code", int(is_unreadable.sum()))
    is_kept = ~is_other & ~is_unreadable
    rows.account.count_dropped("in no group", int((is_kept & cells(rows, "group").is_null()).sum()))
    codes = pl.DataFrame({"row": rows.column("code").row_numbers, "value": values, "systems": systems})
    return pl.concat(
        codes.with_columns(group=cells(rows, group), description=cells(rows, description))
        .filter(is_kept)
        .drop_nulls("group")
        for group, description in group_columns.items()
    )


def _systems_of_value(value: str, name: str | None) -> list[str]:
    """List the systems that a value may be in. A spreadsheet turns 038.9 into 38.9, which is also a procedure."""
    allowed = _SYSTEMS_BY_NAME.get(name or "", ICD_SYSTEMS)
    systems = possible_systems(value, allowed)
    if name and "ICD9CM" in allowed and (short := re.fullmatch(r"(\d{1,2})(\.\d+)", value)):
        padded = short[1].zfill(3) + short[2]
        if not systems or billable_under(f"ICD9CM/{padded}"[:-1]).count(padded.replace(".", "")):
            systems = possible_systems(padded, ["ICD9CM"]) + systems
    return systems


def _with_one_system(rows: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Give each row its `system`. A code such as 4019 or V10 takes the one that the table's other codes are in."""
    systems = pl.col("systems")

    def narrowed(to: Sequence[str]) -> pl.Expr:
        kept = systems.list.set_intersection(list(to))
        return pl.when(kept.list.len() > 0).then(kept).otherwise(systems)

    plain = rows.filter(systems.list.len() == 1).select(systems.list.first())["systems"].value_counts()
    used = plain.filter(pl.col("count") > _MAX_UNREADABLE_FRACTION * pl.col("count").sum())["systems"].to_list()
    rows = rows.with_columns(systems=narrowed(used or ICD_DIAGNOSES))
    if set(used) <= set(ICD_DIAGNOSES):
        rows = rows.with_columns(systems=narrowed(ICD_DIAGNOSES))
    if (ambiguous := rows.filter(systems.list.len() > 1)).height:
        first = ambiguous.sort("row").row(0, named=True)
        raise InputError(
            f"{path}, row {first['row']}: '{first['value']}' may be in {' or '.join(sorted(first['systems']))}.",
            "Write the codes with their dots and leading zeros, or add a column `system`.",
        )
    return rows.with_columns(system=systems.list.first())


def _headings(codes: pl.Series) -> list[str]:
    """Return the codes under which the table lists most codes itself, each with groups of its own."""
    listed = set(codes.str.replace_all(".", "", literal=True))

    def is_heading(code: str) -> bool:
        system, under = code.partition("/")[0], billable_under(code)
        return 2 * sum(f"{system}/{value}" in listed for value in under) > len(under)

    return list(filter(is_heading, codes))


def _refuse_namesakes(tables: Sequence[pl.DataFrame]) -> None:
    """Refuse a name that is a group of diagnoses in one table and of procedures in another, as CCS's numbers are."""
    is_diagnosis = system_of(pl.col("member")).is_in(ICD_DIAGNOSES)
    named = pl.concat(
        table.group_by("group").agg(is_diagnosis.any(), pl.col("description").first()) for table in tables
    )
    clashes = named.filter(
        *(pl.col(name).drop_nulls().n_unique().over("group") > 1 for name in ("member", "description"))
    )
    if clashes.height:
        raise InputError(
            f"'{clashes['group'].sort()[0]}' names diagnoses in one table of groups, and procedures in another.",
            "Give the groups different names, or study one table at a time.",
        )
