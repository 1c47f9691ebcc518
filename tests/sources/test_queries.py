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


EVENTS = "subject_id,time,code,numeric_value\n"


@pytest.mark.parametrize(
    ("rows", "condition", "settings", "kept"),
    [
        ("1,9/15/19,a,1\n1,10/15/21,b,1", "time >= '2020-01-01'", {}, "b"),
        ("1,2020-01-01T03:00Z,a,1\n1,2020-01-01T09:00Z,b,1", "time >= '2020-01-01'", {"timezone": "US/Eastern"}, "b"),
        ('1,2020-01-01,a,"1,5"\n1,2020-01-01,b,250.000', "numeric_value > 1000", {"decimal": ","}, "b"),
        ("1,2020-01-01, a,1\n1,2020-01-01,b,1", "code = 'a'", {}, "a"),
    ],
)
def test_a_filter_reads_cells_as_the_readers_do(tmp_path, rows, condition, settings, kept):
    write_files(tmp_path, e=EVENTS + rows)
    timeline = read(tmp_path, events={"query": f"SELECT * FROM e WHERE {condition}"}, **settings)
    assert timeline.select()["code"].to_list() == [kept]


@pytest.mark.parametrize(
    ("rows", "query", "problem"),
    [
        ("1,1/2/2020,a,1", "FROM e WHERE time > '2018-01-01'", "day-first or month-first"),
        ("1,1/20/2020,a,1\n1,unknown,a,1", "SELECT subject_id, code, min(time) AS time FROM e GROUP BY ALL", "dates"),
        ("1,2020-01-01,250.4,1", "FROM e WHERE code = 250", "would equal 250"),
        ("1,2020-01-01,250.4,250", "SELECT e.* FROM e JOIN e f ON e.code = f.numeric_value", "would equal 250"),
        ('1,2020-01-01,a,1.250\n1,2020-01-01,b,"1,5"', "FROM e WHERE code = 'a'", "Set decimal"),
        ("1,2020-01-01,a,1", "SELECT f.time, e.* FROM e, e f", "two columns named 'time'"),
    ],
)
def test_a_comparison_that_would_mislead_is_refused(tmp_path, rows, query, problem):
    with pytest.raises(InputError, match=problem):
        read(write_files(tmp_path, e=EVENTS + rows), events={"query": query})


def test_what_a_query_only_returns_is_read_as_in_its_files(tmp_path):
    write_files(
        tmp_path,
        e_1=EVENTS + "1.1,2020-01-01 08:00,NA,1\n1.10,2020-01-01 08:00,7,1",
        e_2=EVENTS.replace("\n", ",known_at\n") + "2,2020-01-01 08:00,7,1,2020-01-09 08:00",
    )
    events = read(tmp_path, events={"query": "SELECT *, INTERVAL 1 DAY AS unit FROM e"}).select().sort("subject_id")
    assert events.select("subject_id", "code").rows() == [("1.1", "NA"), ("1.10", "7"), ("2", "7")]
    assert events["known_at"][-1] == datetime(2020, 1, 9, 8)


def test_a_query_reads_notes_that_end_in_a_marker(tmp_path):
    (tmp_path / "n.txt").write_text("subject_id|time|note_type|text\n1|2020-01-01|ED|\nOne.\nTwo.\n<<END>>\n")
    timeline = read(tmp_path, notes={"query": "FROM n", "end_marker": "<<END>>"})
    assert timeline.select()["text_value"].to_list() == ["One.\nTwo."]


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
