"""Count the subjects of each class who have each code, worded result and phrase."""

import polars as pl

from forechart.results.leaks.finding import Classes, excess_p_values
from forechart.results.leaks.sample import Sample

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


def count_phrases(sample: Sample, classes: Classes) -> pl.DataFrame:
    """Count the `positives` and `negatives` with each `phrase`, and give its `column` in the sample's phrases."""
    phrases = sample.phrases
    counts = {"positives": phrases.count(classes.positive), "negatives": phrases.count(classes.negative)}
    return pl.DataFrame({"phrase": phrases.names, **counts}).with_row_index("column")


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
