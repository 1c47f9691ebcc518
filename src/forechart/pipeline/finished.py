"""A finished run, read from its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from forechart.errors import InputError
from forechart.models.model import Model
from forechart.pipeline.folder import LEAKS_FILE, read_manifest
from forechart.report.notebook import run_as_html
from forechart.results.leaks.finding import LEAKS
from forechart.results.tables import METRICS
from forechart.study import Study
from forechart.study.section import read_toml, suggestion, validated


@dataclass(frozen=True)
class Figure:
    """One of a report's figures, which a notebook displays. `Run.figure` returns one.

    Attributes
    ----------
    path : pathlib.Path
        The figure's SVG file.
    svg : str
        The text of that file.
    data : polars.DataFrame
        The numbers that the figure plots.

    Examples
    --------
    >>> figure = forechart.Run("runs/first").figure("roc_held_out")
    >>> figure.path.name, "x" in figure.data.columns
    ('roc_held_out.svg', True)
    """

    path: Path
    svg: str = field(repr=False)
    data: pl.DataFrame = field(repr=False)

    def _repr_svg_(self) -> str:
        return self.svg


class Run:
    """The results of a finished run or validation, which a notebook displays as a summary.

    `run` and `validate` return a `Run`. To open an earlier one, call ``Run(folder)``.

    Parameters
    ----------
    path : path
        The run's folder.
    trusted : dict, optional
        Your own classes that `Run.model` may load, by the name of the model.

    Examples
    --------
    >>> run = forechart.Run("runs/first")
    >>> run.metrics.filter(split="held_out", subgroup="all", metric="micro_auroc")["model"].unique().sort().to_list()
    ['label_frequency', 'mihst', 'trees']
    """

    def __init__(self, path: str | PathLike[str], trusted: Mapping[str, Any] | None = None) -> None:
        self.path = Path(path)
        self._trusted = dict(trusted or {})
        if read_manifest(self.path) is None or not self.report.is_file():
            raise InputError(f"{path} holds no finished run.", "Run the study again; it resumes.")

    @property
    def report(self) -> Path:
        """The path of `report.html`."""
        return self.path / "report.html"

    @property
    def metrics(self) -> pl.DataFrame:
        """Each metric with its 95% interval, by model, split, cutoff and subgroup."""
        return pl.read_csv(self.path / "metrics.csv", schema=METRICS, glob=False)

    @property
    def predictions(self) -> pl.DataFrame:
        """Every prediction outside the training split, with its outcome. This is patient data.

        In a cross-validation, every prediction has the split "held_out". It also has its `fold`, and a `flag` from that
        fold's threshold.
        """
        return pl.read_parquet(self.path / "predictions.parquet", glob=False)

    @property
    def cohort(self) -> pl.DataFrame:
        """Each subject's split and, in a cross-validation, their `fold`. This is patient data."""
        return pl.read_parquet(self.path / "cohort.parquet", glob=False)

    @property
    def warnings(self) -> list[str]:
        """The warnings at the top of the report."""
        return list(self._manifest.get("warnings", []))

    @property
    def leaks(self) -> pl.DataFrame:
        """The findings of the leak checks: `severity`, `test`, `source` and `finding`."""
        path = self.path / LEAKS_FILE  # a run of format 1 has none
        return pl.read_csv(path, schema=LEAKS, glob=False) if path.is_file() else pl.DataFrame(schema=LEAKS)

    @property
    def best(self) -> str | None:
        """The name of the model that did best on the tuning split.

        It is None if the run has only one model, or is a cross-validation.
        """
        return self._manifest.get("best")

    @property
    def is_synthetic(self) -> bool:
        """Whether the run's data, or the data that its model was trained on, is synthetic."""
        return bool(self._manifest.get("synthetic"))

    @property
    def figures(self) -> list[str]:
        """The names of the report's figures, which `figure` accepts."""
        return sorted(path.stem for path in (self.path / "figures").glob("*.svg"))

    def figure(self, name: str) -> Figure:
        """Return one of the report's figures.

        Parameters
        ----------
        name : str
            The figure's name, which is one of `figures`.

        Returns
        -------
        Figure
            The picture and the numbers that it plots.

        Examples
        --------
        >>> forechart.Run("runs/first").figure("roc_held_out").svg.count("<svg")
        1
        """
        if name not in self.figures:
            raise InputError(f"The run has no figure '{name}'.", suggestion(name, self.figures))
        path = self.path / "figures" / f"{name}.svg"
        data = pl.read_csv(self.path / "tables" / f"figure_{name}.csv", infer_schema_length=None, glob=False)
        return Figure(path, path.read_text(encoding="utf-8"), data)

    def model(self, name: str, *, trusted: Any = ()) -> Model:
        """Load one of the run's models.

        Parameters
        ----------
        name : str
            The model's name in the study, or in the `models` that `run` was given.
        trusted : class or list, optional
            Your own classes, as for `Model.load`. They are not needed if `run` returned this object.

        Returns
        -------
        Model
            The model, ready to score new data.

        Examples
        --------
        >>> forechart.Run("runs/first").model("trees").card.family
        'haim'
        """
        stored = read_toml(self.path / "study.toml")
        stored["data"] = {"format": stored["data"]["format"], "path": "."}  # the model has its own
        study = validated(Study, stored, folder=self.path, source=str(self.path / "study.toml"))
        sections = {repeat: section for repeat, section, _ in study.repeats()}
        encoder = study.local_encoder(sections[name]) if name in sections else None  # it may have moved since training
        return Model.load(self.path / "models" / name, encoder=encoder, trusted=trusted or self._trusted.get(name, ()))

    @property
    def _manifest(self) -> dict[str, Any]:
        return read_manifest(self.path) or {}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return run_as_html(self.report, self.metrics, self.warnings, self.figures, self.is_synthetic)
