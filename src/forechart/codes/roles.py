"""Tell from its code whether an event is a diagnosis or a procedure, whatever its system is called."""

import polars as pl

from forechart.codes.systems import STANDARD_SYSTEMS, system_of, value_of
from forechart.codes.validity import could_be_icd

_WORD = r"(?i)(^|[^a-z])({})([^a-z]|$)"
_PROCEDURE_SYSTEMS = _WORD.format(r"proc|procedure[a-z]*|px|opcs|ccam|ops|achi|cci|cdt|rev|revenue")
_DIAGNOSIS_SYSTEMS = _WORD.format(
    r"dx|dxcode|diag|diagnos[ei]s[a-z]*|conditions?|problems?|icd[a-z]*|cim|cie|read|ctv|icpc|imo|edg|meddra|"
    r"drg|hcc|ccsr?|phecodes?|bill[a-z]*|claims?|charges?"
)
_LETTER_LED_OR_DOTTED = r"(?i)^([A-Z]\d[0-9A-Z]\.?[0-9A-Z]{0,4}|\d{3}\.\d{1,2})$"


def with_roles(codes: pl.DataFrame) -> pl.DataFrame:
    """Add the role, "diagnosis" or "procedure", that each distinct `code` suggests.

    `role` comes from its system's name. `likely_role` comes from its value or from SNOMED, which codes results too.
    """
    system, value = system_of(pl.col("code")), value_of(pl.col("code"))
    # Digits alone are more often a local id than an ICD code.
    candidates = codes.filter(~system.is_in(STANDARD_SYSTEMS)).select(value).to_series()
    icd_values = list(filter(could_be_icd, candidates.filter(candidates.str.contains(_LETTER_LED_OR_DOTTED))))
    role = (
        pl.when(system.str.contains(_PROCEDURE_SYSTEMS))
        .then(pl.lit("procedure"))
        .when(system.str.contains(_DIAGNOSIS_SYSTEMS))
        .then(pl.lit("diagnosis"))
    )
    is_likely = system.str.contains("(?i)snomed") | (system.is_not_null() & value.is_in(icd_values))
    return codes.with_columns(role=role, likely_role=pl.when(is_likely).then(pl.lit("diagnosis")))


def role_of_event() -> pl.Expr:
    """Return the role of an event that has the columns of `with_roles`. A measurement overrules a likely one."""
    is_no_measurement = (pl.col("numeric_value") == 1).fill_null(True) & pl.col("unit").is_null()
    return pl.coalesce("role", pl.when(is_no_measurement).then("likely_role"))
