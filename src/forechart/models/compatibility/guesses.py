"""Guess which signals of new data stand for those that a model misses, where their codes are nothing alike."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from forechart.models.compatibility.census import SignalCount
from forechart.models.compatibility.known import KnownSignal, bare_code, system_name
from forechart.models.compatibility.profile import NOTES, SignalProfile
from forechart.models.compatibility.spellings import Evidence, Match, is_same_unit, words_of

_MIN_WORDS_FOUND = 0.5  # as a fraction of those in the model's name for the signal
_MIN_WORD_LETTERS = 3
_MIN_FREQUENCY_RATIO = 0.5
_RESULT_SYNONYMS = (  # in lower case, without spaces or hyphens
    {"positive", "pos", "+", "detected", "reactive", "present", "yes", "true"},
    {"negative", "neg", "notdetected", "nonedetected", "undetected", "nonreactive", "absent", "no", "false"},
)


def guess_matches(
    missing: Sequence[KnownSignal], unknown: Sequence[SignalCount], profiles: Mapping[str, SignalProfile], subjects: int
) -> list[Match]:
    """Pair the missing signals with unknown ones, the likeliest pair first. Each is used once."""
    scored = [*_by_words(missing, unknown, profiles)]
    for known in missing:
        if profile := profiles.get(known.key):
            scored += _by_likeness(known, profile, unknown, subjects)
    matches, taken = [], set[str]()
    for _, match in sorted(scored, key=lambda pair: -pair[0]):
        if not taken & {match.found.key, match.known.key}:
            matches.append(match)
            taken |= {match.found.key, match.known.key}
    return matches


def could_replace(known: KnownSignal, found: SignalCount) -> bool:
    """Return whether a signal has another's form, or is another worded result of the same test."""
    return _has_same_form(known, found) or bool(found.code == known.code and found.result and known.result)


def guess_successor(
    known: KnownSignal, profile: SignalProfile, successors: Sequence[SignalCount], subjects: int
) -> Match:
    """Choose among the signals that began when one stopped: by name or values, or else the first."""
    guesses = guess_matches([known], successors, {known.key: profile}, subjects)
    return Match(guesses[0].found if guesses else successors[0], known, Evidence.TIMING)


def _by_words(
    missing: Sequence[KnownSignal], unknown: Sequence[SignalCount], profiles: Mapping[str, SignalProfile]
) -> Iterator[tuple[float, Match]]:
    """Yield the pairs whose names share words, with scores above 1."""
    found_words = [_telling_words(f"{bare_code(found.code)} {found.description or ''}") for found in unknown]
    places_of_word = defaultdict(list)
    for place, words in enumerate(found_words):
        for word in words:
            places_of_word[word].append(place)
    for known in missing:
        words = _telling_words(known.name) - words_of(f"{known.unit or ''} {known.result or ''}")
        for place in sorted({place for word in words for place in places_of_word[word]}):
            found, common = unknown[place], len(words & found_words[place])
            # Within a system, codes with like names are neighbours, such as two kinds of diabetes.
            is_neighbour = system_name(found.code) == system_name(known.code) and known.key not in profiles
            if _has_same_form(known, found) and common >= _MIN_WORDS_FOUND * len(words) and not is_neighbour:
                likeness = common / len(words) + common / len(found_words[place]) / 2
                yield 1 + likeness + is_same_unit(known.unit, found.unit) / 2, Match(found, known, Evidence.WORDS)
        for found in unknown if known.result else ():
            if found.code == known.code and _is_same_result(known.result or "", found.result or ""):
                yield 3, Match(found, known, Evidence.WORDS)


def _is_same_result(first: str, second: str) -> bool:
    """Return whether two worded results are synonyms, or one is short for the other."""
    first, second = (re.sub(r"[\s.-]", "", result.lower()) for result in (first, second))
    if any({first, second} <= synonyms for synonyms in _RESULT_SYNONYMS):
        return True
    return bool(first and second) and (first.startswith(second) or second.startswith(first))


def _by_likeness(
    known: KnownSignal, profile: SignalProfile, unknown: Sequence[SignalCount], subjects: int
) -> Iterator[tuple[float, Match]]:
    """Yield the signals with like values, or the note types of like frequency, with scores up to 1."""
    for found in unknown:
        if known.kind == found.kind == NOTES and profile.coverage:
            ratio = found.subjects / subjects / profile.coverage
            if ratio >= _MIN_FREQUENCY_RATIO:
                yield min(ratio, 1 / ratio), Match(found, known, Evidence.FREQUENCY)
        elif profile.values and found.median is not None and is_same_unit(known.unit, found.unit):
            low, middle, high = profile.values
            if low <= found.median <= high:
                yield 1 - abs(found.median - middle) / (high - low or 1), Match(found, known, Evidence.VALUES)


def _has_same_form(known: KnownSignal, found: SignalCount) -> bool:
    """Return whether both are notes, both are numbers, or both are codes with the same worded result or none."""
    are_both_or_neither_notes = (known.kind == NOTES) == (found.kind == NOTES)
    are_both_or_neither_numeric = (known.unit is None) == (found.median is None)
    return (
        are_both_or_neither_notes
        and are_both_or_neither_numeric
        and known.result == (found.result and found.result.lower())
    )


def _telling_words(text: str) -> set[str]:
    return {word for word in words_of(text) if len(word) >= _MIN_WORD_LETTERS and not word.isdigit()} - {"note"}
