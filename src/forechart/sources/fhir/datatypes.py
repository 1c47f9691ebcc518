"""Define the FHIR R4 data types that resources are built from.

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
