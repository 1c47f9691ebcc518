"""Judge new data for a model, and put the findings into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from forechart.errors import InputError
from forechart.features.signals import Signal
from forechart.models.compatibility.census import Census
from forechart.models.compatibility.comparison import Comparison
from forechart.models.compatibility.findings import Fault, Finding, Rules
from forechart.models.compatibility.guesses import guess_matches
from forechart.models.compatibility.known import DERIVED_KINDS, KnownSignal, KnownSignals, bare_code
from forechart.models.compatibility.profile import NOTES, DataProfile, KindProfile, SignalProfile
from forechart.models.compatibility.suggestion import Suggester
from forechart.models.compatibility.wording import measure_notes, sample_notes
from forechart.timeline import Timeline

_MAX_LISTED = 12
_MAX_GUESSED = 500
_KIND_NAMES = {
    NOTES: "notes",
    "lab": "labs",
    "vital": "vital signs",
    "medication": "medications",
    "diagnosis": "diagnoses",
    "procedure": "procedures",
    "imaging": "imaging studies",
    "visit": "visits",
    "demographic": "sex, race or ethnicity",
    "group": "diagnosis groups",
    "site": "imaging sites and timings",
    "area": "area indices, which come from addresses",
    "other": "events of the kind 'other'",
}
_FAULTS = {
    Fault.RESPELT: "present under another name or unit",
    Fault.UNRECOGNISED: "not found, while the data has others that the model does not know",
    Fault.ABSENT: "absent from all or nearly all charts",
    Fault.NO_VALUES: "none of the results has a value",
    Fault.REPLACED: "it stops partway through the data, and one that the model does not know begins",
    Fault.STOPPED: "it stops partway through the data, while other care goes on",
    Fault.RARE: "in far fewer charts than in training",
    Fault.RESCALED: "its median lies outside the usual range of training, so check its unit",
    Fault.UNREADABLE: "the text is unlike any in training, as placeholders, an encoding or another language would be",
    Fault.MOSTLY_UNREADABLE: "over half seem to be placeholders, encoded or in another language",
    Fault.OTHER_WORDS: "the text has few of the words that were common in training",
}
_MENDED_BY_RENAMES = (Fault.RESPELT, Fault.UNRECOGNISED, Fault.ABSENT)
_FAULTS_OF_A_FEED = (Fault.ABSENT, Fault.REPLACED, Fault.UNREADABLE)  # no one chart shows these
_ADD_OR_RETRAIN = "Add what is missing to the data, or train a model without it."


@dataclass(frozen=True)
class Verdict:
    """Whether a model can read some data."""

    summary: str
    warnings: list[str]  # they quote and count nothing of the data, and so may go into a report
    problems: list[str]  # why it must not be scored
    renames: str  # a [data.rename] section that may mend those, or ""
    is_only_absence: bool  # whether no chart is at fault by itself

    @property
    def problem(self) -> str:
        return "\n".join(["The data lacks what the model relies on.", *(f"- {line}" for line in self.problems)])

    def require(self, where_to_paste: str) -> None:
        """Raise an InputError if the data must not be scored. `where_to_paste` says how the caller takes renames."""
        if not self.problems:
            return
        fix = _ADD_OR_RETRAIN
        if self.renames:
            fix += f"\nIf it is there under other names, check these lines, then {where_to_paste}:\n\n{self.renames}"
        raise InputError(f"{self.problem}\n{self.summary}", fix)


class Expectations:
    """What one model expects of its data. It is built once, and judges any number of feeds or single charts."""

    def __init__(self, profile: DataProfile, vocabulary: Sequence[Signal], inputs: Sequence[str]) -> None:
        self._profile, self._inputs = profile, inputs
        self._known = KnownSignals(vocabulary, profile)
        self._signals = {signal.key: signal for signal in profile.signals}
        self._suggester = Suggester(self._known, self._signals, profile.suppress_up_to)

    @property
    def note_types(self) -> list[str] | None:
        """The codes of the note types that the model has learnt, or None if it reads all types alike."""
        matter = any(kind.kind == NOTES and kind.names_matter for kind in self._profile.kinds)
        return [note_type.code for note_type in self._known.note_types] if matter else None

    def compare(self, prepared: Timeline, moments: pl.DataFrame, mapped: frozenset[str] | None = None) -> Comparison:
        """Count what the moments' subjects have by then, beside what the model expects. See `Comparison`."""
        census, words = Census.take(prepared, moments), self._profile.note_words
        has_wording = any(one.wording for one in (*self._profile.kinds, *self._profile.signals))
        notes = measure_notes(sample_notes(prepared, census), words) if has_wording else None
        return Comparison(self._profile, self._known, census, notes, mapped)

    def pooled(self, censuses: Sequence[Census], measured_notes: Sequence[pl.DataFrame]) -> Comparison:
        """Compare charts that were counted one at a time, as one feed."""
        notes = pl.concat(measured_notes) if measured_notes else None
        return Comparison(self._profile, self._known, Census.pooled(censuses), notes)

    def judge(
        self,
        comparison: Comparison,
        lacking_elsewhere: Mapping[str, float] | None = None,
        feed: Comparison | None = None,
    ) -> Verdict:
        """Decide whether the compared charts may be scored. `Rules` explains the other arguments."""
        findings = Rules(comparison, feed or comparison, lacking_elsewhere or {}).findings()
        fatal = [finding for finding in findings if finding.is_fatal]
        problems = self._lines(fatal, comparison, is_shared=False)
        if comparison.recognises_too_little and not problems:
            problems = [f"Events: {_FAULTS[Fault.UNRECOGNISED]}."]
        minor = self._lines([finding for finding in findings if not finding.is_fatal], comparison, is_shared=True)
        warnings = [f"The data is unlike the model's training data. {line}" for line in minor]
        if {"events", "notes"} & set(self._inputs) and not comparison.coded_events[0] and not comparison.notes:
            warnings.append("The charts have no event or note that the model can read.")
        return Verdict(
            summary=self._summary(comparison),
            warnings=warnings,
            problems=problems,
            renames=self._renames(findings, comparison) if problems else "",
            is_only_absence=bool(fatal) and all(finding.fault in _FAULTS_OF_A_FEED for finding in fatal),
        )

    def _summary(self, comparison: Comparison) -> str:
        (recognised, events), parts = comparison.coded_events, []
        if "events" in self._inputs:
            parts.append(
                f"recognises {recognised:,} of {events:,} events" + (f" ({recognised / events:.0%})" if events else "")
            )
        if "notes" in self._inputs:
            parts.append(f"reads {comparison.notes:,} notes")
        sample = f", in a sample of {comparison.census.subjects:,} subjects" if comparison.census.is_sample else ""
        return f"The model {' and '.join(parts) or 'reads no events or notes'}{sample}."

    def _lines(self, findings: Sequence[Finding], comparison: Comparison, *, is_shared: bool) -> list[str]:
        """Return a line per finding. The signals of a kind that is absent or unreadable go without saying."""
        absent = {
            one.input.kind for one in findings if one.fault in _FAULTS_OF_A_FEED and isinstance(one.input, KindProfile)
        }
        listed = [one for one in findings if isinstance(one.input, KindProfile) or one.input.kind not in absent]
        lines = [
            f"{self._name(one, comparison, is_shared=is_shared)}: {_fault(one, comparison, is_shared=is_shared)}."
            for one in listed
        ]
        lines = list(dict.fromkeys(line[0].upper() + line[1:] for line in lines))
        return (
            lines
            if len(lines) <= _MAX_LISTED
            else [*lines[:_MAX_LISTED], f"{len(lines) - _MAX_LISTED} more inputs differ too."]
        )

    def _name(self, finding: Finding, comparison: Comparison, *, is_shared: bool) -> str:
        """Name a finding's input. For a report that is by its code alone, which many training subjects share."""
        one = finding.input
        kind_name = _KIND_NAMES.get(one.kind, one.kind)
        if isinstance(one, KindProfile):
            return f"some {kind_name}" if finding.fault is Fault.RESPELT else kind_name
        if not self._may_name(one, comparison) or (is_shared and not self._profile.is_measured):
            return f"some {kind_name}"
        if one.kind == NOTES:
            return f'the note type "{bare_code(one.code)}"'
        known = self._known.by_key[one.key]
        detail = f" in {known.unit}" if known.unit else f" = {known.result}" if known.result else ""
        has_own_name = not is_shared and not known.name.lower().startswith(
            (known.code.lower(), bare_code(known.code).lower() + ",")
        )
        return f"the signal {known.code}{detail}" + (f" ({known.name})" if has_own_name else "")

    def _may_name(self, signal: SignalProfile, comparison: Comparison) -> bool:
        """Return false if naming a signal would show that one of a few patients has that diagnosis, drug or result."""
        matches = [match for match in comparison.respellings if match.known.key == signal.key]
        return signal.kind == NOTES or not matches or any(map(self._suggester.may_quote, matches))

    def _renames(self, findings: Sequence[Finding], comparison: Comparison) -> str:
        """Suggest every respelling, and a guess for each other signal that is missing."""
        lost = [one.input for one in findings if one.fault in _MENDED_BY_RENAMES]
        lost_kinds = {one.kind for one in lost if isinstance(one, KindProfile)}
        if comparison.recognises_too_little:
            lost_kinds = {signal.kind for signal in self._known.by_key.values()}
        important = [one for one in lost if isinstance(one, SignalProfile) and self._may_name(one, comparison)]
        lost_codes = {one.code for one in important}

        matches = [*comparison.respellings, *(one.successor for one in findings if one.successor)]
        respelt = {key for match in matches for key in (match.found.key, match.known.key)}
        unknown = [
            found for found in comparison.unknown if found.key not in respelt and found.kind not in DERIVED_KINDS
        ]
        missing = [
            signal
            for signal in self._known.by_key.values()
            if (signal.kind in lost_kinds or signal.code in lost_codes) and signal.kind not in DERIVED_KINDS
            if signal.key not in comparison.census.signals and signal.key not in respelt
        ]
        missing.sort(key=lambda signal: signal.key not in self._signals)
        guesses = guess_matches(missing[:_MAX_GUESSED], unknown, self._signals, comparison.census.subjects)

        def could_be_renamed(signal: KnownSignal) -> bool:
            others = [] if signal.kind in DERIVED_KINDS else comparison.unknown_of[signal.kind]
            return any((found.median is None) == (signal.unit is None) for found in others)

        to_fill_in = filter(could_be_renamed, (self._known.by_key[one.key] for one in important))
        reworded = {found.code for found in comparison.unknown if found.result}
        return self._suggester.toml([*matches, *guesses], list(to_fill_in), reworded)


def _fault(finding: Finding, comparison: Comparison, *, is_shared: bool) -> str:
    """Say what is wrong with an input. A sentence for a report has no count, which might be a small one."""
    if finding.fault is Fault.UNRECOGNISED and isinstance(finding.input, KindProfile) and not is_shared:
        recognised, events = comparison.events_of(finding.input.kind)
        return f"the model recognises {recognised:,} of {events:,}"
    return _FAULTS[finding.fault]
