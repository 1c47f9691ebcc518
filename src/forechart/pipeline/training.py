"""Training a study's models into the run folder, each with its calibration."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save_file

from forechart.codes.icd import describe
from forechart.models import frequency
from forechart.models.calibration import Calibration
from forechart.models.estimator import FitResult, TrainingData, score_all
from forechart.models.model import Card, Family, Model, read_card
from forechart.pipeline.distributed import call_assistants
from forechart.pipeline.folder import VERSION, RunFolder
from forechart.pipeline.preparation import PreparedStudy
from forechart.progress import say
from forechart.storage import file_fingerprint, fingerprint, private_folder, read_json, replacing, write_json
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE
from forechart.study.models import HaimSettings, MihstSettings

_CALIBRATION_CELLS = 20_000_000


@dataclass(frozen=True)
class Recipe:
    name: str
    section: str
    family: Family
    seed: int
    settings: MihstSettings | HaimSettings | None  # none for a baseline
    fit: Callable[[TrainingData], FitResult]
    key: str


def recipes(setting: PreparedStudy) -> list[Recipe]:
    study = setting.study
    found = []
    for name, section, seed in study.repeats():
        settings = study.models[section]
        fit = partial(_fit_family, settings)
        key = fingerprint(setting.key, seed, settings.model_dump(exclude={"seeds"}), _local_weights(settings))
        found.append(Recipe(name, section, settings.family, seed, settings, fit, key))
    if setting.task.kind == "screening":
        found.append(Recipe(VISIT_BASELINE, VISIT_BASELINE, "haim", study.seed, None, _fit_visit_pattern, setting.key))
    return [
        *found,
        Recipe(FREQUENCY_BASELINE, FREQUENCY_BASELINE, "frequency", study.seed, None, frequency.fit, setting.key),
    ]


def _fit_family(settings: MihstSettings | HaimSettings, data: TrainingData) -> FitResult:
    if isinstance(settings, MihstSettings):
        call_assistants(settings, data)
    fitted: FitResult = import_module(f"forechart.models.{settings.family}.fit").fit(settings, data)
    return fitted


def _fit_visit_pattern(data: TrainingData) -> FitResult:
    from forechart.models.haim.fit import fit_visit_pattern

    return fit_visit_pattern(data)


def _local_weights(settings: MihstSettings | HaimSettings) -> list[str]:
    folders = [Path(settings.encoder)] if "notes" in settings.inputs else []
    if isinstance(settings, MihstSettings) and settings.lab_checkpoint:
        folders.append(settings.lab_checkpoint)
    return [file_fingerprint(file) for folder in folders for file in sorted(folder.rglob("*")) if file.is_file()]


def check_models(setting: PreparedStudy, settings: list[MihstSettings | HaimSettings]) -> None:
    for one in settings:
        import_module(f"forechart.models.{one.family}.fit").check(one, setting.cohort)


def lesson_of(setting: PreparedStudy, seed: int, work: Path, cache: Path | None) -> TrainingData:
    return TrainingData(
        setting.prepared, setting.cohort.split("train"), setting.cohort.split("tuning"), seed, work, cache
    )


def is_trained(recipe: Recipe, folder: RunFolder) -> bool:
    return folder.is_done(
        f"train {recipe.name}", recipe.key, folder.path / "models" / recipe.name, _notes_of(recipe, folder)
    )


def train(recipe: Recipe, setting: PreparedStudy, folder: RunFolder) -> str:
    """Leave the model in the run folder, and return the key of its state."""
    place = folder.path / "models" / recipe.name
    if is_trained(recipe, folder):
        say(f"{recipe.name}: already trained")
    else:
        say(f"{recipe.name}: training")
        # A checkpoint is found again only by the very settings and inputs that made it.
        scratch = private_folder(folder.work / "training" / recipe.name)
        folder.remove(*(old for old in scratch.iterdir() if old.name != recipe.key))
        data = lesson_of(setting, recipe.seed, private_folder(scratch / recipe.key), folder.cache)
        with folder.doing(f"train {recipe.name}", recipe.key):
            fitted = recipe.fit(data)
            _keep_notes(fitted, data, _notes_of(recipe, folder))
            _calibrated(Model(_card(recipe, setting), fitted.scorer, setting.rules), recipe, setting, folder).save(
                place
            )
        folder.remove(scratch)
    if (card := read_card(place)).calibration != _calibration(recipe, setting, folder)["calibration"]:
        _calibrated(Model.load(place), recipe, setting, folder).save(place)
        card = read_card(place)
    return fingerprint(recipe.key, card.fingerprint)


def _notes_of(recipe: Recipe, folder: RunFolder) -> Path:
    return folder.work / "models" / recipe.name


def _keep_notes(fitted: FitResult, data: TrainingData, place: Path) -> None:
    """What training found, and the scores that calibration is fitted on."""
    labels = len(data.train.labels)
    tuning = data.tuning.sample(_CALIBRATION_CELLS // labels, data.seed)
    parts = [(tuning, score_all(fitted.scorer, data.timeline, tuning.moments, labels))]
    if fitted.out_of_fold:
        parts.append(fitted.out_of_fold)
    unseen = {
        "scores": np.concatenate([scores for _, scores in parts]),
        "outcomes": np.concatenate([cohort.outcomes.toarray() for cohort, _ in parts]),
        "subjects": pl.concat([cohort.moments["subject_id"] for cohort, _ in parts]).rank("dense").to_numpy(),
    }
    with replacing(place) as draft:
        draft.mkdir()
        save_file(unseen, draft / "unseen.safetensors")
        write_json(draft / "warnings.json", fitted.warnings)
        for name, table in fitted.tables.items():
            table.write_parquet(draft / f"{name}.parquet")


def training_notes(recipe: Recipe, folder: RunFolder) -> tuple[dict[str, pl.DataFrame], list[str]]:
    place = _notes_of(recipe, folder)
    return {path.stem: pl.read_parquet(path, glob=False) for path in place.glob("*.parquet")}, read_json(
        place / "warnings.json"
    )


def _calibration(recipe: Recipe, setting: PreparedStudy, folder: RunFolder) -> dict[str, Any]:
    """The parts of a card that come from scores on subjects whom the model did not see."""
    unseen = load_file(_notes_of(recipe, folder) / "unseen.safetensors")
    scores = unseen["scores"]
    calibration = Calibration.fit(scores, unseen["outcomes"], unseen["subjects"], setting.study.evaluation)
    if recipe.family == "frequency" and len(setting.cohort.labels) == 1:
        unused: dict[str, Any] = {
            "knots": [],
            "levels": [],
            "threshold": None,
            "rule": "",
            "skipped": "every moment has the same score",
        }
        calibration = calibration.model_copy(update=unused)
    if not calibration.knots:
        return {"calibration": calibration}
    deciles = np.quantile(scores, np.linspace(0.1, 0.9, 9))
    shares = np.bincount(np.searchsorted(deciles, scores.ravel()), minlength=10) / scores.size
    return {"calibration": calibration, "score_deciles": deciles.tolist(), "score_shares": shares.tolist()}


def _calibrated(model: Model, recipe: Recipe, setting: PreparedStudy, folder: RunFolder) -> Model:
    return replace(model, card=model.card.model_copy(update=_calibration(recipe, setting, folder)))


def _card(recipe: Recipe, setting: PreparedStudy) -> Card:
    study, cohort = setting.study, setting.cohort
    moments = cohort.split("train").moments
    named = moments.join(setting.timeline.stays, on=["subject_id", "stay_id"])
    return Card(
        version=VERSION,
        name=recipe.name,
        family=recipe.family,
        task=setting.task.kind,
        labels=list(cohort.labels),
        descriptions=describe(cohort.labels, setting.timeline.descriptions()),
        stay_types=named["stay_type"].unique().sort().to_list() if not moments["stay_id"].has_nulls() else [],
        inputs=list(recipe.settings.inputs) if recipe.settings else [],
        data=study.data.model_dump(mode="json", exclude={"path", "synthetic"}, exclude_none=True, exclude_defaults=True)
        | {"lab_delay": study.data.lab_delay},
        synthetic=study.data.synthetic,
        cohort=setting.key,
    )
