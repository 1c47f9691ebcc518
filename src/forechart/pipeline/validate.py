"""`validate`: a frozen model on another cohort."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError, StudyError
from forechart.models.model import Card, Model, read_card
from forechart.models.recognition import recognition
from forechart.pipeline.collection import Trained
from forechart.pipeline.folder import claimed, read_manifest
from forechart.pipeline.preparation import PreparedStudy, set_up
from forechart.pipeline.run import Run, begin, finish
from forechart.progress import say
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE, Study, StudyLike, load_study
from forechart.study.tasks import Evaluation, StayCodesSettings

SPLIT = "validation"
_WELL_RECOGNISED = 0.5


def validate(
    model: str | PathLike[str],
    study: StudyLike,
    out: str | PathLike[str],
    *,
    new_subjects: bool = False,
    encoder: str | None = None,
) -> Run:
    """Evaluate a saved model on all of a study's cohort, leaving out those whom it was trained or tuned on.

    `new_subjects` says that the cohort has none of them, whatever its ids.
    """
    place = Path(model).resolve()
    frozen = Model.load(place, encoder=encoder)
    study = _for_model(load_study(study), frozen.card)
    unwanted = None if new_subjects else _development_subjects(place, frozen.card)
    with claimed(Path(out), "validation") as folder:
        setting = _with_labels(
            set_up(study, folder, rules=frozen.rules, unsplit_as=SPLIT, unwanted=unwanted), frozen.card
        )
        recognised = recognition(frozen, setting.prepared, setting.cohort.moments)
        sentence = recognised.require()
        say(sentence)
        setting.timeline.ledger.assume(sentence)
        warnings = [sentence] if recognised.events and recognised.known < _WELL_RECOGNISED * recognised.events else []
        baselines = [place.parent / name for name in (VISIT_BASELINE, FREQUENCY_BASELINE) if name != frozen.card.name]
        cards = {place: frozen.card} | {path: read_card(path) for path in baselines if (path / "model.json").is_file()}
        trained = [
            Trained(path, card, card.fingerprint, card.name)
            for path, card in cards.items()
            if card.cohort == frozen.card.cohort
        ]
        if len(trained) == 1:
            warnings.append("The baselines of the model's own run are not beside it, so none is shown.")
        begin(setting, folder, [one.key for one in trained])
        finish(setting, folder, trained, encoder, warnings)
    return Run(out)


def _for_model(study: Study, card: Card) -> Study:
    """The model decides the labels, the threshold and the prevalence to which probabilities are scaled."""
    task = study.require_task()
    if (task.kind == "screening") != (card.task == "screening"):
        raise StudyError(f"The model is for a {card.task} task, and the study's is {task.kind}.", "Use the same kind.")
    if isinstance(task, StayCodesSettings):
        if not all(label.startswith("ICD") for label in card.labels):
            raise StudyError("The model does not predict ICD codes.", 'Validate it with kind = "labels".')
        task = task.model_copy(update={"codes": tuple(card.labels), "icd_version": None})
    evaluation = Evaluation(resamples=study.evaluation.resamples, prevalence=card.calibration.prevalence)
    return study.model_copy(update={"task": task, "models": {}, "evaluation": evaluation})


def _development_subjects(place: Path, card: Card) -> pl.Series:
    """A model folder holds no ids, so they come from the run that it lies in."""
    run = place.parent.parent
    if (read_manifest(run) or {}).get("cohort") != card.cohort:
        raise InputError(
            f"{place} is not in the run that trained it, so its training subjects cannot be left out.",
            "Use the model in its run folder or, if the study has none of those subjects, add --new-subjects.",
        )
    return pl.read_parquet(run / "cohort.parquet", glob=False).filter(pl.col("split").is_in(["train", "tuning"]))[
        "subject_id"
    ]


def _with_labels(setting: PreparedStudy, card: Card) -> PreparedStudy:
    """The cohort with the model's labels, in the model's order."""
    cohort = setting.cohort
    if len(cohort.labels) == len(card.labels) == 1 and "outcome" in (cohort.labels[0], card.labels[0]):
        return replace(setting, cohort=replace(cohort, labels=tuple(card.labels)))
    if missing := [label for label in card.labels if label not in cohort.labels]:
        raise StudyError(
            f"The study lacks {len(missing)} of the model's labels, such as '{missing[0]}'.",
            "Give outcomes for all of them.",
        )
    columns = [cohort.labels.index(label) for label in card.labels]
    return replace(setting, cohort=replace(cohort, labels=tuple(card.labels), outcomes=cohort.outcomes[:, columns]))
