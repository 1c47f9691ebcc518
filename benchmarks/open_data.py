"""Writes the open benchmark datasets as extracts in the `tables` format, each with its fixed split."""

import io
import lzma
import os
import sys
import tarfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import polars as pl

# These datasets have no calendar, so every stay starts at the same invented time.
ADMISSION = datetime(2000, 1, 1, 8)
FOLDS = 5


def data_folder() -> Path:
    if "FORECHART_DATA" not in os.environ:
        sys.exit("Set FORECHART_DATA to the folder of open data that docs/methods/benchmarks.md describes.")
    return Path(os.environ["FORECHART_DATA"])


def members(archive: str) -> Iterator[tuple[PurePosixPath, bytes]]:
    with tarfile.open(data_folder() / archive) as tar:
        for member in tar:
            if file := tar.extractfile(member):
                yield PurePosixPath(member.name), file.read()


def write(folder: Path, **tables: pl.DataFrame) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.write_parquet(folder / f"{name}.parquet")


def stays_of(subjects: pl.DataFrame, end: datetime | None = None) -> pl.DataFrame:
    return (
        subjects.select("subject_id")
        .unique()
        .with_columns(stay_id="subject_id", start=ADMISSION, end=pl.lit(end, pl.Datetime("us")))
    )


def physionet_2012(folder: Path) -> None:
    """Death in hospital, predicted at 48 hours. Set A trains, and set B is held out."""
    lines, outcomes = [], []
    for path, content in members("physionet-2012.tar.xz"):
        if path.name.startswith("Outcomes"):
            split = "train" if path.stem.endswith("a") else "held_out"
            outcomes.append(pl.read_csv(content).with_columns(split=pl.lit(split)))
        else:
            lines += [f"{path.stem},{line}" for line in content.decode().splitlines()[1:]]
    schema = {"subject_id": pl.String, "clock": pl.String, "code": pl.String, "numeric_value": pl.Float64}
    rows = pl.read_csv(io.StringIO("\n".join(lines)), has_header=False, schema=schema)
    clock = pl.col("clock").str.split(":").cast(pl.List(pl.Int64))
    is_unit = pl.col("code") == "ICUType"
    events = rows.filter(pl.col("code") != "RecordID", pl.col("numeric_value") != -1).select(
        "subject_id",
        time=ADMISSION + pl.duration(hours=clock.list.first(), minutes=clock.list.last()),
        code=pl.when(is_unit)
        .then("ICUType " + pl.col("numeric_value").cast(pl.Int8).cast(pl.String))
        .otherwise("code"),
        numeric_value=pl.when(~is_unit).then("numeric_value"),
    )
    labels = pl.concat(outcomes).select(
        "split",
        subject_id=pl.col("RecordID").cast(pl.String),
        stay_id=pl.col("RecordID").cast(pl.String),
        prediction_time=ADMISSION + timedelta(hours=48),
        boolean_value=pl.col("In-hospital_death") == 1,
    )
    write(
        folder,
        events=events,
        stays=stays_of(labels),
        labels=labels.drop("split"),
        splits=labels.select("subject_id", "split"),
    )


def physionet_2019(folder: Path) -> None:
    """Sepsis, hourly, in `a` and `b`. Hospital A's patients with a number divisible by 5 are held out."""
    lines: dict[str, list[str]] = {"a": [], "b": []}
    for path, content in members("physionet-2019.tar.xz"):
        header, *body = content.decode().splitlines()
        lines[path.parent.name[-1].lower()] += [f"{path.stem}|{line}" for line in body]
    schema = {"subject_id": pl.String} | dict.fromkeys(header.split("|"), pl.Float64)
    fixed = ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime"]
    for hospital, own in lines.items():
        hours = pl.read_csv(
            io.StringIO("\n".join(own)), has_header=False, separator="|", schema=schema, null_values="NaN"
        )
        hours = hours.with_columns(time=ADMISSION + pl.duration(hours=pl.col("ICULOS").cast(pl.Int64)))
        is_first = pl.col("time") == pl.col("time").min().over("subject_id")
        events = (
            hours.with_columns(pl.when(is_first).then(pl.col(fixed)))
            .drop("ICULOS", "SepsisLabel")
            .unpivot(index=["subject_id", "time"], variable_name="code", value_name="numeric_value")
            .drop_nulls()
        )
        # The label turns 1 six hours before onset. Where it starts at 1, the onset is unknown.
        turns = pl.col("time").filter(pl.col("SepsisLabel") == 1).min().over("subject_id")
        labels = hours.select(
            "subject_id",
            stay_id="subject_id",
            prediction_time="time",
            boolean_value=pl.col("SepsisLabel") == 1,
            onset_time=pl.when(turns > pl.col("time").min().over("subject_id")).then(turns + timedelta(hours=6)),
        )
        held_out = pl.col("subject_id").str.slice(1).cast(pl.Int64) % 5 == 0
        splits = labels.select(
            "subject_id", split=pl.when(held_out).then(pl.lit("held_out")).otherwise(pl.lit("train"))
        ).unique()
        write(folder / hospital, events=events, stays=stays_of(labels), labels=labels, splits=splits)


def codiesp(folder: Path) -> None:
    """Each case report as a stay with one note and its diagnoses. The dev set is held out."""
    reports, codes = [], []
    for path, content in members("codiesp.tar.xz"):
        if path.suffix == ".txt":
            reports.append((path.stem, content.decode(), "train" if "train" in path.parts else "held_out"))
        elif path.name.endswith("D.tsv"):
            codes.append(pl.read_csv(content, separator="\t", has_header=False, new_columns=["subject_id", "code"]))
    notes = pl.DataFrame(reports, ["subject_id", "text", "split"], orient="row")
    placed = {"stay_id": pl.col("subject_id"), "time": pl.lit(ADMISSION + timedelta(hours=1))}
    write(
        folder,
        notes=notes.select("subject_id", "text", note_type=pl.lit("case report"), **placed),
        events=pl.concat(codes).with_columns(code_system=pl.lit("ICD10CM"), **placed),
        stays=stays_of(notes, ADMISSION + timedelta(days=1)),
        splits=notes.select("subject_id", "split"),
    )


def _folds(groups: pl.Series, seed: int = 0) -> pl.Series:
    """Deal the groups into folds, in a seeded order."""
    distinct = groups.unique().sort()
    order = np.random.default_rng(seed).permutation(len(distinct))
    return groups.replace_strict(distinct, order % FOLDS).alias("fold")


def eicu(folder: Path) -> list[str]:
    """Each ICU stay with its hourly values, its pick-list text as notes, and its diagnoses. Folds are by hospital.

    Return the 25 commonest diagnoses.
    """
    tables = {
        path.stem: pl.read_csv(content, infer_schema_length=None) for path, content in members("eicu-demo.tar.xz")
    }
    ids = dict.fromkeys(["subject_id", "stay_id"], pl.col("patientunitstayid").cast(pl.String))

    def after(minutes: pl.Expr | str) -> pl.Expr:
        return ADMISSION + pl.duration(minutes=minutes)

    patients = tables["patient"].filter(pl.col("unitdischargeoffset") > 0)
    values = tables["hourly"].unpivot(index=["patientunitstayid", "hour"], variable_name="code").drop_nulls()
    events = values.select(
        "code", **ids, time=after((pl.col("hour") + 1) * 60), numeric_value=pl.col("value").cast(float)
    )
    first_code = pl.col("icd9code").str.extract(r"^([\dVE][\d.]*\d)(,|$)")
    codes = tables["diagnosis"].select(**ids, code=first_code, code_system=pl.lit("ICD9CM")).drop_nulls().unique()
    lines = {
        "admissiondx": ("admitdxenteredoffset", pl.col("admitdxpath")),
        "pasthistory": ("pasthistoryenteredoffset", pl.col("pasthistorypath")),
        "treatment": ("treatmentoffset", pl.col("treatmentstring")),
        "careplangeneral": ("cplitemoffset", pl.concat_str("cplgroup", "cplitemvalue", separator=": ")),
    }
    notes = pl.concat(
        tables[name].select(**ids, time=after(offset), note_type=pl.lit(name), text=text)
        for name, (offset, text) in lines.items()
    )
    write(
        folder,
        events=pl.concat([events, codes], how="diagonal"),
        notes=notes.drop_nulls().group_by(pl.exclude("text")).agg(pl.col("text").sort().str.join("\n")),
        stays=patients.select(**ids, start=ADMISSION, end=after("unitdischargeoffset")),
    )
    # A patient who was at two hospitals stays in one fold.
    hospitals = patients.select(pl.col("hospitalid").min().over("uniquepid")).to_series()
    write(folder / "folds", folds=patients.select(subject_id=ids["subject_id"], fold=_folds(hospitals)))
    return codes.group_by("code").len().sort("len", "code", descending=[True, False])["code"].head(25).to_list()


def neiss(folder: Path) -> None:
    """Each injury visit with its coded fields and its narrative. The outcome is that the patient did not go home."""
    visits = pl.read_csv(lzma.decompress((data_folder() / "neiss.csv.xz").read_bytes()), infer_schema=False)
    visits = visits.with_columns(subject_id="CPSC_Case_Number", stay_id="CPSC_Case_Number", time=ADMISSION)
    placed = ["subject_id", "stay_id", "time"]
    fields = visits.unpivot(["Sex", "Body_Part", "Diagnosis", "Location", "Product_1"], index=placed).drop_nulls()
    coded = fields.select(*placed, code=pl.col("variable") + " " + pl.col("value").str.replace_all("/", " or "))
    ages = visits.select(*placed, code=pl.lit("Age"), numeric_value=pl.col("Age").cast(float))
    write(
        folder,
        events=pl.concat([coded, ages], how="diagonal").with_columns(kind=pl.lit("other")),
        notes=visits.select(*placed, note_type=pl.lit("narrative"), text="Narrative"),
        stays=stays_of(visits, ADMISSION + timedelta(hours=4)),
        labels=visits.select(
            "subject_id",
            "stay_id",
            prediction_time=ADMISSION + timedelta(hours=1),
            boolean_value=pl.col("Disposition").str.contains("ADMITTED|TRANSFERRED|OBSERVATION|FATALITY"),
        ),
    )
    write(folder / "folds", folds=visits.select("subject_id", fold=_folds(visits["subject_id"])))


def study_of(folder: Path) -> dict[str, Any]:
    """Return the study of a folder that was written here. It has no [models], and so trains the default ones."""
    labels = folder / "labels.parquet"
    # PhysioNet 2019's protocol scores every hour, those after the onset of sepsis too.
    has_onsets = labels.exists() and "onset_time" in pl.read_parquet_schema(labels)
    codes = {"kind": "stay_codes", "top_codes": 50, "cutoffs": ["end"]}
    return {
        "data": {"format": "tables", "path": folder, "midnight": "time", "lab_delay": "0h"},
        "task": {"kind": "labels", "path": labels, "at_risk_only": not has_onsets} if labels.exists() else codes,
        "split": {"path": folder / "splits.parquet"},
        "evaluation": {"resamples": 0},
    }
