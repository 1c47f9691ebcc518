"""Building an outcome's cohort on ten copies of the MIMIC-IV demo in MEDS form, against a query written for it."""

import tempfile
import time
from datetime import timedelta
from pathlib import Path

import polars as pl

import forechart
from forechart.reading import Conventions
from forechart.sources import read_timeline
from forechart.tasks.context import CohortContext
from forechart.timeline import Timeline
from open_data import data_folder
from timing import compare, side_by_side

_COPIES, _IDS_PER_COPY = 10, 100_000_000
_DAY = timedelta(hours=24)
_ICU_DEATH = {"kind": "outcome", "outcome": "death", "stay_types": "icu", "at": "24h", "gap": "24h"}
_CREATININE = {"kind": "outcome", "outcome": {"code": "LAB/50912", "above": 1.5}, "every": "6h", "within": "48h"}


def cohort() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "meds"
        (folder / "data").mkdir(parents=True)
        events = pl.read_parquet(data_folder() / "mimic-iv-demo-meds/data/*/*.parquet")
        for copy in range(_COPIES):
            ids = pl.col("subject_id", "hadm_id", "icustay_id").cast(pl.Int64) + copy * _IDS_PER_COPY
            events.with_columns(ids).write_parquet(folder / "data" / f"{copy}.parquet")
        data = {"format": "meds", "path": folder}
        place = Path(scratch) / "timeline"

        def from_timeline(task: dict[str, object] = _ICU_DEATH) -> pl.DataFrame:
            return _labels(Timeline.open(place), data, task)

        def from_files() -> pl.DataFrame:
            read_timeline(forechart.load_study({"data": data}).data, place)
            return from_timeline()

        # A study reads all events once, for its features too. The query reads only the few that it needs.
        for start, work, runs, target in (
            ("the files", from_files, 1, "none"),
            ("a timeline", from_timeline, 3, "2 s"),
        ):
            baseline, ours, expected, found = side_by_side(lambda: _plain_query(folder), work, runs)
            assert found.sort(found.columns).equals(expected.sort(found.columns))
            compare(f"ICU death, {found.height} moments, from {start}, against a polars query", baseline, ours, target)
        started = time.process_time()
        found = from_timeline(_CREATININE)
        print(f"Creatinine every 6 hours, {found.height:,} moments: {time.process_time() - started:.2f} CPU-seconds")


def _labels(timeline: Timeline, data: dict[str, object], task: dict[str, object]) -> pl.DataFrame:
    study, conventions = forechart.load_study({"data": data, "task": task}), Conventions(ledger=timeline.ledger)
    context = CohortContext(study, timeline, timeline, conventions)
    built = study.require_task().task_class().from_settings(study.task, conventions).build_cohort(context)
    return built.moments.select(pl.col("subject_id").cast(pl.Int64), "prediction_time", died=built.outcome() == 1)


def _plain_query(folder: Path) -> pl.DataFrame:
    events = pl.scan_parquet(folder / "data" / "*.parquet")

    def marked(prefix: str, key: list[str], name: str) -> pl.LazyFrame:
        return events.filter(pl.col("code").str.starts_with(prefix)).select(*key, pl.col("time").alias(name))

    stay = ["subject_id", "icustay_id"]
    return (
        marked("ICU_ADMISSION", stay, "start")
        .join(marked("ICU_DISCHARGE", stay, "end"), on=stay)
        .join(marked("MEDS_DEATH", ["subject_id"], "death"), on="subject_id", how="left")
        .filter(pl.min_horizontal("end", "death") > pl.col("start") + 2 * _DAY)
        .select(
            "subject_id",
            prediction_time=pl.col("start") + _DAY,
            died=(pl.col("death") <= pl.col("end")).fill_null(False),
        )
        .collect()
    )
