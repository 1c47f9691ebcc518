"""Turn observations and the answers to questionnaires into rows of events."""

import re
from collections.abc import Iterator, Sequence

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.codes import Row, preferred_code
from forechart.sources.fhir.datatypes import Concept, Quantity, Range, Ratio, Value
from forechart.sources.fhir.links import Report
from forechart.sources.results import NO_VALUE

_BOOLEAN_TEXT = {True: "yes", False: "no", None: ""}
# Observations of these categories are known as they are made. Any other may be a result that takes time.
_BEDSIDE_CATEGORIES = (
    *("survey", "exam", "social-history", "activity", "therapy", "sdoh", "functional-status", "disability-status"),
    *("cognitive-status", "treatment-intervention-preference", "care-experience-preference"),
)
_UNREAD_VALUES = frozenset(
    f"value_{name}"
    for name in ("date_time", "date", "time", "period", "sampled_data", "attachment", "reference", "uri")
)
_LOINC_LINK = re.compile(r"(?:^|/)(\d{3,7}-\d)$")


def value_columns(value: Value) -> Row:
    """Return a value as a number with its unit, or as text. Its `remark` says what was lost on the way."""
    quantity = value.value_quantity
    if quantity and quantity.value is not None:
        return {"numeric_value": quantity.value, "unit": _unit(quantity), "text_value": quantity.comparator or None}
    for number in (value.value_integer, value.value_decimal):
        if number is not None:
            return {"numeric_value": number}
    if value.value_ratio and (ratio := _ratio(value.value_ratio)):
        return ratio
    concept = Concept(coding=(value.value_coding,)) if value.value_coding else value.value_codeable_concept
    text = value.value_string.strip() or (concept.answer if concept else "") or _BOOLEAN_TEXT[value.value_boolean]
    if text := text or (_range(value.value_range) if value.value_range else ""):
        return {"text_value": text}
    if _UNREAD_VALUES & value.model_fields_set:
        return {"remark": "values are times, samples or attachments, which are not read"}
    return {}


def _unit(quantity: Quantity) -> str | None:
    return quantity.code or quantity.unit


def _ratio(ratio: Ratio) -> Row:
    """Read a titre such as 1:640 as text, and any other ratio as its quotient."""
    above, below = ratio.numerator, ratio.denominator
    if not above or not below or above.value is None or not below.value:
        return {}
    if above.value == 1 and not _unit(above):
        return {"text_value": f"{above.comparator}1:{below.value:g}"}
    return {"numeric_value": above.value / below.value, "unit": f"{_unit(above) or 1}/{_unit(below) or 1}"}


def _range(limits: Range) -> str:
    low, high = (f"{limit.value:g}" if limit and limit.value is not None else "" for limit in (limits.low, limits.high))
    if low and high:
        return f"{low}-{high}"
    return (low and f">={low}") or (high and f"<={high}")


def reported_times(report: Report) -> Row:
    """Return when an observation or report applied, and when it was issued."""
    return {
        "time": report.effective.start,
        "end": report.effective.end,
        "known_at": report.issued,
        "wording": report.wording,
    }


def observation_rows(observation: r.Observation, report: Report) -> Iterator[Row]:
    """Yield one event for an observation, or one for each of its parts that has a value if it has components."""
    kind, is_result = _kind(observation)
    for result in (observation, *observation.component):
        value = value_columns(result)
        if not value and result.interpretation:  # as for a susceptibility
            value = {"text_value": result.interpretation[0].answer or None}
        if value or not observation.component:
            if result.data_absent_reason and kind == "other":  # labs and vital signs are counted later
                value = value or {"remark": NO_VALUE}
            yield {
                **preferred_code(result.code),
                **reported_times(report),
                **value,
                "kind": kind,
                "is_result": is_result,
            }


def _kind(observation: r.Observation) -> tuple[str, bool]:
    """Return the kind of event for an observation's categories, and whether it is a result that takes time."""
    categories = observation.category
    if any(category.has("vital-signs") for category in categories):
        return "vital", False
    if not categories or any(category.has("laboratory", "LAB", "lab") for category in categories):
        return "lab", True
    return "other", not any(category.has(*_BEDSIDE_CATEGORIES) for category in categories)


def answer_rows(response: r.QuestionnaireResponse, form: r.Questionnaire | None) -> Iterator[Row]:
    """Yield one event per answer, coded as the form or its link says, and described by its question and headings."""
    questions = {item.link_id: item for item, _ in _all_items(form.item, "")} if form else {}
    form_name = response.questionnaire.split("|")[0].rpartition("/")[2]
    for item, heading in _all_items(response.item, (form.title if form else "") or form_name):
        question = questions.get(item.link_id, item)
        if codings := question.code or item.code:
            code = preferred_code(Concept(coding=codings))
        elif loinc := _LOINC_LINK.search(item.link_id):
            code = {"value": loinc[1], "system": "LOINC"}
        else:
            code = {"value": "/".join(filter(None, [form_name, item.link_id.strip("/")])), "system": "QUESTION"}
        text = item.text or question.text or code.get("description")
        code["description"] = ": ".join(filter(None, [heading, text])) or None
        for answer in item.answer:
            yield {**code, **value_columns(answer), "kind": "other", "time": response.authored}


def _all_items(items: Sequence[r.Item], heading: str) -> Iterator[tuple[r.Item, str]]:
    """Yield the items at any depth, each with the text of those above it."""
    for item in items:
        yield item, heading
        below = [*item.item, *(inner for answer in item.answer for inner in answer.item)]
        yield from _all_items(below, ": ".join(filter(None, [heading, item.text])))
