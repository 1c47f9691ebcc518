"""`evaluate` on nightly predictions and outcomes that came later."""

import random
import re
from datetime import date, datetime, timedelta

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import forechart
from forechart.report.monitoring import MonitoringPage
from support import command, shown_table

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")]

START = datetime(2024, 1, 1, 9)
WAITS = "its follow-up is not complete"
BEFORE = "the outcome came before the prediction, or on its day with no time"


def day(number):
    return START + timedelta(days=number)


def scores(*rows):
    """Each row is a subject and a day."""
    return pl.DataFrame([{"subject_id": subject, "prediction_time": day(at), "score": 0.5} for subject, at in rows])


def verdicts(predictions, outcomes, **options):
    """Return each prediction's outcome, or the reason that it has none."""
    numbered = predictions.with_row_index("number")
    metrics = forechart.evaluate(numbered, outcomes=pl.DataFrame(outcomes), by="number", resamples=0, **options)
    rows = metrics.filter(pl.col("metric").is_in(["observed", "predictions_without_outcome"]))
    found = {row["subgroup"]: row["reason"] or bool(row["value"]) for row in rows.to_dicts()}
    return [found[f"number: {number}"] for number in numbered["number"]]


def year_of_visits(subjects=1500, seed=0):
    """Return a year's predictions, in which patients recur, and the dates of the outcomes."""
    draw, predictions, outcomes = random.Random(seed), [], []
    for subject in range(subjects):
        risk, days = draw.betavariate(1, 3), sorted(draw.sample(range(366), draw.randint(1, 3)))
        predictions += [(f"p{subject}", day(at), risk, risk > 0.35, draw.choice("AB")) for at in days]
        if draw.random() < risk and (onset := day(draw.choice(days) + draw.randint(-3, 25))).year == 2024:
            outcomes.append((f"p{subject}", onset.date()))
    return (
        pl.DataFrame(predictions, ["subject_id", "prediction_time", "probability", "flag", "clinic"], orient="row"),
        pl.DataFrame(outcomes, ["subject_id", "outcome_date"], orient="row"),
    )


def test_only_an_outcome_in_the_window_after_a_prediction_counts():
    predictions = scores(("a", 0), ("a", 20), ("a", 40), ("a", 41), ("b", 0), ("b", 80), ("c", 85))
    listed = {"subject_id": ["a", "c"], "outcome_date": [day(40).date(), day(100).date()]}
    assert verdicts(predictions, listed, within="30d") == [False, True, BEFORE, BEFORE, False, WAITS, WAITS]
    assert verdicts(predictions, listed, within="30d", until="2024-12-31")[-2:] == [False, True]
    with pytest.raises(forechart.InputError, match="--within"):
        verdicts(predictions, listed)


def test_an_outcome_that_recurs_is_looked_for_again():
    listed = {"subject_id": ["a", "a"], "outcome_date": [day(10).date(), day(50).date()]}
    predictions = scores(("a", 10), ("a", 11), ("a", 30), ("a", 60))
    assert verdicts(predictions, listed, within="30d", until=date(2025, 1, 1), recurring=True) == [
        *(BEFORE, False, True, False)
    ]


def test_a_mistyped_date_in_the_future_does_not_complete_the_follow_up():
    listed = {"subject_id": ["a", "z"], "outcome_date": [day(40).date(), date(2240, 1, 1)]}
    assert verdicts(scores(("a", 0), ("b", 30)), listed, within="30d") == [False, WAITS]


@pytest.mark.parametrize("typos", [[], [400], [400, 800]])
def test_a_mistyped_year_does_not_complete_the_follow_up(typos, tmp_path, monkeypatch):
    days = [*range(3, 41, 4), 45, *typos]
    listed = pl.DataFrame({"subject_id": [f"p{n}" for n in days], "outcome_date": [day(n).date() for n in days]})
    predictions = scores(("p3", 0), ("a", 15), ("b", 16))
    assert verdicts(predictions, listed, within="30d") == [True, False, WAITS]

    monkeypatch.setattr(MonitoringPage, "_figure", lambda *_: [])
    predictions.write_csv(tmp_path / "scores.csv")
    listed.with_columns(ward=pl.lit("A")).write_csv(tmp_path / "outcomes.csv")
    options = ("--outcomes", tmp_path / "outcomes.csv", "--within", "30d", "--resamples", 0, "--out", tmp_path / "out")
    printed = command("evaluate", tmp_path / "scores.csv", *options)[1]
    assert "complete up to 2024-02-15" in printed and "are not read: ward" in printed
    assert ("far beyond" in printed) == bool(typos)


def test_outcomes_per_subject_stay_or_moment():
    predictions = scores(("a", 0), ("a", 9), ("b", 0), ("c", 0)).with_columns(stay_id=pl.Series(["1", "2", "3", "4"]))
    absent = "the table of outcomes has no row for it"
    assert verdicts(predictions, {"subject_id": ["a", "b"], "label": [1, 0]}) == [True, True, False, absent]
    by_stay = {"subject_id": ["a", "a", "b"], "stay_id": [1, 2, 3], "outcome": ["no", "yes", None]}
    assert verdicts(predictions, by_stay) == [False, True, "the table of outcomes leaves it empty", absent]
    by_day = {"subject_id": ["a", "a"], "prediction_time": [day(0).date(), day(9).date()], "boolean_value": [1, 0]}
    assert verdicts(predictions, by_day) == [True, False, absent, absent]
    dated = {"MRN": ["a", "b", "c"], "outcome": [1, 0, 1], "seen": [day(5), None, None]}
    assert verdicts(predictions, dated, columns={"subject_id": "MRN", "outcome_time": "seen"}) == [
        *(True, BEFORE, False, "the outcome has no date, so it may have come before the prediction")
    ]
    with pytest.raises(forechart.InputError, match="either yes or empty"):
        verdicts(predictions, {"subject_id": ["a", "b"], "outcome": [1, None]})
    with pytest.raises(forechart.InputError, match="both yes and no"):
        verdicts(predictions, {"subject_id": ["a", "a"], "outcome": [0, 1]})
    with pytest.raises(forechart.InputError, match="leading zeros"):
        verdicts(predictions, {"subject_id": ["0a"], "outcome": [1]})


@pytest.mark.parametrize("respelt", ["7", "0007", "E8", "e008"])
def test_an_outcome_whose_id_was_respelt_is_not_taken_for_none(respelt):
    listed = {"subject_id": ["100", respelt], "outcome_date": day(5)}
    with pytest.raises(forechart.InputError, match=r"1 values of subject_id.*leading zeros"):
        verdicts(scores(("007", 0), ("E008", 0), ("100", 0)), listed, within="30d", until="2024-12-31")


def test_a_prediction_at_midnight_leaves_outcomes_matched_by_day():
    predictions, midnight = scores(("a", -9 / 24), ("a", 0), ("b", 0)), START.replace(hour=0)
    absent = "the table of outcomes has no row for it"
    for written in (START.date(), midnight):
        outcomes = {"subject_id": ["a", "b"], "prediction_time": written, "outcome": [1, 0]}
        assert verdicts(predictions, outcomes) == [True, True, False]
    only_a = {"subject_id": ["a"], "outcome": [1]}
    assert verdicts(predictions, only_a | {"prediction_time": START.date()}) == [True, True, absent]
    assert verdicts(predictions, only_a | {"prediction_time": midnight}) == [True, absent, absent]


def test_rows_that_predict_left_unscored_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(MonitoringPage, "_figure", lambda *_: [])
    blocked = pl.DataFrame({"subject_id": [None, None, "c"], "prediction_time": [day(0), day(0), None]})
    predictions = pl.concat([scores(("a", 0), ("b", 0)), blocked], how="diagonal")
    listed = pl.DataFrame({"subject_id": ["a"], "outcome_date": day(5)})
    options = {"outcomes": listed, "within": "30d", "until": "2024-12-31", "by": "month", "resamples": 5}
    metrics = forechart.evaluate(predictions, out=tmp_path, **options).filter(subgroup="all")
    counts = dict(metrics.select("metric", "value").rows())
    assert (counts["predictions"], counts["observed"], counts["unscored_moments"]) == (2, 1, 3)
    with pytest.raises(forechart.InputError, match="2 scores have no subject"):
        forechart.evaluate(predictions.with_columns(score=0.5), **options)


@pytest.mark.parametrize(
    ("times", "option"),
    [(["01/02/2024", "03/04/2024"], "--date-order"), (["2024-01-02 09:00Z", "2024-01-02 09:00"], "--timezone")],
)
def test_advice_names_the_commands_own_options(times, option):
    table = pl.DataFrame({"subject_id": ["a", "b"], "score": 0.5, "outcome": [0, 1], "prediction_time": times})
    for predictions, outcomes in ((table, None), (scores(("a", 0)), table.drop("score"))):
        with pytest.raises(forechart.InputError, match=option) as caught:
            forechart.evaluate(predictions, outcomes=outcomes)
        assert "[data]" not in str(caught.value)


def test_outcomes_with_another_name_for_the_id_are_told_how_to_map_it():
    table = {"MRN": ["a"], "outcome": [True]}
    with pytest.raises(forechart.InputError, match="--column subject_id="):
        verdicts(scores(("a", 0)), table)
    assert verdicts(scores(("a", 0)), table, columns={"subject_id": "MRN"}) == [True]


def test_a_column_that_may_be_the_outcome_is_not_ignored():
    predictions, options = scores(*((f"p{n}", 0) for n in range(24))), {"within": "30d", "until": "2024-12-31"}
    truth = [n % 2 == 0 for n in range(24)]
    table = {"subject_id": predictions["subject_id"], "date": [day(30 - n) for n in range(24)]}
    for cells in (truth, [1, None] * 12):
        with pytest.raises(forechart.InputError, match="outcome=readmitted"):
            verdicts(predictions, table | {"readmitted": cells}, **options)
    with pytest.raises(forechart.InputError, match="not read: status"):
        verdicts(predictions, table | {"status": ["dead", "alive"] * 12}, **options)
    named = verdicts(predictions, table | {"readmitted": truth}, columns={"outcome": "readmitted"})
    assert named == truth
    some = pl.DataFrame(table | {"sex": "F", "confirmed": "Y"}).filter(truth)
    assert verdicts(predictions, some, **options) == truth


@pytest.mark.parametrize(
    ("days", "setting", "expected"),
    [
        ([60] * 12, "outcome_time", False),
        ([60] * 6 + [90] * 6, "outcome_time", False),
        (range(12), "prediction_time", True),
    ],
    ids=["an export", "two exports", "the visits"],
)
def test_a_date_that_may_not_be_the_outcomes_is_refused_until_it_is_named(days, setting, expected):
    predictions = scores(*((f"p{n}", n) for n in range(12)))
    table = {"subject_id": predictions["subject_id"], "outcome": [1, 0] * 6, "Date": [day(n).date() for n in days]}
    options = {"within": "30d", "until": "2024-12-31"}
    with pytest.raises(forechart.InputError, match=f"{setting}=Date"):
        verdicts(predictions, table, **options)
    assert verdicts(predictions, table, columns={setting: "Date"}, **options)[0] == expected


def test_a_no_is_only_as_good_as_its_follow_up():
    predictions = scores(("a", 0), ("b", 0), ("c", 0), ("c", 90))
    last_seen = {"subject_id": ["a", "b", "c"], "outcome": [0, 0, 1], "date": [day(5), day(100), day(95)]}
    short = "the subject was not followed for long enough"
    assert verdicts(predictions, last_seen, within="30d") == [short, False, False, WAITS]
    undated = {"subject_id": ["a", "b", "c"], "outcome": [0, 0, 1]}
    assert verdicts(predictions, undated, within="30d", until="2024-04-01") == [False, False, True, WAITS]


def test_a_stay_lacks_the_codes_that_it_was_not_billed_with():
    predictions = pl.DataFrame(
        {"subject_id": ["a", "a", "b", "b"], "stay_id": [1, 1, 2, 2], "label": ["x", "y"] * 2, "score": 0.5}
    )
    billed = {"subject_id": ["a", "a"], "stay_id": [1, 1], "label": ["y", "z"]}
    assert verdicts(predictions, billed) == [False, True, *["the table of outcomes has no row for it"] * 2]


def test_each_month_equals_a_plain_count():
    predictions, outcomes = year_of_visits()
    outcomes.extend(pl.DataFrame({"subject_id": ["stranger"], "outcome_date": [date(2024, 12, 31)]}))
    metrics = forechart.evaluate(predictions, outcomes=outcomes, by="month", within="30d", resamples=0)
    onsets, months = dict(outcomes.rows()), {}
    for subject, time, probability, flag, _ in predictions.rows():
        onset, last_day = onsets.get(subject, date.max), (time + timedelta(days=30)).date()
        if time.date() < onset and last_day.year == 2024:
            months.setdefault(f"month: {time:%Y-%m}", []).append((probability, flag, onset <= last_day))
    for month, rows in months.items():
        probability, flag, outcome = pl.DataFrame(rows, orient="row")
        found = dict(metrics.filter(subgroup=month).select("metric", "value").rows())
        hits = (flag & outcome).sum()
        expected = {"predictions": len(rows), "observed": outcome.sum(), "expected": probability.sum()}
        if hits:
            expected |= {"auroc": roc_auc_score(outcome, probability), "flag_rate": flag.mean()}
            expected |= {"ppv": hits / flag.sum(), "sensitivity": hits / outcome.sum()}
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    counted = metrics.filter(pl.col("metric").is_in(["predictions", "predictions_without_outcome"]), subgroup="all")
    assert counted["value"].sum() == predictions.height
    assert metrics.filter(metric="outcomes_without_prediction")["value"].item() == 1


def test_intervals_resample_subjects_and_not_their_nights():
    once = pl.DataFrame({"subject_id": range(60), "score": [n / 60 for n in range(60)], "prediction_time": day(0)})
    nightly = pl.concat(once.with_columns(prediction_time=day(night)) for night in range(20))
    outcomes = pl.DataFrame({"subject_id": range(60), "outcome": [n % 3 == 0 for n in range(60)]})
    few, many = (
        forechart.evaluate(table, outcomes=outcomes, by="month", resamples=50)
        .filter(subgroup="month: 2024-01", metric="observed_rate")
        .select("low", "high")
        .row(0)
        for table in (once, nightly)
    )
    assert few == pytest.approx(many) and few[0] < few[1]


def test_a_repeat_counts_once_and_two_models_of_one_name_are_refused():
    first = scores(("a", 0), ("b", 0)).with_columns(model=pl.lit("trees"), outcome=pl.Series([True, False]))
    second = first.with_columns(score=pl.Series([0.9, 0.1]))

    def expected(predictions, **options):
        return dict(forechart.evaluate(predictions, **options).filter(metric="auroc").select("model", "value").rows())

    with pytest.warns(forechart.ForechartWarning, match="2 of 4 predictions repeat") as caught:
        assert forechart.evaluate([first, first]).filter(metric="predictions")["value"].item() == 2
    assert caught[0].filename == __file__
    with pytest.raises(forechart.InputError, match="'trees' has different scores for the same moments"):
        expected([first, second])
    assert expected([first, second], keep="last") == {"trees": 1}
    assert expected({"old": first, "new": second}) == {"old/trees": 0.5, "new/trees": 1}


def test_a_runs_folder_brings_its_thresholds(ward_run):
    def sensitivities(metrics):
        return metrics.filter(metric="sensitivity", subgroup="all").select("model", "split", "value").sort(pl.all())

    assert sensitivities(forechart.evaluate(ward_run.path, resamples=0)).equals(sensitivities(ward_run.metrics))


def test_another_tools_scores_pair_up_with_a_runs(ward_run, tmp_path):
    ours = ward_run.predictions.filter(model="events", split="held_out")
    theirs = ours.select("subject_id", "prediction_time", "outcome", score=1 - pl.col("score"), source=pl.lit("x"))
    ours = ours.with_columns(label=pl.lit("sepsis"), source=pl.lit("x"))
    forechart.evaluate({"": ours, "rule": theirs}, subgroups="source", out=tmp_path, resamples=0)
    (row,) = pl.read_csv(tmp_path / "tables/differences.csv").to_dicts()
    assert (row["model"], row["minus"]) == ("events", "rule")
    assert row["auroc"] == pytest.approx(2 * roc_auc_score(ours["outcome"], ours["score"]) - 1, abs=1e-3)


def test_the_command_reads_a_folder_of_nights(tmp_path):
    predictions, outcomes = year_of_visits()
    predictions = predictions.with_columns(
        model=pl.lit("<b>trees"), rank=1, reasons=pl.lit("Falls"), score="probability"
    )
    (tmp_path / "nights/late").mkdir(parents=True)
    for (month,), rows in predictions.group_by(pl.col("prediction_time").dt.month()):
        rows.write_csv(tmp_path / f"nights/{month}.csv") if month < 7 else rows.write_parquet(
            tmp_path / f"nights/late/{month}.parquet"
        )
    predictions.clear().write_csv(tmp_path / "nights/holiday.csv")
    unscored = {"subject_id": "q", "prediction_time": day(3), "score": None, "unscored_reason": "Ann Lee is unknown"}
    pl.DataFrame([unscored | {"model": "<b>trees"}]).write_csv(tmp_path / "nights/unknown.csv")
    outcomes.write_csv(tmp_path / "nights/outcomes.csv")
    options = ("--outcomes", tmp_path / "nights/outcomes.csv", "--within", "60d", "--resamples", 20)
    code, printed = command("evaluate", tmp_path / "nights", *options, "--by", "month", "--out", tmp_path / "out")
    assert code == 0, printed

    metrics = pl.read_csv(tmp_path / "out/metrics.csv")
    assert metrics.filter(metric="unscored_moments", subgroup="month: 2024-01")["value"].item() == 1
    assert metrics.filter(metric="auroc", subgroup="month: 2024-12").is_empty()
    assert ("2024-12 *", "not yet known") in shown_table(tmp_path / "out/tables/by_group.csv")[:, :2].rows()
    page = (tmp_path / "out/report.html").read_text()
    assert "<b>trees" not in page and "Ann Lee" not in page and not re.search(r"2024-\d\d-\d\d", page)
    assert (tmp_path / "out/figures/auroc.svg").is_file()


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """Return the page's rows for months that have these true and false positives, and false and true negatives."""
    monkeypatch.setattr(MonitoringPage, "_figure", lambda *_: [])

    def rows_of(*months, nights=1, by="month", **options):
        rows = [
            (f"{month}-{cell}-{number}", datetime(2024, month, night + 1), f"w{month}", 0.5, cell < 2, cell % 2 == 0)
            for month, counts in enumerate(months, 1)
            for cell, count in enumerate(counts)
            for number in range(count)
            for night in range(nights)
        ]
        table = pl.DataFrame(rows, ["subject_id", "prediction_time", "ward", "score", "flag", "outcome"], orient="row")
        forechart.evaluate(table, by=by, out=tmp_path, resamples=0, **options)
        tables = [
            shown_table(tmp_path / f"tables/{name}.csv")
            for name in ("overall", "by_group")[: 1 + (tmp_path / "tables/by_group.csv").exists()]
        ]
        return {next(iter(row.values())): row for table in tables for row in table.to_dicts()}

    return rows_of


def test_a_month_with_few_cases_is_pooled_however_often_they_were_scored(shown):
    months = [(20, 30, 20, 90), (2, 30, 1, 90), (20, 30, 20, 90), (3, 30, 0, 90)]
    observed = {name: row["Observed"] for name, row in shown(*months, nights=5).items()}
    assert observed == {"model": "430", "2024-01": "200", "2024-02 to 2024-04": "230"}
    assert shown(*months, suppress_up_to=0)["2024-02"]["Observed"] == "3"
    assert list(shown(*months, by="ward")) == ["model", "w3", "all others"]


def test_a_withheld_sensitivity_is_not_the_total_less_the_other_months(shown):
    rows = shown((20, 30, 20, 90), (20, 30, 3, 90), (20, 30, 20, 90))
    assert [row["Sensitivity"] for row in rows.values()] == ["0.583", "withheld", "withheld", "0.500"]
    assert rows["2024-02"]["Flag rate"] == "0.350"


def test_few_cases_in_all_show_nothing(shown):
    assert {cell for row in shown((2, 30, 1, 90), (2, 30, 1, 90)).values() for cell in row.values()} == {
        *("model", "withheld")
    }


@pytest.mark.parametrize(("rows", "flagged", "is_blurred"), [(203, 100, False), (200, 100, True), (203, 103, True)])
def test_two_models_do_not_tell_how_few_set_them_apart(rows, flagged, is_blurred, tmp_path):
    whole = pl.DataFrame({"subject_id": range(203), "score": 0.5, "outcome": [n % 3 == 0 for n in range(203)]})
    other = whole.head(rows).with_columns(flag=pl.col("subject_id") < flagged)
    forechart.evaluate(
        {"a": whole.with_columns(flag=pl.col("subject_id") < 100), "b": other}, out=tmp_path, resamples=0
    )
    counts = shown_table(tmp_path / "tables/overall.csv")["Predictions"]
    assert counts.str.starts_with("about").to_list() == [is_blurred] * 2


def test_models_with_no_groups_are_printed_in_one_table(tmp_path):
    for name, ranking in (("right", [0.1, 0.2, 0.8, 0.9]), ("wrong", [0.9, 0.8, 0.2, 0.1])):
        pl.DataFrame({"subject_id": list("abcd"), "score": ranking, "outcome": [0, 0, 1, 1]}).write_csv(
            tmp_path / f"{name}.csv"
        )
    inputs = [f"{name}={tmp_path / name}.csv" for name in ("right", "wrong")]
    printed = command("evaluate", *inputs, "--resamples", 0, "--out", tmp_path / "out")[1]
    assert printed.count("exact; do not share") == 1
    assert re.search(r"^right .* 1\.000 *\nwrong .* 0\.000", printed, re.MULTILINE)
