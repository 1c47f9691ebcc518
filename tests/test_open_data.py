"""Real records. These tests run wherever FORECHART_DATA is set."""

import re
from functools import cache

import meds
import polars as pl
import pytest
from pyarrow import parquet

import forechart
from forechart.reading import Conventions
from forechart.tasks.moments import cutoff_moments
from forechart.tasks.screening.rules import ScreeningRules
from forechart.tasks.screening.settings import ScreeningSettings
from forechart.timeline import billing, visibility
from forechart.timeline.schema import IS_BILLING
from oracles import assert_metrics_match_scikit_learn
from patients import cohort_of
from support import REPOSITORY, command, read

FORMATS = {
    "mimic-iii-demo": "mimic3",
    "mimic-iv-demo": "mimic4",
    "mimic-iv-demo-meds": "meds",
    "mimic-iv-demo-fhir": "fhir",
}
ZONE = "America/New_York"


@cache
def timeline_of(open_data, name):
    return read(open_data / name, FORMATS[name], timezone=ZONE)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        (
            "mimic-iii-demo",
            {
                "patients": 100,
                "admissions": 129,
                "labevents": 76_074,
                "diagnoses_icd": 1761,
                "procedures_icd": 506,
            },
        ),
        (
            "mimic-iv-demo",
            {"patients": 100, "admissions": 275, "labevents": 107_727, "diagnoses_icd": 4506, "edstays": 222},
        ),
    ],
)
def test_every_published_row_is_kept(open_data, name, counts):
    tables = timeline_of(open_data, name).ledger.tables
    assert {table: tables[table].kept for table in counts} == counts


def test_mimic4_is_the_same_as_csv_meds_and_fhir(open_data):
    def admissions(name):
        timeline = timeline_of(open_data, name)
        stays = timeline.stays.filter(stay_type="inpatient")
        diagnoses = timeline.select(pl.col("code").str.contains(r"^ICD\d+CM/")).join(
            stays, on=["subject_id", "stay_id"]
        )
        return stays.height, diagnoses.select("start", "end", "code").sort(pl.all()).rows()

    stays, diagnoses = admissions("mimic-iv-demo")
    assert (stays, len(diagnoses)) == (275, 4506)
    assert admissions("mimic-iv-demo-meds") == admissions("mimic-iv-demo-fhir") == (stays, diagnoses)
    assert timeline_of(open_data, "mimic-iv-demo-meds").ledger.tables["data"].read == 916_166


def test_mimic4_has_the_same_deaths_and_icu_stays_as_csv_meds_and_fhir(open_data):
    csv, as_meds, fhir = (timeline_of(open_data, f"mimic-iv-demo{form}") for form in ("", "-meds", "-fhir"))
    assert (csv.deaths.height, csv.deaths["stay_id"].count(), csv.icu_stays["stay_id"].count()) == (31, 15, 140)
    assert csv.deaths.equals(as_meds.deaths)
    assert csv.icu_stays.equals(as_meds.icu_stays)

    def without_ids(timeline):  # FHIR has ids of its own, and only the date of a death
        deaths = timeline.deaths.select(pl.col("latest").dt.date(), pl.col("stay_id").is_null())
        return sorted(deaths.rows()), sorted(timeline.icu_stays.drop_nulls().select("start", "end").rows())

    assert without_ids(fhir) == without_ids(csv)
    assert csv.coverage.death_follow_up == as_meds.coverage.death_follow_up == fhir.coverage.death_follow_up


def test_mimic4s_cultures_take_about_as_long_in_fhir_as_they_truly_did(open_data):
    stored = pl.read_csv(
        open_data / "mimic-iv-demo/hosp/microbiologyevents.csv.gz", try_parse_dates=True, infer_schema_length=None
    )
    truth = stored.group_by("micro_specimen_id", "test_itemid").agg(
        time=pl.col("charttime").min(), stored=pl.col("storetime").max()
    )
    cultures = timeline_of(open_data, "mimic-iv-demo-fhir").select(pl.col("code").str.contains("MICROBIOLOGY"))
    assert cultures.height == truth.height == 1893
    paired = cultures.with_columns(test_itemid=pl.col("code").str.extract(r"(\d+)$").cast(pl.Int64)).join(
        truth, on=["time", "test_itemid"]
    )
    assert paired.height > 1600
    assert (paired["known_at"] < paired["stored"]).mean() < 0.1


def test_mimic4s_results_that_are_only_comments_are_read(open_data):
    timeline = timeline_of(open_data, "mimic-iv-demo")
    nitrite = timeline.select(pl.col("code") == "LAB/51487")["text_value"]
    assert set(nitrite) == {"NEG", "POS"}
    assert timeline.ledger.tables["labevents"].remarks["results have no value"] == 422  # nearly all are "___"


def own_codes_seen(timeline):
    """Billing codes of a stay, or of the emergency visit before it, that any of its cutoffs sees."""
    stays = timeline.stays.filter(stay_type="inpatient").with_columns(clock="start")
    visits = timeline.stays.select("stay_id", admission=pl.coalesce("admission_id", "stay_id"))
    seen = 0
    for charts in timeline.charts(cutoff_moments(stays, ["2d", "before_summary", "end"]), IS_BILLING):
        admissions = charts.events.join(visits, on="stay_id", how="left", maintain_order="left")["admission"]
        seen += sum(
            (admissions[first:stop] == stay).sum()
            for stay, first, stop in charts.moments.select("stay_id", "first", "stop").iter_rows()
        )
    return seen


@pytest.mark.parametrize("name", FORMATS)
def test_no_stays_own_billing_codes_reach_its_inputs(open_data, name):
    timeline = timeline_of(open_data, name)
    assert own_codes_seen(timeline) == 0
    # Nor would they if a moment did not name its stay.
    codes = timeline.select(IS_BILLING).join(timeline.stays, on=["subject_id", "stay_id"])
    assert codes.height > 2000
    assert (codes["known_at"] > codes["closed_at"]).all()


def test_billing_codes_released_at_discharge_would_be_caught(open_data, monkeypatch):
    monkeypatch.setattr(billing, "INSTANT", billing.INSTANT * 0)
    monkeypatch.setattr(visibility, "_hidden_from_named_stay", lambda: pl.lit(False))
    assert own_codes_seen(read(open_data / "mimic-iii-demo", "mimic3")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", list(FORMATS)[:3])
def test_the_examples_train_and_evaluate_both_families(open_data, name, tmp_path):
    text = (REPOSITORY / "examples" / f"{name}.toml").read_text().replace("../data", open_data.as_posix())
    text = text.replace("top_codes = 10", "top_codes = 3").replace('family = "mihst"', 'family = "mihst"\nepochs = 1')
    (tmp_path / "study.toml").write_text(
        text.replace('family = "haim"', 'family = "haim"\nsearch = { n_estimators = 10 }')
    )
    code, printed = command("run", tmp_path / "study.toml", "--out", tmp_path / "run")
    assert code == 0, printed
    run = forechart.Run(tmp_path / "run")
    assert set(run.metrics["model"]) == {"mihst", "haim", "label_frequency"}
    assert_metrics_match_scikit_learn(run.predictions, run.metrics)


@pytest.mark.parametrize("name", [*FORMATS, "synthea", "eunomia"])
def test_every_dataset_exports_as_valid_meds(request, open_data, name, tmp_path):
    path = open_data / name if name in FORMATS else request.getfixturevalue(name)
    study = {
        "data": {
            "format": FORMATS.get(name, "fhir" if name == "synthea" else "omop"),
            "path": path,
            "timezone": ZONE,
        }
    }
    if name not in FORMATS:
        assert forechart.check(study).problem is None
    forechart.export(study, tmp_path)
    (shard, *_) = sorted((tmp_path / "data").iterdir())
    meds.DataSchema.validate(parquet.read_table(shard))
    meds.CodeMetadataSchema.validate(parquet.read_table(tmp_path / "metadata" / "codes.parquet"))
    events = pl.read_parquet(shard)
    assert events.height > 5000
    assert events.equals(events.sort("subject_id", "time", maintain_order=True))


def test_syntheas_ipv_conditions_and_sentences_are_all_removed(synthea):
    timeline = read(synthea, "fhir", timezone=ZONE)
    prepared = ScreeningRules.from_settings(ScreeningSettings(kind="screening"), Conventions()).apply(timeline, None)

    def give_aways(chart):
        events = chart.select()
        text = " ".join(events["text_value"].drop_nulls()).lower()
        return (
            (events["code"] == "SNOMED/706893006").sum(),
            (events["code"] == "SNOMED/866148006").sum(),
            len(re.findall("intimate|victim|domestic|violence", text)),
        )

    assert give_aways(timeline)[:2] == (22, 32)
    assert give_aways(timeline)[2] > 100
    assert give_aways(prepared) == (0, 0, 0)
    assert prepared.select(pl.col("kind") == "note").height == 1215


@pytest.mark.parametrize(
    ("task", "moments", "positives"),
    [
        ({"outcome": "death", "at": ["24h", "48h"]}, 465, 27),
        ({"outcome": "readmission"}, 257, 50),
        ({"outcome": "long_stay"}, 245, 91),
        ({"outcome": {"code": "LAB/50912", "above": 1.5}, "every": "6h", "within": "48h"}, 4772, 68),
    ],
)
def test_outcomes_in_the_mimic_iv_demo(open_data, task, moments, positives):
    cohort = cohort_of(timeline_of(open_data, "mimic-iv-demo"), {"kind": "outcome", **task})
    assert (cohort.moments.height, cohort.outcome().sum()) == (moments, positives)


@pytest.mark.parametrize("name", ["mimic-iv-demo-meds", "mimic-iv-demo"])
def test_icu_death_gives_the_published_label_table(open_data, name):
    task = {"kind": "outcome", "outcome": "death", "stay_types": "icu", "at": "24h", "gap": "24h"}
    cohort = cohort_of(timeline_of(open_data, name), task)
    found = cohort.moments.select(pl.col("subject_id").cast(int), "prediction_time", died=cohort.outcome() == 1)
    published = pl.read_parquet(open_data / "mimic-iv-demo-meds/tasks/ICU Mortality first 24h.parquet")
    assert sorted(found.rows()) == sorted(published.select("subject_id", "prediction_time", "boolean_value").rows())
    assert (found.height, found["died"].sum()) == (74, 9)
