"""The rules that compare new data with a model's profile. Each says what is wrong, and whether scoring must stop."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import polars as pl

from forechart.codes.systems import STANDARD_SYSTEMS
from forechart.models.compatibility.census import Census, SignalCount
from forechart.models.compatibility.guesses import could_replace, guess_successor
from forechart.models.compatibility.known import DERIVED_KINDS, KnownSignals, system_name
from forechart.models.compatibility.profile import (
    NOTES,
    NOTICEABLE_RELIANCE,
    DataProfile,
    InputProfile,
    KindProfile,
    SignalProfile,
)
from forechart.models.compatibility.spellings import Evidence, Match, find_respellings, is_same_unit
from forechart.models.compatibility.stops import Calendar, Stop
from forechart.models.compatibility.wording import MIN_SUBJECTS_WITH_NOTES, Legibility, judge_wording, notes_of

# How much the model must rely on all that is absent, for the data to be refused.
_FATAL_RELIANCE_ON_KINDS = 0.03
_FATAL_RELIANCE_ON_SIGNALS = 0.1

# Absence says nothing of a few charts. A diagnosis or a drug may also be absent because the patients differ.
MIN_SUBJECTS_DUE = 20
_MIN_EXPECTED = 10
_MIN_EXPECTED_OF_A_PLAIN_CODE = 50
# These are fractions of the subjects who would have had the input in training.
_KIND_IS_ABSENT_BELOW = 0.1
_SIGNAL_IS_ABSENT_BELOW = 0.01  # hospitals differ in what they measure: in PhysioNet 2019, by a factor of 40
_IS_RARE_BELOW = 0.25

# What is present under another name shows even in one chart.
_MIN_EVENTS_UNDER_OTHER_NAMES = 3
_MIN_FRACTION_UNDER_OTHER_NAMES = 0.2
_MIN_FRACTION_TO_MENTION = 0.02
_USUAL_COVERAGE = 0.5
_NEARLY_ALL = 0.9
_IS_UNRECOGNISED_BELOW = 0.25  # as a fraction of the signals that would have been recognised in training
_MAX_CHANCE = 1e-6  # that so many signals are all unknown merely because each is rare

_SCALE_SLACK = 1.5  # a median this many times beyond the usual range suggests another unit

# For a model whose profile says nothing.
_MIN_RECOGNISED_FRACTION = 0.05
_MIN_EVENTS_TO_JUDGE = 10


class Fault(Enum):
    RESPELT = auto()  # it is there under another spelling or unit
    UNRECOGNISED = auto()  # the data has unknown codes or note types in its place
    ABSENT = auto()
    REPLACED = auto()  # it stops partway through the feed, and an unknown signal begins
    STOPPED = auto()  # it stops, and nothing takes its place
    RARE = auto()
    RESCALED = auto()  # its values are unlike those of training
    UNREADABLE = auto()  # its notes are placeholders, encoded, or in another language
    MOSTLY_UNREADABLE = auto()
    OTHER_WORDS = auto()  # its notes are English, but have few of the words of training


LOSSES = (Fault.UNRECOGNISED, Fault.ABSENT, Fault.REPLACED, Fault.UNREADABLE)
_WORDING_FAULTS = {
    Legibility.UNREADABLE: Fault.UNREADABLE,
    Legibility.MOSTLY_UNREADABLE: Fault.MOSTLY_UNREADABLE,
    Legibility.OTHER_WORDS: Fault.OTHER_WORDS,
}


@dataclass(frozen=True)
class Finding:
    fault: Fault
    input: KindProfile | SignalProfile
    is_fatal: bool = False
    successor: Match | None = None


class Comparison:
    """One census, compared with one model's profile. `measured_notes` is None if the profile has no wording.

    `mapped` is for a single chart from another source than the training data: the codes that its renames give. Even one
    event under a foreign name may then be an input that nobody has mapped.
    """

    def __init__(
        self,
        profile: DataProfile,
        known: KnownSignals,
        census: Census,
        measured_notes: pl.DataFrame | None,
        mapped: frozenset[str] | None = None,
    ) -> None:
        self.measured_notes, self._calendar = measured_notes, Calendar(census)
        self.census, self._profile, self._known, self._mapped = census, profile, known, mapped
        self._kinds = {kind.kind: kind for kind in profile.kinds}
        self._relied_kinds = [kind for kind in profile.kinds if kind.reliance]
        self._relied_signals = [signal for signal in profile.signals if signal.reliance]
        self.unknown = [found for found in census.signals.values() if found.key not in known.by_key]
        self.respellings = [
            match for match in find_respellings(known, self.unknown) if self._names_matter(match.known.kind)
        ]

        self._known_of: dict[str, list[SignalCount]] = defaultdict(list)
        self.unknown_of: dict[str, list[SignalCount]] = defaultdict(list)
        for found in census.signals.values():
            (self._known_of if found.key in known.by_key else self.unknown_of)[self._kind_of(found)].append(found)

    def findings(self, lacking_elsewhere: Mapping[str, float], feed: "Comparison") -> list[Finding]:
        """Return what is wrong, with at most one finding per input.

        `lacking_elsewhere` counts, by each input's key, the subjects of a wider feed who are due and all lack it.
        `feed` is the comparison of that wider feed, or else this one.
        """
        of_kinds = [
            _gravest(
                [
                    self._judge_kind(kind, lacking_elsewhere),
                    self._judge_wording(kind, feed),
                    self._judge_stop(kind, feed),
                ]
            )
            for kind in self._relied_kinds
        ]
        kinds = self._fatal_together([finding for finding in of_kinds if finding], _FATAL_RELIANCE_ON_KINDS)
        of_signals = [
            _gravest(
                [
                    self._judge_signal(signal, lacking_elsewhere),
                    self._judge_wording(signal, feed),
                    self._judge_stop(signal, feed),
                ]
            )
            for signal in self._relied_signals
        ]
        signals = self._fatal_together([finding for finding in of_signals if finding], _FATAL_RELIANCE_ON_SIGNALS)
        return [*kinds, *sorted(signals, key=lambda finding: -finding.input.reliance)]

    def presence(self) -> Iterator[tuple[KindProfile | SignalProfile, int, int]]:
        """Yield each input that the model relies on, with how many subjects have it and how many are due to."""
        inputs: list[KindProfile | SignalProfile] = [*self._relied_kinds, *self._relied_signals]
        for one in inputs:
            yield one, self._subjects_with(one), self.census.subjects_due(one)

    @cached_property
    def coded_events(self) -> tuple[int, int]:
        """How many events the model recognises, of how many of the kinds that it reads."""
        kinds = {signal.kind for signal in self._known.by_key.values()} - {NOTES, *DERIVED_KINDS}
        counts = [self.events_of(kind) for kind in kinds]
        return sum(recognised for recognised, _ in counts), sum(events for _, events in counts)

    def events_of(self, kind: str) -> tuple[int, int]:
        """Return how many events of a kind the model recognises, and how many there are."""
        recognised = _events(self._known_of[kind])
        return recognised, recognised + _events(self.unknown_of[kind])

    @property
    def notes(self) -> int:
        return self.events_of(NOTES)[1]

    @property
    def recognises_next_to_nothing(self) -> bool:
        """Whether a model that has no profile to go by should refuse the data."""
        recognised, events = self.coded_events
        has_profile = self._profile.is_measured and self._profile.kinds
        return not has_profile and events >= _MIN_EVENTS_TO_JUDGE and recognised < _MIN_RECOGNISED_FRACTION * events

    def _judge_kind(self, kind: KindProfile, lacking_elsewhere: Mapping[str, float]) -> Finding | None:
        findings = []
        if kind.names_matter and kind.kind not in DERIVED_KINDS:
            findings += [self._judge_unknown_names(kind), self._judge_minor_spellings(kind)]
        if fault := self._scarcity(kind, lacking_elsewhere, _MIN_EXPECTED, _KIND_IS_ABSENT_BELOW):
            findings.append(Finding(fault, kind))
        return _gravest(findings)

    def _judge_wording(self, one: KindProfile | SignalProfile, feed: "Comparison") -> Finding | None:
        if one.wording is None or self.measured_notes is None or feed.measured_notes is None:
            return None
        if feed.measured_notes["subject_id"].n_unique() < MIN_SUBJECTS_WITH_NOTES:
            return None  # as for any one type, without the time that it takes to select its notes
        legibility = judge_wording(one.wording, notes_of(one, self.measured_notes), notes_of(one, feed.measured_notes))
        return None if legibility is Legibility.READABLE else Finding(_WORDING_FAULTS[legibility], one)

    def _judge_stop(self, one: KindProfile | SignalProfile, feed: "Comparison") -> Finding | None:
        """Judge whether an input has stopped in the feed. It is only replaced in charts that have its successor."""
        if one.key not in feed.stops:
            return None
        successor = feed.successors.get(one.key)
        if successor and successor.found.key in self.census.signals:
            return Finding(Fault.REPLACED, one, successor=successor)
        # Summaries and billing codes come late, so the last weeks of any feed lack them.
        return None if one.awaits else Finding(Fault.STOPPED, one)

    @cached_property
    def stops(self) -> dict[str, Stop]:
        """The inputs that the model relies on and that stop partway through this data, by their keys."""
        stops = {}
        for signal in self._relied_signals:
            found = self.census.signals.get(signal.key)
            if found and self._names_matter(signal.kind) and not signal.had_stopped:
                stops[signal.key] = self._calendar.find_stop([signal.key], found.kind)
        for kind in self._relied_kinds:
            if not kind.had_stopped:
                of_kind = (*self._known_of[kind.kind], *self.unknown_of[kind.kind])
                stops[kind.key] = self._calendar.find_stop([found.key for found in of_kind])
        return {key: stop for key, stop in stops.items() if stop and self._profile.is_measured}

    @cached_property
    def successors(self) -> dict[str, Match]:
        """The unknown signal that seems to take the place of each one that stops, by the key of the latter."""
        matches = {}
        for signal in self._relied_signals:
            if stop := self.stops.get(signal.key):
                known = self._known.by_key[signal.key]
                alike = [found for found in self.unknown_of[signal.kind] if could_replace(known, found)]
                if successors := self._calendar.successors(stop, alike):
                    matches[signal.key] = guess_successor(known, signal, successors, self.census.subjects)
        return matches

    @property
    def may_have_successor(self) -> bool:
        """Whether an unknown signal begins only after one like it, on which the model relies, was last seen."""
        days = self.census.rows.select("signal", "days").explode("days").drop_nulls()
        spans = days.group_by("signal").agg(first=pl.col("days").min(), last=pl.col("days").max())
        first, last = (dict(spans.select("signal", end).iter_rows()) for end in ("first", "last"))
        return any(
            found.key in first
            and first[found.key] > last[signal.key]
            and could_replace(self._known.by_key[signal.key], found)
            for signal in self._relied_signals
            if signal.key in last and self._names_matter(signal.kind) and not signal.had_stopped
            for found in self.unknown_of[signal.kind]
        )

    def _judge_minor_spellings(self, kind: KindProfile) -> Finding | None:
        """Judge the respelt signals that have no profile. Each matters little, but there may be many."""
        relied_on = {signal.key for signal in self._relied_signals}
        respelt = [m.found for m in self._displacing if m.known.kind == kind.kind and m.known.key not in relied_on]
        events = _events(respelt)
        if events < _MIN_EVENTS_UNDER_OTHER_NAMES:
            return None
        readable = _events([found for found in self._known_of[kind.kind] if found.key not in relied_on])
        if (
            outweighs(events, readable)
            and kind.reliance_on_minor_signals * events / (events + readable) >= NOTICEABLE_RELIANCE
        ):
            return Finding(Fault.RESPELT, kind, is_fatal=True)
        return Finding(Fault.RESPELT, kind) if any(found.subjects >= _MIN_EXPECTED for found in respelt) else None

    def _judge_unknown_names(self, kind: KindProfile) -> Finding | None:
        """Judge whether unknown codes or note types have taken the place of those that the model knows."""
        known, unknown = self._known_of[kind.kind], self.unknown_of[kind.kind]
        signals, recognised = (
            sum(found.subjects for found in (*known, *unknown)),
            sum(found.subjects for found in known),
        )
        if not recognised and self._may_be_unmapped(kind, self._known_codes(kind.kind)):
            return Finding(Fault.UNRECOGNISED, kind, is_fatal=self._profile.is_measured)
        # Unknown codes beside all the usual ones take nothing away, so the number per subject must have fallen too.
        expected = min(signals * kind.recognised, self._subjects_of_kind[kind.kind] * kind.signals_per_subject)
        if unknown and (not recognised or recognised < _IS_UNRECOGNISED_BELOW * expected):
            has_nothing_else = kind.kind != NOTES and not self.coded_events[0]
            if self._has_foreign_names(kind, 1 if has_nothing_else else _MIN_EVENTS_UNDER_OTHER_NAMES):
                return Finding(Fault.UNRECOGNISED, kind, is_fatal=self._profile.is_measured or has_nothing_else)
            if signals * math.log1p(-min(kind.recognised, _NEARLY_ALL)) < math.log(_MAX_CHANCE):
                return Finding(Fault.UNRECOGNISED, kind)
        return None

    def _judge_signal(self, signal: SignalProfile, lacking_elsewhere: Mapping[str, float]) -> Finding | None:
        found, kind = self.census.signals.get(signal.key), self._kinds[signal.kind]
        if any(match.known.key == signal.key for match in self._displacing):
            return Finding(Fault.RESPELT, signal, is_fatal=True)
        is_usual = signal.coverage >= _USUAL_COVERAGE and self.census.subjects_due(signal)
        is_mapped = self._mapped is not None and signal.code in self._mapped
        if not found and kind.names_matter and not is_mapped:
            is_due = signal.kind != NOTES or self.census.subjects_due(signal)
            if is_due and self._may_be_unmapped(kind, [signal.code]):
                is_local = system_name(signal.code) not in STANDARD_SYSTEMS  # so that no chart will ever have it
                return Finding(Fault.UNRECOGNISED, signal, is_fatal=is_local and self._profile.is_measured)
            if is_usual and self._has_foreign_names(kind):
                return Finding(Fault.UNRECOGNISED, signal)
        is_plain_code = signal.kind != NOTES and self._known.by_key[signal.key].unit is None
        fewest = _MIN_EXPECTED_OF_A_PLAIN_CODE if is_plain_code else _MIN_EXPECTED
        if fault := self._scarcity(signal, lacking_elsewhere, fewest, _SIGNAL_IS_ABSENT_BELOW):
            return Finding(fault, signal)
        if found and self._respelt_events[signal.key] >= _MIN_FRACTION_TO_MENTION * found.events:
            return Finding(Fault.RESPELT, signal)
        if found and found.median is not None and signal.values and found.subjects >= MIN_SUBJECTS_DUE:
            low, _, high = signal.values
            if not low / _SCALE_SLACK <= found.median <= high * _SCALE_SLACK and not low <= found.median <= high:
                return Finding(Fault.RESCALED, signal)
        return None

    def _scarcity(
        self, one: KindProfile | SignalProfile, lacking_elsewhere: Mapping[str, float], fewest: int, absent_below: float
    ) -> Fault | None:
        """Judge whether far fewer subjects have an input than would have had it in training."""
        having = self._subjects_with(one)
        due = max(self.census.subjects_due(one), 0 if having else lacking_elsewhere.get(one.key, 0))
        expected = due * one.coverage
        if due >= MIN_SUBJECTS_DUE and expected >= fewest and having < absent_below * expected:
            return Fault.ABSENT
        return Fault.RARE if expected >= _MIN_EXPECTED and having < _IS_RARE_BELOW * expected else None

    def _fatal_together(self, findings: Sequence[Finding], limit: float) -> list[Finding]:
        """Make the findings of lost inputs fatal if the model's reliance on them adds up to `limit`."""
        lost = [finding for finding in findings if finding.fault in LOSSES]
        if self._profile.is_measured:
            is_fatal = sum(finding.input.reliance for finding in lost) >= limit
        else:  # its reliance is not known, so only the loss of everything is
            is_fatal = not self.coded_events[0] and not (self.notes and NOTES in self._kinds)
        return [replace(finding, is_fatal=True) if is_fatal and finding in lost else finding for finding in findings]

    @cached_property
    def _unexpected(self) -> list[Match]:
        """The respellings, without the other units of signals that had such in training too."""
        varied = {signal.key for signal in self._profile.signals if signal.had_other_units}

        def is_expected(match: Match) -> bool:
            is_other_unit = match.found.code == match.known.code and not is_same_unit(
                match.found.unit, match.known.unit
            )
            return is_other_unit and match.known.key in varied

        return [match for match in self.respellings if not is_expected(match)]

    @cached_property
    def _respelt_events(self) -> Counter[str]:
        """The events that are surely another spelling, by the key of the model's signal."""
        events = Counter[str]()
        for match in self._unexpected:
            events[match.known.key] += match.found.events * (match.evidence is Evidence.SPELLING)
        return events

    @cached_property
    def _displacing(self) -> list[Match]:
        """The respellings that replace their signal, or much of it, and are not just a stray row."""

        def displaces(match: Match) -> bool:
            own = self.census.signals.get(match.known.key)
            return own is None or outweighs(self._respelt_events[match.known.key], own.events)

        return list(filter(displaces, self._unexpected))

    def _has_foreign_names(self, kind: KindProfile, fewest: int = _MIN_EVENTS_UNDER_OTHER_NAMES) -> bool:
        """Return whether a kind has events in code systems that training lacked, or many notes of new types."""
        unknown = self.unknown_of[kind.kind]
        if kind.kind != NOTES:
            return _events([found for found in unknown if system_name(found.code) not in self._known.systems]) >= fewest
        were_all_known = kind.recognised >= _NEARLY_ALL or not self._profile.is_measured
        # Any chart may have a note or two of a rare type.
        return were_all_known and _events(unknown) >= fewest * max(1, self._subjects_of_kind[NOTES])

    def _may_be_unmapped(self, kind: KindProfile, codes: Collection[str]) -> bool:
        """Return whether the chart has foreign names of a kind, and no way to show any of these codes.

        It could show one that a rename gives, or one of a system that it uses without any rename.
        """
        if self._mapped is None or kind.kind in DERIVED_KINDS or not self._mapped.isdisjoint(codes):
            return False
        known, unknown = self._known_of[kind.kind], self.unknown_of[kind.kind]
        if kind.kind == NOTES:
            return bool(unknown) and all(found.code in self._mapped for found in known)
        own_systems = {system_name(found.code) for found in (*known, *unknown) if found.code not in self._mapped}
        return own_systems.isdisjoint(map(system_name, codes)) and self._has_foreign_names(kind, 1)

    def _known_codes(self, kind: str) -> set[str]:
        return {signal.code for signal in self._known.by_key.values() if signal.kind == kind}

    def _names_matter(self, kind: str) -> bool:
        return kind in self._kinds and self._kinds[kind].names_matter

    def _kind_of(self, found: SignalCount) -> str:
        """Return the kind that training gave a signal, or would have. Formats differ in what they call a lab."""
        if known := self._known.by_key.get(found.key):
            return known.kind
        if found.kind in (*self._kinds, NOTES, *DERIVED_KINDS):
            return found.kind
        others = ("lab", "vital", "other") if found.median is not None else ("other",)
        return next((kind for kind in others if kind in self._kinds), found.kind)

    def _subjects_with(self, one: InputProfile) -> int:
        """Count the subjects who have an input in a form that the model can read."""
        if isinstance(one, SignalProfile):
            own = self.census.signals.get(one.key)
            stand_ins = [] if self._names_matter(one.kind) else self.unknown_of[one.kind]
            return sum(found.subjects for found in (own, *stand_ins) if found)
        needs_known_code = self._names_matter(one.kind) and one.kind != NOTES
        return (self._subjects_with_known if needs_known_code else self._subjects_of_kind)[one.kind]

    @cached_property
    def _subjects_with_known(self) -> Counter[str]:
        return self._subjects_by_kind(self._known_of)

    @cached_property
    def _subjects_of_kind(self) -> Counter[str]:
        return self._subjects_by_kind(self._known_of, self.unknown_of)

    def _subjects_by_kind(self, *groups: Mapping[str, list[SignalCount]]) -> Counter[str]:
        kinds = {found.key: kind for group in groups for kind, signals in group.items() for found in signals}
        kind = pl.col("signal").replace_strict(kinds, default=None, return_dtype=pl.String)
        return Counter(dict(self.census.rows.group_by(kind).agg(pl.col("subject_id").n_unique()).iter_rows()))


def _gravest(findings: Sequence[Finding | None]) -> Finding | None:
    return max(filter(None, findings), key=lambda one: (one.is_fatal, one.fault in LOSSES), default=None)


def _events(signals: Sequence[SignalCount]) -> int:
    return sum(found.events for found in signals)


def outweighs(respelt: int, readable: int) -> bool:
    """Return whether so many events under other names are more than a stray few beside the readable ones."""
    return respelt >= max(_MIN_EVENTS_UNDER_OTHER_NAMES, _MIN_FRACTION_UNDER_OTHER_NAMES * (respelt + readable))
