"""The bodies of CDS Hooks requests, and the refusal of one."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

# It needs a letter or digit, so that it cannot be "." or ".." in a URL. Epic's exceed FHIR's 64 characters.
FhirId = Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]*[A-Za-z0-9][A-Za-z0-9.-]*$", max_length=256)]
ShortText = Annotated[str, Field(min_length=1, max_length=500)]

_VISIBLE_ASCII = r"^[!-~]+$"  # safe to put in a header


class Refusal(Exception):
    """A request that is answered with an error status.

    Its reason goes to the caller and the audit store, and holds no patient data.
    """

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Body(BaseModel):
    """The base of the bodies, whose JSON keys are in camel case.

    The subclasses have comments and not docstrings, since their names and docstrings are published in OpenAPI.
    """

    model_config = ConfigDict(alias_generator=to_camel)


# Who is looking at which patient.
class Context(Body):
    user_id: ShortText
    patient_id: FhirId
    encounter_id: FhirId | None = None


# The token for the client's FHIR server. Its keys are OAuth's, in snake case.
class Authorization(BaseModel):
    access_token: Annotated[str, Field(pattern=_VISIBLE_ASCII, max_length=16_000, repr=False)]


# A request for cards.
class Call(Body):
    hook: ShortText
    hook_instance: ShortText
    context: Context
    fhir_server: ShortText | None = None
    fhir_authorization: Authorization | None = None
    prefetch: dict[str, dict[str, Any] | None] | None = None


class Reason(Body):
    code: ShortText | None = None


class OverrideReason(Body):
    reason: Reason = Reason()


# What a clinician did with one card.
class Verdict(Body):
    card: ShortText
    outcome: Literal["accepted", "overridden"]
    outcome_timestamp: ShortText
    override_reason: OverrideReason = OverrideReason()


class Feedback(Body):
    feedback: list[Verdict] = Field(min_length=1, max_length=100)
