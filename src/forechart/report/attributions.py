"""Show what the models rely on: SHAP figures, the terms that drive them, and an ensemble's weights."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import Block, Figure, Panel, Section, Table, figure_or_reason, format_number
from forechart.report.drawing import Plotter
from forechart.results.findings import ModelFacts
from forechart.results.shareable import ShareableFindings
from forechart.typed_tables import where

_TITLES_BY_LEVEL = {"modality": "Contributions by modality", "note type": "Contributions by note type"}
_TERMS_PER_LABEL = 6  # where there are several labels


def attribution_section(findings: ShareableFindings, plotter: Plotter) -> Section:
    blocks = [*_term_tables(findings), *_shap_figures(findings, plotter), *_blend_tables(findings)]
    return Section("features", "What the models rely on", blocks)


def _term_tables(findings: ShareableFindings) -> Iterator[Table]:
    """Yield each model's strongest terms. With several labels, only the first model's table is open."""
    caption = (
        "The strongest terms come first. A term that names the outcome, or care that follows it, may be a leak. "
        "Terms show association and not cause. For a model that reads notes only through a text encoder, these are "
        "the terms that are most correlated with its score. A slash joins words that always come together, and dots "
        "mark part of a word. Words such as “the”, and labels that few training subjects have, are left out."
    )
    tables = [(model.name, where(findings.training.terms, model=model.name)) for model in findings.trained]
    tables = [(name, terms) for name, terms in tables if terms.height]
    header, title = ["Raise the score", "Lower the score"], "Words and phrases that drive the scores"
    if tables and len(findings.labels) == 1:
        rows = [[name, *_listed_terms(terms, terms.height)] for name, terms in tables]
        yield Table("terms", title, ["Model", *header], rows, caption, text_columns=3)
        return
    for index, (name, terms) in enumerate(tables):
        rows = [
            [f"{label} {findings.descriptions.get(label, '')}".strip(), *_listed_terms(of_label, _TERMS_PER_LABEL)]
            for (label,), of_label in terms.group_by("label", maintain_order=True)
        ]
        yield Table(
            f"terms_{name}", f"{title}: {name}", ["Label", *header], rows, caption, text_columns=3, folded=index > 0
        )


def _listed_terms(terms: pl.DataFrame, most: int) -> list[str]:
    """List the terms that raise the score, and those that lower it."""
    effect = pl.col("effect")
    ranked = terms.sort(effect.abs(), descending=True, maintain_order=True)
    return [", ".join(ranked.filter(is_listed)["term"].head(most)) for is_listed in (effect > 0, effect < 0)]


def _blend_tables(findings: ShareableFindings) -> Iterator[Table]:
    if findings.training.blend.height:
        rows = [[model, member, format_number(weight, 2)] for model, member, weight in findings.training.blend.rows()]
        caption = (
            "An ensemble averages its members' log-odds with these weights. The weights are fitted on the tuning "
            "split, so the ensemble's figures in that split are a little optimistic. The weights are equal if too few "
            "subjects had each outcome."
        )
        yield Table(
            "ensemble_weights", "Ensemble weights", ["Ensemble", "Member", "Weight"], rows, caption, text_columns=2
        )


def _shap_figures(findings: ShareableFindings, plotter: Plotter) -> Iterator[Block]:
    """Yield the figures of attribution by feature, modality and note type, if any model has SHAP values."""
    models = [model for model in findings.trained if where(findings.training.contributions, model=model.name).height]
    if not models:
        return
    yield _top_features_figure(findings, plotter, models)
    for level, title in _TITLES_BY_LEVEL.items():
        panels = [panel for model in models for panel in _contribution_panels(findings, plotter, model.name, level)]
        if panels:
            yield Figure(
                title, panels, "A longer bar means that this source moves the score more, in either direction."
            )


def _top_features_figure(findings: ShareableFindings, plotter: Plotter, models: list[ModelFacts]) -> Block:
    """Draw each model's SHAP beeswarm, unless the tuning split has too few subjects."""
    panels = []
    for model in models:
        points = where(findings.training.shap_points, model=model.name)
        panels += plotter.beeswarm(f"shap_{model.name}", model.name, points)
    dot = f"the mean of more than {findings.limit} similar tuning moments" if findings.limit else "a tuning moment"
    caption = (
        f"Each dot is {dot}. Yellow dots on the right mean that high values raise the score. "
        "A row for a type of note sums all that the text encoder reads in it, and quotes the words that go with a "
        "higher score. Its dots are yellow where the notes have those words. None of this shows cause."
    )
    reason = f"it needs more than {findings.limit} tuning subjects"
    return figure_or_reason("The most influential features", panels, caption, reason)


def _contribution_panels(findings: ShareableFindings, plotter: Plotter, model: str, level: str) -> list[Panel]:
    """Draw the mean absolute SHAP value of each modality or note type, if there are several to compare."""
    groups = where(findings.training.contributions, model=model, level=level).filter(pl.col("mean_abs_shap") > 0)
    if groups.height <= 1:
        return []
    values = dict(groups.sort("mean_abs_shap", descending=True).select("group", "mean_abs_shap").iter_rows())
    return plotter.bars(f"{level.replace(' ', '_')}_{model}", model, values, "Mean |SHAP| (log-odds)")
