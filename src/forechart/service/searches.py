"""Choose the FHIR searches that give a model all that it reads, and no more."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import parse_qsl

import polars as pl

from forechart.codes.systems import kind_of, normalise_codes
from forechart.models.compatibility.profile import NOTES
from forechart.models.model import Model
from forechart.service.fhir_settings import FhirSettings, SearchedType
from forechart.timeline.schema import SUMMARY

PATIENT_ID_TOKEN = "{{context.patientId}}"

_MEASUREMENTS = frozenset({"lab", "vital", "other"})
_BILLED = frozenset({"diagnosis", "procedure", "imaging"})
_EVERY_KIND = _MEASUREMENTS | _BILLED | {"medication", NOTES}
_SOURCES_OF_DERIVED_KINDS = {"group": "diagnosis", "site": "imaging"}
# Each type's prefetch key, and the kinds of event that it can give. A report also says when its results were issued.
_TYPES: dict[SearchedType, tuple[str, Iterable[str]]] = {
    "Encounter": ("encounters", ()),
    "Condition": ("conditions", ["diagnosis"]),
    "Observation": ("observations", _MEASUREMENTS),
    "Procedure": ("procedures", ["procedure", "imaging"]),
    "MedicationRequest": ("medications", ["medication"]),
    "DiagnosticReport": ("reports", ["lab", "other", "imaging", NOTES]),
    "DocumentReference": ("documents", [NOTES]),
    "ImagingStudy": ("imaging", ["imaging"]),
    "MedicationAdministration": ("administrations", ["medication"]),
    "MedicationStatement": ("statements", ["medication"]),
    "QuestionnaireResponse": ("questionnaires", ["other"]),
}
_BEYOND_US_CORE = ("ImagingStudy", "MedicationAdministration", "MedicationStatement", "QuestionnaireResponse")
# US Core does not promise that one search may name several categories, as it does for intents.
_KIND_BY_CATEGORY = {
    "laboratory": "lab",
    "vital-signs": "vital",
    **dict.fromkeys(["social-history", "survey", "exam", "imaging", "procedure", "activity", "therapy"], "other"),
}
_INTENTS = "intent=order,plan,original-order,reflex-order,filler-order,instance-order"


@dataclass(frozen=True)
class Search:
    """One search of a patient's resources."""

    key: str  # in prefetch
    type: str
    required: str  # the query, without what a server need not support
    optional: str  # the parameters that only save requests

    @property
    def template(self) -> str:
        return f"{self.required}&{self.optional}"


# It is never made, as many servers refuse it, but a client may prefetch it in place of the searches by category.
ALL_OBSERVATIONS = Search("observations", "Observation", f"Observation?patient={PATIENT_ID_TOKEN}", "")


def kinds_needed(model: Model) -> frozenset[str]:
    """Return the kinds of event in a FHIR chart that can reach the model, or its task's rules."""
    kinds = {signal.kind for signal in model.vocabulary} - {NOTES}
    kinds |= {kind for code in model.task.excluding_codes for kind in _kinds_that_may_hold(code, model)}
    kinds |= {source for derived, source in _SOURCES_OF_DERIVED_KINDS.items() if derived in kinds}
    if model.card.data["format"] != "fhir":
        # A warehouse's "lab" may be FHIR's vital sign or survey, and its "other" may be anything.
        kinds |= _EVERY_KIND - {NOTES} if "other" in kinds else set()
        kinds |= _MEASUREMENTS if kinds & _MEASUREMENTS else set()
    if "notes" in model.card.inputs:
        kinds.add(NOTES)
    return frozenset(kinds)


def _kinds_that_may_hold(code: str, model: Model) -> Iterable[str]:
    """Return the kind that training or its system gives a code, or else every kind of event."""
    implied = pl.select(kind_of(pl.lit(normalise_codes(pl.Series([code]), None)))).item()
    met = {signal.kind for signal in model.vocabulary if signal.code.lower() == code.lower()}
    return met or ([implied] if implied else _EVERY_KIND - {NOTES})


def types_giving(kinds: Iterable[str]) -> list[str]:
    """Return the resource types from which these kinds of event can come."""
    kinds = {_SOURCES_OF_DERIVED_KINDS.get(kind, kind) for kind in kinds}
    types = [name for name, (_, kinds_given) in _TYPES.items() if not kinds.isdisjoint(kinds_given)]
    return ["Encounter", *types] if "visit" in kinds else [*types]


def needs_summaries(model: Model) -> bool:
    """Return whether discharge summaries decided, in training, when codes that the model reads were released."""
    profile = model.card.profile
    had_summaries = profile is not None and any(signal.code == SUMMARY for signal in profile.signals)
    return had_summaries and not _BILLED.isdisjoint(kinds_needed(model))


def searches_for(model: Model | None, settings: FhirSettings) -> list[Search]:
    """Return a model's searches or, with no model, those for every kind of event that US Core has."""
    kinds = kinds_needed(model) if model else _EVERY_KIND
    always = ["Encounter", *(["DocumentReference"] if model and needs_summaries(model) else [])]
    searches: dict[str, Search] = {}
    for resource_type, (stem, kinds_given) in _TYPES.items():
        if resource_type not in always and kinds.isdisjoint(kinds_given):
            continue
        default = _default_parameters(resource_type, kinds) if _may_ask_for(resource_type, model) else []
        optional = f"_count={settings.page_size}"
        if resource_type.startswith("Medication"):
            optional += f"&_include={resource_type}:medication"
        for parameters in settings.searches.get(resource_type, default):
            key = _key(stem, parameters)
            key += f"_{len(searches)}" if key in searches else ""
            query = "&".join(filter(None, [f"{resource_type}?patient={PATIENT_ID_TOKEN}", parameters]))
            searches[key] = Search(key, resource_type, query, optional)
    return list(searches.values())


def _may_ask_for(resource_type: str, model: Model | None) -> bool:
    """Return whether a type is asked for by default. Many servers lack those that US Core does not require."""
    if model is None:
        return resource_type not in _BEYOND_US_CORE
    card = model.card
    if resource_type.lower() in map(str.lower, card.data.get("skip_tables", [])) and card.data["format"] == "fhir":
        return False
    if card.format == 1 and card.data["format"] == "fhir":  # it has no record of its types, and read all others
        return True
    return resource_type not in _BEYOND_US_CORE or resource_type in card.resource_types


def _default_parameters(resource_type: str, kinds: frozenset[str]) -> list[str]:
    if resource_type == "Observation":
        return [f"category={category}" for category, kind in _KIND_BY_CATEGORY.items() if kind in kinds]
    return [_INTENTS] if resource_type == "MedicationRequest" else [""]


def _key(stem: str, parameters: str) -> str:
    """Name a search after its categories, so that what an EHR has cached for one is never taken for another."""
    categories = [value.rpartition("|")[2] for name, value in parse_qsl(parameters) if name == "category"]
    return re.sub(r"[^a-z0-9]+", "_", "_".join([stem, *categories]).lower())
