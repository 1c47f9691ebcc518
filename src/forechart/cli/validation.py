"""The commands that test whether a model still holds."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from forechart.cli.options import (
    Encoder,
    ModelFolder,
    OutFolder,
    Rename,
    StudyFile,
    Timezone,
)
from forechart.errors import InputError
from forechart.progress import showing_progress


class Keep(StrEnum):
    """Which of a moment's differing scores counts."""

    first = "first"
    last = "last"


def validate(
    model: ModelFolder,
    study: StudyFile,
    out: OutFolder,
    recalibrate: Annotated[
        bool,
        typer.Option(
            "--recalibrate", help="Write DIR/models/NAME with this site's calibration, prevalence and threshold."
        ),
    ] = False,
    new_subjects: Annotated[
        bool,
        typer.Option(
            "--new-subjects", help="The study has no subject that the model was trained on, whatever its ids."
        ),
    ] = False,
    rename: Rename = None,
    encoder: Encoder = None,
) -> None:
    """Evaluate a frozen model on another study's cohort, and perhaps recalibrate it there."""
    from forechart.cli.printing import print_run
    from forechart.models.card import read_card
    from forechart.pipeline.validate import validate as validate_model

    with showing_progress():
        finished = validate_model(
            model, study, out, recalibrate=recalibrate, new_subjects=new_subjects, rename=rename, encoder=encoder
        )
    print_run(finished)
    if recalibrate:
        print(f"Recalibrated model: {out / 'models' / read_card(model).name}")


def evaluate(
    predictions: Annotated[
        list[str],
        typer.Argument(
            metavar="PREDICTIONS...",
            help="Tables of predictions, folders of them, or runs. NAME=PATH tells apart models that have one name.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier evaluation's.")],
    outcomes: Annotated[
        str | None,
        typer.Option(metavar="TABLE", help="subject_id with an outcome, or with the outcome_time of those who had it."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="STUDY", help="A study or '${VARIABLE}', for tables given as table:NAME or as a query."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="GROUP", help="month, quarter, year, or a column of the predictions.")
    ] = None,
    within: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How soon an outcome must follow, such as 30d or 1y.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="The last day that the outcomes cover. By default, their latest.")
    ] = None,
    recurring: Annotated[
        bool, typer.Option("--recurring", help="The outcome can happen again, as a readmission can.")
    ] = False,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=YOURS", help="Your name for a column of the outcomes. It may be repeated."),
    ] = None,
    keep: Annotated[Keep | None, typer.Option(help="Which score counts, if a moment was given several.")] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="P", help="Flag from this probability. By default, the flag column decides.")
    ] = None,
    subgroup: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column of the predictions or of --subjects. It may be repeated."),
    ] = None,
    subjects: Annotated[
        str | None, typer.Option(metavar="TABLE", help="One row per subject_id, with the columns of --subgroup.")
    ] = None,
    resamples: Annotated[int, typer.Option(min=0, max=10_000, metavar="N", help="Of subjects, for intervals.")] = 1000,
    suppress_up_to: Annotated[
        int, typer.Option(min=0, metavar="N", help="The report shows no count of so few subjects.")
    ] = 10,
    timezone: Timezone = None,
    date_order: Annotated[str | None, typer.Option(metavar="dmy|mdy", help="For dates such as 01/02/2024.")] = None,
) -> None:
    """Show whether scores came true, by month or otherwise, and compare runs or other tools."""
    from forechart.cli.printing import print_evaluation
    from forechart.pipeline.evaluate import evaluate as evaluate_predictions

    with showing_progress():
        metrics = evaluate_predictions(
            _by_name(predictions),
            outcomes=outcomes,
            data=data,
            by=by,
            out=out,
            within=within,
            until=until,
            recurring=recurring,
            columns=dict(map(_renamed_column, column or [])),
            keep=keep.value if keep else None,
            threshold=threshold,
            subgroups=subgroup or (),
            subjects=subjects,
            resamples=resamples,
            suppress_up_to=suppress_up_to,
            timezone=timezone,
            date_order=date_order,
        )
    print_evaluation(metrics, by)
    print(f"\nReport: {out / 'report.html'}")


def _by_name(arguments: list[str]) -> dict[str, list[str]]:
    """Group the paths by the NAME of NAME=PATH. A path that exists has no name, even if it has an equals sign."""
    from forechart.pipeline.sql_arguments import is_sql

    paths: dict[str, list[str]] = {}
    for argument in arguments:
        is_query = is_sql(argument) and not argument.endswith(".sql")
        is_unnamed = "=" not in argument or is_query or os.path.exists(argument)  # noqa: PTH110
        name, _, path = ("", "", argument) if is_unnamed else argument.partition("=")
        paths.setdefault(name, []).append(path)
    return paths


def _renamed_column(argument: str) -> tuple[str, str]:
    ours, _, yours = argument.partition("=")
    if not yours:
        raise InputError(f"--column {argument} names only one column.", "Write it like --column subject_id=MRN.")
    return ours.strip(), yours.strip()
