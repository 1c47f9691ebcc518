"""Files as people save them give the same result as a clean one, or a message that names the cause."""

import gzip
from datetime import date, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from forechart import InputError
from forechart.reading import ColumnSpec, Conventions, delimited, read_rows, rows
from support import known_at, read, write_files

CLEAN = """subject_id,time,code,code_system,numeric_value
007,2020-03-25 14:05:00,NA,LAB,140.5
007,2020-03-04 09:00:00,038.9,ICD9CM,
12,2020-03-26 23:30:00,I10,ICD10CM,
12,2020-03-26 08:00:00,CK,LAB,1250
"""
SEMICOLONS = CLEAN.replace(",", ";")


def times(*spellings):
    text = CLEAN
    for old, new in zip([line.split(",")[1] for line in CLEAN.splitlines()[1:]], spellings, strict=True):
        text = text.replace(old, new)
    return text


FORMS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "header case and spaces": CLEAN.replace("subject_id,time,code,code_system", " Subject ID ,TIME,Code,CodeSystem"),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace("140.5", "140,5").replace("1250", "1.250"),
    "thousands marks": CLEAN.replace("1250", '"1,250"'),
    "title rows": "Lab extract, March\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n12,2020-03-26 23", "\n\n,,,,\n   \n12,2020-03-26 23") + "\n\n",
    "a footer": CLEAN + "\n(4 rows affected)\n",
    "a repeated header": CLEAN.replace("\n12,2020-03-26 23", "\n" + CLEAN.splitlines()[0] + "\n12,2020-03-26 23"),
    "NULL and NA": CLEAN.replace("ICD9CM,", "ICD9CM,NULL").replace("ICD10CM,", "ICD10CM,NA"),
    "padded cells": CLEAN.replace(",", " , "),
    "quoted cells": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "unsorted rows": "\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]),
    "undotted and lower case codes": CLEAN.replace("038.9,ICD9CM", "0389,icd-9-cm").replace(
        "I10,ICD10CM", "i10,ICD-10"
    ),
    "a code that lost its zero": CLEAN.replace("038.9", "38.9"),
    "full-width digits": CLEAN.replace("140.5", "\uff11\uff14\uff10\uff0e\uff15"),
    "iso": times("2020-03-25T14:05", "2020-03-04T09:00:00.000", "2020/03/26 23:30", "20200326 0800"),
    "month first": times("3/25/2020 2:05 PM", "3/4/2020 9:00 AM", "03/26/20 11:30 pm", "3/26/2020 8:00:00 AM"),
    "day first": times("25.03.2020 14:05", "04/03/2020 09:00", "26-03-2020 23:30", "26/3/2020 8:00"),
    "month names": times("25 Mar 2020 14:05", '"March 4, 2020 9:00 am"', "26MAR2020:23:30:00", "26-Mar-20 08:00"),
    "one offset": times(
        "2020-03-25T14:05:00Z", "2020-03-04 09:00:00+00:00", "2020-03-26 23:30 UTC", "2020-03-26T08:00+0000"
    ),
}


def events_of(folder, content, name="events.csv", **options):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder, **options).select()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return events_of(tmp_path_factory.mktemp("clean"), CLEAN)


def test_the_clean_file(clean):
    assert clean.select("subject_id", "code", "numeric_value").rows() == [
        ("007", "ICD9CM/038.9", None),
        ("007", "LAB/NA", 140.5),
        ("12", "LAB/CK", 1250),
        ("12", "ICD10CM/I10", None),
    ]
    assert clean["time"][1] == datetime(2020, 3, 25, 14, 5)


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_reads_as_the_clean_file(form, clean, tmp_path):
    assert_frame_equal(events_of(tmp_path, FORMS[form]), clean)


def test_other_containers_and_encodings(clean, tmp_path):
    assert_frame_equal(events_of(tmp_path / "a", gzip.compress(CLEAN.encode()), "EVENTS.CSV.gz"), clean)
    assert_frame_equal(events_of(tmp_path / "b", CLEAN.encode("utf-16"), encoding="utf-16"), clean)
    table = pl.read_csv(CLEAN.encode(), schema_overrides={"subject_id": pl.String}, try_parse_dates=True)
    for name, write in {
        "events.parquet": table.write_parquet,
        "events.xlsx": lambda path: table.write_excel(path, position="A3"),
    }.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name / name)
        assert_frame_equal(read(tmp_path / name).select(), clean)


REFUSED = {
    "day-first or month-first.*row 2.*date_order": times(*["03/04/2020 09:00"] * 4),
    "month-first among day-first": times("25/03/2020", "03/25/2020", "25/03/2020", "25/03/2020"),
    "column 'time'.*cannot be read as dates.*row 3": CLEAN.replace("2020-03-04", "2020-02-30"),
    "cannot be read as dates.*row 2": CLEAN.replace("2020-03-25 14:05:00", "SECRET"),
    "decimal mark or a thousands mark": CLEAN.replace("140.5", '"1,405"'),
    "mixes UTC offsets.*timezone": CLEAN.replace("14:05:00", "14:05:00+02:00"),
    "look like ICD codes.*code_system": CLEAN.replace("ICD10CM", ""),
    "no column 'subject_id'": CLEAN.replace("subject_id", "patient"),
    "two columns named 'code'": CLEAN.replace("code_system", "Code"),
    "is empty": "\n",
    "row 3: 6 cells": CLEAN.replace("ICD9CM,", "ICD9CM,SECRET,"),
    "quote is opened": CLEAN.replace("140.5", '"SECRET'),
    "scientific notation": CLEAN.replace("007", "1.23E+15"),
    "not utf-8 text.*encoding": CLEAN.replace("CK", "SECRETé").encode("cp1252"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_or_broken_is_named_without_quoting_it(message, tmp_path):
    with pytest.raises(InputError, match=message) as raised:
        events_of(tmp_path, REFUSED[message])
    assert "SECRET" not in str(raised.value)


def test_settings_settle_what_is_ambiguous(tmp_path):
    events = events_of(
        tmp_path, times(*["03/04/2020 09:00"] * 4).replace("140.5", '"1,405"'), date_order="dmy", decimal=","
    )
    assert events["time"].unique().to_list() == [datetime(2020, 4, 3, 9)]
    assert events["numeric_value"].min() == pytest.approx(1.405)


@pytest.mark.parametrize("name", ["events.csv.gz", "events.parquet", "events.xlsx"])
def test_a_file_that_is_cut_short(name, tmp_path):
    table = pl.DataFrame({"subject_id": range(200_000 if "gz" in name else 9), "time": "2020-01-01 10:00", "code": "x"})
    path = tmp_path / name
    writers = {
        ".gz": lambda: path.write_bytes(gzip.compress(table.write_csv().encode(), 1)),
        ".parquet": lambda: table.write_parquet(path),
    }
    writers.get(path.suffix, lambda: table.write_excel(path))()
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path)


def test_limits_on_rows_and_notes(tmp_path, monkeypatch):
    write_files(tmp_path, notes=f"subject_id,time,note_type,text\n1,2020-01-01,x,{'a' * 5000}\n")
    monkeypatch.setattr(rows, "MAX_NOTE_CHARACTERS", 4000)
    with pytest.raises(InputError, match="more than 4,000 characters"):
        read(tmp_path)
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 1000)
    with pytest.raises(InputError, match="a row of more than"):
        read(tmp_path)


def test_a_date_is_known_at_the_end_of_its_day_even_when_written_as_midnight(tmp_path):
    write_files(tmp_path, events="subject_id,time,code\n1,2020-01-01,x\n1,2020-01-01 00:00,x\n1,2020-01-01 08:00,y\n")
    day_end = datetime(2020, 1, 1, 23, 59, 59, 999999)
    assert known_at(read(tmp_path), "x") == [day_end, day_end]
    assert known_at(read(tmp_path, midnight="time"), "x") == [datetime(2020, 1, 1), day_end]


def test_offsets_and_local_times_meet_in_one_zone_in_their_true_order(tmp_path):
    written = [
        "2020-11-01T05:45:00Z",
        "2020-11-01T01:15:00-05:00",
        "2020-11-01 02:00",
        "2180-07-01T16:00:00Z",
    ]
    write_files(
        tmp_path,
        events="subject_id,time,code\n"
        + "".join(f"1,{time},{code}\n" for time, code in zip(written, "abcd", strict=True)),
    )
    events = read(tmp_path, timezone="America/New_York").select()
    assert events["code"].to_list() == list("abcd")
    assert events["time"].dt.hour().to_list() == [1, 1, 2, 12]


def test_a_workbook_with_a_title_and_real_dates(tmp_path):
    table = pl.DataFrame({"Subject ID": [7, 1234567890123], "Report date": [date(2020, 3, 4), date(2021, 1, 2)]})
    import xlsxwriter

    with xlsxwriter.Workbook(tmp_path / "cases.xlsx") as workbook:
        workbook.add_worksheet("About").write("A1", "Nothing here")
        table.write_excel(workbook, "Cases", position="B4")
        workbook.get_worksheet_by_name("Cases").write("A1", "Enrolments")
    (batch,) = read_rows(tmp_path / "cases.xlsx", ColumnSpec(["subject_id", "report_date"]), Conventions())
    assert batch.ids("subject_id").to_list() == ["7", "1234567890123"]
    assert batch.times("report_date").earliest.to_list() == [datetime(2020, 3, 4), datetime(2021, 1, 2)]


ODD = [
    '"',
    ",",
    ";",
    "\n",
    "\r",
    "\0",
    "-",
    "/",
    ":",
    ".",
    "9999",
    "0",
    "1e999",
    "é",
    "٣",
    "+99:99",
    " ",
    "T",
    "120/80",
    "\ufeff",
]
TABLES = {
    "events": CLEAN,
    "stays": (
        "subject_id,stay_id,start,end,stay_type\n007,a,2020-03-01 10:00,2020-03-30,ED\n12,b,3/25/2020,,inpatient\n"
    ),
    "subjects": "subject_id,birth_date,sex,zip\n007,1980-01-02,F,02134\n12,1975,male,\n",
    "notes": 'subject_id,time,note_type,text\n007,2020-03-02T10:00,Discharge summary,"Two\nlines"\n',
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(TABLES)),
    st.lists(st.tuples(st.integers(0, 220), st.integers(0, 6), st.sampled_from(["", *ODD])), min_size=1, max_size=3),
)
def test_no_malformed_table_ends_in_a_traceback(tmp_path_factory, name, edits):
    text = TABLES[name]
    for at, cut, inserted in edits:
        at %= len(text) + 1
        text = text[:at] + inserted + text[at + cut :]
    folder = write_files(tmp_path_factory.mktemp("malformed"), **TABLES)
    (folder / f"{name}.csv").write_bytes(text.encode())
    try:
        timeline = read(folder)
    except InputError as error:
        assert ".csv" in error.problem or error.problem.startswith(name)
    else:
        assert all(account.kept >= 0 for account in timeline.ledger.tables.values())


@pytest.mark.parametrize(
    ("usual", "slip", "setting"),
    [
        ('2022-01-01,"150,000"', '2022-01-01,"15,00"', "decimal"),
        ("2022-01-01,1.025", '2022-01-01,"1,5"', "decimal"),
        ("04/05/2022,1", "30/04/2022,1", "date_order"),
    ],
)
def test_one_slip_does_not_decide_how_hundreds_are_read(tmp_path, usual, slip, setting):
    lines = ["subject_id,code,time,numeric_value", *[f"1,x,{usual}"] * 200, f"1,x,{slip}"]
    with pytest.raises(InputError, match=f"row 202.*{setting}"):
        events_of(tmp_path, "\n".join(lines))


def test_small_files_that_are_read_together_keep_their_own_formats_and_names(tmp_path):
    header = "subject_id,code,time,numeric_value\n"
    write_files(
        tmp_path,
        events_1=header + '1,a,25/03/2020,"1,5"\n1,b,01/04/2020,"1,250"',
        events_2=header + '2,a,03/25/2020,1.5\n2,b,01/04/2020,"1,250"',
    )
    events = read(tmp_path).select(pl.col("code") == "b")
    assert events.select("time", "numeric_value").rows() == [(datetime(2020, 4, 1), 1.25), (datetime(2020, 1, 4), 1250)]
    with pytest.raises(InputError, match=r"events_3.csv.*could be day-first.*row 2"):
        read(write_files(tmp_path, events_3=header + "3,a,01/04/2020,1"))


def test_whole_numbers_written_as_floats_are_the_same_ids():
    ids = pl.DataFrame({"subject_id": ["12.0", "12", "012", "1e+05", "12.5", "a.0"]})
    (batch,) = read_rows(ids, ColumnSpec(["subject_id"]), Conventions(), "ids")
    assert batch.ids("subject_id").to_list() == ["12", "12", "012", "100000", "12.5", "a.0"]


def test_a_date_stays_a_date_in_any_zone_but_a_moment_is_exact():
    cells = pl.DataFrame({"time": ["2021-03-04T00:00:00Z", "2021-03-04T05:00:00Z"]})
    (batch,) = read_rows(cells, ColumnSpec(["time"]), Conventions(timezone="America/New_York"), "times")
    assert batch.times("time").latest.to_list() == [datetime(2021, 3, 4, 23, 59, 59, 999999)] * 2
    assert batch.exact_times("time").earliest.to_list() == [datetime(2021, 3, 3, 19), datetime(2021, 3, 4)]
