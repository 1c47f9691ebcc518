"""Renames in a table."""

import pytest

from forechart import InputError
from forechart.pipeline.rename_table import read_renames
from forechart.study.renames import Renames


def test_a_table_gives_every_section(tmp_path):
    rows = [
        "Section;From system;From;To;Factor;Offset",
        ";http://loinc.org;2160-0;LAB/00912;;",
        ";ICD-10-CM;i509;DX/NA;;",
        "code;;LOINC/718-7;;;",
        "Unit;;degF;degC;0,5556;-17,78",
        "units;;mmol/litre;mmol/L;;",
        "Note type;;Progress Notes;Progress;;",
        "result;;POS;positive;;",
        "system;;LIS;LAB;;",
    ]
    (tmp_path / "mapping.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    with pytest.warns(UserWarning, match="1 rows have nothing under `to`"):
        renames = read_renames(tmp_path / "mapping.csv")
    assert renames == Renames(
        systems={"LIS": "LAB"},
        codes={"LOINC/2160-0": "LAB/00912", "ICD10CM/I50.9": "DX/NA"},
        units={"degF": {"unit": "degC", "factor": 0.5556, "offset": -17.78}, "mmol/litre": "mmol/L"},
        results={"POS": "positive"},
        note_types={"Progress Notes": "Progress"},
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("loinc,2160-0,LAB/2,,", "another new name"),
        ("LOINC,Feb-51,LAB/2,,", "no LOINC codes"),
        ("SNOMED,1.23457E+14,DX/2,,", "scientific notation"),
        (",a,b,drugs,", "sections are unknown"),
        (",a,b,,2", "convert no unit"),
        (",a,b,unit,#DIV/0!", "no numbers"),
        (",,b,,", "empty"),
    ],
)
def test_a_row_that_cannot_be_right_is_named(tmp_path, row, message):
    (tmp_path / "mapping.csv").write_text(f"from_system,from,to,section,factor\nLOINC,2160-0,LAB/1,,\n{row}\n")
    with pytest.raises(InputError, match=message):
        read_renames(tmp_path / "mapping.csv")
