from datetime import datetime

import polars as pl
import pytest

import forechart
from forechart.timeline.schema import NEVER
from support import INSTANT, known_at, read, write_files

CONDITION_HEADER = (
    "person_id,condition_concept_id,condition_start_date,condition_start_datetime,condition_type_concept_id,"
    "visit_occurrence_id,condition_source_value"
)
TABLES = {
    "PERSON": (
        "PERSON_ID,GENDER_CONCEPT_ID,YEAR_OF_BIRTH,RACE_CONCEPT_ID,LOCATION_ID\n-9000000000000000001,8532,1980,8516,4\n"
    ),
    "location": "location_id,zip\n4,02134\n",
    "visit_occurrence": (
        "person_id,visit_occurrence_id,visit_concept_id,visit_start_date,visit_end_date\n"
        "-9000000000000000001,1,9201,2020-01-01,2020-01-04\n"
    ),
    "condition_occurrence_1": (
        f"{CONDITION_HEADER}\n-9000000000000000001,320128,2020-01-01,2020-01-01 09:00:00,32810,1, I10  \n"
    ),
    "condition_occurrence_2": (
        f"{CONDITION_HEADER}\n-9000000000000000001,201826,2020-01-01,2020-01-01 09:00:00,32840,1,\n"
        "-9000000000000000001,4000,2020-01-01,,32823,1,\n"
    ),
    "measurement": "person_id,measurement_concept_id,measurement_date,measurement_datetime,value_as_number,"
    "measurement_source_value\n"
    "-9000000000000000001,0,2020-01-02,2020-01-02 00:00:00,1.5,local\n"
    "-9000000000000000001,3016723,2020-01-02,2020-01-02 07:00:00,1.1,2160-0\n",
    "note": (
        "person_id,note_date,note_title,note_text,visit_occurrence_id\n"
        "-9000000000000000001,2020-01-05,Discharge Summary,Home.,1\n"
    ),
    "drug_exposure": "person_id,drug_concept_id,drug_exposure_start_date\n",
}
CONCEPTS = (
    'concept_id\tconcept_name\tvocabulary_id\tconcept_code\n201826\t"Type 2 diabetes\tSNOMED\t44054006\n'
    "4000\tFever\tSNOMED\t386661006\n"
)
CLOSED = datetime(2020, 1, 6)


def test_with_the_vocabulary(tmp_path):
    timeline = read(write_files(tmp_path, **TABLES, CONCEPT=CONCEPTS), "omop")
    assert timeline.subjects.select("subject_id", "sex", "race", "zip").row(0) == (
        "-9000000000000000001",
        "female",
        "black or african american",
        "02134",
    )
    assert known_at(timeline, "ICD10CM/I10") == known_at(timeline, "SNOMED/386661006") == [CLOSED]
    assert known_at(timeline, "SNOMED/44054006") == [datetime(2020, 1, 1, 9)]  # from the problem list
    assert known_at(timeline, "SOURCE/local") == [datetime(2020, 1, 3, 3) - INSTANT]
    assert known_at(timeline, "LOINC/2160-0") == [datetime(2020, 1, 2, 10)]


def test_without_the_vocabulary_and_as_parquet(tmp_path):
    for path in list(write_files(tmp_path, **TABLES).iterdir()):
        pl.read_csv(path, try_parse_dates=True).write_parquet(path.with_suffix(".parquet"))
        path.unlink()
    timeline = read(tmp_path, "omop")
    assert known_at(timeline, "ICD10CM/I10") == known_at(timeline, "OMOP/4000") == [CLOSED]


def test_screening_refuses_conditions_that_it_cannot_redact(tmp_path):
    study = {
        "data": {"format": "omop", "path": write_files(tmp_path, **TABLES)},
        "task": {"kind": "screening"},
    }
    with pytest.raises(forechart.InputError, match="concept table"):
        forechart.check(study)


PERSON = "person_id,gender_concept_id,year_of_birth\n1,8532,1980\n"
RELEASED = datetime(2022, 3, 5, 12) + INSTANT


def visit(concept=9201, end="2022-03-05 12:00:00", visit_type=32817):
    header = (
        "person_id,visit_occurrence_id,visit_concept_id,visit_start_datetime,visit_end_datetime,visit_type_concept_id"
    )
    return f"{header}\n1,5,{concept},2022-03-01 08:00:00,{end},{visit_type}\n"


def clinical(prefix, visit_type, value, time_prefix=None):
    columns = f"{prefix}_concept_id,{time_prefix or prefix}_date,{prefix}_type_concept_id,{prefix}_source_value"
    return f"person_id,visit_occurrence_id,{columns}\n1,5,77,2022-03-01,{visit_type},{value}\n"


def omop(folder, settings=None, **tables):
    return read(write_files(folder, **({"person": PERSON} | tables)), "omop", **settings or {})


@pytest.mark.parametrize(
    ("visit_occurrence", "expected"),
    [
        (visit(), RELEASED),
        (visit(visit_type=32220), NEVER),
        (visit(end="9999-12-31"), NEVER),
        (visit(end="2022-03-01 08:00:00"), NEVER),
        (visit(9202, end="2022-03-01 08:00:00"), datetime(2022, 3, 2)),
        (visit(9203, end="2022-03-01 08:00:00"), datetime(2022, 3, 3, 6)),
        (visit(0, end=""), NEVER),
        (visit().replace("1,5,", "1,6,").replace("03-0", "01-0"), datetime(2022, 4, 1) - INSTANT),
    ],
)
def test_a_billed_condition_waits_for_a_real_end(tmp_path, visit_occurrence, expected):
    conditions = clinical("condition", 32821, "I26.99", "condition_start")
    timeline = omop(tmp_path, visit_occurrence=visit_occurrence, condition_occurrence=conditions)
    assert known_at(timeline, "ICD10CM/I26.99") == [expected]


def test_billed_rows_wait_in_any_table(tmp_path):
    timeline = omop(
        tmp_path,
        visit_occurrence=visit(),
        measurement=clinical("measurement", 32821, "R73.03"),
        observation=clinical("observation", 32853, ""),
        procedure_occurrence=clinical("procedure", 32821, "Z51.11"),
    )
    assert [known_at(timeline, code) for code in ("ICD10CM/R73.03", "OMOP/77", "ICD10CM/Z51.11")] == [[RELEASED]] * 3


def test_an_emergency_and_inpatient_visit_is_no_admission_on_arrival(tmp_path):
    timeline = omop(tmp_path, visit_occurrence=visit(262))
    assert known_at(timeline, "VISIT/emergency") == [datetime(2022, 3, 1, 8)]
    assert known_at(timeline, "VISIT/inpatient") == [datetime(2022, 3, 1, 18)]


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
def test_a_date_written_as_midnight_utc_stays_that_date(tmp_path, zone):
    labs = (
        "person_id,measurement_concept_id,measurement_date,measurement_datetime\n1,7,2022-03-04,2022-03-04 00:00:00 UTC"
    )
    timeline = omop(
        tmp_path, {"timezone": zone}, visit_occurrence=visit(end="2022-03-06 00:00:00 UTC"), measurement=labs
    )
    assert known_at(timeline, "OMOP/7") == [datetime(2022, 3, 5, 3) - INSTANT]
    assert timeline.stays["end"].item() == datetime(2022, 3, 7) - INSTANT


@pytest.mark.parametrize(("note_type", "summary"), [(32824, datetime(2022, 3, 5, 9)), (32823, None)])
def test_the_type_of_a_discharge_summary(tmp_path, note_type, summary):
    header = "person_id,visit_occurrence_id,note_datetime,note_type_concept_id,note_title,note_text"
    timeline = omop(tmp_path, visit_occurrence=visit(), note=f"{header}\n1,5,2022-03-05 09:00,{note_type},Course,Home.")
    assert timeline.stays["first_summary"].item() == summary


def test_ids_written_as_floats_and_answers_with_no_name(tmp_path):
    timeline = omop(
        tmp_path,
        visit_occurrence=visit(),
        concept="concept_id,concept_name,vocabulary_id,concept_code\n9191,Positive,SNOMED,1\n8753,millimolar,UCUM,mmol/L",
        measurement="""
        person_id,measurement_concept_id,measurement_date,value_as_number,value_as_concept_id,unit_concept_id,visit_occurrence_id,operator_concept_id
        1,7,2022-03-02,4,,8753.0,5.0,4171756
        1,7,2022-03-03,,9191.0,,,4172703
        1,7,2022-03-04,,9189,,,
        """,
    )
    labs = timeline.select(pl.col("kind") == "lab").select("text_value", "unit", "stay_id")
    assert labs.rows() == [("<4", "mmol/L", "5"), ("Positive", None, None), ("OMOP/9189", None, None)]
    assert timeline.ledger.tables["measurement"].remarks["results are censored, such as <5: models read the limit"] == 1


def test_sexes_and_births_as_all_of_us_writes_them(tmp_path):
    timeline = omop(
        tmp_path,
        person="person_id,gender_concept_id,birth_datetime\n1,45878463,1970-06-15 00:00:00+00:00\n2,903096,1971-06-15",
        concept="concept_id,concept_name,vocabulary_id,concept_code\n45878463,Female,LOINC,LA3-6",
    )
    assert timeline.subjects.select("sex", "birth_date").rows() == [
        ("female", datetime(1970, 6, 15)),
        (None, datetime(1971, 6, 15)),
    ]
    assert timeline.ledger.warnings()[0].startswith("person: 1 sexes were not understood")


def test_check_lists_visit_concepts_and_doubts_a_week_in_the_emergency_room(tmp_path):
    checked = forechart.check(
        {"data": {"format": "omop", "path": write_files(tmp_path, person=PERSON, visit_occurrence=visit(8870))}}
    )
    assert ("visit class", "8870", "emergency", 1) in checked.mappings.rows()
    assert "visits last over 4 days" in checked.warnings[0]


def test_a_source_value_with_several_codes_is_split(tmp_path):
    timeline = omop(tmp_path, condition_occurrence=clinical("condition", 0, '"I10, E11.9"', "condition_start"))
    assert timeline.select(pl.col("kind") == "diagnosis")["code"].to_list() == ["ICD10CM/E11.9", "ICD10CM/I10"]
