"""Read a Patient's sex, race, ethnicity and language, with US Core's extensions."""

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.datatypes import Coding, Extension

_SEX_EXTENSIONS = ("us-core-individual-sex", "us-core-sex", "us-core-birthsex")
_OMB_CATEGORIES = {
    "1002-5": "american indian or alaska native",
    "2028-9": "asian",
    "2054-5": "black or african american",
    "2076-8": "native hawaiian or other pacific islander",
    "2106-3": "white",
    "2135-2": "hispanic or latino",
    "2186-5": "not hispanic or latino",
}


def _extensions(patient: r.Patient, name: str) -> list[Extension]:
    return [extension for extension in patient.extension if extension.url.split("|")[0].endswith(name)]


def sex_in_extension(patient: r.Patient) -> str | None:
    """Return the sex that one of US Core's extensions gives, as it is written."""
    for name in _SEX_EXTENSIONS:
        for extension in _extensions(patient, name):
            codings = extension.value_codeable_concept.coding if extension.value_codeable_concept else ()
            coding = extension.value_coding or next(iter(codings), Coding())
            if sex := extension.value_code or coding.code or coding.display:
                return sex
    return None


def language(patient: r.Patient) -> str | None:
    """Return a patient's preferred language, or else the first that is listed."""
    ranked = sorted(patient.communication, key=lambda spoken: not spoken.preferred)
    return next(filter(None, (spoken.language.answer for spoken in ranked)), None)


def us_core_group(patient: r.Patient, name: str) -> str | None:
    """Return a patient's "race" or "ethnicity": their OMB category, "multiple" for several, or else the text."""
    for extension in _extensions(patient, f"us-core-{name}"):
        codings = [part.value_coding for part in extension.extension if part.value_coding and part.url != "detailed"]
        categories = {coding.display or _OMB_CATEGORIES.get(coding.code) for coding in codings} - {None}
        if categories:
            return categories.pop() if len(categories) == 1 else "multiple"
        others = (part.value_coding.display if part.value_coding else part.value_string for part in extension.extension)
        return next(filter(None, others), None)
    return None
