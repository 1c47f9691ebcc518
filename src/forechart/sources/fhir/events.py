"""Turn each clinical resource into rows of events. Times are still text here."""

import re
from collections.abc import Iterator
from typing import Any

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.links import Links

Row = dict[str, Any]

# Patterns of each system's URLs and OIDs, in order of preference where a concept has several codings.
_SYSTEM_BY_URI = {
    r"icd-?10-?pcs|coding/icd10$|2\.16\.840\.1\.113883\.6\.4$": "ICD10PCS",
    r"icd-?10|2\.16\.840\.1\.113883\.6\.90$": "ICD10",
    r"icd-?9|2\.16\.840\.1\.113883\.6\.10[34]$": "ICD9",
    r"/cpt$|2\.16\.840\.1\.113883\.6\.12$": "CPT",
    r"hcpcs": "HCPCS",
    r"loinc|2\.16\.840\.1\.113883\.6\.1$": "LOINC",
    r"rxnorm|2\.16\.840\.1\.113883\.6\.88$": "RXNORM",
    r"snomed|2\.16\.840\.1\.113883\.6\.96$": "SNOMED",
    r"ndc$": "NDC",
}
_SYSTEM_PATTERNS = [(re.compile(pattern, re.IGNORECASE), system) for pattern, system in _SYSTEM_BY_URI.items()]
_RADIOLOGY_CODES = ("RAD", "imaging", "LP29684-5", "18748-4")
_DISCHARGE_SUMMARY_LOINC = "18842-5"
_BOOLEAN_TEXT = {True: "yes", False: "no", None: ""}


def event_rows(resource: r.Resource, links: Links) -> Iterator[Row]:
    """Yield the events that a resource records, apart from any note that it holds."""
    if isinstance(resource, r.Condition):
        yield from _condition_rows(resource)
    elif isinstance(resource, r.Observation):
        yield from _observation_rows(resource)
    elif isinstance(resource, r.Procedure):
        yield _procedure_row(resource)
    elif isinstance(resource, r.MedicationRequest):
        yield {**_medication_code(resource, links), "kind": "medication", "time": resource.authored_on}
    elif isinstance(resource, r.ImagingStudy):
        yield {**_imaging_code(resource), "kind": "imaging", "time": resource.started}
    elif isinstance(resource, r.DiagnosticReport):
        yield _report_row(resource)


def note_row(resource: r.DocumentReference | r.DiagnosticReport, text: str) -> Row:
    """Return the event for a note, with its type as the `value`."""
    if isinstance(resource, r.DiagnosticReport):
        note_type = _note_type(resource.code, is_radiology_report=_is_radiology(resource))
        times = _reported_times(resource)
    else:
        note_type = _note_type(resource.type, is_radiology_report=False)
        written_at = resource.date or resource.context.period.end
        times = {"time": written_at, "known_at": written_at}
    return {"kind": "note", "value": note_type, "text_value": text, **times}


def _note_type(concept: r.Concept, *, is_radiology_report: bool) -> str | None:
    """Name a note's type: a fixed name for discharge summaries and radiology, and otherwise the concept's wording."""
    if concept.has(_DISCHARGE_SUMMARY_LOINC):
        return "discharge summary"
    if is_radiology_report or concept.has(*_RADIOLOGY_CODES):
        return "radiology"
    # Either wording may be the one that marks a summary or a social worker's note, so both are kept.
    display = next((coding.display for coding in concept.coding if coding.display), concept.name)
    wordings = dict.fromkeys([concept.name.lower(), display.lower()])
    return ", ".join(wordings) or None


def _codes(concept: r.Concept) -> list[Row]:
    """List a concept's codes in standard systems, the preferred one first.

    A concept with no such code gives its first code in any system, or else its text.
    """

    def code_row(coding: r.Coding, system: str) -> Row:
        return {"value": coding.code, "system": system, "description": coding.display or concept.text or None}

    codings = [coding for coding in concept.coding if coding.code]
    if not codings:
        return [{"value": concept.text.lower() or None, "system": "TEXT"}]
    standard_codes: dict[int, Row] = {}  # by position, so that a coding takes only the first system that matches
    for pattern, system in _SYSTEM_PATTERNS:
        for position, coding in enumerate(codings):
            if pattern.search(coding.system):
                standard_codes.setdefault(position, code_row(coding, system))
    if standard_codes:
        return list(standard_codes.values())
    last_part_of_uri = re.split(r"[/:]", codings[0].system.rstrip("/"))[-1]
    return [code_row(codings[0], last_part_of_uri or "LOCAL")]


def _preferred_code(concept: r.Concept) -> Row:
    return _codes(concept)[0]


def _is_radiology(report: r.DiagnosticReport) -> bool:
    return any(category.has(*_RADIOLOGY_CODES) for category in report.category)


def _reported_times(resource: r.Reported) -> Row:
    """Return the `time` at which an observation or report applied, and the `known_at` at which it was issued."""
    time = resource.effective_date_time or resource.effective_instant or resource.effective_period.start
    return {"time": time, "known_at": resource.issued or resource.effective_period.end}


def _condition_rows(condition: r.Condition) -> Iterator[Row]:
    """Yield one diagnosis per coding.

    Any one of the codings may be the one that makes a case, and any may restate a billing code.
    """
    onset = condition.onset_date_time or condition.onset_period.start
    codes = _codes(condition.code)
    is_billing = not condition.recorded_date or codes[0]["system"].startswith("ICD")
    for code in codes:
        yield {**code, "kind": "diagnosis", "time": onset, "known_at": condition.recorded_date, "billing": is_billing}


def _procedure_row(procedure: r.Procedure) -> Row:
    return {
        **_preferred_code(procedure.code),
        "kind": "procedure",
        "time": procedure.performed_date_time or procedure.performed_period.start,
        "known_at": procedure.performed_period.end,
    }


def _report_row(report: r.DiagnosticReport) -> Row:
    return {
        **_preferred_code(report.code),
        **_reported_times(report),
        "kind": "imaging" if _is_radiology(report) else "other",
        "needs_lab_delay": not report.issued,
    }


def _observation_rows(observation: r.Observation) -> Iterator[Row]:
    """Yield one event for an observation, or one for each of its parts that has a value if it has components."""
    kind = _observation_kind(observation)
    for result in (observation, *observation.component):
        quantity = result.value_quantity
        number = result.value_integer if quantity.value is None else quantity.value
        text = (
            result.value_string.strip() or result.value_codeable_concept.answer or _BOOLEAN_TEXT[result.value_boolean]
        )
        if number is not None or text or not observation.component:
            yield {
                **_preferred_code(result.code),
                **_reported_times(observation),
                "kind": kind,
                "numeric_value": number,
                "text_value": text or None,
                "unit": quantity.code or quantity.unit,
                "needs_lab_delay": kind == "lab" and not observation.issued,
            }


def _observation_kind(observation: r.Observation) -> str:
    """Return the kind of event for an observation's categories. One with no category is taken for a lab."""
    categories = observation.category
    if any(category.has("vital-signs") for category in categories):
        return "vital"
    if not categories or any(category.has("laboratory") for category in categories):
        return "lab"
    return "other"


def _imaging_code(study: r.ImagingStudy) -> Row:
    """Code an imaging study by its procedure, else by its description, else by its body sites."""
    if study.procedure_code:
        return _preferred_code(study.procedure_code[0])
    body_sites = " ".join(dict.fromkeys(series.body_site.display for series in study.series)).strip()
    return _preferred_code(r.Concept(text=study.description or body_sites or "imaging study"))


def _medication_code(request: r.MedicationRequest, links: Links) -> Row:
    """Code a request's medication, which may be contained in it, referred to, or given as a concept."""
    reference = request.medication_reference
    contained = {f"#{medication.id}": medication for medication in request.contained}
    medication = contained.get(reference.reference) or links.medications.get(links.id_of(reference) or "")
    if medication is None:
        if reference.reference or reference.display:
            return _preferred_code(r.Concept(text=reference.display))
        return _preferred_code(request.medication_codeable_concept)
    code = _preferred_code(medication.code)
    names = [identifier.value for identifier in medication.identifier if identifier.system.endswith(("name", "mix"))]
    if names and code["system"] != "RXNORM":
        return {"value": names[0].lower(), "system": "DRUG"}
    return code
