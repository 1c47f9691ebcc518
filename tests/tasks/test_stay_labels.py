"""The labels of `stay_codes`: lists, categories, groups, both versions of ICD, and every code."""

import polars as pl
import pytest

from forechart import InputError, StudyError, load_study
from forechart.codes.gems import gem_into, rows_for, translate
from forechart.codes.groups import read_groups
from forechart.reading import Conventions
from forechart.tasks.context import CohortContext
from forechart.tasks.stay_codes.scheme import LabelScheme
from support import diagnosis, stay, timeline_of


def billed(*stays):
    """Return a timeline with one subject for each string of codes, in which 9/401.9 stands for ICD9CM/401.9."""
    systems = {"9": "ICD9CM", "10": "ICD10CM", "9p": "ICD9PCS", "10p": "ICD10PCS"}
    events = [
        diagnosis(f"{systems[system]}/{value}", 1, stay=f"s{number}", subject=f"{number:02}")
        for number, codes in enumerate(stays)
        for system, value in (code.split("/") for code in codes.split())
    ]
    return timeline_of(events, [stay(f"s{number}", 0, 99, subject=f"{number:02}") for number in range(len(stays))])


def task_and_cohort(timeline, single_split="train", split=None, trained=None, **settings):
    settings = {"kind": "stay_codes", "cutoffs": ["end"], **settings}
    study = load_study({"data": {"format": "tables", "path": "."}, "task": settings, "split": split or {}})
    conventions = Conventions(ledger=timeline.ledger)
    task = study.task.task_class().from_settings(study.task, conventions)
    task = task.for_validating(*trained) if trained else task
    cohort = task.build_cohort(CohortContext(study, timeline, timeline, conventions, single_split))
    return task.trained_on(cohort.split("train"), timeline), cohort


def by_label(cohort):
    """Return each label's outcomes as text, with a character for each stay."""
    columns = cohort.outcomes.toarray().T
    return {label: "".join("01?"[one] for one in column) for label, column in zip(cohort.labels, columns, strict=True)}


def outcomes(*stays, **settings):
    return by_label(task_and_cohort(billed(*stays), **settings)[1])


def test_a_listed_category_is_any_code_under_it():
    _, cohort = task_and_cohort(billed("10/I50.22", "10/I50.9 10/E11.9", "10/I10"), codes=["I50", "i502", "I10"])
    assert by_label(cohort) == {"ICD10CM/I50": "110", "ICD10CM/I50.2": "100", "ICD10CM/I10": "001"}
    assert cohort.descriptions["ICD10CM/I50"] == "Heart failure"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"codes": ["I50", "E11"]}, "no stay has 'ICD10CM/E11'"),
        ({"codes": ["heart failure"]}, "no ICD code"),
        ({"codes": ["I50", "401.9"], "icd_version": 10}, "not in ICD-10"),
        ({"codes": ["I50.9"], "level": "category"}, "no category"),
        ({"codes": ["I50"], "top_codes": "all"}, "only one"),
        ({"top_codes": 0}, "at least 1"),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(StudyError, match=message):
        outcomes("10/I50.9", **settings)


def test_listed_codes_are_told_from_their_namesakes():
    codes = "9/389.3 9p/38.93 9p/96.04 9/V58.61 9/486 9p/48.62"
    assert list(outcomes(codes, codes=["38.93", "9604", "v5861", "ICD9CM/3893", "486"])) == [
        *("ICD9PCS/38.93", "ICD9PCS/96.04", "ICD9CM/V58.61", "ICD9CM/389.3", "ICD9CM/486")
    ]
    with pytest.raises(StudyError, match="both a diagnosis and a procedure"):
        outcomes(codes, codes=["3893"])
    with pytest.raises(StudyError, match="both ICD-9 and ICD-10"):
        outcomes("9/E880.9", "10/E88.09", codes=["E8809"])


def test_listed_codes_of_both_versions_are_each_in_their_own():
    found = outcomes("10/I10", "9/401.9", "9/486", codes=["I10", "401.9"])
    assert found == {"ICD10CM/I10": "110", "ICD9CM/401.9": "?10"}  # I10 may be 401.0, 401.1 or 401.9


def test_categories_follow_each_system():
    assert set(outcomes("9/428.0 9/E880.9 9/V58.61 9p/38.93", level="category")) == {
        *("ICD9CM/428", "ICD9CM/E880", "ICD9CM/V58", "ICD9PCS/38")
    }
    _, cohort = task_and_cohort(billed("10/S72.001A 10p/02HV33Z"), level="category")
    assert cohort.descriptions == {
        "ICD10CM/S72": "Fracture of femur",
        "ICD10PCS/02H": "Insertion (heart and great vessels)",
    }


def test_stays_of_both_versions_share_one_set_of_labels():
    timeline = billed("10/I10 10/E78.5 10p/02HV33Z", "10/J18.9", "9/401.9 9/272.4 9p/38.93", "9/250.42 9/365.70")
    assert by_label(task_and_cohort(timeline)[1]) == {
        "ICD10CM/I10": "1010",
        "ICD10CM/J18.9": "0100",
        "ICD10CM/E11.21": "0001",  # a combination gives all of its parts
        "ICD10CM/E11.65": "0001",
        "ICD10CM/E78.5": "10??",  # 272.4 may be E78.4. Were the last stay a negative, the label would mark the era.
        "ICD10PCS/02HV33Z": "10??",
    }
    account = timeline.ledger.tables["billed codes"]
    remarks = {remark.split()[-1]: count for remark, count in account.remarks.items()}
    assert (account.read, remarks) == (9, {"version": 2, "label": 1, "equivalent": 1, "them": 1})


def test_alternatives_that_agree_on_a_category_give_it_and_a_doubt_is_unknown():
    stays = "10/E78.5", "9/272.4", "9/250.00", "9/250.00", "9/357.2"  # a polyneuropathy in any kind of diabetes
    assert outcomes(*stays, codes=["E78", "E11"]) == {"ICD10CM/E78": "11000", "ICD10CM/E11": "0011?"}


@pytest.mark.parametrize(
    ("stays", "expected"),
    [
        (["10/F17.200", "10/F17.210", "9/305.1", "9/486"], {"ICD10CM/F17.200": "1010"}),
        (["10/F17.200", *["10/F17.210"] * 5, "9/305.1", "9/486"], {"ICD10CM/F17.200": "100000??"}),
        (["10/E78.00", "9/272.0"], {"ICD10CM/E78.00": "1?", "ICD10CM/E78.0": None}),
        (["10/U07.1", "9/486"], {"ICD10CM/U07.1": "1?"}),
    ],
    ids=["as usual", "not as this hospital codes", "since subdivided", "new"],
)
def test_a_label_that_would_mark_the_era_is_unknown_in_the_other(stays, expected):
    found = outcomes(*stays)
    assert {label: found.get(label) for label in expected} == expected


def test_a_few_icd10_stays_are_translated_back():
    assert outcomes(*["9/244.9"] * 10, "10/E03.9") == {"ICD9CM/244.9": "1" * 11}


def test_translation_equals_a_plain_reading_of_the_gem():
    gem, labels_of = gem_into("ICD10CM", []), LabelScheme(level="category").labels_of
    sources = gem["source"].unique().sort()[::7]
    scenarios = {}
    for source, target, scenario, choices in gem.filter(pl.col("source").is_in(sources.implode())).iter_rows():
        category = target and target.partition(".")[0]
        scenarios.setdefault(source, {}).setdefault(scenario, {}).setdefault(choices, set()).add(category)
    expected = {
        (source, label, all({label} in lists.values() for lists in own.values()))
        for source, own in scenarios.items()
        for lists in own.values()
        for label in set().union(*lists.values()) - {None}
    }
    assert set(translate(rows_for(sources, gem), labels_of).iter_rows()) == expected
    assert {is_certain for *_, is_certain in expected} == {True, False}


@pytest.mark.parametrize(
    "text",
    [
        "9604  0BH17EZ 10000\n9604  0BH18EZ 10000\n9390  5A09357 10000\n0016  NoPCS   11000\n",
        '"icd9cm","icd10cm","flags"\r\n"9604","0BH17EZ","10000"\r\n"9604","0BH18EZ","10000"\r\n"9390","5A09357","10000"',
    ],
    ids=["CMS", "NBER"],
)
def test_procedures_are_translated_by_the_users_gem(tmp_path, text):
    (path := tmp_path / "gem.txt").write_text(text)
    stays = "10/I10 10p/0BH17EZ", "9/401.9 9p/96.04", "9/401.9"
    assert outcomes(*stays, level="category", procedure_gem=path)["ICD10PCS/0BH"] == "110"
    assert outcomes(*stays, procedure_gem=path)["ICD10PCS/0BH17EZ"] == "1??"
    path.write_text("4019  I10     10000\n")
    with pytest.raises(InputError, match="row 1: this is no row of a procedure GEM"):
        outcomes(*stays, procedure_gem=path)


CCSR = """\
'ICD-10-CM CODE','ICD-10-CM CODE DESCRIPTION','Default CCSR CATEGORY IP','Default CCSR CATEGORY DESCRIPTION IP',\
'CCSR CATEGORY 1','CCSR CATEGORY 1 DESCRIPTION','CCSR CATEGORY 2','CCSR CATEGORY 2 DESCRIPTION'
'I110',"With failure, left",'CIR019',"Heart failure",'CIR008',"Hypertension, complicated",'CIR019',"Heart failure"
'I509',"Heart failure, unspecified",'CIR019',"Heart failure",'CIR019',"Heart failure",' ',
"""
CCS = """\
NOTE: New codes are introduced in October of each year.
'ICD-9-CM CODE','CCS CATEGORY','CCS CATEGORY DESCRIPTION','ICD-9-CM CODE DESCRIPTION'
'     ','0    ','No DX',"INVALID CODES IN USER DATA"
'4019 ','98   ','HTN',"HYPERTENSION NOS"
'42832','108  ','chf;nonhp',"CHR DIASTOLIC HRT FAIL"
"""
PRCCSR = (
    "'ICD-10-PCS','ICD-10-PCS DESCRIPTION','PRCCSR','PRCCSR DESCRIPTION'\n'0BH17EZ',\"x\",'RES007','Airway intubation'"
)
PHECODES = (
    "code,vocabulary_id,phecode\nV10.3,ICD9CM,174.1\n008.45,ICD9CM,008.52\nI10,ICD10CM,401.1\n1234,SNOMED,401.1\n"
)


@pytest.mark.parametrize(
    ("text", "columns", "members", "descriptions"),
    [
        (
            CCSR,
            {},
            {"CIR008": "ICD10CM/I11.0*", "CIR019": "ICD10CM/I11.0* ICD10CM/I50.9*"},
            {"CIR008": "Hypertension, complicated", "CIR019": "Heart failure"},
        ),
        (
            CCSR,
            {"group": "Default CCSR CATEGORY IP"},
            {"CIR019": "ICD10CM/I11.0* ICD10CM/I50.9*"},
            {"CIR019": "Heart failure"},
        ),
        (CCS, {}, {"108": "ICD9CM/428.32*", "98": "ICD9CM/401.9*"}, {"108": "chf;nonhp", "98": "HTN"}),
        (PRCCSR, {}, {"RES007": "ICD10PCS/0BH17EZ*"}, {"RES007": "Airway intubation"}),
        (PHECODES, {}, {"008.52": "ICD9CM/008.45*", "174.1": "ICD9CM/V10.3*", "401.1": "ICD10CM/I10*"}, {}),
        ("code;group\nI50.x;HF\n428;hf \n", {}, {"HF": "ICD10CM/I50* ICD9CM/428*"}, {}),
        (
            "icd10cm,phecode\nI11,a\nI11.0,b\nI11.9,c\n",
            {},
            {"a": "ICD10CM/I11", "b": "ICD10CM/I11.0*", "c": "ICD10CM/I11.9*"},
            {},
        ),
    ],
    ids=["CCSR", "its default category", "CCS", "PRCCSR", "phecodes", "the user's own", "a heading"],
)
def test_tables_of_groups_are_read_as_published(tmp_path, text, columns, members, descriptions):
    (path := tmp_path / "groups.csv").write_text(text)
    groups = read_groups([path], columns, Conventions())
    assert (groups.members, groups.descriptions) == (members, descriptions)


@pytest.mark.parametrize(
    ("text", "message"), [("I20-I25,a\n", "no ICD code"), ("V10,a\nI10,b\n401.9,b\n", "row 2: 'V10' may be in")]
)
def test_a_table_of_groups_is_not_guessed_at(tmp_path, text, message):
    (path := tmp_path / "groups.csv").write_text("code,group\n" + text)
    with pytest.raises(InputError, match=message):
        read_groups([path], {}, Conventions())


def test_a_trained_model_labels_new_data_without_its_table_of_groups(tmp_path):
    (path := tmp_path / "ccsr.csv").write_text(CCSR)
    task, cohort = task_and_cohort(billed("10/I11.0", "10/I50.9", "10/I10"), groups=path)
    assert by_label(cohort) == {"CIR019": "110", "CIR008": "100"}
    path.unlink()
    saved = task.model_dump_json()
    assert path.name not in saved
    trained = type(task).model_validate_json(saved), cohort.labels
    found = outcomes("9/428.0", "9/486", "10/I10", single_split="validation", trained=trained)
    assert found == {"CIR019": "100", "CIR008": "000"}  # and a label that no stay has is no error here


@pytest.mark.parametrize(("top_codes", "unseen"), [("all", ["ICD10CM/J18.9"]), (99, ["ICD10CM/J18.9"]), (2, [])])
def test_codes_that_training_never_saw_are_kept_in_a_study_of_every_code(tmp_path, top_codes, unseen):
    (path := tmp_path / "splits.csv").write_text("subject_id,split\n00,train\n01,tuning\n02,test\n")
    timeline = billed("10/I10 10/E11.9", "10/I10", "10/I10 10/J18.9")
    _, cohort = task_and_cohort(timeline, None, {"path": path}, top_codes=top_codes)
    assert (cohort.labels, cohort.unseen["label"].to_list()) == (("ICD10CM/E11.9", "ICD10CM/I10"), unseen)
    assert cohort.split("train", "tuning").unseen.is_empty()
