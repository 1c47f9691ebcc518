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
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The .parquet or .csv file to write. Give either --out or --out-table."),
    ] = None,
    out_table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The database table to write. The predictions replace its rows.")
    ] = None,
    out_url: Annotated[
        str | None,
        typer.Option(
            metavar="'${VARIABLE}'",
            help="The environment variable that holds the URL of the database for --out-table. By default, the data's "
            "own database is used.",
        ),
    ] = None,
    append: Annotated[
        bool,
        typer.Option("--append", help="Add the predictions to the rows of --out-table, and keep the earlier rows."),
    ] = False,
    data_format: DataFormat = None,
    at: Moments = None,
    every_event: Annotated[
        bool,
        typer.Option(
            "--every-event",
            help="Score every moment of the kind that the model was trained for, and not only each subject's latest.",
        ),
    ] = False,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", help="List only the N subjects with the highest probability, from the highest down."),
    ] = None,
    exclude: Annotated[
        str | None,
        typer.Option(
            metavar="TABLE",
            help="The subjects to leave out, in a column subject_id. Give a file, table:NAME or a query.",
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CODE",
            help="A label to score. Repeat the option for several labels. By default, every label is scored.",
        ),
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A folder that keeps note vectors between runs, so that no note is encoded twice. It holds patient "
            "data.",
        ),
    ] = None,
    schema: Annotated[
        Schema,
        typer.Option(
            metavar="forechart|meds",
            help="The layout of the output. With meds, one outcome is written in the form that meds-evaluation reads.",
        ),
    ] = Schema.forechart,
    timezone: Timezone = None,
    rename: Rename = None,
    encoder: Encoder = None,
    cluster: Cluster = None,
) -> None:
    """Score new data with a trained model.

    By default, the command scores each subject's latest moment.
    """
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
    subject: Annotated[str | None, typer.Option(metavar="ID", help="The id of the subject to explain.")] = None,
    note: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A text file with one note to code, in place of --data and --subject."),
    ] = None,
    note_type: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="The type of that note. By default, it is a discharge summary for a model of stay codes, and "
            "otherwise the type that the model relies on most.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The .html page to write, which is required for a subject. For a note, you may give a .csv or "
            ".parquet file instead.",
        ),
    ] = None,
    data_format: DataFormat = None,
    at: Moments = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CODE",
            help="A label to explain. Repeat the option for several labels. By default, the likeliest labels are "
            "explained.",
        ),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many of the likeliest labels to explain. The default is 5 for a subject and 10 for a note.",
        ),
    ] = None,
    timezone: Timezone = None,
    rename: Rename = None,
    encoder: Encoder = None,
) -> None:
    """Explain the predictions for one subject or one note.

    For a subject, the command writes the patient page. For a note, it lists the likeliest labels with the passages
    that support them.
    """
    from forechart.pipeline.explain import explain as explain_one

    if note is not None:
        from forechart.cli.printing import print_coded_note
        from forechart.pipeline.explain_note import explain_note

        of_charts = {
            "data": data,
            "subject": subject,
            "at": at,
            "format": data_format,
            "timezone": timezone,
            "rename": rename,
        }
        with showing_progress():
            coded = explain_note(model, encoder, note, note_type, label, top, out, of_charts)
        print_coded_note(coded)
        if out:
            print(f"\nWritten (patient data; do not share it): {out}")
        return
    if subject is not None and out is None:
        raise InputError("A subject's page needs a place to go.", "Give --out FILE.html.")
    with showing_progress():
        explain_one(
            model,
            data,
            subject,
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
    print(f"Patient page (patient data; do not share it): {out}")
