"""What the report tells a reviewer, checked against the run's own predictions."""

import csv
import re
from datetime import datetime

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import forechart
from forechart.codes.icd import describe_with_fallback
from forechart.models.note_wording import is_filler
from forechart.report.fairness import without_gaps
from forechart.results.assess import AssessmentSettings
from forechart.results.fairness import assess_fairness
from support import hour, shown_table
from ward import ward_of


def answer(run, question):
    return (
        pl.read_csv(run.path / "tables/summary.csv").filter(pl.col("Question").str.contains(question))["Answer"].item()
    )


def flagged(run, model):
    threshold = run.model(model).card.calibration.threshold
    rows = run.predictions.filter(pl.col("split") != "tuning", model=model).drop_nulls("score")
    return rows.with_columns(flag=pl.col("probability") >= threshold)


def subjects_of(run):
    return pl.read_csv(forechart.load_study(run.path / "study.toml").data.path / "subjects.csv", infer_schema=False)


def test_the_best_model_is_chosen_in_tuning_and_set_against_the_runner_up(forecast_run):
    aurocs = forecast_run.metrics.filter(pl.col("model") != "label_frequency", metric="micro_auroc", subgroup="all")
    ranked = aurocs.filter(split="tuning").group_by("model", maintain_order=True).agg(pl.col("value").mean())
    best, second = ranked.sort("value", descending=True, maintain_order=True)["model"][:2]
    held_out = dict(aurocs.filter(split="held_out", cutoff="2d")["model", "value"].rows())
    text = answer(forecast_run, "best").replace("\u2212", "-")
    found = re.search(rf"It ([\w ]+) the runner-up, {second} \(difference (\S+), interval (\S+) to (\S+)\)", text)
    difference, low, high = map(float, found.groups()[1:])
    assert text.startswith(f"{best} did best in the tuning split.")
    assert difference == pytest.approx(held_out[best] - held_out[second], abs=6e-4) and low <= difference <= high
    assert (found[1] == "cannot be told apart from") == (low <= 0 <= high)
    assert all(model in text for model in ranked["model"])
    assert text in forecast_run._repr_html_().replace("\u2212", "-")


def test_false_alarms_are_per_1000_visits_at_realistic_prevalences(screening_run):
    rows = flagged(screening_run, screening_run.best).filter(split="held_out")
    false_alarm_rate = rows.filter(~pl.col("outcome"))["flag"].mean()
    table = pl.read_csv(screening_run.path / "tables/alarms_per_1000.csv").filter(model=screening_run.best)
    assert table["prevalence"].to_list() == [0.01, 0.05, 0.1]
    expected = [false_alarm_rate * without for without in (990, 950, 900)]
    assert table["false_alarms_per_1000"].to_list() == pytest.approx(expected, abs=1)
    sentence = f"Per 1,000 visits, {screening_run.best} would raise {table['false_alarms_per_1000'][1]} false alarms"
    assert sentence in answer(screening_run, "false alarms")


def test_with_several_labels_they_are_wrong_labels_per_1000_stays(forecast_run):
    table = pl.read_csv(forecast_run.path / "tables/alarms_per_1000.csv")
    assert table.height
    for cutoff, model, shown in table.select("cutoff", "model", "false_alarms_per_1000").rows():
        rows = flagged(forecast_run, model).filter(cutoff=cutoff)
        wrong = rows.filter("flag", ~pl.col("outcome")).height
        assert shown == pytest.approx(1000 * wrong / rows["stay_id"].n_unique(), rel=0.05)


def test_groups_are_judged_on_all_test_cohorts_or_named(screening_run):
    rows = flagged(screening_run, "fusion").join(subjects_of(screening_run), on="subject_id")
    table = pl.read_csv(screening_run.path / "tables/fairness_fusion.csv").filter(characteristic="race")
    for (race,), own in rows.group_by(pl.col("race").str.to_lowercase()):
        if own.filter("outcome").n_unique("subject_id") <= 10:
            assert race not in table["group"] and f"“{race}”" in answer(screening_run, "less well").split("judge:")[1]
            continue
        shown = table.filter(group=race).row(0, named=True)
        assert shown["auroc"] == pytest.approx(roc_auc_score(own["outcome"], own["score"]), abs=0.006)
        for metric, outcome in (("sensitivity", True), ("false_alarm_rate", False)):
            rate, ends = (
                own.filter(outcome=outcome)["flag"].mean(),
                re.findall(r"\d\.\d+", shown[f"{metric}_reason"] or ""),
            )
            assert float(ends[0]) <= rate <= float(ends[1]) if ends else shown[metric] == pytest.approx(rate, abs=0.006)
    alone = pl.read_csv(screening_run.path / "tables/subgroups.csv").filter(split="held_out")["subgroup"]
    assert any(f"race: {race}" not in alone for race in table["group"])


@pytest.mark.quick
def test_a_group_that_is_served_worse_is_found_and_nobody_counts_twice():
    number = pl.int_range(400, eager=True)
    is_missed = (number % 4 == 0) & (number < 160)
    score = ((number % 2 == 0) & ~is_missed).cast(pl.Float64)
    rows = pl.DataFrame({"subject_id": number.cast(pl.String), "outcome": number % 2 == 0, "score": score})
    rows = rows.with_columns(
        (number < 160).cast(pl.String).alias("by is_young"),
        *(pl.lit(name).alias(name) for name in ("model", "cutoff", "label", "stay_id", "prediction_time")),
        probability="score",
        split=pl.lit("held_out"),
    )
    twice = pl.concat([rows, rows.tail(100).with_columns(split=pl.lit("later"))])
    settings = AssessmentSettings(200, thresholds={"model": 0.5}, subgroups=["is_young"])
    found = assess_fairness(twice.lazy(), settings, ["model"], ["held_out", "later"], "cutoff")
    assert found.filter(metric="sensitivity")["value"].to_list() == [0.8, 1, 0.5]
    worse = found.filter("is_worse").select("subgroup", "metric").rows()
    assert worse == [("is_young: true", "auroc"), ("is_young: true", "sensitivity")]


@pytest.mark.quick
def test_a_characteristic_with_one_judged_group_is_not_called_fair():
    groups = {"characteristic": [None, "sex", "age", "age"], "group": [None, "female", "30-44", "45-59"]}
    rows = pl.DataFrame(groups | {"metric": "auroc", "value": [0.6, 0.7, 0.58, 0.62]})
    assert without_gaps(rows.head(2), ["auroc"]) == "No group can be compared with another."
    assert re.fullmatch(r"Among the groups by age that .* the AUROC is 0.58 to 0.62\.", without_gaps(rows, ["auroc"]))


def test_every_model_has_a_table_of_labels(forecast_run):
    side_by_side = pl.read_csv(forecast_run.path / "tables/labels_by_model.csv").row(0, named=True)
    for model in ("mihst", "notes_only", "haim", "ensemble"):
        name = "by_label" if model == forecast_run.best else f"by_label_{model}"
        row = pl.read_csv(forecast_run.path / f"tables/{name}.csv").row(0, named=True)
        for cutoff in ("5d", "2d"):
            own = forecast_run.predictions.filter(model=model, split="held_out", cutoff=cutoff, label=row["Label"])
            assert row[f"{cutoff} AUROC"] == pytest.approx(roc_auc_score(own["outcome"], own["score"]), abs=0.006)
        assert side_by_side[model] == row["2d AUROC"]


def test_small_cohorts_share_one_warning(screening_run):
    (warning,) = re.findall(r"figures are rough[^<]*", screening_run.report.read_text())
    assert "held-out split" in warning and "later year cohort" in warning


def test_it_says_who_was_included(screening_run):
    steps = " ".join(shown_table(screening_run.path / "tables/flow_development.csv")["Step"])
    assert "not reported in 2017 to 2019 or 2021 to 2022" in steps and "not at the site north" in steps
    later = shown_table(screening_run.path / "tables/flow_never_enrolled.csv").filter(Of="Controls")["Step"]
    assert later.to_list().count("excluded: in an earlier cohort") == 1
    assert "Excluded: not at the site north" in screening_run.figure("flow_development_controls").svg
    assert "recorded as female and aged 18 or over" in screening_run.report.read_text()
    shown = shown_table(screening_run.path / "tables/coverage.csv").filter(Split="other_site").row(0, named=True)
    first = screening_run.predictions.filter(split="other_site").group_by("subject_id").agg(pl.min("prediction_time"))
    people = first.join(subjects_of(screening_run), on="subject_id")
    ages = (people["prediction_time"] - people["birth_date"].str.to_datetime()).dt.total_days() / 365.25
    assert (shown["Sites"], shown["Last year"]) == ("south", "2023")
    assert int(shown["Age, median"]) == pytest.approx(ages.median(), abs=1.5)


def test_a_model_of_note_vectors_is_explained_in_words(ward_run):
    terms = pl.read_csv(ward_run.path / "tables/terms.csv").filter(Model="vectors").row(0, named=True)
    assert re.search("kidney|septic|shock|acute|injury", terms["Raise the score"])
    assert re.search("stable|pain", terms["Lower the score"])
    strongest = ward_run.figure("shap_vectors").data["feature"][0]
    assert re.fullmatch("Progress notes, with words such as “.*(kidney|septic|shock|acute|injury).*”", strongest)


def test_a_term_that_says_nothing_by_itself_is_shown_with_its_company(screening_run):
    features = screening_run.figure("shap_fusion").data["feature"]
    fillers = [name for name in features if name.startswith("Term: ") and is_filler(name[6:].partition(" (")[0])]
    assert fillers and all("(often with “" in name for name in fillers)
    assert not features.str.contains("text pattern").any()
    terms = pl.read_csv(screening_run.path / "tables/terms.csv").filter(Model="fusion")["Raise the score"].item()
    assert not any(map(is_filler, re.split(", | / ", terms)))


def test_a_cutoff_has_one_name_and_one_order(forecast_run):
    order = ["2d", "5d", "13d", "before_summary", "end"]
    for name in ("table_1", "table_2", "results", "by_label", "micro_auroc", "cutoffs"):
        found = re.findall(rf"\b({'|'.join(order)})\b", (forecast_run.path / f"tables/{name}.csv").read_text())
        assert len(set(found)) >= 4 and found == sorted(found, key=order.index)
    assert not re.search(r"0.\d+ days|Last day", forecast_run.report.read_text())


@pytest.mark.quick
def test_an_evaluation_orders_its_cutoffs_names_small_groups_and_counts_false_alarms(tmp_path):
    number = pl.int_range(200, eager=True)
    rows = pl.DataFrame({"subject_id": number, "outcome": number % 2 == 0, "probability": 0.9 - 0.8 * (number % 4 > 1)})
    rows = rows.with_columns(plan=pl.when(number < 16).then(pl.lit("charity")).otherwise(pl.lit("public")))
    rows = pl.concat(rows.with_columns(cutoff=pl.lit(cutoff)) for cutoff in ("1d", "end", "6h"))
    forechart.evaluate(rows, threshold=0.5, subgroups=["plan"], resamples=20, out=tmp_path)
    assert pl.read_csv(tmp_path / "tables/results.csv")["cutoff"].to_list() == ["6h", "1d", "end"]
    assert "<li>plan: charity (6h)</li>" in (tmp_path / "report.html").read_text()
    assert pl.read_csv(tmp_path / "tables/alarms_per_1000.csv")["False alarms"].item() == 250


@pytest.mark.quick
def test_a_heading_keeps_the_capitals_of_the_users_own_name(tmp_path):
    number = pl.int_range(200, eager=True)
    rows = pl.DataFrame({"subject_id": number, "outcome": number % 2 == 0, "probability": number / 200})
    forechart.evaluate(rows.with_columns(ICU=pl.Series(["a", "b"]).gather(number // 100)), by="ICU", out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert ">ICU<" in page and "Icu" not in page


@pytest.mark.quick
def test_a_category_has_its_own_title():
    assert describe_with_fallback(["ICD10CM/E11"], {}) == {"ICD10CM/E11": "Type 2 diabetes mellitus"}


def test_csv_files_have_named_columns_and_plain_numbers(screening_run, forecast_run):
    formatted = re.compile(r"[\u2212+]?\d[\d,.]* ?[(±%].*|\d+,\d{3}|\u2212[\d.]+|(about |between |≤)\d.*")
    for path in [*screening_run.path.glob("tables/*.csv"), *forecast_run.path.glob("tables/*.csv")]:
        header, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines(keepends=True))
        assert all(header) and len(set(header)) == len(header), path.name
        cells = [cell for row in rows for name, cell in zip(header, row, strict=True) if not name.endswith("_reason")]
        assert not [cell for cell in cells if formatted.fullmatch(cell)], path.name


def test_an_outcome_goes_by_its_name_and_folds_choose_no_best_model(tmp_path, without_figures):
    ward = ward_of(150)
    task = {"kind": "outcome", "outcome": {"code": "LAB/lac", "above": 2.5}, "at": "6h"}
    linear = {"family": "haim", "learner": "logistic", "inputs": "events", "search": "none"}
    models = {"one": linear, "two": linear}
    study = {"data": ward, "task": task, "models": models, "split": {"folds": 2}, "evaluation": {"resamples": 20}}
    run = forechart.run(study, tmp_path)
    assert "<h1>Prediction of Lactate above 2.5 during the stay</h1>" in run.report.read_text()
    assert "LAB/lac" not in run.model("one").description.title
    assert answer(run, "best").startswith("Cross-validation leaves no separate data to choose a model on")
    assert "cannot be told apart from two" in answer(run, "best")


def test_a_study_of_falls_does_not_speak_of_abuse(tmp_path, without_figures):
    (tmp_path / "falls.toml").write_text(
        'name = "a fall"\n[case_codes]\nICD10CM = ["W19"]\n[notes]\ndisclosures = ["fell"]'
    )
    people = pl.DataFrame({"subject_id": [f"s{n}" for n in range(120)], "start": hour(1), "end": hour(2)})
    falls = people.head(40).select("subject_id", time=hour(900), code_system=pl.lit("ICD10CM"), code=pl.lit("W19"))
    notes = people.select("subject_id", time="start", note_type=pl.lit("Clinic"), text=pl.lit("Walks well."))
    data = {
        "subjects": people.select("subject_id", birth_date=datetime(1940, 1, 1)),
        "stays": people.with_columns(stay_id="subject_id"),
        "events": falls,
        "notes": pl.concat([notes, notes.head(40).with_columns(time=hour(900), text=pl.lit("She fell at home."))]),
    }
    task = {"kind": "screening", "condition": str(tmp_path / "falls.toml"), "controls_per_case": 2, "follow_up": "all"}
    models = {"linear": {"family": "haim", "learner": "logistic", "inputs": "notes", "text": "terms", "search": "none"}}
    run = forechart.run(
        {"data": data, "task": task, "models": models, "evaluation": {"resamples": 0}}, tmp_path / "run"
    )
    for page in (run.report, forechart.review(run.path, tmp_path / "review.html")):
        assert "a fall" in page.read_text()
        assert not re.findall("disclos|abuse|violen|partner|supportive conversation", page.read_text(), re.IGNORECASE)
