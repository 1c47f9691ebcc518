"""Classify an Encounter, and turn it into stays: one for each class that it had."""

import re
from collections.abc import Mapping
from typing import Any

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.datatypes import Coding
from forechart.sources.fhir.versions import timestamp
from forechart.sources.visits import VisitClass, VisitClasses, names_an_icu
from forechart.timeline.schema import UNCLASSIFIED

_ONGOING_STATUSES = ("arrived", "triaged", "in-progress", "onleave")
_MIMIC_ADMISSION = "encounter-hosp"  # the end of its identifier's system; its class says something else
_MIMIC_ICU_STAY = "encounter-icu"
_ADMISSION_TO_ICU = "305351004"  # SNOMED
_EPIC_SYSTEM = "urn:oid:1.2.840.114350.1.72.1.7.7.10.696784.13260"
_EPIC_CLASSES = {"3": "Admission", "5": "Appointment", "13": "Support OP Encounter"}
_HL7_SYSTEMS = ("v2-0004", "v2/0004", "ActCode", "2.16.840.1.113883.12.4")


def disposition(encounter: r.Encounter) -> str | None:
    """Return where the patient went at discharge, in words if it has any. HL7's code for a death is "exp"."""
    concept = encounter.hospitalization.discharge_disposition
    return "expired" if concept.has("exp") else concept.name or None


class EncounterClasses:
    """Classifies encounters by the end of an identifier's system, their class or their type."""

    def __init__(self, mapped: Mapping[str, str]) -> None:
        self._classes = VisitClasses(mapped, {_MIMIC_ADMISSION: "inpatient"})
        # A number is a class code. It would match the end of some OID by chance.
        names = [name for name in (*mapped, _MIMIC_ADMISSION) if re.search("[A-Za-z]{2}|[.:/]", name)]
        self._endings = {name: re.compile(rf"(^|\W){re.escape(name.lstrip('/'))}$") for name in names}

    def of(self, encounter: r.Encounter) -> VisitClass:
        systems = [identifier.system for identifier in encounter.identifier]
        endings = [name for name, ending in self._endings.items() if any(map(ending.search, systems))]
        types = (
            [] if encounter.class_.code or encounter.class_.display else [concept.name for concept in encounter.type]
        )
        visit = self._of_class(encounter.class_, endings, types)
        is_icu = any(system.endswith(_MIMIC_ICU_STAY) for system in systems)
        is_icu |= any(concept.has(_ADMISSION_TO_ICU) or names_an_icu(concept.name) for concept in encounter.type)
        return visit._replace(is_icu=True) if is_icu and visit.stay_type in ("inpatient", UNCLASSIFIED) else visit

    def icu_rows(self, encounter: r.Encounter, *, is_part_of_another: bool) -> list[dict[str, Any]]:
        """Return the ICU stays that are no stays of their own: a part of an encounter, or its time in such a unit."""
        is_open = encounter.status in _ONGOING_STATUSES
        if self.of(encounter).is_icu:
            end = None if is_open else encounter.period.end
            return [{"icu_stay_id": encounter.id, "time": encounter.period.start, "end": end}] * is_part_of_another
        return [
            {
                "icu_stay_id": f"{encounter.id}/location/{number}",
                "time": period.start,
                "end": period.end,
                "is_part": True,
            }
            for number, place in enumerate(encounter.location, 1)
            if (period := place.period).start
            and place.status not in ("planned", "reserved")
            and self._classes.classify([place.location.display]).is_icu
        ]

    def _of_class(self, coding: Coding, first: list[str], last: list[str]) -> VisitClass:
        standard_name = _EPIC_CLASSES.get(coding.code) if coding.system == _EPIC_SYSTEM else None
        visit = self._classes.classify([*first, coding.code, coding.display or standard_name, *last])
        # A local system's "E" may as well be "elective", so its display has the last word.
        is_local_letter = len(coding.code) == 1 and coding.system and not coding.system.endswith(_HL7_SYSTEMS)
        if is_local_letter and coding.display and visit.written == coding.code and not self._classes.maps(coding.code):
            return self._classes.classify([coding.display])
        return visit

    def stay_rows(self, encounter: r.Encounter, stay_id: str | None) -> list[dict[str, Any]]:
        """Return the encounter's own stay, after one for each earlier class. On arrival, only the first was known."""
        visit = self.of(encounter)
        is_open = encounter.status in _ONGOING_STATUSES  # and then its period's end is a plan
        own = {
            **visit._asdict(),
            "stay_id": stay_id,
            "time": encounter.period.start,
            "end": encounter.period.end,
            "is_open": is_open,
        }
        history = sorted(encounter.class_history, key=lambda part: timestamp(part.period.start) or 0)
        parts = [(part, self._of_class(part.class_, [], [])) for part in history]
        began = None
        while parts and parts[-1][1].stay_type == visit.stay_type:
            began = parts.pop()[0].period.start
        if not parts or not stay_id:
            return [own]
        began = began or parts[-1][0].period.end
        if not began:
            return [own | {"began_in_emergency": True}]
        starts = [part.period.start for part, _ in parts]
        starts[0] = starts[0] or encounter.period.start
        earlier = [
            {
                **earlier_visit._asdict(),
                "stay_id": f"{stay_id}/{number}",
                "admission_id": stay_id,
                "time": start,
                "end": end,
            }
            for number, ((_, earlier_visit), start, end) in enumerate(
                zip(parts, starts, [*starts[1:], began], strict=True), 1
            )
        ]
        return [*earlier, own | {"time": began}]
