"""The commands that score new data with a saved model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from forechart.cli.options import (
    DATA_OPTION,
    Cluster,
    DataFormat,
    DataPath,
    Encoder,
    ModelFolder,
    Moments,
    Rename,
    Timezone,
)
from forechart.errors import InputError
from forechart.progress import showing_progress


class Schema(StrEnum):
    """The layouts in which `predict` can write its table."""

    forechart = "forechart"
    meds = "meds"


def predict(
    model: ModelFolder,
    data: DataPath,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A .parquet or .csv file.")] = None,
    out_table: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of --out, a database's table whose rows are replaced.")
    ] = None,
    out_url: Annotated[
        str | None, typer.Option(metavar="'${VARIABLE}'", help="That table's database. By default, the data's.")
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to that table's rows instead.")] = False,
    data_format: DataFormat = None,
    at: Moments = None,
    every_event: Annotated[bool, typer.Option("--every-event", help="Score whenever something became known.")] = False,
    top: Annotated[
        int | None, typer.Option(metavar="N", help="List only the N subjects of highest probability, in order.")
    ] = None,
    exclude: Annotated[
        str | None,
        typer.Option(metavar="TABLE", help="The subject_id of those to leave out: a file, table:NAME or a query."),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="A label to score; repeat for more. By default, all.")
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder that keeps note vectors between runs.")
    ] = None,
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
    from forechart.pipeline.predict import Request, write_predictions
    from forechart.pipeline.sql_arguments import OutTable, refuse_url_in_command

    table = OutTable.of(out_table, out_url, append)
    if not (place := out or table) or (out and table):
        raise InputError("The predictions need one place to go.", "Give either --out FILE or --out-table NAME.")
    if out_url:
        refuse_url_in_command(out_url, "--out-url")
    request = Request(at, every_event, top, exclude, label, cache, as_meds=schema == Schema.meds)
    with showing_progress(), on_cluster(cluster):
        write_predictions(
            model,
            data,
            place,
            request,
            encoder=encoder,
            format=data_format,
            timezone=timezone,
            rename=rename,
        )
    print(f"Predictions: {out or f'the table {out_table}'}")


def explain(
    model: ModelFolder,
    data: Annotated[Path | None, DATA_OPTION] = None,
    subject: Annotated[str | None, typer.Option(metavar="ID", help="The subject to explain.")] = None,
    note: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of --data and --subject, a text file with one note.")
    ] = None,
    note_type: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="That note's type. By default, a discharge summary or the model's main type."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The .html page to write or, for a note, a .csv or .parquet table."),
    ] = None,
    data_format: DataFormat = None,
    at: Moments = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="A label to explain; repeat for more. By default, the likeliest."),
    ] = None,
    top: Annotated[
        int | None, typer.Option(metavar="N", help="How many of the likeliest. By default 5, or 10 for a note.")
    ] = None,
    timezone: Timezone = None,
    rename: Rename = None,
    encoder: Encoder = None,
) -> None:
    """Write a page of one subject's predictions and what drove them, or code one note and give its passages."""
    from forechart.pipeline.explain import explain as explain_one

    if subject is not None and note is None and out is None:
        raise InputError("A subject's page needs a place to go.", "Give --out FILE.html.")
    with showing_progress():
        explained = explain_one(
            model,
            data,
            subject,
            note=note,
            note_type=note_type,
            top=top,
            out=out,
            at=at,
            labels=label,
            format=data_format,
            timezone=timezone,
            rename=rename,
            encoder=encoder,
        )
    if note is None:
        print(f"Patient page (patient data; do not share it): {out}")
        return
    from forechart.cli.printing import print_coded_note

    print_coded_note(explained.evidence)
    if out:
        print(f"\nWritten (patient data; do not share it): {out}")
