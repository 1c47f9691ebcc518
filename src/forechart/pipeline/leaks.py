"""The leak checks as a step of `run`, `validate` and `check`."""

import polars as pl

from forechart.pipeline.folder import LEAKS_FILE, RunFolder
from forechart.pipeline.outputs import write_table
from forechart.pipeline.preparation import PreparedStudy
from forechart.progress import say, step
from forechart.results.leaks.acceptance import require_no_stop, with_acceptances
from forechart.results.leaks.checks import LeakCheck
from forechart.storage import code_fingerprint
from forechart.study import Study


def find_leaks(prepared: PreparedStudy, folder: RunFolder) -> pl.DataFrame:
    """Return the findings of the checks that need no model."""
    study = prepared.study

    def check() -> pl.DataFrame:
        with step("Checking for leaks"):
            return LeakCheck(study, prepared.task, prepared.prepared, prepared.cohort).run()

    return folder.cached_table("leaks", (prepared.key, study.report.suppress_up_to, code_fingerprint()), check)


def check_leaks(prepared: PreparedStudy, folder: RunFolder) -> pl.DataFrame:
    """Write the findings to `leaks.csv` and return them. Raise a StudyError if one of them stops the run."""
    leaks = find_leaks(prepared, folder)
    write_leaks(leaks, prepared.study, folder)
    require_no_stop(leaks, prepared.study)
    if leaks.height:
        say(f"The leak checks have findings, which are in {folder.path / LEAKS_FILE}.")
    return leaks


def write_leaks(leaks: pl.DataFrame, study: Study, folder: RunFolder) -> None:
    write_table(with_acceptances(leaks, study), folder.path / LEAKS_FILE)
