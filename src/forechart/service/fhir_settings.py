"""The [fhir] section of the service's settings: how the site's FHIR server is searched, and what is accepted of it."""

from typing import Annotated, Literal

from pydantic import Field

from forechart.study.section import Duration, OneOrMore, Section
from forechart.study.table_sections import VisitClasses

SearchedType = Literal[
    "Encounter",
    "Condition",
    "Observation",
    "Procedure",
    "MedicationRequest",
    "DiagnosticReport",
    "DocumentReference",
    "ImagingStudy",
    "MedicationAdministration",
    "MedicationStatement",
    "QuestionnaireResponse",
]
# As in "category=laboratory&status=final". The patient and the page size are added.
Parameters = Annotated[str, Field(pattern=r"^([\w.:-]+=[^\s&#{}]+(&[\w.:-]+=[^\s&#{}]+)*)?$")]


class FhirSettings(Section):
    """The defaults suit a server that follows US Core."""

    searches: dict[SearchedType, Annotated[tuple[Parameters, ...], OneOrMore]] = {}
    page_size: int = Field(200, ge=1)
    connections: int = Field(8, ge=1, le=32)  # per call
    accept_suppressed: bool | tuple[SearchedType, ...] = False
    accept_unread_notes: bool | tuple[str, ...] = False
    reuse_notes_for: Duration = "0h"
    encounter_types: VisitClasses = {}

    def accepts_suppressed(self, resource_type: str) -> bool:
        accepted = self.accept_suppressed
        return accepted if isinstance(accepted, bool) else resource_type in accepted

    def accepts_unread(self, note_type: str) -> bool:
        accepted = self.accept_unread_notes
        return accepted if isinstance(accepted, bool) else note_type.lower() in map(str.lower, accepted)
