from datetime import datetime

import polars as pl

import forechart
from support import INSTANT, command, known_at, write_files

OWN_NAMES = {
    "patients": "MRN,DOB,Gender,Zip Code\n001,1980-05-17,F,02134\n",
    "visits": (
        "MRN,Visit No,Arrival Time,Departure Time,Visit Type\n001,v1,2020-01-01 10:00,2020-01-03 10:00,Inpatient\n"
    ),
    "labs_2020": (
        "MRN,Collected,Result Time,Test,Result,Units\n001,2020-01-01 11:00,2020-01-01 13:00,Glucose,90,mg/dL\n"
    ),
    "labs_2021": (
        "MRN,Collected,Result Time,Test,Result,Units\n001,2021-01-01 11:00,2021-01-01 12:00,Glucose,5,mmol/L\n"
    ),
    "vitals": "MRN,Taken At,HR,BP\n001,2020-01-01 10:30,80,120/80\n001,2020-01-01 12:30,,\n",
    "dx": "MRN,Visit No,Date,ICD10\n001,v1,2020-01-01,i10\n",
    "documents": "MRN,Written At,Category,Body\n001,2020-01-03 09:00,Discharge Letter,Went home.\n",
}


def test_a_drafted_study_reads_an_extract_with_its_own_names(tmp_path):
    write_files(tmp_path / "extract", **OWN_NAMES)
    assert command("init", "--from", tmp_path / "extract", "--out", tmp_path / "study.toml")[0] == 0
    timeline = forechart.sources.read_timeline(forechart.load_study(tmp_path / "study.toml").data, None)

    assert timeline.subjects.select("subject_id", "sex", "zip").rows() == [("001", "female", "02134")]
    assert known_at(timeline, "Glucose") == [datetime(2020, 1, 1, 13), datetime(2021, 1, 1, 12)]
    assert known_at(timeline, "ICD10CM/I10") == [datetime(2020, 1, 3, 10) + INSTANT]
    assert known_at(timeline, "NOTE/discharge summary") == [datetime(2020, 1, 3, 9)]
    vitals = timeline.select(pl.col("kind") == "vital").select("code", "numeric_value").rows()
    assert sorted(vitals) == [("BP diastolic", 80), ("BP systolic", 120), ("HR", 80)]
    assert [account.dropped for name, account in timeline.ledger.tables.items() if "vitals" in name] == [
        {"no value": 1}
    ]
