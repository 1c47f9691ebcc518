"""Writes the warehouse tutorial's data: two simulated hospitals' databases, north.db and south.db."""

import tempfile
from pathlib import Path

import polars as pl
import sqlalchemy as sa

from forechart.synthetic.community import simulate_community

with tempfile.TemporaryDirectory() as scratch:
    simulate_community(Path(scratch), patients=2400, seed=5)
    files = {path.stem: pl.read_csv(path, infer_schema=False) for path in Path(scratch).iterdir()}

tables = {
    "PATIENT": files["subjects"].select(
        "subject_id", BIRTH_DATE="birth_date", SEX_C=pl.when(pl.col("sex").str.contains("(?i)^f")).then(1).otherwise(2)
    ),
    "VISIT": files["stays"].select("subject_id", CSN="stay_id", ARRIVED="start", LEFT_AT="end", CLASS="stay_type"),
    "CHART": files["events"].select(
        "subject_id", CSN="stay_id", RECORDED="time", CODE="code", CODE_SYSTEM="code_system", RESULT="numeric_value"
    ),
    "NOTE": files["notes"].select("subject_id", CSN="stay_id", SIGNED="time", NOTE_TYPE="note_type", BODY="text"),
    "PROGRAMME": pl.concat([files["enrolments_north"], files["enrolments_south"]]).select(
        "subject_id", INTAKE_DATE="report_date"
    ),
}
tables["APPOINTMENT"] = tables["VISIT"].select("subject_id", BOOKED_FOR="ARRIVED", ROOM=pl.lit("007"))

for site, remainder in (("north", 0), ("south", 1)):
    with sa.create_engine(f"sqlite:///{site}.db", poolclass=sa.NullPool).begin() as connection:
        for name, table in tables.items():
            rows = table.filter(pl.col("subject_id").cast(int) % 2 == remainder).rename({"subject_id": "PAT_ID"})
            connection.exec_driver_sql(f"CREATE TABLE {name} ({', '.join(rows.columns)})")
            connection.exec_driver_sql(f"INSERT INTO {name} VALUES ({', '.join('?' * rows.width)})", rows.rows())
            connection.exec_driver_sql(f"CREATE INDEX {name}_BY_PATIENT ON {name} (PAT_ID)")
print("Wrote north.db and south.db. Every patient in them is synthetic.")
