"""Decide from its status and modifiers whether a resource records something that happened."""

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.losses import MODIFIED

VOID = "entered in error, cancelled or only planned"
REFUTED = "refuted, at a time that the export does not give"
UNCONFIRMED = "a differential, provisional or unconfirmed diagnosis"

_VOID_STATUSES = (
    *("entered-in-error", "cancelled", "not-done", "not-taken"),
    *("planned", "draft", "preparation", "intended", "registered"),
)
_REVISED_STATUSES = ("amended", "corrected", "appended")


def reason_to_drop(entry: Entry, resource: r.Resource) -> str | None:
    """Return why a resource is no fact about its subject, or None if it is one."""
    components = entry.content.get("component")
    parts = [entry.content, *(components if isinstance(components, list) else [])]
    if entry.content.get("implicitRules") or any(
        isinstance(part, dict) and part.get("modifierExtension") for part in parts
    ):
        return MODIFIED
    if isinstance(resource, r.Questionnaire):  # whose status is that of the form
        return None
    if _has_status(resource, _VOID_STATUSES):
        return VOID
    if isinstance(resource, r.Condition):
        return _reason_to_drop_condition(resource)
    if isinstance(resource, r.MedicationRequest) and resource.do_not_perform:
        return "an order not to give a medication"
    if isinstance(resource, r.MedicationRequest) and resource.intent in ("proposal", "option"):
        return VOID
    if isinstance(resource, r.MedicationAdministration) and resource.status == "on-hold":
        return VOID
    if isinstance(resource, r.Observation) and resource.focus:
        return "about someone or something other than the patient"
    return None


def _reason_to_drop_condition(condition: r.Condition) -> str | None:
    if condition.verification_status.has("entered-in-error"):
        return VOID
    if condition.verification_status.has("differential", "provisional", "unconfirmed"):
        return UNCONFIRMED
    return REFUTED if is_refuted(condition) and not condition.last_updated else None


def is_refuted(resource: r.Resource) -> bool:
    return isinstance(resource, r.Condition) and resource.verification_status.has("refuted")


def is_revised(resource: r.Resource) -> bool:
    return _has_status(resource, _REVISED_STATUSES)


def _has_status(resource: r.Resource, statuses: tuple[str, ...]) -> bool:
    return resource.status in statuses or (
        isinstance(resource, r.DocumentReference) and resource.doc_status in statuses
    )
