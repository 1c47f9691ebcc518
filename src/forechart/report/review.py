"""Lay out the review page. Unlike the report it has exact counts and quotes charts."""

from collections.abc import Mapping, Sequence

import polars as pl

from forechart.report.blocks import Block, Paragraph, Section, Table, capitalised
from forechart.results.review import RedactionSample, WrongChart


def _table(
    name: str, title: str, frame: pl.DataFrame, columns: Mapping[str, str | pl.Expr], caption: str, numbers: int = 0
) -> Block:
    """Tabulate these `columns`, by heading, of which the last are `numbers`. With no rows, say so."""
    if frame.is_empty():
        return Paragraph("There are none.", title)
    rows = frame.select(**columns).cast(pl.String).fill_null("").rows()
    return Table(name, title, list(columns), rows, caption, text_columns=len(columns) - numbers)


def leaks_section(leaks: pl.DataFrame) -> Section:
    columns = {"Severity": "severity", "Source": "source", "Finding": "finding"}
    return Section("leaks", "Leak checks", [_table("leaks", "Findings", leaks, columns, "")])


def enrichment_section(codes: pl.DataFrame, phrases: pl.DataFrame, names: tuple[str, str]) -> Section:
    """Build the tables of what is commoner with the outcome."""

    def count(column: str) -> pl.Expr:
        percent = (100 * pl.col(f"{column}_fraction")).round().cast(pl.Int64)
        return pl.format("{} ({}%)", f"{column}s", percent)

    counts = {capitalised(names[0]): count("positive"), capitalised(names[1]): count("negative")}
    question = "Does it foretell the outcome, or does it show that someone already knew?"
    blocks = [
        _table(
            "codes",
            "Codes and results",
            codes,
            {"Code": "code", "Description": "description", "Result": "result", **counts},
            f"{question} If someone knew, add the code to [hidden_codes] or [case_codes] in a condition file.",
            numbers=2,
        ),
        _table(
            "phrases",
            "Words and phrases",
            phrases,
            {"Phrase": "phrase", "Example passages": pl.col("passages").list.join("\n"), **counts},
            f"{question} If someone knew, add such a sentence to [examples] in a condition file.",
            numbers=2,
        ),
    ]
    return Section("enriched", f"Most enriched in {names[0]}", blocks)


def redaction_section(sample: RedactionSample) -> Section:
    """Build the tables of what was removed, and of what was kept but came close."""
    sentence, subjects = {"Sentence": "text"}, {"Subjects": "subjects"}
    event = {"Code": "code", "Description": "description", "Result": "text_value"}
    drawn = "These are the commonest, and then some at random."
    blocks = [
        _table(
            "affirming",
            "Sentences that affirm the condition",
            sample.affirming,
            sentence | subjects,
            f"Each ends a case's follow-up or rules out a control. {drawn} List a wrong one under examples.mentions.",
            numbers=1,
        ),
        _table(
            "removed_text",
            "Other removed sentences",
            sample.removed_sentences,
            sentence | {"Rule": "rule"} | subjects,
            f"{drawn} List a wrong one under examples.harmless.",
            numbers=1,
        ),
        _table(
            "kept_text",
            "Kept sentences",
            sample.kept_sentences,
            sentence | subjects,
            "These came closest to being removed. List one that should go under examples.mentions or examples.affirms.",
            numbers=1,
        ),
        _table(
            "removed_events",
            "Removed events",
            sample.removed_events,
            event | subjects | {"Counted as a positive screen": pl.col("positives").fill_null(0)},
            f"{drawn} List a screen that is misjudged under [[screens]].",
            numbers=2,
        ),
        _table(
            "kept_events",
            "Kept events",
            sample.kept_events,
            event | subjects,
            "These came closest to being removed.",
            1,
        ),
    ]
    return Section("redaction", "What redaction removed and kept", blocks)


def errors_section(charts: Sequence[WrongChart], model: str, split: str) -> Section:
    """Build the blinded charts, and after them the key."""
    introduction = (
        f"The model '{model}' got each of these subjects of the {split} wrong. Read the end of the chart as it saw it, "
        "and decide whether you would have flagged the patient. Then open the key."
    )
    name = pl.col("name").str.replace("^NOTE/", "Note: ")
    value = pl.coalesce("text_value", pl.concat_str("numeric_value", "unit", separator=" ", ignore_nulls=True))
    columns: dict[str, str | pl.Expr] = {"Days before": "days_before", "Event": name, "Value or text": value}
    blocks: list[Block] = [Paragraph(introduction if charts else f"The model '{model}' made no error in the {split}.")]
    key = []
    for number, chart in enumerate(charts, start=1):
        blocks.append(_table(f"chart_{number}", f"Chart {number}", chart.events, columns, ""))
        key.append([f"Chart {number}", "a miss" if chart.is_miss else "a false alarm", chart.subject_id])
    if key:
        blocks.append(Table("key", "The key", ["Chart", "What it was", "Subject"], key, text_columns=3, folded=True))
    return Section("errors", "False alarms and misses, blinded", blocks)
