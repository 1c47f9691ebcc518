"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="The study file.", show_default=False)]
ModelFolder = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="A trained model's folder, such as runs/first/models/trees.", show_default=False
    ),
]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The service's settings file.", show_default=False)]
OutFolder = Annotated[
    Path,
    typer.Option(metavar="DIR", help="The folder to write. Give a new folder, or one that this command wrote before."),
]
DATA_OPTION = typer.Option(
    metavar="PATH",
    help="The new data. Give its folder, a study file whose [data] section describes it, or '${VARIABLE}' for "
    "a database whose URL is in that environment variable.",
)
DataPath = Annotated[Path, DATA_OPTION]
DataFormat = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="The format of the data, such as fhir or omop. By default, it is the format of the training data.",
    ),
]
Timezone = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", help="The time zone to which times with a UTC offset are converted, such as America/New_York."
    ),
]
Encoder = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The folder of the model's text encoder, if the model has no copy of it. An encoder with other "
        "weights is refused.",
    ),
]
Rename = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A file that maps the data's codes, units and note types to the model's names. It may be a table, or "
        "a TOML file with a [data.rename] section.",
    ),
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="The address of a Dask scheduler whose workers share the work.")
]
Moments = Annotated[
    str | None,
    typer.Option(
        metavar="MOMENTS",
        help="The moments to score, with the columns subject_id, prediction_time and optionally stay_id. Give a "
        "file, table:NAME or a query.",
    ),
]
