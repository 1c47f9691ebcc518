"""Tables as numeric CSV and as LaTeX."""

import polars as pl
import pytest

from forechart.report.blocks import Table
from forechart.report.cells import as_shown, numeric_rows
from forechart.report.latex import escape, to_latex

CELLS = ["0.812 ±0.010 (0.780 to 0.843)", "\u22120.020 (\u22120.050 to 0.010)", "1,204 (31%)", "≤10", "about 40", ""]
TABLE = Table("t", "Title", ["Name", "Figure"], [["row", cell] for cell in CELLS])


@pytest.mark.quick
def test_a_cell_is_written_as_numbers_and_a_reason():
    written = pl.read_csv(numeric_rows(TABLE).write_csv(include_header=False).encode())
    assert written.columns == [
        "Name",
        *(f"Figure{part}" for part in ("", "_sd", "_low", "_high", "_percent", "_reason")),
    ]
    assert written.drop("Name").rows() == [
        (0.812, 0.01, 0.78, 0.843, None, None),
        (-0.02, None, -0.05, 0.01, None, None),
        (1204, None, None, None, 31, None),
        (None, None, None, None, None, "≤10"),
        (40, None, None, None, None, "about 40"),
        (None,) * 6,
    ]
    rejoined = [cell for _, cell in as_shown(numeric_rows(TABLE).rows())[1:]]
    assert rejoined == [CELLS[0], "-0.020 (-0.050 to 0.010)", "1204 (31%)", *CELLS[3:]]


@pytest.mark.quick
def test_users_text_stays_text_in_latex():
    text = "[a]_b & 5% \\input{x}\n^^$#~"
    escaped = r"{[}a{]}\_b \& 5\% \textbackslash{}input\{x\} \textasciicircum{}\textasciicircum{}\$\#\textasciitilde{}"
    assert escape(text) == escaped
    assert escape("β 10⁹") == r"$\beta$ 10\textsuperscript{9}"
    latex = to_latex(Table(text, text, [text] * 2, [[text] * 2], text, [(text, 2)], row_groups=[text]))
    assert latex.count(escaped) == 8 and r"\input" not in latex


def test_a_runs_results_table_has_its_metrics_as_numbers(screening_run, forecast_run):
    for run, metric in ((screening_run, "auroc"), (forecast_run, "micro_auroc")):
        results = pl.read_csv(run.path / "tables/results.csv").filter(split="held_out")
        both = results.join(run.metrics.filter(metric=metric, subgroup="all"), on=["model", "split", "cutoff"])
        assert both.height == run.metrics.filter(split="held_out").n_unique(["model", "cutoff"])
        for ours, exact in {metric: "value", f"{metric}_low": "low", "subjects": "subjects_right"}.items():
            assert both[ours].to_list() == pytest.approx(both[exact].to_list(), abs=5e-4)
        latex = (run.path / "tables/results.tex").read_text()
        assert all(words in latex for words in (r"\toprule", r"label\_frequency", "held-out split", "is synthetic"))
