"""The commands that score new data with a saved model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from forechart.cli.options import (
    Cluster,
    DataFormat,
    DataPath,
    Encoder,
    ModelFolder,
    Moments,
    Rename,
    Timezone,
)
from forechart.progress import showing_progress


class Schema(StrEnum):
    """The layouts in which `predict` can write its table."""

    forechart = "forechart"
    meds = "meds"


def predict(
    model: ModelFolder,
    data: DataPath,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet or .csv file.")],
    data_format: DataFormat = None,
    at: Moments = None,
    every_event: Annotated[bool, typer.Option("--every-event", help="Score whenever something became known.")] = False,
    schema: Annotated[
        Schema, typer.Option(help="meds writes one outcome as meds-evaluation reads it.")
    ] = Schema.forechart,
    timezone: Timezone = None,
    rename: Rename = None,
    encoder: Encoder = None,
    cluster: Cluster = None,
) -> None:
    """Score new data with a saved model: by default, each subject's latest moment."""
    from forechart.cluster import on_cluster
    from forechart.pipeline.predict import write_predictions

    with showing_progress(), on_cluster(cluster):
        write_predictions(
            model,
            data,
            out,
            at=at,
            every_event=every_event,
            as_meds=schema == Schema.meds,
            encoder=encoder,
            format=data_format,
            timezone=timezone,
            rename=rename,
        )
    print(f"Predictions: {out}")


def explain(
    model: ModelFolder,
    data: DataPath,
    subject: Annotated[str, typer.Option(metavar="ID", help="The subject to explain.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    data_format: DataFormat = None,
    at: Moments = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="A label to explain; repeat for more. By default, the five likeliest."),
    ] = None,
    timezone: Timezone = None,
    rename: Rename = None,
    encoder: Encoder = None,
) -> None:
    """Write a page that shows one subject's predictions over time, and what drove them."""
    from forechart.pipeline.explain import explain as explain_subject

    with showing_progress():
        explain_subject(
            model,
            data,
            subject,
            out=out,
            at=at,
            labels=label,
            format=data_format,
            timezone=timezone,
            rename=rename,
            encoder=encoder,
        )
    print(f"Patient page (patient data; do not share it): {out}")
