"""Turn each clinical resource into rows of events. Times are still text here.

A row `is_backdated` if its time may lie long before anyone entered it.
"""

from collections.abc import Iterator

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.attachments import attachments_of
from forechart.sources.fhir.codes import Row, codes_of, preferred_code
from forechart.sources.fhir.datatypes import Concept
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.links import Links, Report
from forechart.sources.fhir.results import answer_rows, observation_rows, reported_times
from forechart.sources.fhir.statuses import is_refuted
from forechart.sources.fhir.versions import timestamp

_RADIOLOGY_CODES = ("RAD", "imaging", "LP29684-5", "18748-4", "CT", "NMR", "RUS", "RX")
_DISCHARGE_SUMMARY_CODES = ("18842-5", "11490-0", "34105-7")
_PROBLEM_LIST_CATEGORIES = ("problem-list-item", "health-concern")


def event_rows(entry: Entry, resource: r.Clinical, report: Report | None, links: Links) -> Iterator[Row]:
    """Yield the events that a resource records, apart from any note that it holds.

    `report` has the times of an observation or a report.
    """
    if isinstance(resource, r.Condition):
        yield from _condition_rows(resource, is_listed=bool(links.encounters_that_list(entry)))
    elif isinstance(resource, r.Observation) and report:
        yield from observation_rows(resource, report)
    elif isinstance(resource, r.DiagnosticReport) and report:
        kind = "imaging" if _is_radiology(resource) else "other"
        remark = "have a coded conclusion, which is not read" if resource.conclusion_code else None
        yield {
            **preferred_code(resource.code),
            **reported_times(report),
            "kind": kind,
            "is_result": True,
            "remark": remark,
        }
    elif isinstance(resource, r.Procedure):
        period = resource.performed_period
        times = {"time": resource.performed_date_time or period.start, "end": period.end}
        yield {**preferred_code(resource.code), **times, "kind": "procedure", "billing": True}
    elif isinstance(resource, r.MedicationUse):
        yield {**_medication_code(entry, resource, links), **_medication_times(resource), "kind": "medication"}
    elif isinstance(resource, r.QuestionnaireResponse):
        forms = (
            form.parsed()
            for form in entry.contained(resource)
            if f"#{form.id}" == resource.questionnaire and form.type == "Questionnaire"
        )
        form = next(forms, None) or links.questionnaires.get(resource.questionnaire.split("|")[0] or "none")
        yield from answer_rows(resource, form if isinstance(form, r.Questionnaire) else None)
    elif isinstance(resource, r.ImagingStudy):
        yield {**_imaging_code(resource), "kind": "imaging", "time": resource.started}


def note_row(resource: r.DocumentReference | r.DiagnosticReport, text: str) -> Row:
    """Return the event for a note, with its type as the `value`. It is never known before it was made or signed."""
    creations = [attachment.creation for attachment in attachments_of(resource) if attachment.creation]
    if isinstance(resource, r.DocumentReference):
        signed = (extension for extension in resource.extension if extension.url.endswith("authentication-time"))
        creations += [extension.value_date_time for extension in signed if extension.value_date_time]
    created = max(creations, key=lambda creation: timestamp(creation) or 0, default=None)
    if isinstance(resource, r.DiagnosticReport):
        note_type = _note_type(resource.code, is_radiology_report=_is_radiology(resource))
        times = {**reported_times(Report.of(resource)), "is_result": True}
    else:
        note_type = _note_type(resource.type, is_radiology_report=False)
        # Its context's period is that of the care that it describes, and says nothing of when it was written.
        written_at = resource.date or created or resource.last_updated
        period = resource.context.period
        times = {
            "time": written_at or period.end or period.start,
            "known_at": written_at,
            "never_known": not written_at,
        }
    return {"kind": "note", "value": note_type, "text_value": text, "created": created, **times}


def _note_type(concept: Concept, *, is_radiology_report: bool) -> str | None:
    """Name a note's type: a fixed name for discharge summaries and radiology, and otherwise the concept's wording."""
    if concept.has(*_DISCHARGE_SUMMARY_CODES):
        return "discharge summary"
    if is_radiology_report or concept.has(*_RADIOLOGY_CODES):
        return "radiology"
    # Either wording may be the one that marks a summary or a social worker's note, so both are kept.
    display = next((coding.display for coding in concept.coding if coding.display), concept.name)
    wordings = dict.fromkeys([concept.name.lower(), display.lower()])
    return ", ".join(wordings) or None


def _is_radiology(report: r.DiagnosticReport) -> bool:
    return any(category.has(*_RADIOLOGY_CODES) for category in report.category)


def _condition_rows(condition: r.Condition, *, is_listed: bool) -> Iterator[Row]:
    """Yield one diagnosis per coding. `is_listed` says whether an encounter has it among its diagnoses.

    Any one of the codings may be the one that makes a case, and any may restate a billing code.
    """
    asserted = (
        extension.value_date_time for extension in condition.extension if extension.url.endswith("assertedDate")
    )
    recorded = condition.recorded_date or next(asserted, None)
    codes = codes_of(condition.code)
    is_problem = any(category.has(*_PROBLEM_LIST_CATEGORIES) for category in condition.category)
    is_of_encounter = is_listed or any(category.has("encounter-diagnosis") for category in condition.category)
    is_billed = is_of_encounter or not is_problem or not recorded or codes[0]["system"].startswith("ICD")
    is_over = condition.clinical_status.has("inactive", "remission", "resolved")
    for code in codes:
        yield {
            **code,
            "kind": "diagnosis",
            "time": condition.onset_date_time or condition.onset_period.start,
            "known_at": recorded,
            "withdrawn_at": condition.last_updated if is_refuted(condition) else None,
            "billing": is_billed,
            "is_backdated": True,
            "remark": "are resolved or inactive: kept as history" if is_over else None,
        }


def _imaging_code(study: r.ImagingStudy) -> Row:
    """Code an imaging study by its procedure, else by its description, else by its body sites."""
    if study.procedure_code:
        return preferred_code(study.procedure_code[0])
    body_sites = " ".join(dict.fromkeys(series.body_site.display for series in study.series)).strip()
    return preferred_code(Concept(text=study.description or body_sites or "imaging study"))


def _medication_times(use: r.MedicationUse) -> Row:
    if isinstance(use, r.MedicationStatement):
        # With no date, it is known when its encounter ends, as a billing code is.
        return {
            "time": use.effective.start,
            "known_at": use.date_asserted,
            "is_backdated": True,
            "billing": not use.date_asserted,
        }
    if isinstance(use, r.MedicationAdministration):
        return {"time": use.effective.start}
    return {"time": use.authored_on} if isinstance(use, r.MedicationRequest) else {}


def _medication_code(entry: Entry, use: r.MedicationUse, links: Links) -> Row:
    """Code a medication, which may be contained in the resource, referred to, or given as a concept."""
    reference = use.medication_reference
    contained = (
        part.parsed()
        for part in entry.contained(use)
        if part.type == "Medication" and f"#{part.id}" == reference.reference
    )
    medication = next(contained, None) or links.medications.get(links.id_of(reference, "Medication") or "")
    if not isinstance(medication, r.Medication):
        if reference.reference or reference.display:
            return preferred_code(Concept(text=reference.display))
        return preferred_code(use.medication_codeable_concept)
    code = preferred_code(medication.code)
    names = [identifier.value for identifier in medication.identifier if identifier.system.endswith(("name", "mix"))]
    if names and code["system"] != "RXNORM":
        return {"value": names[0].lower(), "system": "DRUG"}
    return code
