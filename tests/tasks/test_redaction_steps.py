"""Each step of note redaction by itself. test_rules.py tests them together, with the bundled rules."""

import polars as pl
import pytest

from forechart import batching
from forechart.tasks.redaction import notes, splitting, verdicts
from forechart.tasks.redaction.condition import Condition, NoteRules
from forechart.tasks.redaction.detector import Detector, any_of

RULES = NoteRules(
    leave_out=("social work", "sw"),
    reports=("radiol",),
    safe_sections=("exam", "findings", "impression"),
    reason_sections=("indication",),
    disclosures=("abuse", "doesn't feel safe"),
    harmless=("alcohol abuse",),
)
DETECTOR = Detector(Condition(name="own", notes=RULES), None)


def notes_of(*texts, note_type="ed"):
    return pl.DataFrame({"text_value": texts}).with_columns(code=pl.lit(f"NOTE/{note_type}"))


def classified_lines(*texts, note_type="ed"):
    lines = notes._split_into_lines(notes_of(*texts, note_type=note_type), DETECTOR)
    return notes._classify_headers(notes._find_headers(lines), RULES)


def lines_where(lines, column):
    return lines.filter(column)["line"].to_list()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Reports ABUSE.", True),
        ("doesn\u2019t_feel  safe", True),
        ("Alcohol abuse.", False),
        ("Alcohol abuse and other abuse.", True),
        (None, False),
    ],
)
def test_a_disclosure_counts_unless_it_is_part_of_a_harmless_phrase(text, expected):
    assert DETECTOR.mentions(pl.Series([text], dtype=pl.String)).item() is expected


def test_no_patterns_match_nothing():
    assert not pl.Series(["", "anything"]).str.contains(any_of([])).any()


def test_each_line_keeps_the_number_of_its_note():
    lines = notes._split_into_lines(notes_of("One\nTwo", "Three"), DETECTOR)
    assert lines.select("note", "line").rows() == [(0, "One"), (0, "Two"), (1, "Three")]


@pytest.mark.parametrize(
    ("note_type", "is_left_out", "is_report"),
    [
        ("Social_Work consult", True, False),
        ("sw note", True, False),
        ("swallow study", False, False),
        ("abuse screen", True, False),
        ("radiology", False, True),
    ],
)
def test_note_types_are_recognised(note_type, is_left_out, is_report):
    lines = notes._split_into_lines(notes_of("Text.", note_type=note_type), DETECTOR)
    assert lines.select("is_left_out_type", "is_report_type").row(0) == (is_left_out, is_report)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Fell. Findings: None.", "Fell.\nFindings: None."),
        ("Fell. LUNGS: Clear.", "Fell.\nLUNGS: Clear."),
        ("left wrist INDICATION: Fell", "left wrist\nINDICATION: Fell"),
        ("CC: wrist pain  Home life: fine", "CC: wrist pain\nHome life: fine"),
        ("CC: wrist pain Social: smokes Plan: ice", "CC: wrist pain\nSocial: smokes\nPlan: ice"),
        ("Made a Safety Plan: yes", "Made a Safety Plan: yes"),
        ("Fell. She said: it hurts.", "Fell. She said: it hurts."),
    ],
)
def test_a_header_within_a_line_starts_a_new_line(text, expected):
    assert pl.select(notes._put_headers_on_new_lines(pl.lit(text), RULES)).item() == expected


def test_headers_are_found_in_three_forms():
    lines = pl.DataFrame({"line": ["## Findings", " Findings : None.", "FINDINGS ", "Findings are normal."]})
    assert notes._find_headers(lines)["header"].to_list() == ["Findings", "Findings", "FINDINGS", None]


def test_a_listed_header_must_match_whole_and_a_misspelt_reason_is_noticed():
    lines = classified_lines("EXAM:\nEXAM REASON:\nINDICATION:\nIDICATION:\nAn exam for an indication.")
    assert lines_where(lines, "is_safe_header") == ["EXAM:"]
    assert lines_where(lines, "is_reason_header") == ["INDICATION:"]
    assert lines_where(lines, "resembles_reason_header") == ["EXAM REASON:", "INDICATION:", "IDICATION:"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Before.\nINDICATION: Fell\nat home.\nPLAN: Ice."], ["INDICATION: Fell", "at home."]),
        (["INDICATION: Fell.\n\nAfter."], ["INDICATION: Fell."]),
        (["INDICATION:\n\nFell.\n\nAfter."], ["INDICATION:", "", "Fell."]),
        (["INDICATION: Fell.", "Another note."], ["INDICATION: Fell."]),
    ],
)
def test_where_a_reason_section_ends(texts, expected):
    assert lines_where(notes._mark_reason_sections(classified_lines(*texts)), "in_reason_section") == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Before.\nEXAM: Wrist,\nleft.\nSTORY: Fell."], ["EXAM: Wrist,", "left."]),
        (["FINDINGS:\nBONES: Intact."], ["FINDINGS:", "BONES: Intact."]),
        (["FINDINGS:\nHX: Fell.\nBONES: Intact."], ["FINDINGS:"]),
        (["FINDINGS: None.", "Another note."], ["FINDINGS: None."]),
    ],
)
def test_where_a_safe_section_ends(texts, expected):
    assert lines_where(notes._mark_safe_sections(classified_lines(*texts)), "in_safe_section") == expected


@pytest.mark.parametrize(
    ("note_type", "text", "expected"),
    [
        ("radiology", "Before.\nHISTORY: Fell.", True),
        ("radiology", "No fracture.", False),
        ("wrist", "FINDINGS: None.\nIMPRESSION: Normal.", True),
        ("wrist", "FINDINGS: None.", False),
        ("ed", "EXAM: Normal.\nIMPRESSION: Sprain.", False),
    ],
)
def test_a_sectioned_report_is_known_by_its_type_or_its_headers(note_type, text, expected):
    lines = notes._mark_sectioned_reports(classified_lines(text, note_type=note_type))
    assert set(lines["in_sectioned_report"]) == {expected}


@pytest.mark.parametrize(
    ("line", "marks", "rule"),
    [
        ("MRN: 12", ["is_left_out_type"], "note type left out"),
        ("MRN: 12", ["in_reason_section"], "header or footer"),
        ("Electronically signed by A. Doctor", [], "header or footer"),
        ("Fell.", ["in_reason_section"], "reason for the exam"),
        ("Fell.", ["in_sectioned_report"], "reason for the exam"),
        ("Fell.", ["in_sectioned_report", "in_safe_section"], None),
        ("Fell.", [], None),
    ],
)
def test_a_line_gets_the_first_rule_that_applies(line, marks, rule):
    columns = ("is_left_out_type", "in_reason_section", "in_sectioned_report", "in_safe_section")
    lines = pl.DataFrame({"line": line, **{column: column in marks for column in columns}})
    assert notes._apply_line_rules(lines)["rule"].item() == rule


@pytest.mark.parametrize(
    ("first", "second", "differences", "is_joined"),
    [
        ("Short", "Next", {}, False),
        ("x" * 50, "Next", {}, True),
        ("Short", "next", {}, True),
        ("Hit by her", "Husband", {}, True),
        ("Hit by her", "- Item", {}, False),
        ("Hit by her", "", {}, False),
        ("Hit by her", "PLAN:", {"header": [None, "PLAN"]}, False),
        ("Hit by her", "Page 1", {"rule": [None, "header or footer"]}, False),
        ("Hit by her", "Husband", {"note": [0, 1]}, False),
    ],
)
def test_which_lines_are_joined(first, second, differences, is_joined):
    lines = pl.DataFrame({"line": [first, second], "note": 0, "header": None, "rule": None, **differences})
    expected = [f"{first} {second}"] if is_joined else [first, second]
    assert splitting._join_wrapped_lines(lines)["paragraph"].to_list() == expected


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        (' One.  "Two!" Three', ["One.", '"Two!"', "Three"]),
        ("Hit by Mr. Smith. Ice.", ["Hit by Mr. Smith.", "Ice."]),
        ("Afraid? Yes. Ice.", ["Afraid? Yes.", "Ice."]),
        ("Wrist pain.Fell on ice.", ["Wrist pain.", "Fell on ice."]),
        ("Hit by Mr.Smith and Dr.  Jones", ["Hit by Mr.Smith and Dr. Jones"]),
        ("Wrist pain  Fell on ice\tIce applied | X-ray", ["Wrist pain", "Fell on ice", "Ice applied", "X-ray"]),
        ("Hit by her  Husband", ["Hit by her Husband"]),
        ("Afraid?   No Smokes? Yes", ["Afraid? No", "Smokes? Yes"]),
        ("手首が痛い。転んだ。", ["手首が痛い。", "転んだ。"]),
        (" ", []),
    ],
)
def test_where_a_sentence_ends(paragraph, expected):
    paragraphs = pl.DataFrame({"note": 0, "rule": None, "paragraph": paragraph})
    assert splitting._split_paragraphs(paragraphs)["text"].to_list() == expected


@pytest.mark.parametrize(
    ("texts", "note_numbers", "kept"),
    [
        (["Abuse screen.", "Positive.", "Smokes.", "Yes."], 0, ["Smokes.", "Yes."]),
        (["Abuse screen:", "- Seen alone", "Plan:", "- Ice"], 0, ["Plan:", "- Ice"]),
        (["Denies abuse.", "- Ice"], 0, ["- Ice"]),
        (["Abuse screen.", "Positive."], [0, 1], ["Positive."]),
    ],
)
def test_a_disclosure_takes_its_answers_and_its_list_with_it(texts, note_numbers, kept):
    rows = pl.DataFrame({"text": texts, "note": note_numbers, "rule": None, "in_list_item": False, "runs_on": False})
    assert verdicts.judge_sentences(rows, DETECTOR).filter(~pl.col("mentions"))["text"].to_list() == kept


@pytest.mark.parametrize("items", ["1. Seen alone\n2. Shelter list given", "- Seen alone. Tearful.\n- Leaflet given"])
def test_every_sentence_of_a_list_goes_with_its_heading(items):
    redacted = notes.redact(notes_of(f"Wrist pain.\nAbuse screen:\n{items}\n\nIce applied."), DETECTOR)
    assert redacted["text_value"].item() == "Wrist pain. Ice applied."


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("1. Asthma\n2. Reports abuse\n3. Reflux", "1. Asthma 2. 3. Reflux"),
        ("1. Abuse screen. 3.\n2. Reflux", "1. 2. Reflux"),
    ],
)
def test_the_number_of_the_next_item_is_no_answer_to_a_disclosure(text, kept):
    assert notes.redact(notes_of(text), DETECTOR)["text_value"].item() == kept


def test_a_disclosure_keeps_an_earlier_rule():
    assert notes.sentences(notes_of("INDICATION: Abuse."), DETECTOR)["rule"].item() == "reason for the exam"


@pytest.mark.parametrize("words_before", range(30, 55))
def test_a_long_run_with_no_stops_loses_only_the_pieces_that_hold_the_disclosure(words_before):
    text = "ache " * words_before + "doesn't feel safe " + "cough " * 60
    left = notes.redact(notes_of(text), DETECTOR)["text_value"].item().split()
    assert set(left) == {"ache", "cough"} and len(left) >= words_before + 60 - 42


def test_redaction_leaves_no_gap_and_no_empty_note():
    redacted = notes.redact(notes_of("Pain.\n\nReports abuse.\n\nIce.", "Abuse."), DETECTOR)
    assert redacted["text_value"].to_list() == ["Pain. Ice."]


def test_batches_of_notes_are_judged_as_all_at_once(monkeypatch):
    several = notes_of("Any abuse:", "No.", "", "Seen.\n- abuse\n- cough", "INDICATION: fall", "Any abuse?\nYes. Well.")
    at_once = notes.sentences(several, DETECTOR)
    monkeypatch.setattr(batching, "_BYTES_PER_BATCH", 12)
    assert notes.sentences(several, DETECTOR).equals(at_once)
    assert notes.sentences(several.clear(), DETECTOR).schema == at_once.schema
