"""What any release stored opens whole, and scores as it did."""

import tarfile
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

import forechart
from forechart.models.card import FORMAT


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("task", ["forecast", "screening"])
def test_a_stored_run(version, task, tmp_path):
    with tarfile.open(Path(__file__).parent / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = forechart.Run(tmp_path / task / "run")
    assert run.metrics.height and run.cohort.height
    assert forechart.load_study(run.path / "study.toml").models
    for (name,), stored in run.predictions.drop("split", "outcome").group_by("model"):
        moments = stored.select("subject_id", "stay_id", "prediction_time", "cutoff").unique()
        scored = forechart.predict(
            run.path / "models" / name, tmp_path / task / "data", at=moments, encoder=str(tmp_path / "encoder")
        )
        # Another processor may round a note's vector differently.
        assert_frame_equal(scored.select(stored.columns), stored, check_row_order=False, abs_tol=1e-4)
