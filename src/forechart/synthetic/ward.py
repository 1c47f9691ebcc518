"""A small simulated ward, as a study of frames, on which any model can be tried in seconds."""

import random
from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any

import polars as pl

_HOUR = timedelta(hours=1)
_SCORED_AT_HOURS = (10, 26, 48)  # the first two fall between a draw and its result
_HOURS_BETWEEN_DRAWS = 8
# Each lab's unit, normal mean and spread, and how far kidney injury moves it in a day.
_LABS = {"creatinine": ("mg/dL", 1.0, 0.2, 0.6), "urea": ("mg/dL", 15, 4, 8), "sodium": ("mmol/L", 140, 3, 0)}


def ward_study(patients: int = 200, seed: int = 0) -> dict[str, Any]:
    """Return a study that predicts kidney injury at three moments of each stay, from labs, drugs and notes."""
    draw = random.Random(seed)
    tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for number in range(patients):
        _add_patient(tables, draw, f"ward-patient-{number:05}")
    frames = {name: pl.DataFrame(rows, infer_schema_length=None) for name, rows in tables.items()}
    return {"task": {"kind": "labels", "path": frames.pop("labels")}, "data": {**frames, "synthetic": True}}


def _add_patient(tables: dict[str, list[dict[str, Any]]], draw: random.Random, subject: str) -> None:
    is_injured, hours_in_stay = draw.random() < 0.35, draw.randint(60, 100)
    admitted = datetime(2020, 1, 1, 0, 30) + draw.randrange(365 * 24) * _HOUR

    def add(table: str, **row: Any) -> None:
        tables[table].append({"subject_id": subject, "stay_id": f"{subject}-stay", **row})

    born = datetime(draw.randint(1935, 1995), 6, 1)
    tables["subjects"].append({"subject_id": subject, "birth_date": born, "sex": draw.choice("FM")})
    add("stays", start=admitted, end=admitted + hours_in_stay * _HOUR, stay_type="inpatient")
    for hours in range(1, hours_in_stay - 3, _HOURS_BETWEEN_DRAWS):
        drawn = admitted + hours * _HOUR
        for code, (unit, mean, spread, daily_rise) in _LABS.items():
            value = round(draw.gauss(mean + is_injured * daily_rise * hours / 24, spread), 2)
            add("events", time=drawn, known_at=drawn + 2 * _HOUR, kind="lab", code=code, numeric_value=value, unit=unit)
    treated = admitted + draw.randint(20, 55) * _HOUR
    add("events", time=treated, known_at=treated, kind="medication", code="saline" if is_injured else "paracetamol")
    for hours in (3, 20, 44, 56):
        finding = "Urine output is low." if is_injured and draw.random() < hours / 60 else "Comfortable at rest."
        text = f"{finding} Visited by a relative, who can be reached on extension {draw.randrange(10**8)}."
        add("notes", time=admitted + hours * _HOUR, note_type="nursing", text=text)
    for hours in _SCORED_AT_HOURS:
        add("labels", prediction_time=admitted + hours * _HOUR, cutoff=f"{hours}h", boolean_value=is_injured)
