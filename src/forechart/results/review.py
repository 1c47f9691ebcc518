"""The tables that a clinician reviews before a screen is trusted. They quote charts, so they are patient data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from forechart.codes.icd import describe_with_fallback
from forechart.features.tokens import PASSAGE
from forechart.results.leaks.enrichment import PLAINEST_FIRST, coded_items, count_codes, count_phrases, with_enrichment
from forechart.results.leaks.finding import Classes
from forechart.results.leaks.sample import Sample
from forechart.tasks.redaction.events import codes_on_a_scale, positive_screens
from forechart.tasks.redaction.notes import DISCLOSURE_RULE, sentences
from forechart.tasks.redaction.rules import Redaction
from forechart.timeline import Timeline
from forechart.timeline.schema import EVENTS, IS_NOTE, MIN_SUBJECTS

_ROWS = 40  # of each table
_ROWS_PER_OTHER_RULE = 8
_SIGNIFICANCE = 0.01
_PASSAGES_PER_PHRASE = 3
_CHARTS_PER_KIND_OF_ERROR = 10
_EVENTS_PER_CHART, _NOTES_PER_CHART = 15, 4
_SUBJECTS = pl.col("subject_id").n_unique().alias("subjects")
_EVENT_KEY = ["code", "description", "text_value"]
_IS_RECORDED = ~pl.col("kind").is_in(["demographic", "group", "site"]) & ~pl.col("code").str.starts_with("VISIT_END/")


def enriched_codes(sample: Sample, classes: Classes) -> pl.DataFrame:
    """Return the codes and worded results that are most clearly commoner with the outcome."""
    counts = count_codes(coded_items(sample).filter(_IS_RECORDED), classes).filter(pl.col("positives") >= MIN_SUBJECTS)
    enriched = _ranked(counts, classes, "code", "result").head(_ROWS)
    return enriched.with_columns(description=_described(enriched["code"], sample.timeline))


def _ranked(counts: pl.DataFrame, classes: Classes, *ties: str | pl.Expr) -> pl.DataFrame:
    """Keep what is clearly commoner with the outcome, in the order of the lower 95% limit of its relative risk."""
    positives, negatives = pl.col("positives") + 0.5, pl.col("negatives") + 0.5
    lower_limit = (positives / negatives).log() - 1.96 * (1 / positives + 1 / negatives).sqrt()
    return with_enrichment(counts, classes).filter(pl.col("p_value") < _SIGNIFICANCE).sort(-lower_limit, *ties)


def _described(codes: pl.Series, timeline: Timeline) -> pl.Series:
    descriptions = describe_with_fallback(codes.unique(), timeline.descriptions())
    return codes.replace_strict(descriptions, default=None, return_dtype=pl.String)


def enriched_phrases(sample: Sample, classes: Classes) -> pl.DataFrame:
    """Return the phrases that are most clearly commoner with the outcome, with `passages` that have them.

    A phrase is left out if its first passage is already shown, so that one sentence does not fill the table.
    """
    counts = count_phrases(sample, classes).filter(pl.col("positives") >= MIN_SUBJECTS)
    candidates = _ranked(counts, classes, *PLAINEST_FIRST).head(10 * _ROWS)
    found: list[list[str]] = [[] for _ in range(candidates.height)]
    for notes in sample.events(IS_NOTE, rows=classes.positive):
        passages = notes["text_value"].str.extract_all(PASSAGE).explode().str.strip_chars().unique(maintain_order=True)
        for shown, words in zip(found, candidates["phrase"], strict=True):
            if len(shown) < _PASSAGES_PER_PHRASE:
                pattern = r"(?i)(^|\P{L})" + r"\W+".join(map(re.escape, words.split())) + r"($|\P{L})"
                shown += (
                    passages.filter(passages.str.contains(pattern)).head(_PASSAGES_PER_PHRASE - len(shown)).to_list()
                )
    with_passages = candidates.with_columns(passages=pl.Series(found, dtype=pl.List(pl.String)))
    return with_passages.filter(pl.col("passages").list.first().is_first_distinct()).head(_ROWS)


@dataclass(frozen=True)
class RedactionSample:
    """What redaction removed and kept in some charts. Each table has the number of `subjects` with each row."""

    affirming: pl.DataFrame  # text
    removed_sentences: pl.DataFrame  # text, rule
    kept_sentences: pl.DataFrame  # text
    removed_events: pl.DataFrame  # code, description, text_value, positives
    kept_events: pl.DataFrame  # code, description, text_value


def redaction_sample(rules: Redaction, timeline: Timeline, subjects: pl.Series, seed: int) -> RedactionSample:
    """Sample what is removed from these subjects' charts, and find what is kept but came closest to removal."""
    descriptions, texts, coded = timeline.descriptions(), [], []
    on_a_scale = codes_on_a_scale(timeline)
    for events in [pl.DataFrame(schema=EVENTS), *timeline.events(subjects=subjects)]:
        notes = events.filter(IS_NOTE)
        split = sentences(notes, rules.detector)
        split = split.with_columns(notes["subject_id"].gather(split["note"]))
        texts.append(split.group_by("text", "rule", "affirms").agg(_SUBJECTS))
        kept, hidden = rules.split_hidden(events.filter(~IS_NOTE, _IS_RECORDED), descriptions)
        positive = positive_screens(hidden, descriptions, rules.detector, on_a_scale)
        for fate, rows in {"kept": kept, "removed": hidden, "positive": positive}.items():
            coded.append(rows.group_by(_EVENT_KEY).agg(_SUBJECTS).with_columns(fate=pl.lit(fate)))
    text = pl.concat(texts).group_by("text", "rule", "affirms").sum()
    rows = pl.concat(coded).group_by(*_EVENT_KEY, "fate").sum()
    rows = rows.with_columns(pl.col("description").fill_null(_described(rows["code"], timeline)))
    positives = rows.filter(fate="positive").select(*_EVENT_KEY, positives="subjects")
    name = pl.concat_str(pl.coalesce("description", "code"), "text_value", separator=": ", ignore_nulls=True)
    removed = text.drop_nulls("rule").filter(~pl.col("affirms")).sort("rule")
    by_rule = [
        _common_and_random(part, seed, _ROWS if rule == DISCLOSURE_RULE else _ROWS_PER_OTHER_RULE)
        for (rule,), part in removed.group_by("rule", maintain_order=True)
    ]
    return RedactionSample(
        affirming=_common_and_random(text.filter("affirms"), seed),
        removed_sentences=pl.concat([removed.clear(), *by_rule]),
        kept_sentences=_nearest_to_removal(text.filter(pl.col("rule").is_null()), rules, seed),
        removed_events=_common_and_random(
            rows.filter(fate="removed").join(positives, on=_EVENT_KEY, how="left", nulls_equal=True), seed
        ),
        kept_events=_nearest_to_removal(
            rows.filter(~pl.col("code").str.starts_with("ICD"), fate="kept").with_columns(text=name), rules, seed
        ),
    )


def _common_and_random(rows: pl.DataFrame, seed: int, most: int = _ROWS) -> pl.DataFrame:
    """Return the rows that most subjects have, and as many of the others at random."""
    shuffled = rows.sort(pl.all()).sample(fraction=1, shuffle=True, seed=seed)
    numbered = shuffled.with_row_index("draw").sort("subjects", descending=True, maintain_order=True)
    return pl.concat([numbered[: most // 2], numbered[most // 2 :].sort("draw")[: most // 2]]).drop("draw")


def _nearest_to_removal(kept: pl.DataFrame, rules: Redaction, seed: int) -> pl.DataFrame:
    if rules.classifier is None:
        return _common_and_random(kept, seed)
    scored = kept.with_columns(strength=rules.classifier.strength(kept["text"]))
    return scored.sort("strength", "text", descending=[True, False]).head(_ROWS)


@dataclass(frozen=True)
class WrongChart:
    """A subject whom a model got wrong, with the end of the chart that it read."""

    subject_id: str
    is_miss: bool  # or else a false alarm
    events: pl.DataFrame


def wrong_charts(prepared: Timeline, predictions: pl.DataFrame, threshold: float, seed: int) -> Iterator[WrongChart]:
    """Yield false alarms and misses in a random order, each at the moment of the subject's highest probability."""
    highest = predictions.drop_nulls(["probability", "outcome"]).sort("outcome", "probability", "prediction_time")
    highest = highest.unique("subject_id", keep="last").sort("subject_id").with_columns(is_miss=pl.col("outcome") == 1)
    wrong = highest.filter((pl.col("probability") >= threshold) != pl.col("is_miss"))
    drawn = wrong.sample(fraction=1, shuffle=True, seed=seed).group_by("is_miss").head(_CHARTS_PER_KIND_OF_ERROR)
    drawn = drawn.sort("subject_id")[np.random.default_rng(seed).permutation(drawn.height)]
    for moment in drawn.iter_slices(1):
        (chart,) = next(prepared.charts(moment))
        events = chart.events.filter(_IS_RECORDED)
        events = events.with_columns(name=_described(events["code"], prepared).fill_null(events["code"]))
        latest = pl.concat(
            [events.filter(~IS_NOTE).tail(_EVENTS_PER_CHART), events.filter(IS_NOTE).tail(_NOTES_PER_CHART)]
        )
        days_before = (chart.prediction_time - pl.col("time")).dt.total_days()
        yield WrongChart(
            moment["subject_id"][0], moment["is_miss"][0], latest.sort("time").with_columns(days_before=days_before)
        )
