"""Explanations in words: the terms that drive a model, and the passages in which one subject's notes have them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.features.rows import FeatureRows
from forechart.features.signals import readable_name
from forechart.features.terms import Terms
from forechart.features.tokens import PASSAGE, PIECE_MARK
from forechart.models.estimator import TrainingData
from forechart.models.evidence_rows import EvidenceRow, remainder_rows, strongest
from forechart.models.linear import Attributions
from forechart.models.note_wording import is_filler
from forechart.models.sampling import minority_subjects, subject_numbers
from forechart.timeline import Charts

_TERMS_PER_DIRECTION = 15  # in the report
_TERMS_RANKED = 150  # several of these are pieces of one word
_EXPLAINED_MOMENTS = 1000
_MAX_RATE = 0.99  # a term that every chart has can still matter, by how recent it is
_WORDS_PER_NAME = 2
_WORDS_PER_PASSAGE = 3
_MIN_RELATIVE_ATTRIBUTION = 0.25  # of a passage's strongest term, for another to be named
_MAX_PASSAGES = 20  # per moment and label; the others are summed
_MOMENTS_REMEMBERED = 200  # each is asked about once per label
_GAP_AND_PASSAGE = rf"(?s).*?{PASSAGE}"  # the matches leave nothing out, so their lengths add up to offsets


class _Learner(Protocol):
    def attributions(self, rows: FeatureRows) -> Attributions: ...


def driving_terms(
    terms: Terms, data: TrainingData, train: FeatureRows, learners: Mapping[int, _Learner]
) -> pl.DataFrame:
    """Return the terms that most raise and most lower each label's logit, in a sample of the training rows.

    `effect` is about the standard deviation of what a term and its pieces add, with its sign, so a word that is in
    every chart has little. A label that few subjects have is left out, since its terms would describe their charts.
    """
    sample = train.take(np.random.default_rng(data.seed).permutation(len(train))[:_EXPLAINED_MOMENTS])
    subjects = subject_numbers(data.train.moments)
    name = cache(partial(_name, terms, train.first_twins))
    rates = (sample.count_terms(np.ones(len(sample))) / len(sample)).clip(1 / len(sample), _MAX_RATE)
    rows = []
    for label, learner in learners.items():
        if minority_subjects(data.train.outcomes[:, [label]], subjects) > data.suppress_up_to:
            means = learner.attributions(sample).terms.multiply(sample.terms > 0).sum(axis=0) / len(sample)
            effects = means * np.sqrt((1 - rates) / rates)
            rows += [(data.labels[label], *row) for row in _strongest(effects, name)]
    return pl.DataFrame(rows, {"label": pl.String, "term": pl.String, "effect": pl.Float64}, orient="row")


def _name(terms: Terms, first_twins: NDArray[np.intp], column: int) -> str:
    """Name a term by the longest words that always come with it, since no model can tell those apart."""
    twins = (terms.terms[twin] for twin in np.flatnonzero(first_twins == first_twins[column]))
    words = sorted((term for term in twins if " " not in term and PIECE_MARK not in term), key=len, reverse=True)
    return " / ".join([word for word in words if not is_filler(word)][:_WORDS_PER_NAME]) or terms.word(column)


def _strongest(effects: NDArray[np.float64], name: Callable[[int], str]) -> list[tuple[str, float]]:
    by_word: dict[str, float] = defaultdict(float)
    for column in np.argsort(-np.abs(effects), kind="stable")[:_TERMS_RANKED].tolist():
        if effects[column] and not is_filler(name(column)):
            by_word[name(column)] += effects[column]
    ranked = sorted(by_word, key=lambda word: -abs(by_word[word]))
    raising = [word for word in ranked if by_word[word] > 0][:_TERMS_PER_DIRECTION]
    lowering = [word for word in ranked if by_word[word] < 0][:_TERMS_PER_DIRECTION]
    return [(word, by_word[word]) for word in (*raising, *lowering)]


class Passages:
    """The passages of some charts' notes, with their terms."""

    def __init__(self, terms: Terms, charts: Charts) -> None:
        self._terms, self.notes = terms, terms.read(charts)
        notes = charts.events[self.notes.rows]
        passages = notes.select(with_gap=pl.col("text_value").str.extract_all(_GAP_AND_PASSAGE)).with_row_index("note")
        passages = passages.explode("with_gap").drop_nulls("with_gap")
        text, stop = (
            pl.col("with_gap").str.extract(PASSAGE, 0),
            pl.col("with_gap").str.len_chars().cum_sum().over("note"),
        )
        passages = passages.select("note", text=text, start=stop - text.str.len_chars(), stop=stop)
        self._spans = passages.select("start", "stop").to_numpy()
        self._note_of = passages["note"].to_numpy()
        self._texts = passages["text"].str.strip_chars().to_list()
        self._note_types = [readable_name(code, {}) for code in notes["code"]]
        self._mentions = terms.mentions(passages["text"])
        self._visible = dict(zip(charts.moments["row"], terms.visible(self.notes, charts.moments), strict=True))
        self._times = self.notes.times[self._note_of]
        self._latest = lru_cache(_MOMENTS_REMEMBERED)(self._latest_passages)

    def evidence(self, row: int, attributions: NDArray[np.float64]) -> list[EvidenceRow]:
        """Give each term's attribution to the latest passage that has it, for the moment in this `row`."""
        columns = np.flatnonzero(attributions)
        latest = self._latest(row)[columns]
        absent, columns, latest = columns[latest < 0], columns[latest >= 0], latest[latest >= 0]
        shares = np.bincount(latest, attributions[columns]).astype(np.float64)
        named = strongest(shares, _MAX_PASSAGES)
        own_columns = {passage: columns[latest == passage].tolist() for passage in named.tolist()}
        rows = [self._row(passage, own, attributions[own]) for passage, own in own_columns.items()]
        if len(absent):
            rows.append(
                EvidenceRow("notes", "Words that the model looks for", "not found", attributions[absent].sum(), [])
            )
        return rows + remainder_rows(shares, named)

    def _latest_passages(self, row: int) -> NDArray[np.int32]:
        """Return, for each term, the last passage that has it and that the moment may see, or -1."""
        first, stop, since = self._visible[row]
        known = np.arange(*np.searchsorted(self._note_of, [first, stop]))
        visible = known[self._times[known] > since]
        visible = visible[np.argsort(self._times[visible], kind="stable")]
        mentions = self._mentions[visible]
        places = np.repeat(np.arange(len(visible), dtype=np.int32), np.diff(mentions.indptr))
        latest = np.full(len(self._terms.terms), -1, np.int32)
        np.maximum.at(latest, mentions.indices, places)  # many times slower if the two differ in type
        latest[mentions.indices] = visible[latest[mentions.indices]]
        return latest

    def _row(self, passage: int, columns: list[int], attributions: NDArray[np.float64]) -> EvidenceRow:
        """Describe a passage by its note's type, and by the words in it that did most to move the logit its way."""
        text, note = self._texts[passage], self._note_of[passage]
        pulls = attributions * np.sign(attributions.sum())
        by_word: dict[str, float] = defaultdict(float)
        terms, written = self._terms.terms, re.findall(r"[^\W\d_]+", text.lower())
        for column, pull in zip(columns, pulls.tolist(), strict=True):
            by_word[_as_written(terms[column], written)] += pull
        ranked = sorted(by_word, key=lambda word: -by_word[word])[:_WORDS_PER_PASSAGE]
        words = [word for word in ranked if by_word[word] >= _MIN_RELATIVE_ATTRIBUTION * by_word[ranked[0]]]
        source = f"{self._note_types[note]}: {', '.join(words or ranked[:1])}"
        return EvidenceRow(
            "notes", source, text, attributions.sum(), [int(self.notes.rows[note])], *self._spans[passage].tolist()
        )


def _as_written(term: str, words: list[str]) -> str:
    """Return the term or, if it is a piece, the first of a passage's words that has it."""
    if not term.startswith(PIECE_MARK):
        return term
    piece = term.removeprefix(PIECE_MARK)
    return next((word for word in words if piece in word), piece)
