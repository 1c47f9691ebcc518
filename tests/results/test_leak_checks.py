"""Each spoilt extract scores at chance, stops, or has its cause named. A clean one raises nothing."""

import re
import stat
from collections import defaultdict
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import tomli_w

import forechart
from forechart import batching
from forechart.features import tokens
from forechart.results.leaks import confined, phrases, sample
from forechart.results.leaks.enrichment import count_phrases
from forechart.results.leaks.finding import Classes
from support import command, moments_at, note, timeline_of
from worlds import IS_CASE, changed, null_world, study_of, with_row, with_sentence, with_visits_where

WORLD = null_world()
DRAW, CODE = pl.col("draw"), pl.col("code")
ONLY_CASES_MEDICATED = WORLD | {"ORDER_MED": WORLD["ORDER_MED"].filter(IS_CASE)}


def auroc(run, model="trees"):
    return run.metrics.filter(model=model, split="held_out", subgroup="all", metric="auroc").row(0, named=True)


def findings(study):
    return forechart.check(study).leaks.select("severity", "test", "source").rows()


@pytest.mark.parametrize(
    ("world", "test", "source"),
    [
        (changed(WORLD, "DX", ~IS_CASE, code=CODE.str.head(3)), "code_precision", "DX.csv (events 1)"),
        (with_visits_where(WORLD, IS_CASE | (pl.col("start").dt.year() >= 2020)), "record_start", "all records"),
        (ONLY_CASES_MEDICATED, "one_class_source", "ORDER_MED.csv (events 2)"),
        (WORLD | {"notes": WORLD["notes"].filter(~IS_CASE)}, "one_class_source", "notes"),
        (changed(WORLD, "ORDER_MED", IS_CASE, code=CODE.str.to_uppercase()), "different_codes", "medication"),
        (
            changed(WORLD, "FLOWSHEET", IS_CASE, time=pl.col("time").dt.truncate("1d")),
            "time_precision",
            "FLOWSHEET.csv (events 3)",
        ),
        (
            WORLD | {"DX": WORLD["DX"].filter(IS_CASE | (pl.col("time").dt.year() < 2020))},
            "record_end",
            "DX.csv (events 1)",
        ),
    ],
)
def test_an_extract_that_differs_by_outcome_is_stopped(world, test, source, tmp_path):
    checked = forechart.check(study_of(world, tmp_path))
    assert checked.leaks.filter(severity="stop").select("test", "source").rows() == [(test, source)]
    assert source in str(checked.problem)


FLOWSHEET, NOTES = WORLD["FLOWSHEET"], WORLD["notes"]
IS_AMONG_MOST = pl.col("subject_id").str.contains("[0-5]$")


@pytest.mark.parametrize(
    ("world", "expected"),
    [
        (
            changed(WORLD, "FLOWSHEET", IS_CASE, numeric_value=pl.col("numeric_value") + DRAW - 0.5),
            ("stop", "different_recording", "vital"),
        ),
        (
            WORLD
            | {"FLOWSHEET": FLOWSHEET.with_columns(known_at=pl.col("time") + pl.duration(hours=1 + 9 * ~IS_CASE))},
            ("stop", "different_recording", "vital"),
        ),
        (
            WORLD | {"FLOWSHEET": pl.concat([FLOWSHEET, FLOWSHEET.filter(IS_CASE)])},
            ("stop", "different_recording", "vital"),
        ),
        (changed(WORLD, "notes", ~IS_CASE, text=pl.col("text").str.head(60)), ("warn", "different_recording", "note")),
        (WORLD | {"notes": NOTES.filter(IS_CASE | ~IS_AMONG_MOST)}, ("warn", "one_class_source", "notes")),
        (with_row(WORLD, "BIOBANK", ~IS_CASE & IS_AMONG_MOST), ("warn", "confined_code", "BIOBANK")),
        (with_sentence(WORLD, "Exported.", ~IS_CASE & IS_AMONG_MOST), ("warn", "confined_phrase", "exported")),
    ],
    ids=["decimals", "delay", "repeats", "cut notes", "many controls lack notes", "controls' code", "controls' stamp"],
)
def test_a_difference_in_how_the_classes_are_recorded_is_named(world, expected, tmp_path):
    assert expected in findings(study_of(world, tmp_path))


NUMBER = pl.col("subject_id").str.strip_prefix("p").cast(pl.Int64)
IS_AMONG_FEW = NUMBER % 5 == 0


def test_a_warning_in_training_does_not_hide_a_stop_in_the_held_out_split(tmp_path):
    is_held_out = NUMBER >= 900
    world = WORLD | {"ORDER_MED": WORLD["ORDER_MED"].filter(IS_CASE | (IS_AMONG_FEW & ~is_held_out))}
    split = pl.when(is_held_out).then(pl.lit("held_out")).otherwise(pl.lit("train"))
    WORLD["subjects"].select("subject_id", split=split).write_csv(tmp_path / "own_splits.csv")
    checked = forechart.check(study_of(world, tmp_path / "data", split={"path": tmp_path / "own_splits.csv"}))
    assert checked.leaks.filter(test="one_class_source")["severity"].to_list() == ["stop"]
    assert "In the split 'held_out'" in str(checked.problem)


def test_a_warning_on_a_source_leaves_its_codes_and_phrases_named_and_an_accepted_stop_does_not(tmp_path):
    world = with_sentence(WORLD, "Kestrel.", IS_CASE & (DRAW < 0.1))
    world = changed(world, "ORDER_MED", IS_CASE & (DRAW < 0.2), code=pl.lit("kit"))

    def found(has_rows, folder):
        uneven = world | {name: world[name].filter(has_rows) for name in ("ORDER_MED", "notes")}
        return set(findings(study_of(uneven, tmp_path / folder, leaks={"accept": ["ORDER_MED", "notes"]})))

    sources = ("ORDER_MED.csv (events 2)", "notes")
    named = {("warn", "confined_code", "kit"), ("warn", "confined_phrase", "kestrel")}
    assert found(IS_CASE | IS_AMONG_FEW, "warned") >= named | {("warn", "one_class_source", one) for one in sources}
    stopped = {finding for finding in found(IS_CASE, "stopped") if finding[1] != "decisive_feature"}
    assert stopped == {("stop", "one_class_source", one) for one in sources}


def test_codes_beyond_those_with_a_finding_of_their_own_are_listed_for_each_class(tmp_path, monkeypatch):
    monkeypatch.setattr(confined, "_MAX_CODES", 1)
    monkeypatch.setattr(confined, "_MAX_OTHER_CODES", 2)
    world = WORLD
    for code in ("A1", "A2", "A3", "A4"):
        world = with_row(world, code, IS_CASE & (DRAW < 0.04))
    for code in ("B1", "B2"):
        world = with_row(world, code, ~IS_CASE & (DRAW < 0.06))
    found = dict(forechart.check(study_of(world, tmp_path)).leaks.select("source", "finding").iter_rows())
    assert "A1" in found and "confined to cases: 'A2', 'A3' and 1 more." in found["other codes of cases"]
    assert "B1" in found and "confined to controls: 'B2'." in found["other codes of controls"]


def test_phrases_are_counted_as_by_an_obvious_loop_from_one_reading_of_the_notes(monkeypatch):
    read = []
    monkeypatch.setattr(batching, "_BYTES_PER_BATCH", 30)
    monkeypatch.setattr(
        phrases, "find_terms", lambda texts, **how: read.extend(texts) or tokens.find_terms(texts, **how)
    )
    words = np.random.default_rng(0).choice(["fever", "coughing", "rash"], (30, 2)).tolist()
    notes = {str(n): [f"{first} {second}", f"{first}. {n}"] for n, (first, second) in enumerate(words) if n % 7}
    events = [note(text, at, subject=subject) for subject, texts in notes.items() for at, text in enumerate(texts)]
    events += [note("not yet known", 9, subject=str(n)) for n in range(30)]
    moments = pl.concat([moments_at(5, subject=str(n)) for n in range(30)])
    drawn = sample.Sample(timeline_of(events, shards=3), SimpleNamespace(moments=moments))

    is_positive = np.arange(30) % 3 == 0
    having = defaultdict(set)
    for subject in map(int, notes):
        for phrase in (*words[subject], " ".join(words[subject])):
            having[phrase].add(subject)
    for classes in Classes(is_positive, ~is_positive, ("cases", "controls")).both_ways():
        assert set(count_phrases(drawn, classes).drop("column").rows()) == {
            (phrase, classes.positive[list(who)].sum(), classes.negative[list(who)].sum())
            for phrase, who in having.items()
            if len(who) >= 3
        }
    columns = drawn.phrases.columns(np.arange(len(drawn.phrases.names))).T
    assert [set(np.flatnonzero(column)) for column in columns] == [having[name] for name in drawn.phrases.names]
    assert len(read) == len(notes)


def test_a_phrase_at_the_least_count_is_not_said_to_be_in_hardly_any_notes_of_both_classes():
    events = [note("admitted" if n < 12 else "seen", 0, subject=str(n)) for n in range(1200)]
    moments = moments_at(5).drop("subject_id").join(pl.DataFrame({"subject_id": map(str, range(1200))}), how="cross")
    drawn = sample.Sample(timeline_of(events), SimpleNamespace(moments=moments))
    is_case = np.arange(1200) < 410
    items = confined.ConfinedItems(drawn, Classes(is_case, ~is_case, ("cases", "controls")), 0.3, 0.03, 10)
    (finding,) = items.phrases([])
    assert "a few cases and hardly any controls have 'admitted'" in finding.finding


def test_a_common_sign_and_a_mistyped_system_are_pointed_out(tmp_path):
    study = study_of(with_sentence(WORLD, "Her husband hit her.", DRAW < 0.04), tmp_path)
    (tmp_path / "own.toml").write_text('extend = "ipv"\n[hidden_codes]\nORDERS = ["7"]\n[[screens]]\nname = "own"')
    study["task"]["condition"] = str(tmp_path / "own.toml")
    warnings = " ".join(forechart.check(study).warnings)
    assert "'ORDERS'" in warnings and "never a sign" in warnings
    assert "Over a fifth of the subjects have a note" in warnings


def test_a_table_that_is_split_into_a_file_for_each_class_is_no_leak(tmp_path):
    medications = WORLD["ORDER_MED"]
    world = WORLD | {"ORDER_MED": medications.filter(IS_CASE), "ORDER_MED_2": medications.filter(~IS_CASE)}
    assert findings(study_of(world, tmp_path)) == []


def test_a_stop_comes_before_training_and_a_review_can_accept_it(tmp_path):
    study = study_of(ONLY_CASES_MEDICATED, tmp_path / "data")
    (tmp_path / "study.toml").write_text(tomli_w.dumps(study))
    code, printed = command("run", tmp_path / "study.toml", "--out", tmp_path / "run")
    assert code != 0 and "ORDER_MED.csv" in printed and "Extract it for everyone" in printed
    assert pl.read_csv(tmp_path / "run/leaks.csv").columns == ["severity", "test", "source", "finding"]
    assert not (tmp_path / "run/models").exists()
    assert "sertraline" in forechart.review(tmp_path / "run", tmp_path / "review.html").read_text()

    run = forechart.run(study | {"leaks": {"accept": ["order_med", "mistyped"]}}, tmp_path / "run")
    report = run.report.read_text()
    assert report.index("Accepted after review") < report.index('id="headline"')
    assert "ORDER_MED" not in report and "events 2" in report
    assert any("match no finding" in warning for warning in run.warnings)

    with pytest.raises(forechart.StudyError):  # and no report outlives its acceptance
        forechart.run(study, tmp_path / "run")
    assert not run.report.exists()
    with pytest.raises(forechart.StudyError, match="differs by outcome"):
        forechart.validate(tmp_path / "run/models/trees", study, tmp_path / "validation", new_subjects=True)


def test_what_only_a_minority_of_cases_have_is_named_and_shown_for_review(tmp_path):
    world = with_sentence(WORLD, "Given the Kestrel booklet.", IS_CASE & (DRAW < 0.06))
    world = with_row(world, "PATHWAY 7", IS_CASE & (DRAW > 0.94))
    world = with_row(world, "DISPOSITION", IS_CASE & DRAW.is_between(0.4, 0.46), "Annex")
    world = with_row(world, "DISPOSITION", DRAW < 0.3, "Home")
    world = with_sentence(world, "Her boyfriend punched her.", DRAW.is_between(0.5, 0.505))
    run = forechart.run(study_of(world, tmp_path / "data"), tmp_path / "run")
    assert set(run.leaks["severity"]) == {"warn"}
    assert run.leaks["test"].sort().to_list() == ["confined_code", "confined_code", "confined_phrase"]
    for name in ("PATHWAY 7", "Annex", "kestrel"):
        assert name in " ".join(run.leaks["finding"]) and name in run.report.read_text()

    assert command("review", run.path, "--out", tmp_path / "review.html")[0] == 0
    page = (tmp_path / "review.html").read_text()
    assert stat.S_IMODE((tmp_path / "review.html").stat().st_mode) == 0o600
    for shown in ("Given the Kestrel booklet.", "PATHWAY 7", "Her boyfriend punched her.", "Denies domestic violence."):
        assert shown in page
    charts, key = page[page.index("Chart 1") :].split("The key")
    errors = re.findall(r">(a miss|a false alarm)</td><td[^>]*>(\w+)<", key)
    is_case = dict(run.cohort.filter(split="tuning").select("subject_id", "is_case").iter_rows())
    assert errors and all(is_case[subject] == (kind == "a miss") for kind, subject in errors)
    assert not any(f">{word}<" in charts for error in errors for word in error)
    with pytest.raises(forechart.InputError, match="may be shared"):
        forechart.review(run.path, run.report)


@pytest.mark.slow
def test_a_strong_visit_pattern_is_named_also_when_the_run_is_resumed(tmp_path):
    study = study_of(with_visits_where(WORLD, IS_CASE | (DRAW < 0.25)), tmp_path / "data")
    for _ in range(2):
        assert "visit_pattern" in forechart.run(study, tmp_path / "run").leaks["source"]


def test_give_aways_that_redaction_knows_score_at_chance_and_raise_nothing(tmp_path):
    world = with_sentence(WORLD, "Seen by the advocate, who gave her the shelter's number.", IS_CASE & (DRAW < 0.6))
    world = with_row(world, "REFERRAL TO SAFE HARBOR", IS_CASE & (DRAW < 0.4))
    run = forechart.run(study_of(world, tmp_path / "data"), tmp_path / "run")
    assert auroc(run)["low"] < 0.5 < auroc(run)["high"]
    assert run.leaks.is_empty() and "The leak checks found nothing." in run.report.read_text()


def test_disclosures_end_follow_up_and_rule_out_controls_without_telling_the_two_apart(tmp_path):
    world = with_sentence(WORLD, "Her husband hit her.", DRAW < 0.01)
    world = with_row(world, "IPV screen", DRAW > 0.99, "positive")
    world = with_row(world, "IPV screen", DRAW.is_between(0.3, 0.6), "negative")
    study = study_of(world, tmp_path / "data")
    run = forechart.run(study, tmp_path / "run")
    first_signs = WORLD["notes"].filter(~DRAW.is_between(0.01, 0.99)).group_by("subject_id").agg(pl.col("time").min())
    with_signs = run.cohort.join(first_signs, on="subject_id")
    assert with_signs.height > 5 and with_signs["is_case"].all()
    assert (with_signs["index_date"] <= with_signs["time"]).all()
    for model in ("trees", "visit_pattern"):
        assert auroc(run, model)["low"] < 0.5 < auroc(run, model)["high"]

    steps = dict(forechart.check(study).flow.select("step", "excluded").iter_rows())
    ruled_out = first_signs.join(WORLD["subjects"].filter(~IS_CASE), on="subject_id").height
    assert steps["with a positive screen"] + steps["with a note that affirms it"] == ruled_out
    assert steps["from an earlier positive screen, or note that affirms it"] > 0


def test_real_signal_raises_nothing(tmp_path):
    is_hurt = pl.when(IS_CASE).then(0.3).otherwise(0.04) > DRAW
    world = with_sentence(changed(WORLD, "DX", is_hurt, code=pl.lit("S00.83XA")), "Bruise on the cheek.", is_hurt)
    run = forechart.run(study_of(world, tmp_path / "data"), tmp_path / "run")
    assert auroc(run)["low"] > 0.6 and run.leaks.is_empty()


@pytest.mark.parametrize(("code", "cause"), [(pl.lit("104233"), "no code system"), (CODE, "cut too short")])
def test_diagnoses_that_no_case_code_could_match_stop_the_study(code, cause, tmp_path):
    categories = WORLD["DX"].with_columns(code=pl.format("J{}", (DRAW * 40 + 10).cast(pl.Int32)))
    study = study_of(WORLD | {"DX": categories.with_columns(code=code)}, tmp_path)
    if cause == "no code system":
        study["data"]["events"][0]["code_system"] = "DX_ID"
    assert cause in str(forechart.check(study).problem)
    (tmp_path / "own.toml").write_text('extend = "ipv"\n[case_codes]\nDX_ID = ["7"]\nICD10CM = ["Y07"]')
    study["task"]["condition"] = str(tmp_path / "own.toml")
    assert forechart.check(study).problem is None


def timed_study(folder, hours_of):
    """A study of 200 stays of 3 to 9 days, whose moments are at `hours_of(has_outcome, length_in_hours)`."""
    rng = np.random.default_rng(0)
    starts = [datetime(2020, 1, 1) + timedelta(minutes=int(minutes)) for minutes in rng.integers(500_000, size=200)]
    lengths = rng.integers(72, 216, 200).tolist()
    stays = [(str(n), str(n), start, start + timedelta(hours=lengths[n])) for n, start in enumerate(starts)]
    labels = [
        (str(n), start + timedelta(hours=hours), n % 3 == 0 and hours == hours_of(True, lengths[n])[-1])
        for n, start in enumerate(starts)
        for hours in hours_of(n % 3 == 0, lengths[n])
    ]
    stays = pl.DataFrame(stays, ["subject_id", "stay_id", "start", "end"], orient="row")
    stays.write_csv(folder / "stays.csv")
    stays.select("subject_id", time="start", code=pl.lit("pulse"), numeric_value=70).write_csv(folder / "events.csv")
    pl.DataFrame(labels, ["subject_id", "prediction_time", "boolean_value"], orient="row").write_csv(
        folder / "labels.csv"
    )
    return {"data": {"format": "tables", "path": folder}, "task": {"kind": "labels", "path": folder / "labels.csv"}}


@pytest.mark.parametrize(
    ("hours_of", "is_stopped"),
    [
        (lambda positive, length: [48 if positive else length], True),
        (lambda positive, length: [length - 24 if positive else length * 7 % 70], True),
        (lambda positive, length: [length % 20 + (30 if positive else 15)], True),
        (lambda positive, length: [48], False),
        (lambda positive, length: [length], False),
        (lambda positive, length: list(range(6, 30 if positive else length, 6)), False),
    ],
    ids=[
        "48 hours or discharge",
        "a day before the end",
        "later",
        "48 hours",
        "discharge",
        "every 6 hours until onset",
    ],
)
def test_a_time_of_prediction_that_depends_on_the_outcome(hours_of, is_stopped, tmp_path):
    stops = [finding for finding in findings(timed_study(tmp_path, hours_of)) if finding[0] == "stop"]
    assert stops == [("stop", "prediction_time", "prediction_time")] * is_stopped


def returning_study(folder, *, names_stays, leaks):
    """A study with random labels, in which a fifth of the patients return monthly and get a drug from then on."""
    rng = np.random.default_rng(0)
    stays = pl.DataFrame(
        [
            (str(subject), f"{subject}-{number}", datetime(2020, 1, 1, 8) + timedelta(days=30 * number), number > 0)
            for subject in range(800)
            for number in range(1 if subject % 5 else 12)
        ],
        ["subject_id", "stay_id", "start", "is_return"],
        orient="row",
    )
    stays = stays.with_columns(end=pl.col("start") + timedelta(days=3), boolean_value=rng.random(stays.height) < 0.3)
    given = {"saline": pl.lit(True), "heparin": pl.col("is_return"), "antidote": pl.col("boolean_value") & leaks}
    events = pl.concat(
        stays.filter(who).select("subject_id", time="start", code=pl.lit(drug), kind=pl.lit("medication"))
        for drug, who in given.items()
    )
    labels = stays.select("subject_id", "stay_id", "boolean_value", prediction_time=pl.col("start") + timedelta(days=1))
    stays.select("subject_id", "stay_id", "start", "end").write_csv(folder / "stays.csv")
    events.write_csv(folder / "events.csv")
    (labels if names_stays else labels.drop("stay_id")).write_csv(folder / "labels.csv")
    return {"data": {"format": "tables", "path": folder}, "task": {"kind": "labels", "path": folder / "labels.csv"}}


@pytest.mark.parametrize(("names_stays", "leaks"), [(True, False), (False, False), (True, True)])
def test_returning_often_is_no_leak_in_a_label_table_and_hides_none(names_stays, leaks, tmp_path):
    found = findings(returning_study(tmp_path, names_stays=names_stays, leaks=leaks))
    assert ("warn", "confined_code", "antidote") in found if leaks else not found


def many_label_study(folder, spoil):
    """A study of 12 labels, each with its own drug. One has a dialysis table, and one is mostly treated in an ICU."""
    rng = np.random.default_rng(0)
    rates = {f"L{n}": 0.4 - 0.025 * n for n in range(12)}
    people = pl.DataFrame({label: rng.random(600) < rate for label, rate in rates.items()}).with_columns(
        subject_id=pl.int_range(600).cast(pl.String), time=datetime(2020, 1, 1, 8), draw=rng.random(600)
    )

    def rows(who, *codes):
        return pl.concat(people.filter(who).select("subject_id", "time", code=pl.lit(code)) for code in codes)

    tables = {
        "vitals": rows(pl.lit(True), "pulse", "weight").with_columns(kind=pl.lit("vital")),
        "drugs": pl.concat(rows(pl.col(label), f"drug for {label}") for label in rates),
        "dialysis": rows(pl.col("L1"), "dialysis"),
        "icu": rows(pl.when("L2").then(0.9).otherwise(0.03) > DRAW, "ventilator", "arterial line"),
    }
    tables |= spoil(rows, tables)
    for name, table in tables.items():
        table.write_csv(folder / f"{name}.csv")
    labels = people.unpivot(list(rates), index="subject_id", variable_name="label", value_name="boolean_value")
    labels.with_columns(prediction_time=datetime(2020, 1, 3)).write_csv(folder / "labels.csv")
    data = {"format": "tables", "path": folder, "events": [{"files": f"{name}.csv"} for name in tables]}
    return {"data": data, "task": {"kind": "labels", "path": folder / "labels.csv"}}


def with_dates_alone(rows, tables):
    has_label = pl.col("subject_id").is_in(rows(pl.col("L0"), "")["subject_id"].implode())
    time = pl.when(has_label).then(pl.col("time").dt.truncate("1d")).otherwise("time")
    return {"vitals": tables["vitals"].with_columns(time=time)}


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda rows, _: {}, None),
        (lambda rows, _: {"pulled": rows(pl.col("L0"), "a", "b")}, ("one_class_source", "pulled.csv (events 5)")),
        (lambda rows, _: {"pulled": rows(pl.col("L11"), "a", "b")}, ("one_class_source", "pulled.csv (events 5)")),
        (with_dates_alone, ("time_precision", "vitals.csv (events 1)")),
    ],
    ids=["honest", "pulled for the commonest label", "pulled for the rarest label", "dates alone"],
)
def test_among_many_labels_only_overwhelming_evidence_stops_a_study(spoil, expected, tmp_path):
    found = findings(many_label_study(tmp_path, spoil))
    assert [finding[1:] for finding in found if finding[0] == "stop"] == [expected] * bool(expected)
    assert ("warn", "one_class_source", "icu.csv (events 4)") in found
