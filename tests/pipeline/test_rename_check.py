from types import SimpleNamespace

import pytest

import forechart
from forechart.pipeline.inference import open_data
from forechart.pipeline.rename_check import require_renames_keep_redaction
from forechart.study.data import Data
from forechart.tasks.redaction.rules import Redaction
from worlds import null_world, study_of

CASE_CODE_TO_HARMLESS = {"codes": {"ICD10CM/T74.11XA": "ICD10CM/I10"}}


@pytest.fixture(scope="module")
def rules():
    return Redaction.of_condition("ipv")


def check(rename, rules):
    require_renames_keep_redaction(Data(format="tables", path="extract", rename=rename), rules)


@pytest.mark.parametrize(
    "rename",
    [
        CASE_CODE_TO_HARMLESS,
        {"codes": {"icd10cm/t74.11xa": "LAB/1"}},
        {"codes": {"ICD9CM/995.81": "LAB/1"}},
        {"codes": {"ORDER/Domestic violence consult": "ORDER/7"}},
        {"systems": {"ICD10CM": "SNOMED"}},
        {"systems": {"ICD10CM": "DX"}, "codes": {"DX/T74.11XA": "DX/7"}},
        {"results": {"Domestic violence": "other"}},
        {"results": {"REASON = Assaulted by husband": "injury"}},
        {"note_types": {"Social Work": "Progress"}},
        {"note_types": {"Radiology": "Progress"}},
    ],
)
def test_a_rename_that_undoes_redaction_is_refused(rename, rules):
    with pytest.raises(forechart.StudyError, match="redaction hides"):
        check(rename, rules)
    check(rename, None)


def test_renames_that_keep_redaction_are_allowed(rules):
    rename = {
        "systems": {"LIS": "LAB", "DX": "ICD10CM", "": "RXNORM"},
        "codes": {"LOINC/2160-0": "LAB/50912", "EDG/7": "ICD10CM/T74.11XA", "ICD9CM/995.81": "ICD10CM/T74.11XA"},
        "results": {"POS": "positive", "LAB/screen = NEG": "negative"},
        "note_types": {"Progress note": "Progress", "SW": "Social work", "Radiology report": "Radiology"},
    }
    check(rename, rules)


def test_studies_and_saved_models_both_refuse_such_a_rename(rules, tmp_path):
    study = study_of(null_world(), tmp_path)
    study["data"]["rename"] = CASE_CODE_TO_HARMLESS
    assert "ICD10CM/T74.11XA" in str(forechart.check(study).problem)
    model = SimpleNamespace(card=SimpleNamespace(data={"format": "tables"}), task=SimpleNamespace(rules=rules))
    with (
        pytest.raises(forechart.StudyError, match="redaction hides"),
        open_data(model, tmp_path, CASE_CODE_TO_HARMLESS),
    ):
        pass
