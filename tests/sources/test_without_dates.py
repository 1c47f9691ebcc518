"""Ages in place of birth dates, and offsets in place of times."""

from datetime import datetime, timedelta

import polars as pl
import pytest

import forechart
from forechart.errors import InputError
from forechart.pipeline.folder import claimed
from forechart.pipeline.preparation import prepare_study
from forechart.sources.stay_clock import NOMINAL_START
from forechart.study import load_study
from forechart.timeline.schema import MOMENTS, years_between
from support import INSTANT, read, write_files

STAYS = "subject_id,stay_id,start,end\na,1,2022-03-01 08:00,2022-03-05 12:00\n"
LATER_STAY = "a,2,2025-06-01 08:00,2025-06-05 12:00\n"
START = datetime(2022, 3, 1, 8)
MINUTES = {"files": "events", "offsets": "minutes", "delay": "0h"}


def age_at(timeline, time):
    """Return the age that a model is shown."""
    (charts,) = timeline.charts(pl.DataFrame([("a", None, time, "all")], MOMENTS, orient="row"))
    return charts.moments.select(years_between(pl.col("birth_date"), pl.col("prediction_time"))).item()


@pytest.mark.parametrize(
    ("cell", "age"),
    [
        ("40", 40),
        ("40.0", 40),
        ("\uff14e1", 40),
        ("0", 0),
        ("0.25", 0),
        ("> 89", 90),
        ("90+", 90),
        ("<1", 0),
        ("40-44", 42),
        ("999", None),
    ],
)
def test_an_age_holds_at_the_first_stay(tmp_path, cell, age):
    timeline = read(write_files(tmp_path, subjects=f"subject_id,age\na,{cell}\n", stays=STAYS))
    assert age_at(timeline, START) == age
    assert bool(timeline.ledger.warnings()) == (age is None)


@pytest.mark.parametrize("time", [datetime(2021, 1, 1), START, datetime(2024, 1, 1)])
@pytest.mark.parametrize("in_stays", [False, True])
def test_no_later_stay_moves_an_age(tmp_path, time, in_stays):
    def age(*stays):
        rows = "".join(f"a,{year},{year}-03-01 08:00,{year}-03-02,{age}\n" for year, age in stays)
        header = f"subject_id,stay_id,start,end,{'age' if in_stays else 'other'}"
        subjects = "subject_id\na\n" if in_stays else "subject_id,age\na,40\n"
        return age_at(read(write_files(tmp_path, subjects=subjects, stays=f"{header}\n{rows}")), time)

    expected = {2021: None, 2022: 40, 2024: 42}[time.year]
    assert age((2025, 60), (2022, 40)) == age(*[(2022, 40)] * (time >= START)) == expected


def test_an_age_on_the_day_of_the_export(tmp_path):
    write_files(tmp_path, subjects="subject_id,age\na,40\n", stays=STAYS + LATER_STAY)
    assert "age_at" in read(tmp_path).ledger.warnings()[0]
    timeline = read(tmp_path, subjects={"files": "subjects", "age_at": "2026-03-01"})
    assert (age_at(timeline, START), timeline.ledger.warnings()) == (36, [])


def test_a_birth_date_beats_an_age_and_events_date_one_where_there_are_no_stays(tmp_path):
    write_files(tmp_path, x="subject_id,age\na,40\n", y="subject_id,birth_date\na,2000-01-01\n")
    write_files(tmp_path, events=f"subject_id,time,code\na,{START},K\na,2030-01-01,K\n")
    assert age_at(read(tmp_path, subjects={"files": "x"}), START) == 40
    assert age_at(read(tmp_path, subjects=[{"files": "x"}, {"files": "y"}]), START) == 22


def test_numbers_for_times_name_the_key_that_reads_them(tmp_path):
    write_files(tmp_path, events="subject_id,time,code,numeric_value\n1,-120,Na,140\n1,0,Na,141\n")
    with pytest.raises(InputError, match='offsets = "minutes"'):
        read(tmp_path)
    events = read(tmp_path, events={**MINUTES, "missing": [0]}).select()
    assert events["known_at"].to_list() == [NOMINAL_START - timedelta(hours=2), NOMINAL_START]


@pytest.mark.parametrize(
    ("start", "offset", "unit", "settings", "known_at"),
    [
        (START, 90, "minutes", {}, datetime(2022, 3, 1, 9, 30)),
        (START, 1.5, "hours", {}, datetime(2022, 3, 1, 9, 30)),
        (START, 1, "hours", {}, datetime(2022, 3, 1, 10) - INSTANT),
        (START, 0, "days", {}, datetime(2022, 3, 2, 8) - INSTANT),
        ("2022-03-01", 90, "minutes", {}, datetime(2022, 3, 2, 1, 30) - INSTANT),
        ("2022-03-12 23:00", 300, "minutes", {"timezone": "America/New_York"}, datetime(2022, 3, 13, 5)),
    ],
)
def test_an_offset_is_known_at_the_latest_time_that_it_could_mean(tmp_path, start, offset, unit, settings, known_at):
    events = f"subject_id,stay_id,time,code\na,1,{offset},K\na,7,5,Lost\nb,,,Static\n"
    write_files(tmp_path, events=events, stays=f"subject_id,stay_id,start,end\na,1,{start},\n{LATER_STAY}")
    timeline = read(tmp_path, events={**MINUTES, "offsets": unit}, **settings)
    events = timeline.select(pl.col("kind") != "visit")
    assert (events["code"].to_list(), events["known_at"][0]) == (["K", "Static"], known_at)
    assert [sum(account.dropped.values()) for account in timeline.ledger.tables.values()] == [0, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"stays": STAYS + LATER_STAY}, "more than one start"),
        ({"stays": "subject_id,stay_id,end\na,1,60\na,2,90\n"}, "which came first"),
        ({"notes": f"subject_id,time,note_type,text\na,{START},P,Hi\n"}, "count from no date"),
        ({"subjects": "subject_id,birth_date\na,1980-01-01\n"}, "count from no date"),
        ({"events": f"subject_id,time,code\na,{START},K\n"}, "no number of minutes"),
        ({"events": "subject_id,stay_id,time,code\na,1,5,K\n"}, "no table of stays"),
    ],
)
def test_offsets_that_cannot_be_placed_stop(tmp_path, files, message):
    write_files(tmp_path, **{"events": "subject_id,time,code\na,5,K\n", **files})
    stays = {"files": "stays", "offsets": "minutes"} if message == "which came first" else ()
    with pytest.raises(InputError, match=message):
        read(tmp_path, events=MINUTES, stays=stays)


def test_a_persons_stays_share_a_split_and_nothing_else(tmp_path):
    write_files(
        tmp_path,
        units="unit,person,out\n" + "".join(f"{n},p{n % 40},3000\n" for n in range(120)),
        codes="unit,code\n" + "".join(f"{n},{'I10' if n % 3 else 'E11.9'}\n" for n in range(120)),
    )
    ids = {"subject_id": "unit", "stay_id": "unit"}
    data = {
        "format": "tables",
        "path": tmp_path,
        "subjects": {"files": "units", "columns": {"subject_id": "unit", "person_id": "person"}},
        "stays": {"files": "units", "columns": {**ids, "end": "out"}, "offsets": "minutes"},
        "events": {"files": "codes", "columns": ids, "code_system": "ICD10CM"},
    }
    study = {"data": data, "task": {"kind": "stay_codes", "top_codes": 2}}
    with claimed(tmp_path / "run", "check") as folder:
        prepared = prepare_study(load_study(study), folder, quiet=True)
    assert prepared.timeline.stays["end"].unique().to_list() == [NOMINAL_START + timedelta(hours=50)]
    splits = prepared.cohort.moments.join(prepared.timeline.subjects, on="subject_id").unique(["person_id", "split"])
    assert (splits.height, splits["split"].n_unique()) == (40, 3)
    assert prepared.cohort.moments["group"].n_unique() == 40  # so inner folds keep a person whole too

    write_files(tmp_path, splits="subject_id,split\n0,train\n40,test\n")
    with pytest.raises(InputError, match="1 persons in more"):
        forechart.check({**study, "split": {"path": tmp_path / "splits.csv"}})
    assert "share a person_id" in str(forechart.check({"data": data, "task": {"kind": "screening"}}).problem)
