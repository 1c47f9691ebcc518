"""Divide a note's lines into sentences, also where an export has flattened the note or nobody typed a full stop."""

import polars as pl

_MIN_WRAPPED_LINE_LENGTH = 50
_STARTS_IN_LOWER_CASE = r"^\s*[a-z]"
_UNFINISHED = r"[:?,]|\b(?i:a|the|by|of|with|and|her|his|their|that|was|is|been|or|from)"  # no sentence ends so
LIST_ITEM = r"^\s*([-*•]|\d+[.)]) "

# Control characters that serve as temporary marks while a paragraph is split.
_BREAK = "\x1e"
PROTECTED_DOT = "\x1f"

_ABBREVIATION = r"(?i)\b(dr|mr|mrs|ms|pt|vs|approx|e\.g|i\.e|hx|yo|y\.o)\.(\s|(?-i:[A-Z]))"
# A sentence ends between the two groups of each. A question mark ends none, so a question keeps its answer.
_SENTENCE_ENDS = (
    r"""([.!]["')\u201d]?)(\s)""",
    r"([\u3002\uff01\u0964])()",  # the full stops of Chinese, Japanese and Hindi
    r"(\p{Ll}{2}[.!])(~?\p{Lu})",  # "pain.Husband"
    r"([?:] ?(?i:yes|no|negative|positive|denies))( \p{Lu}\p{Ll})",  # an answer runs into what follows
    r"([^\s|])((?:\s{2,}|\t)[\p{Lu}*-]|\s*[•¶]|\s\|\s)",  # what is left of a line break
)
# A run of over `_MAX_WORDS` is many sentences with no stops, and is cut into pieces.
_MAX_WORDS = 50
_PIECE = r"((?:\S+ ){8,20}?\S+[,;]|(?:\S+ ){20}\S+) "


def split_into_sentences(lines: pl.DataFrame) -> pl.DataFrame:
    """Return one row per sentence, as `text`, with its `note` and `rule`.

    `in_list_item` marks the sentences of a list, and `runs_on` a piece that continues the row before it.
    """
    return _cut_long_runs(_split_paragraphs(_join_wrapped_lines(lines)))


def _join_wrapped_lines(lines: pl.DataFrame) -> pl.DataFrame:
    """Join each line to the previous one if it continues it, and return one row per `paragraph`.

    A line break ends a sentence, unless the line looks wrapped or unfinished.
    """
    line, previous_line = pl.col("line"), pl.col("line").shift()
    looks_like_continuation = (
        (previous_line.str.len_chars() >= _MIN_WRAPPED_LINE_LENGTH)
        | previous_line.str.contains(rf"({_UNFINISHED})\s*$")
        | line.str.contains(_STARTS_IN_LOWER_CASE)
    )
    starts_new_block = pl.col("header").is_not_null() | is_blank(line) | line.str.contains(LIST_ITEM)
    has_same_note = pl.col("note") == pl.col("note").shift()
    has_same_rule = pl.col("rule").eq_missing(pl.col("rule").shift())
    continues = (looks_like_continuation & ~starts_new_block & has_same_note & has_same_rule).fill_null(False)
    return (
        lines.with_columns(paragraph_number=(~continues).cum_sum())
        .group_by("paragraph_number", maintain_order=True)
        .agg(pl.col("note", "rule").first(), paragraph=line.str.strip_chars().str.join(" "))
    )


def _split_paragraphs(paragraphs: pl.DataFrame) -> pl.DataFrame:
    """Return one row per sentence, as `text`. The dot of an abbreviation such as "Mr." ends no sentence."""
    text = pl.col("paragraph").str.replace_all(rf"({_UNFINISHED})(\s\s+|\t)", "${1} ")
    text = text.str.replace_all(_ABBREVIATION, "${1}" + PROTECTED_DOT + "${2}")
    text = text.str.replace_all(PROTECTED_DOT + r"\s\s+", PROTECTED_DOT + " ")
    for end in _SENTENCE_ENDS:
        text = text.str.replace_all(end, "${1}" + _BREAK + "${2}")
    text = text.str.replace_all(PROTECTED_DOT, ".", literal=True).str.replace_all(r"\s{2,}|[\s-- ]", " ")
    rows = paragraphs.select(
        "note", "rule", in_list_item=pl.col("paragraph").str.contains(LIST_ITEM), text=text.str.split(_BREAK)
    ).explode("text")
    return rows.with_columns(pl.col("text").str.strip_chars(" |")).filter(pl.col("text") != "")


def _cut_long_runs(sentences: pl.DataFrame) -> pl.DataFrame:
    """Cut each overlong sentence at its commas or else by length, so that a disclosure takes only a piece with it."""
    text = pl.col("text")
    long_run = pl.when(text.str.count_matches(" ", literal=True) >= _MAX_WORDS).then(text)
    pieces = pl.coalesce(long_run.str.replace_all(_PIECE, "${1}" + _BREAK), text).str.split(_BREAK)
    rows = sentences.with_row_index("sentence").with_columns(text=pieces).explode("text")
    return rows.with_columns(runs_on=~pl.col("sentence").is_first_distinct()).drop("sentence")


def is_blank(line: pl.Expr) -> pl.Expr:
    return line.str.strip_chars() == ""


def carry_forward(value: pl.Expr) -> pl.Expr:
    """Fill each null with the last value before it in the same note."""
    return value.forward_fill().over("note")
