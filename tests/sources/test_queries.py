"""Queries on a folder's files, and reading only some subjects from files."""

from datetime import datetime

import polars as pl
import pytest

import forechart
from extracts import hospital_of
from forechart.errors import InputError, StudyError
from forechart.sources import read_timeline
from forechart.study.data import Data
from support import assert_same_timeline, read, write_files

LABS = """
    MRN,Drawn,Test,Result,Resulted
    007,3/20/2024 8:00 AM,NA,5.4,2024-03-20
    007,12/2/2023 9:30 PM,K,5,NULL
    12,3/2/2024 12:00 AM,K,,2024-03-03
    """
COLUMNS = {"subject_id": "MRN", "time": "Drawn", "code": "Test", "numeric_value": "Result", "known_at": "Resulted"}


def queried(folder, query, **more):
    return read(folder, events={"query": query, "columns": COLUMNS}, **more)


@pytest.mark.parametrize("midnight", ["date", "time"])
@pytest.mark.parametrize("name", ["labs", "LABS", "'labs.csv'", "'la*.csv'"])
def test_selecting_everything_gives_what_the_file_gives(tmp_path, name, midnight):
    write_files(tmp_path, labs=LABS)
    expected = read(tmp_path, events={"files": "labs.csv", "columns": COLUMNS}, midnight=midnight)
    assert_same_timeline(queried(tmp_path, f"SELECT * FROM {name};", midnight=midnight), expected)


@pytest.mark.parametrize(
    ("condition", "codes"),
    [("Result = 5", ["K"]), ("Result > 5.1", ["NA"]), ("Drawn >= '2024-03-10'", ["NA"]), ("Resulted IS NULL", ["K"])],
)
def test_numbers_and_dates_compare_as_such(tmp_path, condition, codes):
    timeline = queried(write_files(tmp_path, labs=LABS), f"SELECT * FROM labs WHERE {condition}")
    assert timeline.select(pl.lit(True)).select("subject_id", "code").rows() == [("007", code) for code in codes]


def test_codes_keep_their_zeros_and_a_bill_stays_a_bill(tmp_path):
    write_files(
        tmp_path,
        stays="subject_id,stay_id,start,end\n1,1,2012-01-01 08:00,2012-01-05 08:00",
        diagnoses="subject_id,stay_id,time,ICD9,code\n1,1,2012-01-01 08:00,250.00,local",
    )
    events = {"query": "SELECT * FROM diagnoses", "columns": {"code": "ICD9"}, "code_system": "ICD9CM"}
    assert read(tmp_path, events=events).select(pl.col("kind") == "diagnosis")["code"].to_list() == ["ICD9CM/250.00"]
    local = read(tmp_path, events={"query": "SELECT * FROM diagnoses"}).select(pl.col("code") == "local")
    assert local["known_at"].item() >= datetime(2012, 1, 5, 8)


def test_merged_ids_are_joined_from_files_as_people_save_them(tmp_path):
    write_files(tmp_path, labs=LABS)
    (tmp_path / "merges.txt").write_text("Merges, as of May\n\nOld|New\n12|Zoë\n", encoding="cp1252")
    query = "SELECT l.* REPLACE (coalesce(New, MRN) AS MRN) FROM labs l LEFT JOIN merges ON MRN = Old::text"
    assert queried(tmp_path, query, encoding="cp1252").subjects["subject_id"].to_list() == ["007", "Zoë"]
    study = {"data": {"format": "tables", "path": tmp_path, "encoding": "cp1252"}}
    study["data"]["events"] = {"query": query, "columns": COLUMNS}
    assert not any("merges" in sentence for sentence in forechart.check(study).assumptions)


def test_an_empty_file_or_column_can_be_queried(tmp_path):
    write_files(tmp_path, labs=LABS, none="MRN,Why\n", blank="MRN,Why\n12,\n")
    for table in ("none", "blank"):
        query = f"SELECT * FROM labs WHERE MRN NOT IN (SELECT MRN::text FROM {table} WHERE Why > 3 OR Why LIKE 'a%')"
        assert queried(tmp_path, query).subjects.height == 2


@pytest.mark.parametrize(
    ("query", "problem"),
    [
        ("SELECT Drwn FROM labs", "Drawn"),
        ("SELECT * FROM lab", "does not exist"),
        ("SELECT * REPLACE (Test::int AS Result) FROM labs", "failed on one of the rows"),
        ("COPY labs TO 'copy.csv'", "syntax error"),
        ("SELECT 1) a; COPY labs TO '{folder}/copy.csv'; SELECT * FROM (FROM labs", "one SELECT"),
        ("SELECT * FROM read_csv('{folder}/../outside.csv')", "outside the data's folder"),
    ],
)
def test_a_query_that_fails_says_why_and_quotes_no_cell(tmp_path, query, problem):
    folder = write_files(write_files(tmp_path, outside=LABS) / "data", labs=LABS)
    with pytest.raises(InputError, match=problem) as caught:
        queried(folder, query.format(folder=folder))
    assert "'NA'" not in str(caught.value)
    assert [path.name for path in folder.iterdir()] == ["labs.csv"]


def test_a_section_has_one_place():
    for section in ({"files": "a", "query": "SELECT 1"}, {"kind": "lab"}):
        with pytest.raises(StudyError, match="one of `files`, `table` and `query`"):
            forechart.load_study({"data": {"format": "tables", "path": ".", "events": section}})


@pytest.mark.parametrize("data_format", ["tables", "meds", "mimic3", "mimic4", "omop"])
def test_some_subjects_get_the_charts_that_they_have_among_all(tmp_path, data_format):
    data = Data(**hospital_of(4).write(tmp_path / "data", data_format))
    whole = read_timeline(data, None)
    wanted = whole.subjects["subject_id"][1:3]
    some = read_timeline(data, None, wanted)
    assert some.subjects["subject_id"].equals(wanted)
    assert_same_timeline(some, whole, wanted)


@pytest.mark.parametrize("place", [{"files": "labs.parquet"}, {"query": "FROM labs"}])
@pytest.mark.parametrize("ids", [[1000, 1000, 2], [1000.0, 1000.0, None], [" 1000", "1,000", "01000"]])
def test_ids_are_tidied_before_subjects_are_chosen(tmp_path, place, ids):
    times = [datetime(2024, 1, 1, hour) for hour in (1, 2, 3)]
    pl.DataFrame({"code": "x", "time": times, "subject_id": ids}).write_parquet(tmp_path / "labs.parquet")
    timeline = read_timeline(Data(format="tables", path=tmp_path, events=place), None, pl.Series(["1000", "A"]))
    assert sorted(timeline.select(pl.lit(True))["time"]) == times[:2]


def test_everyone_is_read_if_only_others_show_the_order_of_day_and_month(tmp_path):
    data = Data(format="tables", path=write_files(tmp_path, labs=LABS), events={"files": "labs", "columns": COLUMNS})
    timeline = read_timeline(data, tmp_path / "timeline", pl.Series(["12"]))
    assert timeline.select(pl.col("subject_id") == "12")["time"].item() == datetime(2024, 3, 2)
