"""`init --from`: what it maps, what it leaves to a person, and what it never writes."""

import gzip
import re
import tomllib
from datetime import datetime, timedelta

import polars as pl
import pytest

import extract_shapes as shapes
import forechart
from databases import execute
from forechart.reading.sql import fetch
from forechart.sources import read_timeline
from forechart.sources.stay_clock import NOMINAL_START
from support import INSTANT, command, known_at, write_files

PATIENTS = "patient_id,dob,sex\n1,1980-05-17,F\n"
VISITS = "patient_id,visit_id,admit_time,discharge_time\n1,v1,2021-03-01 08:00,2021-03-05 12:00\n"


class Drafted:
    """The study that `init --from` writes for a folder, to which these CSV files are first added."""

    def __init__(self, folder, *arguments, source=None, **files):
        self.path = folder / "study.toml"
        source = source or write_files(folder / "extract", **files)
        code, self.printed = command("init", *arguments, "--from", source, "--out", self.path)
        assert code == 0, self.printed
        self.text = self.path.read_text(encoding="utf-8")
        self.study = tomllib.loads(self.text)
        self.data = self.study["data"]

    def placed(self):
        """Return the names of the files that each section reads."""
        sections = {name: self.data.get(name, []) for name in ("subjects", "stays", "events", "notes")}
        files = {name: {str(one["files"]).removesuffix(".csv") for one in many} for name, many in sections.items()}
        return {name: sorted(names) for name, names in files.items() if names}

    def timeline(self):
        return read_timeline(forechart.load_study(self.path).data, None)

    def uncomment(self, *replacements, section=r".*"):
        """Do as the draft says to the blocks that match: remove the first # of their lines, and fill in the gaps."""
        blocks = self.text.split("\n\n")
        text = "\n\n".join(re.sub(r"(?m)^# ", "", block) if re.search(section, block) else block for block in blocks)
        for old, new in replacements:
            text = text.replace(old, new)
        self.path.write_text(text, encoding="utf-8")


def facts(timeline):
    """Return when each code was first known, apart from those of visits and demographics."""
    events = timeline.select((pl.col("kind") != "visit") & pl.col("time").is_not_null())
    return dict(events.group_by("code").agg(pl.col("known_at").min()).iter_rows())


def end_of(*day):
    return datetime(*day, 23, 59, 59, 999999)


def test_a_drafted_study_reads_an_extract_with_its_own_names(tmp_path):
    timeline = Drafted(tmp_path, **shapes.OWN_NAMES).timeline()

    assert timeline.subjects.select("subject_id", "sex", "zip").rows() == [("001", "female", "02134")]
    assert known_at(timeline, "Glucose") == [datetime(2020, 1, 1, 13), datetime(2021, 1, 1, 12)]
    assert known_at(timeline, "ICD10CM/I10") == [datetime(2020, 1, 3, 10) + INSTANT]
    assert known_at(timeline, "NOTE/discharge summary") == [datetime(2020, 1, 3, 9)]
    vitals = timeline.select(pl.col("kind") == "vital").select("code", "numeric_value").rows()
    assert sorted(vitals) == [("BP diastolic", 80), ("BP systolic", 120), ("HR", 80)]
    assert [account.dropped for name, account in timeline.ledger.tables.items() if "vitals" in name] == [
        {"no value": 1}
    ]


DISCHARGED = datetime(2021, 3, 5, 12) + INSTANT
SHAPES = {
    "CLARITY": (
        {"stays": ["PAT_ENC"], "subjects": ["PATIENT", "PATIENT_RACE"]},
        {
            "SODIUM": datetime(2021, 3, 1, 10, 10),
            "ICD10CM/J18.9": end_of(2021, 3, 1),
            "ICD10CM/J45.909": end_of(2021, 5, 1),
        },
    ),
    "PCORNET": (
        {"stays": ["ENCOUNTER"], "subjects": ["DEATH", "DEMOGRAPHIC"]},
        {
            **dict.fromkeys(["HT", "SYSTOLIC", "RXNORM/308182"], end_of(2021, 3, 1)),
            "LOINC/2823-3": end_of(2021, 3, 2),
            "ICD10CM/J18.9": end_of(2021, 3, 5) + INSTANT,
        },
    ),
    "I2B2": (
        {"stays": ["visit_dimension"], "subjects": ["patient_dimension"]},
        {"LOINC/2823-3": datetime(2021, 3, 1, 12), "ICD10CM/J18.9": DISCHARGED},
    ),
    "CERNER": ({"stays": ["ENCOUNTER"], "subjects": ["PERSON"]}, {"703501": datetime(2021, 3, 1, 10, 10)}),
    "CLAIMS": (
        {"stays": ["inpatient_claims"], "subjects": ["beneficiary_summary"]},
        {
            **dict.fromkeys(["ICD9CM/401.9", "ICD9CM/250.00"], end_of(2009, 3, 5) + INSTANT),
            **dict.fromkeys(["ICD9CM/428.0", "HCPCS/99213"], end_of(2009, 7, 1)),
        },
    ),
    "SYNTHEA": (
        {"stays": ["encounters"], "subjects": ["patients"]},
        {"LOINC/2823-3": datetime(2021, 3, 1, 12), "SNOMED/233604007": DISCHARGED},
    ),
    "REDCAP": ({"subjects": ["Study_DATA_2021"]}, dict.fromkeys(["weight_kg", "sbp"], end_of(2021, 3, 1))),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_common_record_systems_give_their_facts_and_no_others(tmp_path, shape):
    files, (people, expected) = getattr(shapes, shape), SHAPES[shape]
    draft = Drafted(tmp_path, **files)
    timeline = draft.timeline()

    assert {name: placed for name, placed in draft.placed().items() if name != "events"} == people
    assert facts(timeline) == expected
    assert timeline.subjects["birth_date"].is_not_null().to_list() == [True]
    assert all(f"{name}.csv" in draft.printed for name in files)
    cells = {
        cell for text in files.values() for row in text.strip().splitlines()[1:] for cell in row.strip().split(",")
    }
    assert not [cell for cell in cells if len(cell) > 4 and cell not in ("inpatient", "numeric") and cell in draft.text]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("enrolments", "patient_id,date,code,score,notes\n1,2021-06-01,X1,7,Seen by an advocate\n"),
        ("DV advocacy", "patient_id,dob,sex,intake date,weight\n1,1980-05-17,F,2021-06-01,60\n"),
        ("sheet1", "patient_id,referral_date,icd10,a,b\n1,2021-06-01,T74.11XA,1,2\n"),
        ("outcomes", "patient_id,date,hr,los\n1,2021-06-01,80,4\n"),
        ("final", "patient_id,date,weight,died\n1,2021-06-01,80,1\n"),
        ("patient_flags", "patient_id,time,code,value\n1,2021-06-01,DV,1\n"),
        ("orders", "patient_id,time,order_id,provider_id,dept_code\n1,2021-06-01,5,6,7\n"),
        ("claims", "patient_id,admit_date,DIAGNOSIS1,DIAGNOSIS2\n1,2021-03-01,4019,25000\n"),
        ("summary", "patient_id,admit_date,lactate,hr\n1,2021-03-01,4.1,120\n"),
        ("labs", "patient_id,order_time,test,result\n1,2021-03-01 09:00,K,4.1\n"),
        ("labs", "patient_id,collected,lis_out,test,result\n1,2021-03-01 09:00,2021-03-02 09:00,K,4.1\n"),
        ("labs", "patient_id,test,result\n1,K,4.1\n"),
        ("labs", "mrn,time,test,result\nA77,2021-03-01 09:00,K,4.1\n"),
        ("problems", "patient_id,onset_date,icd10\n1,2015-01-01,J45.909\n"),
        ("diagnoses", "patient_id,date,dx\n1,2021-03-01,V5861\n"),
        ("dv_patients", PATIENTS),
        ("cases_labs", "patient_id,time,test,result\n1,2021-03-01 09:00,K,4.1\n"),
        ("discharge_meds", "patient_id,start_date,drug\n1,2021-03-01,aspirin\n"),
        ("kestrel", "patient_id,date,code,value\n" + "1,2021-06-01,K1,1\n" * 20),
        ("misc", "patient_id,date,notes\n1,2021-06-01,Has left him\n"),
    ],
)
def test_a_doubtful_table_is_no_input_and_has_its_columns_listed(tmp_path, name, text):
    draft = Drafted(tmp_path, patients=PATIENTS, demographics=PATIENTS, **{name: text})

    assert draft.placed() == {"subjects": ["demographics", "patients"]}
    assert all(f'"{column}"' in draft.text or column in str(draft.study) for column in text.split("\n")[0].split(","))


def test_a_word_in_most_names_is_the_projects_and_marks_no_list(tmp_path):
    files = {"IPV_patients": PATIENTS, "IPV_visits": VISITS, "IPV_cases": "patient_id,date\n1,2021-06-01\n"}
    draft = Drafted(tmp_path, **files)
    assert draft.placed() == {"subjects": ["IPV_patients"], "stays": ["IPV_visits"]}
    assert draft.study["task"]["cases"] == "extract/IPV_cases.csv"


def test_each_stay_is_read_once(tmp_path):
    icu = VISITS.replace("v1", "u1")
    timeline = Drafted(tmp_path, admissions=VISITS, icustays=icu, visits=VISITS).timeline()
    assert timeline.stays["stay_id"].to_list() == ["v1"]
    assert timeline.icu_stays.select("icu_stay_id", "stay_id").rows() == [("u1", "v1")]


def test_deaths_are_drafted_as_outcomes_and_not_as_events(tmp_path):
    admissions = "patient_id,visit_id,admit_time,discharge_time,sex,Disposition\n" + "".join(
        f"{n},v{n},2021-03-01 08:00,2021-03-05 14:00,F,{went}\n" for n, went in enumerate(["Expired", "Home", "Home"])
    )
    timeline = Drafted(tmp_path, admissions=admissions, deaths="patient_id,death_dt\n1,2021-04-02\n").timeline()
    assert timeline.deaths.select("subject_id", "stay_id").rows() == [("0", "v0"), ("1", None)]
    assert set(timeline.select()["kind"]) == {"visit", "demographic"}


def test_a_report_is_known_when_it_is_made(tmp_path):
    rows = "patient_id,exam_date,report_date,report_text\n1,2021-03-01 09:00,2021-03-02 11:00,Normal\n"
    assert facts(Drafted(tmp_path, imaging=rows).timeline()) == {"NOTE/imaging": datetime(2021, 3, 2, 11)}


def test_only_measurements_become_wide_columns(tmp_path):
    header = "patient_id,charttime,row_id,Heart Rate,lactate,dx_code,discharge_weight,activeupondischarge,SepsisLabel"
    draft = Drafted(tmp_path, vitals=f"{header}\n1,2021-03-01 09:00,5,80,2.1,4019,70,true,1\n")
    assert facts(draft.timeline()) == {"Heart Rate": datetime(2021, 3, 1, 9), "lactate": datetime(2021, 3, 1, 12)}


def test_an_unknown_id_leaves_a_gap_that_must_be_filled_in(tmp_path):
    rows = "SYNTH_ID,CLM_ID,CLM_ADMSN_DT,NCH_BENE_DSCHRG_DT,ICD9_DGNS_CD_1\nA1,77,20090301,20090306,4019\n"
    draft = Drafted(tmp_path, inpatient=rows)
    assert (draft.placed(), 'Its ids are "SYNTH_ID"' in draft.printed) == ({}, True)

    draft.uncomment(section="inpatient.csv")
    with pytest.raises(forechart.ForechartError, match=r"subject_id' still says .FILL IN"):
        draft.timeline()

    draft.uncomment(("FILL IN", "SYNTH_ID"), section="inpatient.csv")
    assert facts(draft.timeline()) == {"ICD9CM/401.9": end_of(2009, 3, 6) + INSTANT}


@pytest.mark.parametrize("name", ["SEX_C", "sex"])
def test_a_coded_sex_is_never_guessed(tmp_path, name):
    draft = Drafted(tmp_path, people=f"patient_id,dob,{name}\n1,1980-05-17,2\n", visits=VISITS)
    assert draft.timeline().subjects["sex"].to_list() == [None]

    draft.uncomment(section="people.csv")
    with pytest.raises(forechart.ForechartError, match="FILL IN"):
        draft.timeline()
    draft.uncomment(("FILL IN (female)", "2"), ("FILL IN (male)", "1"), section="people.csv")
    assert draft.timeline().subjects["sex"].to_list() == ["female"]


def test_the_lines_of_a_note_are_joined(tmp_path):
    rows = "PAT_ID,Doc No,Line No,Signed,NOTE_TEXT\n1,7,2,2021-03-01 09:00,ever.\n1,7,1,2021-03-01 09:00,No f\n"
    assert Drafted(tmp_path, hno=rows).timeline().select()["text_value"].to_list() == ["No fever."]


@pytest.mark.parametrize(
    ("files", "task"),
    [
        ({"programme": "patient_id,Enrolled\n1,2021-06-01\n"}, {"kind": "screening", "cases": "extract/programme.csv"}),
        ({"y": "patient_id,prediction_time,died\n1,2021-03-02,1\n"}, {"kind": "labels", "path": "extract/y.csv"}),
        ({"y": "patient_id,prediction_time,died,readmitted\n1,2021-03-02,1,0\n"}, None),
        (dict.fromkeys(["programme", "intakes"], "patient_id,Enrolled\n1,2021-06-01\n"), None),
        ({"programme": "MRN,Enrolled\n90417,2021-06-01\n"}, None),
        ({"surgical_cases": "patient_id,date,cpt\n1,2021-03-01,44950\n"}, None),
        ({}, None),
    ],
)
def test_the_task_is_drafted_only_where_it_is_clear(tmp_path, files, task):
    draft = Drafted(tmp_path, patients=PATIENTS, visits=VISITS, **files)
    assert draft.placed() == {"subjects": ["patients"], "stays": ["visits"]}
    assert ({key: draft.study["task"][key] for key in task} if task else draft.study.get("task")) == task
    assert ("no [task]" in draft.printed) == (task is None)
    forechart.load_study(draft.path)


def test_stays_with_icd_codes_give_the_forecasting_task_and_a_template_its_own(tmp_path):
    rows = "".join(f"{n},v{n},2021-03-01,2021-03-05,{'I10' if n % 2 else 'J18.9'}\n" for n in range(30))
    files = {"admissions": f"patient_id,visit_id,admit_date,discharge_date,primary_dx\n{rows}"}
    assert Drafted(tmp_path / "a", **files).study["task"]["kind"] == "stay_codes"
    draft = Drafted(tmp_path / "b", "labels", **files, programme="patient_id,Enrolled\n1,2021-06-01\n")
    assert (draft.study["task"]["kind"], list(draft.placed())) == ("labels", ["stays", "events"])


@pytest.mark.parametrize(
    ("times", "zone"),
    [
        (["2021-01-05 08:00", "2021-07-05"], None),
        (["2021-01-05T08:00:00-06:00", "2021-07-05T08:00:00-05:00"], "America/Chicago"),
        (["2021-01-05T08:00:00Z", "2021-07-05"], "UTC"),
        (["2021-01-05T08:00:00Z", "2021-07-05 08:00"], "FILL IN"),
    ],
)
def test_the_time_zone_is_drafted_where_times_have_offsets(tmp_path, times, zone):
    draft = Drafted(tmp_path, vitals="patient_id,time,hr\n" + "".join(f"1,{time},80\n" for time in times))
    assert (draft.data.get("timezone"), "timezone" in draft.printed) == (zone, zone is not None)
    if zone != "FILL IN":
        assert draft.timeline().select()["time"].min() == datetime(2021, 1, 5, 8)


def test_standard_formats_are_recognised_also_within_a_folder(tmp_path):
    write_files(tmp_path / "omop/extract/cdm", person="person_id,gender_concept_id,year_of_birth\n1,8532,1970\n")
    assert Drafted(tmp_path / "omop").data == {"format": "omop", "path": "extract/cdm"}

    resource = '{"resourceType": "Encounter", "period": {"start": "2021-07-05T08:00:00+02:00", "end": "%s"}}\n'
    (write_files(tmp_path / "fhir/extract") / "a.ndjson").write_text(resource % "2021-12-05T08:00:00+01:00")
    assert Drafted(tmp_path / "fhir").data == {"format": "fhir", "path": "extract", "timezone": "Europe/Berlin"}


@pytest.mark.parametrize(
    "text",
    [
        "Quill,Rosa,1981-04-23,F\nMarsh,Ada,1975-01-02,F\n",
        "Quill,Rosa,patient,note,admitted\nMarsh,Ada,member,report,discharged\n",
        "ZQ71,Quill,admitted,note\nZR72,Marsh,left,text\n",
        "Quill,pending,result,Rosa\nMarsh,4.1,result,Ada\n",
        "Quill\nMarsh\n",
        "Quill,Rosa\n",
        "Patient Quill was seen today, and her name is Rosa\nDate, time and result are in the chart\n",
        "MRN,90417,Name,Rosa Quill\n2021-03-01,80,120,37\n",
    ],
)
def test_a_first_row_that_may_be_a_patients_is_never_quoted(tmp_path, text):
    draft = Drafted(tmp_path, export=text)
    assert "export.csv" in draft.printed
    assert not re.search("Quill|Rosa|Marsh|Ada|90417|ZQ71", draft.text + draft.printed)


def test_odd_names_stay_text(tmp_path):
    odd = 'x"\n[task]\nkind = "\\u0041\x7f\x1b[31m\u2028 \U0001f600'
    folder = write_files(tmp_path / "extract")
    columns = {"patient_id": ["1"], "time": ["2021-03-01 09:00"], "hr": ["80"], odd: ["5"]}
    pl.DataFrame(columns | {"^x$": ["2021-02-01"], "^.*$": ["1"], "*": ["2"]}).write_parquet(
        folder / f"vitals {odd}.parquet"
    )
    pl.DataFrame({odd: ["5"], "date": ["2021-03-01"]}).write_parquet(folder / f"{odd}.parquet")
    (folder / f"{odd}.csv").write_text("")
    draft = Drafted(tmp_path)

    assert (list(draft.study), list(facts(draft.timeline()))) == (["seed", "data", "models"], ["hr"])
    assert all(line.isprintable() for line in (draft.text + draft.printed).split("\n"))
    draft.uncomment(section="NOT PLACED")
    assert tomllib.loads(draft.path.read_text(encoding="utf-8"))["data"]["events"][1]["files"] == f"{odd}.parquet"


def test_unreadable_files_are_listed_with_their_reasons(tmp_path):
    folder = write_files(tmp_path / "extract", patients=PATIENTS, empty="", ragged=f"{VISITS}1,Quill\n")
    for name in ("a.parquet", "b.xlsx", "c.csv.gz", "d.feather", "scan.pdf"):
        (folder / name).write_bytes(b"Quill")
    (folder / "gone.csv").symlink_to(folder / "nowhere")
    draft = Drafted(tmp_path)

    assert (draft.placed(), "Quill" in draft.text + draft.printed) == ({"subjects": ["patients"]}, False)
    reasons = dict(re.findall(r'"(\w+)\.\S+": (.*)', draft.printed.partition("Not placed:")[2]))
    expected = {**dict.fromkeys("abcd", "damaged"), "empty": "empty", "ragged": "Row 3", "scan": "type", "gone": "file"}
    assert reasons.keys() == expected.keys()
    assert not {name: reasons[name] for name, word in expected.items() if word not in reasons[name]}


def test_an_empty_folder_still_gives_a_study(tmp_path):
    assert "No table was found" in Drafted(tmp_path).printed


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = "Labs, exported\r\n\r\nPatient ID;Collected;Test;Result\r\n1;31/03/2021 09:00;Créatinine;1,5\r\n"
    (write_files(tmp_path / "extract") / "labs.csv").write_bytes(text.encode(encoding))
    assert Drafted(tmp_path).timeline().select().select("code", "numeric_value").rows() == [("Créatinine", 1.5)]


def test_only_the_start_of_a_file_and_a_few_of_many_parts_are_opened(tmp_path):
    row = b"1,2021-03-01 09:00,K,4.1," + b"x" * 4000 + b"\n"
    huge = gzip.compress(b"patient_id,time,test,result,filler\n" + row * 3 * 2**12, compresslevel=1)
    (write_files(tmp_path / "extract") / "labs.csv.gz").write_bytes(huge[:-100])
    parts = {f"part-{number:02}": "patient_id,time,hr\n1,2021-03-01 09:00,80\n" for number in range(20)}
    write_files(tmp_path / "extract/vitals", **parts | {"part-05": "\0"})
    assert Drafted(tmp_path).placed() == {"events": ["labs.csv.gz", "vitals/part-[0-9]*"]}


def test_a_list_with_another_id_gets_a_query_that_joins_it(tmp_path):
    draft = Drafted(tmp_path, **shapes.CLARITY)
    assert "task" not in draft.study
    draft.uncomment(section="Advocacy")
    study = forechart.load_study(draft.path)
    cases = fetch(study.data, study.task.cases, "cases")
    assert cases.select(*study.task.columns.values()).cast(pl.String).rows() == [("Z71", "2021-06-01")]


def test_a_table_with_only_a_stay_id_gets_a_query_that_joins_it(tmp_path):
    draft = Drafted(tmp_path, visits=VISITS, vitals="visit_id,time,hr\nv1,2021-03-01 09:00,80\nv2,2021-03-01 09:00,9\n")
    draft.uncomment(section="vitals")
    timeline = draft.timeline()
    assert timeline.select(pl.col("code") == "hr").select("subject_id", "numeric_value").rows() == [("1", 80)]
    assert sum(sum(account.dropped.values()) for account in timeline.ledger.tables.values()) == 1


def test_offsets_are_mapped_for_eicu_and_only_suggested_elsewhere(tmp_path):
    timeline = Drafted(tmp_path / "eicu", **shapes.EICU).timeline()
    assert timeline.subjects.select("subject_id", "person_id", "sex").rows() == [("14", "002-1", "female")]
    assert {code: time - NOMINAL_START for code, time in facts(timeline).items()} == {
        "insulin": timedelta(minutes=65),
        "sodium": timedelta(minutes=130),
        "ICD9CM/486": timedelta(minutes=3000) + INSTANT,
    }
    draft = Drafted(tmp_path / "other", vitals="patient_id,hour,hr\n1,14,80\n")
    assert (draft.placed(), '# offsets = "hours"' in draft.text) == ({}, True)


def test_a_database_is_drafted_like_its_files_and_named_only_by_its_variable(tmp_path, database):
    from_files = Drafted(tmp_path / "files", **shapes.PCORNET)
    for path in (tmp_path / "files/extract").iterdir():
        rows = pl.read_csv(path, infer_schema=False)
        columns = ", ".join(f"{name} {'DATE' if name.endswith('_DATE') else 'TEXT'}" for name in rows.columns)
        cells = ", ".join(f"'{cell}'" if cell else "NULL" for cell in rows.row(0))
        execute(database, f"CREATE TABLE {path.stem} ({columns})", f"INSERT INTO {path.stem} VALUES ({cells})")
    execute(database, "CREATE VIEW broken AS SELECT abs(-9223372036854775807 - length(sex)) AS x FROM demographic")
    draft = Drafted(tmp_path, source="${WAREHOUSE_URL}")

    assert draft.data["url"] == "${WAREHOUSE_URL}"
    assert {code.upper(): time for code, time in facts(draft.timeline()).items()} == facts(from_files.timeline())
    assert '"broken": It cannot be read' in draft.printed
    code, refusal = command("init", "--from", database, "--out", tmp_path / "other.toml")
    assert code == 2
    assert not re.search(r"warehouse\.db|127\.0\.0\.1", draft.text + draft.printed + refusal)


@pytest.mark.parametrize(("column", "hour"), [("result_time", 10), ("created_time", 13), ("collection_time", 13)])
def test_a_lab_is_delayed_unless_its_only_time_is_its_result_time(tmp_path, column, hour):
    draft = Drafted(tmp_path, labs=f"patient_id,test,{column},value\n1,sodium,2021-03-01 10:00,140\n")
    assert facts(draft.timeline()) == {"sodium": datetime(2021, 3, 1, hour)}
