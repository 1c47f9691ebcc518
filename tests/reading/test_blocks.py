"""Files that are cut into many blocks, against the same files read as one."""

import csv
import gzip
import io

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forechart.errors import InputError
from forechart.reading import ColumnSpec, Conventions, delimited, read_rows
from forechart.reading.blocks import cut_after_row

ROWS = [f'{n},"a ""{n}"",\nb",5" nail é' for n in range(40)]


@settings(max_examples=200, deadline=None)
@given(st.text('a,"\n\r', max_size=30))
def test_rows_end_where_the_csv_module_ends_them(text):
    whole_rows = list(csv.reader(io.StringIO(text + "z", newline="")))[:-1]
    length, rows = cut_after_row(text.encode() + b"z", len(text), ",", quoted=True)
    assert rows == len(whole_rows)
    assert list(csv.reader(io.StringIO(text[:length], newline=""))) == whole_rows


def outcome(path, encoding="utf-8"):
    conventions = Conventions(encoding)
    try:
        batches = [rows.frame for rows in read_rows(path, ColumnSpec(["id", "text"]), conventions)]
    except InputError as error:
        return str(error)
    return pl.concat(batches).rows(), conventions.ledger


@pytest.mark.parametrize(("name", "encoding", "end"), [("t.csv", "utf-8", "\n"), ("t.csv.gz", "utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ([*ROWS[:20], "", "# a comment", *ROWS[20:], "40 rows"], None),
        ([*ROWS[:30], "1,2,3,4", *ROWS[30:]], "row 33: 4 cells"),
        ([*ROWS[:5], "no footer", *ROWS[5:]], "row 8: 1 cells"),
        ([*ROWS, '40,a,"open', "41,a,b"], "row 43: a quote is opened"),
    ],
)
def test_the_size_of_blocks_changes_nothing(tmp_path, monkeypatch, name, encoding, end, lines, problem):
    path, content = tmp_path / name, end.join(["A title", "id,text,other", *lines, ""]).encode(encoding)
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    whole = outcome(path, encoding)
    assert problem in whole if problem else len(whole[0]) == 40
    for size in (45, 64, 200):
        monkeypatch.setattr(delimited, "MAX_ROW_BYTES", size)
        assert outcome(path, encoding) == whole
