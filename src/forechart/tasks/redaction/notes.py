"""Remove from notes their boilerplate, and any text that would give the outcome away.

`_sentences_of_batch` runs the steps in order. The first work on one row per line, and the last on one row per sentence.
In both, the column `note` is the row number of the note that the text came from.
"""

import re
from collections.abc import Sequence

import polars as pl

from forechart.batching import text_batches
from forechart.tasks.redaction.condition import NoteRules
from forechart.tasks.redaction.detector import Detector, any_of
from forechart.tasks.redaction.splitting import PROTECTED_DOT, carry_forward, is_blank, split_into_sentences
from forechart.tasks.redaction.verdicts import judge_sentences

DISCLOSURE_RULE = "sentence about the condition"
LEFT_OUT_RULE = "note type left out"
BOILERPLATE_RULE = "header or footer"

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

# A line break as HTML, RTF, HL7 or an escaped string writes it, or with a carriage return.
_MARKED_LINE_BREAK = r"(?i:</?(?:br|p|div|li|tr|h\d)\b[^<>]{0,80}>)|\\par\b|\\\.br\\|(?:\\r)?\\n|\r\n?"

# Headers in the middle of a line.
_ANY_NAME_IN_CAPITALS = r"[A-Z][A-Z ]{3,30}"
_END_OF_WORD = r"[a-z0-9)]|\b[A-Z]{2,}"
_COMMON_REPORT_HEADERS = (
    r"(?:CLINICAL |PATIENT )?HISTORY|(?:CLINICAL )?INDICATIONS?|REASON FOR [A-Z ]+|TECHNIQUE|FINDINGS|IMPRESSION"
)
_HEADER_AFTER_GAP = r"([^\s:])(?:[ \t]{2,}|\t| \| )([A-Z][A-Za-z/&-]*(?: [A-Za-z/&-]+){0,4}):"
# The word before must be in lower case, or "Safety Plan:" would be cut in two.
_COMMON_HEADER_AFTER_WORD = (
    r"(\b[a-z]+|[\d).]) (CC|HPI|PMH|PSH|ROS|SH|FH|PE|A/P|MDM|[SOAP]|"
    r"(?:Chief [Cc]omplaint|(?:Past |Social |Family )?(?:[Mm]edical )?H(?:istory|x)|Social|"
    r"(?:Physical )?Exam(?:ination)?|Vitals|Labs|Imaging|Meds|Medications|Allergies|"
    r"Subjective|Objective|Assessment|Impression|Plan|Dispo(?:sition)?)):"
)

# What a header's name says about its section. Fragments are used so that a misspelt name still matches.
_REASON_FRAGMENTS = r"(?i)hist|hx|dicat|reason|clinic|diagnos|symptom|complaint|condition"
_HEADER_WITH_SUBHEADINGS = r"(?i)^(find|impr|concl)"
_FINDINGS_HEADER = r"(?i)^findings"

_ENDS_WITH_COLON = r":\s*$"

_WORD_SEPARATORS = r"[\s_-]+"
_MAX_INITIALS_LENGTH = 3


def redact(notes: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """Return the notes with only the sentences that no rule removes. A note with none left is dropped.

    Spacing is made uniform, so that no gap shows where text was.
    """
    return with_kept_sentences(notes, sentences(notes, detector))


def with_kept_sentences(notes: pl.DataFrame, judged: pl.DataFrame) -> pl.DataFrame:
    """Do as `redact`, given the notes' `sentences`."""
    kept = judged.filter(pl.col("rule").is_null())
    texts = kept.group_by("note").agg(pl.col("text").str.join(" "))
    return notes[texts["note"]].with_columns(text_value=texts["text"])


def sentence_offsets(text: str, own_sentences: Sequence[str]) -> list[list[int]]:
    """Return where in a note each character of each of its sentences lies, white space apart.

    Splitting changes only spacing and marks, so the sentences' other characters are found in their order.
    """
    text = re.sub(_MARKED_LINE_BREAK, lambda mark: " " * len(mark[0]), text).replace(PROTECTED_DOT, ".")
    offset = -1
    return [
        [offset := text.index(character, offset + 1) for character in "".join(one.split())] for one in own_sentences
    ]


def sentences(notes: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """Split notes into sentences, and say which rule removes each.

    Returns one row per sentence, with its `note`, its `text`, the `rule` that removes it (null if it is kept),
    whether it `mentions` the condition, and whether it `affirms` that the patient has the condition.
    """
    batches = list(text_batches(notes["text_value"])) or [slice(0, 0)]
    return pl.concat(
        _sentences_of_batch(notes[batch], detector).with_columns(pl.col("note") + batch.start) for batch in batches
    )


def _sentences_of_batch(notes: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    rules = detector.condition.notes
    lines = _split_into_lines(notes, detector)
    lines = _find_headers(lines)
    lines = _classify_headers(lines, rules)
    lines = _mark_reason_sections(lines)
    lines = _mark_safe_sections(lines)
    lines = _mark_sectioned_reports(lines)
    lines = _apply_line_rules(lines)
    judged = judge_sentences(split_into_sentences(lines), detector)
    disclosure_rule = pl.when("mentions").then(pl.lit(DISCLOSURE_RULE))
    return judged.with_columns(rule=pl.coalesce("rule", disclosure_rule))


def _split_into_lines(notes: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """Return one row per `line`, with whether its note's type is left out and whether it is that of a report."""
    return notes.select(
        *judge_note_types(notes, detector),
        note=pl.int_range(pl.len()),
        line=_put_headers_on_new_lines(pl.col("text_value"), detector.condition.notes).str.split("\n"),
    ).explode("line")


def judge_note_types(notes: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """Return whether each note's `code` `is_left_out_type`, and whether it `is_report_type`."""
    rules, note_type = detector.condition.notes, pl.col("code")
    is_named_for_it = detector.mentions(notes["code"].str.strip_prefix("NOTE/"))
    return notes.select(
        is_left_out_type=_type_contains_any(note_type, rules.leave_out) | pl.lit(is_named_for_it),
        is_report_type=_type_contains_any(note_type, rules.reports),
    )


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
    text = text.str.replace_all(_MARKED_LINE_BREAK, "\n")
    known_names = "|".join((*rules.safe_sections, *rules.reason_sections, "history"))
    header_after_sentence = rf"([.!?]) +((?i:{known_names})|{_ANY_NAME_IN_CAPITALS}):"
    header_after_word = rf"({_END_OF_WORD}) +({_COMMON_REPORT_HEADERS}):"
    for header in (_HEADER_AFTER_GAP, header_after_sentence, header_after_word, _COMMON_HEADER_AFTER_WORD):
        text = text.str.replace_all(header, "${1}\n${2}:")
    return text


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
    awaits_text = carry_forward(pl.when(~is_blank(line)).then(line.str.contains(_ENDS_WITH_COLON)))
    lines = lines.with_columns(awaits_text=awaits_text)
    section_change = (
        pl.when(pl.col("is_reason_header"))
        .then(True)
        .when(pl.col("header").is_not_null())
        .then(False)
        .when(is_blank(line) & ~pl.col("awaits_text"))
        .then(False)
    )
    return lines.with_columns(in_reason_section=carry_forward(section_change).fill_null(False)).drop("awaits_text")


def _mark_safe_sections(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `in_safe_section`, which is true from a safe header up to the next header that is not safe.

    After findings, impressions or conclusions, a header such as "LUNGS:" is a subheading. There the section
    ends only at a reason header, or at one that resembles it.
    """
    header, is_safe_header = pl.col("header"), pl.col("is_safe_header")
    allows_subheadings = carry_forward(pl.when(is_safe_header).then(header.str.contains(_HEADER_WITH_SUBHEADINGS)))
    lines = lines.with_columns(allows_subheadings=allows_subheadings.fill_null(False))
    section_change = (
        pl.when(is_safe_header)
        .then(True)
        .when(pl.col("is_reason_header") | pl.col("resembles_reason_header"))
        .then(False)
        .when(header.is_not_null() & ~pl.col("allows_subheadings"))
        .then(False)
    )
    in_safe_section = carry_forward(section_change).fill_null(False)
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
        .then(pl.lit(LEFT_OUT_RULE))
        .when(pl.col("line").str.contains(_BOILERPLATE_LINE))
        .then(pl.lit(BOILERPLATE_RULE))
        .when(pl.col("in_reason_section") | in_unsafe_part_of_report)
        .then(pl.lit("reason for the exam"))
    )
    return lines.with_columns(rule=rule)
