"""Define the parts of FHIR R4 resources that a timeline needs. All other fields are ignored.

A class without a docstring mirrors the FHIR type of the same name.
"""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, StringConstraints
from pydantic.alias_generators import to_camel

# Any constraint makes pydantic refuse text with half of a surrogate pair, which JSON can express.
Text = Annotated[str, StringConstraints(min_length=0)]


_YES_OR_NO = {"LA33-6": "yes", "373066001": "yes", "LA32-8": "no", "373067005": "no"}  # LOINC and SNOMED


class Element(BaseModel):
    """The base of all FHIR types, which reads camelCase JSON keys into snake_case fields.

    They are immutable, so that their many defaults need not be copied for each resource.
    """

    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True, frozen=True)


class Coding(Element):
    system: Text = ""
    code: Text = ""
    display: Text = ""


class Concept(Element):
    """FHIR's CodeableConcept: any number of codings of one thing, and free text."""

    coding: tuple[Coding, ...] = ()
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


class Identifier(Element):
    system: Text = ""
    value: Text = ""


class Reference(Element):
    reference: Text = ""
    type: Text = ""
    identifier: Identifier | None = None
    display: Text = ""

    @property
    def is_given(self) -> bool:
        return bool(self.reference or self.identifier)


class Period(Element):
    start: Text | None = None
    end: Text | None = None


class Quantity(Element):
    value: float | None = None
    comparator: Text = ""
    unit: Text | None = None
    code: Text | None = None


class Range(Element):
    low: Quantity | None = None
    high: Quantity | None = None


class Ratio(Element):
    numerator: Quantity | None = None
    denominator: Quantity | None = None


class Timing(Element):
    event: tuple[Text, ...] = ()


class Attachment(Element):
    content_type: Text = "text/plain"
    data: Text = ""
    url: Text = ""
    creation: Text | None = None


class Extension(Element):
    url: Text = ""
    extension: tuple["Extension", ...] = ()
    value_coding: Coding | None = None
    value_codeable_concept: Concept | None = None
    value_code: Text = ""
    value_string: Text = ""
    value_date_time: Text | None = None


class Address(Element):
    postal_code: Text | None = None
    use: Text = ""
    period: Period = Period()


class Meta(Element):
    last_updated: Text | None = None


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


class Value(Element):
    """The `value[x]` of an Observation, of one of its components, or of an answer to a question."""

    value_quantity: Quantity | None = None
    value_integer: float | None = None
    value_decimal: float | None = None
    value_boolean: bool | None = None
    value_string: Text = ""
    value_codeable_concept: Concept | None = None
    value_coding: Coding | None = None
    value_range: Range | None = None
    value_ratio: Ratio | None = None
    # No event can hold these, so they are only counted.
    value_date_time: Any = None
    value_date: Any = None
    value_time: Any = None
    value_period: Any = None
    value_sampled_data: Any = None
    value_attachment: Any = None
    value_reference: Any = None
    value_uri: Any = None


class Result(Value):
    """A code with its value: an Observation, or one of its components."""

    code: Concept = Concept()
    data_absent_reason: Concept | None = None
    interpretation: tuple[Concept, ...] = ()


class Effective(Element):
    """The `effective[x]` of several resources."""

    effective_date_time: Text | None = None
    effective_instant: Text | None = None
    effective_period: Period | None = None
    effective_timing: Timing | None = None

    @property
    def effective(self) -> Period:
        """When it applied, whichever way that was written."""
        if self.effective_period:
            return Period(start=self.effective_period.start or self.effective_period.end, end=self.effective_period.end)
        if self.effective_timing and self.effective_timing.event:
            return Period(start=min(self.effective_timing.event), end=max(self.effective_timing.event))
        return Period(start=self.effective_date_time or self.effective_instant)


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
