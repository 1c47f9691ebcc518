"""The keys of a mapped table for coded values and placeholders, and subjects with several rows."""

from datetime import datetime

import polars as pl
import pytest

from forechart.errors import InputError, StudyError
from forechart.study.data import Data
from forechart.study.section import validated
from support import read, write_files

SEXES = {1: "female", "2.0": "Male", 9: "ignore"}


def only_account(timeline):
    (account,) = timeline.ledger.tables.values()
    return account


@pytest.mark.parametrize("cells", [[1, 2, 9], [1.0, 2.0, 9.0], ["1.0", " 2", "9"], ["F", "2,00", "unknown"]])
def test_a_code_matches_however_it_is_typed(tmp_path, cells):
    pl.DataFrame({"subject_id": ["a", "b", "c"], "sex": cells}).write_parquet(tmp_path / "people.parquet")
    timeline = read(tmp_path, subjects={"files": "people", "values": {"sex": SEXES}})
    assert timeline.subjects["sex"].to_list() == ["female", "male", None]


@pytest.mark.parametrize("values", [{}, {"sex": SEXES}])
def test_a_sex_with_no_meaning_stops_and_names_the_key(tmp_path, values):
    with pytest.raises(InputError, match=r"values\.sex"):
        read(write_files(tmp_path, people="subject_id,sex\na,3\n"), subjects={"files": "people", "values": values})


def test_a_code_that_the_mapping_lacks_is_warned_of_and_listed(tmp_path):
    write_files(tmp_path, people="subject_id,race\na,1\nb,7\nc,Asian\nd,\ne,White\n")
    timeline = read(tmp_path, subjects={"files": "people", "values": {"race": {1: "White", "(blank)": "Not asked"}}})
    assert timeline.subjects["race"].to_list() == ["white", "7", "asian", "not asked", "white"]
    (warning,) = timeline.ledger.warnings()
    assert "1 cells of race have a code that values.race lacks" in warning
    assert timeline.ledger.mappings["values.race"]["7"] == {"as it is written": 1}


@pytest.mark.parametrize("key", [lambda types: {"types": types}, lambda types: {"values": {"stay_type": types}}])
def test_coded_visit_classes(tmp_path, key):
    rows = "".join(f"a,{n},2022-03-0{n} 08:00,2022-03-0{n} 12:00,{n}.0\n" for n in (1, 2, 3))
    write_files(tmp_path, stays=f"subject_id,stay_id,start,end,stay_type\n{rows}")
    timeline = read(tmp_path, stays={"files": "stays", **key({1: "emergency", "2.0": "ignore"})})
    assert timeline.stays["stay_type"].to_list() == ["emergency", "unclassified"]
    assert sum(only_account(timeline).dropped.values()) == 1


def test_coded_statuses(tmp_path):
    rows = "".join(f"a,{n},2022-03-0{n} 08:00,2022-03-0{n} 12:00,{n}\n" for n in (1, 2, 3, 4))
    write_files(tmp_path, stays=f"subject_id,stay_id,start,end,status\n{rows}")
    statuses = {1: "completed", 2: "cancelled", 3: "in progress", 4: "ignore"}
    timeline = read(tmp_path, stays={"files": "stays", "values": {"status": statuses}})
    assert timeline.stays.select("stay_id", pl.col("end").is_null()).rows() == [("1", False), ("3", True)]
    assert "values.status" in read(tmp_path).ledger.warnings()[0]


def test_a_coded_note_type_has_the_rules_of_its_meaning(tmp_path):
    write_files(
        tmp_path, notes="subject_id,time,note_type,text\na,2022-03-01 08:00,5,Clear.\na,2022-03-01 08:00,6,Hi\n"
    )
    timeline = read(tmp_path, notes={"files": "notes", "values": {"note_type": {5: "Radiology", 6: "ignore"}}})
    assert timeline.select().select("code", "known_at").rows() == [("NOTE/radiology", datetime(2022, 3, 1, 11))]
    assert only_account(timeline).dropped == {"a value that the study ignores": 1}


def test_a_batch_may_be_ignored_whole(tmp_path):
    write_files(tmp_path, x="subject_id,time,code,note_type,text\na,2022-03-01 08:00,5,5,Hi\n")
    events, notes = ({"files": "x", "values": {column: {5: "ignore"}}} for column in ("code", "note_type"))
    assert read(tmp_path, events=events, notes=notes).select().is_empty()


def test_wide_columns_have_codes_and_placeholders_of_their_own(tmp_path):
    write_files(tmp_path, x="subject_id,time,smoker,hr,be\na,2022-03-01 08:00,1,-1,-1\n")
    keys = {"values": {"smoker": {1: "yes"}}, "missing": {"hr": -1}}
    events = read(tmp_path, events={"files": "x", "wide": ["smoker", "hr", "be"], **keys}).select()
    assert events.select("code", "numeric_value", "text_value").rows() == [("be", -1, None), ("smoker", None, "yes")]


def test_a_placeholder_is_no_value_and_makes_nothing_known_early(tmp_path):
    write_files(
        tmp_path,
        x="""
        subject_id,time,code,numeric_value,text_value
        -1,2022-03-01 08:00,A,-1.0,
        -1,2022-03-01 08:00,B,9999999,<6
        -1,2022-03-01 08:00,C,-1.5,
        -1,2022-03-01 08:00,D,,Not Done
        -1,1901-01-01 00:00:00.000,E,3,
        """,
    )
    timeline = read(tmp_path, events={"files": "x", "missing": [-1, 9999999, "not done", "1901-01-01"]})
    events = timeline.select()
    assert events.select("code", "numeric_value").rows() == [("A", None), ("B", 6), ("C", -1.5), ("D", None)]
    assert events["known_at"].unique().to_list() == [datetime(2022, 3, 1, 11)]
    assert events["text_value"].to_list() == [None, "<6", None, None]
    assert only_account(timeline).dropped == {"a placeholder date": 1}
    assert only_account(timeline).remarks["cells of numeric_value are listed under `missing`: read as empty"] == 2
    assert not timeline.ledger.warnings()


@pytest.mark.parametrize(
    ("cell", "value"),
    [("\u221299.9", None), ("-99,90", None), ("8 888 888", None), ("8,888,888", None), ("<8888888", 8888888)],
)
def test_a_placeholder_matches_however_its_number_is_written(tmp_path, cell, value):
    write_files(tmp_path, x=f'subject_id,time,code,numeric_value\na,2022-03-01 08:00,K,"{cell}"\n')
    events = read(tmp_path, events={"files": "x", "missing": [-99.9, 8888888]}).select()
    assert events.select("numeric_value", "text_value").row(0) == (value, cell if value else None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"values": {"sex": {"1": "femal"}}}, "Did you mean 'female'"),
        ({"values": {"gender": {"1": "female"}}}, "does not apply to 'gender'"),
        ({"values": {"sex": {"1": "female", "1.0": "male"}}}, "two meanings"),
        ({"values": {"sex": {"1": {"0": "female"}}}}, "needs quotes"),
        ({"missing": {"dob": [0]}}, "'dob' is no column"),
    ],
)
def test_a_mistake_in_the_keys_is_named(tmp_path, keys, message):
    given = {"format": "tables", "path": ".", "subjects": [{"files": "x", **keys}]}
    with pytest.raises(StudyError, match=message):
        validated(Data, given, folder=tmp_path, source="study")


def test_several_races_are_multiple_and_the_other_table_is_kept(tmp_path):
    write_files(
        tmp_path,
        people="subject_id,birth_date,sex\na,1985-01-01,F\nb,1990-01-01,M\nc,1990-01-01,M\n",
        races="subject_id,race\na,White\nb,Asian\na,Black\nb,Patient Declined\nb,ASIAN\nc,Declined\nc,Unknown\n",
    )
    timeline = read(tmp_path, subjects=[{"files": "people"}, {"files": "races"}])
    assert timeline.subjects["race"].to_list() == ["multiple", "asian", "unknown"]
    assert timeline.subjects.select("birth_date", "sex").row(0) == (datetime(1985, 1, 1), "female")
    assert timeline.select(pl.col("subject_id") == "a")["code"].to_list() == ["RACE/multiple", "SEX/female"]


def test_a_comparator_in_the_text_column_censors_the_number_beside_it(tmp_path):
    rows = "".join(f"a,2022-03-01 0{hour}:30,K,40,{text}\n" for hour, text in enumerate(["<40", ">=", "<see note>"]))
    write_files(tmp_path, events="subject_id,time,code,numeric_value,text_value\n" + rows)
    assert read(tmp_path).select()["numeric_value", "text_value"].rows() == [(40, "<40"), (40, ">=40"), (40, None)]
