import itertools
import math
import re

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forechart import batching
from forechart.features import term_counts
from forechart.features.terms import Terms
from forechart.features.tokens import find_terms
from support import moments_at, note, stay, timeline_of

pytestmark = pytest.mark.quick

WORDS = ["no", "fever", "Fevers", "pneumonia", "85YOF", "лихорадка", ".", ",", "\n"]
texts = st.lists(
    st.tuples(st.sampled_from(WORDS), st.sampled_from([" ", " ", "  ", "-", ""])).map("".join), max_size=8
).map("".join)


def obvious_terms(text):
    found = set()
    for phrase in re.split(r"[.,\n]", text.lower()):
        words = re.findall(r"[^\W\d]+|\d+", phrase)
        found |= {*words, *map(" ".join, itertools.pairwise(words))}
        found |= {f"…{word[at : at + 5]}" for word in words if word.isalpha() for at in range(len(word) - 4)}
    return found


def terms_of(*texts):
    found, names = find_terms(pl.Series(texts, dtype=pl.String))
    return [set(names.filter(row)) for row in found.toarray()]


@given(st.lists(texts, max_size=4))
def test_terms_are_those_of_an_obvious_loop(some):
    assert terms_of(*some) == [obvious_terms(text) for text in some]


def test_a_text_has_the_same_terms_however_it_was_saved():
    plain, *others = terms_of("Café au lait\nfine", "CAFE\u0301\u00a0au  lait\r\n\ufb01ne", "café\tau lait \n fine")
    assert others == [plain, plain]
    assert "बुखार है" in terms_of("बुखार है")[0]


def test_long_words_are_cut_and_missing_texts_have_no_terms():
    found, names = find_terms(pl.Series([None, f"{'a' * 40}b {'a' * 40}c", "", "Fevers"]), pieces=False)
    assert [set(names.filter(row)) for row in found.toarray()] == [
        set(),
        {"a" * 40, f"{'a' * 40} {'a' * 40}"},
        set(),
        {"fevers"},
    ]
    assert names.is_unique().all()


def cohort_of(texts, shards=1):
    events = [note(text, at, subject=str(subject)) for subject, own in enumerate(texts) for at, text in enumerate(own)]
    moments = pl.concat([moments_at(5, subject=str(subject)) for subject in range(len(texts))])
    return timeline_of(events, shards=shards), moments


@pytest.mark.parametrize("shards", [1, 3])
def test_a_term_is_kept_only_if_more_subjects_than_the_limit_share_it(shards, monkeypatch):
    monkeypatch.setattr(batching, "_BYTES_PER_BATCH", 20)
    # Four have "rare", one of them many times over. All would have "late", but after their moments.
    texts = [["seen", *["rare" if subject < 4 else "ok"] * 5, "late"] for subject in range(5)]
    assert Terms.fit(*cohort_of(texts, shards), 4, "0h", recency=True).terms == ["seen"]
    assert Terms.fit(*cohort_of(texts, shards), 3, "0h", recency=True).terms == ["seen", "rare"]
    assert Terms.fit(*cohort_of(texts, shards), 5, "0h", recency=True) is None


def test_counting_in_bounded_memory_keeps_the_common_terms_and_no_rare_one(monkeypatch):
    monkeypatch.setattr(batching, "_BYTES_PER_BATCH", 200)
    monkeypatch.setattr(term_counts, "_MAX_TERMS_COUNTED", 40)
    texts = [[f"ill. {subject}. {subject // 4 + 1000}"] for subject in range(200)]
    assert Terms.fit(*cohort_of(texts), 10, "0h", recency=True).terms == ["ill"]


VOCABULARY = Terms(terms=["fever", "…fever", "no fever", "pneumonia"], per_subject=1, lookback="24h", recency=True)
hours = st.sampled_from([0, 30, 76, 100, 111, 112, 140, 900])


@given(st.lists(st.tuples(texts, hours, st.sampled_from([0, 40])), max_size=6), st.lists(hours, min_size=1, max_size=4))
def test_each_moment_has_the_terms_known_by_then_faded_by_their_age(notes, times):
    timeline = timeline_of(
        [note(f"{text} x", at, known=at + delay) for text, at, delay in notes], [stay("a", 100, None)]
    )
    asked = [(now, name) for now in times for name in (None, "a")]
    for charts in timeline.charts(pl.concat([moments_at(now, stay=name) for now, name in asked])):
        matrix = VOCABULARY.matrix(VOCABULARY.read(charts), charts.moments).toarray()
        for row, values in zip(charts.moments["row"], matrix, strict=True):
            now, name = asked[row]
            since = 76 if name and now >= 100 else 0
            seen = [(obvious_terms(text), now - at) for text, at, delay in notes if at >= since and at + delay <= now]
            ages = [min((age for found, age in seen if term in found), default=None) for term in VOCABULARY.terms]
            expected = [0 if age is None else 1 / (1 + int(math.log2(1 + age // 12)) / 5) for age in ages]
            assert values == pytest.approx(expected)


def test_a_piece_is_shown_as_a_word_only_if_that_word_is_shared_too():
    terms = VOCABULARY.model_copy(update={"terms": ["…neumo", "…xyzzy", "no pneumonia", "pneumonia"]})
    assert [terms.word(0), terms.word(1)] == ["pneumonia", "…xyzzy…"]
