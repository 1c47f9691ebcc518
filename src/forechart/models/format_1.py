"""Opening a model folder of format 1, which has no `task.json` or `codebook.json`. The folder is left as it is."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from forechart.errors import StudyError
from forechart.features.signals import Signal
from forechart.models.card import CARD_FILE, ModelCard
from forechart.storage import read_json
from forechart.study.data import FORMATS_BY_KEY
from forechart.study.section import read_toml
from forechart.tasks.task import Task, task_class
from forechart.timeline.codebook import Codebook


def read_task(folder: Path, card: ModelCard) -> Task:
    fields: dict[str, Any] = {"stay_types": read_json(folder / CARD_FILE)["stay_types"]}
    if "rules.json" in card.files:
        fields |= {"rules": read_json(folder / "rules.json"), "moment": _moment_of_its_run(folder, card)}
    return task_class(card.task).model_validate(fields)


def with_data_as_read(card: ModelCard) -> ModelCard:
    """Return the card with the [data] keys that say how its training data was in fact read.

    Format 1 accepted keys that it ignored, added no delay to results in tables or MEDS, and read fewer FHIR types.
    """
    data_format = card.data["format"]
    data = {key: value for key, value in card.data.items() if data_format in FORMATS_BY_KEY.get(key, [data_format])}
    if data_format in ("tables", "meds"):
        data |= {"lab_delay": "0h", "culture_delay": "0h", "encounter_types": {}}
    elif data_format == "fhir":
        data["skip_tables"] = ["MedicationAdministration", "MedicationStatement", "QuestionnaireResponse"]
    return card.model_copy(update={"data": data})


def codebook_of(vocabulary: list[Signal]) -> Codebook:
    return Codebook(static_codes=sorted({signal.code for signal in vocabulary if signal.static}))


def note_types(folder: Path) -> list[Signal]:
    """Return the note types that a HAIM or MIHST model tells apart."""
    saved = []
    if (folder / "haim.json").is_file():
        saved = read_json(folder / "haim.json")["note_types"]
    elif (folder / "mihst.json").is_file():
        saved = read_json(folder / "mihst.json")["vocabulary"]["note_types"]
    return [Signal.model_validate(note_type) for note_type in saved]


def _moment_of_its_run(folder: Path, card: ModelCard) -> str | None:
    """Return a screening model's `moment`, if it still lies in the run that trained it."""
    run = folder.resolve().parent.parent
    with suppress(OSError, ValueError, LookupError, TypeError, StudyError):
        if read_json(run / "manifest.json")["cohort"] == card.cohort:
            return str(read_toml(run / "study.toml")["task"]["moment"])
    return None
