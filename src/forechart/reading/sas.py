"""Read SAS data sets and transport files in batches."""

import codecs
import re
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from forechart.errors import InputError
from forechart.reading.delimited import encoding_error
from forechart.reading.headers import ColumnSpec
from forechart.reading.opened import OpenTable, as_batch
from forechart.timeline import TableAccount

SAS_SUFFIXES = (".sas7bdat", ".xpt")

_BATCH_BYTES = 128 * 2**20
_BYTES_PER_CELL = 48  # of a Python object, beside its characters
_TRANSPORT_RECORD_BYTES = 80
_EPOCH = datetime(1960, 1, 1)
# A number is a date or a time only by its format. pyreadstat knows those by their exact widths, and so misses many.
_DATETIME_FORMAT = re.compile(
    r"(NL)?DATM.*|DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|([EB]8601|IS8601)(D[TNZX]|LX)|EURDFDT"
)
_DATE_FORMAT = re.compile(
    r"DATE|NLDATE.*|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|([EB]8601|IS8601)DA|W(EEK|ORD)DAT[EX]|MONYY|YYMON|"
    r"JULIAN|EURDF(D[DE]|MY|W[DK]X)"
)


def open_sas(path: Path, spec: ColumnSpec, encoding: str) -> OpenTable:
    """Read a SAS file's variables now, and its rows only as its pieces are read."""
    _, metadata = _read(path, encoding, metadataonly=True)
    header: list[str] = metadata.column_names
    positions = spec.locate(header, str(path))
    columns = {position: header[position] for position in positions.values()}
    names = list(columns.values())
    row_bytes = sum(_BYTES_PER_CELL + metadata.variable_storage_width[name] for name in names)
    batch_rows = max(_BATCH_BYTES // max(row_bytes, 1), 1)

    types, formats = metadata.readstat_variable_types, metadata.original_variable_types

    def typed(name: str, cells: Any) -> pl.Series:
        if types[name] == "string":
            return pl.Series(name, cells, pl.String)
        return _with_dates(pl.Series(name, cells, pl.Float64).fill_nan(None), formats[name])

    def read_from(offset: int, _account: TableAccount) -> Iterator[pl.DataFrame]:
        """Read one batch. The last piece goes on to the end, as the number of rows may be an estimate."""
        while True:
            cells, _ = _read(path, encoding, usecols=names, row_offset=offset, row_limit=batch_rows)
            frame = pl.DataFrame([typed(name, cells.pop(name)) for name in names])
            if frame.height:
                yield as_batch(frame, columns, first_row=offset + 1)
            if frame.height < batch_rows or offset < offsets[-1]:
                return
            offset += batch_rows

    # A transport file does not say how many rows it has.
    rows = metadata.number_rows or path.stat().st_size // max(sum(metadata.variable_storage_width.values()), 1)
    offsets = range(0, max(rows, 1), batch_rows)
    return OpenTable(header, positions, (partial(read_from, offset) for offset in offsets))


def _read(path: Path, encoding: str, **options: Any) -> tuple[dict[str, Any], Any]:
    """Return the cells by variable, and the metadata. A data set names its own encoding; a transport file does not."""
    import pyreadstat  # slow to import, and most data has no use for it

    damaged = InputError(
        f"{path} is damaged, cut short, protected or not a SAS file.",
        "Copy or export it again. A transport file must be of the XPORT engine, and not of PROC CPORT.",
    )
    options |= {"output_format": "dict", "disable_datetime_conversion": True}
    is_transport = path.suffix.lower() == ".xpt"
    if is_transport and path.stat().st_size % _TRANSPORT_RECORD_BYTES:
        raise damaged
    try:
        with path.open("rb") as file:
            if is_transport:
                cells, metadata = pyreadstat.read_xport(file, encoding=codecs.lookup(encoding).name, **options)
            else:
                cells, metadata = pyreadstat.read_sas7bdat(file, **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        is_misread = isinstance(error, UnicodeError) or "convert string" in str(error)
        raise encoding_error(path, encoding) if is_transport and is_misread else damaged from None
    return cells, metadata


def _with_dates(numbers: pl.Series, sas_format: str | None) -> pl.Series:
    """Convert days or seconds since 1960 to dates or times, if the format says that they are."""
    name = (sas_format or "").upper().rstrip("0123456789.")
    if _DATETIME_FORMAT.fullmatch(name):
        return (numbers * 1e6).round().cast(pl.Int64, strict=False).cast(pl.Duration("us")) + _EPOCH
    if _DATE_FORMAT.fullmatch(name):
        return (numbers.floor() - (datetime(1970, 1, 1) - _EPOCH).days).cast(pl.Int32, strict=False).cast(pl.Date)
    return numbers
