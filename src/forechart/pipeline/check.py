"""`check`: what a study reads, drops and assumes. It trains nothing."""

from dataclasses import dataclass
from io import StringIO
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import StudyError
from forechart.pipeline.cross_validation import fold_cohorts
from forechart.pipeline.folder import claimed
from forechart.pipeline.frames import naming_frames
from forechart.pipeline.input_coverage import (
    COVERAGE,
    coverage_warnings,
    input_coverage,
    study_readers,
    with_usable_inputs,
)
from forechart.pipeline.jobs import study_jobs
from forechart.pipeline.leaks import find_leaks
from forechart.pipeline.outputs import check_table_path, refuse_inputs, write_batches
from forechart.pipeline.preparation import PreparedStudy, prepare_study, read_without_task, require_trainable
from forechart.pipeline.reading_notices import other_inputs, reading_warnings
from forechart.pipeline.scoring import require_applicable_evaluation
from forechart.pipeline.training import check_jobs
from forechart.report.notebook import check_as_html
from forechart.report.terminal import print_findings
from forechart.results.leaks.acceptance import require_no_stop, with_acceptances
from forechart.results.leaks.finding import as_table
from forechart.results.participants import describe_data
from forechart.results.sample_size import ASSUMED_AUROC, ASSUMED_CORRELATION, FEW_POSITIVES, count_positives
from forechart.results.tables import DataTables
from forechart.scratch import scratch_folder
from forechart.study import StudyLike, load_study
from forechart.timeline import Ledger
from forechart.timeline.schema import EVENTS, TIME

_POSITIVES, _INPUTS = "Positives, and the expected width of the AUROC's 95% interval", "Moments that have each input"
_NOT_SHOWN = ("moments", "positive_moments", "subjects")  # with several labels, so that the table fits a terminal


@dataclass(frozen=True, repr=False)
class Check:
    """The findings of `check`, which `print` and a notebook show as tables.

    Its counts and dates are exact, so share it only with people who may see the data.

    Attributes
    ----------
    tables : polars.DataFrame
        The rows that were read, kept and dropped in each table, and the table's first and last time.
    details : polars.DataFrame
        How many of each table's rows were dropped or changed, and why.
    assumptions : list of str
        When each kind of fact is assumed to be known, and which files and columns are not read.
    flow : polars.DataFrame
        How many were left out by each of the task's rules.
    sizes : polars.DataFrame
        The size of each split.
    preparation : polars.DataFrame
        What redaction and code mapping changed.
    problem : StudyError or None
        The error that would stop a run after the data has been read, if there is one.
    mappings : polars.DataFrame
        How each visit class, sex, code system and note type was read, and each file's date order and decimal mark.
    warnings : list of str
        Findings that may call for a change to the study or to the data. Every other command gives these warnings too.
    leaks : polars.DataFrame
        The findings of the leak checks that need no model, as in a run's ``leaks.csv``.
    positives : polars.DataFrame
        The positive moments and subjects for each cutoff in each split or fold. ``auroc_width`` is the width that the
        95% interval would have at an AUROC of 0.75. Several labels are summarised in one row.
    positives_by_label : polars.DataFrame
        The figures of `positives` for each label separately.
    inputs : polars.DataFrame
        The ``fraction`` of moments that have each input, for each model and cutoff. The column ``of`` gives the number
        of moments that were sampled, which is at most 2,000.

    Examples
    --------
    >>> forechart.check("study.toml").sizes["split"].to_list()
    ['train', 'tuning', 'held_out']
    """

    tables: pl.DataFrame
    details: pl.DataFrame
    assumptions: list[str]
    flow: pl.DataFrame
    sizes: pl.DataFrame
    preparation: pl.DataFrame
    problem: StudyError | None
    mappings: pl.DataFrame
    warnings: list[str]
    leaks: pl.DataFrame
    positives: pl.DataFrame
    positives_by_label: pl.DataFrame
    inputs: pl.DataFrame

    def sections(self) -> dict[str, pl.DataFrame]:
        """Return the tables that have rows, under their headings."""
        headed = {
            "Rows": self.tables,
            "Dropped or changed": self.details,
            "How values were read": self.mappings,
            "Redaction and code mapping": self.preparation,
            "Cohort flow": self.flow,
            "Splits": self.sizes,
            _POSITIVES: self.positives.drop(_NOT_SHOWN if self._has_several_labels else ()),
            _INPUTS: _as_percentages(self.inputs),
            "Leak checks": self.leaks,
        }
        return {heading: table for heading, table in headed.items() if table.height}

    def captions(self) -> dict[str, str]:
        """Return what must be said under some of the sections, by their headings."""
        widths = (
            f"A width is from end to end. It assumes an AUROC of {ASSUMED_AUROC}, and a correlation of "
            f"{ASSUMED_CORRELATION} between one subject's scores."
        )
        if self._has_several_labels:
            widths += (
                " A positive subject has any label. The counts per label are of positive subjects, and a rare label "
                f"has fewer than {FEW_POSITIVES}."
            )
        return {_POSITIVES: widths, _INPUTS: "A stay's own start and end do not count as events."}

    @property
    def _has_several_labels(self) -> bool:
        return "rare_labels" in self.positives.columns

    def __repr__(self) -> str:
        text = StringIO()
        warnings = [f"A run would stop: {self.problem}", *self.warnings] if self.problem else self.warnings
        print_findings(self.sections(), self.captions(), self.assumptions, warnings, text)
        return text.getvalue().strip()

    def _repr_html_(self) -> str:
        return check_as_html(self.sections(), self.captions(), self.assumptions, self.warnings, self.problem)


def check(study: StudyLike, *, removed_text: str | PathLike[str] | None = None) -> Check:
    """Read a study's data and build its cohort, without training anything.

    Parameters
    ----------
    study : path or dict or Study
        The study. Only its ``[data]`` section is required.
    removed_text : path, optional
        A ``.csv`` or ``.parquet`` file to which the sentences that redaction removes are written. The file holds
        patient data.

    Returns
    -------
    Check
        What was read, dropped and assumed, and any problem that would stop a run.

    Examples
    --------
    >>> checked = forechart.check("study.toml")
    >>> checked.tables["dropped"].sum(), checked.problem
    (0, None)
    """
    study = load_study(study)
    if removed_text is not None:
        check_table_path(Path(removed_text))
        if study.task is None or not study.task.redacts:
            raise StudyError("This study removes no text from notes.", "Leave out --removed-text, or set `redact`.")
    ledger, data, problem, leaks = None, DataTables(), None, as_table([])
    of_cohort: tuple[str, ...] = ()
    positives, inputs = (pl.DataFrame(), pl.DataFrame()), pl.DataFrame(schema=COVERAGE)
    with scratch_folder() as scratch, claimed(scratch, "check") as folder, naming_frames(folder.inputs):
        study = study.with_frames_saved(folder.inputs)
        try:
            if study.task:
                prepared = with_usable_inputs(prepare_study(study, folder, quiet=True))
                ledger, of_cohort = prepared.timeline.ledger, prepared.cohort.warnings
                data = describe_data(prepared.task, prepared.timeline, prepared.cohort)
                positives = count_positives(prepared.cohort)
                inputs = input_coverage(prepared, study_readers(prepared.study))
                if removed_text is not None:
                    _write_removed_text(prepared, Path(removed_text))
                require_trainable(prepared.cohort)
                require_applicable_evaluation(prepared)
                for cohort in (prepared.cohort, *fold_cohorts(prepared)):
                    check_jobs(study_jobs(prepared), cohort)
                leaks = find_leaks(prepared, folder)
                require_no_stop(leaks, study)
        except StudyError as error:
            problem = error
        ledger = ledger or read_without_task(study, folder, quiet=True).ledger
        warnings, unread = reading_warnings(study.data, ledger, other_inputs(study))
    details = ledger.details().drop_nulls().drop("read")
    assumptions = [*ledger.assumptions, *filter(None, [unread])]
    return Check(
        _totals(ledger),
        details,
        assumptions,
        data.flow,
        data.sizes,
        data.preparation,
        problem,
        ledger.mapping_table(),
        [*warnings, *of_cohort, *coverage_warnings(inputs)],
        with_acceptances(leaks, study),
        *positives,
        inputs,
    )


def _as_percentages(inputs: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each model and cutoff, with a column for each input."""
    cells = inputs.with_columns(cell=pl.Series([f"{fraction:.1%}" for fraction in inputs["fraction"]], dtype=pl.String))
    return cells.pivot("input", index=["model", "cutoff"], values="cell")


def _totals(ledger: Ledger) -> pl.DataFrame:
    rows = [
        (name, account.read, account.kept, account.read - account.kept, account.first, account.last)
        for name, account in ledger.tables.items()
    ]
    counts = dict.fromkeys(["read", "kept", "dropped"], pl.Int64())
    return pl.DataFrame(rows, {"table": pl.String(), **counts, "first": TIME, "last": TIME}, orient="row")


def _write_removed_text(prepared: PreparedStudy, path: Path) -> None:
    refuse_inputs(path, [Path(file) for files in prepared.inputs.values() for file in files])
    rules = prepared.task.rules
    assert rules
    schema = rules.removed_text(pl.DataFrame(schema=EVENTS)).schema
    write_batches(map(rules.removed_text, prepared.timeline.events()), schema, path)
