"""Tell whether notes have text that a model can read, or only placeholders, an encoding or another language."""

from collections.abc import Sequence
from enum import Enum, auto

import polars as pl

from forechart.features.signals import SIGNAL
from forechart.models.compatibility.census import Census, sample_of_subjects
from forechart.models.compatibility.english import ENGLISH_WORDS
from forechart.models.compatibility.profile import InputProfile, SignalProfile, WordingProfile
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_NOTE
from forechart.timeline.wording import is_widely_shared

MIN_SUBJECTS_WITH_NOTES = 20
_MAX_SUBJECTS = 500
_NOTES_PER_SUBJECT_AND_TYPE = 2
_MAX_CHARACTERS = 4000
_MAX_WORDS_RECORDED = 2000
_MIN_WORD_LETTERS = 3

_IS_UNFAMILIAR_BELOW = 0.25  # as a fraction of how familiar the words of a training note were
_MIN_ENGLISH_FRACTION = 0.1  # of a note's words
_MAX_PLACEHOLDERS = 5
_MIN_SUBJECTS_PER_PLACEHOLDER = 3
# These are fractions of the notes.
_MOST = 0.5
_NEARLY_ALL = 0.8
_MAX_UNUSUAL_IN_TRAINING = 0.25


class Legibility(Enum):
    READABLE = auto()
    OTHER_WORDS = auto()  # English, like the training notes, but with few of their words
    MOSTLY_UNREADABLE = auto()
    UNREADABLE = auto()


def sample_notes(timeline: Timeline, census: Census) -> pl.DataFrame:
    """Return the distinct `words` of some subjects' latest notes of each type. Words with digits are left out."""
    subjects = sample_of_subjects(census.records.select("subject_id", "now"), _MAX_SUBJECTS)
    shards = timeline.subjects.join(subjects, on="subject_id", how="semi")["shard"].unique().sort().to_list()
    text = pl.col("text_value").fill_null("").str.slice(0, _MAX_CHARACTERS).str.to_lowercase()
    is_word = pl.element().str.contains(rf"^\D{{{_MIN_WORD_LETTERS},}}$")
    words = text.str.extract_all(r"[^\W_]+").list.eval(pl.element().filter(is_word)).list.unique().list.sort()
    sample: pl.DataFrame = pl.concat(
        timeline.shards[shard]
        .filter(IS_NOTE, pl.col("subject_id").is_in(subjects["subject_id"].implode()))
        .join(subjects.lazy(), on="subject_id")
        .filter(pl.col("known_at") <= pl.col("now"))
        .select("subject_id", SIGNAL, "known_at", text_value=text)
        .sort("known_at", "text_value")
        .group_by("subject_id", "signal")
        .tail(_NOTES_PER_SUBJECT_AND_TYPE)
        .select("subject_id", "signal", words=words)
        .collect()
        for shard in shards or [0]
    )
    return sample


def shared_words(sample: pl.DataFrame, suppress_up_to: int) -> list[str]:
    """Return the commonest words that enough subjects share. They are in alphabetical order, which shows no rank."""
    words = sample.select("subject_id", "words").explode("words").drop_nulls()
    counts = words.group_by("words").agg(subjects=pl.col("subject_id").n_unique())
    shared = counts.filter(is_widely_shared(pl.col("subjects"), suppress_up_to))
    return sorted(shared.sort("subjects", "words", descending=True)["words"].head(_MAX_WORDS_RECORDED))


def measure_notes(sample: pl.DataFrame, training_words: Sequence[str]) -> pl.DataFrame:
    """Replace each note's words by their hash, and the fractions of them that are `familiar` and `english`."""

    def fraction_in(words: Sequence[str]) -> pl.Expr:
        is_listed = pl.element().is_in(pl.Series(words, dtype=pl.String).implode())
        return pl.col("words").list.eval(is_listed).list.mean().fill_null(0)

    return sample.select(
        "subject_id",
        "signal",
        text_hash=pl.col("words").list.join(" ").hash(0),
        familiar=fraction_in(training_words),
        english=fraction_in(ENGLISH_WORDS),
    )


def notes_of(one: InputProfile, notes: pl.DataFrame) -> pl.DataFrame:
    """Return the notes of a note type or, for the kind as a whole, all of them."""
    return notes.filter(signal=one.key) if isinstance(one, SignalProfile) else notes


def describe_wording(notes: pl.DataFrame, suppress_up_to: int) -> WordingProfile | None:
    """Describe measured training notes, unless they are too few or would themselves seem unreadable."""
    if notes["subject_id"].n_unique() < max(MIN_SUBJECTS_WITH_NOTES, suppress_up_to + 1):
        return None
    wording = WordingProfile(
        familiar=round(notes.select(pl.col("familiar").mean()).item(), 1),
        is_english=_fraction(notes, pl.col("english") >= _MIN_ENGLISH_FRACTION) > _MAX_UNUSUAL_IN_TRAINING,
        is_varied=_fraction(notes, _is_stock_text(notes)) < _MAX_UNUSUAL_IN_TRAINING,
    )
    is_unusual = _is_unreadable(wording, notes) | _is_unfamiliar(wording)
    return wording if _fraction(notes, is_unusual) < _MAX_UNUSUAL_IN_TRAINING else None


def judge_wording(wording: WordingProfile, notes: pl.DataFrame, feed: pl.DataFrame) -> Legibility:
    """Judge measured notes. A few say nothing alone, so a fault must show both in them and in their `feed`."""
    if notes.is_empty() or feed["subject_id"].n_unique() < MIN_SUBJECTS_WITH_NOTES:
        return Legibility.READABLE
    is_unreadable = _is_unreadable(wording, feed)
    unreadable = min(_fraction(notes, is_unreadable), _fraction(feed, is_unreadable))
    if unreadable >= _NEARLY_ALL:
        return Legibility.UNREADABLE
    if unreadable >= _MOST:
        return Legibility.MOSTLY_UNREADABLE
    if min(_fraction(one, _is_unfamiliar(wording)) for one in (notes, feed)) >= _NEARLY_ALL:
        return Legibility.OTHER_WORDS
    return Legibility.READABLE


def needs_a_feed(wording: WordingProfile, notes: pl.DataFrame) -> bool:
    """Return whether measured notes are too few to be judged alone, and look as those of a broken feed would."""
    if not 0 < notes["subject_id"].n_unique() < MIN_SUBJECTS_WITH_NOTES:
        return False
    return _fraction(notes, _is_unfamiliar(wording) | _is_unreadable(wording, notes)) >= _NEARLY_ALL


def _is_unreadable(wording: WordingProfile, feed: pl.DataFrame) -> pl.Expr:
    is_unfamiliar = _is_unfamiliar(wording)
    is_placeholder = _is_stock_text(feed) & (is_unfamiliar | wording.is_varied)
    is_english_too = (pl.col("english") >= _MIN_ENGLISH_FRACTION) & wording.is_english
    return is_placeholder | (is_unfamiliar & ~is_english_too)


def _is_unfamiliar(wording: WordingProfile) -> pl.Expr:
    return pl.col("familiar") < _IS_UNFAMILIAR_BELOW * wording.familiar


def _is_stock_text(feed: pl.DataFrame) -> pl.Expr:
    """Return whether a note has one of the few texts that most subjects of a feed share."""
    texts = feed.group_by("text_hash").agg(subjects=pl.col("subject_id").n_unique())
    shared = texts.filter(pl.col("subjects") >= _MIN_SUBJECTS_PER_PLACEHOLDER)
    commonest = shared.sort("subjects", "text_hash", descending=True).head(_MAX_PLACEHOLDERS)
    return pl.col("text_hash").is_in(commonest["text_hash"].implode())


def _fraction(notes: pl.DataFrame, condition: pl.Expr) -> float:
    return float(notes.select(condition.mean()).item())
