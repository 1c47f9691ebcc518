"""The commands that test whether a model still holds."""

from typing import Annotated

import typer

from forechart.cli.options import (
    Encoder,
    ModelFolder,
    OutFolder,
    Rename,
    StudyFile,
)
from forechart.progress import showing_progress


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
