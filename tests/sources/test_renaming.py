"""[data.rename] gives the timeline that data written under the new names would give."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from extracts import FORMATS, hospital_of
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.study.renames import Renames, load_renames
from support import hour, known_at, read, write_files

EVENTS = """
    subject_id,time,code,code_system,numeric_value,unit
    p,2020-01-01 02:00,lactate,local,2,mmol/litre
    p,2020-01-01 03:00,creatinine,local,88.4,µmol/L
    p,2020-01-01 04:00,bilirubin,local,20,µmol/L
    p,2020-01-01 05:00,temp,local,212,F
    p,2020-01-01 06:00,screen,local,POS,
    p,2020-01-01 07:00,NIBP,local,120/80,mmHg
"""


def test_systems_codes_units_and_results_are_renamed_in_any_case(tmp_path):
    rename = {
        "systems": {"Local": "lab"},
        "codes": {"LOCAL/LACTATE": "LAB/50813", "LAB/nibp": "VITAL/bp"},
        "units": {
            "MMOL/litre": "mmol/L",
            "LAB/creatinine [umol/L]": {"unit": "mg/dL", "factor": 1 / 88.4},
            "F": {"unit": "C", "factor": 5 / 9, "offset": -160 / 9},
        },
        "results": {"LAB/screen = pos": "positive"},
    }
    timeline = read(write_files(tmp_path, events=EVENTS), rename=rename)
    events = timeline.select().sort("time", "code")
    assert events.select("code", pl.col("numeric_value").round(3), "unit").rows() == [
        ("LAB/50813", 2, "mmol/L"),
        ("LAB/creatinine", 1, "mg/dL"),
        ("LAB/bilirubin", 20, "µmol/L"),
        ("LAB/temp", 100, "C"),
        ("LAB/screen", None, None),
        ("VITAL/bp diastolic", 80, "mmHg"),
        ("VITAL/bp systolic", 120, "mmHg"),
    ]
    assert events.filter(code="LAB/screen")["text_value"].item() == "positive"
    assert timeline.ledger.tables["events"].remarks["events are renamed by [data.rename]"] == 7
    assert not any("match nothing" in sentence for sentence in timeline.ledger.assumptions)


def test_an_entry_that_matches_nothing_is_said(tmp_path):
    timeline = read(write_files(tmp_path, events=EVENTS), rename={"codes": {"lactate": "LAB/50813"}})
    assert "Some entries of [data.rename] match nothing in the data: 1 of codes." in timeline.ledger.assumptions


@pytest.mark.parametrize("data_format", FORMATS)
def test_every_format_is_renamed_with_its_descriptions(data_format, tmp_path):
    data = hospital_of(3).write(tmp_path / "data", data_format)
    plain = read_timeline(Data(**data), None)
    lab = plain.select(pl.col("numeric_value") > 1.01)["code"][0]
    (note_type,) = plain.select(pl.col("kind") == "note")["code"].unique()
    rename = {"codes": {lab: "MINE/creatinine"}, "note_types": {note_type.removeprefix("NOTE/"): "Ward Round"}}
    renamed = read_timeline(Data(**data, rename=rename), None)
    expected = plain.select().with_columns(
        pl.col("code").replace({lab: "MINE/creatinine", note_type: "NOTE/ward round"})
    )
    assert_frame_equal(renamed.select(), expected, check_row_order=False)
    assert renamed.descriptions().get("MINE/creatinine") == plain.descriptions().get(lab)


def test_a_new_name_can_delay_a_fact_but_never_bring_it_forward(tmp_path):
    write_files(
        tmp_path,
        stays="subject_id,stay_id,start,end\np,s,2020-01-01 01:00,2020-01-02 06:00",
        events="""
            subject_id,stay_id,time,code,code_system
            p,s,2020-01-01 02:00,N179,MINE
            p,s,2020-01-01 02:00,I10,ICD10CM
        """,
        notes="""
            subject_id,stay_id,time,note_type,text
            p,s,2020-01-01 02:00,Result,No fracture.
            p,s,2020-01-01 02:00,Radiology,No fracture.
        """,
    )
    rename = {
        "systems": {"MINE": "ICD10CM"},
        "codes": {"ICD10CM/I10": "FLAG/pressure"},
        "note_types": {"Result": "Echo", "Radiology": "Nursing"},
    }
    timeline = read(tmp_path, rename=rename)
    assert known_at(timeline, "ICD10CM/N17.9")[0] > hour(30)
    assert known_at(timeline, "FLAG/pressure")[0] > hour(30)
    assert known_at(timeline, "NOTE/echo") == known_at(timeline, "NOTE/nursing") == [hour(5)]


def test_later_renames_replace_earlier_ones():
    merged = Renames(codes={"A": "x", "B": "y"}) | Renames(codes={"a": "z"})
    assert merged.codes == {"B": "y", "a": "z"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[codes]\na = "b"', r"no \[data.rename\]"),
        ('[data.rename.unit]\na = "b"', "Did you mean 'units'"),
        ('[data.rename.codes]\na = "b"\nA = "c"', "two new names"),
        ('[data.rename.units]\na = { unit = "b" }', "factor: is missing"),
    ],
)
def test_a_faulty_file_of_renames_is_refused(text, message, tmp_path):
    (tmp_path / "rename.toml").write_text(text)
    with pytest.raises(forechart.StudyError, match=message):
        load_renames(tmp_path / "rename.toml")
