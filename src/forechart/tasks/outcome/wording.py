"""An outcome and its timing in words."""

from forechart.study.section import duration
from forechart.tasks.outcome.settings import DISCHARGE, HOSPITAL_STAY, Definition

_UNITS = {"h": "hour", "d": "day", "w": "week", "y": "year"}


def outcome_in_words(definition: Definition) -> str:
    """Say what is predicted, as in "death within 30 days"."""
    stay = "ICU stay" if definition.in_icu else "stay"
    if definition.outcome == "long_stay":
        what = f"{'an' if definition.in_icu else 'a'} {stay} of more than {_duration(definition.long)}"
    else:
        what = f"{_event(definition)} {_window(definition, stay)}"
    return f"{what}, after a gap of {_duration(definition.gap)}" if duration(definition.gap) else what


def timing_in_words(definition: Definition) -> str:
    """Say when it is predicted, as in "24 hours and 48 hours into an ICU stay"."""
    stay = "an ICU stay" if definition.in_icu else f"an {' or '.join(definition.stay_types)} stay"
    if definition.every:
        return f"every {_duration(definition.every).removeprefix('1 ')} of {stay}"
    timed = " and ".join(_duration(time) for time in definition.times if time != DISCHARGE)
    if not timed:
        return f"at discharge from {stay}"
    return f"{timed} into {stay}{', and at discharge' if DISCHARGE in definition.times else ''}"


def _event(definition: Definition) -> str:
    if definition.events:
        return " or ".join(event.in_words() for event in definition.events)
    if definition.outcome == "icu_transfer":
        return "transfer to the ICU"
    if definition.outcome == "readmission":
        return "readmission to the ICU" if definition.in_icu else "readmission"
    return "death"


def _window(definition: Definition, stay: str) -> str:
    if definition.length is None:
        return f"during the {'hospital stay' if definition.window == HOSPITAL_STAY else stay}"
    within = f"within {_duration(definition.window)}"
    if definition.outcome == "readmission":
        return f"{within} of discharge"
    return f"{within} and during the {stay}" if definition.until_discharge else within


def _duration(text: str) -> str:
    text = text.strip().lower()
    amount = float(text[:-1])
    return f"{amount:g} {_UNITS[text[-1]]}{'' if amount == 1 else 's'}"
