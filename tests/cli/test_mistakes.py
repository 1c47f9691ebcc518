"""A user's mistake exits 2 before any training, with its cause and its fix."""

import subprocess
import sys

import pytest

from support import command, write_files

STUDY = """
[data]
format = "tables"
path = "."
[task]
kind = "labels"
path = "labels.csv"
[split]
path = "splits.csv"
[models.first]
family = "haim"
inputs = ["events"]
"""
FILES = {
    "events": "subject_id,time,code,numeric_value\n"
    + "".join(f"{n},2020-01-01 10:00,sodium,{130 + n}\n" for n in range(8)),
    "labels": "subject_id,prediction_time,boolean_value\n"
    + "".join(f"{n},2020-01-02 10:00,{n % 2}\n" for n in range(8)),
    "splits": "subject_id,split\n" + "".join(f"{n},{'train' if n < 7 else 'test'}\n" for n in range(8)),
}
MISTAKES = {
    "absent.csv is not a file": (STUDY.replace("labels.csv", "absent.csv"), {}),
    "has no column 'code'": (STUDY, {"events": FILES["events"].replace("code", "test")}),
    "column 'time': 8 cells cannot be read as dates (first in row 2)": (
        STUDY,
        {"events": FILES["events"].replace("2020-01-01", "SECRET")},
    ),
    "unknown key 'input'. Did you mean 'inputs'?": (STUDY.replace("inputs", "input"), {}),
    "task.path: is missing": (STUDY.replace('path = "labels.csv"', ""), {}),
    "is not valid TOML": (STUDY.replace('"."', "."), {}),
    "No label has both outcomes": (STUDY, {"labels": FILES["labels"].replace(",1\n", ",0\n")}),
    "1 subjects in more than one split": (STUDY, {"splits": FILES["splits"] + "0,test\n"}),
    "The encoder './absent' cannot be loaded": (
        STUDY + '[models.second]\nfamily = "mihst"\nencoder = "./absent"',
        {},
    ),
    "does not divide the width": (
        STUDY + '[models.second]\nfamily = "mihst"\ninputs = ["events"]\nheads = 7\nwidth = 64',
        {},
    ),
    "a name is also a folder's": (STUDY.replace("models.first", 'models."../up"'), {}),
}


def run(folder, study, **changed):
    (write_files(folder, **(FILES | changed)) / "study.toml").write_text(study)
    return command("run", folder / "study.toml", "--out", folder / "run")


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake(cause, tmp_path):
    study, changed = MISTAKES[cause]
    code, printed = run(tmp_path, study, **changed)
    assert (code, cause in printed) == (2, True), printed
    assert "SECRET" not in printed
    assert "Traceback" not in printed
    assert not (tmp_path / "run/models").exists()


def test_eight_subjects_still_run_and_say_what_is_missing(tmp_path):
    code, printed = run(tmp_path, STUDY + '[models.second]\nfamily = "mihst"\ninputs = ["events", "demographics"]')
    assert code == 0, printed
    assert "missing: no negative outcome" in printed
    assert "fewer than 25 subjects" in printed
    assert "no negative outcome" in (tmp_path / "run/report.html").read_text()


def test_an_unforeseen_fault_does_not_print_its_message(tmp_path, monkeypatch):
    monkeypatch.delenv("FORECHART_DEBUG", raising=False)
    monkeypatch.setattr("forechart.pipeline.run.prepare_study", lambda *_: int("SEC" + "RET"))
    code, printed = run(tmp_path, STUDY)
    assert (code, "ValueError" in printed, "SECRET" in printed) == (1, True, False)


@pytest.mark.parametrize("name", ["icd-forecast", "ipv-screen", "outcome", "labels"])
def test_a_template_is_a_valid_study_and_overwrites_nothing(name, tmp_path):
    import forechart

    assert command("init", name, "--out", tmp_path / "study.toml")[0] == 0
    assert forechart.load_study(tmp_path / "study.toml").models
    assert command("init", name, "--out", tmp_path / "study.toml")[0] == 2


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "forechart", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "polars", "torch", "transformers", "xgboost", "matplotlib", "pydantic"}


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "forechart.service.app", raising=False)
    assert 'pip install ".[service]"' in command("serve", "service.toml")[1]
