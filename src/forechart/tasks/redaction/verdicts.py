"""Judge a note's sentences, some of which mean nothing alone: an answer, a list's item, or a piece of a long run."""

import polars as pl

from forechart.tasks.redaction.detector import Detector
from forechart.tasks.redaction.splitting import LIST_ITEM, carry_forward

# A sentence that is only an answer, such as "No." or "Result: positive".
_BARE_ANSWER = (
    r"(?i)^\W*((answer|result|response)\W+)?"
    r"(yes([,:].{0,40})?|no|y|n|pos(itive)?|neg(ative)?|denie[sd]|declined|referred|n/a|(score\W*)?\d+)\W*$"
)
_ITEM_NUMBER = r"^\d+\.$"
_TEXT, _MENTIONS, _AFFIRMS = pl.col("text"), pl.col("mentions"), pl.col("affirms")
_IS_ANSWER, _IS_ITEM, _RUNS_ON = pl.col("is_answer"), pl.col("is_item"), pl.col("runs_on")


def judge_sentences(sentences: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """Return each sentence's `note`, `rule` and `text`, with whether it `mentions` the condition and `affirms` it."""
    rows = _with_context(sentences).hstack(detector.judge(sentences["text"]))
    joint = detector.judge(rows["context"] + " " + rows["text"])
    rows = rows.with_columns(joint_mentions=joint["mentions"], joint_affirms=joint["affirms"])
    rows = rows.with_columns(mentions=_mentions_alone_or_jointly(), affirms=_affirms_in_context())
    return rows.select("note", "rule", "text", "affirms", mentions=_MENTIONS | _follows_a_mention())


def _with_context(sentences: pl.DataFrame) -> pl.DataFrame:
    """Add the `context` that a sentence needs, if any: its question, its list's heading, or the piece before it."""
    rows = sentences.with_columns(
        is_answer=_TEXT.str.contains(_BARE_ANSWER) & ~pl.col("note").is_first_distinct() & ~_numbers_an_item(),
        is_item=pl.col("in_list_item") | _TEXT.str.contains(LIST_ITEM),
    )
    before_list = carry_forward(pl.when(~_IS_ITEM).then(_TEXT))
    is_under_heading = _IS_ITEM & before_list.str.ends_with(":")
    return rows.with_columns(
        context=pl.when(_IS_ANSWER | _RUNS_ON).then(_TEXT.shift()).when(is_under_heading).then(before_list)
    )


def _numbers_an_item() -> pl.Expr:
    """Return whether a sentence is only the "3." that starts an item of a list, which looks like a score."""
    in_item = pl.col("in_list_item")
    continues_an_item = (
        in_item & ~_TEXT.str.contains(f"{_ITEM_NUMBER}|{LIST_ITEM}") & ~pl.col("note").is_first_distinct()
    )
    return in_item & _TEXT.str.contains(_ITEM_NUMBER) & _of_next(continues_an_item)


def _mentions_alone_or_jointly() -> pl.Expr:
    """Return whether a sentence mentions the condition, or is one of two that do so only together."""
    only_together = pl.col("joint_mentions") & ~_MENTIONS & ~_MENTIONS.shift(fill_value=False)
    return _MENTIONS | only_together | _of_next(only_together & (_IS_ANSWER | _RUNS_ON))


def _affirms_in_context() -> pl.Expr:
    """Return whether a sentence affirms the condition, once its context or its answer has had its say."""
    jointly = pl.col("joint_affirms")
    return (
        pl.when(_RUNS_ON)
        .then(_AFFIRMS & jointly)
        .when(pl.col("context").is_not_null())
        .then(jointly)
        .otherwise(_AFFIRMS & ~_of_next(_IS_ANSWER & ~jointly))
    )


def _follows_a_mention() -> pl.Expr:
    """Return whether a sentence answers a mention, or is in a list under one."""
    answers_mention = carry_forward(pl.when(~_IS_ANSWER).then(_MENTIONS))
    is_listed_under_mention = carry_forward(pl.when(~_IS_ITEM).then(_MENTIONS & _TEXT.str.ends_with(":")))
    return (answers_mention | is_listed_under_mention).fill_null(False)


def _of_next(value: pl.Expr) -> pl.Expr:
    return value.shift(-1, fill_value=False)
