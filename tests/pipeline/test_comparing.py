"""`evaluate` on several runs' and tools' predictions."""

import shutil
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import forechart
from forechart.cli.comparisons import comparisons

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")]


def predictions(noise=1.0, seed=0, subjects=200):
    outcome = np.arange(subjects) % 3 == 0
    score = 1 / (1 + np.exp(1 - outcome - noise * np.random.default_rng(seed).normal(size=subjects)))
    table = {"subject_id": range(subjects), "prediction_time": datetime(2024, 1, 1, 9), "score": score}
    return pl.DataFrame(table | {"outcome": outcome})


def auroc(rows):
    return roc_auc_score(rows["outcome"], rows["score"])


def evaluate(inputs, **options):
    return forechart.evaluate(inputs, **{"resamples": 20} | options)


def figure(metrics, metric, **keys):
    return metrics.filter(metric=metric, **keys).row(0, named=True)


def test_a_difference_is_of_the_moments_that_both_held_out(tmp_path):
    number = pl.col("subject_id")
    new = predictions(0.5).with_columns(split=pl.when(number < 40).then(pl.lit("tuning")).otherwise(pl.lit("held_out")))
    old = predictions(2, 1).with_columns(split=pl.when(number < 80).then(pl.lit("tuning")).otherwise(pl.lit("test")))
    metrics = evaluate({"new": new, "old": old.head(180)}, out=tmp_path)
    (difference,) = metrics.filter(metric="auroc_difference", model="new").to_dicts()
    assert difference["value"] == pytest.approx(auroc(new[80:180]) - auroc(old[80:180]))
    assert difference["low"] < difference["value"] < difference["high"] and difference["subjects"] == 100
    assert figure(metrics, "auroc", model="new", split="held_out")["value"] == pytest.approx(auroc(new[40:]))
    assert metrics.filter(metric="predictions_not_shared").select("model", "value").rows() == [("new", 60)]

    (shown,) = pl.read_csv(tmp_path / "tables/differences.csv").to_dicts()
    assert (shown["subjects"], shown["auroc"]) == (100, round(difference["value"], 3))
    results = pl.read_csv(tmp_path / "tables/results.csv")
    assert results.select("model", "subjects", "positives").rows() == [("new", 160, 53), ("old", 100, 33)]


def test_a_few_shared_subjects_are_not_counted_in_the_report(tmp_path):
    evaluate({"a": predictions().head(106), "b": predictions(2).tail(100)}, out=tmp_path)
    assert pl.read_csv(tmp_path / "tables/differences.csv")["auroc_reason"].to_list() == ["withheld"]
    assert pl.read_csv(tmp_path / "tables/results.csv")["subjects_reason"].str.starts_with("about").all()


def test_a_tool_needs_only_its_subjects_and_scores_beside_a_meds_file():
    ours, theirs = predictions(), predictions(2, 1)
    meds = ours.rename({"score": "predicted_boolean_probability", "outcome": "boolean_value"})
    metrics = evaluate({"ours": meds, "rule": theirs.select("subject_id", "score")})
    assert figure(metrics, "auroc_difference", model="ours")["value"] == pytest.approx(auroc(ours) - auroc(theirs))


def test_two_names_for_one_label_pair_up_unless_the_outcomes_differ():
    one, other = predictions().with_columns(label=pl.lit("death")), predictions(2).with_columns(label=pl.lit("died"))
    assert "auroc_difference" in evaluate({"a": one, "b": other})["metric"]
    changed = other.with_columns(outcome=pl.col("outcome") | pl.col("subject_id").is_in([4, 5]))
    with pytest.raises(forechart.InputError, match=r"different outcomes.* row 5 .* row 5 .*2 rows"):
        evaluate({"a": one, "b": changed})


def test_models_of_different_labels_are_compared_on_those_that_both_have():
    wide = pl.concat(predictions(seed=label, subjects=30).with_columns(label=label) for label in range(8))
    narrow = wide.head(150).with_columns(score=pl.col("score").reverse())
    metrics = evaluate({"wide": wide, "narrow": narrow}).filter(model="wide")
    assert figure(metrics, "micro_auroc_difference")["value"] == pytest.approx(auroc(wide[:150]) - auroc(narrow))
    assert "precision_at_5_difference" in metrics["metric"] and "precision_at_8_difference" not in metrics["metric"]


def test_two_runs_in_one_table_are_not_pooled():
    first, second = (
        predictions().with_columns(split=pl.lit("tuning")),
        predictions(2).with_columns(split=pl.lit("test")),
    )
    with pytest.raises(forechart.InputError, match=r"row 1 .* row 201 .*200 rows"):
        evaluate(pl.concat([first, second]))


def test_two_runs_with_one_model_name_are_not_pooled_even_on_other_subjects(ward_run, tmp_path):
    shutil.copy(ward_run.path / "manifest.json", tmp_path)
    others = ward_run.predictions.with_columns(subject_id="other " + pl.col("subject_id"))
    others.write_parquet(tmp_path / "predictions.parquet")
    with pytest.raises(forechart.InputError, match="both have a model") as caught:
        evaluate([ward_run, tmp_path / "predictions.parquet"], keep="last")
    assert f"old={ward_run.path} new=" in caught.value.fix


@pytest.mark.parametrize("by_column", [False, True])
def test_seeds_have_their_mean_and_deviation(by_column, tmp_path):
    seeds, other = [predictions(seed=seed) for seed in range(3)], predictions(3, 9)
    inputs = dict(zip(["net", "net-seed2", "net-seed3"], seeds, strict=True))
    if by_column:
        inputs = {"net": pl.concat(table.with_columns(seed=seed) for seed, table in enumerate(seeds))}
    metrics = evaluate(inputs | {"rule": other}, out=tmp_path)
    mean, deviation = np.mean([*map(auroc, seeds)]), np.std([*map(auroc, seeds)], ddof=1)
    found = [figure(metrics, f"auroc_{name}", model="net")["value"] for name in ("mean_over_seeds", "sd_over_seeds")]
    assert found == pytest.approx([mean, deviation])
    assert figure(metrics, "auroc_difference", model="net")["value"] == pytest.approx(mean - auroc(other))
    results = pl.read_csv(tmp_path / "tables/results.csv").select("model", "auroc", "auroc_sd").rows()
    assert results == [("net", round(mean, 3), round(deviation, 3)), ("rule", round(auroc(other), 3), None)]
    assert [table.height for table in comparisons(metrics).values()] == [1, 0, 1]


@pytest.mark.parametrize(("subjects", "is_shown"), [(200, True), (100, False)])
def test_folds_have_their_own_figures_unless_they_are_small(subjects, is_shown, tmp_path):
    table = predictions(subjects=subjects).with_columns(fold=pl.col("subject_id") % 4 + 1, split=pl.lit("held_out"))
    metrics, aurocs = evaluate(table, out=tmp_path), [*map(auroc, table.partition_by("fold"))]
    assert figure(metrics, "auroc_sd_over_folds")["value"] == pytest.approx(np.std(aurocs, ddof=1))
    expected = [*np.round([*aurocs, np.mean(aurocs)], 3)] if is_shown else [*[None] * 4, round(np.mean(aurocs), 2)]
    assert pl.read_csv(tmp_path / "tables/folds.csv")["auroc"].to_list() == expected
    assert "4-fold cross-validation" in (tmp_path / "tables/results.tex").read_text()


def test_a_cross_validation_is_judged_by_its_rows_own_flags(ward_run, tmp_path):
    shutil.copytree(ward_run.path / "models/events", tmp_path / "models/events")
    shutil.copy(ward_run.path / "manifest.json", tmp_path)
    rows = ward_run.predictions.filter(model="events", split="held_out")
    rows = rows.with_columns(fold=pl.int_range(pl.len()) % 2, onset_time=datetime(2100, 1, 1))
    rows = rows.with_columns(flag=pl.col("fold") == 1)
    rows.write_parquet(tmp_path / "predictions.parquet")
    metrics, expected = evaluate(tmp_path), rows.filter("outcome")["flag"].mean()
    for metric in ("sensitivity", "found_before_onset"):
        assert figure(metrics, metric, subgroup="all")["value"] == pytest.approx(expected)
    assert figure(metrics, "sensitivity_mean_over_folds")["value"] == 0.5


def test_a_schedules_column_called_split_divides_nothing():
    worklist = predictions().with_columns(unscored_reason=None, split=pl.Series(["am", "pm"] * 100))
    assert evaluate(worklist)["split"].unique().to_list() == ["all"]
    assert "split: am" in evaluate(worklist, by="split")["subgroup"]
    of_a_run = worklist.with_columns(split=pl.Series(["train", "held_out"] * 100))
    assert evaluate(of_a_run)["split"].n_unique() == 2


def test_subgroups_come_from_a_table_of_subjects(tmp_path):
    table = predictions()
    plan = pl.Series(["Ann Lee's plan"] * 6 + ["public"] * 94 + ["private"] * 60)
    subjects = pl.DataFrame({"subject_id": range(160), "plan": plan, "score": range(160)})
    metrics = evaluate(table.rename({"score": "probability"}), subgroups="plan", subjects=subjects, out=tmp_path)
    assert figure(metrics, "auroc", subgroup="plan: private")["value"] == pytest.approx(auroc(table[100:160]))
    shown = pl.read_csv(tmp_path / "tables/subgroups.csv")["subgroup"].to_list()
    assert shown == ["plan: private", "plan: public", "plan: not recorded"]
    assert not any("Ann Lee" in path.read_text() for path in [tmp_path / "report.html", *tmp_path.glob("tables/*")])
    with pytest.raises(forechart.InputError, match="column 'payer'"):
        evaluate(table, subgroups="payer", subjects=subjects)


def coded_stays():
    rng = np.random.default_rng(0)
    stays = pl.DataFrame({"subject_id": range(30), "stay_id": range(30)})
    rows = stays.join(pl.DataFrame({"label": [f"ICD10CM/I50.{n}" for n in range(8)]}), how="cross")
    outcome = (rng.random(rows.height) < 0.3) | (np.arange(rows.height) % 7 == 0)  # each stay has a code
    return rows.with_columns(outcome=outcome, score=(outcome + 3 * rng.random(rows.height)) / 4)


def test_a_label_that_a_shortlist_leaves_out_is_a_miss():
    full = coded_stays()
    is_listed = pl.col("score").rank(descending=True).over("stay_id") <= 2
    short, completed = full.filter(is_listed), full.with_columns(score=pl.col("score") * is_listed)
    recall = (completed.filter("outcome")["score"] >= 0.5).mean()
    billed = full.filter("outcome").select("subject_id", "stay_id", "label")
    for metrics in evaluate({"full": full, "short": short}), evaluate({"short": short}, outcomes=billed):
        assert figure(metrics, "micro_recall", model="short")["value"] == pytest.approx(recall)
        assert figure(metrics, "micro_auroc", model="short")["value"] == pytest.approx(auroc(completed))
    with pytest.warns(forechart.ForechartWarning, match="too high"):
        evaluate(short)


def test_a_model_of_fewer_labels_is_no_shortlist():
    fewer = coded_stays().filter(pl.col("label") < "ICD10CM/I50.6")[1:]
    metrics = evaluate({"full": coded_stays(), "fewer": fewer})
    assert figure(metrics, "micro_auroc", model="fewer")["value"] == pytest.approx(auroc(fewer))


def test_codes_pair_up_without_their_system_and_dot():
    full = coded_stays()
    bare = full.with_columns(pl.col("label").str.replace("ICD10CM/I50.", "i50"))
    metrics = evaluate({"run": full, "tool": bare.drop("outcome")})
    assert figure(metrics, "micro_auroc_difference", model="tool")["value"] == 0
    billed = bare.filter("outcome").select("subject_id", "stay_id", "label")
    metrics = evaluate(full, outcomes=pl.concat([billed, billed.head(1).with_columns(label=pl.lit("E119"))]))
    assert figure(metrics, "micro_auroc")["value"] == pytest.approx(auroc(full))
    assert figure(metrics, "outcomes_without_prediction")["value"] == 1
