"""The rules that compare new data with a model's profile. Each says what is wrong, and whether scoring must stop."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from forechart.codes.systems import STANDARD_SYSTEMS
from forechart.models.compatibility.comparison import MIN_EVENTS_UNDER_OTHER_NAMES, Comparison, count_events, outweighs
from forechart.models.compatibility.known import DERIVED_KINDS, system_name
from forechart.models.compatibility.profile import NOTES, NOTICEABLE_RELIANCE, KindProfile, SignalProfile
from forechart.models.compatibility.spellings import Match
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

# For inputs that are present under other names.
_MIN_FRACTION_TO_MENTION = 0.02
_USUAL_COVERAGE = 0.5
_NEARLY_ALL = 0.9
_IS_UNRECOGNISED_BELOW = 0.25  # as a fraction of the signals that would have been recognised in training
_MAX_CHANCE = 1e-6  # that so many signals are all unknown merely because each is rare

_MEASURED_KINDS = ("lab", "vital")  # a drug with no dose still says that it was given
_MIN_NEW_EMPTY_RESULTS = 3  # of codes that always had a number in training
_MIN_EMPTY_RESULTS = 30  # of codes that sometimes had none; more than one set of pending orders
_SCALE_SLACK = 1.5  # a median this many times beyond the usual range suggests another unit


class Fault(Enum):
    RESPELT = auto()  # it is there under another spelling or unit
    UNRECOGNISED = auto()  # the data has unknown codes or note types in its place
    ABSENT = auto()
    NO_VALUES = auto()  # its measurements are there, but none has a value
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


class Rules:
    """The rules, applied to the compared `data`.

    `feed` compares a wider feed that the data is part of, or else is the data itself. `lacking_elsewhere` counts, by
    each input's key, the subjects of that feed who should have the input by now and all lack it.
    """

    def __init__(self, data: Comparison, feed: Comparison, lacking_elsewhere: Mapping[str, float]) -> None:
        self._data, self._feed, self._lacking_elsewhere = data, feed, lacking_elsewhere
        self._profile = data.profile

    def findings(self) -> list[Finding]:
        """Return what is wrong, with at most one finding per input."""
        of_kinds = [
            _most_severe([self._judge_kind(kind), self._judge_wording(kind), self._judge_stop(kind)])
            for kind in self._data.relied_kinds
        ]
        kinds = self._fatal_together([finding for finding in of_kinds if finding], _FATAL_RELIANCE_ON_KINDS)
        of_signals = [
            _most_severe([self._judge_signal(signal), self._judge_wording(signal), self._judge_stop(signal)])
            for signal in self._data.relied_signals
        ]
        signals = self._fatal_together([finding for finding in of_signals if finding], _FATAL_RELIANCE_ON_SIGNALS)
        return [*kinds, *sorted(signals, key=lambda finding: -finding.input.reliance)]

    def _judge_kind(self, kind: KindProfile) -> Finding | None:
        findings = []
        if kind.names_matter and kind.kind not in DERIVED_KINDS:
            findings += [self._judge_unknown_names(kind), self._judge_minor_spellings(kind), self._judge_values(kind)]
        if fault := self._scarcity(kind, _MIN_EXPECTED, _KIND_IS_ABSENT_BELOW):
            findings.append(Finding(fault, kind))
        return _most_severe(findings)

    def _judge_values(self, kind: KindProfile) -> Finding | None:
        """Judge whether every measurement of a kind has lost its value. A few may just be pending or spoilt."""
        data = self._data
        if kind.kind not in _MEASURED_KINDS:
            return None
        signals = [*data.known_of[kind.kind], *data.unknown_of[kind.kind]]
        if any(found.median is not None or found.result for found in signals) or not data.census.subjects_due(kind):
            return None
        empty = [found for found in signals if data.known.is_numeric(found.code)]
        unlike_training = [found for found in empty if found.key not in data.known.by_key]
        is_lost = count_events(unlike_training) >= _MIN_NEW_EMPTY_RESULTS or count_events(empty) >= _MIN_EMPTY_RESULTS
        return Finding(Fault.NO_VALUES, kind, is_fatal=True) if is_lost else None

    def _judge_wording(self, one: KindProfile | SignalProfile) -> Finding | None:
        if one.wording is None or self._data.measured_notes is None or self._feed.measured_notes is None:
            return None
        if self._feed.measured_notes["subject_id"].n_unique() < MIN_SUBJECTS_WITH_NOTES:
            return None  # as for any one type, without the time that it takes to select its notes
        legibility = judge_wording(
            one.wording, notes_of(one, self._data.measured_notes), notes_of(one, self._feed.measured_notes)
        )
        return None if legibility is Legibility.READABLE else Finding(_WORDING_FAULTS[legibility], one)

    def _judge_stop(self, one: KindProfile | SignalProfile) -> Finding | None:
        """Judge whether an input has stopped in the feed. It is only replaced in charts that have its successor."""
        if one.key not in self._feed.stops:
            return None
        successor = self._feed.successors.get(one.key)
        if successor and successor.found.key in self._data.census.signals:
            return Finding(Fault.REPLACED, one, successor=successor)
        # Summaries and billing codes come late, so the last weeks of any feed lack them.
        return None if one.awaits else Finding(Fault.STOPPED, one)

    def _judge_minor_spellings(self, kind: KindProfile) -> Finding | None:
        """Judge the respelt signals that have no profile. Each matters little, but there may be many."""
        relied_on = {signal.key for signal in self._data.relied_signals}
        respelt = [m.found for m in self._data.displacing if m.known.kind == kind.kind and m.known.key not in relied_on]
        events = count_events(respelt)
        if events < MIN_EVENTS_UNDER_OTHER_NAMES:
            return None
        readable = count_events([found for found in self._data.known_of[kind.kind] if found.key not in relied_on])
        if (
            outweighs(events, readable)
            and kind.reliance_on_minor_signals * events / (events + readable) >= NOTICEABLE_RELIANCE
        ):
            return Finding(Fault.RESPELT, kind, is_fatal=True)
        return Finding(Fault.RESPELT, kind) if any(found.subjects >= _MIN_EXPECTED for found in respelt) else None

    def _judge_unknown_names(self, kind: KindProfile) -> Finding | None:
        """Judge whether unknown codes or note types have taken the place of those that the model knows."""
        known, unknown = self._data.known_of[kind.kind], self._data.unknown_of[kind.kind]
        signals, recognised = (
            sum(found.subjects for found in (*known, *unknown)),
            sum(found.subjects for found in known),
        )
        if not recognised and self._may_be_unmapped(kind, self._known_codes(kind.kind)):
            return Finding(Fault.UNRECOGNISED, kind, is_fatal=self._profile.is_measured)
        # Unknown codes beside all the usual ones take nothing away, so the number per subject must have fallen too.
        expected = min(signals * kind.recognised, self._data.subjects_of_kind[kind.kind] * kind.signals_per_subject)
        if unknown and (not recognised or recognised < _IS_UNRECOGNISED_BELOW * expected):
            has_nothing_else = kind.kind != NOTES and not self._data.coded_events[0]
            if self._has_foreign_names(kind, 1 if has_nothing_else else MIN_EVENTS_UNDER_OTHER_NAMES):
                return Finding(Fault.UNRECOGNISED, kind, is_fatal=self._profile.is_measured or has_nothing_else)
            if signals * math.log1p(-min(kind.recognised, _NEARLY_ALL)) < math.log(_MAX_CHANCE):
                return Finding(Fault.UNRECOGNISED, kind)
        return None

    def _judge_signal(self, signal: SignalProfile) -> Finding | None:
        found, kind = self._data.census.signals.get(signal.key), self._data.kinds[signal.kind]
        if any(match.known.key == signal.key for match in self._data.displacing):
            return Finding(Fault.RESPELT, signal, is_fatal=True)
        is_usual = signal.coverage >= _USUAL_COVERAGE and self._data.census.subjects_due(signal)
        is_mapped = self._data.mapped is not None and signal.code in self._data.mapped
        if not found and kind.names_matter and not is_mapped:
            is_due = signal.kind != NOTES or self._data.census.subjects_due(signal)
            if is_due and self._may_be_unmapped(kind, [signal.code]):
                is_local = system_name(signal.code) not in STANDARD_SYSTEMS  # so that no chart will ever have it
                return Finding(Fault.UNRECOGNISED, signal, is_fatal=is_local and self._profile.is_measured)
            if is_usual and self._has_foreign_names(kind):
                return Finding(Fault.UNRECOGNISED, signal)
        is_plain_code = signal.kind != NOTES and self._data.known.by_key[signal.key].unit is None
        fewest = _MIN_EXPECTED_OF_A_PLAIN_CODE if is_plain_code else _MIN_EXPECTED
        if fault := self._scarcity(signal, fewest, _SIGNAL_IS_ABSENT_BELOW):
            return Finding(fault, signal)
        if found and self._data.respelt_events[signal.key] >= _MIN_FRACTION_TO_MENTION * found.events:
            return Finding(Fault.RESPELT, signal)
        if found and found.median is not None and signal.values and found.subjects >= MIN_SUBJECTS_DUE:
            low, _, high = signal.values
            if not low / _SCALE_SLACK <= found.median <= high * _SCALE_SLACK and not low <= found.median <= high:
                return Finding(Fault.RESCALED, signal)
        return None

    def _scarcity(self, one: KindProfile | SignalProfile, fewest: int, absent_below: float) -> Fault | None:
        """Judge whether far fewer subjects have an input than would have had it in training."""
        having = self._data.subjects_with(one)
        due = max(self._data.census.subjects_due(one), 0 if having else self._lacking_elsewhere.get(one.key, 0))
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
            is_fatal = not self._data.coded_events[0] and not (self._data.notes and NOTES in self._data.kinds)
        return [replace(finding, is_fatal=True) if is_fatal and finding in lost else finding for finding in findings]

    def _has_foreign_names(self, kind: KindProfile, fewest: int = MIN_EVENTS_UNDER_OTHER_NAMES) -> bool:
        """Return whether a kind has events in code systems that training lacked, or many notes of new types."""
        unknown = self._data.unknown_of[kind.kind]
        if kind.kind != NOTES:
            return (
                count_events([found for found in unknown if system_name(found.code) not in self._data.known.systems])
                >= fewest
            )
        were_all_known = kind.recognised >= _NEARLY_ALL or not self._profile.is_measured
        # Any chart may have a note or two of a rare type.
        return were_all_known and count_events(unknown) >= fewest * max(1, self._data.subjects_of_kind[NOTES])

    def _may_be_unmapped(self, kind: KindProfile, codes: Collection[str]) -> bool:
        """Return whether the chart has foreign names of a kind, and no way to show any of these codes.

        It could show one that a rename gives, or one of a system that it uses without any rename.
        """
        if self._data.mapped is None or kind.kind in DERIVED_KINDS or not self._data.mapped.isdisjoint(codes):
            return False
        known, unknown = self._data.known_of[kind.kind], self._data.unknown_of[kind.kind]
        if kind.kind == NOTES:
            return bool(unknown) and all(found.code in self._data.mapped for found in known)
        own_systems = {system_name(found.code) for found in (*known, *unknown) if found.code not in self._data.mapped}
        return own_systems.isdisjoint(map(system_name, codes)) and self._has_foreign_names(kind, 1)

    def _known_codes(self, kind: str) -> set[str]:
        return {signal.code for signal in self._data.known.by_key.values() if signal.kind == kind}


def _most_severe(findings: Sequence[Finding | None]) -> Finding | None:
    return max(filter(None, findings), key=lambda one: (one.is_fatal, one.fault in LOSSES), default=None)
