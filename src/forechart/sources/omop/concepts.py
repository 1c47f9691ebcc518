"""Turn OMOP's concept ids into codes with their systems, with or without the vocabulary."""

from datetime import datetime

import polars as pl

from forechart.codes.icd import icd_descriptions
from forechart.codes.systems import SNOMED_SHAPE, normalise_codes
from forechart.reading import ColumnSpec, Rows
from forechart.sources.context import SourceContext
from forechart.sources.workers import map_rows

_BILLING_VOCABULARIES = ["ICD9CM", "ICD9Proc", "ICD10", "ICD10CM", "ICD10PCS", "CPT4", "HCPCS"]
_ICD10_START = datetime(2015, 10, 1)
_SCHEMA = {"id": pl.Int64, "vocabulary": pl.Categorical, "value": pl.String, "name": pl.String}
_PREFIXES_WITH_ICD_CODES = ("condition", "procedure", "observation")

_LOINC_SHAPE = r"^\d{1,7}-\d$"
_CPT_SHAPE = r"^\d{4}[\dFT]$"
_DOTTED_ICD10CM_SHAPE = r"^ICD10CM/[A-Z]\d[0-9A-Z]\.[0-9A-Z]{1,4}$"


class Concepts:
    """The dataset's `concept` table, sorted by id. It is empty if the dataset has no vocabulary."""

    def __init__(self, context: SourceContext) -> None:
        # Athena's files are tab-separated, and a quote in them is just a character.
        spec = ColumnSpec(
            ["concept_id", "concept_name", "vocabulary_id", "concept_code"],
            quotes_with_tabs=False,
            can_be_renamed=False,
        )
        parts = [pl.DataFrame(schema=_SCHEMA), *map_rows(context, "concept", spec, _parse_concepts)]
        self._table = pl.concat(parts, rechunk=True).sort("id")

    def look_up(self, rows: Rows, column: str) -> pl.DataFrame:
        """Return the `id`, `vocabulary`, `value` and `name` of each row's concept. Id 0 means unmapped."""
        ids = rows.ids(column).cast(pl.Int64, strict=False).replace(0, None).alias("id")
        if self._table.is_empty():
            return self._table.clear(len(ids)).with_columns(ids, pl.col("vocabulary").cast(pl.String))
        # The binary search lands on some other concept for an id that is absent, so the ids are compared afterwards.
        positions = self._table["id"].search_sorted(ids.fill_null(0)).clip(0, self._table.height - 1)
        return self._table[positions].select(ids, pl.when(pl.col("id") == ids).then(pl.exclude("id").cast(pl.String)))

    def codes(self, rows: Rows, prefix: str, kind: str, times: pl.Series, is_from_bill: pl.Series) -> pl.DataFrame:
        """Choose each row's `code` and `description`, and say in `written_system` what the code was taken from.

        A billing code is kept as it was billed. Any other takes its standard concept, where it has one.
        """
        standard = self.look_up(rows, f"{prefix}_concept_id")
        source = self.look_up(rows, f"{prefix}_source_concept_id")
        source_values = rows.codes(f"{prefix}_source_value")
        may_be_icd = is_from_bill | (prefix in _PREFIXES_WITH_ICD_CODES)
        if prefix != "drug" and may_be_icd.any():
            icd_codes = _icd_codes(pl.select(pl.when(may_be_icd).then(source_values)).to_series(), kind, times)
        else:
            icd_codes = source_values.clear(len(source_values))
        source_codes = normalise_codes(source["value"], source["vocabulary"], kind)
        standard_codes = normalise_codes(standard["value"], standard["vocabulary"], kind)
        code = pl.coalesce(
            pl.when(source["vocabulary"].is_in(_BILLING_VOCABULARIES)).then(source_codes),
            pl.when(source_values.str.contains(r"[A-Za-z.]")).then(icd_codes),  # digits alone may be a local id
            standard_codes,
            source_codes,
            icd_codes,
            *_codes_by_shape(source_values, prefix),
            "OMOP/" + standard["id"].cast(pl.String),
            "SOURCE/" + source_values,
        )
        description = (
            pl.when(pl.col("code") == source_codes)
            .then(source["name"])
            .when(pl.col("code") == standard_codes)
            .then(standard["name"])
        )
        written_system = (
            pl.when(pl.col("code") == source_codes)
            .then(source["vocabulary"])
            .when(pl.col("code") == standard_codes)
            .then(standard["vocabulary"])
            .otherwise(pl.lit("(no vocabulary)"))
        )
        return pl.select(code=code).with_columns(description=description, written_system=written_system)


def _parse_concepts(_context: SourceContext, rows: Rows) -> pl.DataFrame:
    columns = (
        rows.ids("concept_id").cast(pl.Int64, strict=False),
        rows.text("vocabulary_id"),
        rows.codes("concept_code"),
        rows.text("concept_name"),
    )
    return pl.DataFrame(dict(zip(_SCHEMA, columns, strict=True)), _SCHEMA).filter(pl.col("id") != 0)


def _codes_by_shape(source_values: pl.Series, prefix: str) -> list[pl.Expr]:
    """For each of LOINC, CPT and SNOMED, turn the source values that have its shape into codes."""
    has_shape_of = {
        "LOINC": source_values.str.contains(_LOINC_SHAPE),
        "CPT": source_values.str.contains(_CPT_SHAPE) & (prefix == "procedure"),
        "SNOMED": source_values.str.contains(SNOMED_SHAPE) & (prefix != "drug"),
    }
    return [pl.when(has_shape).then(f"{system}/" + source_values) for system, has_shape in has_shape_of.items()]


def _icd_codes(source_values: pl.Series, kind: str, times: pl.Series) -> pl.Series:
    """Read source values as ICD codes, or as null. For one that is valid in both versions, its date decides."""
    valid_codes = icd_descriptions()["code"].implode()
    as_icd9 = normalise_codes(source_values, "ICD9", kind)
    as_icd10 = normalise_codes(source_values, "ICD10", kind)
    is_valid_icd9 = as_icd9.is_in(valid_codes)
    # The bundled ICD-10 table is one year's, and lacks retired and later codes.
    # With no dot, a code outside the conditions may as well be HCPCS, such as G0378.
    has_icd10_shape = as_icd10.str.contains(_DOTTED_ICD10CM_SHAPE) & (
        source_values.str.contains(r"\.") | (kind == "diagnosis")
    )
    is_icd10 = as_icd10.is_in(valid_codes) | (~is_valid_icd9 & has_icd10_shape)
    is_icd9 = is_valid_icd9 & (~is_icd10 | (times < _ICD10_START))
    return pl.select(pl.when(is_icd9).then(as_icd9).when(is_icd10).then(as_icd10)).to_series()
