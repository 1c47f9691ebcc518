"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="A study file.", show_default=False)]
ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder RUN/models/NAME.", show_default=False)]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A service's settings.", show_default=False)]
OutFolder = Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier one to resume.")]
DATA_OPTION = typer.Option(
    metavar="PATH", help="The data's folder, a study file whose [data] describes it, or '${VARIABLE}'."
)
DataPath = Annotated[Path, DATA_OPTION]
DataFormat = Annotated[str | None, typer.Option("--format", metavar="F", help="By default, that of the training data.")]
Timezone = Annotated[str | None, typer.Option(metavar="ZONE", help="The zone to convert times with offsets to.")]
Encoder = Annotated[
    str | None, typer.Option(metavar="DIR", help="Where the model's text encoder lies, if it has moved.")
]
Rename = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A file whose [data.rename] maps codes, units and note types.")
]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to work on shards with.")]
Moments = Annotated[
    str | None,
    typer.Option(
        metavar="MOMENTS", help="subject_id, prediction_time and perhaps stay_id: a file, table:NAME or a query."
    ),
]
