"""What a study's [evaluation] and [split] mean for a model that is already trained."""

from forechart.errors import StudyError
from forechart.models.calibration import rule_keys_of
from forechart.models.model import Model
from forechart.study import Study
from forechart.study.tasks import Evaluation, Split

_HELD_OUT_FRACTION = 0.5  # fitting a curve and testing it need about as many cases


def validation_settings(study: Study, model: Model) -> tuple[Evaluation, list[str]]:
    """Return the settings under which the frozen model is evaluated, and a sentence on each that is not its own."""
    given, calibration, notices = study.evaluation, model.card.calibration, []
    keys = rule_keys_of(given)
    if keys and not given.threshold and keys != calibration.threshold_keys():
        raise StudyError(
            f"`{next(iter(keys))}` under [evaluation] asks for another threshold than the model's, and a validation "
            "fits nothing.",
            "Add --recalibrate to choose one on this cohort, or remove the key to test the model's own.",
        )
    if given.threshold and given.threshold != calibration.threshold:
        notices.append(f"Moments are flagged from the study's threshold of {given.threshold:g}, not the model's own.")
    if given.prevalence and given.prevalence != calibration.prevalence:
        notices.append(
            f"Metrics are weighted to the study's prevalence of {given.prevalence:.1%}. The model's probabilities are "
            "tested as they are; --recalibrate rescales them."
        )
    if key := next((key for key in ("held_out_after", "held_out_sites") if getattr(study.split, key)), None):
        notices.append(
            f"`{key}` under [split] is used only to recalibrate. These figures are for every subject of the study that "
            "the model was not trained or tuned on."
        )
    own = calibration.prevalence if len(model.card.labels) == 1 else None
    return given.model_copy(update={"prevalence": given.prevalence or own}), notices


def recalibration_settings(study: Study, model: Model) -> tuple[Evaluation, list[str]]:
    """Return the settings that the model is recalibrated with, and a sentence on each prevalence that was assumed."""
    given, calibration, notices = study.evaluation, model.card.calibration, []
    prevalence = given.prevalence
    if prevalence is None and model.description.controls_per_case:
        if calibration.prevalence is None:
            raise StudyError(
                "A cohort of cases and matched controls cannot tell how common the outcome is at this site.",
                "Set `prevalence` under [evaluation] to its rate among your patients, as in prevalence = 0.02.",
            )
        prevalence = calibration.prevalence
        notices.append(
            f"The study sets no `prevalence`, and matched controls cannot tell it, so the model's {prevalence:.1%} "
            "is kept."
        )
    elif prevalence is None and calibration.prevalence and len(model.card.labels) == 1:
        notices.append(
            "The study sets no `prevalence`, so the new probabilities follow this cohort's own rate of the outcome, "
            f"and no longer the model's {calibration.prevalence:.1%}."
        )
    trained_with = calibration.threshold_keys()
    if len(model.card.labels) > 1 and "threshold" not in trained_with:
        trained_with = {}  # no other key chooses a threshold for several labels
    keys = rule_keys_of(given) or trained_with
    return Evaluation.model_validate(
        {"resamples": given.resamples, "subgroups": given.subgroups, "prevalence": prevalence, **keys}
    ), notices


def recalibration_split(study: Study) -> Split:
    """Return the study's [split], with half of the subjects held out unless it says otherwise."""
    if study.split.folds:
        raise StudyError("A recalibration is not cross-validated.", "Remove `folds` under [split].")
    if study.split.has_own_design:
        return study.split
    is_given = "held_out" in study.split.model_fields_set
    return study.split if is_given else study.split.model_copy(update={"held_out": _HELD_OUT_FRACTION})
