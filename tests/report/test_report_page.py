"""The report as a review board reads it: on a laptop, on a phone and on paper."""

import re
import unicodedata

import polars as pl
import pytest

import forechart
from pages import LAPTOP, PHONE, accessibility_faults, opened, printed_pages, resize

A4_TEXT_WIDTH = {"width": 672, "height": 1000}  # in pixels, inside the page's margins
SMALLEST_LABEL = """() => Math.min(...[...document.images].flatMap((image) => {
    const svg = atob(image.src.split(",")[1]);
    const scale = image.clientWidth / svg.match(/viewBox="0 0 ([\\d.]+)/)[1];
    return [...svg.matchAll(/font(?:-size)?(?:: (?:700 )?|=")([\\d.]+)/g)].map((size) => scale * size[1]);
}))"""
TEXT_OUTSIDE_ITS_FIGURE = """(svg) => {
    document.body.innerHTML = svg.slice(svg.indexOf("<svg"));
    const frame = document.querySelector("svg").getBoundingClientRect();
    return [...document.querySelectorAll("text")].filter((text) => {
        const box = text.getBoundingClientRect();
        return box.width && (box.left < frame.left - 1 || box.right > frame.right + 1 || box.bottom > frame.bottom + 1);
    }).map((text) => text.textContent);
}"""


@pytest.fixture(params=["screening_run", "forecast_run"])
def run(request):
    return request.getfixturevalue(request.param)


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach((details) => { details.open = true; })")


def test_the_first_screen_answers_four_questions_and_results_come_before_participants(browser, run):
    with opened(browser, run.report) as page:
        boxes = [answer.bounding_box() for answer in page.locator(".answer").all()]
        warnings = page.locator(".banner.warnings").all()
        # Each warning of these tiny runs pushes the answers down.
        pushed = sum(banner.bounding_box()["height"] for banner in warnings)
        assert len(boxes) == 4 and max(box["y"] + box["height"] for box in boxes) - pushed < LAPTOP["height"]
        assert page.locator(".banner").first.inner_text().startswith("This data is synthetic")
        sections = page.locator("nav a").all_inner_texts()
        assert sections[0] == "Results" and sections.index("Subgroups") < sections.index("Participants")


def test_on_a_laptop_no_table_is_cut(browser, run):
    with opened(browser, run.report) as page:
        unfold(page)
        cut = "(tables) => tables.filter((table) => table.offsetWidth > table.parentElement.clientWidth + 1)"
        assert page.eval_on_selector_all("table", cut + ".map((table) => table.id)") == []


def test_on_a_phone_labels_are_readable_and_rows_keep_their_names(browser, run):
    with opened(browser, run.report) as page:
        resize(page, PHONE)
        unfold(page)
        assert 10 <= page.evaluate(SMALLEST_LABEL) < 20
        scrolled = page.eval_on_selector("#results table", "(table) => table.parentElement.scrollLeft += 9999")
        name = page.locator("#results table th[scope=row]").first.bounding_box()
        assert scrolled and 0 <= name["x"] < name["x"] + name["width"] < PHONE["width"] * 0.6


def test_no_label_of_a_figure_is_cut(browser, run):
    page = browser.new_page()
    for name in run.figures:
        assert page.evaluate(TEXT_OUTSIDE_ITS_FIGURE, run.figure(name).svg) == [], name
        if name.startswith("shap"):
            drawn = "".join(page.locator("text").all_text_contents()).replace(" ", "")
            assert all(feature.replace(" ", "") in drawn for feature in run.figure(name).data["feature"])
    page.close()


def test_labels_sort_by_keyboard(browser, forecast_run):
    exact = pl.read_csv(forecast_run.path / "tables/labels_by_model.csv").drop_nulls("mihst")
    with opened(browser, forecast_run.report) as page:
        heading = page.locator("#labels_by_model th", has=page.get_by_role("button", name="mihst"))
        column = heading.evaluate("(heading) => heading.cellIndex") + 1
        for key, order in (("Enter", "descending"), ("Space", "ascending")):
            heading.get_by_role("button").press(key)
            cells = page.locator(f"#labels_by_model tbody td:nth-child({column})").all_text_contents()
            shown = [float(cell.split()[0]) for cell in cells[: exact.height]]
            assert len(set(shown)) > 1 and shown == exact["mihst"].sort(descending=order == "descending").to_list()
            assert heading.get_attribute("aria-sort") == order


def test_it_prints_whole_on_a4(browser, screening_run, forecast_run):
    for run in (forecast_run, screening_run):
        with opened(browser, run.report) as page:
            page.emulate_media(media="print")
            resize(page, A4_TEXT_WIDTH)
            assert page.evaluate("document.documentElement.scrollWidth") <= A4_TEXT_WIDTH["width"]
            if run is screening_run:
                folded, sheets = page.locator("details th[scope=row]").all_text_contents(), printed_pages(page)
                assert all(words in sheets[0] for words in ("synthetic", "Which model is best", "leak checks"))
                text = re.sub(r"\s", "", unicodedata.normalize("NFKC", "".join(sheets)))
                assert folded and not [name for name in folded if name.isascii() and name.replace(" ", "") not in text]
            page.emulate_media(media="screen")


@pytest.mark.parametrize("size", [LAPTOP, pytest.param(PHONE, marks=pytest.mark.slow)], ids=["laptop", "phone"])
def test_axe_finds_nothing(browser, run, size):
    with opened(browser, run.report) as page:
        resize(page, size)
        page.locator("summary").first.click()
        assert accessibility_faults(page) == {}


@pytest.mark.slow
def test_axe_finds_nothing_on_the_other_pages(browser, screening_run, tmp_path):
    forechart.evaluate(screening_run.path, by="year", resamples=20, out=tmp_path / "evaluation")
    for path in (tmp_path / "evaluation/report.html", forechart.review(screening_run.path, tmp_path / "review.html")):
        with opened(browser, path) as page:
            assert accessibility_faults(page) == {}
