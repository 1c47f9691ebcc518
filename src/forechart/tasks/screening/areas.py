"""Deprivation, income and the like by ZIP code, from the user's own tables."""

from collections.abc import Mapping

import polars as pl

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, read_rows
from forechart.tasks.screening.settings import AreaTable
from forechart.timeline.schema import ALWAYS, EVENTS, conform

Areas = Mapping[str, Mapping[str, float]]  # by the measure's name, then by ZIP code

_PREFIX = r"^(ZIP/|ZCTA5 )"  # an address event's code system, or the census's prefix
_ZIP_PLUS_FOUR = r"^(\d{5})-?\d{4}$"
_LOST_LEADING_ZEROS = r"^\d{3,4}$"


def five_digits(written: pl.Expr) -> pl.Expr:
    """Return a ZIP code without its prefix or its +4, and with any leading zeros that a spreadsheet dropped."""
    bare = written.str.to_uppercase().str.replace(_PREFIX, "").str.replace(_ZIP_PLUS_FOUR, "$1")
    return pl.when(bare.str.contains(_LOST_LEADING_ZEROS)).then(bare.str.zfill(5)).otherwise(bare)


def read_area(name: str, table: AreaTable, conventions: Conventions) -> dict[str, float]:
    """Read one measure's table, which must give each ZIP code one number."""
    spec = ColumnSpec(["zip", "value"], renamed={"zip": table.zip_column, "value": table.value_column})
    parts = [pl.DataFrame(schema={"zip": pl.String, "value": pl.Float64})]
    for rows in read_rows(table.path, spec, conventions, name):
        rows = rows.drop(rows.text("zip").is_null() | rows.numbers("value").is_null(), "no ZIP code or no number")
        parts.append(pl.select(zip=five_digits(pl.lit(rows.text("zip"))), value=rows.numbers("value")))
    values = pl.concat(parts).unique().sort("zip")
    if values.is_empty() or values["zip"].is_duplicated().any():
        raise InputError(f"{table.path} must give each ZIP code one number.", "Keep one year, and check value_column.")
    return dict(values.iter_rows())


def area_events(events: pl.DataFrame, undated: pl.DataFrame, areas: Areas) -> pl.DataFrame:
    """Return one event per address and measure, with the value for the address's ZIP code.

    `undated` holds the subjects whose undated ZIP code may be used.
    """
    subjects = undated.join(events, on="subject_id", how="semi")
    undated_addresses = subjects.select("subject_id", known_at=ALWAYS, code="zip")
    addresses = pl.concat([events.filter(pl.col("kind") == "address"), conform(undated_addresses, EVENTS)])
    per_measure = [
        addresses.with_columns(
            kind=pl.lit("area"),
            code=pl.lit(f"AREA/area {name}"),
            numeric_value=five_digits(pl.col("code")).replace_strict(values, default=None, return_dtype=pl.Float32),
        ).drop_nulls("numeric_value")
        for name, values in areas.items()
    ]
    return pl.concat([events.clear(), *per_measure])
