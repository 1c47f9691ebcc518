"""Count what new data has of the inputs in a model's profile. `findings` judges those counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import polars as pl

from forechart.models.compatibility.census import Census, SignalCount
from forechart.models.compatibility.guesses import could_replace, guess_successor
from forechart.models.compatibility.known import DERIVED_KINDS, KnownSignals
from forechart.models.compatibility.profile import (
    NOTES,
    DataProfile,
    InputProfile,
    KindProfile,
    SignalProfile,
)
from forechart.models.compatibility.spellings import Evidence, Match, find_respellings, is_same_unit
from forechart.models.compatibility.stops import Calendar, Stop

# What is present under another name shows even in one chart.
MIN_EVENTS_UNDER_OTHER_NAMES = 3
_MIN_FRACTION_UNDER_OTHER_NAMES = 0.2

# For a model whose profile says nothing.
_MIN_RECOGNISED_FRACTION = 0.05
_MIN_EVENTS_TO_JUDGE = 10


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
        self.census, self.profile, self.known, self.mapped = census, profile, known, mapped
        self.kinds = {kind.kind: kind for kind in profile.kinds}
        self.relied_kinds = [kind for kind in profile.kinds if kind.reliance]
        self.relied_signals = [signal for signal in profile.signals if signal.reliance]
        self.unknown = [found for found in census.signals.values() if found.key not in known.by_key]
        self.respellings = [
            match for match in find_respellings(known, self.unknown) if self.names_matter(match.known.kind)
        ]

        self.known_of: dict[str, list[SignalCount]] = defaultdict(list)
        self.unknown_of: dict[str, list[SignalCount]] = defaultdict(list)
        for found in census.signals.values():
            (self.known_of if found.key in known.by_key else self.unknown_of)[self._kind_of(found)].append(found)

    def presence(self) -> Iterator[tuple[KindProfile | SignalProfile, int, int]]:
        """Yield each input that the model relies on, with how many subjects have it and how many are due to."""
        inputs: list[KindProfile | SignalProfile] = [*self.relied_kinds, *self.relied_signals]
        for one in inputs:
            yield one, self.subjects_with(one), self.census.subjects_due(one)

    @cached_property
    def coded_events(self) -> tuple[int, int]:
        """How many events the model recognises, of how many of the kinds that it reads."""
        kinds = {signal.kind for signal in self.known.by_key.values()} - {NOTES, *DERIVED_KINDS}
        counts = [self.events_of(kind) for kind in kinds]
        return sum(recognised for recognised, _ in counts), sum(events for _, events in counts)

    def events_of(self, kind: str) -> tuple[int, int]:
        """Return how many events of a kind the model recognises, and how many there are."""
        recognised = count_events(self.known_of[kind])
        return recognised, recognised + count_events(self.unknown_of[kind])

    @property
    def notes(self) -> int:
        return self.events_of(NOTES)[1]

    @property
    def recognises_too_little(self) -> bool:
        """Whether a model that has no profile to go by should refuse the data."""
        recognised, events = self.coded_events
        has_profile = self.profile.is_measured and self.profile.kinds
        return not has_profile and events >= _MIN_EVENTS_TO_JUDGE and recognised < _MIN_RECOGNISED_FRACTION * events

    @cached_property
    def stops(self) -> dict[str, Stop]:
        """The inputs that the model relies on and that stop partway through this data, by their keys."""
        stops = {}
        for signal in self.relied_signals:
            found = self.census.signals.get(signal.key)
            if found and self.names_matter(signal.kind) and not signal.had_stopped:
                stops[signal.key] = self._calendar.find_stop([signal.key], found.kind)
        for kind in self.relied_kinds:
            if not kind.had_stopped:
                of_kind = (*self.known_of[kind.kind], *self.unknown_of[kind.kind])
                stops[kind.key] = self._calendar.find_stop([found.key for found in of_kind])
        return {key: stop for key, stop in stops.items() if stop and self.profile.is_measured}

    @cached_property
    def successors(self) -> dict[str, Match]:
        """The unknown signal that seems to take the place of each one that stops, by the key of the latter."""
        matches = {}
        for signal in self.relied_signals:
            if stop := self.stops.get(signal.key):
                known = self.known.by_key[signal.key]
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
            and could_replace(self.known.by_key[signal.key], found)
            for signal in self.relied_signals
            if signal.key in last and self.names_matter(signal.kind) and not signal.had_stopped
            for found in self.unknown_of[signal.kind]
        )

    @cached_property
    def _unexpected(self) -> list[Match]:
        """The respellings, without the other units of signals that had such in training too."""
        varied = {signal.key for signal in self.profile.signals if signal.had_other_units}

        def is_expected(match: Match) -> bool:
            is_other_unit = match.found.code == match.known.code and not is_same_unit(
                match.found.unit, match.known.unit
            )
            return is_other_unit and match.known.key in varied

        return [match for match in self.respellings if not is_expected(match)]

    @cached_property
    def respelt_events(self) -> Counter[str]:
        """The events that are surely another spelling, by the key of the model's signal."""
        events = Counter[str]()
        for match in self._unexpected:
            events[match.known.key] += match.found.events * (match.evidence is Evidence.SPELLING)
        return events

    @cached_property
    def displacing(self) -> list[Match]:
        """The respellings that replace their signal, or much of it, and are not just a stray row."""

        def displaces(match: Match) -> bool:
            own = self.census.signals.get(match.known.key)
            return own is None or outweighs(self.respelt_events[match.known.key], own.events)

        return list(filter(displaces, self._unexpected))

    def names_matter(self, kind: str) -> bool:
        return kind in self.kinds and self.kinds[kind].names_matter

    def _kind_of(self, found: SignalCount) -> str:
        """Return the kind that training gave a signal, or would have. Formats differ in what they call a lab."""
        if known := self.known.by_key.get(found.key):
            return known.kind
        if found.kind in (*self.kinds, NOTES, *DERIVED_KINDS):
            return found.kind
        others = ("lab", "vital", "other") if found.median is not None else ("other",)
        return next((kind for kind in others if kind in self.kinds), found.kind)

    def subjects_with(self, one: InputProfile) -> int:
        """Count the subjects who have an input in a form that the model can read."""
        if isinstance(one, SignalProfile):
            own = self.census.signals.get(one.key)
            stand_ins = [] if self.names_matter(one.kind) else self.unknown_of[one.kind]
            return sum(found.subjects for found in (own, *stand_ins) if found)
        needs_known_code = self.names_matter(one.kind) and one.kind != NOTES
        return (self._subjects_with_known if needs_known_code else self.subjects_of_kind)[one.kind]

    @cached_property
    def _subjects_with_known(self) -> Counter[str]:
        return self._subjects_by_kind(self.known_of)

    @cached_property
    def subjects_of_kind(self) -> Counter[str]:
        return self._subjects_by_kind(self.known_of, self.unknown_of)

    def _subjects_by_kind(self, *groups: Mapping[str, list[SignalCount]]) -> Counter[str]:
        kinds = {found.key: kind for group in groups for kind, signals in group.items() for found in signals}
        kind = pl.col("signal").replace_strict(kinds, default=None, return_dtype=pl.String)
        return Counter(dict(self.census.rows.group_by(kind).agg(pl.col("subject_id").n_unique()).iter_rows()))


def count_events(signals: Sequence[SignalCount]) -> int:
    return sum(found.events for found in signals)


def outweighs(respelt: int, readable: int) -> bool:
    """Return whether so many events under other names are more than a stray few beside the readable ones."""
    return respelt >= max(MIN_EVENTS_UNDER_OTHER_NAMES, _MIN_FRACTION_UNDER_OTHER_NAMES * (respelt + readable))
