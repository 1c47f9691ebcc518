"""Tell from its code whether an event with no result is a diagnosis or a procedure, whatever its system is called."""

import polars as pl

from forechart.codes.systems import STANDARD_SYSTEMS, system_of, value_of
from forechart.codes.validity import could_be_icd

_WORD = r"(?i)(^|[^a-z])({})([^a-z]|$)"
_PROCEDURE_SYSTEMS = _WORD.format(r"proc|procedures?|px|opcs|ccam|ops|achi|cci|cdt")
_DIAGNOSIS_SYSTEMS = _WORD.format(
    r"dx|diag|diagnos[ei]s|conditions?|problems?|icd[a-z]*|cim|cie|snomed[a-z]*|read|ctv|icpc|imo|edg|meddra|"
    r"drg|hcc|ccsr?|phecodes?|bill[a-z]*|claims?|charges?"
)
_LETTER_LED_OR_DOTTED = r"(?i)^([A-Z]\d[0-9A-Z]\.?[0-9A-Z]{0,4}|\d{3}\.\d{1,2})$"


def roles_of(codes: pl.Series) -> pl.Series:
    """Return "diagnosis" or "procedure" for each code whose system's name or value says so, or else null."""
    distinct = codes.unique().to_frame("code")
    system, value = system_of(pl.col("code")), value_of(pl.col("code"))
    # Digits alone are more often a local id than an ICD code.
    candidates = distinct.filter(~system.is_in(STANDARD_SYSTEMS)).select(value).to_series()
    icd_values = list(filter(could_be_icd, candidates.filter(candidates.str.contains(_LETTER_LED_OR_DOTTED))))
    role = (
        pl.when(system.str.contains(_PROCEDURE_SYSTEMS))
        .then(pl.lit("procedure"))
        .when(system.str.contains(_DIAGNOSIS_SYSTEMS) | (system.is_not_null() & value.is_in(icd_values)))
        .then(pl.lit("diagnosis"))
    )
    roles = distinct.with_columns(role=role).drop_nulls()
    return codes.replace_strict(roles["code"], roles["role"], default=None, return_dtype=pl.String)
