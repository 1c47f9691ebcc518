"""What lies around a model in the run that made it: the subjects that it was developed on, and its baselines."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import polars as pl

from forechart.models.card import CARD_FILE, ModelCard, read_card
from forechart.models.model import Model
from forechart.pipeline.folder import BASELINES_FOLDER, RunFolder, read_manifest
from forechart.pipeline.outputs import write_table
from forechart.pipeline.training import TrainedModel
from forechart.storage import atomic_write
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE

RECALIBRATION_SPLIT = "recalibration"
_DEVELOPMENT_SPLITS = ("train", "tuning")


@dataclass(frozen=True)
class SeenSubjects:
    """The subjects that a model was trained, tuned or recalibrated on. Its folder holds no id, so its run does."""

    table: pl.DataFrame  # subject_id, split

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """Read them from the folder around the model. Return None if the model has left it."""
        run, card = run_of(model), model.card
        manifest = (read_manifest(run) if run else None) or {}
        if run and card.recalibration:
            step = manifest.get("steps", {}).get(recalibration_step(card), {})
            path = _seen_file(run, card)
            is_there = step.get("key") == card.recalibration and path.is_file()
            return cls(pl.read_parquet(path, glob=False)) if is_there else None
        if run and manifest.get("cohort") == card.cohort:
            cohort = pl.read_parquet(run / "cohort.parquet", glob=False)
            return cls(cohort.filter(pl.col("split").is_in(_DEVELOPMENT_SPLITS)).select("subject_id", "split"))
        return None

    def to_leave_out(self, *, new_subjects: bool) -> pl.Series:
        """Return their ids. With `new_subjects`, the ids of training mean other people, and are not among them."""
        return (self.table.filter(split=RECALIBRATION_SPLIT) if new_subjects else self.table)["subject_id"]

    @property
    def include_training(self) -> bool:
        """Whether the training subjects are among them. They are not if a copied model was recalibrated."""
        return "train" in self.table["split"]

    def save(self, folder: RunFolder, card: ModelCard) -> None:
        write_table(self.table, _seen_file(folder.path, card))


def run_of(model: Model) -> Path | None:
    """Return the folder that would be the model's run, if the model was loaded from one."""
    return model.folder.parent.parent if model.folder else None


def recalibration_step(card: ModelCard) -> str:
    return f"recalibrate {card.name}"


def _seen_file(run: Path, card: ModelCard) -> Path:
    return run / "training" / card.name / "subjects.parquet"


def baselines_of(model: Model) -> list[TrainedModel]:
    """Return the baselines that were trained with the model, if they lie beside it."""
    return [
        TrainedModel(card, partial(Model.load, place), card.fingerprint, card.name)
        for place, card in _baseline_cards(model).items()
    ]


def copy_baselines(model: Model, folder: RunFolder) -> None:
    """Copy the model's baselines to where `baselines_of` will find them for its recalibrated copy."""
    for place in _baseline_cards(model):
        with atomic_write(folder.path / BASELINES_FOLDER / place.name) as draft:
            shutil.copytree(place, draft, copy_function=shutil.copyfile)


def _baseline_cards(model: Model) -> dict[Path, ModelCard]:
    if model.folder is None:
        return {}
    parent = model.folder.parent.parent / BASELINES_FOLDER if model.card.recalibration else model.folder.parent
    places = [parent / name for name in (VISIT_BASELINE, FREQUENCY_BASELINE) if name != model.card.name]
    cards = {place: read_card(place) for place in places if (place / CARD_FILE).is_file()}
    return {place: card for place, card in cards.items() if card.cohort == model.card.cohort}
