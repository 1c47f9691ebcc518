"""An outcome and its timing in words."""

from collections.abc import Mapping

from forechart.study.section import duration
from forechart.tasks.moments import duration_in_words
from forechart.tasks.outcome.settings import DISCHARGE, HOSPITAL_STAY, Definition


def outcome_in_words(definition: Definition, names: Mapping[str, str] | None = None) -> str:
    """Say what is predicted, as in "death within 30 days". A code that has one of the `names` goes by it."""
    stay = "ICU stay" if definition.in_icu else "stay"
    if definition.outcome == "long_stay":
        what = f"{'an' if definition.in_icu else 'a'} {stay} of more than {duration_in_words(definition.long)}"
    else:
        what = f"{_event(definition, names or {})} {_window(definition, stay)}"
    return f"{what}, after a gap of {duration_in_words(definition.gap)}" if duration(definition.gap) else what


def timing_in_words(definition: Definition) -> str:
    """Say when it is predicted, as in "24 hours and 48 hours into an ICU stay"."""
    stay = "an ICU stay" if definition.in_icu else f"an {' or '.join(definition.stay_types)} stay"
    if definition.every:
        return f"every {duration_in_words(definition.every).removeprefix('1 ')} of {stay}"
    timed = " and ".join(duration_in_words(time) for time in definition.times if time != DISCHARGE)
    if not timed:
        return f"at discharge from {stay}"
    return f"{timed} into {stay}{', and at discharge' if DISCHARGE in definition.times else ''}"


def cutoffs_in_words(definition: Definition) -> str:
    """Say what the names of the cutoffs mean."""
    timed = [time for time in definition.times if time != DISCHARGE]
    if not timed:
        return ""
    start = "admission to the ICU" if definition.in_icu else "admission"
    return f"A cutoff is the time of a prediction: {timed[0]} is {duration_in_words(timed[0])} after {start}."


def _event(definition: Definition, names: Mapping[str, str]) -> str:
    if definition.events:
        named = (
            event.model_copy(update={"code": tuple(dict.fromkeys(names.get(code, code) for code in event.code))})
            for event in definition.events
        )
        return " or ".join(event.in_words() for event in named)
    if definition.outcome == "icu_transfer":
        return "transfer to the ICU"
    if definition.outcome == "readmission":
        return "readmission to the ICU" if definition.in_icu else "readmission"
    return "death"


def _window(definition: Definition, stay: str) -> str:
    if definition.length is None:
        return f"during the {'hospital stay' if definition.window == HOSPITAL_STAY else stay}"
    within = f"within {duration_in_words(definition.window)}"
    if definition.outcome == "readmission":
        return f"{within} of discharge"
    return f"{within} and during the {stay}" if definition.until_discharge else within
