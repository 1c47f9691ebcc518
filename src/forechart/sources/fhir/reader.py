"""Turn resources into rows of subjects, stays and events, and count the resources that are dropped."""

from forechart.errors import InputError
from forechart.reading.rows import MAX_NOTE_CHARACTERS
from forechart.sources.context import SourceContext
from forechart.sources.fhir import resources as r
from forechart.sources.fhir.attachments import attachments_of, inline_text, note_text
from forechart.sources.fhir.batches import BatchWriter, first_day, last_day
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.events import Row, event_rows, note_row
from forechart.sources.fhir.links import Links, encounter_of, is_void, resource_id
from forechart.timeline import TableAccount

LINKED_TEXT = "text only behind a URL"
_ONGOING_STATUSES = ("arrived", "triaged", "in-progress", "onleave")

_DropReason = str | None  # as the ledger shows it; None means that the resource is kept


class Reader:
    """The second pass over an export. Call `add` for each entry, and then `flush`."""

    def __init__(self, context: SourceContext, links: Links) -> None:
        self._ledger = context.writer.ledger
        self._links = links
        self._batches = BatchWriter(context)
        self._seen: set[tuple[str, str]] = set()  # resource types and ids

    def add(self, entry: Entry) -> None:
        """Add a resource to the timeline, or count in the ledger why it is dropped."""
        account = self._account(entry)
        account.read += 1
        if drop_reason := self._add_resource(entry):
            account.count_dropped(drop_reason, 1)
        self._batches.flush_if_full()

    def flush(self) -> None:
        """Write the rows that are still buffered."""
        self._batches.flush()

    def _account(self, entry: Entry) -> TableAccount:
        return self._ledger.table(entry.type)

    def _add_resource(self, entry: Entry) -> _DropReason:
        """Add a resource according to its type, unless it is void or a repeat."""
        if entry.type not in r.RESOURCES:
            return "a type that is not read"
        resource = entry.parsed()
        if is_void(resource) or _is_refuted(resource):
            return "entered in error, refuted, cancelled or only planned"
        if entry_id := resource_id(entry, resource):
            if (entry.type, entry_id) in self._seen:
                return "repeats a resource"
            self._seen.add((entry.type, entry_id))

        if isinstance(resource, r.Patient):
            self._add_patient(entry, resource)
            return None
        if not isinstance(resource, r.Clinical):
            return None  # a Medication, which is read through the requests that refer to it
        subject = self._links.id_of(resource.subject)
        if not subject:
            return "no subject"
        if isinstance(resource, r.Encounter):
            return self._add_encounter(entry, resource, subject)
        return self._add_clinical(entry, resource, subject)

    def _add_patient(self, entry: Entry, patient: r.Patient) -> None:
        """Add a subject. Each dated address becomes an event, and a current undated one gives the subject's `zip`."""
        subject = resource_id(entry, patient) or None
        addresses = [address for address in patient.address if address.postal_code]
        for address in addresses:
            if address.period.start and subject:
                event = {
                    "subject_id": subject,
                    "kind": "address",
                    "system": "ZIP",
                    "value": address.postal_code,
                    "time": address.period.start,
                }
                self._batches.add("events", entry, event)
        undated_addresses = [address for address in addresses if not address.period.start and address.use != "old"]
        row = {
            "subject_id": subject,
            "birth_date": first_day(patient.birth_date),
            "sex": patient.gender,
            "race": _us_core_value(patient, "race"),
            "ethnicity": _us_core_value(patient, "ethnicity"),
            "zip": undated_addresses[0].postal_code if undated_addresses else None,
            "site": self._links.id_of(patient.managing_organization),
        }
        self._batches.add("subjects", entry, row)

    def _add_encounter(self, entry: Entry, encounter: r.Encounter, subject: str) -> _DropReason:
        """Add an encounter as a stay, unless it is ignored or is part of another."""
        links = self._links
        encounter_id = resource_id(entry, encounter) or None
        stay_type = links.stay_type(encounter)
        if stay_type == "ignore":
            return "a type that the study ignores"
        if links.stay_of(encounter_id) != encounter_id:
            self._account(entry).remark("parts of other encounters: joined to them", 1)
            return None
        # While an encounter goes on, its period's end is a plan.
        end = None if encounter.status in _ONGOING_STATUSES else last_day(encounter.period.end)
        admission_id = links.stay_of(links.id_of(encounter.part_of)) if stay_type == "emergency" else None
        row = {
            "subject_id": subject,
            "stay_id": encounter_id,
            "stay_type": stay_type,
            "admission_id": admission_id,
            "time": encounter.period.start,
            "end": end,
        }
        self._batches.add("stays", entry, row)
        return None

    def _add_clinical(self, entry: Entry, resource: r.Clinical, subject: str) -> _DropReason:
        """Add the events of a clinical resource, and its note if it holds one."""
        rows = [row for row in event_rows(resource, self._links) if row["value"]]
        reason_if_no_rows = "no code"
        if isinstance(resource, r.DocumentReference | r.DiagnosticReport):
            rows, reason_if_no_rows = self._with_note(entry, resource, rows)
        if not rows:
            return reason_if_no_rows

        stay = self._links.stay_of(self._links.id_of(encounter_of(resource)))
        events = []
        for row in rows:
            # A condition's onset is often backdated, so with nothing else it is never an input.
            # It can still make a case.
            is_known = self._has_known_time(row, stay)
            if is_known or row["time"]:
                events.append({**row, "subject_id": subject, "stay_id": stay, "never_known": not is_known})
        if not events:
            return "no time at which it was known"
        has_only_onset = any(event["never_known"] for event in events)
        self._account(entry).remark("only an onset: never known to a model", has_only_onset)
        for event in events:
            self._batches.add("events", entry, event)
        return None

    def _has_known_time(self, row: Row, stay: str | None) -> bool:
        """Check whether it can be told when an event became known. A billing code is known when its stay ends."""
        if row.get("known_at"):
            return True
        if row.get("billing"):
            return self._links.has_encounter(stay)
        return bool(row["time"])

    def _with_note(
        self, entry: Entry, resource: r.DocumentReference | r.DiagnosticReport, rows: list[Row]
    ) -> tuple[list[Row], str]:
        """Return a resource's rows with its note, and the reason to drop the resource if there are no rows."""
        text = _checked_note_text(entry, resource)
        attachments = attachments_of(resource)
        is_only_linked = any(attachment.url for attachment in attachments) and not inline_text(attachments)
        self._account(entry).remark(LINKED_TEXT, is_only_linked and isinstance(resource, r.DiagnosticReport))
        if not text:
            return rows, LINKED_TEXT if is_only_linked else "no text or HTML attachment"
        # A report that is only a note's wrapper is no event of its own.
        rows = [row for row in rows if row["kind"] == "imaging"]
        if not self._links.is_later_copy(resource, text):
            rows.append(note_row(resource, text))
        return rows, "repeats a note"


def _is_refuted(resource: r.Resource) -> bool:
    return isinstance(resource, r.Condition) and resource.verification_status.has("entered-in-error", "refuted")


def _us_core_value(patient: r.Patient, name: str) -> str | None:
    """Return the first value in a patient's US Core extension for race or ethnicity."""
    for extension in patient.extension:
        if extension.url.endswith(f"us-core-{name}"):
            for part in extension.extension:
                value = part.value_coding.display if part.value_coding else part.value_string
                if value:
                    return value
    return None


def _checked_note_text(entry: Entry, resource: r.DocumentReference | r.DiagnosticReport) -> str:
    """Return a note's text. Raise an InputError if it cannot be decoded or is too long."""
    try:
        text = note_text(resource)
    except (ValueError, LookupError, AssertionError):
        raise InputError(
            f"{entry.source}, resource {entry.number}: an attachment is not base64 text in its stated charset.",
            "Mend or remove it.",
        ) from None
    if len(text) > MAX_NOTE_CHARACTERS:
        raise InputError(
            f"{entry.source}, resource {entry.number}: a note has more than {MAX_NOTE_CHARACTERS:,} characters.",
            "Remove it.",
        )
    return text
