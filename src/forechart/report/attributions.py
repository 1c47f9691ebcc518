"""Draw the SHAP figures that show what HAIM models rely on."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import Block, Figure, Panel, figure_or_reason
from forechart.report.drawing import Plotter
from forechart.results.findings import Findings, ModelFacts
from forechart.results.suppression import Suppression
from forechart.typed_tables import first_row, where

_TITLES_BY_LEVEL = {"modality": "Contributions by modality", "note type": "Contributions by note type"}


def attribution_blocks(findings: Findings, suppression: Suppression, plotter: Plotter) -> Iterator[Block]:
    """Yield the figures of attribution by feature, modality and note type, if any model has SHAP values."""
    models = [model for model in findings.trained if where(findings.training.shap_points, model=model.name).height]
    if not models:
        return
    yield _top_features_figure(findings, suppression, plotter, models)
    for level, title in _TITLES_BY_LEVEL.items():
        panels = [panel for model in models for panel in _contribution_panels(findings, plotter, model.name, level)]
        if panels:
            yield Figure(
                title, panels, "A longer bar means that this source moves the score more, in either direction."
            )


def _top_features_figure(
    findings: Findings, suppression: Suppression, plotter: Plotter, models: list[ModelFacts]
) -> Block:
    """Draw each model's SHAP beeswarm, unless the tuning split has too few subjects."""
    tuning_sizes = first_row(where(findings.data.sizes, split="tuning"))
    panels = []
    if tuning_sizes and tuning_sizes["subjects"] > suppression.limit:
        for model in models:
            if model.inputs != ("notes",):  # a dimension of a note vector means nothing to a reader
                points = where(findings.training.shap_points, model=model.name)
                panels += plotter.beeswarm(f"shap_{model.name}", model.name, points)
    caption = (
        "Each dot is a tuning moment; yellow dots on the right mean that high values raise the score, "
        "which shows association and not cause."
    )
    reason = f"it needs a model of events and more than {suppression.limit} tuning subjects"
    return figure_or_reason("The most influential features", panels, caption, reason, wide=True)


def _contribution_panels(findings: Findings, plotter: Plotter, model: str, level: str) -> list[Panel]:
    """Draw the mean absolute SHAP value of each modality or note type, if there are several to compare."""
    groups = where(findings.training.contributions, model=model, level=level).filter(pl.col("mean_abs_shap") > 0)
    if groups.height <= 1:
        return []
    values = dict(groups.sort("mean_abs_shap", descending=True).select("group", "mean_abs_shap").iter_rows())
    return plotter.bars(f"{level.replace(' ', '_')}_{model}", model, values, "Mean absolute SHAP value (log-odds)")
