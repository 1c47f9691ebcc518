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
            "--recalibrate",
            help="Fit the calibration and the threshold to this cohort, and write the new model to DIR/models/NAME.",
        ),
    ] = False,
    new_subjects: Annotated[
        bool,
        typer.Option(
            "--new-subjects",
            help="Declare that the model was not trained or tuned on any subject of this study, even if some ids are "
            "the same.",
        ),
    ] = False,
    rename: Rename = None,
    encoder: Encoder = None,
) -> None:
    """Evaluate a trained model on another study's cohort."""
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
            help="The tables of predictions, folders of such tables, or runs to evaluate. Write NAME=PATH to tell "
            "apart models that have the same name.",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder to write. Give a new folder, or that of an earlier evaluation."),
    ],
    outcomes: Annotated[
        str | None,
        typer.Option(
            metavar="TABLE",
            help="The table of outcomes. It has the columns subject_id and outcome, or else subject_id and "
            "outcome_time for only the subjects who had the outcome.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="STUDY",
            help="The study file or '${VARIABLE}' that says where to find a table that is given as table:NAME or as a "
            "query.",
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="GROUP", help="Report results by month, quarter or year, or by a column of the predictions."
        ),
    ] = None,
    within: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How soon after a prediction the outcome must occur, such as 30d or 1y."),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(
            metavar="DATE",
            help="The last day that the table of outcomes covers. By default, it is found from the table's latest "
            "dates.",
        ),
    ] = None,
    recurring: Annotated[
        bool,
        typer.Option(
            "--recurring",
            help="Keep the predictions that follow a subject's first outcome, for an outcome that can happen again.",
        ),
    ] = False,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OURS=YOURS",
            help="Your name for a column of the outcomes, as in subject_id=MRN. Repeat the option for several columns.",
        ),
    ] = None,
    keep: Annotated[
        Keep | None,
        typer.Option(
            metavar="first|last",
            help="Which score counts if a model gave one moment several scores. By default, such scores are an error.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="The probability from which a moment is flagged. By default, the column flag decides."
        ),
    ] = None,
    subgroup: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="A column of the predictions or of --subjects by which to report results. Repeat the option for "
            "several columns.",
        ),
    ] = None,
    subjects: Annotated[
        str | None,
        typer.Option(
            metavar="TABLE", help="A table with one row per subject_id, which holds the columns that --subgroup names."
        ),
    ] = None,
    resamples: Annotated[
        int,
        typer.Option(
            min=0, max=10_000, metavar="N", help="The number of bootstrap resamples of subjects for the 95% intervals."
        ),
    ] = 1000,
    suppress_up_to: Annotated[
        int, typer.Option(min=0, metavar="N", help="The report suppresses counts from 1 up to this number.")
    ] = 10,
    timezone: Timezone = None,
    date_order: Annotated[
        str | None,
        typer.Option(metavar="dmy|mdy", help="Whether the day or the month comes first in a date such as 01/02/2024."),
    ] = None,
) -> None:
    """Evaluate saved predictions against their outcomes.

    Use this command to monitor a model once its outcomes have arrived, or to compare runs and other tools.
    """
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
