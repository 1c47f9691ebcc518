from datetime import datetime

import polars as pl

import forechart
from support import INSTANT, known_at, read, write_files

START, END = datetime(2022, 3, 1, 8), datetime(2022, 3, 5, 12)


def dataset(folder, rows, **metadata):
    for name, table in {"data/0": pl.DataFrame(rows), **{f"metadata/{k}": v for k, v in metadata.items()}}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        table.write_parquet(folder / f"{name}.parquet")
    return folder


def test_a_conversion_from_omop(tmp_path):
    def row(table, code, time=START, **more):
        return {"subject_id": 1, "time": time, "code": code, "visit_id": 5, "table": table, **more}

    rows = [
        row("person", "SNOMED/184099003", datetime(1980, 1, 1)),
        row("visit", "Visit/IP", end=END),
        row("condition", "ICD10CM/I26.99"),
        row("condition", "Local/77"),
        row("measurement", "LOINC/2160-0", datetime(2022, 3, 2), numeric_value=1.0),
        row("note", "LOINC/18842-5", END, text_value="Home."),
        row("death", "SNOMED/419620001", END),
    ]
    for settings in ({}, {"admission_codes": ["Visit/IP"]}):
        timeline = read(dataset(tmp_path, rows), "meds", **settings)
        assert timeline.stays.select("stay_type", "start", "end", "first_summary").rows() == [
            ("inpatient", START, END, END)
        ]
        assert known_at(timeline, "ICD10CM/I26.99") == known_at(timeline, "Local/77") == [END + INSTANT]
        assert known_at(timeline, "LOINC/2160-0") == [datetime(2022, 3, 3, 3) - INSTANT]
        assert timeline.subjects["birth_date"].item() == datetime(1980, 1, 1)
        assert not known_at(timeline, "SNOMED/419620001")


def test_results_are_delayed_by_what_the_dictionary_calls_them(tmp_path):
    rows = [{"subject_id": 1, "time": START, "code": f"LAB//{item}", "numeric_value": 1.0} for item in (1, 2)]
    codes = pl.DataFrame({"code": ["LAB//2"], "description": ["Blood culture"]})
    timeline = read(dataset(tmp_path, rows, codes=codes), "meds", culture_delay="2d")
    assert timeline.select()["known_at"].to_list() == [datetime(2022, 3, 1, 11), datetime(2022, 3, 3, 8)]


def test_the_splits_of_meds_0_3_0_are_used(tmp_path):
    ids = {"patient_id": range(12)}
    splits = pl.DataFrame({**ids, "split": ["train"] * 2 + ["tuning"] + ["held_out"] * 9})
    dataset(tmp_path, {**ids, "time": START, "code": "x"}, patient_splits=splits)
    labels = pl.DataFrame({**ids, "prediction_time": END, "boolean_value": [True, False] * 6})
    checked = forechart.check(
        {"data": {"format": "meds", "path": tmp_path}, "task": {"kind": "labels", "path": labels}}
    )
    assert checked.sizes["subjects"].to_list() == [2, 1, 9]


def test_an_export_reads_back_with_no_further_delay(tmp_path):
    write_files(
        tmp_path / "extract",
        stays=f"subject_id,stay_id,start,end\n1,a,{START},{END}",
        events=f"subject_id,stay_id,time,code,numeric_value\n1,a,{START},K,4\n1,a,{START},SNOMED:1,\n1,z,2021-01-01,ICD10CM:I10,",
    )
    forechart.export({"data": {"format": "tables", "path": tmp_path / "extract"}}, tmp_path / "meds")
    exported, original = read(tmp_path / "meds", "meds").select(), read(tmp_path / "extract").select()
    assert exported.drop("table").equals(original.drop("table"))
