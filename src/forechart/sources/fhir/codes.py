"""Choose the codes of a CodeableConcept."""

import re
from functools import lru_cache
from typing import Any

from forechart.codes.systems import SYSTEM_BY_URI
from forechart.sources.fhir.datatypes import Coding, Concept

Row = dict[str, Any]

_SYSTEMS = list(SYSTEM_BY_URI.values())


@lru_cache(maxsize=1024)
def _preference(uri: str) -> int | None:
    """Return the place of a URI's system in the order of preference, or None if it is no standard one."""
    return next((place for place, pattern in enumerate(SYSTEM_BY_URI) if re.search(pattern, uri, re.IGNORECASE)), None)


def codes_of(concept: Concept) -> list[Row]:
    """List a concept's codes in standard systems, the preferred one first.

    A concept with no such code gives its first code in any system, or else its text.
    """

    def code_row(coding: Coding, system: str) -> Row:
        description = coding.display or concept.text or None
        return {"value": coding.code, "system": system, "written_system": coding.system, "description": description}

    codings = [coding for coding in concept.coding if coding.code]
    if not codings:
        return [{"value": concept.name.lower() or None, "system": "TEXT"}]
    standard = [(place, coding) for coding in codings if (place := _preference(coding.system)) is not None]
    if standard:
        return [code_row(coding, _SYSTEMS[place]) for place, coding in sorted(standard, key=lambda pair: pair[0])]
    last_part_of_uri = re.split(r"[/:]", codings[0].system.rstrip("/"))[-1]
    return [code_row(codings[0], last_part_of_uri or "LOCAL")]


def preferred_code(concept: Concept) -> Row:
    return codes_of(concept)[0]
