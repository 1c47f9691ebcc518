"""Judge events other than notes, such as diagnoses, orders, flags and flowsheet rows, by their codes and words."""

from collections.abc import Mapping, Sequence

import polars as pl

from forechart.codes.systems import value_of
from forechart.tasks.redaction.detector import Detector
from forechart.timeline import Timeline

# ICD codes go by the lists alone: their titles say "strangulation" of hernias and "abuse" of laxatives.
_IS_ICD = pl.col("code").str.contains(r"^ICD(9|10)(CM|PCS)/")
_WORDING = ["code", "description", "text_value"]
_CODE_IN_WORDS = pl.when(value_of(pl.col("code")).str.contains(r"\p{L}{2}")).then(value_of(pl.col("code")))
_NUMBER_AS_ANSWER = {0.0: "No", 1.0: "Yes"}
IS_ON_A_SCALE = ~pl.col("numeric_value").is_in(list(_NUMBER_AS_ANSWER))


def split_hidden(
    events: pl.DataFrame, descriptions: Mapping[str, str], detector: Detector, hidden_codes: Sequence[str] = ()
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the events that a model may read, and those that are hidden from it.

    An event is hidden if its code is listed, or if its name, its worded result or the two together mention the
    condition. `descriptions` is the data's dictionary of codes.
    """
    # Whatever the classifier makes of a race's name, hiding it would mark out that group.
    wordings = (
        events.filter(pl.col("kind").ne_missing("demographic")).select(_WORDING).unique().with_row_index("wording")
    )
    named = _with_each_description(wordings, descriptions)
    hidden = pl.concat([_listed(named, detector, hidden_codes), _worded(named, detector)])
    keys = wordings.join(hidden, on="wording", how="semi")
    return (
        events.join(keys, on=_WORDING, how="anti", nulls_equal=True, maintain_order="left"),
        events.join(keys, on=_WORDING, how="semi", nulls_equal=True, maintain_order="left"),
    )


def codes_on_a_scale(timeline: Timeline) -> pl.Series:
    """Return the codes that have numbers other than 0 and 1. For them 1 is no "yes", and may even mean "never"."""
    return pl.concat(shard.filter(IS_ON_A_SCALE).select("code").unique() for shard in timeline.shards).collect()["code"]


def positive_screens(
    hidden: pl.DataFrame, descriptions: Mapping[str, str], detector: Detector, on_a_scale: pl.Series
) -> pl.DataFrame:
    """Return the hidden events that record the condition, other than by an ICD code.

    A listed screen is judged by its own rule, and any other event by whether its name and answer affirm it.
    """
    condition, events = detector.condition, hidden.filter(~_IS_ICD).with_row_index("event")
    named = _with_each_description(events, descriptions)
    listed = named.filter(condition.is_screen_result())
    by_rule = listed.filter(condition.is_positive_screen())["event"]

    is_yes_or_no = ~pl.col("code").is_in(on_a_scale.implode())
    number = pl.when(is_yes_or_no).then(pl.col("numeric_value").replace_strict(_NUMBER_AS_ANSWER, default=None))
    answer = pl.coalesce("text_value", number)
    # With no answer, only a diagnosis states anything. "HURT BY PARTNER" may be a row that was left blank.
    others = named.join(listed, on="event", how="anti").filter(answer.is_not_null() | (pl.col("kind") == "diagnosis"))
    best_name = pl.coalesce(pl.col("description").drop_nulls().first(), _CODE_IN_WORDS.first())
    statements = others.group_by("event").agg(
        text=pl.concat_str(best_name, answer.first(), separator=": ", ignore_nulls=True)
    )
    by_wording = statements["event"].filter(detector.judge(statements["text"])["affirms"])
    return events.filter(pl.col("event").is_in(pl.concat([by_rule, by_wording]).implode())).drop("event")


def _with_each_description(rows: pl.DataFrame, descriptions: Mapping[str, str]) -> pl.DataFrame:
    """Return the rows, and after them a copy with the dictionary's description of each that has one."""
    present = [(code, descriptions[code]) for code in rows["code"].unique() if code in descriptions]
    dictionary = pl.DataFrame(present, {"code": pl.String, "description": pl.String}, orient="row")
    return pl.concat([rows, rows.drop("description").join(dictionary, on="code").select(rows.columns)])


def _listed(named: pl.DataFrame, detector: Detector, hidden_codes: Sequence[str]) -> pl.DataFrame:
    """Return each `wording` whose code or screen the condition lists, or whose name has one of its exact phrases."""
    condition, names = detector.condition, named.select("code", "description").unique()
    spelt_out = names.select(pl.concat_str("code", "description", separator=" ", ignore_nulls=True)).to_series()
    is_listed = condition.is_hidden_code() | condition.is_screen_result() | pl.col("code").is_in(hidden_codes)
    listed = names.filter(is_listed | (pl.lit(detector.has_phrase(spelt_out)) & ~_IS_ICD))
    return named.join(listed, on=["code", "description"], how="semi", nulls_equal=True).select("wording")


def _worded(named: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """Return each `wording` whose name, result, or name with its result mentions the condition."""
    result = pl.col("text_value")
    names = [pl.when(~_IS_ICD).then(name) for name in (pl.col("description"), _CODE_IN_WORDS)]
    phrasings = [result, *names, *(name + ": " + result for name in names)]
    texts = pl.concat(named.select("wording", text=phrasing) for phrasing in phrasings).drop_nulls()
    return texts.filter(detector.mentions(texts["text"])).select("wording")
