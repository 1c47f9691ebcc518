"""OMOP's concept ids as codes with their systems, with or without the vocabulary."""

from datetime import datetime

import polars as pl

from forechart.codes.icd import icd_descriptions
from forechart.codes.systems import spell_codes
from forechart.reading import ColumnSpec, Rows
from forechart.sources.context import SourceContext

_BILLING_VOCABULARIES = ["ICD9CM", "ICD9Proc", "ICD10", "ICD10CM", "ICD10PCS", "CPT4", "HCPCS"]
_ICD10_BEGAN = datetime(2015, 10, 1)
_SCHEMA = {"id": pl.Int64, "vocabulary": pl.Categorical, "value": pl.String, "name": pl.String}


class Concepts:
    def __init__(self, context: SourceContext) -> None:
        # Athena's files are tab-separated, and a quote in them is just a character.
        wanted = ColumnSpec(["concept_id", "concept_name", "vocabulary_id", "concept_code"], quotes_with_tabs=False)
        parts = [pl.DataFrame(schema=_SCHEMA)]
        for rows in context.mapped_rows("concept", wanted):
            columns = (
                rows.ids("concept_id").cast(pl.Int64, strict=False),
                rows.text("vocabulary_id"),
                rows.codes("concept_code"),
                rows.text("concept_name"),
            )
            parts.append(pl.DataFrame(dict(zip(_SCHEMA, columns, strict=True)), _SCHEMA).filter(pl.col("id") != 0))
        self._table = pl.concat(parts, rechunk=True).sort("id")

    def look_up(self, rows: Rows, column: str) -> pl.DataFrame:
        """The `id`, `vocabulary`, `value` and `name` of each row's concept. Id 0 means unmapped."""
        ids = rows.ids(column).cast(pl.Int64, strict=False).replace(0, None).alias("id")
        if self._table.is_empty():
            return self._table.clear(len(ids)).with_columns(ids, pl.col("vocabulary").cast(pl.String))
        found = self._table[self._table["id"].search_sorted(ids.fill_null(0)).clip(0, self._table.height - 1)]
        return found.select(ids, pl.when(pl.col("id") == ids).then(pl.exclude("id").cast(pl.String)))

    def codes(self, rows: Rows, prefix: str, kind: str, times: pl.Series) -> pl.DataFrame:
        """`code` and `description`. A billing code is kept as it was billed; others take the standard concept."""
        standard, source = (self.look_up(rows, f"{prefix}_{name}") for name in ("concept_id", "source_concept_id"))
        written = rows.codes(f"{prefix}_source_value")
        as_billed = pl.when(source["vocabulary"].is_in(_BILLING_VOCABULARIES))
        icd = (
            _icd_codes(written, kind, times)
            if prefix in ("condition", "procedure", "observation")
            else written.clear(len(written))
        )
        spelled = [spell_codes(concept["value"], concept["vocabulary"], kind) for concept in (source, standard)]
        shapes = {
            "LOINC": written.str.contains(r"^\d{1,7}-\d$"),
            "CPT": written.str.contains(r"^\d{4}[\dFT]$") & (prefix == "procedure"),
            # A SNOMED concept id has 00 or 10 before its check digit.
            "SNOMED": written.str.contains(r"^[1-9]\d{2,14}[01]0\d$") & (prefix != "drug"),
        }
        return pl.select(
            code=pl.coalesce(
                as_billed.then(spelled[0]),
                pl.when(written.str.contains(r"[A-Za-z.]")).then(icd),  # digits alone may be a local id
                spelled[1],
                spelled[0],
                icd,
                *(pl.when(fits).then(f"{system}/" + written) for system, fits in shapes.items()),
                "OMOP/" + standard["id"].cast(pl.String),
                "SOURCE/" + written,
            ),
        ).with_columns(
            description=pl.when(pl.col("code") == spelled[0])
            .then(source["name"])
            .when(pl.col("code") == spelled[1])
            .then(standard["name"])
        )


def _icd_codes(written: pl.Series, kind: str, times: pl.Series) -> pl.Series:
    """The source values that are ICD codes. One that is valid in both versions goes by its date."""
    valid = icd_descriptions()["code"].implode()
    ninth, tenth = (spell_codes(written, f"ICD{version}", kind) for version in (9, 10))
    # The bundled ICD-10 table is one year's, and lacks retired and later codes.
    is_tenth = tenth.is_in(valid) | (
        ~ninth.is_in(valid) & tenth.str.contains(r"^ICD10CM/[A-Z]\d[0-9A-Z]\.[0-9A-Z]{1,4}$")
    )
    is_ninth = ninth.is_in(valid) & (~is_tenth | (times < _ICD10_BEGAN))
    return pl.select(pl.when(is_ninth).then(ninth).when(is_tenth).then(tenth)).to_series()
