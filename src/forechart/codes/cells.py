"""Split a cell that holds several codes, such as "I10; E11.9", or a code followed by its title."""

import re

import polars as pl

from forechart.codes.systems import STANDARD_SYSTEMS, normalise_codes, systems_of
from forechart.codes.validity import could_be_icd

_MAY_HOLD_SEVERAL = r"\w\W*[\s,;|+/&]\W*\w"
_STARTS_WITH_URI = r"^(https?://|urn:)"
_SEPARATORS = re.compile(r"""[\s,;|+/&\[\]{}()'"]+""")
_SYSTEM_PREFIX = re.compile(r"^[A-Za-z][\w -]+?[/:]+")
# One code with a comma or a space where its dot belongs, as in "401,9" or "E11 9".
_ONE_ICD_CODE = re.compile(
    r"(\d{2,3}|[VE]\d{2,3})[, ]\d{1,2}|[A-Z]\d[0-9A-Z][, ](\d[0-9A-Z]{0,3}|X{3}[ADS])", re.IGNORECASE
)
_ICD_CODE = re.compile(r"(?=.*\d)[0-9A-Z]{2,7}(\.[0-9A-Z]{0,4})?[*†!]?", re.IGNORECASE)
_TITLE_THEN_CODE = re.compile(r"[A-Za-z]{3}.*[(\[]([A-Z]?\d[\w.]{1,7})[)\]]")
_OTHER_CODE = re.compile(r"[A-Z]?\d[\d-]*[A-Z]?", re.IGNORECASE)
_ONLY_ICD10 = re.compile(r"[A-DF-UW-Z]\d|E\d\d(\.|$)", re.IGNORECASE)
_ONLY_ICD9 = re.compile(r"\d{3}(\.\d*|\d{0,2})$")


def with_codes(events: pl.DataFrame) -> pl.DataFrame:
    """Normalise each event's `code`, by its `system` and `kind`. An event with several codes becomes several events.

    All but the first of those are marked `is_extra`.
    """
    cells = events.select(pl.col("code", "system").cast(pl.String)).unique()
    cells = cells.filter(may_hold_several(pl.col("code")))
    if cells.height:
        events = _split(events.cast({"system": pl.String}), cells)
    return events.with_columns(code=normalise_codes(events["code"], events["system"], events["kind"]))


def _split(events: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
    standard = systems_of(cells["code"], cells["system"])
    has_prefix = standard.ne_missing(systems_of(cells["code"].clear(cells.height), cells["system"]))
    parts = [
        (cell, written, value, _version_of(value, system) if system in STANDARD_SYSTEMS else written, position > 0)
        for cell, written, system, is_prefixed in zip(cells["code"], cells["system"], standard, has_prefix, strict=True)
        if system
        for position, value in enumerate(_values(_SYSTEM_PREFIX.sub("", cell) if is_prefixed else cell, system))
    ]
    if not parts:
        return events
    schema = {**dict.fromkeys(["code", "system", "part", "part_system"], pl.String), "is_further": pl.Boolean}
    split = events.join(
        pl.DataFrame(parts, schema, orient="row"),
        on=["code", "system"],
        how="left",
        nulls_equal=True,
        maintain_order="left_right",
    )
    was_extra = pl.col("is_extra") if "is_extra" in events.columns else pl.lit(False)
    return split.with_columns(
        code=pl.coalesce("part", "code"),
        system=pl.coalesce("part_system", "system"),
        is_extra=was_extra | pl.col("is_further").fill_null(False),
    ).drop("part", "part_system", "is_further")


def _values(cell: str, system: str) -> list[str]:
    """List the codes in a cell, or none if it holds just one or cannot be understood."""
    if system not in STANDARD_SYSTEMS:
        return icd_values_in(cell)
    is_icd = system.startswith("ICD")
    if is_icd and (titled := _TITLE_THEN_CODE.fullmatch(cell)):
        return [titled[1]]
    if (is_icd and _ONE_ICD_CODE.fullmatch(cell)) or system == "DRG":
        return []
    is_code = (_ICD_CODE if is_icd else _OTHER_CODE).fullmatch
    values = []
    for part in re.split(r"[;|\n]", cell):
        part = part.strip()
        words = [part] if is_icd and _ONE_ICD_CODE.fullmatch(part) else list(filter(None, _SEPARATORS.split(part)))
        if all(map(is_code, words)) or words == [part]:
            values += words
        elif is_code(words[0]) and not any(character.isdigit() for character in words[1]):
            values.append(words[0])  # the rest is its title
        else:
            return []
    if system in ("CPT", "HCPCS"):  # two characters are a modifier
        values = [value for value in values if len(value) > len("25")]
    return list(dict.fromkeys(values))


def icd_values_in(cell: str) -> list[str]:
    """List the codes in a cell of no standard system, if it holds several and all are ICD codes."""
    values = _values(cell, "ICD10")
    return values if len(values) > 1 and all(map(could_be_icd, values)) else []


def may_hold_several(cells: pl.Expr) -> pl.Expr:
    return cells.str.contains(_MAY_HOLD_SEVERAL) & ~cells.str.contains(_STARTS_WITH_URI)


def _version_of(value: str, system: str) -> str:
    """Return a listed diagnosis's own ICD version, as a cell often holds a code beside its translation."""
    if system in ("ICD9", "ICD9CM") and _ONLY_ICD10.match(value):
        return "ICD10CM"
    if system in ("ICD10", "ICD10CM") and _ONLY_ICD9.match(value):
        return "ICD9CM"
    return system
