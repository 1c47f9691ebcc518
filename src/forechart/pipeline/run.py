"""`run`: cohort, training, evaluation and report."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.cluster import on_cluster
from forechart.errors import InputError, StudyError
from forechart.models.model import Model, read_card
from forechart.pipeline import scoring as results
from forechart.pipeline import training
from forechart.pipeline.collection import Trained, gather_findings, provenance
from forechart.pipeline.distributed import leading
from forechart.pipeline.folder import RunFolder, claimed, read_manifest
from forechart.pipeline.outputs import write_table
from forechart.pipeline.preparation import PreparedStudy, require_trainable, set_up
from forechart.storage import fingerprint, write_text
from forechart.study import StudyLike, load_study

_RESULTS = ("predictions.parquet", "metrics.csv", "report.html", "figures", "tables")


@dataclass(frozen=True)
class Run:
    """A finished run or validation, read from its folder."""

    path: Path

    def __init__(self, path: str | PathLike[str]) -> None:
        object.__setattr__(self, "path", Path(path))
        if read_manifest(self.path) is None or not self.report.is_file():
            raise InputError(f"{path} holds no finished run.", "Run the study again; it resumes.")

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def metrics(self) -> pl.DataFrame:
        from forechart.results.assess import METRICS

        return pl.read_csv(self.path / "metrics.csv", schema=METRICS, glob=False)

    @property
    def predictions(self) -> pl.DataFrame:
        return pl.read_parquet(self.path / "predictions.parquet", glob=False)

    @property
    def cohort(self) -> pl.DataFrame:
        return pl.read_parquet(self.path / "cohort.parquet", glob=False)

    @property
    def warnings(self) -> list[str]:
        return list((read_manifest(self.path) or {}).get("warnings", []))

    def model(self, name: str) -> Model:
        return Model.load(self.path / "models" / name)


def run(study: StudyLike, out: str | PathLike[str], *, cluster: str | None = None) -> Run:
    """Train and evaluate a study's models in the folder `out`. Finished steps are not done again.

    `cluster` is the address of a Dask scheduler.
    """
    study = load_study(study)
    study.require_task()
    if not study.models:
        raise StudyError("The study has no model.", 'Add a section such as [models.trees] with family = "haim".')
    with leading(), on_cluster(cluster), claimed(Path(out).resolve(), "run") as folder:
        setting = set_up(study, folder)
        require_trainable(setting.cohort)
        recipes = training.recipes(setting)
        untrained = {recipe.section: recipe.settings for recipe in recipes if not training.is_trained(recipe, folder)}
        training.check_models(setting, [settings for settings in untrained.values() if settings])
        begin(setting, folder, [recipe.key for recipe in recipes])
        trained = []
        for recipe in recipes:
            key = training.train(recipe, setting, folder)
            place = folder.path / "models" / recipe.name
            trained.append(
                Trained(
                    place,
                    read_card(place),
                    key,
                    recipe.section,
                    recipe.settings,
                    *training.training_notes(recipe, folder),
                )
            )
        finish(setting, folder, trained)
    return Run(out)


def begin(setting: PreparedStudy, folder: RunFolder, model_keys: list[str]) -> None:
    """Results of other inputs go before anything new is written, so the two are never seen together."""
    key = fingerprint(setting.key, setting.study.model_dump(), model_keys)
    if folder.manifest.get("study") != key:
        folder.remove(*(folder.path / name for name in _RESULTS))
    folder.record(study=key, cohort=None, **provenance(setting))
    write_text(folder.path / "study.toml", setting.study.to_toml())
    write_table(setting.cohort.subjects, folder.path / "cohort.parquet")
    folder.record(cohort=setting.key)


def finish(
    setting: PreparedStudy,
    folder: RunFolder,
    trained: list[Trained],
    encoder: str | None = None,
    warnings: list[str] | None = None,
) -> None:
    """Score every split but the training one with the saved models, evaluate, and write the report."""
    from forechart.report.page import write_report

    key = fingerprint(folder.manifest["study"], [one.key for one in trained], warnings)
    if folder.is_done("report", key, *(folder.path / name for name in _RESULTS)):
        return
    splits = sorted(set(setting.cohort.subjects["split"]) - {"train"})
    main = next((split for split in ("held_out", "validation", "tuning") if split in splits), None)
    cohorts = {"predictions": setting.cohort.split(*splits)}
    if main and setting.task.kind == "stay_codes":
        cohorts["course"] = results.course_cohort(setting, main)
    parts = {kind: [folder.work / kind / f"{one.card.name}.parquet" for one in trained] for kind in cohorts}
    for number, one in enumerate(trained):
        name, own_key = f"score {one.card.name}", fingerprint(setting.key, one.key)
        if not folder.is_done(name, own_key, *(paths[number] for paths in parts.values())):
            with folder.doing(name, own_key):
                model = Model.load(one.path, encoder=encoder, cache=folder.cache)
                for kind, cohort in cohorts.items():
                    results.write_predictions(model, setting, cohort, parts[kind][number])

    with folder.doing("report", key):
        results.join_predictions(parts["predictions"], folder.path / "predictions.parquet")
        tables = results.evaluate_run(folder.path / "predictions.parquet", setting, [one.card for one in trained])
        if "course" in parts:
            tables["course"] = results.evaluate_course(parts["course"], setting)
        write_table(tables["metrics"], folder.path / "metrics.csv")
        findings = gather_findings(setting, folder, trained, tables, main, warnings or [])
        folder.record(warnings=findings.warnings, synthetic=findings.synthetic)
        write_report(findings, folder.path)
