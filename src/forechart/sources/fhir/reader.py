"""Turning resources into a timeline's subjects, stays and events."""

import calendar
from collections import defaultdict
from typing import Any

import polars as pl

from forechart.codes.systems import kind_of, spell_codes
from forechart.errors import InputError
from forechart.reading.column import Column
from forechart.reading.rows import MAX_NOTE_CHARACTERS
from forechart.reading.times import read_times
from forechart.sources.context import SourceContext
from forechart.sources.facts import group_names, note_codes, sexes, split_pressures
from forechart.sources.fhir import resources as r
from forechart.sources.fhir.attachments import attachments_of, first_text, note_text
from forechart.sources.fhir.documents import Entry
from forechart.sources.fhir.events import Row, event_rows, note_row
from forechart.sources.fhir.links import Links, encounter_of, is_void, own_id
from forechart.study.section import duration
from forechart.timeline.schema import NEVER

_ROWS_PER_BATCH = 20_000
_TIMES = ("time", "known_at", "last_day")
_EVENT_ROWS = {
    **dict.fromkeys(
        ["subject_id", "stay_id", "kind", "value", "system", "description", "text_value", "unit", *_TIMES],
        pl.String,
    ),
    **dict.fromkeys(["billing", "delayed", "never_known"], pl.Boolean),
    "numeric_value": pl.Float64,
}
_STAY_ROWS = dict.fromkeys(["subject_id", "stay_id", "stay_type", "admission_id", "end", *_TIMES], pl.String)
_SUBJECT_ROWS = dict.fromkeys(["subject_id", "birth_date", "sex", "race", "ethnicity", "zip", "site"], pl.String)
_SCHEMAS: dict[str, dict[str, Any]] = {"events": _EVENT_ROWS, "stays": _STAY_ROWS, "subjects": _SUBJECT_ROWS}
LINKED_TEXT = "text only behind a URL"
_PLACE = {"source": pl.String, "number": pl.Int64}


def _first_day(date: str | None) -> str | None:
    return date and (f"{date}-01-01"[:10] if len(date) in (4, 7) else date)


def _last_day(date: str | None) -> str | None:
    if not date or len(date) not in (4, 7):
        return date
    year, _, month = date.partition("-")
    try:
        return f"{year}-{month or 12}-{calendar.monthrange(int(year), int(month or 12))[1]}"
    except ValueError:
        return date  # reading it as a time says where it stands


class Reader:
    def __init__(self, context: SourceContext, links: Links) -> None:
        self._context, self._links = context, links
        self._seen: set[tuple[str, str]] = set()
        self._held: dict[tuple[str, str], list[Row]] = defaultdict(list)  # by what they become, and resource type

    def take(self, entry: Entry) -> None:
        account = self._context.writer.ledger.table(entry.type)
        account.read += 1
        if reason := self._take(entry):
            account.count_dropped(reason, 1)
        if sum(map(len, self._held.values())) >= _ROWS_PER_BATCH:
            self.flush()

    def _take(self, entry: Entry) -> str | None:
        """The reason that the resource is dropped, if it is."""
        if entry.type not in r.RESOURCES:
            return "a type that is not read"
        resource = entry.parsed()
        if is_void(resource) or (
            isinstance(resource, r.Condition) and resource.verification_status.has("entered-in-error", "refuted")
        ):
            return "entered in error, refuted, cancelled or only planned"
        if identity := own_id(entry, resource):
            if (entry.type, identity) in self._seen:
                return "repeats a resource"
            self._seen.add((entry.type, identity))
        if isinstance(resource, r.Patient):
            self._patient(entry, resource)
        elif isinstance(resource, r.Clinical):
            if not (subject := self._links.id_of(resource.subject)):
                return "no subject"
            return (
                self._encounter(entry, resource, subject)
                if isinstance(resource, r.Encounter)
                else self._clinical(entry, resource, subject)
            )
        return None

    def _hold(self, what: str, entry: Entry, row: Row) -> None:
        times = {
            "time": _first_day(row.get("time")),
            "last_day": _last_day(row.get("time")),
            "known_at": _last_day(row.get("known_at")),
        }
        self._held[what, entry.type].append({**row, **times, "source": entry.source, "number": entry.number})

    def _patient(self, entry: Entry, patient: r.Patient) -> None:
        def us_core(name: str) -> str | None:
            parts = [part for own in patient.extension if own.url.endswith(f"us-core-{name}") for part in own.extension]
            return next(
                filter(
                    None,
                    (part.value_coding.display if part.value_coding else part.value_string for part in parts),
                ),
                None,
            )

        subject = own_id(entry, patient) or None
        addresses = [address for address in patient.address if address.postal_code]
        for address in addresses:
            if address.period.start and subject:
                self._hold(
                    "events",
                    entry,
                    {
                        "subject_id": subject,
                        "kind": "address",
                        "system": "ZIP",
                        "value": address.postal_code,
                        "time": address.period.start,
                    },
                )
        row = {
            "subject_id": subject,
            "birth_date": _first_day(patient.birth_date),
            "sex": patient.gender,
            "race": us_core("race"),
            "ethnicity": us_core("ethnicity"),
            "zip": next((a.postal_code for a in addresses if not a.period.start and a.use != "old"), None),
            "site": self._links.id_of(patient.managing_organization),
        }
        self._hold("subjects", entry, row)

    def _encounter(self, entry: Entry, encounter: r.Encounter, subject: str) -> str | None:
        links, identity = self._links, own_id(entry, encounter) or None
        if (stay_type := links.stay_type(encounter)) == "ignore":
            return "a type that the study ignores"
        if links.stay_of(identity) != identity:
            self._context.writer.ledger.table(entry.type).remark("parts of other encounters: joined to them", 1)
            return None
        # While an encounter goes on, its period's end is a plan.
        end = (
            None
            if encounter.status in ("arrived", "triaged", "in-progress", "onleave")
            else _last_day(encounter.period.end)
        )
        admission = links.stay_of(links.id_of(encounter.part_of)) if stay_type == "emergency" else None
        row = {
            "subject_id": subject,
            "stay_id": identity,
            "stay_type": stay_type,
            "admission_id": admission,
            "time": encounter.period.start,
            "end": end,
        }
        self._hold("stays", entry, row)
        return None

    def _clinical(self, entry: Entry, resource: r.Clinical, subject: str) -> str | None:
        rows = [row for row in event_rows(resource, self._links) if row["value"]]
        reason, account = "no code", self._context.writer.ledger.table(entry.type)
        if isinstance(resource, r.DocumentReference | r.DiagnosticReport):
            try:
                text = note_text(resource)
            except (ValueError, LookupError, AssertionError):
                raise InputError(
                    f"{entry.source}, resource {entry.number}: an attachment is not base64 text in its stated charset.",
                    "Mend or remove it.",
                ) from None
            if len(text) > MAX_NOTE_CHARACTERS:
                raise InputError(
                    f"{entry.source}, resource {entry.number}: "
                    f"a note has more than {MAX_NOTE_CHARACTERS:,} characters.",
                    "Remove it.",
                )
            attachments = attachments_of(resource)
            is_linked = any(one.url for one in attachments) and not first_text(attachments)
            account.remark(LINKED_TEXT, is_linked and isinstance(resource, r.DiagnosticReport))
            reason = "repeats a note" if text else LINKED_TEXT if is_linked else "no text or HTML attachment"
            if text:  # a report that is only a note's wrapper is no event of its own
                rows = [row for row in rows if row["kind"] == "imaging"] + (
                    [] if self._links.is_a_copy(resource, text) else [note_row(resource, text)]
                )
        stay = self._links.stay_of(self._links.id_of(encounter_of(resource)))
        is_recorded = [
            bool(row.get("known_at") or (self._links.has_encounter(stay) if row.get("billing") else row["time"]))
            for row in rows
        ]
        # A condition's onset is often backdated, so with nothing else it is never an input. It can still make a case.
        timed = [
            {**row, "never_known": not recorded}
            for row, recorded in zip(rows, is_recorded, strict=True)
            if recorded or row["time"]
        ]
        account.remark("only an onset: never known to a model", any(row["never_known"] for row in timed))
        for row in timed:
            self._hold("events", entry, {**row, "subject_id": subject, "stay_id": stay})
        return None if timed else "no time at which it was known" if rows else reason

    def flush(self) -> None:
        writer = self._context.writer
        for (what, table), rows in self._held.items():
            frame = pl.DataFrame(
                rows,
                _SCHEMAS[what] | _PLACE,
            )
            if what == "subjects":
                born = self._times(frame, table, "birth_date", births=True)[0]
                groups = (group_names(frame[name]) for name in ("race", "ethnicity"))
                writer.add_subjects(table, frame.with_columns(*groups, birth_date=born, sex=sexes(frame["sex"])))
                continue
            time, latest = self._times(frame, table, "time")
            if not frame["last_day"].equals(frame["time"]):
                latest = self._times(frame, table, "last_day")[1]
            if what == "stays":
                writer.add_stays(
                    table,
                    frame.with_columns(start=time, start_known_at=latest, end=self._times(frame, table, "end")[1]),
                )
            else:
                delayed = pl.when("delayed").then(pl.lit(time) + duration(self._context.data.lab_delay))
                never = pl.when("never_known").then(pl.lit(NEVER))
                known_at = pl.max_horizontal(self._times(frame, table, "known_at")[1].fill_null(latest), delayed, never)
                self._add_events(table, frame.with_columns(time=time, known_at=known_at))
        self._held.clear()

    def _times(
        self, frame: pl.DataFrame, table: str, name: str, *, births: bool = False
    ) -> tuple[pl.Series, pl.Series]:
        sources = frame["source"].unique()
        source = sources[0] if len(sources) == 1 else f"A file of {self._context.data.path}"
        column = Column(source, f"{table}'s {name.replace('_', ' ')}", frame[name], frame["number"], {})
        return read_times(column, self._context.conventions, births=births)

    def _add_events(self, table: str, events: pl.DataFrame) -> None:
        is_note, text = pl.col("kind") == "note", pl.col("text_value")
        coded = spell_codes(events["value"], events["system"], events["kind"])
        written = pl.when(~is_note).then(text.str.strip_chars("<>= ").cast(pl.Float64, strict=False))
        number = pl.coalesce("numeric_value", written)
        events = events.with_columns(
            code=pl.when(is_note).then(note_codes(events["value"], self._context.data.summary_types)).otherwise(coded),
            kind=pl.when(kind_of(pl.lit(coded)) == "imaging").then(pl.lit("imaging")).otherwise("kind"),
            numeric_value=pl.when(number.abs() < 3e38).then(number),
            text_value=pl.when(number.is_null()).then(text.str.replace_all(r"\r\n?", "\n")),
        )
        self._context.writer.add_events(table, split_pressures(events))
