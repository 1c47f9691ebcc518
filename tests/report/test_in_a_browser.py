from pathlib import Path

import pytest

import forechart
from pages import opened
from support import command, small_mihst, write_files


def exercise_both_pages(browser, report, patient_page):
    with opened(browser, report) as page:
        assert page.evaluate(
            "document.images.length > 2 && [...document.images].every((image) => image.naturalWidth > 0)"
        )
        page.click("nav a[href='#card']")
        page.click("summary:text('Versions')")
        assert page.is_visible("#versions")

    assert patient_page.stat().st_mode & 0o077 == 0
    with opened(browser, patient_page) as page:
        assert "Patient data" in page.inner_text(".private")
        assert page.locator("#reasons .total").count() == 1


@pytest.mark.parametrize(("name", "patients"), [pytest.param("forecast", 40, marks=pytest.mark.slow), ("screen", 900)])
def test_the_demos(browser, name, patients, tmp_path):
    code, printed = command("demo", name, "--patients", patients, "--out", tmp_path / "demo")
    assert (code, "synthetic" in printed) == (0, True), printed
    assert "\nensemble " in printed
    report, patient_page = (Path(line.split(": ", 1)[1]) for line in printed.splitlines()[-2:])
    exercise_both_pages(browser, report, patient_page)


@pytest.mark.slow
def test_a_run_on_real_records(browser, open_data, tmp_path):
    data = open_data / "mimic-iii-demo"
    study = {"data": {"format": "mimic3", "path": data}, "task": {"kind": "stay_codes", "top_codes": 5}}
    run = forechart.run(
        {**study, "models": {"trees": {"family": "haim", "inputs": "events", "windows": []}}},
        tmp_path / "run",
    )
    forechart.explain(run.model("trees"), data, "10006", out=tmp_path / "patient.html")
    exercise_both_pages(browser, run.report, tmp_path / "patient.html")


def test_markup_in_a_note_code_label_or_title_stays_text(browser, encoder, tmp_path):
    markup = "</script><b id=loose>$x_$</b>"
    write_files(
        tmp_path,
        events="subject_id,time,code,numeric_value\n"
        + "".join(f"{n},2020-01-01 10:00,={markup},{n % 2}\n" for n in range(120)),
        notes="subject_id,time,note_type,text\n"
        + "".join(f"{n},2020-01-01 11:00,{markup},{markup}\n" for n in range(120)),
        labels="subject_id,prediction_time,label,boolean_value\n"
        + "".join(f"{n},2020-01-02 10:00,{markup},{n % 2}\n" for n in range(120)),
    )
    study = {
        "data": {"format": "tables", "path": tmp_path},
        "task": {"kind": "labels", "path": tmp_path / "labels.csv"},
        "models": {
            "trees": {"family": "haim", "encoder": encoder, "search": "none"},
            "network": small_mihst(encoder),
        },
        "report": {"title": markup},
    }
    run = forechart.run(study, tmp_path / "run")
    forechart.explain(run.path / "models/network", tmp_path, "1", out=tmp_path / "patient.html")
    for path in (run.report, tmp_path / "patient.html", forechart.review(run.path, tmp_path / "review.html")):
        with opened(browser, path) as page:
            assert markup in page.inner_text("main")
            assert page.locator("#loose").count() == 0
    assert "&lt;/script&gt;&lt;b id=loose&gt;$x_$" in (run.path / "figures/shap_trees.svg").read_text()
    assert f",'={markup}" in (run.path / "tables/leak_audit.csv").read_text()
