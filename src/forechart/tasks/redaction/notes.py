"""Taking out of notes what is no clinical content, and what would give the outcome away."""

import re
from collections.abc import Sequence

import polars as pl

from forechart.tasks.redaction.condition import NoteRules

# Letterheads, identifiers, page marks and signatures.
_FURNITURE = (
    r"(?i)^\s*(?:[-=_*#]{3,}\s*$|page \d+( of \d+)?\s*$"
    r"|(?:patient( name)?|name|mrn|unit no|dob|date of birth|account|accession( number)?|date( of service)?|"
    r"admission date|discharge date|attending|author|printed|job#?)\s*[:#].{0,80}$"
    r"|(?:electronically |e-)?(?:co)?signed( by| on|:).{0,120}$|(?:dictated|transcribed|authenticated) (by|on).{0,120}$"
    r"|confidential(?:ity notice)?\b.{0,200}$|final report\s*$)"
)
_HEADER = r"^\s*(?:#+ *([A-Za-z][^:\n]{1,60}?):?\s*$|([A-Za-z][A-Za-z /&()-]{1,40}):|([A-Z][A-Z /&-]{3,40})\s*$)"
# A line break ends a sentence unless the line is long enough to have been wrapped.
_WRAPPED_LINE = 50
_ABBREVIATION = r"(?i)\b(dr|mr|mrs|ms|pt|vs|approx|e\.g|i\.e|hx|yo|y\.o)\. "
_BULLET = r"^\s*([-*•]|\d+[.)]) "
_ANSWER = (
    r"(?i)^\W*((answer|result|response)\W+)?"
    r"(yes([,:].{0,40})?|no|y|n|pos(itive)?|neg(ative)?|denie[sd]|declined|referred|n/a|(score\W*)?\d+)\W*$"
)
_LONGEST_INITIALS = 3
_CUT = "\x1e"
_HELD_DOT = "\x1f"


def any_of(patterns: Sequence[str]) -> str:
    return "(?i)" + ("|".join(f"(?:{pattern})" for pattern in patterns) or r"[^\s\S]")


def names_a_disclosure(text: pl.Expr, rules: NoteRules) -> pl.Expr:
    words = text.str.replace_all(r"[\s_]+", " ").str.replace_all("\u2019", "'")
    return (
        words.str.replace_all(any_of(rules.harmless), "(harmless)")
        .str.contains(any_of(rules.disclosures))
        .fill_null(False)
    )


def _is_one_of(types: Sequence[str]) -> pl.Expr:
    parts = [re.escape(re.sub(r"[\s_-]+", " ", name)).replace("\\ ", " ") for name in types]
    patterns = [part if len(part) > _LONGEST_INITIALS else rf"\b{part}\b" for part in parts]
    return pl.col("code").str.replace_all(r"[\s_-]+", " ").str.contains(any_of(patterns))


def sentences(notes: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """Each sentence, with its `note`'s row number and the `rule` that removes it, if one does."""
    line, header = pl.col("line"), pl.col("header")
    lines = (
        notes.select(
            note=pl.int_range(pl.len()),
            left_out=_is_one_of(rules.leave_out) | names_a_disclosure(pl.col("code"), rules),
            report=_is_one_of(rules.reports),
            line=_with_headers_on_new_lines(pl.col("text_value"), rules).str.split("\n"),
        )
        .explode("line")
        .with_columns(header=pl.coalesce(*(line.str.extract(_HEADER, group) for group in (1, 2, 3))).str.strip_chars())
        .with_columns(
            safe=header.str.contains(f"^(?:{any_of(rules.safe_sections)})$"),
            reason=header.str.contains(f"^(?:{any_of(rules.reason_sections)})$"),
            furniture=line.str.contains(_FURNITURE),
        )
    )
    # Inside a safe section "LUNGS:" is a subheading, and so only a known or near-known reason header ends it.
    reason_like = header.str.contains(r"(?i)hist|hx|dicat|reason|clinic|diagnos|symptom|complaint|condition")
    in_safe = pl.when("safe").then(True).when(pl.col("reason") | reason_like).then(False)
    in_findings = pl.when("safe").then(header.str.contains("(?i)^(find|impr|concl)")).forward_fill().over("note")
    unknown_header = header.is_not_null() & ~in_findings.fill_null(False)
    lines = lines.with_columns(state=pl.coalesce(in_safe, pl.when(unknown_header).then(False)))
    # A report may be filed under its study's name, such as "CT head".
    has_report_sections = header.str.contains("(?i)^findings").any() & (pl.col("safe").sum() > 1)
    sectioned = (
        has_report_sections | (pl.col("report").first() & (pl.col("safe") | pl.col("reason") | reason_like).any())
    ).over("note")
    is_blank = line.str.strip_chars() == ""
    awaits_text = pl.when(~is_blank).then(line.str.contains(r":\s*$")).forward_fill()
    in_reason = pl.when(header.is_not_null()).then("reason").when(is_blank & ~awaits_text).then(False)
    rule = (
        pl.when("left_out")
        .then(pl.lit("note type left out"))
        .when("furniture")
        .then(pl.lit("header or footer"))
        .when(
            in_reason.forward_fill().over("note")
            | (sectioned & ~pl.col("state").forward_fill().over("note").fill_null(False))
        )
        .then(pl.lit("reason for the exam"))
    )
    lines = lines.with_columns(rule=rule)
    runs_on = (
        (
            (line.shift().str.len_chars() >= _WRAPPED_LINE)
            | line.str.contains(r"^\s*[a-z]")
            | line.shift().str.contains(r"([:?,]|\b(a|the|by|of|with|and|her|his|their))\s*$")
        )
        & header.is_null()
        & ~is_blank
        & ~line.str.contains(_BULLET)
        & pl.col("rule").eq_missing(pl.col("rule").shift())
        & (pl.col("note") == pl.col("note").shift())
    )
    paragraphs = (
        lines.with_columns(paragraph=(~runs_on.fill_null(False)).cum_sum())
        .group_by("paragraph", maintain_order=True)
        .agg(pl.col("note", "rule").first(), line.str.join(" "))
    )
    # A question keeps its answer: "Afraid of a partner? Yes." goes as one.
    cut = (
        line.str.replace_all(r"\s+", " ")
        .str.replace_all(_ABBREVIATION, f"${{1}}{_HELD_DOT} ")
        .str.replace_all(r"([.!][\"')]?) ", f"${{1}}{_CUT}")
    )
    found = paragraphs.select("note", "rule", text=cut.str.replace_all(_HELD_DOT, ".").str.split(_CUT)).explode("text")
    found = found.with_columns(pl.col("text").str.strip_chars()).filter(pl.col("text") != "")
    # A screen's answer goes with its question, and a list with its heading.
    text, named = pl.col("text"), pl.col("named")
    leading = pl.when(~text.str.contains(_ANSWER)).then(named).forward_fill().over("note")
    heading = pl.when(~text.str.contains(_BULLET)).then(named & text.str.ends_with(":")).forward_fill().over("note")
    found = found.with_columns(named=names_a_disclosure(text, rules))
    disclosure = pl.when(named | leading | heading).then(pl.lit("disclosure sentence"))
    return found.with_columns(rule=pl.coalesce("rule", disclosure))


def _with_headers_on_new_lines(text: pl.Expr, rules: NoteRules) -> pl.Expr:
    """Exports often flatten a report to one line."""
    known = "|".join((*rules.safe_sections, *rules.reason_sections, "history"))
    after_a_sentence = text.str.replace_all(rf"([.!?]) +((?i:{known})|[A-Z][A-Z ]{{3,30}}):", "${1}\n${2}:")
    return after_a_sentence.str.replace_all(
        r"([a-z0-9)]|\b[A-Z]{2,}) +((?:CLINICAL |PATIENT )?HISTORY|(?:CLINICAL )?INDICATIONS?|REASON FOR [A-Z ]+|"
        r"TECHNIQUE|FINDINGS|IMPRESSION):",
        "${1}\n${2}:",
    )


def redact(notes: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """The notes with what is left of their text. Spacing is made uniform, so no gap shows where text was."""
    kept = sentences(notes, rules).filter(pl.col("rule").is_null())
    texts = kept.group_by("note").agg(pl.col("text").str.join(" "))
    return notes[texts["note"]].with_columns(text_value=texts["text"])
