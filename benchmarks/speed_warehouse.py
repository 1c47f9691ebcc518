"""A nightly list from a small warehouse and from a large one, and reading a large one whole."""

import os
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import forechart
from databases import load, postgresql
from forechart.notes.cache import using_cache
from timing import in_a_process, timed

_START = datetime(2024, 1, 1, 8)
_LABS_PER_PATIENT, _NOTES_PER_PATIENT, _LISTED = 200, 4, 50
_WORDS = "cough fever pain stable improving worse nausea rash dizzy tired wound swelling review plan today".split()  # noqa: SIM905
_URL = "${WAREHOUSE_URL}"
_COMMAND = """
import sys
from forechart.cli.commands import app
app({arguments!r}, standalone_mode=False)
"""
_READ = """
from pathlib import Path
from forechart.sources import read_timeline
from forechart.study.data import Data
timeline = read_timeline(Data(format="tables", url={url!r}), Path({out!r}))
assert timeline.ledger.tables["events"].read == {rows}
"""
_READ_WITH_POLARS = """
import os, polars as pl, sqlalchemy as sa
with sa.create_engine(os.environ["WAREHOUSE_URL"]).connect().execution_options(stream_results=True) as connection:
    for number, batch in enumerate(pl.read_database("SELECT * FROM events", connection, iter_batches=True, batch_size=100_000)):
        batch.write_parquet(f"{out}-{{number}}.parquet")
"""  # noqa: E501


def _warehouse(patients: int) -> dict[str, pl.DataFrame]:
    """The first patients are the same at any size. Rows are in order of time, as a warehouse gathers them."""

    def rows(per_patient: int) -> pl.DataFrame:
        row = pl.int_range(patients * per_patient)
        return pl.select(
            subject_id=pl.format("Z{}", row // per_patient),
            time=_START + pl.duration(minutes=row.hash(1) % 2800 + 1),
            is_ill=row // per_patient % 3 == 0,
            draw=row.hash(2) % 10**6,
        ).sort("time")

    notes = rows(_NOTES_PER_PATIENT)
    words = (np.random.default_rng(draw).choice(_WORDS, 60) for draw in notes["draw"])
    return {
        "events": rows(_LABS_PER_PATIENT).select(
            "subject_id",
            "time",
            known_at=pl.col("time") + timedelta(hours=1),
            code=pl.format("LAB/{}", pl.col("draw") % 40),
            numeric_value=pl.col("draw") // 1000 / 100 + pl.col("is_ill") * 0.3,
            unit=pl.lit("mmol/L"),
        ),
        "notes": notes.select("subject_id", "time", note_type=pl.lit("progress"), text=pl.Series(map(" ".join, words))),
        "stays": pl.select(subject_id=pl.format("Z{}", pl.int_range(patients))).with_columns(
            stay_id="subject_id", start=_START, end=_START + timedelta(days=3)
        ),
    }


def _moments(tables: dict[str, pl.DataFrame], hours: int = 48) -> pl.DataFrame:
    return tables["stays"].select("subject_id", prediction_time=_START + timedelta(hours=hours))


def _train(folder: Path, text: str) -> Path:
    tables = _warehouse(500)
    labels = _moments(tables).with_columns(boolean_value=pl.int_range(pl.len()) % 3 == 0)
    model = {"family": "haim", "text": [text], "search": "none"}
    study = {"data": tables, "task": {"kind": "labels", "path": labels}, "models": {"trees": model}}
    forechart.run(study, folder)
    return folder / "models" / "trees"


def worklist() -> None:
    with tempfile.TemporaryDirectory() as name, postgresql() as url:
        scratch, seconds, scores = Path(name), {}, []
        os.environ["WAREHOUSE_URL"] = url
        model, listed = _train(scratch / "run", "terms"), scratch / "listed.csv"
        _moments(_warehouse(500))[:: 500 // _LISTED].write_csv(listed)
        for patients in (500, 50_000):
            folder = scratch / str(patients)
            folder.mkdir()
            for table, frame in _warehouse(patients).items():
                frame.write_parquet(folder / f"{table}.parquet")
                load(url, table, frame, index="subject_id")
            for source, data in (("PostgreSQL", _URL), ("Parquet", str(folder))):
                in_python, predictions = timed(lambda data=data: forechart.predict(model, data, at=listed))
                arguments = ["predict", model, "--data", data, "--at", listed, "--out", scratch / "list.csv"]
                code = _COMMAND.format(arguments=list(map(str, arguments)))
                seconds[source, "Python", patients] = in_python
                seconds[source, "the command", patients] = min(in_a_process(code)[0] for _ in range(2))
                scores.append(predictions["score"])
        assert all(np.allclose(one, scores[0], atol=1e-5) for one in scores)
        for source, interface, _ in [key for key in seconds if key[2] == 500]:
            small, large = (seconds[source, interface, patients] for patients in (500, 50_000))
            print(
                f"{_LISTED} patients from {source}, through {interface}: {small:.2f} s among 500, {large:.2f} s among "
                f"50,000, {large / small:.2f} times (target: at most 2)",
                flush=True,
            )
        rows = 50_000 * _LABS_PER_PATIENT
        baseline, _ = in_a_process(_READ_WITH_POLARS.format(out=scratch / "bare"))
        ours, memory = in_a_process(_READ.format(url=_URL, out=str(scratch / "timeline"), rows=rows))
        print(
            f"Reading {rows:,} labs from PostgreSQL: bare polars {baseline:.0f} s, forechart {ours:.0f} s, "
            f"{memory:.2f} GB (target: 2 GB)",
            flush=True,
        )


def second_night() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, tables = Path(name), _warehouse(500)
        model = _train(scratch / "run", "vectors")
        listed = _moments(tables).head(_LISTED)
        nights = [_START + timedelta(hours=hours) for hours in (24, 48)]
        for night in nights:
            known = tables | {"notes": tables["notes"].filter(pl.col("time") <= night)}
            at = listed.with_columns(prediction_time=night)
            with using_cache(scratch / "cache") as use:
                seconds, _ = timed(lambda known=known, at=at: forechart.predict(model, known, at=at), runs=1)
            new = known["notes"].join(listed, on="subject_id").filter(pl.col("time") > night - timedelta(hours=24))
            print(f"{use.summary} {new['text'].n_unique()} were new. {seconds:.1f} s", flush=True)
