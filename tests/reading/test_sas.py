"""SAS transport files, which are read by the same code as SAS data sets."""

from datetime import datetime, timedelta

import polars as pl
import pyreadstat
import pytest

from forechart.errors import InputError
from forechart.reading import sas
from support import read

EPOCH = datetime(1960, 1, 1)


def write_xport(path, formats=None, **columns):
    pyreadstat.write_xport(pl.DataFrame(columns), path, variable_format=formats)
    return path


@pytest.mark.parametrize(("day", "time"), [("DATE9.", "DATETIME20."), ("YYMMDDD10.", "E8601DT23.3")])
@pytest.mark.parametrize("batch_bytes", [1, 500, 10**6])
def test_dates_times_and_numeric_ids(tmp_path, monkeypatch, day, time, batch_bytes):
    monkeypatch.setattr(sas, "_BATCH_BYTES", batch_bytes)
    times = [datetime(2022, 3, 1, 8, 30) + timedelta(hours=n) for n in range(6)]
    write_xport(tmp_path / "SUBJECTS.XPT", {"BIRTH_DATE": day}, SUBJECT_ID=[7.0, 8.0], BIRTH_DATE=[-1.0, None])
    seconds = [(time - EPOCH).total_seconds() for time in times]
    values = [None, 1.5, 2.0, 3.0, 4.0, 5.0]
    write_xport(
        tmp_path / "events.xpt",
        {"time": time},
        subject_id=[7.0] * 6,
        time=seconds,
        code=["K"] * 6,
        numeric_value=values,
    )
    timeline = read(tmp_path)
    assert timeline.subjects.select("subject_id", "birth_date").rows() == [("7", datetime(1959, 12, 31)), ("8", None)]
    assert timeline.select().select("time", "numeric_value").rows() == list(zip(times, values, strict=True))


def test_a_transport_file_is_in_the_studys_encoding(tmp_path):
    path = write_xport(tmp_path / "subjects.xpt", subject_id=["a"], race=["M#tis"])
    path.write_bytes(path.read_bytes().replace(b"#", "é".encode("cp1252")))
    assert read(tmp_path, encoding="cp1252").subjects["race"].item() == "métis"
    with pytest.raises(InputError, match="is not utf-8 text"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("subjects.xpt", -7), ("subjects.xpt", 160), ("subjects.sas7bdat", None)])
def test_a_damaged_file_is_named(tmp_path, name, size):
    path = write_xport(tmp_path / name, subject_id=["a"])
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path)
