import re
from dataclasses import replace

import polars as pl

import forechart
from forechart.report import page
from forechart.report.spreadsheet import escape_formulas
from support import shown_table


def words_of(run):
    text = re.sub(r"<style>.*?</style>|src=\"data:[^\"]*\"", "", run.report.read_text(), flags=re.DOTALL)
    figures = "".join(
        re.findall(r">([^<]+)</text>", "".join(path.read_text() for path in (run.path / "figures").iterdir()))
    )
    return re.sub(r"[0-9a-f]{64}", "", text + figures)


def test_the_report_holds_no_id_date_path_or_note_text(screening_run, forecast_run):
    for run in (screening_run, forecast_run):
        words = words_of(run)
        assert "This data is synthetic" in words
        assert not re.search(r"\d{4}-\d\d-\d\d|\b\d{6}\b|Slept well|check-up", words)
        assert str(run.path.parent) not in words


def test_small_counts_are_suppressed_in_the_page_and_its_tables(screening_run):
    # With three controls per case, 43 subjects are fewer than 11 matched sets.
    for name, hidden in {"characteristics": "≤43", "flow_development": "≤10", "balance_development": "≤10"}.items():
        cells = shown_table(screening_run.path / f"tables/{name}.csv").unpivot()["value"]
        assert cells.str.contains(hidden).any()
        assert not cells.str.contains(r"^([1-9]|10)( \(|$)").any()


def test_the_figures_on_the_page_are_the_runs_own(screening_run, forecast_run):
    for run, metric in ((screening_run, "auroc"), (forecast_run, "micro_auroc")):
        for value, low, high in (
            run.metrics.filter(pl.col("split") != "tuning", metric=metric, subgroup="all")
            .filter(pl.col("positive_subjects") > 10)
            .select("value", "low", "high")
            .iter_rows()
        ):
            assert f"{value:.3f} <small>{low:.3f} to {high:.3f}</small>" in run.report.read_text()


def test_a_formula_stays_text_in_a_table():
    cells = ["=1+1", "@SUM(A1)", "-2+3", " +cmd", "-12", "plain"]
    ids = escape_formulas(pl.DataFrame({"subject_id": ["-x0", "+44_1", "-cmd|x!A0", "=1"]}))
    assert ids["subject_id"].to_list() == ["-x0", "+44_1", "'-cmd|x!A0", "'=1"]
    assert escape_formulas(pl.DataFrame({"cell": cells}))["cell"].to_list() == [
        "'=1+1",
        "'@SUM(A1)",
        "'-2+3",
        "' +cmd",
        "-12",
        "plain",
    ]


def test_published_rows_are_shown_only_for_the_benchmark_and_marked(
    forecast_study, forecast_run, tmp_path, monkeypatch
):
    import shutil

    assert "published" not in words_of(forecast_run)
    copy, write = shutil.copytree(forecast_run.path, tmp_path / "run"), page.write_report
    (copy / "report.html").unlink()
    monkeypatch.setattr(
        page,
        "write_report",
        lambda findings, folder: write(replace(findings, is_paper_benchmark=True), folder),
    )
    table = shown_table(forechart.run(forecast_study, copy).path / "tables/table_1.csv")
    assert table.filter(Model="MIHST (published)").select("end F1", "end AUC", "end P@5").row(0) == (
        "66.0",
        "93.5",
        "65.0",
    )
    assert "were not measured here" in (copy / "report.html").read_text()
