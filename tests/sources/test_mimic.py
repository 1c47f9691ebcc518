from datetime import datetime

import polars as pl

from forechart import sources
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.timeline import event_buffer
from support import INSTANT, known_at, read, write_files

DAY_END = datetime(2150, 1, 6) - INSTANT
ADMISSIONS = "SUBJECT_ID,HADM_ID,ADMITTIME,DISCHTIME\n1,10,2150-01-01 08:00:00,2150-01-05 12:00:00\n"


def test_when_mimic3_facts_become_known(tmp_path):
    write_files(
        tmp_path,
        ADMISSIONS=ADMISSIONS,
        PATIENTS="SUBJECT_ID,GENDER,DOB\n1,F,1850-01-01 00:00:00\n",
        LABEVENTS="SUBJECT_ID,HADM_ID,ITEMID,CHARTTIME,VALUE,VALUENUM\n1,,50912,2150-01-01 09:00:00,1.0,1\n",
        DIAGNOSES_ICD="SUBJECT_ID,HADM_ID,ICD9_CODE\n1,10,0117\n1,10,E8790\n",
        PROCEDURES_ICD="SUBJECT_ID,HADM_ID,ICD9_CODE\n1,10,0117\n",
        CHARTEVENTS=(
            "SUBJECT_ID,HADM_ID,ITEMID,CHARTTIME,STORETIME,VALUENUM\n"
            "1,10,211,2150-01-01 09:00:00,2150-01-01 09:20:00,80\n1,10,5,2150-01-01 09:00:00,,1\n"
        ),
        NOTEEVENTS="""
        SUBJECT_ID,HADM_ID,CHARTDATE,CHARTTIME,STORETIME,CATEGORY,ISERROR,TEXT
        1,10,2150-01-02,2150-01-02 10:00:00,2150-01-02 11:00:00,Physician ,,"Two ""quoted""
        lines"
        1,10,2150-01-02,2150-01-02 13:00:00,,Nursing/other,,Text
        1,10,2150-01-02,,,ECG,1,Wrong
        1,10,2150-01-05,,,Discharge summary,,Text
        """,
    )
    timeline = read(tmp_path, "mimic3", lab_delay="2h")
    assert known_at(timeline, "LAB/50912") == [datetime(2150, 1, 1, 11)]
    assert known_at(timeline, "VITAL/heart rate") == [datetime(2150, 1, 1, 9, 20)]
    assert known_at(timeline, "NOTE/physician") == [datetime(2150, 1, 2, 11)]
    assert known_at(timeline, "NOTE/nursing") == [datetime(2150, 1, 2, 13)]
    assert known_at(timeline, "NOTE/discharge summary") == [DAY_END]
    for code in ("ICD9CM/011.7", "ICD9PCS/01.17", "ICD9CM/E879.0"):
        assert known_at(timeline, code) == [DAY_END + INSTANT]
    assert timeline.ledger.tables["noteevents"].dropped == {"marked as an error": 1}
    assert 'Two "quoted"\nlines' in timeline.select()["text_value"]


def test_a_mimic4_discharge_note_is_not_known_before_its_day_ends(tmp_path):
    write_files(
        tmp_path / "hosp",
        admissions=ADMISSIONS,
        patients="subject_id,gender,anchor_age,anchor_year\n1,F,50,2150\n",
    )
    header = "subject_id,hadm_id,charttime,storetime,text\n"
    write_files(
        tmp_path / "note",
        discharge=header + "1,10,2150-01-05 00:00:00,2150-01-04 15:00:00,Text\n",
        radiology=header + "1,10,2150-01-02 10:00:00,2150-01-02 16:00:00,Text\n",
    )
    timeline = read(tmp_path, "mimic4")
    assert known_at(timeline, "NOTE/discharge summary") == [DAY_END]
    assert known_at(timeline, "NOTE/radiology") == [datetime(2150, 1, 2, 16)]


def test_the_number_of_shards_changes_nothing(hospital, tmp_path, monkeypatch):
    whole = read(hospital, "mimic3")
    monkeypatch.setattr(sources, "_BYTES_PER_SHARD", 300_000)
    monkeypatch.setattr(event_buffer, "_BUFFER_BYTES", 100_000)
    sharded = read_timeline(Data(format="mimic3", path=hospital), tmp_path / "timeline")
    assert len(sharded.shards) > 3
    assert sharded.select().sort("subject_id", maintain_order=True).equals(whole.select())
    assert sharded.stays.equals(whole.stays)
    assert sum(shard.select(pl.col("subject_id").n_unique()).collect().item() for shard in sharded.shards) == 260


def mimic(folder, version, **tables):
    patients = "subject_id,gender,dob,anchor_age,anchor_year\n1,F,2100-01-01,50,2150\n"
    return read(write_files(folder, **({"admissions": ADMISSIONS, "patients": patients} | tables)), f"mimic{version}")


def test_a_radiology_report_with_no_store_time_is_delayed(tmp_path):
    notes = "subject_id,hadm_id,chartdate,charttime,storetime,category,text\n"
    notes += "1,10,2150-01-02,2150-01-02 06:00:00,,Radiology,x"
    assert known_at(mimic(tmp_path / "3", 3, noteevents=notes), "NOTE/radiology") == [datetime(2150, 1, 2, 9)]
    assert known_at(mimic(tmp_path / "4", 4, radiology=notes), "NOTE/radiology") == [datetime(2150, 1, 2, 9)]


def test_a_discharge_at_midnight_is_a_date(tmp_path):
    assert mimic(tmp_path, 4, admissions=ADMISSIONS.replace("12:00:00", "00:00:00")).stays["end"].item() == DAY_END


def test_results_in_comments_and_typed_pain_scores(tmp_path):
    comments = ["NEG.", "POS*.", "<0.01.  Over 0.1 suggests injury.", "E. COLI .", "___"]
    timeline = mimic(
        tmp_path,
        4,
        labevents="subject_id,itemid,charttime,value,valuenum,comments\n"
        + "".join(f"1,1,2150-01-02 0{hour}:30:00,,,{text}\n" for hour, text in enumerate(comments)),
        vitalsign="subject_id,stay_id,charttime,temperature,pain\n"
        '1,3,2150-01-01 05:00,98.5,"7,8"\n1,3,2150-01-01 06:00,,2.5',
    )
    assert timeline.select(pl.col("kind") == "lab")["text_value"].to_list() == ["NEG", "POS", "<0.01", "E. COLI", None]
    assert timeline.ledger.tables["labevents"].remarks["results have no value"] == 1
    vitals = timeline.select(pl.col("kind") == "vital").select("numeric_value", "text_value")
    assert vitals.rows() == [(None, "7,8"), (98.5, None), (2.5, None)]


def test_icd9_codes_that_lost_their_zeros_are_warned_of(tmp_path):
    pl.DataFrame({"subject_id": 1, "hadm_id": 10, "icd9_code": [331, 66]}).write_parquet(
        tmp_path / "procedures_icd.parquet"
    )
    ledger = mimic(
        tmp_path, 3, diagnoses_icd="subject_id,hadm_id,icd9_code\n1,10,389\n1,10,42\n1,10,845\n1,10,4019"
    ).ledger
    assert set(ledger.mappings["doubtful ICD code"]) == {"ICD9CM/389", "ICD9CM/42", "ICD9CM/845", "ICD9PCS/66"}
    assert [warning.split(" ICD-9")[0] for warning in ledger.warnings()] == [
        "diagnoses_icd: 3",
        "procedures_icd: 2",
        "procedures_icd: 1",
    ]
