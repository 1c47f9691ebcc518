"""A model folder's `model.json`: what the model predicts, how it reads data, and which files belong to it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from forechart.errors import InputError
from forechart.models.calibration import Calibration
from forechart.models.compatibility.profile import DataProfile
from forechart.storage import fingerprint, read_json, write_text

FORMAT = 2
CARD_FILE = "model.json"
CUSTOM_FAMILY = "custom"


class ModelCard(BaseModel, frozen=True):
    """It names no subject and no path to any data."""

    format: int = FORMAT
    version: str
    name: str
    family: str  # a study's family, "frequency", "scikit-learn" or "custom"
    estimator: str | None = None  # the class of a custom estimator, which is compared and never imported
    method: str = ""  # for the report
    task: str  # its kind
    labels: list[str]
    descriptions: dict[str, str]
    inputs: list[str]
    data: dict[str, Any]  # the [data] section, less its path
    resource_types: list[str] = []  # that the training data had, if it was FHIR
    had_unread_notes: bool = False  # whether many of its FHIR notes were passed over, as PDFs are
    lossy_types: list[str] = []  # the FHIR types of which many resources were unusable, as undated ones are
    synthetic: bool
    cohort: str  # a fingerprint
    recalibration: str | None = None  # a fingerprint, if it was recalibrated on another cohort
    calibration: Calibration = Calibration()
    score_deciles: list[float] = []  # in tuning, to measure drift against
    score_shares: list[float] = []  # the fraction of scores between those; ties make them uneven
    profile: DataProfile | None = Field(None, repr=False)  # of the training split; format 1 has none
    files: dict[str, str] = {}  # each file's fingerprint

    @property
    def fingerprint(self) -> str:
        # Audit stores name a model by this, so it leaves out what a model of format 1 does not have.
        lacks = {"rule_keys"} if self.calibration.adjustment else {"rule_keys", "adjustment"}
        return fingerprint(self.files, self.calibration.model_dump(exclude=lacks))


def read_card(folder: Path) -> ModelCard:
    if not (folder / CARD_FILE).is_file():
        raise InputError(f"{folder} is not a model folder.", "Give a folder like RUN/models/NAME.")
    try:
        stored = read_json(folder / CARD_FILE)
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder} is in format {stored['format']}, and this forechart reads up to {FORMAT}.",
                "Upgrade forechart.",
            )
        return ModelCard.model_validate(stored)
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / CARD_FILE} is damaged.", "Copy the whole model folder again.") from None


def write_card(card: ModelCard, folder: Path) -> None:
    write_text(folder / CARD_FILE, card.model_dump_json(indent=1))
