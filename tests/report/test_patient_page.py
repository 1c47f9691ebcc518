"""The patient page, as a clinician meets it in a browser."""

import re
from dataclasses import replace
from datetime import datetime

import polars as pl
import pytest

import forechart
from forechart.pipeline.explain_subject import places_shown
from forechart.tasks.redaction.condition import Condition
from forechart.tasks.redaction.rules import Redaction
from pages import LAPTOP, PHONE, accessibility_faults, opened, printed_pages, resize
from support import hour, read
from ward import moments_of, replaced, ward_of

pytestmark = pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")

WARD = ward_of(3, seed=1)
ILL = "1-0"
DISCLOSURE = "States that her boyfriend hit her."
JARGON = re.compile(r"\de[+-]\d|variance|deviation|log-odds|logit|raw score|LAB/|strongest notes", re.IGNORECASE)


@pytest.fixture
def page_of(browser, tmp_path):
    def explain(model, data, subject, **options):
        explain.last = forechart.explain(model, data, subject, out=tmp_path / "patient.html", **options)
        return opened(browser, tmp_path / "patient.html")

    return explain


@pytest.fixture(scope="module")
def screen(screening_run):
    return screening_run.model("fusion")


@pytest.fixture(scope="module")
def clinic(screening_study):
    """A woman of the screening demo with many visits, whose notes and codes are replaced by ordinary ones."""
    names = ("subjects", "stays", "events", "notes")
    tables = {name: pl.read_csv(screening_study.data.path / f"{name}.csv", infer_schema=False) for name in names}
    women = tables["subjects"].filter(pl.col("birth_date") < "1990", sex="F")
    visits = tables["stays"].join(women, on="subject_id")["subject_id"].value_counts().sort("count", "subject_id")
    own = {name: table.filter(subject_id=visits["subject_id"][-1]) for name, table in tables.items()}
    own["notes"] = own["notes"].remove(note_type="Social work").with_columns(text=pl.lit("Cough. Appears well."))
    own["events"] = own["events"].with_columns(
        code=pl.when(pl.col("code_system").str.starts_with("ICD")).then(pl.lit("J06.9")).otherwise("code"),
        code_system=pl.col("code_system").replace("ICD9CM", "ICD10CM"),
    )
    return {name: table.with_columns(subject_id=pl.lit("7")) for name, table in own.items()}


def with_note(data, text, time=None, note_type="Progress"):
    last = data["notes"].sort("time").tail(1)
    note = last.with_columns(text=pl.lit(text), note_type=pl.lit(note_type), time=pl.lit(time or last["time"][0]))
    return data | {"notes": pl.concat([data["notes"], note])}


def amounts(page, rows):
    """Return the numbers in the right-hand column of the reasons. A word there stands for less than one point."""
    cells = page.locator(f"#reasons {rows} .amount").all_inner_texts()
    bounds = {"<1": "0", ">99": "100"}
    cells = (cell.strip().rstrip("%").replace("\u2212", "-") for cell in cells if "slightly" not in cell)
    return [float(bounds.get(cell, cell)) for cell in cells]


def test_a_disclosure_comes_before_the_score_and_stays_in_the_real_chart(page_of, screen, clinic):
    data = with_note(
        with_note(clinic, f"🙂 Low back pain. {DISCLOSURE}"), "Met with her alone.", note_type="Social work"
    )
    with page_of(screen, data, "7") as page:
        record, verdict = (page.locator(name).bounding_box() for name in ("#record", "#verdict"))
        assert "a disclosure" in page.inner_text("#record h2") and DISCLOSURE in page.inner_text("#record")
        assert record["y"] + record["height"] <= verdict["y"] < LAPTOP["height"]
        assert f"🙂 Low back pain. {DISCLOSURE}" in page.inner_text("#entries")
        assert {DISCLOSURE, "Met with her alone."} <= set(page.locator("#entries .unread").all_inner_texts())
        resize(page, PHONE)
        assert accessibility_faults(page) == {}
        page.click("#first")
        assert page.is_hidden("#record") and "boyfriend" not in page.text_content(".sheet")


def test_a_negative_screen_is_marked_as_unread_and_is_no_disclosure(page_of, screen, clinic):
    with page_of(screen, with_note(clinic, "Cough. Denies domestic violence."), "7") as page:
        assert "Denies domestic violence." in page.inner_text("#withheld")
        assert page.is_hidden("#record") and "disclosure" not in page.inner_text(".sheet").lower()


def test_a_mention_is_listed_whichever_rule_withholds_it(page_of, screen, clinic):
    report = "INDICATION: Denies domestic violence.\nFINDINGS: No fracture."
    data = with_note(with_note(clinic, report, note_type="Radiology"), "Feels safe at home. Denies abuse by partner.")
    with page_of(screen, data, "7") as page:
        assert sorted(page.locator("#withheld q").all_inner_texts()) == [
            "Feels safe at home. Denies abuse by partner.",
            "INDICATION: Denies domestic violence.",
        ]


def test_later_codes_leave_the_disclosure_in_the_box_and_a_screen_has_its_name(page_of, screen, clinic):
    last = clinic["events"].sort("time").tail(1).with_columns(kind=None, numeric_value=pl.lit("2"), unit=None)
    codes = {"76504-0": "LOINC", "T74.11XA": "ICD10CM", "Z69.11": "ICD10CM", "Z91.410": "ICD10CM"}
    coded = [last.with_columns(code=pl.lit(code), code_system=pl.lit(system)) for code, system in codes.items()]
    data = with_note(clinic, DISCLOSURE, clinic["notes"]["time"].min())
    with page_of(screen, data | {"events": pl.concat([data["events"], *coded])}, "7") as page:
        assert DISCLOSURE in page.inner_text("#signs li >> nth=0")
        assert "HARK, total (LOINC 76504-0): 2" in page.inner_text("#signs")


def test_a_record_with_only_a_date_gets_no_time_of_day(page_of, screen, clinic):
    with page_of(screen, with_note(clinic, "Cough.", "2031-01-01"), "7") as page:
        assert "1 Jan 2031, on the chart from 23:59" in page.inner_text(".entry h3")


def test_a_record_is_shown_after_the_last_score_and_with_no_score(page_of, browser, screen, clinic, tmp_path):
    late = with_note(clinic, DISCLOSURE, "2031-01-01 10:00", "Social work")
    with page_of(screen, late, "7") as page:
        assert DISCLOSURE in page.inner_text("#record") and "The score is from" in page.inner_text("#timing")
        assert "NOT READ" in page.inner_text(".entry h3")
    forechart.explain(screen, late, "7", at=datetime(2030, 12, 31, 23, 59), out=tmp_path / "before.html")
    assert "boyfriend" not in (tmp_path / "before.html").read_text()

    with pytest.raises(forechart.InputError, match="sex is outside"):
        page_of(screen, replaced(late, "subjects", sex={"F": "M"}), "7")
    with opened(browser, tmp_path / "patient.html") as page:
        assert DISCLOSURE in page.inner_text("#record") and "sex is outside" in page.inner_text("#no-score")


def test_a_case_code_is_a_record_and_each_condition_has_its_own_words(page_of, screen, clinic):
    falls = Condition(name="falls", case_codes={"ICD10CM": ["J06"]}, wording={"next_step": "Check her gait."})
    rules = screen.task.rules.model_copy(update={"condition": falls, "classifier": None})
    with page_of(replace(screen, task=screen.task.model_copy(update={"rules": rules})), clinic, "7") as page:
        assert page.inner_text("#record h2") == "The chart records falls: a diagnosis code"
        assert "Check her gait." in page.inner_text("#record")
        assert not re.search("abuse|partner|disclos", page.inner_text(".sheet"), re.IGNORECASE)


@pytest.mark.parametrize(("threshold", "side", "advice"), [(1e-4, "At or above", "alone"), (0.999, "Below", "is safe")])
def test_a_screening_score_stands_against_its_threshold(page_of, screen, clinic, threshold, side, advice):
    calibration = screen.card.calibration.model_copy(update={"threshold": threshold})
    with page_of(
        replace(screen, card=screen.card.model_copy(update={"calibration": calibration})), clinic, "7"
    ) as page:
        assert re.fullmatch(
            rf"Screening score \S+ of 100\s+{side} the threshold of [\d.]+", page.inner_text("#verdict")
        )
        assert advice in page.inner_text("#scores") and "%" not in page.inner_text("#scores")


def test_there_is_one_figure_and_its_reasons_add_up(page_of, screen, clinic):
    data = with_note(clinic, "Bruise on the cheek. Sleeping poorly and seems withdrawn.", clinic["notes"]["time"].min())
    with page_of(screen, data, "7") as page:
        (total,) = amounts(page, ".total")
        assert total == pytest.approx(100 * page_of.last.predictions["probability"][-1], abs=0.5)
        assert page.inner_text("#verdict b") == page.inner_text(".total .amount")
        assert sum(amounts(page, ".row:not(.total)")) == pytest.approx(total)
        assert amounts(page, ".raises") and min(amounts(page, ".raises")) > 0
        assert not JARGON.search(page.inner_text(".sheet"))
        assert not re.search("not recorded|none", " ".join(page.locator(".reason:has(b, button)").all_inner_texts()))


def test_each_moment_has_its_own_codes_and_any_code_can_be_chosen(page_of, forecast_run, hospital, monkeypatch):
    monkeypatch.setattr("forechart.pipeline.explain_subject._MAX_LABELS_ALL_EXPLAINED", 0)
    monkeypatch.setattr("forechart.pipeline.explain_subject._LIKELIEST_EXPLAINED", 3)
    model = forecast_run.model("ensemble")
    every = forechart.explain(model, hospital, "3", labels=model.card.labels).predictions
    ranked = every.sort("prediction_time", "probability", descending=[False, True]).partition_by("prediction_time")
    codes = [[label.partition("/")[2] for label in moment["label"]] for moment in ranked]
    assert codes[0][:2] != codes[-1][:2]
    with page_of(model, hospital, "3", top=2) as page:
        assert page.locator("#labels small").all_inner_texts() == codes[-1][:2]
        page.click("#first")
        assert page.locator("#labels small").all_inner_texts() == codes[0][:2]
        for code, has_reasons in ((codes[0][2], True), (codes[0][-1], False)):
            page.fill("#search", code)
            page.press("#search", "Enter")
            assert page.inner_text("#labels [aria-pressed=true] small") == code
            assert (page.is_visible(".total"), page.is_hidden("#no-reasons")) == (has_reasons, has_reasons)
        assert page.inner_text("#label-option").endswith(code)
        assert accessibility_faults(page) == {}


def test_a_model_without_attributions_says_what_deleting_each_reason_does(page_of, ward_run):
    class HighestLactate:
        def predict(self, charts):
            return [(chart.events.filter(code="LAB/lac")["numeric_value"].max() or 1) / 10 for chart in charts]

    model = ward_run.model("events")
    card = model.card.model_copy(update={"calibration": type(model.card.calibration)()})
    with page_of(replace(model, card=card, estimator=HighestLactate()), WARD, ILL, at=hour(26)) as page:
        assert page.locator(".reason .amount").all_inner_texts() == ["Without it: 10"]
        assert page.locator(".total").count() == 0


def test_the_passage_that_mattered_is_marked_in_a_long_note(page_of, ward_run):
    planted, filler = "Acute kidney injury, septic shock.", "Stable, no pain.\n" * 20
    data = WARD | {"notes": WARD["notes"].with_columns(text=pl.lit(f"{filler}{planted}\n{filler}"))}
    data["notes"] = data["notes"].filter(note_type="Progress")
    for name in ("vectors", "terms"):
        model = ward_run.model(name)
        evidence = forechart.explain(model, data, ILL, at=hour(26)).evidence.filter(modality="notes")
        quoted = evidence["detail"][0]
        assert len(quoted) < 150 and (planted in quoted) == (evidence["share"][0] > 0)
    with page_of(model, data, ILL, at=hour(26)) as page:
        assert page.locator("#entries mark").all_inner_texts() == [planted]


def test_a_note_that_counts_as_a_whole_is_quoted_by_its_telling_sentence(ward_run):
    class ReadsSepsis:
        def predict(self, charts):
            return [0.1 + 0.8 * chart.events["text_value"].str.contains("bacteremia").any() for chart in charts]

    filler = "Stable, no pain. " * 20
    data = with_note(WARD, f"{filler}Now with bacteremia. {filler}", hour(3))
    model, subject = replace(ward_run.model("terms"), estimator=ReadsSepsis()), data["notes"]["subject_id"][-1]
    assert forechart.explain(model, data, subject, at=hour(26)).evidence["detail"][0] == "Now with bacteremia."


def test_a_draw_lists_first_the_result_that_drove_the_code(forecast_run, hospital):
    model, label = forecast_run.model("mihst"), "ICD9CM/584.9"
    moments = forecast_run.predictions.filter(model="mihst", cutoff="before_summary", label=label, outcome=True)
    (charts,) = read(hospital, "mimic3").charts(moments, model.estimator.reads())
    evidence = model.estimator.explain(charts, [model.card.labels.index(label)])
    draws = evidence.filter(pl.col("share") > 0.1, pl.col("detail").str.contains("Creatinine .blood"), source="Labs")
    strongest = draws.sort("share").unique("row", keep="last")["detail"]
    assert len(strongest) > 4 and strongest.str.contains("^(Creatinine|Urea)").mean() > 0.8


def test_lab_reasons_light_their_marks_and_codes_of_one_name_stay_apart(page_of, ward_run):
    model = ward_run.model("events")
    tabular = model.estimator.tabular
    signals = [
        one.model_copy(update={"name": "Lactate, mmol/L"}) if one.numeric else one for one in tabular.history.signals
    ]
    renamed = type(model.estimator)()
    renamed.learners = model.estimator.learners
    renamed.tabular = replace(tabular, history=type(tabular.history)(**dict(tabular.history) | {"signals": signals}))
    sources = forechart.explain(replace(model, estimator=renamed), WARD, ILL, at=hour(26)).evidence["source"]
    assert sorted(sources.filter(sources.str.contains("Lactate"))) == [
        f"Lactate, mmol/L (code {one})" for one in ("lac", "na")
    ]

    high = replaced(
        WARD, "events", numeric_value=dict.fromkeys(WARD["events"].filter(code="lac")["numeric_value"], "3.6")
    )
    with page_of(model, high, ILL, at=hour(26)) as page:
        assert "Lactate, mmol/L" in page.inner_text("#reasons") and "latest 3.6" in page.inner_text("#reasons")
        assert page.locator("#timeline .lit[data-lane=Labs]").count() == 2
        assert not JARGON.search(page.inner_text(".sheet"))


def test_a_censored_result_keeps_its_comparator(page_of, ward_run):
    is_lactate = pl.col("code") == "lac"
    result = pl.when(is_lactate).then(pl.lit(">3.6")).otherwise(pl.col("numeric_value").cast(pl.String))
    with page_of(
        ward_run.model("events"), WARD | {"events": WARD["events"].with_columns(numeric_value=result)}, ILL, at=hour(26)
    ) as page:
        assert "latest >3.6" in page.inner_text("#reasons")
        assert ": >3.6 mmol/L" in page.inner_text("#entries") and ": 3.6" not in page.inner_text("#entries")


def test_it_prints_whole_with_the_subject_and_the_warning_on_every_sheet(page_of, screen, clinic):
    lines = [f"Line {number} of a long note." for number in range(120)]
    with page_of(screen, with_note(clinic, "\n".join([*lines, DISCLOSURE])), "7") as page:
        sheets = printed_pages(page)
        assert len(sheets) > 2 and all(line in " ".join(sheets) for line in lines)
        for words in ("Subject 7", "Do not share", "The chart records"):
            assert all(words in sheet for sheet in sheets)
        assert "NOT READ" in " ".join(sheets)
        assert page.evaluate("parseFloat(getComputedStyle(document.querySelector('.bar')).borderTopWidth)") > 0


def as_shown(page):
    """Return all that the page holds but its buttons, tooltips included. Facts are numbered anew in each file."""
    return [re.sub(r"fact-\d+", "", page.inner_html(part)) for part in ("h1", "#when", "main")]


def test_a_moment_looks_the_same_whether_or_not_later_facts_exist(page_of, ward_run):
    at = pl.concat(moments_of(WARD, at=hours) for hours in (4, 7, 26))
    before = {name: WARD[name].filter(pl.col("time") <= hour(7)) for name in ("events", "notes")}
    before["stays"] = WARD["stays"].with_columns(end=pl.lit(None, pl.Datetime))
    model = ward_run.model("events")
    model = replace(model, task=model.task.model_copy(update={"rules": Redaction.of_condition("ipv")}))
    with page_of(model, before, ILL, at=at.head(6)) as page:
        expected = as_shown(page)
    with page_of(model, with_note(WARD, DISCLOSURE, hour(20)), ILL, at=at) as page:
        assert as_shown(page) != expected
        page.click("#earlier")
        assert as_shown(page) == expected


def test_the_moments_shown_so_far_do_not_depend_on_how_many_follow():
    longest = places_shown(5000)
    assert places_shown(40) == list(range(40)) and len(longest) < 130
    for count in (1, 41, 100, 777):
        assert places_shown(count) == [place for place in longest if place < count - 1] + [count - 1]


def test_a_stay_shows_no_hindsight_and_the_controls_keep_the_focus(page_of, forecast_run, hospital, tmp_path):
    model = forecast_run.model("mihst")
    moments = forechart.explain(model, hospital, "3").predictions.select("subject_id", "stay_id", "prediction_time")
    with page_of(model, hospital, "3", at=moments.unique(maintain_order=True).head(4)) as page:
        expected = as_shown(page)
    assert "Discharge diagnoses" not in (tmp_path / "patient.html").read_text()
    with page_of(model, hospital, "3") as page:
        assert "Discharge diagnoses" in page.inner_text("#entries")
        page.click("#first")
        page.press("#earlier", "Enter")
        assert page.evaluate("document.activeElement.id") == "earlier"
        for _ in range(3):
            before = page.inner_text("#when")
            page.keyboard.press("ArrowRight")
        assert as_shown(page) == expected
        page.press("#labels button >> nth=1", "Enter")
        assert page.evaluate("document.activeElement.getAttribute('aria-pressed')") == "true"
        page.click("#timeline", position={"x": page.locator("#timeline").bounding_box()["width"] - 12, "y": 30})
        assert page.inner_text("#when") == before


def test_a_quotation_shows_where_text_was_cut(ward_run, browser, tmp_path):
    model = ward_run.model("terms")
    model = replace(model, task=model.task.model_copy(update={"rules": Redaction.of_condition("ipv")}))
    text = f"Acute kidney injury\n\n{DISCLOSURE}\n\nSeptic shock.\n\nHer husband hit her again."
    data = WARD | {"notes": WARD["notes"].filter(note_type="Progress").with_columns(text=pl.lit(text))}
    quoted = "Acute kidney injury […] Septic shock. […]"
    assert f'"{quoted}"' in forechart.predict(model, data, at=moments_of(WARD))["reasons"][0]
    assert quoted in forechart.explain(model, data, ILL, at=hour(26)).evidence["detail"]

    forechart.explain(model, note=text, out=tmp_path / "note.html")
    with opened(browser, tmp_path / "note.html") as page:
        assert (
            DISCLOSURE in page.inner_text(".record") and DISCLOSURE in page.locator("#note .unread").all_inner_texts()
        )
        assert not JARGON.search(page.inner_text(".sheet")) and accessibility_faults(page) == {}
