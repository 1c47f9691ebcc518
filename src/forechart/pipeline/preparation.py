"""From a study to its timeline and cohort: the start that `check`, `run`, `validate` and `export` share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from forechart.errors import StudyError
from forechart.models.model import Model
from forechart.pipeline.folder import RunFolder
from forechart.pipeline.frames import require_frames_read
from forechart.pipeline.reading_notices import announce_reading, dropped_rows, other_inputs
from forechart.pipeline.rename_check import require_renames_keep_redaction
from forechart.pipeline.task_tables import TaskTables
from forechart.progress import say, step
from forechart.reading import Conventions
from forechart.scratch import scratch_folder
from forechart.sources import locate_files, read_fingerprinted, read_timeline
from forechart.storage import atomic_write, code_fingerprint, file_fingerprint, fingerprint
from forechart.study import Study
from forechart.study.data import Data
from forechart.study.section import without_paths
from forechart.tasks.context import CohortContext, TableCache
from forechart.tasks.folds import with_folds
from forechart.tasks.splits import grouped_by_person
from forechart.tasks.task import Task
from forechart.timeline import Cohort, Timeline
from forechart.timeline.codebook import Codebook

VALIDATION_SPLIT = "validation"
# A change to these cannot change a timeline, a cohort or a model.
_PRESENTATION_CODE = ("cli/", "service/", "report/", "results/", "synthetic/")
_FORMATS_WITH_SHIFTED_DATES = ("mimic3", "mimic4")
_SHIFTED_DATES = "MIMIC shifts each patient's dates at random, so a split by date does not test on later patients."

Fingerprints = dict[str, dict[str, str]]  # by table, and then by file


@dataclass(frozen=True)
class PreparedStudy:
    study: Study
    task: Task
    codebook: Codebook
    timeline: Timeline  # as it was read
    prepared: Timeline  # as models may read it
    cohort: Cohort
    inputs: Fingerprints
    key: str  # a fingerprint of all that decides the cohort and its charts
    # Prepares the same data for other splits of the cohort, in another folder.
    resplit: "Callable[[Cohort, RunFolder], PreparedStudy] | None" = None

    @property
    def folds(self) -> int | None:
        """The number of folds, if the study is cross-validated. A validation is not, whatever its [split] says."""
        return self.study.split.folds if "fold" in self.cohort.subjects.columns else None

    @property
    def evaluated(self) -> Cohort:
        """The cohort as it is evaluated. In a cross-validation, each subject is held out once."""
        return self.cohort.renamed({"train": "held_out", "tuning": "held_out"}) if self.folds else self.cohort


@dataclass(frozen=True)
class _OpenData:
    timeline: Timeline
    inputs: Fingerprints
    key: str
    task_tables: TaskTables


def prepare_study(study: Study, folder: RunFolder, *, quiet: bool = False, as_stored: bool = False) -> PreparedStudy:
    """Read the data, build the cohort, and learn the codebook from its training split.

    With `as_stored`, what the run has read through SQL is not read again, since a database moves on.
    """
    data = _open_data(study, folder, quiet=quiet, as_stored=as_stored)
    conventions = Conventions.of(study.data, data.timeline.ledger)
    settings = study.require_task()
    task: Task = settings.task_class().from_settings(settings, conventions)
    require_renames_keep_redaction(study.data, task.rules)
    prepared = _prepare(task, data.timeline, data.key, folder.work / "prepared", folder)
    context = CohortContext(
        study, data.timeline, prepared, conventions, cached=_cache(data, folder), fetch=data.task_tables
    )
    cohort = _build_cohort(task, context)
    if study.split.folds:
        cohort = with_folds(cohort, data.timeline.subjects, study)
    resplit = partial(_learn_from_training_split, study, task, data, prepared)
    return replace(resplit(cohort, folder), resplit=resplit)


def _learn_from_training_split(
    study: Study, task: Task, data: _OpenData, prepared: Timeline, cohort: Cohort, folder: RunFolder
) -> PreparedStudy:
    """Learn the codebook and the task's timing from the training split, and apply them to everyone's charts."""
    train = cohort.split("train")
    codebook = Codebook.fit(data.timeline, train.subjects["subject_id"], study.report.suppress_up_to)
    ledger = data.timeline.ledger.model_copy(deep=True)  # each codebook counts the rows that it drops
    timeline, prepared = codebook.describe(replace(data.timeline, ledger=ledger)), replace(prepared, ledger=ledger)
    # The split is known only once the charts are prepared, so what it teaches may call for a second pass.
    if task.rules and codebook.rewords(data.timeline):
        prepared = _prepare(task, timeline, data.key, folder.work / "described", folder)
    prepared = codebook.drop_undated(codebook.describe(prepared))
    return _finished(study, task.trained_on(train, timeline), codebook, data, timeline, prepared, cohort)


def prepare_validation(
    study: Study, folder: RunFolder, model: Model, left_out: pl.Series | None, split: str | None = VALIDATION_SPLIT
) -> PreparedStudy:
    """Build a study's cohort without those `left_out`, and prepare its charts as the model does.

    Everyone is in the one `split`. With none, they are split as the study says.
    """
    data = _open_data(study, folder)
    conventions = Conventions.of(study.data, data.timeline.ledger)
    settings = study.require_task()
    task = settings.task_class().from_settings(settings, conventions).for_validating(model.task, model.card.labels)
    require_renames_keep_redaction(study.data, task.rules)
    timeline = model.codebook.describe(data.timeline)
    prepared = model.codebook.drop_undated(_prepare(task, timeline, data.key, folder.work / "prepared", folder))
    context = CohortContext(
        study, timeline, prepared, conventions, split, left_out, _cache(data, folder), data.task_tables
    )
    cohort = _build_cohort(task, context)
    return _finished(study, task, model.codebook, data, timeline, prepared, cohort)


def read_without_task(study: Study, folder: RunFolder, *, quiet: bool = False) -> Timeline:
    """Read the data of a study that has no cohort. With no split, the codebook is learnt from everyone."""
    timeline = _open_data(study, folder, quiet=quiet).timeline
    codebook = Codebook.fit(timeline, timeline.subjects["subject_id"], suppress_up_to=0)  # no model will hold it
    return codebook.drop_undated(codebook.describe(timeline))


def require_trainable(cohort: Cohort, split: str = "the training split") -> None:
    train = cohort.split("train")
    positives, negatives = train.class_counts()
    if not ((positives > 0) & (negatives > 0)).any():
        raise StudyError(
            f"No label has both outcomes in {split} ({train.subjects.height} subjects).",
            "Add subjects, or check the labels and the split.",
        )


def _open_data(study: Study, folder: RunFolder, *, quiet: bool = False, as_stored: bool = False) -> _OpenData:
    """Read the data into the folder, unless the same files were read there by the same code. Say what that found."""
    data, columns = study.data, study.subject_columns()
    if data.path and data.path.is_relative_to(folder.inputs.resolve()):
        require_frames_read(data)
    inputs = {table: _fingerprints(paths) for table, paths in locate_files(data).items() if paths}
    place = folder.work / "timeline"
    if not data.uses_sql:
        key = _data_key(data, inputs)
        if not folder.is_done("timeline", _reading_key(key, columns), place):
            with folder.doing("timeline", _reading_key(key, columns)), atomic_write(place) as draft:
                read_timeline(data, draft, subject_columns=columns)
    elif as_stored and "timeline" in folder.manifest["steps"] and place.is_dir():
        inputs, key = folder.manifest["timeline_inputs"], folder.manifest["steps"]["timeline"]["key"].partition("+")[0]
    else:
        inputs, key = _read_through_sql(data, columns, inputs, place, folder)
    timeline = Timeline.open(place)
    if not quiet:
        for sentence in dropped_rows(timeline.ledger):
            say(sentence)
        announce_reading(data, timeline.ledger, other_inputs(study))
    return _OpenData(timeline, inputs, key, TaskTables(data, folder.work, as_stored=as_stored))


def _read_through_sql(
    data: Data, columns: tuple[str, ...], files: Fingerprints, place: Path, folder: RunFolder
) -> tuple[Fingerprints, str]:
    """Read the data again, as nothing else shows whether it has changed. The old timeline goes only if it has."""
    with scratch_folder(folder.work) as scratch:
        inputs = files | read_fingerprinted(data, scratch / "new", subject_columns=columns)[1]
        key = _data_key(data, inputs)
        if not folder.is_done("timeline", _reading_key(key, columns), place):
            with folder.doing("timeline", _reading_key(key, columns)), atomic_write(place) as draft:
                (scratch / "new").rename(draft)
                folder.record(timeline_inputs=inputs)
    return inputs, key


def _data_key(data: Data, inputs: Fingerprints) -> str:
    settings = without_paths(data.model_dump(exclude={"url"}))
    return fingerprint(code_fingerprint(*_PRESENTATION_CODE), settings, _contents(inputs))


def _reading_key(data_key: str, columns: tuple[str, ...]) -> str:
    """Add the subjects' further columns to the data's key. They stay out of it, so a new subgroup retrains nothing."""
    return f"{data_key}+{fingerprint(sorted(columns))}"


def _prepare(task: Task, timeline: Timeline, data_key: str, place: Path, folder: RunFolder) -> Timeline:
    """Return the timeline as the task prepares it. Redaction is slow, so its result is kept in `place`."""
    if task.rules is None:
        return task.prepare(timeline)
    key = fingerprint(data_key, len(timeline.shards), task.rules.model_dump(), timeline.descriptions())
    if not folder.is_done(place.name, key, place):
        with folder.doing(place.name, key), atomic_write(place) as draft, step("Redacting and mapping"):
            draft.mkdir()
            task.prepare(timeline, draft)
    return timeline.with_shards_in(place)


def _cache(data: _OpenData, folder: RunFolder) -> TableCache:
    return lambda name, key, compute: folder.cached_table(name, (data.key, key), compute)


def _build_cohort(task: Task, context: CohortContext) -> Cohort:
    with step("Building the cohort"):
        cohort = grouped_by_person(task.build_cohort(context), context.timeline)
    study = context.study
    if study.split.held_out_after and study.data.format in _FORMATS_WITH_SHIFTED_DATES and not context.single_split:
        return replace(cohort, warnings=(*cohort.warnings, _SHIFTED_DATES))
    return cohort


def _finished(
    study: Study,
    task: Task,
    codebook: Codebook,
    data: _OpenData,
    timeline: Timeline,
    prepared: Timeline,
    cohort: Cohort,
) -> PreparedStudy:
    task = task.with_names(timeline.descriptions())
    task_files = _fingerprints(other_inputs(study)) | data.task_tables.fingerprints
    inputs = data.inputs | ({"task and splits": task_files} if task_files else {})
    key = fingerprint(
        data.key,
        _contents(inputs),
        without_paths(study.model_dump(include={"seed", "task", "split"})),
        study.report.suppress_up_to,  # decides which codes and terms a model may keep
        task.model_dump(),
        codebook.model_dump(),
        cohort.subjects.select("subject_id", "split").rows(),
    )
    return PreparedStudy(study, task, codebook, timeline, prepared, cohort, inputs, key)


def _fingerprints(paths: list[Path]) -> dict[str, str]:
    with step("Fingerprinting inputs"):
        return {str(path): file_fingerprint(path) for path in paths if path.is_file()}


def _contents(inputs: Fingerprints) -> dict[str, list[str]]:
    """Return the fingerprints without the files' paths, so that moving a project redoes nothing."""
    return {table: list(files.values()) for table, files in inputs.items()}
