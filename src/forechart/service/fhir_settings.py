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

    searches: dict[SearchedType, Annotated[tuple[Parameters, ...], OneOrMore]] = Field(
        {},
        description='Your own search parameters for a resource type, as in `Observation = ["category=laboratory"]`. '
        'They replace the default searches of that type, for every model that reads such events. Give `""` to search '
        "by patient alone, or `[]` to skip the type.",
    )
    page_size: int = Field(200, ge=1, description="The `_count` parameter of each search.")
    connections: int = Field(
        8, ge=1, le=32, description="The most requests to the FHIR server that one call may have open at once."
    )
    accept_suppressed: bool | tuple[SearchedType, ...] = Field(
        False,
        description="The resource types for which the server may withhold results, or `true` for every type. A server "
        "withholds results with a warning of the code `suppressed`, `forbidden` or `security`, even if its `total` "
        "counts them, or with a 403 for a note's Binary. Accept this only for records that the model's training data "
        "also lacked.",
    )
    accept_unread_notes: bool | tuple[str, ...] = Field(
        False,
        description='The note types that may be unreadable or may link to another server, such as `["consent form"]`, '
        "or `true` for every type.",
    )
    reuse_notes_for: Duration = Field(
        "0h",
        description="How long a note's text is reused without asking the server again. Set it only if your server "
        "changes a note's own resource whenever the text changes.",
    )
    encounter_types: VisitClasses = Field(
        {},
        description="The type of stay that each of the server's encounter classes stands for, as in "
        '`{ "101" = "inpatient" }`.',
    )

    def accepts_suppressed(self, resource_type: str) -> bool:
        accepted = self.accept_suppressed
        return accepted if isinstance(accepted, bool) else resource_type in accepted

    def accepts_unread(self, note_type: str) -> bool:
        accepted = self.accept_unread_notes
        return accepted if isinstance(accepted, bool) else note_type.lower() in map(str.lower, accepted)
