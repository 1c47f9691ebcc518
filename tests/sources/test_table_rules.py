"""When the facts of plain tables are known, and what `check` and the other commands say about them."""

from datetime import datetime

import polars as pl
import pytest

import forechart
from forechart.timeline.schema import NEVER
from support import INSTANT, command, known_at, read, write_files

STAYS = "subject_id,stay_id,start,end\n1,a,2022-03-01 08:00,2022-03-05 12:00\n"
ADMITTED, RELEASED = datetime(2022, 3, 1, 8), datetime(2022, 3, 5, 12) + INSTANT


def one_event(folder, header, cells, file="events", stays=STAYS, **settings):
    write_files(folder, stays=stays, **{file: f"subject_id,stay_id,time,{header}\n1,a,2022-03-01 08:00,{cells}\n"})
    return read(folder, **settings).select(pl.col("kind") != "visit")


def checked(folder, **tables):
    return forechart.check({"data": {"format": "tables", "path": write_files(folder, **tables)}})


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        ("I2699,http://hl7.org/fhir/sid/icd-10-cm", "ICD10CM/I26.99"),
        ("I2699,urn:oid:2.16.840.1.113883.6.90", "ICD10CM/I26.99"),
        ("http://hl7.org/fhir/sid/icd-10-cm|I26.99,", "ICD10CM/I26.99"),
        ("I2699,I10", "ICD10CM/I26.99"),
        ("I2699,CIM-10", "ICD10CM/I26.99"),
        ("4019,9.0", "ICD9CM/401.9"),
        ("77,Dx", "DX/77"),
        ("I26.99,Ours", "OURS/I26.99"),
        ("59282003.0,http://snomed.info/sct", "SNOMED/59282003"),
        ("K40,OPCS-4", "OPCS-4/K40"),
    ],
)
def test_a_stays_diagnosis_waits_however_its_system_is_spelt(tmp_path, cells, code):
    assert one_event(tmp_path, "code,code_system", cells).select("code", "known_at").rows() == [(code, RELEASED)]


@pytest.mark.parametrize(
    ("file", "mapping", "expected"),
    [
        ("diagnoses", {}, RELEASED),
        ("x", {"kind": "procedure"}, RELEASED),
        ("x", {"billed": True}, RELEASED),
        ("x", {}, ADMITTED),
        ("diagnoses", {"kind": "diagnosis", "billed": False}, ADMITTED),
    ],
)
def test_a_tables_role_decides_whether_it_waits(tmp_path, file, mapping, expected):
    events = one_event(tmp_path, "code", "Embolism", file, events=[{"files": f"{file}.csv", **mapping}])
    assert events["known_at"].item() == expected


def test_a_problem_list_is_seen_at_once_and_is_no_label(tmp_path):
    rows = "".join(f"{n},a,2022-03-01 08:00,2022-03-05 12:00\n" for n in range(2, 9))
    problems = [{"files": "events", "code_system": "ICD10CM", "billed": False}]
    assert one_event(tmp_path, "code", "I10", stays=STAYS + rows, events=problems)["known_at"].item() == ADMITTED
    study = {"data": {"format": "tables", "path": tmp_path, "events": problems}, "task": {"kind": "stay_codes"}}
    assert "no ICD code" in str(forechart.check(study).problem)


@pytest.mark.parametrize("end", ["9999-12-31", "12/31/9999", "2022-03-01 08:00", "2021-01-01", ""])
def test_a_stay_with_no_real_end_is_open(tmp_path, end):
    events = one_event(tmp_path, "code", "ICD10CM:I10", stays=STAYS.replace("2022-03-05 12:00", end))
    assert events["known_at"].item() == NEVER


@pytest.mark.parametrize(
    ("header", "cells", "settings", "expected"),
    [
        ("code,numeric_value", "K,4", {}, datetime(2022, 3, 1, 11)),
        ("code,numeric_value", "K,4", {"lab_delay": "24h"}, datetime(2022, 3, 2, 8)),
        ("code,numeric_value", "K,4", {"events": {"files": "events", "delay": "0h"}}, ADMITTED),
        ("code,numeric_value", "Heart rate,80", {}, ADMITTED),
        ("code,text_value", "BLOOD_CULTURE,E. coli", {}, datetime(2022, 3, 7, 14)),
        ("code,numeric_value,known_at", "K,4,", {}, NEVER),
        ("code,numeric_value,known_at", "K,4,1900-01-01", {}, NEVER),
        ("code,numeric_value,known_at", "K,4,2022-02-01 08:00", {}, datetime(2022, 3, 1, 11)),
        ("code,text_value", "Urine C&S,E. coli", {}, datetime(2022, 3, 7, 14)),
        ("code,text_value", "AFB CX,Positive", {}, datetime(2022, 5, 6, 8)),
        ("code,code_system,text_value", "91302008,SNOMED,Sepsis", {}, RELEASED),
        ("code,code_system,numeric_value", "7,DiagnosisCode,2", {}, RELEASED),
        ("code,kind,known_at", "aspirin,medication,", {}, ADMITTED),
    ],
)
def test_a_missing_result_time_is_never_the_draw(tmp_path, header, cells, settings, expected):
    assert one_event(tmp_path, header, cells, **settings)["known_at"].item() == expected


@pytest.mark.parametrize(
    "time", ["1900-01-01", "0001-01-01", "0000-00-00", "1969-12-31 19:00", "1935-05-05 10:00", "9999-12-31"]
)
def test_a_lab_with_a_placeholder_date_is_dropped_and_counted(tmp_path, time):
    write_files(
        tmp_path,
        subjects="subject_id,birth_date\n1,1950-01-01",
        events=f"subject_id,time,code,numeric_value\n1,{time},K,4",
    )
    timeline = read(tmp_path)
    assert not known_at(timeline, "K")
    assert timeline.ledger.tables["events"].dropped == {"a placeholder date": 1}


def test_a_placeholder_number_gives_way_to_its_text(tmp_path):
    events = one_event(
        tmp_path,
        "code,numeric_value,text_value",
        "a,9999999,\n1,a,2022-03-02,b,9999999,<0.5\n1,a,2022-03-03,c,9999999,Positive",
    )
    assert events.select("numeric_value", "text_value").rows() == [(None, None), (0.5, "<0.5"), (None, "Positive")]


@pytest.mark.parametrize(
    ("cells", "codes"),
    [
        ('"486, J18.9",ICD9CM', ["ICD10CM/J18.9", "ICD9CM/486"]),
        ("I10;E11.9,ICD10CM", ["ICD10CM/E11.9", "ICD10CM/I10"]),
        ("I10 E119|N17.9,ICD10", ["ICD10CM/E11.9", "ICD10CM/I10", "ICD10CM/N17.9"]),
        ("\"['I10', 'E11.9']\",ICD10", ["ICD10CM/E11.9", "ICD10CM/I10"]),
        ("I10 - Essential hypertension,ICD10", ["ICD10CM/I10"]),
        ('"401,9",ICD9CM', ["ICD9CM/401.9"]),
        ('"4019,486",ICD9CM', ["ICD9CM/401.9", "ICD9CM/486"]),
        ("99213-25;71045,CPT", ["CPT/71045", "CPT/99213"]),
        ("N17.9;K35.80,Dx", ["DX/K35.80", "DX/N17.9"]),
        ("Sepsis (A41.9),ICD10", ["ICD10CM/A41.9"]),
        ("4019.0,ICD9", ["ICD9CM/401.9"]),
        ('"Sodium, serum",LAB', ["LAB/Sodium, serum"]),
    ],
)
def test_a_cell_with_several_codes_is_split(tmp_path, cells, codes):
    assert sorted(one_event(tmp_path, "code,code_system", cells)["code"]) == codes


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("J18.9,ICD9CM", "another ICD version"), ("NoDx,ICD10CM", "cannot exist"), ("389,ICD9CM", "leading zeros")],
)
def test_an_icd_code_that_cannot_exist_is_reported_with_its_cause(tmp_path, cells, cause):
    (warning,) = checked(
        tmp_path, events=f"subject_id,time,code,code_system\n1,2022-01-01,{cells}\n1,2022-01-01,I10,ICD10"
    ).warnings
    assert warning.startswith("events: 1 ")
    assert cause in warning


@pytest.mark.parametrize("code", ["A419", "4019", "E11", "I10;E11.9"])
def test_a_bare_icd_code_is_refused_whatever_the_other_rows(tmp_path, code):
    others = "".join(f"2,2022-01-01,{local}\n" for local in ("X0001", "X0002", "X0003"))
    with pytest.raises(forechart.InputError, match=r"1 codes look like ICD codes.*row 5"):
        checked(tmp_path, events=f"subject_id,time,code\n{others}1,2022-01-01,{code}")


def test_rows_that_a_backup_repeats_count_once(tmp_path):
    rows = "subject_id,time,code,numeric_value\n1,2022-01-01,BP,120/80\n1,2022-01-01,dose,1\n1,2022-01-01,dose,1\n"
    alone = read(write_files(tmp_path, events=rows + "1,2022-01-02,K,4\n")).select()
    timeline = read(write_files(tmp_path, events_20240101=rows))
    assert timeline.select().equals(alone)
    assert timeline.ledger.tables["events"].dropped == {"repeats a row of another file": 3}


def test_every_file_is_read_or_listed(tmp_path):
    rows = "subject_id,time,code\n1,2022-01-01,x\n"
    found = checked(tmp_path, events=rows, events_2022_q1=rows, allergies=rows, **{"events (2)": rows})
    assert "events (2).csv, events_2022_q1.csv" in found.warnings[0]
    assert found.assumptions[-1].endswith("are not read: allergies.csv.")


def test_calls_and_missed_appointments_are_no_visits(tmp_path):
    stays = """
    subject_id,stay_id,start,end,status,stay_type
    1,blank,2020-03-02,NULL,NULL,NULL
    1,missed,2020-04-02,NULL,Canceled by patient,Outpatient
    1,call,2020-05-02,NULL,,Telephone
    1,real,2020-06-02 10:00,2020-06-02 14:00,,Emergency Room
    """
    assert read(write_files(tmp_path, stays=stays)).select()["code"].to_list() == [
        "VISIT/emergency",
        "VISIT_END/emergency",
    ]


def test_an_unknown_class_is_named_and_stops_a_task_that_selects_by_type(tmp_path):
    write_files(tmp_path, stays="subject_id,stay_id,start,end,stay_type\n1,a,2020-03-02,2020-03-04,Day case")
    study = tmp_path / "study.toml"
    study.write_text('[data]\nformat = "tables"\npath = "."\n')
    to_fill_in = 'encounter_types = { "Day case" = "?" }'
    for arguments in (["check", study], ["export", study, "--out", tmp_path / "meds"]):
        code, printed = command(*arguments)
        assert (code, to_fill_in in printed) == (0, True)
    study.write_text(study.read_text() + '[task]\nkind = "stay_codes"\n')
    assert to_fill_in in forechart.check(study).problem.fix
    assert read(tmp_path, encounter_types={"day case": "outpatient"}).stays["stay_type"].item() == "outpatient"


def test_check_lists_how_values_were_read(tmp_path):
    found = checked(
        tmp_path,
        subjects="subject_id,sex\n1,F",
        stays="subject_id,stay_id,start,end,stay_type\n1,a,2020-03-02,2020-03-04,IP",
        events="subject_id;time;code;code_system;numeric_value\n1;25.03.2020;2160-0;http://loinc.org;1,5",
        notes="subject_id,time,note_type,text\n1,2020-03-04,D/C Summary,x",
    )
    assert found.mappings.rows() == [
        ("code system", "http://loinc.org", "LOINC", 1),
        ("date order", "events", "day-first", 1),
        ("decimal mark", "events", "decimal-comma", 1),
        ("note type", "D/C Summary", "discharge summary", 1),
        ("sex", "F", "female", 1),
        ("visit class", "IP", "inpatient", 1),
    ]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"format": "tables", "skip_tables": ["x"]}, "skip_tables"),
        ({"format": "omop", "admission_codes": ["x"]}, "admission_codes"),
        ({"format": "mimic4", "encounter_types": {"x": "inpatient"}}, "encounter_types"),
        ({"format": "omop", "skip_tables": ["measurment"]}, "measurement"),
        ({"format": "tables", "lab_delay": "1d", "events": {"files": "x", "delay": "1h"}}, "lab_delay"),
        ({"format": "tables", "events": {"files": "x", "wide": ["HR"], "columns": {"code": "y"}}}, "wide"),
        ({"format": "tables", "events": {"files": "x", "wide": ["dx1", "dx2"]}}, "seems to hold codes"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(tmp_path, settings, key):
    with pytest.raises(forechart.StudyError, match=key):
        forechart.check({"data": {"path": tmp_path, **settings}})


@pytest.mark.parametrize(
    ("written", "values"),
    [("1/160", [(None, "1/160")]), ("3/2", [(None, "3/2")]), ("7/10", [(7, "7/10")]), ("1.5 H", [(1.5, None)])],
)
def test_only_a_pressure_is_split(tmp_path, written, values):
    assert one_event(tmp_path, "code,text_value", f"x,{written}").select("numeric_value", "text_value").rows() == values


@pytest.mark.parametrize(("time", "expected"), [("2022-03-01 08:00", 12), ("2022-03-01", 12), ("2022-03-05 09:00", 9)])
def test_a_summary_that_is_stamped_at_admission_waits_for_the_discharge(tmp_path, time, expected):
    write_files(tmp_path, stays=STAYS, notes=f"subject_id,time,note_type,text\n1,{time},Discharge summary,Home.")
    assert known_at(read(tmp_path), "NOTE/discharge summary") == [datetime(2022, 3, 5, expected)]


def test_a_backdated_fact_waits_for_its_stay_and_a_code_for_a_missing_one(tmp_path):
    events = "subject_id,stay_id,time,code\n1,a,2001-01-01,smoker\n1,missing,2021-03-01,DRG:1\nTotal,,,2"
    timeline = read(write_files(tmp_path, stays=STAYS, events=events))
    assert known_at(timeline, "smoker") == [ADMITTED]
    assert known_at(timeline, "DRG/1") == [datetime(2021, 4, 1) - INSTANT]
    assert timeline.ledger.tables["events"].dropped == {"a footer": 1}


def test_a_placeholder_date_is_matched_however_it_is_written(tmp_path):
    write_files(tmp_path, subjects="subject_id,birth_date\na,1/1/1901\nb,3/20/1980")
    timeline = read(tmp_path, subjects={"files": "subjects", "missing": ["1901-01-01"]})
    assert timeline.subjects["birth_date"].is_null().to_list() == [True, False]


def test_a_table_with_a_standard_name_can_be_skipped(tmp_path):
    write_files(tmp_path, subjects="subject_id\na", notes="something,else\n1,2")
    assert "notes" not in read(tmp_path, skip_tables=["notes"]).ledger.tables
