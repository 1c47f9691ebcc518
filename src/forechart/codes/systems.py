"""Normalise a code from any source to SYSTEM/value, with ICD values in capitals and dotted."""

import polars as pl

ICD_DIAGNOSES = ("ICD9CM", "ICD10CM")
ICD_PROCEDURES = ("ICD9PCS", "ICD10PCS")
ICD_SYSTEMS = (*ICD_DIAGNOSES, *ICD_PROCEDURES)
OTHER_VERSION = {"ICD9CM": "ICD10CM", "ICD10CM": "ICD9CM", "ICD9PCS": "ICD10PCS", "ICD10PCS": "ICD9PCS"}
SNOMED_SHAPE = r"^[1-9]\d{2,14}[01]0\d$"  # a concept id has 00 or 10 before its check digit

_SYSTEM_ALIASES = {
    "ICD9": ("9", "09", "ICD09", "ICD9CMDIAGNOSIS", "I9", "I9C", "I9CDX", "CIM9", "CIE9", "CIE9MC", "CID9"),
    "ICD10": ("10", "ICD10AM", "ICD10CA", "ICD10GM", "ICD10WHO", "I10", "I10C", "CIM10", "CIE10", "CIE10ES", "CID10"),
    "ICD9CM": ("ICD9DX", "ICD9DIAG"),
    "ICD9PCS": ("ICD9PROC", "ICD9PX", "ICD9SG", "ICD9CMPROC", "ICD9PROCEDURE", "I9CP"),
    "ICD10CM": ("ICD10DX", "ICD10DIAG"),
    "ICD10PCS": ("ICD10PROC", "ICD10PX", "I10P"),
    "SNOMED": ("SNOMEDCT", "SCT", "SNM"),
    "CPT": ("CPT4", "C4"),
    "DRG": ("MSDRG", "APRDRG"),
    "LOINC": ("LN",),
    "RXNORM": (),
    "HCPCS": (),
    "NDC": (),
}
STANDARD_SYSTEMS = tuple(_SYSTEM_ALIASES)
_SYSTEM_BY_NAME = {name: system for system, names in _SYSTEM_ALIASES.items() for name in (system, *names)}
# Patterns of each system's URIs and OIDs, in order of preference where a concept has several codings.
SYSTEM_BY_URI = {
    r"icd-?10-?pcs|coding/icd10$|2\.16\.840\.1\.113883\.6\.4$": "ICD10PCS",
    r"icd-?10|cim-?10|2\.16\.840\.1\.113883\.6\.(90|3)$": "ICD10",
    r"2\.16\.840\.1\.113883\.6\.104$": "ICD9PCS",
    r"icd-?9|2\.16\.840\.1\.113883\.6\.(103|2|42)$": "ICD9",
    r"/cpt$|2\.16\.840\.1\.113883\.6\.12$": "CPT",
    r"hcpcs|2\.16\.840\.1\.113883\.6\.(14|285)$": "HCPCS",
    r"drg": "DRG",
    r"loinc|2\.16\.840\.1\.113883\.6\.1$": "LOINC",
    r"rxnorm|2\.16\.840\.1\.113883\.6\.88$": "RXNORM",
    r"snomed|2\.16\.840\.1\.113883\.6\.96$": "SNOMED",
    r"ndc$|2\.16\.840\.1\.113883\.6\.69$": "NDC",
}
_URI_OR_OID = r"(?i)^(https?://|urn:|[012](\.\d+){3})"
_KIND_BY_SYSTEM = {
    **dict.fromkeys((*ICD_DIAGNOSES, "DRG"), "diagnosis"),
    **dict.fromkeys((*ICD_PROCEDURES, "CPT", "HCPCS"), "procedure"),
    **dict.fromkeys(("RXNORM", "NDC"), "medication"),
}

_RADIOLOGY_CODE = r"^(CPT|HCPCS)/7\d{4}$"
_POSSIBLE_SYSTEM_PREFIX = r"^([A-Za-z][\w -]+)[/:]"  # as in "ICD10CM:I10"
_UP_TO_FIRST_SEPARATOR = r"^.+?[/:]+"
_URI_WITH_CODE = r"^((?:https?://|urn:)[^|]+)\|(.+)$"  # as a FHIR search writes a code
_ICD9_PROCEDURE_SHAPE = r"^\d\d\.\d"
_DIAGNOSIS_SHAPE = r"(?i)^(\d{3}\.|[A-Z]\d[0-9A-Z]\.|[A-Z]\d\d\d{0,3}$)"  # no ICD procedure looks so
_UNDOTTED_ICD9_AS_FLOAT = r"^(\d{4,5})\.0$"
_WITH_MODIFIERS = r"^(\w{5})(-\w\w)+$"
_NUMBER_WRITTEN_AS_FLOAT = r"^(\d+)\.0$"


def system_of(code: pl.Expr) -> pl.Expr:
    """Return the part of a code before its first slash, or null if it has none."""
    return code.str.extract(r"^([^/]+)/")


def value_of(code: pl.Expr) -> pl.Expr:
    """Return a code without its system."""
    return code.str.replace(r"^[^/]+/", "")


def category_of(code: pl.Expr) -> pl.Expr:
    """Return an ICD code's category: the code up to its dot, or three characters of ICD-10-PCS, which has none."""
    return code.str.replace(r"\..*", "").str.replace(r"^(ICD10PCS/.{3}).*", "$1")


def undotted(code: pl.Expr) -> pl.Expr:
    return code.str.replace_all(".", "", literal=True)


def kind_of(code: pl.Expr) -> pl.Expr:
    """Return the kind of event that a code's system implies, or null if it implies none."""
    kind = system_of(code).replace_strict(_KIND_BY_SYSTEM, default=None, return_dtype=pl.String)
    return pl.when(code.str.contains(_RADIOLOGY_CODE)).then(pl.lit("imaging")).otherwise(kind)


def normalise_codes(
    values: pl.Series, systems: pl.Series | str | None, kinds: pl.Series | str | None = None
) -> pl.Series:
    """Normalise each value to SYSTEM/value.

    A value may begin with its system, as in "ICD10CM:I10". One that has no system at all stays as it is.
    `kinds` tells diagnoses from procedures where the system is just ICD9 or ICD10.
    """
    raw = values.cast(pl.String).to_frame("value")
    raw = raw.with_columns(system=pl.lit(systems).cast(pl.String), kind=pl.lit(kinds).cast(pl.String))

    # Codes repeat, so each distinct one is normalised once and then joined back.
    distinct = _split_system_and_value(raw.unique())
    system, value = pl.col("system_name"), pl.col("bare_value")
    distinct = distinct.with_columns(system_name=_with_icd_branch(system, value, pl.col("kind")))
    code = pl.when(system.is_null()).then(value).otherwise(system + "/" + _normalise_value(system, value))
    distinct = distinct.select(*raw.columns, code=code)
    return raw.join(distinct, on=raw.columns, how="left", nulls_equal=True, maintain_order="left")["code"]


def systems_of(values: pl.Series, systems: pl.Series) -> pl.Series:
    """Return the name of each value's system as `normalise_codes` reads it, with ICD9 and ICD10 left incomplete."""
    return _split_system_and_value(pl.DataFrame({"value": values, "system": systems}))["system_name"]


def _split_system_and_value(codes: pl.DataFrame) -> pl.DataFrame:
    """Add `system_name` and `bare_value`. A standard system at the start of `value` overrides the `system` column."""
    value, system = pl.col("value"), pl.col("system")
    uri, code_after_uri = (value.str.extract(_URI_WITH_CODE, group) for group in (1, 2))
    prefixes = codes.select(pl.coalesce(uri, value.str.extract(_POSSIBLE_SYSTEM_PREFIX))).to_series()
    system_in_value = _standard_systems(prefixes)
    without_prefix = pl.coalesce(code_after_uri, value.str.replace(_UP_TO_FIRST_SEPARATOR, ""))
    # A slash ends a code's system, so a local URI is known by its last part.
    last_part = system.str.strip_chars_end("/").str.extract(r"([^/:]+)$")
    local_system = pl.when(system.str.contains(_URI_OR_OID)).then(last_part).otherwise(system)
    return codes.with_columns(
        system_name=pl.coalesce(system_in_value, _standard_systems(codes["system"]), local_system.str.to_uppercase()),
        bare_value=pl.when(system_in_value.is_null()).then(value).otherwise(without_prefix),
    )


def _standard_systems(names: pl.Series) -> pl.Series:
    """Return the standard system that each name such as "icd-10-cm", URI or OID stands for, or null."""
    name = pl.first()
    letters_and_digits = name.str.to_uppercase().str.replace_all(r"[^A-Z0-9]", "")
    system = letters_and_digits.replace_strict(_SYSTEM_BY_NAME, default=None, return_dtype=pl.String)
    if (is_uri := names.str.contains(_URI_OR_OID)).any():  # their patterns take long to compile
        by_uri = (pl.when(name.str.contains(f"(?i){uri}")).then(pl.lit(found)) for uri, found in SYSTEM_BY_URI.items())
        system = pl.coalesce(system, pl.when(is_uri).then(pl.coalesce(by_uri)))
    return names.to_frame().select(system).to_series()


def _with_icd_branch(system: pl.Expr, value: pl.Expr, kind: pl.Expr) -> pl.Expr:
    """Complete a bare ICD9 or ICD10 with PCS for a procedure, or CM for a diagnosis.

    ICD-9-CM is also the name of its procedures' volume, and some diagnoses, such as Z51.11, are filed as procedures.
    """
    is_filed_as_procedure = kind.is_in(["procedure", "imaging"]) & ~value.str.contains(_DIAGNOSIS_SHAPE)
    looks_like_procedure = (system == "ICD9") & value.str.contains(_ICD9_PROCEDURE_SHAPE) & kind.is_null()
    is_procedure = (is_filed_as_procedure | looks_like_procedure).fill_null(False)
    branch = pl.when(is_procedure).then(pl.lit("PCS")).otherwise(pl.lit("CM"))
    return (
        pl.when(system.is_in(["ICD9", "ICD10"]))
        .then(system + branch)
        .when(
            (system == "ICD9CM")
            & is_procedure
            & (value.str.len_chars() <= len("38.93"))
            & ~value.str.contains(r"^\d{5}")
        )
        .then(pl.lit("ICD9PCS"))
        .otherwise(system)
    )


def _normalise_value(system: pl.Expr, value: pl.Expr) -> pl.Expr:
    """Write ICD, CPT and HCPCS values in their standard form, and leave all others as they are."""
    cleaned = value.str.to_uppercase().str.replace_all(r"[\s*†!]", "").str.replace(",", ".")
    cleaned = cleaned.str.replace(_UNDOTTED_ICD9_AS_FLOAT, "$1")
    value = (
        pl.when(system.is_in(STANDARD_SYSTEMS)).then(value.str.replace(_NUMBER_WRITTEN_AS_FLOAT, "$1")).otherwise(value)
    )
    return (
        pl.when(system.is_in(ICD_SYSTEMS))
        .then(_with_icd_dot(system, cleaned))
        .when(system.is_in(["CPT", "HCPCS"]) & ~value.str.contains(" "))
        .then(value.str.to_uppercase().str.replace(_WITH_MODIFIERS, "$1"))
        .otherwise(value)
    )


def _with_icd_dot(system: pl.Expr, value: pl.Expr) -> pl.Expr:
    """Put the dot of an ICD value where its system has it, restoring any lost leading zeros."""
    characters_before_dot = (
        pl.when(system == "ICD9PCS")
        .then(2)
        .when((system == "ICD9CM") & value.str.starts_with("E"))
        .then(4)
        .when(system == "ICD10PCS")
        .then(7)  # the whole code, which has no dot
        .otherwise(3)
    )
    # A spreadsheet turns 038.9 into 38.9. The dot shows how many zeros were lost.
    may_have_lost_zeros = system.str.starts_with("ICD9") & value.str.contains(r"^\d+\.")
    zero_padded = value.str.extract(r"^(\d+)\.").str.zfill(characters_before_dot) + value.str.extract(r"\.(.*)$")
    characters = pl.when(may_have_lost_zeros).then(zero_padded).otherwise(undotted(value))
    dotted = characters.str.slice(0, characters_before_dot) + "." + characters.str.slice(characters_before_dot)
    return dotted.str.strip_suffix(".")
