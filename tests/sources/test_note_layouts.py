"""Notes that are split over lines, ended by a marker, or stored as RTF."""

import random
from datetime import datetime

import polars as pl
import pytest

from forechart.errors import InputError
from forechart.reading import delimited
from forechart.sources import note_lines, read_timeline
from forechart.study.data import Data
from forechart.timeline.schema import NEVER
from support import read, write_files

LINES = "subject_id,NOTE_ID,LINE,time,note_type,text\n"
NINE, NEXT_DAY = datetime(2022, 3, 1, 9), datetime(2022, 3, 2, 9)
AT = "2022-03-01 08:00"
RTF = r"{\rtf1\ansi{\fonttbl{\f0 Arial;}}\f0\fs20 Her hus\-band\~left.\par Caf\'e9 \u-10179?\u-8704? \{x\}\par }"
PLAIN = "Her husband left.\nCafé 😀 {x}"


def texts(timeline):
    return timeline.select()["text_value"].to_list()


def test_shuffled_lines_in_several_files_give_the_notes_that_were_split(tmp_path, monkeypatch):
    monkeypatch.setattr(note_lines, "_BUFFER_BYTES", 5000)
    draw = random.Random(0)
    notes = {(f"s{n % 7}", n // 7): "".join(draw.choices("ab c\n", k=60)).strip() for n in range(40)}
    lines = [
        (subject, note, float(number + 1), datetime(2022, 3, 1, 8), "progress", text[start : start + 5])
        for (subject, note), text in notes.items()
        for number, start in enumerate(range(0, len(text), 5))
    ]
    draw.shuffle(lines)
    table = pl.DataFrame(lines, LINES.strip().split(","), orient="row")
    (tmp_path / "notes").mkdir()
    table[:200].write_csv(tmp_path / "notes" / "1.csv")
    table[200:450].write_parquet(tmp_path / "notes" / "2.parquet")
    table[440:].write_csv(tmp_path / "notes" / "3.csv")
    for folder in (None, tmp_path / "timeline"):
        timeline = read_timeline(Data(format="tables", path=tmp_path), folder)
        found = timeline.select().select("subject_id", "text_value").rows()
        assert sorted(found) == sorted((subject, text) for (subject, _), text in notes.items())
        assert timeline.ledger.tables["notes"].dropped == {"repeats a line of its note": 10}
    assert not list((tmp_path / "timeline").glob("staged*"))


@pytest.mark.parametrize(
    ("second", "versions"),
    [
        (f"{AT},2022-03-01 09:00:20", [("ab", datetime(2022, 3, 1, 9, 0, 20), None)]),
        (f"{AT},2022-03-01 08:30", [("ab", NINE, None)]),
        (",", [("ab", NINE, None)]),
        (f"{AT},2022-03-02 09:00", [("a", NINE, NEXT_DAY), ("ab", NEXT_DAY, None)]),
        (f"{AT},", [("a", NINE, None), ("ab", NEVER, None)]),
    ],
)
def test_a_note_is_read_as_it_stood_at_each_time(tmp_path, second, versions):
    header = "subject_id,note_id,line,note_type,text,time,known_at"
    write_files(tmp_path, notes=f"{header}\na,1,2,,b,{second}\na,1,1,Progress,a,{AT},2022-03-01 09:00\n")
    notes = read(tmp_path).select().sort("known_at")
    assert notes.select("text_value", "known_at", "withdrawn_at").rows() == versions
    assert notes.select("code", "time").unique().rows() == [("NOTE/progress", datetime(2022, 3, 1, 8))]


def test_a_type_on_the_first_line_holds_for_the_whole_note(tmp_path):
    write_files(tmp_path, notes=f"{LINES}a,1,1,{AT},7,x\na,1,2,{AT},,y\na,2,1,{AT},8,p\na,2,2,{AT},,q\n")
    mapping = {"files": "notes", "values": {"note_type": {7: "ignore", 8: "radiology"}}, "line_separator": "\n"}
    notes = read(tmp_path, notes=mapping).select()
    assert notes.select("text_value", "known_at").rows() == [("p\nq", datetime(2022, 3, 1, 11))]


def test_rows_with_no_note_id_stay_apart_and_a_lost_line_is_warned_of(tmp_path):
    write_files(tmp_path, notes=f"{LINES}a,,1,{AT},P,x\na,,1,{AT},P,y\na,1,1,{AT},P,z\na,1,3,{AT},P,!\n")
    timeline = read(tmp_path)
    assert texts(timeline) == ["x", "y", "z!"]
    assert "1 notes lack some of their lines" in timeline.ledger.warnings()[0]


@pytest.mark.parametrize(
    ("row", "message"), [("1,1", "a different text"), ("1,two", "whole numbers"), (",2", "no note")]
)
def test_lines_that_cannot_be_ordered_stop(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read(write_files(tmp_path, notes=f"{LINES}a,1,1,{AT},P,x\na,{row},{AT},P,y\n"))


@pytest.mark.parametrize("width", [7, 1000])
def test_rtf_is_read_as_text_also_when_split(tmp_path, width):
    rows = [f"a,1,{n + 1},{AT},P,{RTF[start : start + width]}\n" for n, start in enumerate(range(0, len(RTF), width))]
    assert texts(read(write_files(tmp_path, notes=LINES + "".join(rows)))) == [PLAIN]


def test_text_around_rtf_is_kept_and_damaged_rtf_is_counted(tmp_path):
    cells = [f"Intro {RTF} Addendum {RTF}", r"{\rtf1\uc x}", r"{\rtf1 }", "a {b} c"]
    write_files(tmp_path, notes="subject_id,time,note_type,text\n" + "".join(f"a,{AT},P,{cell}\n" for cell in cells))
    timeline = read(tmp_path)
    assert texts(timeline) == [f"Intro\n{PLAIN}\nAddendum\n{PLAIN}", "a {b} c"]
    assert timeline.ledger.tables["notes"].dropped == {"no text": 2}
    assert "1 notes are RTF that cannot be parsed" in timeline.ledger.warnings()[0]


HTML = (
    "<!DOCTYPE html><html><style>p {color: red}</style><p>Hit&nbsp;by <b>hus</b>&shy;band</p>Caf&eacute; &lt; 5"
    "<table><tr><th>Na</th><th>K</th></tr></table></html>"
)


@pytest.mark.parametrize("width", [7, 1000])
def test_html_is_read_as_text_also_when_split(tmp_path, width):
    parts = [HTML[start : start + width] for start in range(0, len(HTML), width)]
    rows = [f'a,1,{line},{AT},P,"{part}"\n' for line, part in enumerate(parts, 1)]
    assert texts(read(write_files(tmp_path, notes=LINES + "".join(rows)))) == ["Hit by husband\nCafé < 5\n Na K"]


def test_a_plain_note_with_angle_brackets_is_not_taken_for_html(tmp_path):
    cells = ["Pain for <a week and >2 falls<br>", "<b cells low and t cells normal", "<PATIENT> fell &amp rose"]
    write_files(tmp_path, notes="subject_id,time,note_type,text\n" + "".join(f"a,{AT},P,{cell}\n" for cell in cells))
    assert sorted(texts(read(tmp_path))) == sorted(cells)


REPORTS = "subject_id|time|note_type|text\n"
AWKWARD = '"Dizzy," she says | 5\' 4"\n\nNa|3/1/2022|140|H|x\nSee [report_end] above.'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("marker", "keys"), [("[report_end]", {}), ("<<END>>", {"end_marker": "<<END>>"})])
def test_a_marker_ends_a_note_whatever_its_text_holds(tmp_path, monkeypatch, marker, keys, newline):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 50)
    body = f"a|{AT}|P|{AWKWARD}\n{marker}\n\n{REPORTS}b|{AT}|P|\nTwo\nlines {marker}\nc|{AT}|P|\n{marker}\n(3 rows)\n"
    (tmp_path / "notes.txt").write_text(REPORTS + body, newline=newline)
    timeline = read(tmp_path, notes={"files": "notes.txt", **keys})
    assert texts(timeline) == [AWKWARD, "Two\nlines"]
    assert [account.dropped for account in timeline.ledger.tables.values()] == [{"a footer": 1, "no text": 1}]


def test_a_quoted_file_may_keep_the_marker_in_its_text(tmp_path):
    rows = "".join(f'{subject},{AT},P,"Cough.\n[report_end]\n"\n' for subject in "ab")
    write_files(tmp_path, notes=f"subject_id,time,note_type,text\n{rows}")
    assert texts(read(tmp_path)) == ["Cough.\n[report_end]"] * 2


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (f"b|{AT}|P|\nCut sh", "row 5: this report is not ended"),
        (f"b|{AT}|P|\nMine.\nc|{AT}|P|\nAnother's.\n[report_end]\n", "row 5: this report is not ended"),
        (f"Addendum.\nb|{AT}|P|\n[report_end]\n", "row 5: this follows"),
    ],
)
def test_a_lost_or_early_marker_stops(tmp_path, rest, message):
    (tmp_path / "notes.txt").write_text(f"{REPORTS}a|{AT}|P|\nCough.\n[report_end]\n{rest}")
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_a_later_copy_of_a_line_does_not_delay_its_note(tmp_path):
    write_files(tmp_path, notes=f"{LINES}a,1,1,2023-01-01 08:00,P,x\na,1,1,{AT},P,x\n")
    assert read(tmp_path).select()["known_at"].to_list() == [datetime(2022, 3, 1, 8)]
