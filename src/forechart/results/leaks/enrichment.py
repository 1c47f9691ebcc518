"""Count the subjects of each class who have each code, worded result and phrase."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy import sparse

from forechart.features.tokens import PIECE_MARK, batches, find_terms, incidence
from forechart.results.leaks.finding import Classes, Flags, excess_p_values
from forechart.results.leaks.sample import Sample
from forechart.timeline.schema import IS_NOTE

_MAX_CHARACTERS_PER_SUBJECT = 200_000  # of their latest notes
_MAX_TERMS_COUNTED = 2_000_000
_PHRASE = pl.col("phrase")
# Of phrases that the same subjects have, a long single word says the most.
PLAINEST_FIRST = (_PHRASE.str.contains(" "), -_PHRASE.str.len_chars().cast(pl.Int64), _PHRASE)


def coded_items(sample: Sample) -> pl.DataFrame:
    """Return each `row` with each of its codes, and with each pair of a code and a worded `result`."""
    columns = ("row", "table", "kind", "code")
    results = sample.codes.select(*columns, result="results").explode("result").drop_nulls("result")
    return pl.concat([sample.codes.select(*columns, result=pl.lit(None, pl.String)), results])


def count_codes(items: pl.DataFrame, classes: Classes) -> pl.DataFrame:
    """Count the `positives` and `negatives` with each `code` and `result`."""
    pairs = items.unique(["row", "code", "result"])
    rows = pairs["row"].to_numpy()
    return (
        pairs.with_columns(positives=classes.positive[rows], negatives=classes.negative[rows])
        .group_by("code", "result")
        .agg(pl.col("positives", "negatives").sum().cast(pl.Int64))
    )


def count_phrases(sample: Sample, classes: Classes, min_positives: int) -> pl.DataFrame:
    """Count the `positives` and `negatives` with each `phrase`, a word or two, that enough positives have."""
    counts = pl.DataFrame(schema={"phrase": pl.String, "positives": pl.Int64})
    for _, has_phrase, phrases in _phrases(sample, classes.positive):
        added = pl.DataFrame({"phrase": phrases, "positives": has_phrase.sum(axis=0, dtype=np.int64)})
        counts = pl.concat([counts, added]).group_by("phrase").sum()
        if counts.height > _MAX_TERMS_COUNTED:
            counts = counts.top_k(_MAX_TERMS_COUNTED // 2, by=["positives", "phrase"])
    counts = counts.filter(pl.col("positives") >= min_positives).sort("phrase")
    negatives = np.zeros(counts.height, np.int64)
    if counts.height:
        for _, has_phrase in _chosen_phrases(sample, classes.negative, counts["phrase"]):
            negatives += has_phrase.sum(axis=0, dtype=np.int64)
    return counts.with_columns(negatives=negatives)


def who_has(sample: Sample, rows: Flags, phrases: pl.Series) -> Flags:
    """Return which of these rows of the sample has which of a few phrases, as a matrix of all rows by phrases."""
    has = np.zeros((sample.size, len(phrases)), bool)
    for numbers, has_phrase in _chosen_phrases(sample, rows, phrases):
        has[numbers] = has_phrase.toarray()
    return has


def with_enrichment(counts: pl.DataFrame, classes: Classes) -> pl.DataFrame:
    """Keep the items that are commoner among positives, and add each class's fraction and a one-sided `p_value`."""
    sizes = int(classes.positive.sum()), int(classes.negative.sum())
    counts = counts.with_columns(
        positive_fraction=pl.col("positives") / sizes[0], negative_fraction=pl.col("negatives") / sizes[1]
    ).filter(pl.col("positive_fraction") > pl.col("negative_fraction"))
    # The test is slow, and many items have the same two counts.
    tables = counts.select("positives", "negatives").unique()
    tables = tables.with_columns(p_value=excess_p_values(tables["positives"], tables["negatives"], *sizes))
    return counts.join(tables, on=["positives", "negatives"])


def _phrases(sample: Sample, rows: Flags) -> Iterator[tuple[np.ndarray, sparse.csr_array, pl.Series]]:
    """Yield batches of these rows: their numbers, a matrix of which has which phrase, and the phrases."""
    for notes in sample.events(IS_NOTE, rows=rows):
        text = pl.col("text_value").unique(maintain_order=True).str.join("\n").str.tail(_MAX_CHARACTERS_PER_SUBJECT)
        texts = notes.group_by("row").agg(text)
        for batch in batches(texts["text_value"].str.len_bytes().to_numpy()):
            has_term, terms = find_terms(texts["text_value"][batch])
            is_phrase = ~terms.str.starts_with(PIECE_MARK)
            yield texts["row"][batch].to_numpy(), has_term[:, is_phrase.arg_true().to_numpy()], terms.filter(is_phrase)


def _chosen_phrases(sample: Sample, rows: Flags, chosen: pl.Series) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    """Yield batches as `_phrases` does, with one column for each of the `chosen`."""
    columns = chosen.to_frame("phrase").with_row_index("column")
    for numbers, has_phrase, phrases in _phrases(sample, rows):
        found = phrases.to_frame("phrase").with_row_index("found").join(columns, on="phrase")
        shape = len(phrases), len(chosen)
        yield numbers, has_phrase @ incidence(found["found"].to_numpy(), found["column"].to_numpy(), shape)
