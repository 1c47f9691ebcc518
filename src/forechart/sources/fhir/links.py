"""Resolve references between resources. This takes a first pass, as a target may come anywhere in an export."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import unquote

from forechart.sources.fhir import resources as r
from forechart.sources.fhir.datatypes import Period, Reference
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.encounters import EncounterClasses
from forechart.sources.fhir.notes import NoteIndex
from forechart.sources.fhir.statuses import reason_to_drop
from forechart.sources.fhir.versions import timestamp
from forechart.timeline.staging import IGNORED

_INDEXED_TYPES = (
    "Patient",
    "Encounter",
    "Medication",
    "Questionnaire",
    "DocumentReference",
    "DiagnosticReport",
    "Binary",
)
_MAX_DEPTH = 8  # of encounters within encounters, panels within reports, and merged patients
# HL7's diagnostic service sections, and LOINC's parts, whose results take days.
_SERVICE_SECTIONS = {
    **dict.fromkeys(["MB", "MCB", "MYC", "VR", "18725-2", "LP7819-8"], "microbiology"),
    **dict.fromkeys(["PAT", "SP", "CP", "LP7839-6"], "pathology"),
}


class Report(NamedTuple):
    """What a report or a panel says about the results that it lists."""

    id: str | None  # of a panel, which may be in a report in turn
    effective: Period
    issued: str | None
    encounter: Reference
    wording: str

    @classmethod
    def of(cls, resource: r.Reported) -> "Report":
        panel_id = resource.id if isinstance(resource, r.Observation) else None
        return cls(panel_id, resource.effective, resource.issued, resource.encounter, wording_of(resource))

    def within(self, outer: "Report") -> "Report":
        """Fill in what this does not say from the report that lists it."""
        return Report(
            outer.id,
            self.effective if self.effective.start else outer.effective,
            self.issued or outer.issued,
            self.encounter if self.encounter.is_given else outer.encounter,
            f"{self.wording} {outer.wording}",
        )


def wording_of(resource: r.Reported) -> str:
    """Join the words that say what kind of result this is."""
    concepts = (resource.code, *resource.category)
    words = [text for concept in concepts for coding in concept.coding for text in (coding.display, coding.system)]
    words += [
        _SERVICE_SECTIONS.get(coding.code, coding.code) for concept in resource.category for coding in concept.coding
    ]
    return " ".join([*words, *(concept.text for concept in concepts)])


class LinkIndex:
    """An index of what some of an export's entries refer to, and can be referred to by."""

    def __init__(self, entries: Iterable[Entry], encounter_types: Mapping[str, str]) -> None:
        self.classes = EncounterClasses(encounter_types)
        self.medications: dict[str, r.Medication] = {}
        self.questionnaires: dict[str, r.Questionnaire] = {}  # by URL and by "Questionnaire/id"
        self.notes = NoteIndex()
        self._by_urn: dict[str, tuple[str, str]] = {}  # type and id
        self._by_identifier: dict[tuple[str, str], str] = {}  # by type and "system|value"
        self._patients: set[str] = set()
        self._encounters: set[str] = set()
        self._parent_encounters: dict[str, Reference] = {}
        self._listed_diagnoses: list[tuple[Reference, str]] = []
        self._listed_results: list[tuple[Reference, Report]] = []
        self._merges: list[tuple[Reference, Reference]] = []  # the replaced patient, and the one who remains
        for entry in entries:
            if entry.full_url.startswith("urn:"):
                self._by_urn[entry.full_url] = entry.type, entry.id
            if entry.type in _INDEXED_TYPES or (entry.type == "Observation" and "hasMember" in entry.content):
                resource = entry.parsed()
                if not reason_to_drop(entry, resource):
                    self._index(entry, resource)

    def _extend(self, later: "LinkIndex") -> None:
        self.medications |= later.medications
        self.questionnaires |= later.questionnaires
        self.notes.extend(later.notes)
        self._by_urn |= later._by_urn
        self._by_identifier |= later._by_identifier
        self._patients |= later._patients
        self._encounters |= later._encounters
        self._parent_encounters |= later._parent_encounters
        self._listed_diagnoses += later._listed_diagnoses
        self._listed_results += later._listed_results
        self._merges += later._merges

    def _index(self, entry: Entry, resource: r.Resource) -> None:
        if isinstance(resource, r.Patient | r.Encounter):
            for identifier in resource.identifier:
                self._by_identifier[entry.type, f"{identifier.system}|{identifier.value}"] = entry.id
        if isinstance(resource, r.Patient):
            self._index_patient(entry.id, resource)
        elif isinstance(resource, r.Encounter):
            self._index_encounter(entry.id, resource)
        elif isinstance(resource, r.Medication):
            self.medications[entry.id] = resource
        elif isinstance(resource, r.Questionnaire):
            self.questionnaires |= dict.fromkeys([resource.url, f"Questionnaire/{entry.id}"], resource)
        elif isinstance(resource, r.Observation | r.DiagnosticReport):
            report = Report.of(resource)
            members = resource.has_member if isinstance(resource, r.Observation) else resource.result
            self._listed_results += [(member, report) for member in members]
        if isinstance(resource, r.DocumentReference | r.DiagnosticReport | r.Binary):
            self.notes.add(entry, resource)

    def _index_patient(self, patient_id: str, patient: r.Patient) -> None:
        self._patients.add(patient_id)
        own = Reference(reference=f"Patient/{patient_id}")
        self._merges += [(own, link.other) for link in patient.link if link.type == "replaced-by"]
        self._merges += [(link.other, own) for link in patient.link if link.type == "replaces"]

    def _index_encounter(self, encounter_id: str, encounter: r.Encounter) -> None:
        """Record an encounter and the one that it is part of. An emergency visit always stays a stay of its own."""
        stay_type = self.classes.of(encounter).stay_type
        if stay_type == IGNORED:
            return
        self._encounters.add(encounter_id)
        self._listed_diagnoses += [(diagnosis.condition, encounter_id) for diagnosis in encounter.diagnosis]
        if encounter.part_of.is_given and stay_type != "emergency":
            self._parent_encounters[encounter_id] = encounter.part_of


class Links(LinkIndex):
    """The references of a whole export, which can be resolved only once the indexes of all its batches are joined."""

    def __init__(self, indexes: Iterable[LinkIndex], encounter_types: Mapping[str, str]) -> None:
        super().__init__((), encounter_types)
        for index in indexes:
            self._extend(index)
        merges = ((self.id_of(old, "Patient"), self.id_of(new, "Patient")) for old, new in self._merges)
        self._survivors = {old: new for old, new in merges if new in self._patients}
        self._encounters_of_diagnosis = defaultdict(list)
        for reference, encounter_id in self._listed_diagnoses:
            for resource_type in ("Condition", "Procedure"):
                if target := self.id_of(reference, resource_type):
                    self._encounters_of_diagnosis[resource_type, target].append(encounter_id)
        # Of several reports that list a result, the last to be issued is taken.
        by_issue = sorted(self._listed_results, key=lambda listed: timestamp(listed[1].issued) or 0)
        self._reports = {self.id_of(reference, "Observation"): report for reference, report in by_issue}
        self._reports.pop(None, None)
        self.notes.resolve(self)

    def id_of(self, reference: Reference, resource_type: str) -> str | None:
        """Return the id that a reference points to, or None if it does not point to a resource of this type."""
        url = reference.reference
        if reference.type and not reference.type.endswith(resource_type):
            return None
        if url in self._by_urn:
            found_type, found_id = self._by_urn[url]
            return found_id if found_type == resource_type else None
        if "?" in url:
            return self._by_identifier.get((resource_type, unquote(url.partition("identifier=")[2])))
        if not url or url.startswith("#"):
            identifier = reference.identifier
            return (
                self._by_identifier.get((resource_type, f"{identifier.system}|{identifier.value}"))
                if identifier
                else None
            )
        path, _, last_part = url.split("/_history")[0].rpartition("/")
        if path and path.rpartition("/")[2] != resource_type:
            return None
        return last_part.removeprefix("urn:uuid:") or None

    def patient_of(self, reference: Reference) -> str | None:
        return self.survivor_of(self.id_of(reference, "Patient"))

    def survivor_of(self, patient: str | None) -> str | None:
        """Return the id of the record that a patient's was merged into, or else their own."""
        chain = [patient]
        while chain[-1] in self._survivors and len(chain) <= _MAX_DEPTH:
            chain.append(self._survivors[chain[-1]])
        return patient if chain[-1] in self._survivors else chain[-1]  # records that replace each other stay apart

    def has_encounter(self, encounter: str | None) -> bool:
        return encounter in self._encounters

    def stay_of(self, encounter: str | None) -> str | None:
        """Return the id of the outermost encounter that contains this one, as an admission contains an ICU stay."""
        for _ in range(_MAX_DEPTH):
            if encounter not in self._parent_encounters:
                break
            parent = self.id_of(self._parent_encounters[encounter], "Encounter")
            if parent not in self._encounters:
                break
            encounter = parent
        return encounter

    def encounters_that_list(self, entry: Entry) -> list[str]:
        """Return the encounters that have this condition or procedure among their diagnoses."""
        return self._encounters_of_diagnosis.get((entry.type, entry.id), [])

    def completed(self, own: Report, observation_id: str | None) -> Report:
        """Fill in what an observation does not say from the panels and the report that list it."""
        for _ in range(_MAX_DEPTH):
            if observation_id not in self._reports:
                break
            own = own.within(self._reports[observation_id])
            observation_id = own.id
        return own
