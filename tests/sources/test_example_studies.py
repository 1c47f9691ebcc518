"""The example studies read eICU and two warehouse extracts from their raw files."""

import tarfile

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from databases import load
from forechart.pipeline.folder import claimed
from forechart.pipeline.preparation import prepare_study
from forechart.sources.stay_clock import NOMINAL_START
from support import REPOSITORY

pytestmark = pytest.mark.slow


def example(name, archive, open_data, folder):
    with tarfile.open(open_data / archive) as files:
        files.extractall(folder, filter="data")
    text = (REPOSITORY / "examples" / f"{name}.toml").read_text()
    (folder / "study.toml").write_text(text.replace("../data/", ""))
    return forechart.load_study(folder / "study.toml")


def test_eicu_keeps_its_minutes_and_each_patient_in_one_split(open_data, tmp_path):
    study = example("eicu-demo", "eicu-demo.tar.xz", open_data, tmp_path)
    with claimed(tmp_path / "run", "check") as folder:
        prepared = prepare_study(study, folder, quiet=True)
    patients, history = (pl.read_csv(study.data.path / f"{name}.csv") for name in ("patient", "pasthistory"))
    assert prepared.timeline.stays.height == patients.height

    minutes = (pl.col("known_at") - NOMINAL_START).dt.total_minutes()
    read = prepared.timeline.select(pl.col("code") == "NOTE/past history").select("subject_id", minutes)
    written = history.select(
        pl.col("patientunitstayid").cast(pl.String), pl.max_horizontal("pasthistoryoffset", "pasthistoryenteredoffset")
    )
    assert sorted(read.rows()) == sorted(written.rows())

    persons = patients.select("uniquepid", subject_id=pl.col("patientunitstayid").cast(pl.String))
    splits = prepared.cohort.moments.join(persons, on="subject_id")
    assert splits.n_unique(["uniquepid", "split"]) == splits["uniquepid"].n_unique() < splits["subject_id"].n_unique()


def test_rpdr_loses_no_report_and_finds_every_enrolled_patient(open_data, tmp_path):
    study = example("rpdr", "warehouse-extracts.tar.xz", open_data, tmp_path)
    checked = forechart.check(study)
    reports = sum(path.read_text().count("[report_end]") for path in study.data.path.glob("*.txt"))
    assert checked.tables.filter(pl.col("table").str.contains("notes"))["kept"].sum() == reports
    assert (checked.problem, checked.tables["dropped"].sum(), list(checked.warnings)) == (None, 0, [])
    assert checked.flow.filter(step="not seen before the report")["remaining"].item() == 148


@pytest.mark.usefixtures("without_figures")
def test_clarity_gives_the_same_cohort_and_scores_from_postgresql(open_data, postgres, tmp_path):
    from_files = example("clarity", "warehouse-extracts.tar.xz", open_data, tmp_path)
    for path in from_files.data.path.glob("*.csv"):
        as_text = {"PAT_MRN_ID": pl.String} if path.stem == "PATIENT" else None
        table = pl.read_csv(
            path, null_values="NULL", infer_schema_length=None, try_parse_dates=True, schema_overrides=as_text
        )
        load(postgres, path.stem, table.sample(fraction=1, shuffle=True, seed=0))
    in_database = from_files.data.model_copy(update={"path": None, "url": "${WAREHOUSE_URL}"})
    first = forechart.run(from_files, tmp_path / "files")
    second = forechart.run(from_files.model_copy(update={"data": in_database}), tmp_path / "database")
    assert_frame_equal(second.cohort, first.cohort)
    assert_frame_equal(second.predictions, first.predictions)
