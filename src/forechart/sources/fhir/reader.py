"""Turn resources into rows of subjects, stays and events, and count the resources that are dropped."""

from typing import NamedTuple

from forechart.sources import mimic4
from forechart.sources.context import SourceContext, tables_to_read
from forechart.sources.fhir import resources as r
from forechart.sources.fhir import statuses
from forechart.sources.fhir.batches import BatchWriter, first_day
from forechart.sources.fhir.codes import Row
from forechart.sources.fhir.datatypes import Period
from forechart.sources.fhir.documents import DELETION, Entry
from forechart.sources.fhir.encounters import disposition
from forechart.sources.fhir.events import event_rows, note_row
from forechart.sources.fhir.links import Links, Report
from forechart.sources.fhir.losses import NEVER_KNOWN, NO_CODE, NO_KNOWN_TIME, NO_SUBJECT, UNKNOWN_SUBJECT
from forechart.sources.fhir.notes import LINKED_TEXT, NO_TEXT, Noted, checked_text, is_only_linked
from forechart.sources.fhir.patients import language, sex_in_extension, us_core_group
from forechart.sources.fhir.versions import Versions
from forechart.timeline import TableAccount

_MIMIC_PATIENT = "http://mimic.mit.edu/fhir/mimic/identifier/patient"

_DropReason = str | None  # as the ledger shows it; None means that the resource is kept


class _Container(NamedTuple):
    """What a contained resource takes from the one that holds it, where it does not say so itself."""

    subject: str
    encounter: str | None
    report: Report | None


class Reader:
    """The last pass over an export. Call `add` for each entry, and then `flush`."""

    def __init__(
        self, context: SourceContext, links: Links, versions: Versions, events_table: str | None = None
    ) -> None:
        self._ledger = context.ledger
        self._links, self._versions = links, versions
        self._types = set(tables_to_read(context.data, list(r.RESOURCES)))
        self._batches = BatchWriter(context, events_table)
        self._coverage = context.writer.coverage

    def add(self, entry: Entry, position: int) -> None:
        """Add a resource to the timeline, or count in the ledger why it is dropped."""
        self._account(entry).read += 1
        if entry.type != DELETION:
            self._count(entry, self._versions.reason_to_drop(entry, position) or self._add_resource(entry))
        if self._versions.is_deleted(entry.type, entry.id) and entry.type == "Condition":
            self._record_erasure(entry, entry.parsed())
        self._batches.flush_if_full()

    def flush(self) -> None:
        """Write the rows that are still buffered."""
        self._batches.flush()

    def _account(self, entry: Entry) -> TableAccount:
        return self._ledger.table(entry.type)

    def _count(self, entry: Entry, reason: _DropReason) -> None:
        if reason:
            self._account(entry).count_dropped(reason, 1)

    def _add_resource(
        self, entry: Entry, container: _Container | None = None, binary: r.Binary | None = None
    ) -> _DropReason:
        """Add a resource according to its type. `binary` holds the text of a note that has waited for it."""
        if entry.type not in self._types:
            return "a type that is not read"
        resource = entry.parsed()
        if reason := statuses.reason_to_drop(entry, resource):
            self._record_erasure(entry, resource)
            return reason
        if isinstance(resource, r.Patient):
            return self._add_patient(entry, resource)
        if isinstance(resource, r.Binary):
            for note in self._links.notes.entries_linking(entry.id):
                self._count(note, self._add_resource(note, binary=resource) if note.type in self._types else None)
        if not isinstance(resource, r.Clinical):
            return None  # it is read through the resources that refer to it
        if isinstance(resource, Noted) and not binary and not container and self._waits_for_binary(resource):
            return None

        has_own_subject = resource.subject.is_given and not resource.subject.reference.startswith("#")
        subject = container.subject if container and not has_own_subject else self._links.patient_of(resource.subject)
        if not subject:
            return UNKNOWN_SUBJECT if has_own_subject else NO_SUBJECT
        if self._versions.is_deleted("Patient", subject):
            return "a patient who was deleted"
        self._account(entry).warn(
            "resources share an id with a different one, and nothing says which is later: the last one is read",
            self._versions.is_unordered(entry),
            "Export them with meta.versionId or meta.lastUpdated, or with ids of their own.",
        )
        if isinstance(resource, r.Encounter):
            return self._add_encounter(entry, resource, subject)
        return self._add_clinical(entry, resource, container or _Container(subject, None, None), subject, binary)

    def _waits_for_binary(self, resource: Noted) -> bool:
        return "Binary" in self._types and self._links.notes.binary_of(resource, self._links) is not None

    def _record_erasure(self, entry: Entry, resource: r.Resource) -> None:
        """Record whose diagnosis was taken back, as its absence from earlier moments can give the outcome away."""
        if isinstance(resource, r.Condition) and (subject := self._links.patient_of(resource.subject)):
            self._batches.add("erased", entry, {"subject_id": subject, "table": entry.type})

    def _add_patient(self, entry: Entry, patient: r.Patient) -> _DropReason:
        """Add a subject. Each dated address becomes an event, and a current undated one gives the subject's `zip`."""
        subject = entry.id or None
        if self._links.survivor_of(subject) != subject:
            return "merged into another patient, who has their records"
        self._account(entry).remark("are marked inactive: kept", not patient.active)
        addresses = [address for address in patient.address if address.postal_code]
        for address in addresses:
            if address.period.start and subject:
                event = {"kind": "address", "system": "ZIP", "value": address.postal_code, "time": address.period.start}
                self._batches.add("events", entry, {**event, "subject_id": subject, "is_extra": True})
        current = [address for address in addresses if address.period == Period() and address.use != "old"]
        row = {
            "subject_id": subject,
            "birth_date": first_day(patient.birth_date),
            "gender": patient.gender,
            "us_core_sex": sex_in_extension(patient),
            "race": us_core_group(patient, "race"),
            "ethnicity": us_core_group(patient, "ethnicity"),
            "zip": current[0].postal_code if current else None,
            "site": self._links.id_of(patient.managing_organization, "Organization"),
            "marital_status": patient.marital_status.answer or None,
            "language": language(patient),
        }
        self._batches.add("subjects", entry, row)
        if any(identifier.system == _MIMIC_PATIENT for identifier in patient.identifier):
            self._coverage.death_follow_up = mimic4.DEATH_FOLLOW_UP
        if patient.deceased_date_time or patient.deceased_boolean is not None:
            is_dead = bool(patient.deceased_date_time or patient.deceased_boolean)
            death = {"subject_id": subject, "time": patient.deceased_date_time, "is_dead": is_dead}
            self._batches.add("deaths", entry, death)
        return None

    def _add_encounter(self, entry: Entry, encounter: r.Encounter, subject: str) -> _DropReason:
        """Add an encounter as a stay, unless it is part of another."""
        links, encounter_id = self._links, entry.id or None
        self._add_contained(entry, encounter, _Container(subject, encounter_id, None))
        ids = {"subject_id": subject, "stay_id": links.stay_of(encounter_id)}
        is_part = ids["stay_id"] != encounter_id
        for row in links.classes.icu_rows(encounter, is_part_of_another=is_part) if encounter_id else ():
            self._batches.add("icu_stays", entry, row | ids)
        if is_part:
            self._account(entry).remark("parts of other encounters: joined to them", 1)
            return None
        *earlier, own = links.classes.stay_rows(encounter, encounter_id)
        self._account(entry).remark("began in another class: read as one stay for each", bool(earlier))
        own |= {"disposition": disposition(encounter), "site": links.id_of(encounter.service_provider, "Organization")}
        if own["stay_type"] == "emergency":
            own["admission_id"] = links.stay_of(links.id_of(encounter.part_of, "Encounter"))
        for row in (*earlier, own):
            self._batches.add("stays", entry, {**row, "subject_id": subject})
        return None

    def _add_contained(self, entry: Entry, resource: r.Resource, container: _Container) -> None:
        """Add the clinical resources within this one. They are counted under their own types."""
        for part in entry.contained(resource):
            if issubclass(r.RESOURCES.get(part.type, r.Resource), r.Clinical) and part.type != "Encounter":
                self._account(part).read += 1
                # Its id holds only within its container.
                anonymous = Entry(part.source, part.number, part.type, {**part.content, "id": "", "contained": []})
                self._count(part, self._add_resource(anonymous, container))

    def _add_clinical(
        self, entry: Entry, resource: r.Clinical, container: _Container, subject: str, binary: r.Binary | None
    ) -> _DropReason:
        """Add the events of a clinical resource, and its note if it holds one."""
        links, report = self._links, self._report_of(entry, resource, container)
        encounter = (
            links.id_of(report.encounter if report else resource.own_encounter, "Encounter") or container.encounter
        )
        self._add_contained(entry, resource, _Container(subject, encounter, report))
        rows = [row for row in event_rows(entry, resource, report, links) if row["value"]]
        reason_if_no_rows = NO_CODE
        if isinstance(resource, Noted):
            rows, reason_if_no_rows = self._with_note(entry, resource, rows, binary)
        if not rows:
            return reason_if_no_rows

        is_revised = (statuses.is_revised(resource) or self._versions.was_revised(entry)) and not statuses.is_refuted(
            resource
        )
        encounters = [*filter(None, [encounter]), *links.encounters_that_list(entry)]
        events = [
            {**row, "stay_id": stay, "never_known": not self._can_be_known(row, stay)}
            for stay in dict.fromkeys(map(links.stay_of, encounters)) or [None]
            for row in rows
        ]
        # What is never an input can still make a screening case.
        events = [event for event in events if event.get("time") or not event["never_known"]]
        if not events:
            return NO_KNOWN_TIME
        self._remark(entry, resource, events, is_revised=is_revised)
        shared = {"subject_id": subject, "revised_at": resource.last_updated if is_revised else None}
        for position, event in enumerate(events):
            self._batches.add("events", entry, {**event, **shared, "is_extra": position > 0})
        return None

    def _report_of(self, entry: Entry, resource: r.Clinical, container: _Container) -> Report | None:
        """Return the times of an observation or report. An observation may take them from the report that lists it."""
        if not isinstance(resource, r.Reported):
            return None
        report = Report.of(resource)
        if isinstance(resource, r.Observation):
            report = self._links.completed(report, entry.id or None)
        return report.within(container.report) if container.report else report

    def _can_be_known(self, row: Row, stay: str | None) -> bool:
        """Check whether it can be told when an event became known. A billing code is known when its stay ends."""
        if row.get("never_known"):
            return False
        if row.get("known_at") or (row.get("billing") and self._links.has_encounter(stay)):
            return True
        return bool(row.get("time")) and not row.get("is_backdated")

    def _remark(self, entry: Entry, resource: r.Clinical, events: list[Row], *, is_revised: bool) -> None:
        remarks = {event["remark"] for event in events if event.get("remark")}
        if any(event["never_known"] for event in events):
            remarks.add(NEVER_KNOWN)
        if resource.status == "superseded":
            remarks.add("were superseded: kept as history")
        if statuses.is_refuted(resource):
            remarks.add("were refuted: shown until their last update")
        elif is_revised:
            when = "known from their last update" if resource.last_updated else "the export does not say when"
            remarks.add(f"were corrected: {when}")
        for remark in sorted(remarks):
            self._account(entry).remark(remark, 1)

    def _with_note(
        self, entry: Entry, resource: Noted, rows: list[Row], binary: r.Binary | None
    ) -> tuple[list[Row], str]:
        """Return a resource's rows with its note, and the reason to drop the resource if there are no rows."""
        contained = (part.parsed() for part in entry.contained(resource) if part.type == "Binary")
        binary = binary or next((part for part in contained if isinstance(part, r.Binary)), None)
        text = checked_text(entry, resource, binary)
        is_linked = is_only_linked(resource) and not binary
        self._account(entry).remark(LINKED_TEXT, is_linked and isinstance(resource, r.DiagnosticReport))
        if not text:
            return rows, LINKED_TEXT if is_linked else NO_TEXT
        # A report that is only a note's wrapper is no event of its own.
        rows = [row for row in rows if row["kind"] == "imaging"]
        if not self._links.notes.is_later_copy(resource, text, self._links):
            rows.append(note_row(resource, text))
        return rows, "repeats a note"
