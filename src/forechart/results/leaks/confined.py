"""Name the codes, orders and phrases that are nearly confined to one class, even to a minority of it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from forechart.codes.icd import describe
from forechart.codes.systems import system_of
from forechart.results.leaks.enrichment import (
    PLAINEST_FIRST,
    coded_items,
    count_codes,
    count_phrases,
    with_enrichment,
)
from forechart.results.leaks.finding import Classes, Finding, Flags, contrast
from forechart.results.leaks.sample import Sample

_MIN_RATIO = 10  # of the fractions of the two classes that have an item
_MIN_PRECISION = 0.7  # the fraction of those with the item who have the outcome
_FAMILY_SIGNIFICANCE = 0.01
_MIN_POSITIVES = 5
_MAX_CODES, _MAX_OTHER_CODES = 30, 100
_MAX_PHRASES, _MAX_PHRASES_PER_FINDING = 300, 12
_SAME_SUBJECTS = 0.8  # the Jaccard index from which two phrases are taken for parts of one sentence
_FIX = "If it records the outcome and does not foretell it, hide it in a condition file or leave it out of the extract."


@dataclass(frozen=True)
class ConfinedItems:
    """The check for one label. It names only what more than `suppress_up_to` subjects share."""

    sample: Sample
    classes: Classes
    prevalence: float  # among all of the cohort's subjects, of whom the sample may have more with the outcome
    min_fraction: float  # of the positives
    suppress_up_to: int

    def codes(self, explained: Collection[str]) -> Iterator[Finding]:
        """Yield the confined codes and worded results, less those of the tables, kinds and systems `explained`."""
        sources = (pl.col("table"), pl.col("kind"), system_of(pl.col("code")))
        is_explained = pl.any_horizontal(source.is_in(explained).fill_null(False) for source in sources)
        items = coded_items(self.sample).filter(~is_explained, pl.col("kind") != "group")
        confined = self._confined(count_codes(items, self.classes)).sort("p_value", "code", "result")
        whole_codes = confined.filter(pl.col("result").is_null())["code"]
        confined = confined.filter(pl.col("result").is_null() | ~pl.col("code").is_in(whole_codes.implode()))
        descriptions = describe(confined["code"], self.sample.timeline.descriptions())
        for row in confined.head(_MAX_CODES).iter_rows(named=True):
            name = f"'{descriptions.get(row['code'], row['code'])}'"
            if row["result"] is not None:
                name += f" with the result '{row['result']}'"
            yield Finding("warn", "confined_code", row["code"], f"{name} is recorded for {self._who(row)}. {_FIX}")
        if confined.height > _MAX_CODES:
            yield self._other_codes(confined[_MAX_CODES:])

    def _other_codes(self, confined: pl.DataFrame) -> Finding:
        """Return one finding that lists the codes that have none of their own."""
        names = confined.select(pl.concat_str("code", "result", separator=" = ", ignore_nulls=True)).to_series()
        listed = ", ".join(f"'{name}'" for name in names.head(_MAX_OTHER_CODES))
        if len(names) > _MAX_OTHER_CODES:
            listed += f" and {len(names) - _MAX_OTHER_CODES:,} more"
        who = self.classes.names[0]
        return Finding(
            "warn",
            "confined_code",
            f"other codes of {who}",
            f"These are also nearly confined to {who}: {listed}. {_FIX}",
        )

    def phrases(self, explained: Collection[str]) -> Iterator[Finding]:
        """Yield the confined phrases, with those that the same subjects have in one finding."""
        if self.sample.codes.filter(~pl.col("table").is_in(explained), kind="note").is_empty() or "note" in explained:
            return
        confined = self._confined(count_phrases(self.sample, self.classes))
        phrase = pl.col("phrase")
        words = confined["phrase"].filter(~confined["phrase"].str.contains(" "))
        adds_to_a_word = (
            phrase.str.contains(" ") & phrase.str.split(" ").list.eval(pl.element().is_in(words.implode())).list.any()
        )
        confined = confined.filter(~adds_to_a_word).sort("p_value", *PLAINEST_FIRST).head(_MAX_PHRASES)
        if confined.is_empty():
            return
        has_phrase = self.sample.phrases.columns(confined["column"].to_numpy())
        for members in _same_subjects(has_phrase[self.classes.positive]):
            group = confined[members]
            shown = _without_repeated_words(group["phrase"].to_list())[:_MAX_PHRASES_PER_FINDING]
            who = self._who(group.row(0, named=True))
            listed = ", ".join(f"'{phrase}'" for phrase in shown)
            yield Finding("warn", "confined_phrase", shown[0], f"The notes of {who} have {listed}. {_FIX}")

    @property
    def _min_positives(self) -> int:
        return max(_MIN_POSITIVES, self.suppress_up_to + 1, int(self.min_fraction * self.classes.positive.sum()))

    def _confined(self, counts: pl.DataFrame) -> pl.DataFrame:
        counts = counts.filter(pl.col("positives") >= self._min_positives)
        fraction, other_fraction = pl.col("positive_fraction"), pl.col("negative_fraction")
        precision = fraction * self.prevalence / (fraction * self.prevalence + other_fraction * (1 - self.prevalence))
        # The ratio comes first, since the test of significance is slow.
        odds = self.classes.positive.sum() / self.classes.negative.sum()
        lopsided = counts.filter(pl.col("positives") >= _MIN_RATIO * odds * pl.col("negatives"))
        return with_enrichment(lopsided, self.classes).filter(
            precision >= _MIN_PRECISION,
            pl.col("p_value") < _FAMILY_SIGNIFICANCE / max(counts.height, 1),
        )

    def _who(self, row: dict[str, float]) -> str:
        # The fewest positives are rounded down, so an item can fall just short of the fraction that has a word.
        fraction = max(row["positive_fraction"], self.min_fraction)
        return contrast(fraction, row["negative_fraction"], self.classes.names)


def _same_subjects(has: Flags) -> Iterator[list[int]]:
    """Group the columns of a matrix of subjects by phrases. Each group is the first column left, and those like it."""
    left = np.arange(has.shape[1])
    while len(left):
        first, others = has[:, left[:1]], has[:, left]
        is_like = (first & others).sum(axis=0) >= _SAME_SUBJECTS * (first | others).sum(axis=0)
        yield left[is_like].tolist()
        left = left[~is_like]


def _without_repeated_words(phrases: list[str]) -> list[str]:
    """Keep each phrase that has no word of an earlier one."""
    kept, seen = [], set[str]()
    for phrase in phrases:
        if seen.isdisjoint(phrase.split()):
            kept.append(phrase)
            seen.update(phrase.split())
    return kept
