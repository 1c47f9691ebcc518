from datetime import datetime

import pytest

import forechart
from forechart.features.signals import SIGNAL
from forechart.timeline.codebook import Codebook
from support import known_at, read, write_files

OWN_NAMES = {
    "labs_2020": (
        "MRN,Collected,Result Time,Test,Result,Units\n001,2020-01-01 11:00,2020-01-01 13:00,Glucose,90,mg/dL\n"
    ),
    "labs_2021": (
        "MRN,Collected,Result Time,Test,Result,Units\n001,2021-01-01 11:00,2021-01-01 12:00,Glucose,5,mmol/L\n"
    ),
}


def test_several_files_make_one_table_and_two_units_two_signals(tmp_path):
    write_files(tmp_path, **OWN_NAMES)
    columns = {
        "subject_id": "MRN",
        "time": "Collected",
        "code": "Test",
        "numeric_value": "Result",
        "unit": "Units",
    }
    timeline = read(tmp_path, events=[{"files": "labs_*.csv", "columns": columns, "delay": "1h"}])
    assert timeline.select().select(SIGNAL)["signal"].to_list() == ["Glucose [mg/dl]", "Glucose [mmol/l]"]
    assert known_at(timeline, "Glucose")[0] == datetime(2020, 1, 1, 12)
    assert any("not read: Result Time" in assumption for assumption in timeline.ledger.assumptions)


def test_a_wide_column_can_take_another_sites_name(tmp_path):
    write_files(tmp_path, vitals="subject_id,time,HR\n1,2020-01-13 10:00,70")
    mapping = {"files": "vitals.csv", "wide": ["Pulse"], "columns": {"Pulse": "HR"}}
    assert read(tmp_path, events=[mapping]).select().select("code", "numeric_value").rows() == [("Pulse", 70)]


def test_ids_that_do_not_join_are_counted(tmp_path):
    write_files(tmp_path, subjects="subject_id\n001\n", events="subject_id,time,code,stay_id\n1,2020-01-01,x,v9\n")
    details = forechart.check({"data": {"format": "tables", "path": tmp_path}}).details
    assert details["what"].to_list() == [
        "name a stay that is not among the stays",
        "name a subject who is not among the subjects",
    ]


def test_a_stay_that_is_listed_with_two_ends_is_refused(tmp_path):
    write_files(tmp_path, stays="subject_id,stay_id,start,end\n1,a,2020-01-01,2020-01-02\n1,a,2020-01-01,2020-01-09\n")
    with pytest.raises(forechart.InputError, match="more than one 'end'"):
        read(tmp_path)


def test_another_services_discharge_note_is_not_the_summary(tmp_path):
    write_files(tmp_path, notes="subject_id,time,note_type,text\n1,2020-01-01,Social Work Discharge Note,x\n")
    assert read(tmp_path).select()["code"].item() == "NOTE/social work discharge note"


def test_one_subjects_own_words_do_not_name_a_code(tmp_path):
    rows = [f"{n},2020-01-01,x,Fracture" for n in range(3)] + ["9,2020-01-01,x,A name", "9,2020-01-01,y,A name"]
    write_files(tmp_path, events="\n".join(["subject_id,time,code,description", *rows]))
    timeline = read(tmp_path)
    assert Codebook.fit(timeline, timeline.subjects["subject_id"], 0).descriptions == {"x": "Fracture"}
