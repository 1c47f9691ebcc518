"""Remove from notes their boilerplate, and any text that would give the outcome away.

`sentences` runs the steps in order. The first steps work on one row per line, and the last on one row per sentence.
In both, the column `note` is the row number of the note that the text came from.
"""

import re
from collections.abc import Sequence

import polars as pl

from forechart.tasks.redaction.condition import NoteRules

# Letterheads, identifiers, page marks and signatures. Each pattern is matched at the start of a line, in any case.
_BOILERPLATE_PATTERNS = (
    r"[-=_*#]{3,}\s*$",  # a horizontal rule
    r"page \d+( of \d+)?\s*$",
    (
        r"(?:patient( name)?|name|mrn|unit no|dob|date of birth|account|accession( number)?|date( of service)?|"
        r"admission date|discharge date|attending|author|printed|job#?)\s*[:#].{0,80}$"
    ),
    r"(?:electronically |e-)?(?:co)?signed( by| on|:).{0,120}$",
    r"(?:dictated|transcribed|authenticated) (by|on).{0,120}$",
    r"confidential(?:ity notice)?\b.{0,200}$",
    r"final report\s*$",
)
_BOILERPLATE_LINE = rf"(?i)^\s*(?:{'|'.join(_BOILERPLATE_PATTERNS)})"

# The three ways to write a section header. Each pattern captures the header's name.
_MARKDOWN_HEADER = r"^\s*#+ *([A-Za-z][^:\n]{1,60}?):?\s*$"  # "## Findings"
_COLON_HEADER = r"^\s*([A-Za-z][A-Za-z /&()-]{1,40}):"  # "Findings: No fracture."
_CAPITALS_HEADER = r"^\s*([A-Z][A-Z /&-]{3,40})\s*$"  # "FINDINGS"

# Headers in the middle of a line.
_ANY_NAME_IN_CAPITALS = r"[A-Z][A-Z ]{3,30}"
_END_OF_WORD = r"[a-z0-9)]|\b[A-Z]{2,}"
_COMMON_REPORT_HEADERS = (
    r"(?:CLINICAL |PATIENT )?HISTORY|(?:CLINICAL )?INDICATIONS?|REASON FOR [A-Z ]+|TECHNIQUE|FINDINGS|IMPRESSION"
)

# What a header's name says about its section. Fragments are used so that a misspelt name still matches.
_REASON_FRAGMENTS = r"(?i)hist|hx|dicat|reason|clinic|diagnos|symptom|complaint|condition"
_HEADER_WITH_SUBHEADINGS = r"(?i)^(find|impr|concl)"
_FINDINGS_HEADER = r"(?i)^findings"

# Where lines and sentences end.
_MIN_WRAPPED_LINE_LENGTH = 50
_STARTS_IN_LOWER_CASE = r"^\s*[a-z]"
_ENDS_WITH_COLON = r":\s*$"
_ENDS_UNFINISHED = r"([:?,]|\b(a|the|by|of|with|and|her|his|their))\s*$"
_LIST_ITEM = r"^\s*([-*•]|\d+[.)]) "
_ABBREVIATION = r"(?i)\b(dr|mr|mrs|ms|pt|vs|approx|e\.g|i\.e|hx|yo|y\.o)\. "
# A question mark ends no sentence, so a question keeps its answer: "Afraid of a partner? Yes." is removed as one.
_SENTENCE_END = r"([.!][\"')]?) "
# Control characters that serve as temporary marks while a paragraph is split.
_SENTENCE_BREAK = "\x1e"
_PROTECTED_DOT = "\x1f"

# A sentence that is only an answer, such as "No." or "Result: positive".
_BARE_ANSWER = (
    r"(?i)^\W*((answer|result|response)\W+)?"
    r"(yes([,:].{0,40})?|no|y|n|pos(itive)?|neg(ative)?|denie[sd]|declined|referred|n/a|(score\W*)?\d+)\W*$"
)

_MATCHES_NOTHING = r"[^\s\S]"
_WORD_SEPARATORS = r"[\s_-]+"
_MAX_INITIALS_LENGTH = 3


def redact(notes: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """Return the notes with only the sentences that no rule removes. A note with none left is dropped.

    Spacing is made uniform, so that no gap shows where text was.
    """
    kept = sentences(notes, rules).filter(pl.col("rule").is_null())
    texts = kept.group_by("note").agg(pl.col("text").str.join(" "))
    return notes[texts["note"]].with_columns(text_value=texts["text"])


def sentences(notes: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """Split notes into sentences, and say which rule removes each.

    Returns one row per sentence, with its `note`, its `text`, the `rule` that removes it (null if it is kept),
    and `named`, which says whether the sentence itself names a disclosure.
    """
    lines = _split_into_lines(notes, rules)
    lines = _find_headers(lines)
    lines = _classify_headers(lines, rules)
    lines = _mark_reason_sections(lines)
    lines = _mark_safe_sections(lines)
    lines = _mark_sectioned_reports(lines)
    lines = _apply_line_rules(lines)
    paragraphs = _join_wrapped_lines(lines)
    return _apply_disclosure_rule(_split_into_sentences(paragraphs), rules)


def mentions_disclosure(text: pl.Expr, rules: NoteRules) -> pl.Expr:
    """Check whether text matches a disclosure pattern, once its harmless phrases are masked."""
    normalised = text.str.replace_all(r"[\s_]+", " ").str.replace_all("\u2019", "'")
    masked = normalised.str.replace_all(any_of(rules.harmless), "(harmless)")
    return masked.str.contains(any_of(rules.disclosures)).fill_null(False)


def any_of(patterns: Sequence[str]) -> str:
    """Combine patterns into one that matches any of them, in any case. No patterns match nothing."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns)
    return "(?i)" + (alternatives or _MATCHES_NOTHING)


def _split_into_lines(notes: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """Return one row per `line`, with whether its note's type is left out and whether it is that of a report."""
    note_type = pl.col("code")
    return notes.select(
        note=pl.int_range(pl.len()),
        is_left_out_type=_type_contains_any(note_type, rules.leave_out) | mentions_disclosure(note_type, rules),
        is_report_type=_type_contains_any(note_type, rules.reports),
        line=_put_headers_on_new_lines(pl.col("text_value"), rules).str.split("\n"),
    ).explode("line")


def _type_contains_any(note_type: pl.Expr, names: Sequence[str]) -> pl.Expr:
    """Check whether a note's type contains any of the names. Initials such as "sw" must be a whole word."""
    patterns = []
    for name in names:
        words = re.sub(_WORD_SEPARATORS, " ", name)
        pattern = re.escape(words).replace("\\ ", " ")
        if len(pattern) <= _MAX_INITIALS_LENGTH:
            pattern = rf"\b{pattern}\b"
        patterns.append(pattern)
    return note_type.str.replace_all(_WORD_SEPARATORS, " ").str.contains(any_of(patterns))


def _put_headers_on_new_lines(text: pl.Expr, rules: NoteRules) -> pl.Expr:
    """Start a new line at each header in the middle of a line. Exports often flatten a report to one line."""
    known_names = "|".join((*rules.safe_sections, *rules.reason_sections, "history"))
    header_after_sentence = rf"([.!?]) +((?i:{known_names})|{_ANY_NAME_IN_CAPITALS}):"
    header_after_word = rf"({_END_OF_WORD}) +({_COMMON_REPORT_HEADERS}):"
    with_line_break = "${1}\n${2}:"
    text = text.str.replace_all(header_after_sentence, with_line_break)
    return text.str.replace_all(header_after_word, with_line_break)


def _find_headers(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `header`: the name of the section that a line starts, or null if it starts none."""
    line = pl.col("line")
    header = pl.coalesce(
        line.str.extract(_MARKDOWN_HEADER),
        line.str.extract(_COLON_HEADER),
        line.str.extract(_CAPITALS_HEADER),
    )
    return lines.with_columns(header=header.str.strip_chars())


def _classify_headers(lines: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """Add whether each header is listed as safe, is listed as giving the reason for an exam, or resembles that."""
    header = pl.col("header")
    return lines.with_columns(
        is_safe_header=header.str.contains(f"^(?:{any_of(rules.safe_sections)})$").fill_null(False),
        is_reason_header=header.str.contains(f"^(?:{any_of(rules.reason_sections)})$").fill_null(False),
        resembles_reason_header=header.str.contains(_REASON_FRAGMENTS).fill_null(False),
    )


def _mark_reason_sections(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `in_reason_section`, which is true from a reason header up to the next header or blank line.

    Blank lines that directly follow a colon do not end the section, because its text is still to come.
    """
    line = pl.col("line")
    is_blank = _is_blank(line)
    lines = lines.with_columns(awaits_text=_carry_forward(pl.when(~is_blank).then(line.str.contains(_ENDS_WITH_COLON))))
    section_change = (
        pl.when(pl.col("is_reason_header"))
        .then(True)
        .when(pl.col("header").is_not_null())
        .then(False)
        .when(is_blank & ~pl.col("awaits_text"))
        .then(False)
    )
    return lines.with_columns(in_reason_section=_carry_forward(section_change).fill_null(False)).drop("awaits_text")


def _mark_safe_sections(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `in_safe_section`, which is true from a safe header up to the next header that is not safe.

    After findings, impressions or conclusions, a header such as "LUNGS:" is a subheading. There the section
    ends only at a reason header, or at one that resembles it.
    """
    header, is_safe_header = pl.col("header"), pl.col("is_safe_header")
    allows_subheadings = _carry_forward(pl.when(is_safe_header).then(header.str.contains(_HEADER_WITH_SUBHEADINGS)))
    lines = lines.with_columns(allows_subheadings=allows_subheadings.fill_null(False))
    section_change = (
        pl.when(is_safe_header)
        .then(True)
        .when(pl.col("is_reason_header") | pl.col("resembles_reason_header"))
        .then(False)
        .when(header.is_not_null() & ~pl.col("allows_subheadings"))
        .then(False)
    )
    in_safe_section = _carry_forward(section_change).fill_null(False)
    return lines.with_columns(in_safe_section=in_safe_section).drop("allows_subheadings")


def _mark_sectioned_reports(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `in_sectioned_report`, which is true for every line of a report that is divided into sections."""
    is_report_header = pl.col("is_safe_header") | pl.col("is_reason_header") | pl.col("resembles_reason_header")
    is_report_by_type = pl.col("is_report_type").first() & is_report_header.any()
    # A report may be filed under its study's name, such as "CT head", so its headers alone can identify it.
    has_findings = pl.col("header").str.contains(_FINDINGS_HEADER).any()
    has_several_safe_headers = pl.col("is_safe_header").sum() > 1
    is_report_by_headers = has_findings & has_several_safe_headers
    return lines.with_columns(in_sectioned_report=(is_report_by_type | is_report_by_headers).over("note"))


def _apply_line_rules(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `rule`: the first rule that removes the whole line, or null. A sectioned report keeps only safe sections."""
    in_unsafe_part_of_report = pl.col("in_sectioned_report") & ~pl.col("in_safe_section")
    rule = (
        pl.when(pl.col("is_left_out_type"))
        .then(pl.lit("note type left out"))
        .when(pl.col("line").str.contains(_BOILERPLATE_LINE))
        .then(pl.lit("header or footer"))
        .when(pl.col("in_reason_section") | in_unsafe_part_of_report)
        .then(pl.lit("reason for the exam"))
    )
    return lines.with_columns(rule=rule)


def _join_wrapped_lines(lines: pl.DataFrame) -> pl.DataFrame:
    """Join each line to the previous one if it continues it, and return one row per `paragraph`.

    A line break ends a sentence, unless the line looks wrapped or unfinished.
    """
    line, previous_line = pl.col("line"), pl.col("line").shift()
    looks_like_continuation = (
        (previous_line.str.len_chars() >= _MIN_WRAPPED_LINE_LENGTH)
        | previous_line.str.contains(_ENDS_UNFINISHED)
        | line.str.contains(_STARTS_IN_LOWER_CASE)
    )
    starts_new_block = pl.col("header").is_not_null() | _is_blank(line) | line.str.contains(_LIST_ITEM)
    has_same_note = pl.col("note") == pl.col("note").shift()
    has_same_rule = pl.col("rule").eq_missing(pl.col("rule").shift())
    continues = (looks_like_continuation & ~starts_new_block & has_same_note & has_same_rule).fill_null(False)
    return (
        lines.with_columns(paragraph_number=(~continues).cum_sum())
        .group_by("paragraph_number", maintain_order=True)
        .agg(pl.col("note", "rule").first(), paragraph=line.str.join(" "))
    )


def _split_into_sentences(paragraphs: pl.DataFrame) -> pl.DataFrame:
    """Return one row per sentence, as `text`. The dot of an abbreviation such as "Mr." ends no sentence."""
    text = pl.col("paragraph").str.replace_all(r"\s+", " ")
    text = text.str.replace_all(_ABBREVIATION, "${1}" + _PROTECTED_DOT + " ")
    text = text.str.replace_all(_SENTENCE_END, "${1}" + _SENTENCE_BREAK)
    text = text.str.replace_all(_PROTECTED_DOT, ".")
    rows = paragraphs.select(
        "note", "rule", in_list_item=pl.col("paragraph").str.contains(_LIST_ITEM), text=text.str.split(_SENTENCE_BREAK)
    ).explode("text")
    return rows.with_columns(pl.col("text").str.strip_chars()).filter(pl.col("text") != "")


def _apply_disclosure_rule(sentence_rows: pl.DataFrame, rules: NoteRules) -> pl.DataFrame:
    """Give the disclosure `rule` to each sentence that names a disclosure and has no rule yet.

    A screen's answer is removed with its question, and a list with its heading.
    """
    text, names_disclosure = pl.col("text"), pl.col("named")
    sentence_rows = sentence_rows.with_columns(named=mentions_disclosure(text, rules))

    # A bare answer takes the verdict of the last sentence that was not one.
    is_bare_answer = text.str.contains(_BARE_ANSWER)
    answers_disclosure = _carry_forward(pl.when(~is_bare_answer).then(names_disclosure))

    # Every sentence of a list item takes the verdict of the last sentence before the list, if that ends with a colon.
    is_list_item = pl.col("in_list_item") | text.str.contains(_LIST_ITEM)
    is_disclosure_heading = names_disclosure & text.str.ends_with(":")
    is_under_disclosure_heading = _carry_forward(pl.when(~is_list_item).then(is_disclosure_heading))

    is_disclosure = names_disclosure | answers_disclosure | is_under_disclosure_heading
    disclosure_rule = pl.when(is_disclosure).then(pl.lit("disclosure sentence"))
    return sentence_rows.with_columns(rule=pl.coalesce("rule", disclosure_rule))


def _carry_forward(value: pl.Expr) -> pl.Expr:
    """Fill each null with the last value before it in the same note."""
    return value.forward_fill().over("note")


def _is_blank(line: pl.Expr) -> pl.Expr:
    return line.str.strip_chars() == ""
