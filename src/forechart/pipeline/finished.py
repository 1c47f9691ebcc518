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
    """One of a report's figures. A notebook displays it.

    Attributes
    ----------
    path : pathlib.Path
        Its SVG file.
    svg : str
        The picture.
    data : polars.DataFrame
        The numbers that it plots.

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
    """A finished run or validation. `run` and `validate` return one, and a notebook displays its summary.

    Parameters
    ----------
    path : path
        The run's folder.
    trusted : dict, optional
        By model name, the classes of your own that `model` may load. `run` fills this in.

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

        In a cross-validation, each is "held_out", and has its `fold` and the `flag` of that fold's threshold.
        """
        return pl.read_parquet(self.path / "predictions.parquet", glob=False)

    @property
    def cohort(self) -> pl.DataFrame:
        """Each subject and their split, and their `fold` in a cross-validation. This is patient data."""
        return pl.read_parquet(self.path / "cohort.parquet", glob=False)

    @property
    def warnings(self) -> list[str]:
        """The reasons for doubt that head the report."""
        return list(self._manifest.get("warnings", []))

    @property
    def leaks(self) -> pl.DataFrame:
        """The findings of the leak checks: `severity`, `test`, `source` and `finding`."""
        path = self.path / LEAKS_FILE  # a run of format 1 has none
        return pl.read_csv(path, schema=LEAKS, glob=False) if path.is_file() else pl.DataFrame(schema=LEAKS)

    @property
    def best(self) -> str | None:
        """The model that did best in the tuning split, if there were several. A cross-validation chooses none."""
        return self._manifest.get("best")

    @property
    def is_synthetic(self) -> bool:
        """Whether the data, or that on which a model was trained, is synthetic."""
        return bool(self._manifest.get("synthetic"))

    @property
    def figures(self) -> list[str]:
        """The names that `figure` takes."""
        return sorted(path.stem for path in (self.path / "figures").glob("*.svg"))

    def figure(self, name: str) -> Figure:
        """Return one of the report's figures.

        Parameters
        ----------
        name : str
            One of `figures`.

        Returns
        -------
        Figure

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
            Its name in the study, or in the `models` that `run` was given.
        trusted : class or list, optional
            As for `Model.load`. The `Run` that `run` returns does not need it.

        Returns
        -------
        Model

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
