"""The `stay_codes` task: forecast the diagnoses and procedures that each stay will be billed with."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, field_validator
from scipy import sparse

from forechart.codes.benchmark import CODE_LISTS
from forechart.codes.icd import equivalent_categories
from forechart.codes.systems import ICD_SYSTEMS, category_of, normalise_codes, system_of, undotted, value_of
from forechart.codes.validity import Fault, fault_of
from forechart.errors import StudyError
from forechart.reading import Conventions
from forechart.study.section import OneOrMore, duration
from forechart.study.table_sections import StayType
from forechart.study.tasks import RedactableSettings
from forechart.tasks.at_risk import begins_after_death
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow
from forechart.tasks.moments import BEFORE_SUMMARY, at_next_event, cutoff_moments, require_classified
from forechart.tasks.splits import assign_splits
from forechart.tasks.task import Task, TaskDescription
from forechart.timeline import Cohort, Timeline
from forechart.timeline.cohort import OPEN_STAY, CohortTables
from forechart.timeline.schema import IS_NOTE, IS_STANDING, MOMENTS, NEVER, STAY_KEY, TIME

NAMED_CUTOFFS = ("before_summary", "end")
# Training draws one moment between each two of these hours after admission, for as long as the stay is open.
_OPEN_STAY_HOURS = (0, 0, 2, 8, 24, 3 * 24, 9 * 24, 27 * 24, 81 * 24, 243 * 24)
_FRACTION_MOVED_TO_EVENTS = 0.5
_COURSE_CUTOFFS = ("3h", "12h", "1d", "2d", "3d", "5d", "8d", "13d")
_MAX_COURSE_PREDICTIONS = 2_000_000  # per cutoff
_SECONDS_PER_HOUR = 3600
_MIN_TRANSLATED_FRACTION = 0.5  # a hospital's own translations often differ from the General Equivalence Mapping
_ICD_VERSION = pl.when(pl.col("code").str.starts_with("ICD9")).then(9).otherwise(10)


class StayCodesSettings(RedactableSettings):
    """The [task] section for `kind = "stay_codes"`."""

    kind: Literal["stay_codes"]
    top_codes: int = Field(50, ge=1)
    codes: Literal["caml-50", "mihst-50"] | tuple[str, ...] | None = None
    icd_version: Literal[9, 10] | None = None
    cutoffs: tuple[str, ...] = Field(("2d", "5d", "13d", "before_summary", "end"), min_length=1)
    clock: Literal["admission", "first_note"] = "admission"
    stay_types: Annotated[tuple[StayType, ...], OneOrMore] = ("inpatient",)

    @field_validator("cutoffs")
    @classmethod
    def _in_time_order(cls, cutoffs: tuple[str, ...]) -> tuple[str, ...]:
        """Check the cutoffs and sort them: timed ones by their duration, then the named ones."""
        if len(set(cutoffs)) < len(cutoffs):
            raise ValueError("a cutoff is listed twice.")
        try:
            timed = sorted((cutoff for cutoff in cutoffs if cutoff not in NAMED_CUTOFFS), key=duration)
        except ValueError as error:
            raise ValueError(f"{error} The named cutoffs are 'before_summary' and 'end'.") from None
        return (*timed, *(cutoff for cutoff in NAMED_CUTOFFS if cutoff in cutoffs))

    @classmethod
    def task_class(cls) -> type[Task]:
        return StayCodesTask


class StayCodesTask(Task, frozen=True):
    """Predicts a stay's ICD codes from what its chart shows at any time in the stay."""

    labels_are_billing_codes = True

    cutoffs: list[str] = []  # empty for a model of format 1, which was not trained on open stays

    @classmethod
    def from_settings(cls, settings: StayCodesSettings, conventions: Conventions) -> Self:
        return super().from_settings(settings, conventions).model_copy(update={"cutoffs": list(settings.cutoffs)})

    def build_cohort(self, context: CohortContext) -> Cohort:
        return _build_cohort(context.settings(StayCodesSettings), context)

    def describe(self, labels: Sequence[str]) -> TaskDescription:
        return TaskDescription(
            title="Forecast of stay codes",
            question=(
                f"Which of {len(labels):,} diagnosis and procedure codes will a stay be given, "
                "judging only by what the chart showed at each cutoff?"
            ),
            outcome=(
                f"The ICD codes billed for each stay ({len(labels):,} labels), "
                f"at the cutoffs {', '.join(self.cutoffs)}."
            ),
            timing="at any time in a stay" if self.cutoffs else "at its study's cutoffs only",
        )

    def trained_on(self, train: Cohort, timeline: Timeline) -> Self:
        return super().trained_on(train, timeline).model_copy(update={"hours_in_stay": None})  # any hour will do

    def training_moments(self, cohort: Cohort, timeline: Timeline, seed: int, *, at_events: bool) -> Cohort:
        """Return random moments of each open stay, its end, and the timed cutoffs that it reached while open.

        A cutoff that was brought forward to just before discharge is left out. Only hindsight can pick that moment,
        and a model that trains on it learns that an early hour means that the patient is about to leave.
        """
        moments = _with_stays(cohort, timeline)
        stays = moments.filter(cutoff=cohort.cutoffs[0])
        timed = moments.filter(pl.col("prediction_time") < BEFORE_SUMMARY)
        ended = stays.with_columns(prediction_time="closed_at", cutoff=pl.lit("end"))
        chosen = pl.concat([timed, ended, _open_stay_moments(stays, timeline, seed, at_events)])
        chosen = chosen.sort("subject_id", "start", "stay_id", "prediction_time", "cutoff")
        # The study's own cutoffs come last, as early stopping may look at the last one.
        studied = [cutoff for cutoff in cohort.cutoffs if cutoff in chosen["cutoff"]]
        cutoffs = (*(cutoff for cutoff in (OPEN_STAY, "end") if cutoff not in studied), *studied)
        return _with_moments(cohort, chosen, cutoffs)

    def course_moments(self, cohort: Cohort, timeline: Timeline, seed: int) -> Cohort:
        """Return the cohort's stays at fixed times since admission."""
        stays = cohort.take(np.flatnonzero((cohort.moments["cutoff"] == cohort.cutoffs[0]).to_numpy()))
        stays = stays.sample(max(1, _MAX_COURSE_PREDICTIONS // len(cohort.labels)), seed)
        moments = cutoff_moments(_with_stays(stays, timeline).with_columns(clock="start"), _COURSE_CUTOFFS)
        return _with_moments(stays, moments, _COURSE_CUTOFFS)

    def require_readable(self, timeline: Timeline) -> None:
        require_classified(timeline)

    def is_mistimed(self, prepared: Timeline, moments: pl.DataFrame) -> pl.Series:
        """Flag the moments that the model was not trained for. For a model of format 1, those are in open stays."""
        if self.cutoffs:
            return super().is_mistimed(prepared, moments)
        stays = moments.join(prepared.stays, on=STAY_KEY, how="left", maintain_order="left")
        return (stays["prediction_time"] < stays["end"]).fill_null(True)

    @classmethod
    def settings_to_validate(cls, settings: Any, trained: Task, labels: Sequence[str]) -> StayCodesSettings:
        """Return the settings with the trained model's labels as their codes."""
        super().settings_to_validate(settings, trained, labels)
        if not all(label.startswith("ICD") for label in labels):
            raise StudyError("The model does not predict ICD codes.", 'Validate it with kind = "labels".')
        adapted: StayCodesSettings = settings.model_copy(update={"codes": tuple(labels), "icd_version": None})
        return adapted


def _with_stays(cohort: Cohort, timeline: Timeline) -> pl.DataFrame:
    """Return the cohort's moments beside their stays, each with its row in `origin`."""
    return cohort.moments.with_row_index("origin").join(timeline.stays, on=STAY_KEY, maintain_order="left")


def _with_moments(cohort: Cohort, moments: pl.DataFrame, cutoffs: tuple[str, ...]) -> Cohort:
    """Return the cohort at other moments. A stay's codes are the same at every moment of it."""
    outcomes = cohort.outcomes[moments["origin"].to_numpy()]
    return replace(cohort, moments=moments.select(cohort.moments.columns), outcomes=outcomes, cutoffs=cutoffs)


def _open_stay_moments(stays: pl.DataFrame, timeline: Timeline, seed: int, at_events: bool) -> pl.DataFrame:
    """Draw moments at which the stays were still open.

    The times are drawn without a look at the stay's length, so that a moment's being drawn says nothing of its future.
    Half of them, or all with `at_events`, then move on to the next event, since that is when most scores are asked for.
    """
    random = np.random.default_rng(seed)
    fraction_moved = 1 if at_events else _FRACTION_MOVED_TO_EVENTS
    draws = []
    for earliest, latest in itertools.pairwise(_OPEN_STAY_HOURS):
        hours = pl.Series(random.uniform(earliest, latest, stays.height))
        draws.append(
            stays.with_columns(
                prediction_time=(pl.col("start") + pl.lit(timedelta(hours=1)) * hours).cast(TIME),
                moves_to_event=pl.Series(random.random(stays.height) < fraction_moved),
            )
        )
    drawn = pl.concat(draws).filter(pl.col("prediction_time") < pl.col("end"))
    moments = pl.concat(
        [drawn.filter(~pl.col("moves_to_event")), at_next_event(drawn.filter("moves_to_event"), timeline)]
    )
    is_open = pl.col("prediction_time").is_between("start_known_at", "end", closed="left")
    distinct = moments.filter(is_open).unique(["origin", "prediction_time"])
    return distinct.with_columns(cutoff=pl.lit(OPEN_STAY)).drop("moves_to_event")


def _build_cohort(task: StayCodesSettings, context: CohortContext) -> Cohort:
    """Build the cohort of ended, ICD-coded stays, with one moment per stay and cutoff."""
    timeline = context.timeline
    require_classified(timeline)
    flow = Flow("all", "stays")
    stays = flow.start("stays in the data", timeline.stays)
    stays = flow.exclude(stays, ~pl.col("stay_type").is_in(task.stay_types), f"not {' or '.join(task.stay_types)}")
    stays = flow.exclude(stays, pl.col("end").is_null(), "not yet ended")
    # A stay in which the patient died is still coded, so only one that began after the death is left out.
    stays = flow.exclude(stays, begins_after_death(stays, timeline), "began after the patient's death")

    codes = _icd_codes(timeline)
    stays = stays.join(_icd_versions(codes), on=STAY_KEY, how="left", maintain_order="left")
    stays = flow.exclude(stays, pl.col("in_icd9").is_null(), "no ICD code")
    positives = _likely_labels(task, codes.join(stays, on=STAY_KEY, how="semi"))
    stays = stays.with_columns(prediction_time="start", outcome_known_at="closed_at")
    stays = assign_splits(stays, context, flow, positives, are_labels=task.codes is not None)

    # A stay coded in the other version would look negative for every label, and give away its era.
    is_train = pl.col("split") == "train"
    version = _choose_icd_version(task, stays.filter(is_train))
    stays = flow.exclude(stays, ~pl.col(f"in_icd{version}"), f"not coded in ICD-{version} alone")
    codes = codes.filter(version == _ICD_VERSION)
    stays = _with_clock(stays, task, timeline, flow)
    if stays.is_empty():
        raise StudyError(f"No stay is left for the task ({flow}).", "Run `forechart check` to see what was read.")

    training_codes = codes.join(stays.filter(is_train), on=STAY_KEY, how="semi")
    labels = _choose_labels(task, version, _without_free_text(training_codes, context.study.report.suppress_up_to))
    moments = cutoff_moments(stays, task.cutoffs)
    return Cohort(
        subjects=stays.select("subject_id", "split").unique().sort("subject_id"),
        moments=moments.select(*MOMENTS, "split", group="subject_id", onset_time=pl.lit(None, TIME)),
        outcomes=_outcome_matrix(moments, codes, labels),
        labels=tuple(labels),
        cutoffs=task.cutoffs,
        flow=tuple(flow.steps),
        tables=CohortTables(cutoffs=_summarise_cutoffs(moments)),
    )


def _likely_labels(task: StayCodesSettings, codes: pl.DataFrame) -> pl.DataFrame:
    """Return the subjects' codes that may become labels: the listed ones, or else all."""
    if task.codes is not None:
        listed = pl.Series("code", CODE_LISTS[task.codes] if isinstance(task.codes, str) else task.codes, pl.String)
        bare = undotted(value_of(pl.col("code")).str.strip_chars().str.to_uppercase())
        codes = codes.filter(bare.is_in(listed.to_frame().select(bare).to_series().implode()))
    return codes.select("subject_id", label="code")


def _icd_versions(codes: pl.DataFrame) -> pl.DataFrame:
    """Say for each stay whether it is coded `in_icd9`, and whether `in_icd10`.

    A stay with both versions is coded in one if most of its codes of the other are translations of those.
    """
    codes = codes.with_columns(version=_ICD_VERSION, category=category_of(pl.col("code")), is_translated=False)
    mixed = codes.filter(pl.col("version").n_unique().over(STAY_KEY) > 1)
    if mixed.height:
        pairs = equivalent_categories()
        both_ways = pl.concat(
            [pairs.select(category="icd9", other="icd10"), pairs.select(category="icd10", other="icd9")]
        )
        present = mixed.select(*STAY_KEY, other="category")
        translated = mixed.join(both_ways, on="category").join(present, on=[*STAY_KEY, "other"], how="semi")
        codes = codes.update(translated.select(*STAY_KEY, "code", is_translated=True).unique(), on=[*STAY_KEY, "code"])

    def is_coded_in(version: int) -> pl.Expr:
        is_other = pl.col("version") != version
        return (~is_other).any() & (
            pl.col("is_translated").filter(is_other).mean().fill_null(1) >= _MIN_TRANSLATED_FRACTION
        )

    return codes.group_by(STAY_KEY).agg(in_icd9=is_coded_in(9), in_icd10=is_coded_in(10))


def _icd_codes(timeline: Timeline) -> pl.DataFrame:
    """Return the distinct ICD codes that each stay was billed with."""
    is_icd = system_of(pl.col("code")).is_in(ICD_SYSTEMS) & pl.col("billed_with").is_not_null() & IS_STANDING
    per_shard = [events.select(*STAY_KEY, "code").unique() for events in timeline.events(is_icd)]
    return pl.concat(per_shard) if per_shard else timeline.select(is_icd)


def _outcome_matrix(moments: pl.DataFrame, codes: pl.DataFrame, labels: Sequence[str]) -> sparse.csr_array:
    """Return one row per moment and one column per label, with 1 where the moment's stay has that code."""
    label_columns = pl.DataFrame({"code": labels}, {"code": pl.String}).with_row_index("column")
    positives = moments.with_row_index("row").join(codes, on=STAY_KEY).join(label_columns, on="code")
    cells = (positives["row"].to_numpy(), positives["column"].to_numpy())
    return sparse.csr_array((np.ones(positives.height, np.int8), cells), shape=(moments.height, len(labels)))


def _summarise_cutoffs(moments: pl.DataFrame) -> pl.DataFrame:
    """Return, per split and cutoff, the number of stays, how many have ended by then, and their median hours."""
    has_ended = pl.col("prediction_time") >= BEFORE_SUMMARY
    hours = (pl.col("prediction_time") - pl.col("start")).dt.total_seconds() / _SECONDS_PER_HOUR
    return moments.group_by("split", "cutoff", maintain_order=True).agg(
        stays=pl.len(), ended=has_ended.sum(), median_hours=hours.median()
    )


def _choose_icd_version(task: StayCodesSettings, training_stays: pl.DataFrame) -> int:
    """Return the ICD version that the settings name or imply, or else that of most training stays."""
    listed = CODE_LISTS[task.codes] if isinstance(task.codes, str) else task.codes
    normalised = normalise_codes(pl.Series(listed or (), dtype=pl.String), None)
    versions = {int(version) for version in normalised.str.extract(r"^ICD(9|10)").drop_nulls()}
    if task.icd_version:
        versions.add(task.icd_version)
    if len(versions) > 1:
        raise StudyError("task.codes and icd_version mix ICD-9 with ICD-10.", "Use one version.")
    if versions:
        return versions.pop()
    return 9 if training_stays["in_icd9"].sum() > training_stays["in_icd10"].sum() else 10


def _with_clock(stays: pl.DataFrame, task: StayCodesSettings, timeline: Timeline, flow: Flow) -> pl.DataFrame:
    """Add `clock`, the time from which a stay's timed cutoffs count, and exclude the stays that have none."""
    if task.clock == "admission":
        return stays.with_columns(clock="start")
    first_notes = [
        notes.group_by(STAY_KEY).agg(clock=pl.col("known_at").min())
        for notes in timeline.events(IS_NOTE, pl.col("known_at") < NEVER)
    ]
    stays = stays.join(pl.concat(first_notes), on=STAY_KEY, how="left", maintain_order="left")
    return flow.exclude(stays, pl.col("clock").is_null(), "no note to start the clock")


def _without_free_text(codes: pl.DataFrame, suppress_up_to: int) -> pl.DataFrame:
    """Leave out the codes that cannot exist and that few subjects have. As labels, they would reach the report."""
    rare = codes.filter(pl.col("subject_id").n_unique().over("code") <= suppress_up_to)["code"].unique()
    return codes.filter(~pl.col("code").is_in([code for code in rare if fault_of(code) is Fault.MALFORMED]))


def _choose_labels(task: StayCodesSettings, version: int, training_codes: pl.DataFrame) -> Sequence[str]:
    """Return a bundled list of codes, the user's own list, or the commonest codes in training."""
    if isinstance(task.codes, str):
        return CODE_LISTS[task.codes]
    if task.codes is not None:
        return _normalise_listed_codes(task.codes, version, training_codes)
    counts = training_codes.group_by("code").len().sort("len", "code", descending=[True, False])
    return counts["code"].head(task.top_codes).to_list()


def _normalise_listed_codes(codes: Sequence[str], version: int, training_codes: pl.DataFrame) -> list[str]:
    """Give the user's codes their systems.

    A code with no dot and no system could be a diagnosis or a procedure. It is read as a procedure if training has
    that procedure, and is refused if training has both.
    """
    listed = pl.Series(codes, dtype=pl.String).str.strip_chars()
    in_training = training_codes["code"].unique().implode()
    as_written = normalise_codes(listed, f"ICD{version}")
    as_procedure = normalise_codes(listed, f"ICD{version}", "procedure")
    has_two_readings = ~listed.str.contains(r"[./:]") & (as_written != as_procedure)
    is_procedure = has_two_readings & as_procedure.is_in(in_training)
    ambiguous = listed.filter(is_procedure & as_written.is_in(in_training))
    if ambiguous.len():
        raise StudyError(
            f"task.codes: '{ambiguous[0]}' is both a diagnosis and a procedure.",
            f"Write its dot, or its system, as in 'ICD{version}CM/{ambiguous[0]}'.",
        )
    return as_procedure.zip_with(is_procedure, as_written).unique(maintain_order=True).to_list()
