"""Define the parts of FHIR R4 resources that a timeline needs. All other fields are ignored.

A class without a docstring mirrors the FHIR type of the same name.
"""

from typing import Any

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from forechart.sources.fhir.datatypes import (
    Address,
    Attachment,
    Coding,
    Concept,
    Effective,
    Element,
    Extension,
    Identifier,
    Meta,
    Period,
    Reference,
    Text,
    Value,
)


class Resource(Element):
    id: Text = ""
    status: Text = ""
    meta: Meta | None = None
    contained: tuple[dict[str, Any], ...] = ()

    @property
    def last_updated(self) -> str | None:
        return self.meta.last_updated if self.meta else None


class PatientLink(Element):
    """One item of a Patient's `link`."""

    other: Reference = Reference()
    type: Text = ""


class Communication(Element):
    """One item of a Patient's `communication`."""

    language: Concept = Concept()
    preferred: bool = False


class Patient(Resource):
    identifier: tuple[Identifier, ...] = ()
    active: bool = True
    gender: Text | None = None
    birth_date: Text | None = None
    deceased_boolean: bool | None = None
    deceased_date_time: Text | None = None
    marital_status: Concept = Concept()
    communication: tuple[Communication, ...] = ()
    extension: tuple[Extension, ...] = ()
    address: tuple[Address, ...] = ()
    managing_organization: Reference = Reference()
    link: tuple[PatientLink, ...] = ()


class Binary(Resource):
    content_type: Text = ""
    data: Text = ""


class Medication(Resource):
    code: Concept = Concept()
    identifier: tuple[Identifier, ...] = ()


class Clinical(Resource):
    """A resource that is about one subject, and may belong to an encounter."""

    subject: Reference = Reference()
    encounter: Reference = Reference()

    @property
    def own_encounter(self) -> Reference:
        """The reference to its encounter, which some resources keep in their `context`."""
        context = vars(self).get("context")
        if isinstance(context, Context) and context.encounter:
            return context.encounter[0]
        return context if isinstance(context, Reference) and context.is_given else self.encounter


class Classed(Element):
    """The class and period of an Encounter, or of one item of its `classHistory`."""

    model_config = ConfigDict(alias_generator=lambda name: to_camel(name.rstrip("_")))

    class_: Coding = Coding()
    period: Period = Period()


class Diagnosis(Element):
    """One item of an Encounter's `diagnosis`."""

    condition: Reference = Reference()


class Hospitalization(Element):
    discharge_disposition: Concept = Concept()


class Place(Element):
    """One item of an Encounter's `location`."""

    location: Reference = Reference()
    status: Text = ""
    period: Period = Period()


class Encounter(Clinical, Classed):
    identifier: tuple[Identifier, ...] = ()
    type: tuple[Concept, ...] = ()
    class_history: tuple[Classed, ...] = ()
    diagnosis: tuple[Diagnosis, ...] = ()
    part_of: Reference = Reference()
    hospitalization: Hospitalization = Hospitalization()
    location: tuple[Place, ...] = ()
    service_provider: Reference = Reference()


class Condition(Clinical):
    code: Concept = Concept()
    category: tuple[Concept, ...] = ()
    clinical_status: Concept = Concept()
    verification_status: Concept = Concept()
    onset_date_time: Text | None = None
    onset_period: Period = Period()
    recorded_date: Text | None = None
    extension: tuple[Extension, ...] = ()


class Result(Value):
    """A code with its value: an Observation, or one of its components."""

    code: Concept = Concept()
    data_absent_reason: Concept | None = None
    interpretation: tuple[Concept, ...] = ()


class Reported(Clinical, Effective):
    """What an Observation and a DiagnosticReport both have."""

    code: Concept = Concept()
    category: tuple[Concept, ...] = ()
    issued: Text | None = None


class Observation(Reported, Result):
    focus: tuple[Reference, ...] = ()
    component: tuple[Result, ...] = ()
    has_member: tuple[Reference, ...] = ()


class DiagnosticReport(Reported):
    result: tuple[Reference, ...] = ()
    conclusion: Text = ""
    conclusion_code: tuple[Concept, ...] = ()
    presented_form: tuple[Attachment, ...] = ()


class Procedure(Clinical):
    code: Concept = Concept()
    performed_date_time: Text | None = None
    performed_period: Period = Period()


class MedicationUse(Clinical):
    """What a request for a medication, its administration and a statement of its use all have."""

    medication_codeable_concept: Concept = Concept()
    medication_reference: Reference = Reference()


class MedicationRequest(MedicationUse):
    intent: Text = ""
    do_not_perform: bool = False
    authored_on: Text | None = None


class MedicationAdministration(MedicationUse, Effective):
    context: Reference = Reference()


class MedicationStatement(MedicationUse, Effective):
    context: Reference = Reference()
    date_asserted: Text | None = None


class Answer(Value):
    """One answer of a QuestionnaireResponse, which may have further questions under it."""

    item: tuple["Item", ...] = ()


class Item(Element):
    """A question or a group of them, in a Questionnaire or a response to one."""

    link_id: Text = ""
    text: Text = ""
    code: tuple[Coding, ...] = ()
    answer: tuple[Answer, ...] = ()
    item: tuple["Item", ...] = ()


class Questionnaire(Resource):
    url: Text = ""
    title: Text = ""
    item: tuple[Item, ...] = ()


class QuestionnaireResponse(Clinical):
    questionnaire: Text = ""
    authored: Text | None = None
    item: tuple[Item, ...] = ()


class Content(Element):
    """One item of a DocumentReference's `content`."""

    attachment: Attachment = Attachment()


class Context(Element):
    """The `context` of a DocumentReference."""

    encounter: tuple[Reference, ...] = ()
    period: Period = Period()


class DocumentReference(Clinical):
    extension: tuple[Extension, ...] = ()
    doc_status: Text = ""
    type: Concept = Concept()
    date: Text | None = None
    content: tuple[Content, ...] = ()
    context: Context = Context()


class Series(Element):
    """One item of an ImagingStudy's `series`."""

    body_site: Coding = Coding()


class ImagingStudy(Clinical):
    started: Text | None = None
    description: Text = ""
    procedure_code: tuple[Concept, ...] = ()
    series: tuple[Series, ...] = ()


RESOURCES: dict[str, type[Resource]] = {
    resource_type.__name__: resource_type
    for resource_type in (
        *(Patient, Encounter, Medication, Condition, Observation, Procedure),
        *(MedicationRequest, MedicationAdministration, MedicationStatement, Questionnaire, QuestionnaireResponse),
        *(DiagnosticReport, DocumentReference, Binary, ImagingStudy),
    )
}
