"""A ward whose outcome shows in its lactate, its vasopressor and its progress notes, and in nothing else."""

import random

import polars as pl

import forechart
from support import hour

SECRET = "call her sister ann"  # a result, description and note type that only six patients have
_EVENT_COLUMNS = ["subject_id", "time", "kind", "code_system", "code", "numeric_value", "unit", "description"]


def ward_of(patients, seed=0):
    """Return the frames of events, notes and stays. Every third patient is ill."""
    draw, events, notes = random.Random(seed), [], []
    subjects = [f"{seed}-{number}" for number in range(patients)]
    for number, subject in enumerate(subjects):
        is_ill = number % 3 == 0
        for at in (2, 8):
            labs = [
                ("lac", draw.gauss(2 + is_ill, 0.6), "mmol/L", "Lactate"),
                ("na", draw.gauss(140, 3), "mmol/L", "Sodium"),
            ]
            events += [(subject, hour(at), "lab", "LAB", code, f"{value:.1f}", *rest) for code, value, *rest in labs]
        drugs = ["saline", *(["noradrenaline"] if draw.random() < 0.1 + 0.6 * is_ill else [])]
        events += [(subject, hour(3), "medication", "DRUG", drug, None, None, drug) for drug in drugs]
        text = "Acute kidney injury, septic shock." if draw.random() < 0.1 + 0.8 * is_ill else "Stable, no pain."
        notes += [(subject, hour(4), "Progress", text), (subject, hour(5), "Nursing", "Slept well.")]
        if number < 18 and is_ill:
            events.append((subject, hour(3), "lab", "LAB", "contact", SECRET, None, SECRET))
            notes.append((subject, hour(6), SECRET, "Rang."))
    return {
        "events": pl.DataFrame(events, _EVENT_COLUMNS, orient="row"),
        "notes": pl.DataFrame(notes, ["subject_id", "time", "note_type", "text"], orient="row"),
        "stays": pl.DataFrame({"subject_id": subjects, "stay_id": subjects, "start": hour(1), "end": hour(30)}),
    }


def moments_of(ward, at=26):
    return ward["stays"].select("subject_id", "stay_id", prediction_time=hour(at))


def study_of(ward, **sections):
    labels = moments_of(ward).with_columns(boolean_value=pl.int_range(pl.len()) % 3 == 0)
    return {"data": dict(ward), "task": {"kind": "labels", "path": labels}, "evaluation": {"resamples": 0}, **sections}


def train_on_the_ward(folder, encoder):
    linear = {"family": "haim", "learner": "logistic"}
    models = {
        "events": {**linear, "inputs": ["events"]},
        "vectors": {**linear, "inputs": ["notes"], "text": ["vectors"], "encoder": encoder, "note_dimensions": 4},
        "terms": {**linear, "inputs": ["notes"], "text": ["terms"]},
    }
    return forechart.run(study_of(ward_of(450), models=models), folder)


def replaced(ward, table, **columns):
    """Return the ward with some values of a table's columns replaced."""
    return ward | {table: ward[table].with_columns(pl.col(name).replace(new) for name, new in columns.items())}


def without(ward, table, *conditions, **values):
    """Return the ward without some rows of a table or, with no condition, without any."""
    return ward | {table: ward[table].remove(*conditions, **values) if conditions or values else ward[table].clear()}


def only(ward, count):
    """Return the ward's last few patients."""
    kept = ward["stays"].tail(count)
    return {name: table.join(kept, on="subject_id", how="semi") for name, table in ward.items()}
