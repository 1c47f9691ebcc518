"""Opening a model folder of format 1, which has no `task.json` or `codebook.json`. The folder is left as it is."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from forechart.errors import StudyError
from forechart.features.signals import Signal
from forechart.models.card import CARD_FILE, ModelCard
from forechart.storage import read_json
from forechart.study.section import read_toml
from forechart.tasks.task import Task, task_class
from forechart.timeline.codebook import Codebook


def read_task(folder: Path, card: ModelCard) -> Task:
    fields: dict[str, Any] = {"stay_types": read_json(folder / CARD_FILE)["stay_types"]}
    if "rules.json" in card.files:
        fields |= {"rules": read_json(folder / "rules.json"), "moment": _moment_of_its_run(folder, card)}
    return task_class(card.task).model_validate(fields)


def codebook_of(vocabulary: list[Signal]) -> Codebook:
    return Codebook(static_codes=sorted({signal.code for signal in vocabulary if signal.static}))


def _moment_of_its_run(folder: Path, card: ModelCard) -> str | None:
    """Return a screening model's `moment`, if it still lies in the run that trained it."""
    run = folder.resolve().parent.parent
    with suppress(OSError, ValueError, LookupError, TypeError, StudyError):
        if read_json(run / "manifest.json")["cohort"] == card.cohort:
            return str(read_toml(run / "study.toml")["task"]["moment"])
    return None
