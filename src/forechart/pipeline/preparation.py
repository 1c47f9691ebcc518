"""From a study to its timeline and cohort: the start that every verb shares."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from forechart.errors import StudyError
from forechart.pipeline.folder import VERSION, RunFolder
from forechart.progress import step
from forechart.reading import Conventions
from forechart.sources import locate_files, read_timeline
from forechart.storage import file_fingerprint, fingerprint, replacing
from forechart.study import Study
from forechart.study.data import Data
from forechart.study.tasks import Labels, Screening, StayCodesSettings
from forechart.tasks import labels, stay_codes
from forechart.tasks.screening.rules import ChartRules
from forechart.tasks.splits import CohortContext, split_files
from forechart.timeline import Cohort, Timeline


@dataclass(frozen=True)
class PreparedStudy:
    study: Study
    task: StayCodesSettings | Labels | Screening
    timeline: Timeline  # as it was read
    prepared: Timeline  # as models may read it
    rules: ChartRules | None
    cohort: Cohort
    inputs: dict[str, dict[str, str]]  # by table, each file's fingerprint
    key: str  # of all that decides the cohort and its charts


def _fingerprints(paths: list[Path]) -> dict[str, str]:
    with step("Fingerprinting inputs"):
        return {str(path): file_fingerprint(path) for path in paths if path.is_file()}


def _task_files(study: Study) -> list[Path]:
    task = study.task
    if isinstance(task, Screening):
        enrolments = [source.cases for source in (task, *task.validation.values()) if source.cases]
        return [
            *split_files(study),
            *enrolments,
            *(area.path for area in task.areas.values()),
            Path(task.condition),
        ]
    return [*split_files(study), *(labels.label_files(task) if isinstance(task, Labels) else ())]


def open_timeline(data: Data, folder: RunFolder) -> tuple[Timeline, dict[str, dict[str, str]], str]:
    inputs = {table: _fingerprints(paths) for table, paths in locate_files(data).items() if paths}
    key, place = fingerprint(VERSION, data.model_dump(), inputs), folder.work / "timeline"
    if not folder.is_done("timeline", key, place):
        with folder.doing("timeline", key), replacing(place) as draft:
            read_timeline(data, draft)
    return Timeline.open(place), inputs, key


def _prepared(timeline: Timeline, rules: ChartRules, key: str, folder: RunFolder) -> Timeline:
    key, place = fingerprint(key, rules.model_dump()), folder.work / "prepared"
    if not folder.is_done("preparation", key, place):
        with folder.doing("preparation", key), replacing(place) as draft, step("Redacting and mapping"):
            draft.mkdir()
            rules.apply(timeline, draft)
    return timeline.with_shards_in(place)


def set_up(
    study: Study,
    folder: RunFolder,
    *,
    rules: ChartRules | None = None,
    unsplit_as: str | None = None,
    unwanted: pl.Series | None = None,
) -> PreparedStudy:
    """`rules`, `unsplit_as` and `unwanted` serve the validation of a model that is already trained."""
    task = study.require_task()
    task_inputs = _fingerprints(_task_files(study))
    timeline, inputs, key = open_timeline(study.data, folder)
    conventions = Conventions.of(study.data, timeline.ledger)
    if isinstance(task, Screening):
        rules = rules or ChartRules.of(task, conventions)
    prepared = _prepared(timeline, rules, key, folder) if rules else timeline
    context = CohortContext(study, timeline, conventions, unsplit_as, unwanted)
    with step("Building the cohort"):
        if isinstance(task, StayCodesSettings):
            cohort = stay_codes.build(task, context)
        elif isinstance(task, Labels):
            cohort = labels.build(task, context)
        else:
            from forechart.tasks.screening import cohort as screening  # its solvers are slow to import

            cohort = screening.build(task, context, prepared)
    key = fingerprint(
        key,
        task_inputs,
        study.model_dump(include={"seed", "task", "split"}),
        rules and rules.model_dump(),
        unwanted is not None and sorted(unwanted),
    )
    return PreparedStudy(
        study,
        task,
        timeline,
        prepared,
        rules,
        cohort,
        inputs | ({"task and splits": task_inputs} if task_inputs else {}),
        key,
    )


def require_trainable(cohort: Cohort) -> None:
    positives, negatives = cohort.split("train").class_counts()
    if not ((positives > 0) & (negatives > 0)).any():
        raise StudyError(
            f"No label has both outcomes in the training split ({cohort.split('train').subjects.height} subjects).",
            "Add subjects, or check the labels and the split.",
        )
