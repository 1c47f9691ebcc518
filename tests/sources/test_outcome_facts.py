"""Deaths, ICU stays and the subjects' further columns, from every format."""

import json
from datetime import datetime, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from forechart.errors import InputError, StudyError
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.timeline.death_events import is_fatal
from forechart.timeline.schema import INSTANT, NEVER
from support import known_at, read, write_files


def at(day, hour=0):
    return datetime(2020, 3, day, hour)


def whole_day(day):
    return at(day), at(day + 1) - INSTANT


def deaths(timeline):
    return {subject: tuple(death) for subject, *death in timeline.deaths.iter_rows()}


def icu_stays(timeline):
    return timeline.icu_stays.select("icu_stay_id", "stay_id", "start", "end").rows()


def with_columns(folder, names, format="tables", **settings):
    return read_timeline(Data(format=format, path=folder, **settings), None, subject_columns=names)


@pytest.fixture(scope="module")
def extract(tmp_path_factory):
    return write_files(
        tmp_path_factory.mktemp("extract"),
        subjects="""
            subject_id,Date of Death,deceased,Insurance Plan,SSN
            1,2020-03-05,,Medicare,000-00-0001
            2,2020-03-05,,None,000-00-0002
            3,,,,000-00-0003
            4,,yes,Private,000-00-0004
            5,2020-03-20,,Private,000-00-0005
            6,2020-03-05 09:00,,Private,000-00-0006
            7,,no,Private,000-00-0007
            7,,no,Medicaid,000-00-0007
        """,
        stays="""
            subject_id,stay_id,start,end,stay_type,hospital_expire_flag,site
            1,a,2020-03-01 08:00,2020-03-05 14:00,Inpatient,1,north
            1,a-icu,2020-03-02 08:00,2020-03-03 08:00,ICU,0,south
            2,b,2020-03-01 08:00,2020-03-05 14:00,Inpatient,0,south
            3,c,2020-03-01 08:00,2020-03-05,Inpatient,1,
            4,d,2020-03-01 08:00,2020-03-05 14:00,ICU,0,
            5,e,2020-03-01 08:00,2020-03-05 14:00,Inpatient,1,
            5,f,2020-03-15 08:00,2020-03-16 14:00,Inpatient,0,
            6,g,2020-03-01 08:00,2020-03-09 14:00,Inpatient,1,
        """,
    )


@pytest.fixture(scope="module")
def timeline(extract):
    return with_columns(extract, ["insurance_plan"])


def test_each_subject_has_one_death_from_all_the_records_of_it(timeline):
    assert deaths(timeline) == {
        "1": (at(5, 14), at(5, 14), "a"),  # the stay narrows the date
        "2": (at(5, 14) + INSTANT, whole_day(5)[1], None),  # they left alive that day
        "3": (*whole_day(5), "c"),
        "4": (at(5, 14) + INSTANT, NEVER, None),  # at some time after the stay that they left alive
        "5": (*whole_day(20), None),  # they came back after the stay that is marked
        "6": (at(5, 9), at(5, 9), "g"),
    }
    remarks = " ".join(timeline.ledger.details()["what"].drop_nulls())
    assert all(words in remarks for words in ("disagree", "came back", "deaths have no date"))
    assert timeline.coverage.deaths == "all"


def test_a_stay_of_the_class_icu_is_both_a_stay_and_an_icu_stay(timeline):
    assert icu_stays(timeline) == [("a-icu", "a", at(2, 8), at(3, 8)), ("d", "d", at(1, 8), at(5, 14))]
    assert timeline.stays["stay_type"].to_list() == ["inpatient"] * 8


def test_only_the_named_columns_of_the_subjects_are_kept(timeline):
    columns = timeline.subject_columns(["Insurance plan", "site"])
    assert columns["Insurance plan"].to_list() == ["Medicare", "None", None, *["Private"] * 3, "multiple"]
    assert columns["site"].to_list()[:3] == ["north", "south", None]
    assert timeline.attributes["name"].unique().to_list() == ["insuranceplan"]
    with pytest.raises(StudyError, match=r"no column 'insurence plan'. Did you mean 'insurance plan'"):
        timeline.subject_columns(["insurence plan"])


def test_an_estimator_is_given_none_of_it(timeline):
    given = timeline.only(timeline.subjects["subject_id"])
    assert given.deaths.height == given.icu_stays.height == given.attributes.height == 0
    assert set(given.select()["kind"]) == {"visit"}


def test_an_export_reads_back_with_the_same_outcomes(timeline, extract, tmp_path):
    study = {"data": {"format": "tables", "path": extract}, "evaluation": {"subgroups": "insurance_plan"}}
    forechart.export(study, tmp_path / "meds")
    back = with_columns(tmp_path / "meds", ["insurance_plan"], "meds")
    for name in ("deaths", "icu_stays", "attributes"):
        assert_frame_equal(getattr(back, name), getattr(timeline, name))
    assert back.coverage.deaths == "all"
    assert set(back.select()["kind"]) == {"visit"}


def test_data_that_records_neither_says_how_to_add_them(tmp_path):
    coverage = read(write_files(tmp_path, subjects="subject_id,sex\n1,F")).coverage
    with pytest.raises(StudyError, match=r"records no deaths.*death_time"):
        coverage.require_deaths()
    with pytest.raises(StudyError, match=r'records no ICU stays.*stay_type = "icu"'):
        coverage.require_icu_stays()


def test_a_column_of_deaths_that_cannot_be_read_stops_only_the_studies_that_need_it(tmp_path):
    write_files(tmp_path, subjects="subject_id,DOD\n1,last spring")
    timeline = read(tmp_path)
    assert "'DOD' cannot be read" in timeline.ledger.warnings()[0]
    with pytest.raises(InputError, match="cannot be read as dates"):
        timeline.coverage.require_deaths()
    with pytest.raises(InputError, match="cannot be read as dates"):
        read(tmp_path, subjects={"files": "subjects", "columns": {"death_time": "DOD"}})


def test_an_icu_stay_that_is_listed_within_an_admission_is_no_admission_of_its_own(timeline):
    assert timeline.stays.filter(timeline.is_held_icu_stay())["stay_id"].to_list() == ["a-icu"]


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 1", "2"])
def test_a_slip_among_flags_is_not_read_as_survival(tmp_path, cell):
    timeline = read(write_files(tmp_path, subjects=f"subject_id,deceased\n1,0\n2,{cell}"))
    with pytest.raises(InputError, match="whether the patient died"):
        timeline.coverage.require_deaths()


def test_coded_dispositions_need_their_meanings_and_a_table_of_icu_stays_adds_no_stays(tmp_path):
    write_files(
        tmp_path,
        admissions="""
            subject_id,stay_id,start,end,code
            1,a,2020-03-01 08:00,2020-03-09 08:00,1
            2,b,2020-03-01 08:00,2020-03-09 08:00,20
        """,
        unit="""
            subject_id,stay_id,start,end
            1,a,2020-03-02 08:00,2020-03-03 08:00
            1,a,2020-03-05 08:00,
            2,x,2020-03-20 08:00,2020-03-21 08:00
        """,
    )
    admissions = {"files": "admissions", "columns": {"died": "code"}}
    with pytest.raises(InputError, match=r"values.died"):
        read(tmp_path, stays=admissions)
    stays = [admissions | {"values": {"died": {20: "yes"}}}, {"files": "unit", "stay_type": "icu"}]
    timeline = read(tmp_path, stays=stays)
    assert deaths(timeline) == {"2": (at(9, 8), at(9, 8), "b")}
    assert timeline.coverage.deaths == "in_hospital"
    assert [stay[:2] for stay in icu_stays(timeline)] == [("a", "a"), ("a/2", "a"), ("x", None)]
    assert timeline.stays["stay_id"].to_list() == ["a", "b"]


def test_deaths_and_icu_stays_may_be_offsets(tmp_path):
    write_files(tmp_path, stays="subject_id,stay_id,end,died,death_time\n1,1,600,Expired,540\n2,2,600,Alive,")
    timeline = read(tmp_path, stays={"files": "stays", "offsets": "minutes", "stay_type": "icu"})
    assert deaths(timeline) == {"1": (datetime(2000, 1, 1, 9), datetime(2000, 1, 1, 9), "1")}
    assert timeline.icu_stays["stay_id"].to_list() == timeline.stays["stay_id"].to_list() == ["1", "2"]


def test_no_event_or_note_tells_a_model_of_a_death(tmp_path):
    write_files(
        tmp_path,
        stays="subject_id,stay_id,start,end\n2,b,2020-03-01 08:00,2020-03-09 08:00",
        events="""
            subject_id,stay_id,time,code,numeric_value,text_value
            1,,2020-03-05,MEDS_DEATH,,
            2,b,2020-03-01 08:00,Discharge disposition,,Expired
            3,,2020-03-05 10:00,Death,,
            4,,,died,0,
            4,,2020-03-05 10:00,mortality,0.3,
            4,,2020-03-05 10:00,FAMILY/death,,
            5,,2020-03-07 10:00,LOINC/69453-9,,Stroke
        """,
        notes="""
            subject_id,stay_id,time,note_type,text
            2,b,2020-03-02 10:00,Death Summary,begun early
            2,b,2020-03-02 10:00,Death note,begun early
        """,
    )
    timeline = read(tmp_path)
    found = deaths(timeline)
    assert found.pop("5")[1] == NEVER
    assert found == {"1": (*whole_day(5), None), "2": (at(9, 8), at(9, 8), "b"), "3": (at(5, 10), at(5, 10), None)}
    assert set(timeline.select(~pl.col("kind").is_in(["note", "visit"]))["code"]) == {"mortality", "FAMILY/death"}
    assert known_at(timeline, "NOTE/discharge summary") == [at(9, 8)]
    assert known_at(timeline, "NOTE/death note") == [NEVER]


def test_dispositions_are_read_by_their_words():
    readings = {
        **dict.fromkeys(["DIED", "DEAD/EXPIRED", "20", "Expired (or did not recover)", "Expired, place unknown"], True),
        **dict.fromkeys(["HOME", "HOSPICE", "Not reported as deceased", "Studied elsewhere"], False),
        **dict.fromkeys(["UNK", "Not recorded"], None),
    }
    assert pl.select(is_fatal(pl.lit(pl.Series(list(readings))))).to_series().to_list() == list(readings.values())


@pytest.mark.parametrize(
    ("table", "subjects", "day", "expected"),
    [
        ("subjects", 20, 5, "in_hospital"),
        ("subjects", 3, 5, "all"),
        ("stays", 3, 5, "in_hospital"),
        ("stays", 3, 9, "all"),
    ],
)
def test_deaths_that_all_lie_in_stays_show_that_no_others_are_recorded(tmp_path, table, subjects, day, expected):
    people = pl.DataFrame({"subject_id": range(subjects)})
    tables = {"subjects": people, "stays": people.with_columns(stay_id=1, start=at(1, 8), end=at(5, 8))}
    for name, rows in (tables | {table: tables[table].with_columns(dod=at(day))}).items():
        rows.write_parquet(tmp_path / f"{name}.parquet")
    assert read(tmp_path).coverage.deaths == expected


def test_the_simulated_hospital_has_them_in_mimic_s_tables(hospital):
    timeline = with_columns(hospital, ["insurance"], "mimic3", skip_tables=["labevents", "noteevents"])
    patients, admissions, units = (pl.read_csv(hospital / f"{n}.csv") for n in ("PATIENTS", "ADMISSIONS", "ICUSTAYS"))
    assert timeline.deaths.height == patients["DOD"].count() > timeline.deaths["stay_id"].count()
    assert timeline.deaths["stay_id"].count() == admissions["HOSPITAL_EXPIRE_FLAG"].sum() > 0
    assert timeline.icu_stays["stay_id"].count() == units.height
    assert timeline.coverage.death_follow_up == timedelta(days=90)
    assert set(timeline.subject_columns(["insurance"])["insurance"]) == set(admissions["INSURANCE"])


def test_meds(tmp_path):
    rows = [
        (None, "INSURANCE//Medicare", None),
        (at(1, 8), "HOSPITAL_ADMISSION//URGENT", "Spanish"),
        (at(2, 8), "ICU_ADMISSION//MICU", None),
        (at(3, 8), "ICU_DISCHARGE//MICU", None),
        (at(4, 8), "ICU_ADMISSION//MICU", None),
        (at(5, 14), "HOSPITAL_DISCHARGE//DIED", None),
        (at(5), "MEDS_DEATH", None),
    ]
    (tmp_path / "data").mkdir()
    events = pl.DataFrame(rows, ["time", "code", "language"], orient="row").with_columns(subject_id=1)
    events.write_parquet(tmp_path / "data" / "0.parquet")
    timeline = with_columns(tmp_path, ["insurance", "language"], "meds")
    stay = timeline.stays["stay_id"].item()
    assert deaths(timeline) == {"1": (at(5, 14), at(5, 14), stay)}
    assert [one[1:] for one in icu_stays(timeline)] == [(stay, at(2, 8), at(3, 8)), (stay, at(4, 8), None)]
    assert timeline.subject_columns(["insurance", "language"]).row(0) == ("1", "Medicare", "Spanish")
    assert timeline.select(pl.col("code").str.contains("DIED|DEATH")).is_empty()


def test_omop(tmp_path):
    write_files(
        tmp_path,
        person="person_id,year_of_birth,care_site_id,payer\n1,1950,7,A\n2,1950,,B\n3,1950,0,C",
        care_site="care_site_id,care_site_name\n7,North\n8,Surgical ICU\n9,ICU step-down",
        visit_occurrence="""
            person_id,visit_occurrence_id,visit_concept_id,visit_start_datetime,visit_end_datetime,discharged_to_concept_id,care_site_id
            1,10,9201,2020-03-01 08:00,2020-03-09 08:00,4216643,
            2,20,32037,2020-03-01 08:00,2020-03-02 08:00,0,5
        """,
        visit_detail="""
            visit_detail_id,person_id,visit_occurrence_id,visit_detail_concept_id,visit_detail_start_datetime,visit_detail_end_datetime,care_site_id
            1,1,10,32037,2020-03-02 08:00,2020-03-03 08:00,
            2,1,10,9201,2020-03-03 08:00,2020-03-04 08:00,8
            3,1,10,9201,2020-03-04 08:00,2020-03-06 08:00,9
            4,1,10,32037,2020-03-06 08:00,2020-03-09 08:00,
            5,2,20,32037,2020-03-01 08:00,2020-03-02 08:00,
        """,
        death="person_id,death_date\n1,2020-03-09",
        observation="person_id,observation_concept_id,observation_date\n3,4306655,2020-03-20",
    )
    timeline = with_columns(tmp_path, ["payer", "care_site_name"], "omop")
    assert deaths(timeline) == {"1": (at(9, 8), at(9, 8), "10"), "3": (*whole_day(20), None)}
    assert [one[1:] for one in icu_stays(timeline)] == [
        ("10", at(2, 8), at(4, 8)),
        ("10", at(6, 8), at(9, 8)),
        ("20", at(1, 8), at(2, 8)),
    ]
    columns = timeline.subject_columns(["payer", "site", "care_site_name"]).drop("subject_id")
    assert columns.rows() == [("A", "7", "North"), ("B", "5", None), ("C", None, None)]
    assert set(timeline.select()["kind"]) == {"visit"}


def test_fhir(tmp_path):
    def period(start, end):
        return {"start": at(start, 8).isoformat(), "end": at(end, 8).isoformat()}

    def encounter(name, patient, days, **more):
        subject = {"reference": f"Patient/{patient}"}
        return {"resourceType": "Encounter", "id": name, "subject": subject, "class": {"code": "IMP"}} | {
            "period": period(*days),
            **more,
        }

    spoken = [{"language": {"text": "English"}}, {"language": {"text": "Haitian"}, "preferred": True}]
    resources = [
        {"resourceType": "Patient", "id": "p", "deceasedBoolean": True, "communication": spoken},
        {"resourceType": "Patient", "id": "q", "deceasedDateTime": "2020-03"},
        encounter("a", "p", (1, 9), hospitalization={"dischargeDisposition": {"coding": [{"code": "exp"}]}}),
        encounter("u", "p", (2, 3), partOf={"reference": "Encounter/a"}, type=[{"text": "Intensive care"}]),
        encounter("w", "p", (3, 9), partOf={"reference": "Encounter/a"}),
        encounter("b", "q", (1, 5), location=[{"location": {"display": "4W MICU"}, "period": period(2, 4)}]),
    ]
    (tmp_path / "all.ndjson").write_text("\n".join(map(json.dumps, resources)), encoding="utf-8")
    timeline = with_columns(tmp_path, ["language"], "fhir")
    assert deaths(timeline) == {"p": (at(9, 8), at(9, 8), "a"), "q": (at(1, 8), whole_day(30)[1] + timedelta(1), None)}
    assert [one[1:] for one in icu_stays(timeline)] == [("a", at(2, 8), at(3, 8)), ("b", at(2, 8), at(4, 8))]
    assert timeline.stays["stay_id"].to_list() == ["a", "b"]
    assert timeline.subject_columns(["language"])["language"].to_list() == ["Haitian", None]
