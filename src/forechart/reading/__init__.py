"""Read CSV, Parquet, Feather, Excel and SAS tables in batches, and parse their cells into typed columns."""

from forechart.reading.conventions import Conventions
from forechart.reading.files import find_table
from forechart.reading.headers import ColumnSpec
from forechart.reading.rows import Rows
from forechart.reading.tables import Table, read_rows

__all__ = ["ColumnSpec", "Conventions", "Rows", "Table", "find_table", "read_rows"]
