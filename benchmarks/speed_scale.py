"""Time and memory on large inputs, each in a process of its own."""

import gzip
import shutil
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import transformers

from forechart.codes.icd import icd_descriptions
from forechart.synthetic.community import simulate_community
from open_data import data_folder, write
from speed_encoding import MINILM
from timing import cpu_and_memory, in_a_process

_FEW_PATIENTS, _PATIENTS = 300, 2000
_VOCABULARY, _WORDS_PER_SENTENCE = 500_000, 10
_READ = """
from pathlib import Path
from forechart.sources import read_timeline
from forechart.study.data import Data
timeline = read_timeline(Data(format="mimic3", path={data!r}), Path({out!r}))
assert timeline.ledger.tables["labevents"].kept == {rows}
"""


def _copies_of_the_demo(folder: Path, copies: int) -> int:
    """MIMIC-III's demo with each patient so many times. Returns the number of labs."""
    demo = data_folder() / "mimic-iii-demo"
    folder.mkdir()
    for name in ("PATIENTS", "ADMISSIONS", "DIAGNOSES_ICD", "LABEVENTS"):
        table = pl.read_csv(demo / f"{name}.csv", infer_schema=False)
        with (folder / f"{name}.csv").open("wb") as file:
            for copy in range(copies):
                ids = pl.selectors.by_name("subject_id", "hadm_id", require_all=False).cast(pl.Int64)
                table.with_columns(ids + copy * 10**6).write_csv(file, include_header=copy == 0)
    return table.height * copies


def reading() -> None:
    """The baseline only copies the labs into Parquet, with known types and with the timeline's own compression."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data"
        rows, labs = _copies_of_the_demo(data, 368), data / "LABEVENTS.csv"
        for form in ("plain", "gzipped"):
            if form == "gzipped":
                with (
                    labs.open("rb") as plain,
                    gzip.open(data / "LABEVENTS.csv.gz", "wb", compresslevel=1) as packed,
                ):
                    shutil.copyfileobj(plain, packed)
                labs.unlink()
                labs = data / "LABEVENTS.csv.gz"
            bare = (
                f"import polars as pl; pl.scan_csv({str(labs)!r}, "
                "schema_overrides={'value': pl.String, 'valuenum': pl.Float64, 'hadm_id': pl.Int64, "
                f"'charttime': pl.Datetime}}).sink_parquet({scratch + '/bare.parquet'!r}, compression='lz4')"
            )
            baseline, _ = cpu_and_memory(bare)
            ours, memory = cpu_and_memory(_READ.format(data=str(data), out=f"{scratch}/{form}", rows=rows))
            print(
                f"Reading {rows:,} labs, {form}: bare polars {baseline:.1f} CPU-seconds, forechart {ours:.1f}, "
                f"{ours / baseline:.1f} times its time, {memory:.1f} GB (target: 3 times, 3 GB)",
                flush=True,
            )


def _write_screening_extract(folder: Path, patients: int) -> None:
    """The demo's community, with two more sentences in each note. As in real notes, new words never stop coming."""
    simulate_community(folder, patients, seed=0)
    notes = pl.read_csv(folder / "notes.csv", infer_schema=False)
    random = np.random.default_rng(0)
    letters = random.choice(list("aabcdeefghiiklmnooprsttu"), (_VOCABULARY, 7))
    vocabulary = pl.Series(letters.view("U7").ravel())
    ranks = (30 * random.pareto(0.6, (2, _WORDS_PER_SENTENCE, notes.height)) % _VOCABULARY).astype(int)  # Zipf's law
    sentences = [pl.concat_str([vocabulary[row] for row in sentence], separator=" ") + "." for sentence in ranks]
    notes.with_columns(pl.concat_str("text", *sentences, separator=" ")).write_csv(folder / "notes.csv")


def _screening_study(data: Path) -> dict[str, object]:
    """Both sizes fill the training matrix to its cap. There is no search, whose fixed cost would hide the growth."""
    linear = {"family": "haim", "learner": "logistic", "text": ["terms"], "max_moments": 1000, "search": "none"}
    return {
        "data": {"format": "tables", "path": str(data)},
        "task": {"kind": "screening", "condition": "ipv", "cases": f"{data}/enrolments_north.csv"},
        "models": {"linear": linear},
    }


def growth() -> None:
    """A screening study with redaction and a linear model on terms and events, and then the scoring of everyone.

    Fixed costs flatter the ratio of the whole times. So a tiny study shows what each further patient costs.
    """
    with tempfile.TemporaryDirectory() as scratch:

        def measure(patients: int) -> dict[str, tuple[float, float]]:
            data = Path(tempfile.mkdtemp(dir=scratch))
            _write_screening_extract(data, patients)
            out = f"{data}-run"
            calls = {"run": (_screening_study(data), out), "predict": (f"{out}/models/linear", str(data))}
            return {
                verb: cpu_and_memory(f"import forechart; forechart.{verb}{calls[verb]!r}", PYTHONWARNINGS="ignore")
                for verb in calls
            }

        measure(_FEW_PATIENTS)  # compiles and fills the file cache
        tiny, small, large = map(measure, (_FEW_PATIENTS, _PATIENTS, 10 * _PATIENTS))
    for verb in small:
        (fixed, _), (seconds, memory), (more_seconds, more_memory) = tiny[verb], small[verb], large[verb]
        print(
            f"{verb} on {_PATIENTS:,} and {10 * _PATIENTS:,} patients: {seconds:.0f} and {more_seconds:.0f} "
            f"CPU-seconds, {more_seconds / seconds:.1f} times (target: 12); "
            f"{memory:.2f} and {more_memory:.2f} GB, {more_memory / memory:.1f} times (target: 2). "
            f"A further patient costs {1000 * (seconds - fixed) / (_PATIENTS - _FEW_PATIENTS):.1f} ms up to the "
            f"first size, and {1000 * (more_seconds - seconds) / (9 * _PATIENTS):.1f} ms beyond it."
        )


def _run(study: dict[str, object], out: str) -> tuple[float, float]:
    return in_a_process(f"import forechart; forechart.run({study!r}, {out!r})")


def paper_size() -> None:
    """6,000 patients, 300,000 moments and five note types, under a shallow encoder of width 768."""
    random, patients, visits = np.random.default_rng(0), 6000, 50
    subject = np.repeat(np.arange(patients), visits)
    is_case = subject % 7 == 0
    days = np.sort(random.integers(2500, size=(patients, visits)), axis=1).ravel()
    seen = (
        pl.DataFrame({"subject_id": subject, "day": days, "case": is_case})
        .with_columns(time=datetime(2015, 1, 1, 10) + pl.duration(days="day"))
        .drop("day")
    )
    diagnoses = icd_descriptions().filter(pl.col("code").str.contains("^ICD10CM/[E-N]"))["code"].sample(2400, seed=0)

    def common(count: int) -> np.ndarray:
        return (count * random.random(seen.height) ** np.where(is_case, 2.9, 3)).astype(int)

    events = [
        seen.with_columns(code=diagnoses[common(2400)], kind=pl.lit("diagnosis")),
        seen.with_columns(code="DRUG/" + pl.Series(common(3700)).cast(pl.String), kind=pl.lit("medication")),
    ]
    events += [
        seen.with_columns(
            code=pl.lit(f"vital {n}"),
            kind=pl.lit("vital"),
            numeric_value=random.normal(size=seen.height) + 0.03 * is_case,
        )
        for n in range(8)
    ]
    notes = seen.with_columns(
        note_type=pl.Series(random.choice(list("abcde"), seen.height)),
        text="Seen for " + pl.Series(common(5000)).cast(pl.String) + ".",
    )
    people = pl.DataFrame({"subject_id": range(patients), "sex": "F", "birth_date": "1980-01-01"})
    with tempfile.TemporaryDirectory() as scratch:
        cases = people.filter(pl.col("subject_id") % 7 == 0).select("subject_id", report_date=datetime(2022, 1, 1))
        write(
            Path(scratch),
            events=pl.concat(events, how="diagonal").drop("case"),
            notes=notes.drop("case"),
            subjects=people,
            cases=cases,
        )
        transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(f"{scratch}/encoder")
        transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, intermediate_size=8)).save_pretrained(
            f"{scratch}/encoder"
        )
        study = {
            "data": {"format": "tables", "path": scratch},
            "task": {"kind": "screening", "cases": f"{scratch}/cases.parquet"},
            "models": {"fusion": {"family": "haim", "encoder": f"{scratch}/encoder"}},
        }
        seconds, memory = _run(study, f"{scratch}/run")
        print(
            f"A screening study of the paper's size: {seconds / 60:.1f} minutes, {memory:.1f} GB (target: "
            "60 minutes, 8 GB)"
        )


def extremes() -> None:
    """MIHST with 3,000 ICD-10 labels, and a stay of 50,000 lab draws and 3,000 chunks in each split."""
    random, stays, start = np.random.default_rng(0), 200, datetime(2020, 1, 1)
    codes = icd_descriptions().filter(pl.col("code").str.starts_with("ICD10CM"))["code"].sample(3000, seed=0)

    def spread(long: int, short: int) -> pl.DataFrame:
        subject = np.repeat(np.arange(stays), [long] * 3 + [short] * (stays - 3))
        return pl.DataFrame({"subject_id": subject, "stay_id": subject}).with_columns(
            time=start + pl.duration(seconds=pl.Series(random.integers(10**7, size=len(subject))))
        )

    labs, billed = spread(50_000, 20), spread(40, 40)
    events = [
        labs.with_columns(code=pl.lit("sodium"), numeric_value=random.normal(size=labs.height).round(1)),
        billed.with_columns(code=codes[np.arange(billed.height) % 3000]),
    ]
    ids = pl.DataFrame({"subject_id": range(stays)})
    with tempfile.TemporaryDirectory() as scratch:
        write(
            Path(scratch),
            events=pl.concat(events, how="diagonal"),
            notes=spread(3000, 3).with_columns(note_type=pl.lit("nursing"), text=pl.lit("Stable.")),
            stays=ids.with_columns(stay_id="subject_id", start=start, end=datetime(2020, 6, 1, 12)),
            splits=ids.with_columns(split=pl.Series(["train", "tuning", "held_out", "train"] * (stays // 4))),
        )
        study = {
            "data": {"format": "tables", "path": scratch},
            "task": {"kind": "stay_codes", "codes": codes.to_list(), "cutoffs": ["end"]},
            "split": {"path": f"{scratch}/splits.parquet"},
            "models": {"mihst": {"family": "mihst", "epochs": 1, "fine_tune": False}},
        }
        seconds, memory = _run(study, f"{scratch}/run")
        print(
            "3,000 labels, and stays of 50,000 draws and 3,000 chunks: "
            f"a one-epoch run takes {seconds:.0f} s and {memory:.1f} GB"
        )
