from datetime import datetime

import polars as pl
import pytest

import forechart
from forechart.reading import Conventions
from forechart.synthetic.community import simulate_community
from forechart.tasks.context import CohortContext
from forechart.tasks.redaction.rules import Redaction
from forechart.tasks.screening.disclosure import index_dates, read_enrolments, visit_moments
from forechart.tasks.screening.settings import ScreeningSettings
from forechart.tasks.screening.signs import recorded_signs
from forechart.timeline.schema import years_between
from support import INSTANT, diagnosis, event, hour, read, stay, timeline_of

IPV = Redaction.of_condition("ipv").detector


@pytest.mark.parametrize(
    ("sign", "expected"),
    [
        (diagnosis("ICD10CM/T74.11XA", None, stay="ward"), hour(24)),
        (event("LOINC/95614-4", 100, 11, known=300), hour(24)),
        (event("LOINC/76500-8", 500, text="Yes"), hour(480)),
        (event("HITS_SCORE", 500, 11), hour(480)),
        (event("LOINC/95614-4", 100, 10), None),
        (diagnosis("ICD10CM/Z69.12", 100), None),
    ],
    ids=[
        "a billed code",
        "a positive screen",
        "a worded answer",
        "a screen under its own name",
        "a negative screen",
        "a perpetrator's code",
    ],
)
def test_follow_up_stops_before_the_episode_that_holds_the_first_sign(sign, expected):
    timeline = timeline_of(
        [sign], [stay("before", 1, 2, "outpatient"), stay("ed", 46, 50, "emergency"), stay("ward", 52, 200)]
    )
    assert index_dates(recorded_signs(timeline, IPV), timeline.stays)["index_date"].to_list() == (
        [expected] if expected else []
    )


def test_a_case_whose_id_lost_its_zeros_cannot_become_a_control(tmp_path):
    (tmp_path / "cases.csv").write_text("subject_id,report_date\n7,2021-03-14\n99,2021-03-15\n")
    task = ScreeningSettings(kind="screening", cases=tmp_path / "cases.csv")

    def enrolled_among(*subjects):
        timeline = timeline_of([event("pulse", 9, 70, subject=subject) for subject in subjects])
        return read_enrolments(task, "development", CohortContext(None, timeline, timeline, Conventions()))

    assert enrolled_among("7", "007").height == 2
    with pytest.raises(forechart.InputError, match=r"1 ids differ.*leading zeros"):
        enrolled_among("007", "008")


def test_a_moment_for_each_day_of_care():
    timeline = timeline_of(
        [event("pulse", 9, 70), diagnosis("ICD10CM/I10", 30, stay="a")], [stay("a", 10, 11, "outpatient")]
    )
    assert visit_moments(timeline, "day_end")["prediction_time"].to_list() == [hour(24) - INSTANT]
    assert visit_moments(timeline, "arrival")["prediction_time"].to_list() == [hour(10)]


def test_matched_sets_keep_the_rules(screening_study, screening_run):
    timeline = read(screening_study.data.path)
    cohort = screening_run.cohort.join(timeline.subjects, on="subject_id").with_columns(
        age=years_between(pl.col("birth_date"), pl.col("index_date"))
    )
    sets = cohort.group_by("matched_set").agg(
        pl.col("is_case").sum(),
        bands=(pl.col("age") // 5).n_unique(),
        dates=pl.col("index_date").n_unique(),
        size=pl.len(),
    )
    assert sets.select("is_case", "bands", "dates").unique().rows() == [(1, 1, 1)]
    assert sets["size"].max() == 4
    assert set(cohort["split"]) == {
        "train",
        "tuning",
        "held_out",
        "later_year",
        "other_site",
        "never_enrolled",
    }
    assert set(cohort["sex"]) == {"female"}
    assert set(cohort.filter(split="other_site")["site"]) == {"south"}
    assert cohort.filter(~pl.col("is_case")).join(recorded_signs(timeline, IPV), on="subject_id").is_empty()

    enrolled = pl.read_csv(screening_study.task.cases, schema={"subject_id": pl.String, "report_date": pl.Date})
    years = (
        cohort.join(enrolled, on="subject_id").group_by("split").agg(pl.col("report_date").dt.year().unique().sort())
    )
    assert dict(years.iter_rows())["train"] == [2017, 2018, 2019, 2021, 2022]
    assert "never_enrolled" not in years["split"]

    scored = screening_run.predictions.join(cohort, on="subject_id")
    assert (scored["prediction_time"] < scored["index_date"]).all()
    assert set(scored["subject_id"]) == set(cohort.filter(pl.col("split") != "train")["subject_id"])


def held_out_auroc(folder, out, encoder, **task):
    study = {
        "data": {"format": "tables", "path": folder},
        "task": {
            "kind": "screening",
            "cases": folder / "enrolments_north.csv",
            "controls_per_case": 4,
            **task,
        },
        "split": {"held_out": 0.5},
        "evaluation": {"resamples": 300},
        "models": {"fusion": {"family": "haim", "encoder": encoder, "note_dimensions": 8}},
    }
    run = forechart.run(study, out)
    return run.metrics.filter(model="fusion", split="held_out", subgroup="all", metric="auroc").row(0, named=True), run


def test_give_aways_alone_are_worth_nothing_by_default(encoder, tmp_path):
    simulate_community(tmp_path / "data", patients=2500, seed=3, signal=0)
    default, run = held_out_auroc(tmp_path / "data", tmp_path / "run", encoder)
    assert default["low"] < 0.5 and default["value"] > 0.4  # below chance is noise, and only above it is a leak
    assert not any("leak" in warning for warning in run.warnings)

    # The world does hold give-aways: with the note rules off, they are found and the audit names one.
    (tmp_path / "bare.toml").write_text('name = "unredacted"\n[case_codes]\nICD10CM = ["T74", "Y07"]')
    unguarded, run = held_out_auroc(
        tmp_path / "data", tmp_path / "run", encoder, condition=str(tmp_path / "bare.toml"), follow_up="all"
    )
    assert unguarded["low"] > 0.8
    assert any("Possible leak" in warning for warning in run.warnings)
    assert any("the paper's design" in warning for warning in run.warnings)


def test_real_signal_is_found(screening_run):
    aurocs = screening_run.metrics.filter(model="fusion", subgroup="all", metric="auroc").filter(
        pl.col("split") != "tuning"
    )
    assert aurocs["value"].mean() > 0.65
    assert aurocs["low"].max() > 0.5


def test_a_model_abstains_outside_its_population(screening_run):
    born = {
        "woman": (1980, "female"),
        "girl": (2010, "female"),
        "man": (1980, "male"),
        "unknown": (1980, None),
    }
    subjects = [
        {"subject_id": name, "birth_date": datetime(year, 1, 1), "sex": sex} for name, (year, sex) in born.items()
    ]
    moments = pl.DataFrame({"subject_id": list(born), "prediction_time": hour(0)})
    predictions = screening_run.model("tabular").predict(timeline_of(subjects=subjects), moments)
    assert predictions["score"].is_not_null().to_list() == [True, False, False, False]


def test_the_papers_pool_and_scoring_on_arrival(screening_study):
    task = screening_study.task.model_copy(update={"candidates_per_case": 4, "moment": "arrival", "validation": {}})
    flow = forechart.check(screening_study.model_copy(update={"task": task})).flow
    cases, controls = flow.group_by("unit", maintain_order=True).last()["remaining"]
    assert 50 < cases < controls <= 3 * cases


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_column_of_the_subjects_is_matched_on_and_its_rare_values_stay_private(tmp_path):
    simulate_community(tmp_path / "data", patients=1500, seed=3)
    subjects = pl.read_csv(tmp_path / "data/subjects.csv", infer_schema=False)
    enrolled = pl.read_csv(tmp_path / "data/enrolments_north.csv", infer_schema=False)["subject_id"]
    is_case, number = pl.col("subject_id").is_in(enrolled.implode()), pl.int_range(pl.len())
    usual = pl.when(number % 10 < pl.when(is_case).then(7).otherwise(3)).then(pl.lit("public")).otherwise(pl.lit("own"))
    insurance = pl.when(is_case & (is_case.cum_sum() <= 5)).then(pl.lit("senate plan")).otherwise(usual)
    subjects.with_columns(Insurance=insurance).write_csv(tmp_path / "data/subjects.csv")
    task = {"kind": "screening", "cases": tmp_path / "data/enrolments_north.csv", "controls_per_case": 2}
    study = {
        "data": {"format": "tables", "path": tmp_path / "data"},
        "task": task | {"match_on": ["insurance"]},
        "evaluation": {"resamples": 0, "subgroups": ["Insurance"]},
        "models": {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"], "search": "none"}},
    }
    run = forechart.run(study, tmp_path / "run")
    people = run.cohort.join(subjects.with_columns(public=insurance == "public"), on="subject_id")
    rates = dict(people.group_by("is_case").agg(pl.col("public").mean()).rows())
    assert rates[False] == pytest.approx(rates[True], abs=0.1)
    assert "Insurance" in (run.path / "tables/balance_development.csv").read_text()
    assert "see balance" in (run.path / "tables/characteristics.csv").read_text().partition("Insurance")[2]
    assert not [path for path in (run.report, *run.path.glob("tables/*")) if "senate" in path.read_text()]
