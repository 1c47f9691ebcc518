"""Screening worlds in which no clinical fact separates cases from controls, and ways to spoil their extracts."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

DIAGNOSES = ["F41.1", "F41.9", "E11.9", "E11.65", "J06.9", "M54.50", "M54.2", "R51.9", "N39.0", "K21.9", "S60.221A"]
DRUGS = ["sertraline", "ibuprofen", "metformin", "omeprazole", "amoxicillin", "lisinopril", "salbutamol"]
SENTENCES = [
    "Cough for a week.",
    "Low back pain after lifting.",
    "Headache has eased.",
    "Sleeping poorly.",
    "Blood pressure is well controlled.",
    "Her husband drove her in.",
    "She slipped and hit her head on the floor.",
    "Denies domestic violence.",
    "Follow up in three months.",
]
IS_CASE = pl.col("is_case")


def null_world(subjects=1500, seed=0):
    """Return a world's tables by name. One subject in eight is a case, and some come far more often than others."""
    rng = np.random.default_rng(seed)

    def days_after(start, days):
        return pl.Series([start + timedelta(days=int(day)) for day in days])

    people = pl.DataFrame(
        {
            "subject_id": [f"p{number}" for number in range(subjects)],
            "birth_date": days_after(datetime(1975, 1, 1), rng.integers(5000, size=subjects)),
            "sex": "female",
            "is_case": np.arange(subjects) % 8 == 0,
            "report_date": days_after(datetime(2021, 1, 1), rng.integers(700, size=subjects)),
        }
    )
    visits = people[np.repeat(np.arange(subjects), 1 + rng.poisson(rng.gamma(3, 3, subjects)))].select(
        "subject_id", "is_case"
    )
    count = visits.height
    visits = visits.with_columns(
        time=days_after(datetime(2018, 1, 1, 10), rng.integers(1825, size=count)),
        stay_id=pl.int_range(count).cast(pl.String),
        draw=rng.random(count),
    )
    return {
        "subjects": people.drop("report_date"),
        "cases": people.filter(IS_CASE).select("subject_id", "report_date"),
        "stays": visits.rename({"time": "start"}).with_columns(stay_type=pl.lit("outpatient")),
        "DX": visits.with_columns(code=rng.choice(DIAGNOSES, count)),
        "ORDER_MED": visits.with_columns(code=rng.choice(DRUGS, count)).filter(rng.random(count) < 0.5),
        "FLOWSHEET": visits.with_columns(
            code=pl.lit("pulse"), numeric_value=rng.normal(75, 9, count).round(), text_value=pl.lit(None, pl.String)
        ),
        "notes": visits.with_columns(
            note_type=pl.lit("progress"), text=pl.Series([" ".join(rng.choice(SENTENCES, 3)) for _ in range(count)])
        ),
    }


def study_of(world, folder, **sections):
    """Write a world's files, without the columns that made it, and return its study."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in world.items():
        table.drop("is_case", "draw", strict=False).write_csv(folder / f"{name}.csv")
    end = pl.col("start") + timedelta(hours=1)
    world["stays"].drop("is_case", "draw").with_columns(end=end).write_csv(folder / "stays.csv")
    kinds = {"DX": "diagnosis", "ORDER_MED": "medication", "FLOWSHEET": "vital"}
    events = [
        {"files": f"{name}.csv", "kind": kind, **({"code_system": "ICD10CM"} if kind == "diagnosis" else {})}
        for name in world
        for prefix, kind in kinds.items()
        if name.startswith(prefix)
    ]
    return {
        "data": {"format": "tables", "path": str(folder), "events": events},
        "task": {"kind": "screening", "cases": str(folder / "cases.csv"), "controls_per_case": 4},
        "split": {"held_out": 0.4},
        "models": {"trees": {"family": "haim", "text": ["terms"], "search": {"max_depth": 2, "n_estimators": 60}}},
        "evaluation": {"resamples": 200},
        **sections,
    }


def with_sentence(world, sentence, where):
    text = pl.when(where).then(pl.col("text") + " " + sentence).otherwise("text")
    return world | {"notes": world["notes"].with_columns(text=text)}


def with_row(world, code, where, answer=None):
    rows = world["FLOWSHEET"].filter(where, code="pulse")
    rows = rows.with_columns(code=pl.lit(code), numeric_value=None, text_value=pl.lit(answer, pl.String))
    return world | {"FLOWSHEET": pl.concat([world["FLOWSHEET"], rows], how="vertical_relaxed")}


def with_visits_where(world, where):
    stays = world["stays"].filter(where)
    by_visit = {
        name: table.join(stays, on="stay_id", how="semi") for name, table in world.items() if "stay_id" in table
    }
    return world | by_visit


def changed(world, name, where, **values):
    """Give these columns of a table new values in some rows."""
    columns = {column: pl.when(where).then(value).otherwise(column) for column, value in values.items()}
    return world | {name: world[name].with_columns(**columns)}
