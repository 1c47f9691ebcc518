"""Reading on a Dask cluster against reading here. The workers are threads of this process, and batches are tiny."""

import gzip
import logging
import threading
from functools import partial

import polars as pl
import pyreadstat
import pytest
from distributed import LocalCluster

from fhir_resources import PATIENT, at, encounter, lab, resource, write_export
from forechart.cluster import on_cluster
from forechart.errors import InputError
from forechart.reading import delimited, parquet, sas, tables
from forechart.sources import read_timeline
from forechart.sources import tables as tables_source
from forechart.sources.fhir import documents
from forechart.study.data import Data
from forechart.timeline import TimelineWriter
from support import assert_same_timeline, write_files

slow = partial(pytest.param, marks=pytest.mark.slow)
HEADER = "subject_id;time;code;numeric_value"
CLEAR_DATE, AMBIGUOUS_DATE = "25/03/2020 08:00", "04/03/2020 08:00"


@pytest.fixture(scope="module")
def cluster():
    local_only = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, scheduler_kwargs=scheduler, **local_only
    ) as own:
        yield own


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 170)
    monkeypatch.setattr(parquet, "_PARQUET_ROWS_PER_BATCH", 10)
    monkeypatch.setattr(sas, "_BATCH_BYTES", 2500)
    monkeypatch.setattr(documents, "_BATCH_CHARACTERS", 600)
    monkeypatch.setattr(tables, "_SMALL_BATCH_BYTES", 150)


@pytest.fixture
def compare(cluster, tmp_path, monkeypatch):
    """Read `tmp_path / "data"` both ways, and return the timeline or the message, and where batches ran."""
    batches = {"here": 0, "workers": 0}
    add_events = TimelineWriter.add_events

    def counted(*arguments):
        batches["here" if threading.current_thread() is threading.main_thread() else "workers"] += 1
        add_events(*arguments)

    def compare(format="tables", subjects=None, **settings):
        def outcome(name):
            try:
                return read_timeline(Data(format=format, path=tmp_path / "data", **settings), tmp_path / name, subjects)
            except InputError as error:
                return str(error)

        local = outcome("local")
        monkeypatch.setattr(TimelineWriter, "add_events", counted)
        with on_cluster(cluster.scheduler_address):
            spread = outcome("spread")
        if isinstance(local, str):
            assert spread == local
        else:
            assert_same_timeline(spread, local)
            assert (spread.ledger, spread.ledger.details().rows()) == (local.ledger, local.ledger.details().rows())
            assert (spread.coverage, spread.deaths.rows()) == (local.coverage, local.deaths.rows())
            assert not (tmp_path / "spread/staged").exists()
        return local, batches

    return compare


def write_events(folder, *rows):
    write_files(folder / "data", events="\n".join([HEADER, *rows, ""]))


def rows_at(time, count, value="1"):
    return [f"{number % 5};{time};K;{value}" for number in range(count)]


@pytest.mark.parametrize("suffix", ["csv", *(slow(other) for other in ("csv.gz", "parquet", "xpt"))])
def test_one_file_is_shared_among_the_workers(compare, tmp_path, suffix):
    codes = ["a\nb", None, "death", *["K"] * 27]
    events = pl.DataFrame({"subject_id": list("123") * 10, "time": "2020-03-25 08:00", "code": codes})
    path = write_files(tmp_path / "data") / f"events.{suffix}"
    text = (events.write_csv() + "30 rows\n").encode()
    if suffix == "parquet":
        events.write_parquet(path, row_group_size=5)
    elif suffix == "xpt":
        pyreadstat.write_xport(events, path)
    else:
        path.write_bytes(gzip.compress(text) if suffix == "csv.gz" else text)
    timeline, batches = compare()
    assert timeline.ledger.tables["events"].kept == 28
    assert batches["workers"] > 1
    assert not batches["here"]


@pytest.mark.slow
def test_some_subjects_of_many_files(compare, tmp_path):
    files = {f"events_{n}": "\n".join([HEADER, *rows_at(f"2020-03-0{n}", 5)]) for n in range(1, 7)}
    write_files(tmp_path / "data", **files)
    timeline, batches = compare(subjects=pl.Series(["1"]))
    assert (timeline.ledger.tables["events"].read, batches["here"]) == (6, 0)


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([*rows_at(CLEAR_DATE, 5), *rows_at(AMBIGUOUS_DATE, 25)], None),
        slow([*rows_at("2020-03-01", 5, "1,5"), *rows_at("2020-03-01", 30, "1.500")], None),
        slow([*rows_at(CLEAR_DATE, 2), *rows_at(AMBIGUOUS_DATE, 28)], "and only 2 are clearly"),
        ([*rows_at(CLEAR_DATE, 1), *rows_at("2020-03-01", 30), "1;03/25/2020;K;1"], "(first in row 33)"),
        (["1;2020-03-01 08:00Z;K;1", *rows_at("2020-03-01", 30), "1;2020-03-01 08:00;K;1"], "(first in row 33)"),
        ([*rows_at("2020-03-01", 20), "1;soon;K;1", *rows_at("2020-03-01", 40), "1;2;3;4;5"], "(first in row 22)"),
        slow([*rows_at("2020-03-01", 30), "1;2;3;4;5"], "row 32: 5 cells"),
    ],
)
def test_later_batches_are_read_with_what_earlier_ones_showed(compare, tmp_path, rows, problem):
    write_events(tmp_path, *rows)
    outcome, _ = compare()
    assert problem in outcome if problem else outcome.ledger.tables["events"].kept == len(rows)


@pytest.mark.slow
def test_an_omop_code_keeps_the_name_that_an_earlier_batch_gave_it(compare, tmp_path):
    header = "person_id,measurement_concept_id,measurement_datetime,measurement_source_value\n"
    write_files(
        tmp_path / "data",
        person="person_id,year_of_birth\n1,1980\n",
        concept="concept_id,concept_name,vocabulary_id,concept_code\n7,Wound culture,LOINC,1234-5\n",
        measurement=header + "1,7,2020-01-01 08:00,\n" + "1,0,2020-01-01 08:00,1234-5\n" * 20,
    )
    timeline, batches = compare("omop")
    assert timeline.select(pl.col("kind") == "lab")["known_at"].n_unique() == 1
    assert batches["workers"] > batches["here"] > 0


def test_fhir_references_and_versions_reach_across_batches(compare, tmp_path):
    report = resource("DiagnosticReport", issued=at(4, 9), result=[{"reference": "Observation/listed"}])
    versions = [lab(value, meta={"versionId": str(value)}) for value in (2, 1)]
    labs = [lab(5, "listed", issued=None), versions[0], lab(6, "gone"), versions[1]]
    deletion = {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": "Observation/gone"}}]}
    write_export(tmp_path / "data", *labs, encounter(), report, deletion)
    write_export(tmp_path / "data", PATIENT, name="patients")
    write_export(tmp_path / "data", name="empty")
    timeline, batches = compare("fhir")
    assert timeline.select(pl.col("numeric_value") > 0).select("numeric_value", pl.col("known_at").dt.day()).rows() == [
        (2, 2),
        (5, 4),
    ]
    assert (timeline.ledger.tables["files"].remarks, batches["here"]) == ({"hold no resource": 1}, 0)


def test_dask_is_shown_no_patient_data(cluster, tmp_path, monkeypatch, caplog):
    def fail(rows, *_):
        raise ValueError(rows.frame["code"][0])

    secret = "".join(["Jane", "Doe"])  # a traceback quotes source code
    write_events(tmp_path, f"1;2020-03-01;{secret};1")
    monkeypatch.setattr(tables_source, "parse_events", fail)
    monkeypatch.setattr(logging.getLogger("distributed.worker"), "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG, "distributed.worker")
    with on_cluster(cluster.scheduler_address), pytest.raises(RuntimeError, match=r"^ValueError$"):
        read_timeline(Data(format="tables", path=tmp_path / "data"), None)
    assert "Compute Failed" in caplog.text
    assert secret not in caplog.text + str(cluster.scheduler.transition_log)
