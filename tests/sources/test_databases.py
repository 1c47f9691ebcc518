"""Reading from SQLite and PostgreSQL gives what files give, changes nothing, and tells nobody the URL."""

import traceback
from datetime import date, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from databases import PASSWORD, USER, execute, load
from forechart.errors import ForechartError, InputError
from forechart.pipeline.sql_arguments import OutTable
from forechart.reading.sql import database as reader
from forechart.reading.sql import fetch
from forechart.reading.sql.writing import write_to_table
from forechart.sources import read_timeline
from forechart.study.data import Data
from forechart.study.sql import Sql
from forechart.timeline import event_buffer
from support import assert_same_timeline, command, read
from ward import moments_of, ward_of

URL = "${WAREHOUSE_URL}"
WARD = ward_of(30)


def from_database(subjects=None, format="tables", **settings):
    return read_timeline(Data(format=format, url=URL, **settings), None, subjects and pl.Series(subjects))


def load_all(url, tables):
    for name, frame in tables.items():
        load(url, name, frame.sample(fraction=1, shuffle=True, seed=0))


def everything_said(caught):
    return "".join(traceback.format_exception(caught.value))


def test_a_database_gives_the_timeline_of_its_files(database, tmp_path, monkeypatch):
    load_all(database, WARD)
    for name, frame in WARD.items():
        frame.write_csv(tmp_path / f"{name}.csv")
    monkeypatch.setattr(reader, "_FIRST_BATCH_ROWS", 7)
    monkeypatch.setattr(event_buffer, "_BUFFER_BYTES", 1)
    timeline = read_timeline(Data(format="tables", url=URL), tmp_path / "timeline")
    assert len(timeline.shards) > 1
    assert_same_timeline(timeline, read(tmp_path))


def test_eunomia_gives_the_same_timeline_from_postgresql(postgres, eunomia):
    folder = next(eunomia.rglob("PERSON.csv"), None) or next(eunomia.rglob("person.csv"))
    for path in folder.parent.glob("*.csv"):
        load(postgres, path.stem, pl.read_csv(path, infer_schema_length=None, try_parse_dates=True))
    execute(postgres, "CREATE SCHEMA vocabulary", "ALTER TABLE concept SET SCHEMA vocabulary")
    timeline = from_database(format="omop", schemas=["public", "vocabulary"])
    assert timeline.subjects.height == 28
    assert_same_timeline(timeline, read(folder.parent, "omop"))


def test_postgresql_types_are_read_as_their_text_would_be(postgres):
    execute(
        postgres,
        "CREATE TABLE labs (id numeric(18, 4), drawn timestamptz, test char(8), result numeric, ssn text)",
        "INSERT INTO labs VALUES (120, '2024-07-01 12:30+00', 'K', 4.10, 'x'), (120, 'infinity', 'NA', 'NaN', 'x')",
    )
    columns = {"subject_id": "ID", "time": "DRAWN", "code": "TEST", "numeric_value": "RESULT"}
    timeline = from_database(timezone="America/New_York", events={"table": "LABS", "columns": columns})
    events = timeline.select(pl.col("code") == "K")
    assert events.select("subject_id", "time").rows() == [("120", datetime(2024, 7, 1, 8, 30))]
    assert events["numeric_value"].item() == pytest.approx(4.1)
    assert any("not read: ssn" in sentence for sentence in timeline.ledger.assumptions)


def test_sqlite_may_mix_types_in_a_column(sqlite):
    execute(
        sqlite,
        "CREATE TABLE events (subject_id, time, code, numeric_value)",
        "INSERT INTO events VALUES (1, '2024-01-01 08:00', 'k', 4.5), ('1', '2024-01-01 09:00', 'k', 'high'), "
        "(1.0, '2024-01-01 10:00', 'k', 5), ('B', '2024-01-01 10:00', 'k', 5)",
    )
    events = from_database(["1"]).select(pl.lit(True)).sort("time")
    assert events.select("numeric_value", "text_value").rows() == [(4.5, None), (None, "high"), (5, None)]


def test_a_query_may_hold_colons_percent_signs_and_comments(database):
    load_all(database, WARD)
    query = "SELECT * FROM events -- labs\nWHERE code LIKE 'la%' AND description <> ':x 10:30';\n-- the end"
    for subjects, rows in ((None, 60), (["0-3"], 2)):
        assert from_database(subjects, events={"query": query}).select(pl.col("kind") == "lab").height == rows


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM events",
        "SELECT * FROM events; DELETE FROM events",
        "WITH gone AS (DELETE FROM events RETURNING *) SELECT * FROM gone",
        "SELECT * FROM events WHERE wipe() = 1",
        "SELECT * FROM events) a; COMMIT; DELETE FROM events; COMMIT; SELECT * FROM (SELECT * FROM events",
    ],
)
def test_a_query_cannot_write(database, query):
    load_all(database, WARD)
    if database.startswith("postgresql"):
        execute(database, "CREATE FUNCTION wipe() RETURNS int AS 'DELETE FROM events; SELECT 1' LANGUAGE sql")
    with pytest.raises(InputError):
        from_database(events={"query": query})
    assert execute(database, "SELECT count(*) FROM events") == [(WARD["events"].height,)]


@pytest.mark.parametrize(
    ("kind", "stored", "asked"),
    [
        ("bigint", ["7", "8"], "7"),
        ("numeric(12, 3)", ["7", "8"], "7"),
        ("char(12)", ["'007'", "'7'"], "007"),
        ("text", ["'8.0'", "'7.0'"], "7"),
        ("text", ["'08.0'", "'07.0'"], "07"),
        ("text", ["'8'", "' 7  '"], "7"),
        (
            "uuid",
            [f"'{digit * 8}-0000-0000-0000-000000000000'" for digit in "78"],
            f"{'7' * 8}-0000-0000-0000-{'0' * 12}",
        ),
    ],
)
def test_a_subject_is_found_however_the_id_is_stored(database, kind, stored, asked, monkeypatch):
    monkeypatch.setattr(reader, "_SUBJECTS_PER_STATEMENT", {"postgresql": 1, "sqlite": 1})
    values = ", ".join(f"({one}, '2024-01-01 08:00', 'k', 4)" for one in stored)
    execute(
        database,
        f"CREATE TABLE events (subject_id {kind}, time timestamp, code text, numeric_value int)",
        f"INSERT INTO events VALUES {values}",
    )
    timeline = from_database([asked, f"00{asked}", "nobody'); --"])
    assert timeline.subjects["subject_id"].to_list() == [asked]
    assert timeline.ledger.tables["events"].read == 1


def test_ids_that_could_not_be_looked_up_are_refused(database):
    load(database, "events", WARD["events"].with_columns(pl.col("subject_id").replace("0-3", "0-3\t")))
    with pytest.raises(InputError, match="cannot be looked up"):
        from_database()


def test_an_id_that_really_ends_in_a_zero_after_a_dot_is_kept(database):
    load(database, "events", WARD["events"].with_columns(pl.col("subject_id").replace("0-3", "A3.0")))
    assert "A3.0" in from_database().subjects["subject_id"]


def test_a_number_keeps_its_value_whatever_the_decimal_mark(database):
    execute(
        database,
        "CREATE TABLE events (subject_id int, time timestamp, code text, numeric_value numeric)",
        "INSERT INTO events VALUES (1, '2024-01-01 08:00', 'k', 1.234), (1, '2024-01-01 09:00', 'k', 2)",
    )
    assert from_database(decimal=",").select()["numeric_value"].to_list() == pytest.approx([1.234, 2])


def test_a_repeated_column_of_a_join_is_refused(database):
    load_all(database, WARD)
    with pytest.raises(InputError, match="two columns named 'time'"):
        from_database(events={"query": "SELECT n.time, e.* FROM notes n JOIN events e USING (subject_id)"})


def test_a_query_runs_in_the_studys_zone_and_schemas(postgres):
    execute(
        postgres,
        "CREATE TABLE labs (subject_id int, zoned timestamptz, local timestamp, code text)",
        "INSERT INTO labs VALUES (1, NULL, '2024-01-01 14:00', 'k')",
    )
    query = "SELECT *, coalesce(zoned, local) AS time FROM labs; -- either"
    timeline = from_database(events={"query": query}, timezone="America/New_York", schemas="PUBLIC")
    assert timeline.select()["time"].item() == datetime(2024, 1, 1, 14)


def test_only_the_subjects_rows_leave_the_database(database, monkeypatch):
    load_all(database, WARD)
    fetched, frame_of = [], reader.frame_of
    monkeypatch.setattr(reader, "frame_of", lambda rows, types: fetched.extend(rows) or frame_of(rows, types))
    monkeypatch.setattr(reader, "_SUBJECTS_PER_STATEMENT", {"postgresql": 1, "sqlite": 1})
    timeline = from_database(["0-3", "0-14"])
    assert {row[0] for row in fetched} == {"0-3", "0-14"}
    assert timeline.stays.height == 2


def test_errors_quote_neither_the_url_nor_a_cell(postgres, monkeypatch):
    load_all(postgres, WARD)
    failures = [
        (postgres, "SELECT subject_id, time, description::int AS code FROM events", "could not be converted"),
        (postgres, "SELECT nothing FROM events", 'column "nothing" does not exist'),
        (postgres.replace(PASSWORD, f"{PASSWORD}x"), "SELECT 1", "refused the user or the password"),
        (postgres.replace(PASSWORD, f"p@{PASSWORD}"), "SELECT 1", "%40"),
        (postgres.replace("://", ":"), "SELECT 1", "not a SQLAlchemy URL"),
        (postgres.replace("psycopg", "absent"), "SELECT 1", "does not know"),
        ("", "SELECT 1", "WAREHOUSE_URL is not set"),
    ]
    for url, query, cause in failures:
        monkeypatch.setenv("WAREHOUSE_URL", url)
        with pytest.raises(ForechartError, match=cause) as caught:
            from_database(events={"query": query})
        assert not any(word in everything_said(caught) for word in (PASSWORD, USER, "127.0.0.1", "Lactate", "Sodium"))
    with pytest.raises(ForechartError, match="names a database") as caught:
        forechart.load_study({"data": {"format": "tables", "path": postgres}})
    assert PASSWORD not in everything_said(caught)


def test_an_absent_sqlite_file_is_not_created(tmp_path, monkeypatch):
    monkeypatch.setenv("WAREHOUSE_URL", f"sqlite:///{tmp_path}/absent.db")
    with pytest.raises(InputError, match="The URL in WAREHOUSE_URL names a SQLite file that does not exist"):
        from_database()
    assert not list(tmp_path.iterdir())


def test_a_run_notices_changes_survives_a_lost_connection_and_keeps_no_url(
    postgres, tmp_path, monkeypatch, without_figures
):
    ward = ward_of(120)
    load_all(postgres, ward | {"outcomes": moments_of(ward).with_columns(ill=pl.int_range(pl.len()) % 3 == 0)})
    study = {
        "data": {"format": "tables", "url": postgres, "events": {"query": "SELECT * FROM events WHERE 'secret' > ''"}},
        "task": {"kind": "labels", "query": "SELECT *, ill AS boolean_value FROM outcomes"},
        "models": {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"], "search": "none"}},
        "evaluation": {"resamples": 0},
    }
    out = tmp_path / "run"

    def results():
        return [(out / name).stat().st_mtime_ns for name in ("report.html", "models/linear", "work/timeline/events")]

    first, written = forechart.run(study, out).predictions, results()
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert not any(word.encode() in path.read_bytes() for word in (PASSWORD, USER, "127.0.0.1")), path
        assert path.name == "study.toml" or b"secret" not in path.read_bytes(), path

    load(postgres, "events", ward["events"].reverse())  # the same rows in another order
    forechart.run(study, out)
    assert results() == written

    with monkeypatch.context() as patch:
        frame_of = reader.frame_of
        patch.setattr(reader, "_FIRST_BATCH_ROWS", 7)
        drop = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE state = 'idle in transaction'"
        patch.setattr(reader, "frame_of", lambda *batch: execute(postgres, drop) and frame_of(*batch))
        with pytest.raises(InputError, match="connection to the database was lost"):
            forechart.run(study, out)
    assert results() == written

    execute(postgres, "UPDATE events SET numeric_value = '9' WHERE subject_id = '0-7' AND code = 'lac'")
    assert not forechart.run(study, out).predictions["score"].equals(first["score"])
    written = results()
    execute(postgres, "UPDATE outcomes SET ill = NOT ill WHERE subject_id = '0-7'")
    forechart.run(study, out)
    assert results()[1] != written[1]

    execute(postgres, "DROP TABLE events, outcomes")
    assert forechart.review(out, tmp_path / "review.html").is_file()
    code, printed = command("predict", out / "models/linear", "--data", tmp_path, "--out", tmp_path / "x.csv")
    assert (code, "does not keep the queries" in printed) == (2, True)
    code, printed = command("predict", out / "models/linear", "--data", postgres, "--out", tmp_path / "x.csv")
    assert (code, PASSWORD in printed) == (2, False)


@pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")
def test_a_list_goes_from_a_query_to_a_table(database, ward_run):
    ward, model = ward_of(12, seed=2), ward_run.path / "models" / "events"
    schedule = moments_of(ward).with_columns(room=pl.lit("007"))
    load_all(database, ward | {"schedule": schedule})
    expected = forechart.predict(model, ward, at=schedule, exclude=schedule.head(1), top=3)
    options = ["--data", URL, "--at", "table:SCHEDULE", "--exclude", "SELECT '2-0' AS subject_id", "--top", 3]
    for _ in range(2):
        code, printed = command("predict", model, *options, "--out-table", "worklist")
        assert code == 0, printed
    written = execute(database, "SELECT subject_id, room, reasons, score FROM worklist ORDER BY rank")
    assert [row[:3] for row in written] == expected.select("subject_id", "room", "reasons").rows()
    assert [row[3] for row in written] == pytest.approx(expected["score"].to_list(), abs=1e-5)
    code, printed = command("predict", model, *options, "--out-table", "worklist", "--out-url", database)
    assert (code, "single quotes" in printed, database in printed) == (2, True, False)


def test_a_file_of_cases_is_joined_to_the_database(database, tmp_path):
    load(database, "patient", pl.DataFrame({"pat_id": ["Z1", "Z2"], "mrn": ["007", "008"], "name": ["Ann", "Bea"]}))
    (tmp_path / "DV list.csv").write_text("Intakes\n\nMRN,Intake Date\n7,2024-01-02\n")
    query = """SELECT p.*, "Intake Date" FROM "DV list" i JOIN PATIENT p ON ltrim(p.mrn, '0') = i.MRN::text
        WHERE pat_id IS NOT NULL"""
    fetched = fetch(Data(format="tables", url=URL), Sql(query=query, files=tmp_path / "DV list.csv"), "cases")
    assert fetched.rows() == [("Z1", "007", date(2024, 1, 2))]


LIST = pl.DataFrame({"subject_id": ["007", "x'); --"], "at": [datetime(2024, 1, 1, 8), None], "Room %": [0.5, None]})


def test_a_table_is_replaced_whole_or_not_at_all(database):
    def failing():
        yield LIST
        raise InputError("Scoring failed.")

    with pytest.raises(InputError, match="Scoring"):
        write_to_table(URL, "Worklist", failing(), LIST.schema, append=False)
    with reader.read_only(URL) as source:
        assert not source.has("worklist")
    for append, rows in ((False, 2), (False, 2), (True, 4)):
        write_to_table(URL, "Worklist", [LIST, LIST.clear()], LIST.schema, append=append)
        assert execute(database, "SELECT count(*) FROM WORKLIST") == [(rows,)]
    with pytest.raises(InputError, match="Scoring"):
        write_to_table(URL, "worklist", failing(), LIST.schema, append=False)
    assert_frame_equal(
        pl.DataFrame(execute(database, "SELECT subject_id FROM worklist"), ["subject_id"], orient="row"),
        pl.concat([LIST, LIST]).select("subject_id"),
    )


def test_a_column_may_be_empty_on_some_nights_and_have_a_long_name(database):
    first = LIST.rename({"Room %": "room " * 20})
    for night in (first, first.with_columns(pl.lit(None).alias("room " * 20), at=None)):
        write_to_table(URL, "worklist", [night], night.schema, append=True)
    assert execute(database, "SELECT count(*), count(at) FROM worklist") == [(4, 1)]


def test_someone_elses_table_or_column_is_not_emptied(database):
    load_all(database, {"stays": WARD["stays"], "worklist": LIST.with_columns(offered=True)})
    for name, problem in (("stays", "has no column 'at'"), ("worklist", "'offered', whose contents would be lost")):
        with pytest.raises(InputError, match=problem):
            write_to_table(URL, name, [LIST], LIST.schema, append=False)
    assert execute(database, "SELECT count(*) FROM stays") == [(30,)]


def test_a_refused_read_or_write_names_its_cause_and_fix(postgres, monkeypatch):
    rows = pl.DataFrame({"reasons": ["a private sentence"]})
    execute(postgres, "CREATE TABLE narrow (reasons varchar(5))", "CREATE TABLE numeric_reasons (reasons int)")

    def refusal(name):
        with pytest.raises(InputError) as caught:
            write_to_table(URL, name, [rows], rows.schema, append=False)
        assert "private" not in everything_said(caught)
        return str(caught.value)

    assert "too long for its column" in refusal("narrow")
    assert "column types" in refusal("numeric_reasons")
    assert "its schema does not exist" in refusal("absent.worklist")
    execute(postgres, "GRANT USAGE ON SCHEMA public TO pg_monitor")  # a built-in role with no right to these tables
    monkeypatch.setenv("PGOPTIONS", "-c role=pg_monitor")
    assert "--out-url" in refusal("worklist")
    assert "--out-url" in refusal("narrow")
    with pytest.raises(InputError, match="the right to read it"):
        fetch(Data(format="tables", url=URL), Sql(table="narrow"), "The table", None)


def test_a_time_written_to_a_column_with_a_zone_is_the_same_instant(postgres):
    execute(postgres, "CREATE TABLE worklist (prediction_time timestamptz)")
    rows = pl.DataFrame({"prediction_time": [datetime(2024, 1, 5, 9, 30), datetime(2024, 7, 5, 9, 30)]})
    table, data = OutTable("worklist", None, append=False), Data(format="tables", url=URL)
    table.write([rows], rows.schema, Data(format="tables", url=URL, timezone="America/New_York"))
    with pytest.raises(InputError, match="set `timezone`"):
        table.write([rows], rows.schema, data)
    in_utc = Sql(query="SELECT to_char(prediction_time AT TIME ZONE 'UTC', 'MM HH24:MI') AS utc FROM worklist")
    assert sorted(fetch(data, in_utc, "The table", None)["utc"]) == ["01 14:30", "07 13:30"]
