"""The commands. Each imports its work when it runs, so that --help stays quick."""

from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from forechart.cli.options import (
    Cluster,
    ConfigFile,
    OutFolder,
    StudyFile,
)
from forechart.cli.scoring import explain, predict
from forechart.cli.validation import evaluate, validate
from forechart.errors import InputError, needing_extra
from forechart.progress import say, showing_progress

app = typer.Typer(
    help="Predict from a patient's chart at every moment of care, using only what was known then.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables
    rich_markup_mode=None,
)


class Demo(StrEnum):
    """The bundled demos."""

    forecast = "forecast"
    screen = "screen"


def _print_version(requested: bool) -> None:
    if requested:
        print(f"forechart {version('forechart')}")
        raise typer.Exit


@app.callback()
def _global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass  # typer takes the options that come before a command from this signature


@app.command()
def demo(
    name: Annotated[
        Demo | None,
        typer.Argument(metavar="NAME", help="The demo to run: forecast or screen. By default, both are run."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write. By default, it is forechart-demo/NAME.")
    ] = None,
    patients: Annotated[
        int | None, typer.Option(min=20, max=1_000_000, metavar="N", help="The number of patients to simulate.")
    ] = None,
) -> None:
    """Simulate a hospital, run a study on it, and write a report and a patient page."""
    from forechart.cli.printing import print_run
    from forechart.pipeline.demo import simulate_demo, write_patient_page
    from forechart.pipeline.run import run as run_study

    pages = {}
    for demo_name in [name] if name else list(Demo):
        folder = (out or Path("forechart-demo")) / demo_name
        if out and name:  # a single demo needs no subfolder
            folder = out
        with showing_progress():
            say(f"Simulating the {demo_name} demo")
            study = simulate_demo(demo_name, folder, patients)
            finished = run_study(study, folder)
            say("Writing the page of one held-out patient")
        pages[demo_name] = finished.report, write_patient_page(finished)
        print_run(finished)
        print()
    print("Open these pages in a browser:")
    for demo_name, (report, patient_page) in pages.items():
        print(f"  The {demo_name} demo's report: {report}")
        print(f"  The {demo_name} demo's patient page: {patient_page}")


@app.command()
def init(
    template: Annotated[
        str | None,
        typer.Argument(
            metavar="TEMPLATE",
            help="The template to write: icd-forecast, ipv-screen, outcome, labels, service or condition.",
        ),
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="FOLDER",
            help="Draft the study's [data] section from the files in this folder. For a database, give '${VARIABLE}', "
            "which names the environment variable that holds its URL.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The file to write, which must not exist yet. By default, it is study.toml, service.toml or "
            "condition.toml.",
        ),
    ] = None,
) -> None:
    """Write a study, a service's settings or a condition file to edit."""
    from forechart.pipeline import templates

    kind = template if template in ("service", "condition") else "study"
    out = out or Path(f"{kind}.toml")
    if source and kind == "study":
        from forechart.pipeline.drafting import draft_study

        text, summary = draft_study(source, out, template)
    elif template:
        text, summary = templates.template(template), ""
    else:
        raise InputError(
            "Name a template, or give --from FOLDER.", f"The templates are: {', '.join(templates.TEMPLATES)}."
        )
    templates.write_new(out, text)
    if summary:
        print(summary)
    next_steps = {
        "study": f"run: forechart check {out}",
        "service": f"run: forechart serve {out}",
        "condition": "name it as the `condition` under [task] in your study.",
    }
    print(f"Wrote {out}. Edit it, then {next_steps[kind]}")


@app.command()
def check(
    study: StudyFile,
    removed_text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the text that redaction removes to this .csv or .parquet file. The file holds patient data, "
            "and only you can read it.",
        ),
    ] = None,
) -> None:
    """Show what a study reads, drops and assumes, without training."""
    from forechart.cli.printing import print_check
    from forechart.pipeline.check import check as check_study

    with showing_progress():
        checked = check_study(study, removed_text=removed_text)
    print_check(checked)
    if checked.problem:
        raise checked.problem


@app.command()
def run(study: StudyFile, out: OutFolder, cluster: Cluster = None) -> None:
    """Train and evaluate a study's models, and write the report.

    The command first builds the cohort and checks it for leaks. If a run is interrupted, the same command resumes it.
    """
    from forechart.cli.printing import print_run
    from forechart.pipeline.distributed import assist, is_assistant
    from forechart.pipeline.run import run as run_study

    if is_assistant():
        assist()
        return
    with showing_progress():
        finished = run_study(study, out, cluster=cluster)
    print_run(finished)


@app.command()
def review(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN",
            help="The folder of a run, which may be a run that the leak checks stopped.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write. It holds patient data.")] = Path(
        "review.html"
    ),
) -> None:
    """Write the page on which a clinician reviews a model.

    The page shows the codes and phrases that may give the outcome away, what redaction removed and kept, and a sample
    of the model's errors.
    """
    from forechart.pipeline.review import review as review_run

    with showing_progress():
        review_run(run, out)
    print(f"Review (patient data; do not share it): {out}")


for command in (predict, explain, validate, evaluate):
    app.command()(command)


@app.command()
def export(study: StudyFile, out: OutFolder) -> None:
    """Write a study's data, labels and splits as a MEDS dataset."""
    from forechart.pipeline.export import export as export_study

    with showing_progress():
        export_study(study, out)
    print(f"MEDS dataset: {out}")


@app.command()
def serve(config: ConfigFile) -> None:
    """Serve saved models as CDS Hooks services."""
    with needing_extra("service"):
        from forechart.service.app import serve as serve_models

    serve_models(config)


@app.command()
def audit(
    config: ConfigFile,
    days: Annotated[float | None, typer.Option(min=0, metavar="N", help="Summarise only the last N days.")] = None,
) -> None:
    """Summarise a service's alerts, overrides and score drift."""
    from forechart.cli.printing import print_audit
    from forechart.service.monitoring import summarise

    print_audit(*summarise(config, days))
