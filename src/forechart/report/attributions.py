"""The report's figures of what HAIM models rely on."""

from collections.abc import Iterator

import polars as pl

from forechart.report.blocks import (
    Block,
    Figure,
    figure_or_reason,
)
from forechart.report.drawing import Drawing
from forechart.results.findings import Findings
from forechart.results.suppression import Suppression
from forechart.typed_tables import first_row, where


def attributions(findings: Findings, suppression: Suppression, drawing: Drawing) -> Iterator[Block]:
    models = [model for model in findings.trained if where(findings.training.shap_points, model=model.name).height]
    if not models:
        return
    sizes = first_row(where(findings.data.sizes, split="tuning"))
    readable = (
        [model for model in models if model.inputs != ("notes",)]
        if sizes and sizes["subjects"] > suppression.limit
        else []
    )
    yield figure_or_reason(
        "The most influential features",
        [
            panel
            for model in readable
            for panel in drawing.swarm(
                f"shap_{model.name}", model.name, where(findings.training.shap_points, model=model.name)
            )
        ],
        (
            "Each dot is a tuning moment; yellow dots on the right mean that high values raise the score, "
            "which shows association and not cause."
        ),
        f"it needs a model of events and more than {suppression.limit} tuning subjects",
        wide=True,
    )
    for level, title in (
        ("modality", "Contributions by modality"),
        ("note type", "Contributions by note type"),
    ):
        panels = []
        for model in models:
            groups = where(findings.training.contributions, model=model.name, level=level).filter(
                pl.col("mean_abs_shap") > 0
            )
            if groups.height > 1:
                values = dict(
                    groups.sort("mean_abs_shap", descending=True).select("group", "mean_abs_shap").iter_rows()
                )
                panels += drawing.bars(
                    f"{level.replace(' ', '_')}_{model.name}",
                    model.name,
                    values,
                    "Mean absolute SHAP value (log-odds)",
                )
        if panels:
            yield Figure(
                title,
                panels,
                "A longer bar means that this source moves the score more, in either direction.",
            )
