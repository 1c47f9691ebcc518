from datetime import datetime

import polars as pl
import pytest

from forechart import StudyError
from forechart.codes.systems import normalise_codes
from forechart.reading import Conventions
from forechart.sources.omop.ids import RACES
from forechart.tasks.redaction.condition import load_condition
from forechart.tasks.screening.rules import ScreeningRules
from forechart.tasks.screening.settings import ScreeningSettings
from support import diagnosis, event, note, timeline_of, write_files


def rules_of(**settings):
    return ScreeningRules.from_settings(ScreeningSettings(kind="screening", **settings), Conventions())


RULES = rules_of()


def prepared(*events, rules=RULES, subjects=()):
    return rules.apply(timeline_of(events, subjects=subjects), None).select(pl.col("kind") != "demographic")


def diagnoses(system, written):
    return [diagnosis(code, 1) for code in normalise_codes(pl.Series(written.split()), system)]


def test_no_give_away_code_survives():
    tenth = (
        "Y07.03 Z69.11 Z69.12 Z91.414 T74.11XA T76.A1XA T74.22XA O9A.311 O9A.52 Z04.41 Z04.72 Z04.82 Z62.810 Z63.0 "
        "Z65.4 Z91.42 X92.0XXA Y04.0XXA Y09 T71.193A T39.1X3A T39.93XA T54.3X3A T51.93XA T58.03XA T57.0X3A T65.93XA"
    )
    ninth = "E967.3 V61.11 V61.10 995.81 995.85 995.53 V15.41 V71.5 V71.81 E960.1 E963 E968.4 V61.21 V62.83"
    others = [
        event("SNOMED/866148006", 1),
        event("LOINC/76500-8", 1, 0),
        *(event(code, 1) for code in ("76504-0", "LAB//76504-0//UNK", "DIAGNOSIS//T7411XA", "LOCAL/995.81")),
        event("Domestic violence screen", 1, 0),
        event("concern", 1, text="partner hit her"),
    ]
    assert prepared(*diagnoses("ICD10CM", tenth), *diagnoses("ICD9CM", ninth), *others)["code"].to_list() == []


@pytest.mark.parametrize("race", [*RACES.values(), "black", "multiple"])
def test_no_race_is_hidden(race):
    timeline = timeline_of([event("FLOWSHEET/1", 1, text=race)], subjects=[{"subject_id": "p", "race": race}])
    assert set(RULES.apply(timeline, None).select(pl.lit(True))["code"]) == {f"RACE/{race}", "FLOWSHEET/1"}


def test_every_icd10_code_of_assault_is_hidden_and_its_accidental_twin_is_not():
    from forechart.codes.icd import icd_descriptions

    codes = (
        icd_descriptions()
        .filter(pl.col("code").str.starts_with("ICD10CM"))
        .with_columns(hidden=RULES.condition.is_hidden_code())
    )
    assert (
        codes.filter(pl.col("description").str.contains(r"(?i)\bassault\b"), ~pl.col("hidden"))["code"].to_list() == []
    )
    assert not codes.filter(pl.col("description").str.contains(r"accidental \(unintentional\)"))["hidden"].any()


def test_icd9_is_mapped_and_counted():
    events = diagnoses("ICD9CM", "401.9 250.11 920 707.25 E849.0 E960.1 V62.89")
    codes = set(prepared(*events)["code"])
    assert {"ICD10CM/I10", "ICD10CM/S00.93XA", "GROUP/Head or face injury", "GROUP/Diabetes"} <= codes
    counts = dict(RULES.count_changes(timeline_of(events), pl.Series(["p"])).select("rule", "count").iter_rows())
    assert counts["give-away code removed before mapping"] == 1
    assert sum(count for rule, count in counts.items() if rule.startswith("ICD-9 to")) == 6


def test_a_combination_gives_all_its_parts_and_an_unmapped_code_stays():
    assert set(
        prepared(*diagnoses("ICD9CM", "806.00"), rules=RULES).filter(kind="diagnosis")["code"].str.slice(8, 3)
    ) == {"S12", "S14"}
    assert prepared(*diagnoses("ICD9CM", "707.20"))["code"].to_list() == ["ICD9CM/707.20"]


def test_a_code_that_becomes_a_give_away_only_once_mapped_is_removed(tmp_path):
    (tmp_path / "own.toml").write_text('name = "own"\n[hidden_codes]\n"ICD-10-CM" = ["i10"]')
    assert prepared(*diagnoses("ICD9CM", "401.9"), rules=rules_of(condition=str(tmp_path / "own.toml"))).is_empty()


@pytest.mark.parametrize(
    ("note_type", "text", "left"),
    [
        ("ed", "MRN: 12\nPage 1 of 2\nWrist pain.\nElectronically signed by A. Doctor", "Wrist pain."),
        ("ed", "Wrist pain. Denies domestic violence. Ice applied.", "Wrist pain. Ice applied."),
        (
            "ed",
            (
                "Wrist pain.\n\nShe says that after an argument last night at their home her\nhusband pushed her.\n\n"
                "Ice applied."
            ),
            "Wrist pain. Ice applied.",
        ),
        ("ed", "Was hit by Mr. Smith, her boyfriend. Wrist pain.", "Wrist pain."),
        ("ed", "Do you feel safe at home? No.\nWrist pain.", "Wrist pain."),
        ("ed", "IPV screen:\nPositive\nWrist pain.", "Wrist pain."),
        (
            "ed",
            "History of alcohol abuse. Husband drove her here. Ex-smoker, so advised.",
            "History of alcohol abuse. Husband drove her here. Ex-smoker, so advised.",
        ),
        ("ed", "Abuse screen:\n- Positive\n- Seen alone\nWrist pain.", "Wrist pain."),
        ("ed", "Do you feel safe at home?\n\nNo.\n\nNo fever.", "No fever."),
        ("ed", "Wrist pain. IPV screen. Positive.", "Wrist pain."),
        ("ed", "Wrist pain. He punched her in the face.", "Wrist pain."),
        ("ed", "Pt was hit by her\nHusband last night. Wrist pain.", "Wrist pain."),
        ("ed", "Wrist pain. Reports physical and alcohol abuse.", "Wrist pain."),
        ("ed", "Her child's father broke it. Wrist pain. Punched by SO. SANE at bedside.", "Wrist pain."),
        ("ed", "Dx: T74.11XA, Y07.03. Wrist pain.", "Wrist pain."),
        ("ed", "Abuse screen:\nResult: Positive\nWrist pain.", "Wrist pain."),
        ("ed", "INDICATION:\n\n\nFell at home.\n\nWrist pain.", "Wrist pain."),
        ("CT head", "HISTORY: Found down at home.\nFINDINGS: No bleed.", "FINDINGS: No bleed."),
        ("swallow study", "Normal.", "Normal."),
        ("ed", "HISTORY: Wrist pain.", "HISTORY: Wrist pain."),
        (
            "radiology",
            (
                "EXAMINATION: Wrist.\nINDICATION: Fell at home,\nstory unclear.\nFINDINGS:\nBONES: Fracture.\n"
                "IMPRESSION: Fracture."
            ),
            "EXAMINATION: Wrist. FINDINGS: BONES: Fracture. IMPRESSION: Fracture.",
        ),
        (
            "radiology",
            "EXAM: Wrist.\nIDICATION: Story unclear.\nFINDINGS: Fracture.",
            "EXAM: Wrist. FINDINGS: Fracture.",
        ),
        ("radiology", "History: Story unclear. Findings: Fracture.", "Findings: Fracture."),
        ("radiology", "FINDINGS: Fracture.\nCLINICAL HISTORY: Story unclear.", "FINDINGS: Fracture."),
        (
            "ct head",
            "EXAM: Head.\nHISTORY: Story unclear.\nFINDINGS: Swelling.\nIMPRESSION: Bruise.",
            "EXAM: Head. FINDINGS: Swelling. IMPRESSION: Bruise.",
        ),
        ("radiology", "No fracture is seen.", "No fracture is seen."),
        ("social work consult", "Met with her.", None),
        ("ed", "Assaulted.", None),
        ("ed", "Lungs clear<br>Her husband hit her.<br/>Return soon", "Lungs clear Return soon"),
        ("ed", r"Lungs clear.\nHer husband hit her.\.br\Return soon.", "Lungs clear. Return soon."),
        ("ed", "Lungs clear. Abuse screen: negative Return soon.", "Lungs clear. Return soon."),
        ("ed", "Dx: Y04.0XXA. Dx: S52.201A.", "Dx: S52.201A."),
        (
            "ed",
            "CC: wrist pain  Exam: bruising both forearms  Social: husband hits her  Meds: sertraline",
            "CC: wrist pain Exam: bruising both forearms Meds: sertraline",
        ),
    ],
)
def test_what_is_left_of_a_note(note_type, text, left):
    assert prepared(note(text, 1, note_type))["text_value"].to_list() == ([left] if left else [])


def test_a_removed_sentence_leaves_no_trace():
    with_it, without = "Wrist pain.\n\nNo concern for abuse.\n\nIce applied.", "Wrist pain. Ice applied."
    assert prepared(note(with_it, 1)).equals(prepared(note(without, 1)))


def test_imaging_by_site_and_timing():
    new_year_night, saturday_noon, friday_noon = 3, 84, 60
    studies = [
        event("CPT/73130", new_year_night, kind="imaging"),
        event("XR ANKLE", saturday_noon, kind="imaging"),
        event("other", friday_noon, kind="imaging"),
    ]
    assert sorted(prepared(*studies).filter(kind="site")["code"].str.strip_prefix("SITE/imaging")) == [
        *(" at a weekend", " on a holiday", " out of hours"),
        *(", lower limb", ", unclassified site", ", upper limb"),
    ]


def test_an_undated_zip_code_is_used_only_on_request(tmp_path):
    write_files(tmp_path, sdi="ZCTA5_FIPS,SDI_score\n2134,70\n99999,5\n")
    areas = {"deprivation": {"path": tmp_path / "sdi.csv", "zip_column": "ZCTA5_FIPS", "value_column": "SDI_score"}}
    subjects = [{"subject_id": "p", "zip": "99999", "sex": "female", "birth_date": datetime(1980, 1, 1)}]
    moved = event("ZIP/02134-1234", 5, kind="address")
    assert prepared(moved, rules=rules_of(areas=areas), subjects=subjects)["numeric_value"].to_list() == [70]
    assert prepared(moved, rules=rules_of(areas=areas, use_undated_zip=True), subjects=subjects)[
        "numeric_value"
    ].to_list() == [5, 70]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[case_codes]\nICD10CM = ["S9-S00"]', "no ICD prefix"),
        ("[notes]\ndisclosures = ['(']", "no regular expression"),
    ],
)
def test_a_faulty_condition_file(tmp_path, text, message):
    (tmp_path / "own.toml").write_text(f'name = "own"\n{text}')
    with pytest.raises(StudyError, match=message):
        load_condition(str(tmp_path / "own.toml"))


@pytest.mark.parametrize("note_type", ["SW Note", "LCSW_progress", "Case Management", "Social-Work note"])
def test_social_work_is_left_out_under_its_other_names(note_type):
    assert prepared(note("Seen.", 1, note_type)).is_empty()
