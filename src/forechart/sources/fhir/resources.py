"""Define the parts of FHIR R4 resources that a timeline needs. All other fields are ignored.

A class without a docstring mirrors the FHIR type of the same name.
"""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


def _valid_unicode(text: str) -> str:
    """Raise a ValueError for text with half of a surrogate pair, which JSON can express."""
    text.encode()
    return text


Text = Annotated[str, AfterValidator(_valid_unicode)]


_YES_OR_NO = {"LA33-6": "yes", "373066001": "yes", "LA32-8": "no", "373067005": "no"}  # LOINC and SNOMED


class Element(BaseModel):
    """The base of all FHIR types, which reads camelCase JSON keys into snake_case fields."""

    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)


class Coding(Element):
    system: Text = ""
    code: Text = ""
    display: Text = ""


class Concept(Element):
    """FHIR's CodeableConcept: any number of codings of one thing, and free text."""

    coding: list[Coding] = []
    text: Text = ""

    @property
    def name(self) -> str:
        """The concept's text, else its first display, else its first code."""
        names = (self.text, *(coding.display for coding in self.coding), *(coding.code for coding in self.coding))
        return next(filter(None, names), "")

    @property
    def answer(self) -> str:
        """The concept as an answer to a question. A coding is preferred, as the text may be anyone's own words."""
        answers = (_YES_OR_NO.get(coding.code) or coding.display or coding.code for coding in self.coding)
        return next(filter(None, answers), self.text)

    def has(self, *codes: str) -> bool:
        """Check whether any coding, in any system, has one of these codes."""
        return any(coding.code in codes for coding in self.coding)


class Reference(Element):
    reference: Text = ""
    display: Text = ""


class Period(Element):
    start: Text | None = None
    end: Text | None = None


class Identifier(Element):
    system: Text = ""
    value: Text = ""


class Quantity(Element):
    value: float | None = None
    unit: Text | None = None
    code: Text | None = None


class Attachment(Element):
    content_type: Text = "text/plain"
    data: Text = ""
    url: Text = ""


class Extension(Element):
    url: Text = ""
    extension: list["Extension"] = []
    value_coding: Coding | None = None
    value_string: Text = ""


class Address(Element):
    postal_code: Text | None = None
    use: Text = ""
    period: Period = Period()


class Resource(Element):
    id: Text = ""
    status: Text = ""


class Patient(Resource):
    gender: Text | None = None
    birth_date: Text | None = None
    extension: list[Extension] = []
    address: list[Address] = []
    managing_organization: Reference = Reference()


class Medication(Resource):
    code: Concept = Concept()
    identifier: list[Identifier] = []


class Clinical(Resource):
    """A resource that is about one subject, and may belong to an encounter."""

    subject: Reference = Reference()
    encounter: Reference = Reference()


class Encounter(Clinical):
    model_config = ConfigDict(alias_generator=lambda name: to_camel(name.rstrip("_")))

    class_: Coding = Coding()
    identifier: list[Identifier] = []
    period: Period = Period()
    part_of: Reference = Reference()


class Condition(Clinical):
    code: Concept = Concept()
    verification_status: Concept = Concept()
    onset_date_time: Text | None = None
    onset_period: Period = Period()
    recorded_date: Text | None = None


class Result(Element):
    """A code with its value: an Observation, or one of its components."""

    code: Concept = Concept()
    value_quantity: Quantity = Quantity()
    value_integer: float | None = None
    value_boolean: bool | None = None
    value_string: Text = ""
    value_codeable_concept: Concept = Concept()


class Reported(Clinical):
    """The categories and times that an Observation and a DiagnosticReport both have."""

    category: list[Concept] = []
    effective_date_time: Text | None = None
    effective_instant: Text | None = None
    effective_period: Period = Period()
    issued: Text | None = None


class Observation(Reported, Result):
    component: list[Result] = []


class DiagnosticReport(Reported):
    code: Concept = Concept()
    conclusion: Text = ""
    presented_form: list[Attachment] = []


class Procedure(Clinical):
    code: Concept = Concept()
    performed_date_time: Text | None = None
    performed_period: Period = Period()


class MedicationRequest(Clinical):
    authored_on: Text | None = None
    medication_codeable_concept: Concept = Concept()
    medication_reference: Reference = Reference()
    contained: list[Medication] = []


class Content(Element):
    """One item of a DocumentReference's `content`."""

    attachment: Attachment = Attachment()


class Context(Element):
    """The `context` of a DocumentReference."""

    encounter: list[Reference] = []
    period: Period = Period()


class DocumentReference(Clinical):
    doc_status: Text = ""
    type: Concept = Concept()
    date: Text | None = None
    content: list[Content] = []
    context: Context = Context()


class Series(Element):
    """One item of an ImagingStudy's `series`."""

    body_site: Coding = Coding()


class ImagingStudy(Clinical):
    started: Text | None = None
    description: Text = ""
    procedure_code: list[Concept] = []
    series: list[Series] = []


RESOURCES: dict[str, type[Resource]] = {
    resource_type.__name__: resource_type
    for resource_type in (
        *(Patient, Encounter, Medication, Condition, Observation, Procedure),
        *(MedicationRequest, DiagnosticReport, DocumentReference, ImagingStudy),
    )
}
