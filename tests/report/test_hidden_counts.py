"""A reader with only a run's shareable files tries to work out the counts that they hide.

Each way is tried on the same study twice. It must find the count with suppression off, and fail with it on.
"""

import json
import re
from datetime import datetime
from fractions import Fraction
from functools import cache

import numpy as np
import polars as pl
import pytest

import forechart
from forechart.results.shareable.fairness import _Cells, _rates
from forechart.synthetic.community import simulate_community
from forechart.tasks.labels import LabelsTask
from support import shown_table

CONTROLS_PER_CASE = 6


class Unreadable(Exception):
    """The files do not have a number that the reader needs."""


class Reader:
    """Reads `tables/`, which has every table of the page and the numbers of every figure."""

    def __init__(self, run):
        self.tables = run.path / "tables"

    def table(self, name):
        if not (path := self.tables / f"{name}.csv").exists():
            raise Unreadable
        return pl.read_csv(path) if name.startswith("figure_") else shown_table(path)

    def cells(self, name, row, column):
        """Return a column's cells in the rows whose first cells match a pattern."""
        table = self.table(name)
        header, rows = table.columns, table.rows()
        found = [
            cells[header.index(column)] for cells in rows if column in header and re.search(row, "|".join(cells[:2]))
        ]
        if not found:
            raise Unreadable
        return found

    def numbers(self, name, row, column):
        """Return the cells as numbers, at their face value: "about 40" is 40."""
        matches = [re.fullmatch(r"(?:about )?([\d,.]+)(?: \(.*)?", cell) for cell in self.cells(name, row, column)]
        if not all(matches):
            raise Unreadable
        return [float(match[1].replace(",", "")) for match in matches]

    def number(self, name, row, column):
        return self.numbers(name, row, column)[0]

    def curve(self, name, model):
        if (points := self.table(f"figure_{name}").filter(model=model).drop_nulls()).is_empty():
            raise Unreadable
        return points


class GivenScore:
    """Scores a moment by its chart's `score`, or else by a list of subjects. So the test decides who is flagged."""

    def __init__(self, flagged=(), labels=None):
        self.flagged, self.labels = list(flagged), labels

    def fit(self, data):
        self.labels = len(data.labels)

    def predict(self, charts):
        scores = []
        for chart, subject in zip(charts, charts.moments["subject_id"], strict=True):
            given = chart.events.filter(code="score")["numeric_value"]
            scores.append([given[0] if len(given) else 0.1 + 0.8 * (subject in self.flagged)] * self.labels)
        return scores

    def save(self, folder):
        (folder / "given.json").write_text(json.dumps(vars(self)))

    @classmethod
    def load(cls, folder):
        return cls(**json.loads((folder / "given.json").read_text()))


def ward(held_out_cases, tuning=40, labels=None):
    """A study with one moment per subject, of whom 150 are held out. Four held-out cases have the lowest scores.

    Three subjects of the label table are not in the data, and five held-out subjects are men. There are too few
    other cases to calibrate on, so a probability is the given score.
    """
    splits = {"train": (100, 11), "tuning": (tuning, tuning // 3), "held_out": (150, held_out_cases)}
    random = np.random.default_rng(0)
    people = pl.DataFrame(
        {
            "subject_id": f"{split}-{number}",
            "split": split,
            "number": number,
            "boolean_value": number < cases,
            "sex": "M" if number % 30 == 7 else "F",
            "numeric_value": random.uniform(*((0, 0.1) if number < 4 else (0.5, 1) if number < cases else (0.1, 0.8))),
        }
        for split, (subjects, cases) in splits.items()
        for number in range(subjects)
    ).with_columns(time=datetime(2020, 1, 1, 9), prediction_time=datetime(2020, 1, 2, 9), code=pl.lit("score"))
    strangers = people.head(3).with_columns(subject_id="unknown-" + pl.col("subject_id"))
    outcomes = pl.concat([people, strangers]).select("subject_id", "prediction_time", "boolean_value", "number")
    if labels:
        outcomes = pl.concat(
            outcomes.with_columns(label=pl.lit(label), boolean_value=pl.col("number") < cases)
            for label, cases in labels.items()
        )
    return {
        "data": {
            "events": people.select("subject_id", "time", "code", "numeric_value"),
            "subjects": people.select("subject_id", "sex"),
        },
        "task": {"kind": "labels", "path": outcomes.drop("number")},
        "split": {"path": people.select("subject_id", "split")},
        "evaluation": {"resamples": 20, "threshold": 0.4},
    }


def community(folder):
    """A screening study whose tuning split and second site have few cases."""
    simulate_community(folder, patients=1300, seed=7)
    south = pl.read_csv(folder / "enrolments_south.csv", infer_schema=False).head(7)
    return {
        "data": {"format": "tables", "path": folder, "synthetic": True},
        "task": {
            "kind": "screening",
            "cases": folder / "enrolments_north.csv",
            "sites": ["north"],
            "controls_per_case": CONTROLS_PER_CASE,
            "validation": {"south": {"cases": south, "sites": ["south"]}},
        },
        "split": {"held_out": 0.45, "tuning": 0.15},
        "evaluation": {"resamples": 20, "threshold": 0.5},
    }


def clinic(asian=6, young=4, hispanic=1, young_in_training=20):
    """A screening study in which every case has six controls just like it.

    `asian`, `young` and `hispanic` count held-out cases.
    The training split makes up for the Asian cases, so that the cohort as a whole has 30, and its balance hides none.
    """
    splits = {
        "train": (60, 30 - asian, young_in_training, 0),
        "tuning": (12, 0, 0, 0),
        "held_out": (40, asian, young, hispanic),
    }
    people = pl.DataFrame(
        {
            "subject_id": f"{split}-{number}-{member}",
            "split": split,
            "is_case": member == 0,
            "sex": "F",
            "race": "Asian" if number < asian_cases else "White",
            "birth_date": datetime(1995 if number < young_cases else 1968, 6, 1),
            "ethnicity": "Hispanic" if number < hispanic_cases else "Not Hispanic",
        }
        for split, (cases, asian_cases, young_cases, hispanic_cases) in splits.items()
        for number in range(cases)
        for member in range(1 + CONTROLS_PER_CASE)
    ).with_columns(start=datetime(2020, 1, 1, 9), end=datetime(2020, 1, 1, 10), report_date=datetime(2020, 9, 1))
    scores = np.random.default_rng(0).uniform(size=people.height)
    return {
        "data": {
            "subjects": people.select("subject_id", "sex", "race", "ethnicity", "birth_date"),
            "stays": people.select("subject_id", "start", "end", stay_id="subject_id"),
            "events": people.select("subject_id", time="start", code=pl.lit("score"), numeric_value=scores),
        },
        "task": {
            "kind": "screening",
            "cases": people.filter("is_case").select("subject_id", "report_date"),
            "controls_per_case": CONTROLS_PER_CASE,
        },
        "split": {"path": people.select("subject_id", "split")},
        "evaluation": {"resamples": 20, "threshold": 0.5},
    }


def clinic_short_of_controls():
    """The clinic with only 12 controls for its 15 young held-out cases, so that three cases find none."""
    study = clinic(young=15, young_in_training=0)
    dropped = [f"held_out-{number}-{member}" for number in range(15) for member in range(1, 1 + CONTROLS_PER_CASE)][12:]
    is_kept = ~pl.col("subject_id").is_in(dropped)
    study["data"] = {name: rows.filter(is_kept) for name, rows in study["data"].items()}
    study["split"]["path"] = study["split"]["path"].filter(is_kept)
    return study


def two_sites(missed_south=15, asian=0):
    """A screening study with one control per case. The model misses 20 of the 50 White held-out cases.

    It also misses `missed_south` of the 30 cases of a validation cohort, and 3 of the `asian` held-out cases.
    """
    groups = [
        ("train", "north", "White", 14, 7),
        ("train", "north", "Asian", 6, 3),
        ("held_out", "north", "White", 50, 20),
        ("held_out", "north", "Asian", asian, 3),
        ("held_out", "south", "White", 30, missed_south),
    ]
    people = pl.DataFrame(
        {
            "subject_id": f"{split}-{site}-{race}-{number}-{is_case}",
            "split": split,
            "site": site,
            "race": race,
            "is_case": is_case,
            "numeric_value": 0.9 if (number >= missed if is_case else number % 2) else 0.1,
        }
        for split, site, race, cases, missed in groups
        for number in range(cases)
        for is_case in (True, False)
    ).with_columns(start=datetime(2020, 1, 1, 9), end=datetime(2020, 1, 1, 10), report_date=datetime(2020, 9, 1))
    cases = people.filter("is_case").select("subject_id", "report_date")
    return {
        "data": {
            "subjects": people.select("subject_id", "site", "race", sex=pl.lit("F"), birth_date=datetime(1968, 6, 1)),
            "stays": people.select("subject_id", "start", "end", stay_id="subject_id"),
            "events": people.select("subject_id", "numeric_value", time="start", code=pl.lit("score")),
        },
        "task": {
            "kind": "screening",
            "cases": cases,
            "sites": ["north"],
            "controls_per_case": 1,
            "validation": {"south": {"cases": cases, "sites": ["south"]}},
        },
        "split": {"path": people.filter(site="north").select("subject_id", "split")},
        "evaluation": {"resamples": 20, "threshold": 0.5},
    }


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    studies = {
        "few cases": lambda: ward(7),
        "few missed": lambda: ward(47),
        "small split": lambda: ward(47, tuning=8),
        "rare label": lambda: ward(47, labels={"a": 53, "b": 33, "c": 6}),
        "screening": lambda: community(tmp_path_factory.mktemp("community")),
        "exact matching": clinic,
        "short band": clinic_short_of_controls,
        "few missed at one site": lambda: two_sites(missed_south=4, asian=7),
    }

    @cache
    def run_of(world, limit):
        study = studies[world]() | {"models": {}, "report": {"suppress_up_to": limit}}
        flagged = []
        if world == "screening":
            enrolled = pl.read_csv(study["task"]["cases"], infer_schema=False)["subject_id"].unique().sort()
            flagged = [subject for number, subject in enumerate(enrolled) if number % 7]  # one in seven is missed
        return forechart.run(study, tmp_path_factory.mktemp("run"), models={"given": GivenScore(flagged)})

    return run_of


def cases_in(split):
    return lambda run: run.cohort.filter("is_case", split=split).height


def missed_cases(run):
    is_missed = pl.col("probability") < 0.5
    return run.predictions.filter("outcome", is_missed, model="given", split="held_out").n_unique("subject_id")


def rarest_race_of_cases(run):
    subjects = pl.read_csv(forechart.load_study(run.path / "study.toml").data.path / "subjects.csv", infer_schema=False)
    cases = subjects.join(run.cohort.filter("is_case", pl.col("split") != "south"), on="subject_id")
    return cases["race"].value_counts()["count"].min()


def held_out(reader, row):
    return reader.number("characteristics", row, "held_out")


def baseline_auprc_times_subjects(reader):
    return reader.number("metrics_held_out_1", "AUPRC", "label_frequency") * held_out(reader, "Subjects")


def baseline_precision_times_subjects(reader):
    return reader.curve("precision_recall_held_out", "label_frequency")["y"][-1] * held_out(reader, "Subjects")


def baseline_observed_over_expected(reader):
    rate = reader.number("characteristics", "outcome", "train") / reader.number("characteristics", "Subjects", "train")
    return reader.number("metrics_held_out_1", "Observed", "label_frequency") * rate * held_out(reader, "Subjects")


def lowest_step(heights):
    steps = heights.unique().sort().diff().drop_nulls()
    return steps.min()


def height_of_roc_steps(reader):
    return 1 / lowest_step(reader.curve("roc_held_out", "given")["y"])


def width_of_precision_recall_steps(reader):
    return 1 / lowest_step(reader.curve("precision_recall_held_out", "given")["x"])


def denominator_of_sensitivity(reader):
    return Fraction(reader.number("metrics_held_out_1", "Sensitivity", "given")).limit_denominator(10).denominator


def calibration_bins_added_up(reader):
    return reader.curve("calibration_before_held_out", "given")["y"].mean() * held_out(reader, "Subjects")


def sensitivity_times_cases(reader):
    return (1 - reader.number("metrics_held_out_1", "Sensitivity", "given")) * held_out(reader, "outcome")


def predictive_value_and_specificity(reader):
    cases = held_out(reader, "outcome")
    ppv, specificity = (reader.number("metrics_held_out_1", row, "given") for row in ("Positive pred", "Specificity"))
    return cases - (1 - specificity) * (held_out(reader, "Subjects") - cases) * ppv / (1 - ppv)


def chosen_row_of_thresholds(reader):
    return (1 - reader.number("thresholds_given", "chosen", "Sensitivity")) * held_out(reader, "outcome")


def last_rise_of_the_roc_curve(reader):
    roc = reader.curve("roc_held_out", "given")
    return (1 - roc.filter(pl.col("x") < 1)["y"].max()) * held_out(reader, "outcome")


def lowest_calibration_bin(reader):
    bins = reader.curve("calibration_before_held_out", "given").sort("x")
    return bins["y"][0] * held_out(reader, "Subjects") / bins.height


def decision_curve_where_all_controls_are_flagged(reader):
    cases, subjects = held_out(reader, "outcome"), held_out(reader, "Subjects")
    at, benefit = reader.curve("decision", "given").filter(pl.col("x") <= 0.1).select("x", "y").row(-1)
    return cases - benefit * subjects - (subjects - cases) * at / (1 - at)


def cases_of_the_results_table(reader):
    return reader.number("results", "held_out", "positives")


def sensitivity_of_the_results_table(reader):
    return (1 - reader.number("results", "held_out", "sensitivity")) * cases_of_the_results_table(reader)


def subjects_less_the_women(reader):
    return held_out(reader, "Subjects") - held_out(reader, "female")


def start_of_the_flow_less_its_end(reader):
    return reader.number("flow_all", "label table", "Count") - reader.number("flow_all", "Included", "Count")


def rows_read_less_the_included(reader):
    return reader.number("data_quality", "^labels", "Rows") - reader.number("flow_all", "Included", "Count")


def included_less_the_other_splits(reader):
    others = reader.number("characteristics", "Moments", "train") + held_out(reader, "Moments")
    return reader.number("flow_all", "Included", "Count") - others


def all_positive_pairs_less_the_other_labels(reader):
    pairs = reader.curve("precision_recall_held_out", "given")["y"][-1] * 3 * held_out(reader, "Subjects")
    return pairs - sum(reader.numbers("by_label", r"^[ab]\|", "Subjects with it"))


def last_step_of_the_baselines_curve(reader):
    heights = reader.curve("roc_held_out", "label_frequency")["y"]
    return (1 - heights[-2]) / heights[1] * reader.number("by_label", r"^a\|", "Subjects with it")


def cohort_less_the_balance_tables_controls(reader):
    return reader.number("characteristics", "Subjects", "south") - reader.number(
        "balance_south", "Subjects", "Controls"
    )


def cohort_over_the_matching_ratio(reader):
    return reader.number("characteristics", "Subjects", "south") / (1 + CONTROLS_PER_CASE)


def controls_of_the_flow_over_the_matching_ratio(reader):
    start, *excluded = reader.numbers("flow_south", r"^Controls\|(?!Included)", "Count")
    return (start - sum(excluded)) / CONTROLS_PER_CASE


def all_cases_less_the_other_splits(reader):
    others = reader.number("characteristics", "outcome", "train") + held_out(reader, "outcome")
    return reader.number("balance_development", "Subjects", "Cases") - others


def cases_less_the_marks_of_the_lead_figure(reader):
    return held_out(reader, "outcome") - reader.table("figure_lead_given").drop_nulls().height


def fraction_missed_times_cases(reader):
    return reader.number("lead_time_held_out", "Cases missed", "given") * held_out(reader, "outcome")


def cases_less_the_other_races(reader):
    cells = reader.table("balance_development")
    first = cells[:, 0].to_list().index("Race")
    races = cells[first : first + 4, 1].to_list()
    counts = [reader.number("balance_development", rf"\|{race}$", "Cases") for race in races if race != "asian"]
    return reader.number("balance_development", "Subjects", "Cases") - sum(counts)


def subjects_of_a_race_over_the_matching_ratio(reader):
    return held_out(reader, "asian") / (1 + CONTROLS_PER_CASE)


def subjects_of_an_age_over_the_matching_ratio(reader):
    return held_out(reader, "18-29") / (1 + CONTROLS_PER_CASE)


def cases_less_the_other_ages_over_the_matching_ratio(reader):
    return held_out(reader, "outcome") - held_out(reader, "45-59") / (1 + CONTROLS_PER_CASE)


def balance_less_the_other_split_over_the_matching_ratio(reader):
    in_training = reader.number("characteristics", "asian", "train") / (1 + CONTROLS_PER_CASE)
    return reader.number("balance_development", "asian", "Cases") - in_training


def controls_of_the_balance_over_the_matching_ratio(reader):
    return reader.number("balance_development", r"\|hispanic", "Controls") / CONTROLS_PER_CASE


def missing_controls_and_the_ratio_of_a_short_band(reader):
    cases, controls = (reader.number("balance_development", "Subjects", column) for column in ("Cases", "Controls"))
    with_one_control = (CONTROLS_PER_CASE * cases - controls) / (CONTROLS_PER_CASE - 1)
    return with_one_control / reader.number("short_bands", "development", "Controls a case") - with_one_control


def opening_true_alarms(reader):
    found = re.search(r"false alarms and (\d+) true", reader.cells("summary", "false alarms", "Answer")[0])
    if not found:
        raise Unreadable
    return held_out(reader, "outcome") - int(found[1]) * held_out(reader, "Subjects") / 1000


def table_of_alarms(reader):
    return reader.number("alarms_per_1000", "given", "missed_per_1000") * held_out(reader, "Subjects") / 1000


def everyone_in_the_table_of_groups(reader):
    return (1 - reader.number("fairness_given", "^all", "sensitivity")) * held_out(reader, "outcome")


def missed_in_the_pool(reader):
    cases = held_out(reader, "outcome") + reader.number("characteristics", "outcome", "south")
    return (1 - reader.number("fairness_given", "^all", "sensitivity")) * cases


def pool_less_the_other_cohort(reader):
    missed = (1 - reader.number("metrics_held_out_1", "Sensitivity", "given")) * held_out(reader, "outcome")
    return missed_in_the_pool(reader) - missed


def pool_less_the_other_race(reader):
    return missed_in_the_pool(reader) - (1 - reader.number("fairness_given", "white", "sensitivity")) * 80


WAYS = [
    ("few cases", baseline_auprc_times_subjects, 7),
    ("few cases", baseline_precision_times_subjects, 7),
    ("few cases", baseline_observed_over_expected, 7),
    ("few cases", height_of_roc_steps, 7),
    ("few cases", width_of_precision_recall_steps, 7),
    ("few cases", denominator_of_sensitivity, 7),
    ("few cases", calibration_bins_added_up, 7),
    ("few cases", cases_of_the_results_table, 7),
    ("few missed", sensitivity_of_the_results_table, 4),
    ("few missed", sensitivity_times_cases, 4),
    ("few missed", predictive_value_and_specificity, 4),
    ("few missed", chosen_row_of_thresholds, 4),
    ("few missed", last_rise_of_the_roc_curve, 4),
    ("few missed", lowest_calibration_bin, 4),
    ("few missed", decision_curve_where_all_controls_are_flagged, 4),
    ("few missed", opening_true_alarms, 4),
    ("few missed", table_of_alarms, 4),
    ("few missed", everyone_in_the_table_of_groups, 4),
    ("few missed at one site", pool_less_the_other_cohort, 4),
    ("few missed at one site", pool_less_the_other_race, 3),
    ("few missed", subjects_less_the_women, 5),
    ("few missed", start_of_the_flow_less_its_end, 3),
    ("few missed", rows_read_less_the_included, 3),
    ("small split", included_less_the_other_splits, 8),
    ("rare label", all_positive_pairs_less_the_other_labels, 6),
    ("rare label", last_step_of_the_baselines_curve, 6),
    ("screening", cohort_less_the_balance_tables_controls, cases_in("south")),
    ("screening", cohort_over_the_matching_ratio, cases_in("south")),
    ("screening", controls_of_the_flow_over_the_matching_ratio, cases_in("south")),
    ("screening", all_cases_less_the_other_splits, cases_in("tuning")),
    ("screening", cases_less_the_marks_of_the_lead_figure, missed_cases),
    ("screening", fraction_missed_times_cases, missed_cases),
    ("screening", cases_less_the_other_races, rarest_race_of_cases),
    ("exact matching", subjects_of_a_race_over_the_matching_ratio, 6),
    ("exact matching", subjects_of_an_age_over_the_matching_ratio, 4),
    ("exact matching", cases_less_the_other_ages_over_the_matching_ratio, 4),
    ("exact matching", balance_less_the_other_split_over_the_matching_ratio, 6),
    ("exact matching", controls_of_the_balance_over_the_matching_ratio, 1),
    ("short band", missing_controls_and_the_ratio_of_a_short_band, 3),
]


def worked_out(way, run):
    try:
        return round(way(Reader(run)))
    except Unreadable:
        return None


@pytest.mark.parametrize(("world", "way", "hidden"), WAYS, ids=[way.__name__ for _, way, _ in WAYS])
def test_a_hidden_count_cannot_be_worked_out(run_of, world, way, hidden):
    unsuppressed = run_of(world, 0)
    count = hidden(unsuppressed) if callable(hidden) else hidden
    assert 1 <= count <= 10
    assert worked_out(way, unsuppressed) == count
    assert worked_out(way, run_of(world, 10)) != count


def test_two_runs_that_differ_in_a_hidden_count_have_the_same_tables(tmp_path):
    """This covers ways that nobody has thought of. Only the rough AUROC and the inputs' fingerprints may differ."""

    def files(cases, limit):
        study = ward(cases) | {"models": {}, "report": {"suppress_up_to": limit}}
        run = forechart.run(study, tmp_path / f"{cases}-{limit}", models={"given": GivenScore()})
        paths = [path for folder in ("tables", "figures") for path in (run.path / folder).iterdir()]
        texts = {path.name: path.read_text() for path in [*paths, run.report]}
        texts |= {path.name: shown_table(path).write_csv() for path in paths if path.suffix == ".csv"}
        return {name: re.sub(r"[0-9a-f]{64}|about \d\.\d\d", "", text) for name, text in texts.items()}

    assert files(6, 10) == files(9, 10)
    assert files(6, 0) != files(9, 0)


def test_two_matched_cohorts_that_differ_in_hidden_counts_have_the_same_participant_tables(run_of, tmp_path):
    def tables(run):
        names = ("characteristics", "balance_development", "flow_development")
        return [Reader(run).table(name).rows() for name in names]

    study = clinic(asian=2, young=9, hispanic=1) | {"models": {}}
    other = forechart.run(study, tmp_path, models={"given": GivenScore()})
    (characteristics, balance, flow), expected = tables(other), tables(run_of("exact matching", 10))
    assert (characteristics, flow) == (expected[0], expected[2])
    assert balance[2:] == expected[1][2:]  # below the mean age
    assert Reader(other).cells("characteristics", "18-29", "held_out") == ["≤76"]
    assert Reader(other).cells("characteristics", "18-29", "train") == ["140 (33%)"]


def test_a_range_in_the_table_of_groups_is_true_and_does_not_move_with_a_hidden_count():
    def shown(hidden):
        """The reader can work out that 63 of 87 cases were found. The small group has `hidden` of each."""
        groups = {"large": (63 - hidden[0], 24 - hidden[1], True), "small": (*hidden, False)}
        rows = pl.DataFrame(
            {"subgroup": name, "true_positives": found, "false_negatives": missed, "is_judged": is_judged}
            | {"characteristic": "race", "metric": "sensitivity", "value": found / (found + missed)}
            for name, (found, missed, is_judged) in groups.items()
        )
        (row,) = _rates(rows, _Cells(0, 0), limit=10)
        assert row["value"] is None and row["low"] <= rows["value"][0] <= row["high"]
        return row["low"], row["high"]

    assert {shown((found, missed)) for found in range(1, 10) for missed in range(11 - found)} == {(0.68, 0.82)}


def test_a_group_that_is_too_small_is_named_at_the_top(run_of):
    (answer,) = Reader(run_of("few missed at one site", 10)).cells("summary", "less well", "Answer")
    assert "2 test cohorts are pooled" in answer and "too small to judge: race “asian”." in answer
    (answer,) = Reader(run_of("exact matching", 10)).cells("summary", "less well", "Answer")
    assert "ethnicity values too rare to name" in answer and "“hispanic”" not in answer
    (answer,) = Reader(run_of("few missed", 10)).cells("summary", "less well", "Answer")
    assert "“female”" not in answer  # only the five men could set the women apart from everyone


def test_the_decimals_of_a_matched_subgroup_do_not_tell_its_size(run_of):
    def decimals(limit):
        rows = Reader(run_of("exact matching", limit)).table("figure_subgroups").filter(pl.col("row") != "all")
        return max(len(str(number).partition(".")[2]) for number in [*rows["value"], *rows["low"], *rows["high"]])

    assert (decimals(0), decimals(10)) == (3, 2)


def test_what_is_shown_in_place_of_a_metric_is_true(run_of):
    run = run_of("few missed", 10)
    exact = dict(run.metrics.filter(model="given", split="held_out", subgroup="all").select("metric", "value").rows())
    for metric, row in {"sensitivity": "Sensitivity", "ppv": "Positive pred", "npv": "Negative pred"}.items():
        (cell,) = Reader(run).cells("metrics_held_out_1", row, "given")
        low, high = map(float, re.fullmatch(r"between (\S+) and (\S+)", cell).groups())
        assert low < exact[metric] < high
    for metric, row in {"auroc": "AUROC", "specificity": "Specificity"}.items():
        assert Reader(run).number("metrics_held_out_1", row, "given") == round(exact[metric], 3)


def test_a_validations_report_is_suppressed_too(run_of, tmp_path):
    model = run_of("few missed", 10).model("given")
    study = ward(0)
    study["task"]["path"] = study["task"]["path"].with_columns(pl.col("boolean_value") & (pl.int_range(pl.len()) < 7))
    reader = Reader(forechart.validate(model, study, tmp_path, new_subjects=True))
    assert reader.cells("characteristics", "outcome", "validation") == ["≤10"]
    assert reader.cells("metrics_validation_1", "AUPRC", "label_frequency") == ["withheld"]
    assert "Withheld" in forechart.Run(tmp_path).figure("roc_validation").svg


@pytest.mark.parametrize(("limit", "is_exact"), [(0, True), (10, False)])
def test_a_few_unscored_moments_blur_the_sizes_that_they_could_be_subtracted_from(
    tmp_path, monkeypatch, limit, is_exact
):
    def exclusion_reasons(self, timeline, moments):
        return moments.select(
            pl.when(pl.col("subject_id").str.contains(r"held_out-14[0-2]")).then(pl.lit("why"))
        ).to_series()

    monkeypatch.setattr(LabelsTask, "exclusion_reasons", exclusion_reasons)
    study = ward(47) | {"models": {}, "report": {"suppress_up_to": limit}}
    run = forechart.run(study, tmp_path, models={"given": GivenScore()})
    reader = Reader(run)
    scored = held_out(reader, "outcome") / reader.number("metrics_held_out_1", "AUPRC", "label_frequency")
    assert (round(held_out(reader, "Moments") - scored) == 3) == is_exact
    assert any(warning.startswith("3 of the 150" if is_exact else "Some of the moments") for warning in run.warnings)
