"""The parts of a sentence that the classifier also reads by themselves, and the reach of a negation."""

import polars as pl

from forechart.tasks.redaction.hashing import tokenise

_NEGATION = (
    r"^(no|not|never|none|neither|nor|nobody|noone|without|deny|denies|denied|denying|negative|neg|n|false|\(-\)|"
    r"declined|declines|unable|doesnt|didnt|dont|isnt|wasnt|arent|hasnt|havent|wont|wouldnt|cant|cannot|"
    r"niega|nego|nega|nunca|jamas|nadie|ni|sin|negativo|negativa|nao|sem|non|ne|pas|jamais|sans|aucun|aucune|"
    r"nie|nicht|kein|keine|verneint|mai|niet|nooit|geen|inte|aldrig|hindi|khong|не|нет|никогда|不|没|沒|否)$"
)
_ENDS_A_NEGATION = r"(?i)^(but|however|after|because)\b"  # "Denies headache after being punched"
_CLAUSE_START = (
    r"(?i)([,;]|\s-\s|\b(?:after|when|because|but|since|while|who|which|that|where|following|s/p|however|"
    r"and (?:she|he|it|has|is|was|her|his))\b)"
)
_BREAK = "\x1e"
_MIN_CLAUSE_TOKENS = 3
_WINDOW_TOKENS = 8
_TOKENS, _CLAUSE = pl.col("tokens"), pl.col("clause")
_IS_NEGATED = _TOKENS.list.eval(pl.element().str.contains(_NEGATION)).list.any()


def is_negated(tokens: pl.Series) -> pl.Series:
    """Return whether each list of tokens has a negation."""
    return tokens.to_frame("tokens").select(_IS_NEGATED).to_series()


def clauses(texts: pl.Series) -> pl.DataFrame:
    """Return the `tokens` of each clause of a text that has several, with the row of that `text`."""
    return _split(texts).filter(_TOKENS.list.len() >= _MIN_CLAUSE_TOKENS)


def stated_clauses(texts: pl.Series) -> pl.DataFrame:
    """Return the clauses that no negation reaches: none in or before them, and no negative answer in the text."""
    opens_scope = _CLAUSE.str.contains(_ENDS_A_NEGATION) | pl.col("text").is_first_distinct()
    parts = _split(texts).with_columns(scope=opens_scope.cum_sum(), is_negated=_IS_NEGATED)
    is_negative_answer = _CLAUSE.str.contains(r"[?:]") & pl.col("is_negated")
    is_reached = pl.col("is_negated").cum_max().over("scope") | is_negative_answer.any().over("text")
    return parts.filter(~is_reached, _TOKENS.list.len() >= _MIN_CLAUSE_TOKENS)


def _split(texts: pl.Series) -> pl.DataFrame:
    parts = texts.str.replace_all(_CLAUSE_START, _BREAK + "${1}").str.split(_BREAK).to_frame("clause")
    parts = parts.with_row_index("text").filter(_CLAUSE.list.len() > 1).explode("clause")
    # The word that joins a clause to its sentence is no part of what it says.
    return parts.with_columns(
        tokens=tokenise(parts["clause"].str.replace(r"^\W*((?i:after|when|because|but|and)\b)?", ""))
    )


def windows(tokens: pl.Series) -> pl.DataFrame:
    """Return the `tokens` of each window of a long text, with the row of that `text`. Windows overlap by half."""
    texts = tokens.to_frame("tokens").with_row_index("text").filter(_TOKENS.list.len() > _WINDOW_TOKENS)
    words = texts.with_columns(position=pl.int_ranges(_TOKENS.list.len())).explode("tokens", "position")
    overlapping = pl.concat(
        words.group_by("text", window=(pl.col("position") + offset) // _WINDOW_TOKENS).agg("tokens")
        for offset in (0, _WINDOW_TOKENS // 2)
    )
    return overlapping.filter(_TOKENS.list.len() > _WINDOW_TOKENS // 2)
