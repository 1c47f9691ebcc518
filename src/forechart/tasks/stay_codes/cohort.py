"""Building the cohort of ended, ICD-coded stays, with one moment per stay and cutoff."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from forechart.codes.benchmark import CODE_LISTS
from forechart.codes.systems import undotted, value_of
from forechart.errors import StudyError
from forechart.tasks.at_risk import begins_after_death
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow, among
from forechart.tasks.moments import BEFORE_SUMMARY, cutoff_moments, require_classified
from forechart.tasks.splits import assign_splits
from forechart.tasks.stay_codes.choice import commonest_labels, require_positives
from forechart.tasks.stay_codes.listed import listed_codes, listed_groups
from forechart.tasks.stay_codes.outcomes import StayOutcomes
from forechart.tasks.stay_codes.scheme import LabelScheme
from forechart.tasks.stay_codes.settings import StayCodesSettings
from forechart.tasks.stay_codes.versions import ICD_VERSION, billed_codes, choose_systems, coding_systems, icd_versions
from forechart.timeline import Cohort, TableAccount, Timeline
from forechart.timeline.cohort import CohortTables
from forechart.timeline.schema import IS_NOTE, MOMENTS, NEVER, STAY_KEY, TIME

_SECONDS_PER_HOUR = 3600
_ACCOUNT = "billed codes"  # in the ledger


@dataclass(frozen=True)
class CodedCohort(Cohort):
    """A cohort with the scheme by which it was labelled."""

    scheme: LabelScheme = field(default_factory=LabelScheme)


def build_cohort(context: CohortContext, scheme: LabelScheme, trained_labels: Sequence[str]) -> CodedCohort:
    """Build the cohort with the labels of a trained model or, if there are none, with those that the study asks for."""
    task, timeline = context.settings(StayCodesSettings), context.timeline
    require_classified(timeline)
    flow = Flow("all", "stays")
    stays = flow.start("stays in the data", timeline.stays)
    stays = flow.exclude(stays, ~pl.col("stay_type").is_in(task.stay_types), f"not {' or '.join(task.stay_types)}")
    stays = flow.exclude(stays, pl.col("end").is_null(), "not yet ended")
    # A stay in which the patient died is still coded, so only one that began after the death is left out.
    stays = flow.exclude(stays, begins_after_death(stays, timeline), "began after the patient's death")

    codes = billed_codes(timeline).join(stays, on=STAY_KEY, how="semi")
    stays = stays.join(icd_versions(codes), on=STAY_KEY, how="left", maintain_order="left")
    stays = flow.exclude(stays, pl.col("in_icd9").is_null(), "no ICD code")
    labels = list(trained_labels)
    if not labels:
        scheme, labels = _listed_labels(task, scheme, codes)
    stays = stays.with_columns(prediction_time="start", outcome_known_at="closed_at")
    stays = assign_splits(stays, context, flow, _likely_labels(scheme, labels, codes), are_labels=bool(labels))

    if version := task.icd_version:
        stays = flow.exclude(stays, ~pl.col(f"in_icd{version}"), f"not coded in ICD-{version} alone")
        codes = codes.filter(version == ICD_VERSION)
    stays = _with_clock(stays, task, timeline, flow)
    if stays.is_empty():
        raise StudyError(f"No stay is left for the task ({flow}).", "Run `forechart check` to see what was read.")

    outcomes = _find_outcomes(stays, codes.join(stays, on=STAY_KEY, how="semi"), scheme, labels, context)
    scheme = outcomes.scheme
    if not labels:
        labels, is_every_code = commonest_labels(task, outcomes, stays, context.study.report.suppress_up_to)
        scheme = scheme.model_copy(update={"covers_every_code": is_every_code})
    elif not trained_labels and not isinstance(task.codes, str):
        require_positives(labels, outcomes)
    unseen = outcomes.positives.filter(~pl.col("label").is_in(labels), scheme.covers_every_code)
    moments = cutoff_moments(stays, task.cutoffs)
    return CodedCohort(
        subjects=stays.select("subject_id", "split").unique().sort("subject_id"),
        moments=moments.select(*MOMENTS, "split", group="subject_id", onset_time=pl.lit(None, TIME)),
        outcomes=outcomes.matrix(moments, labels),
        labels=tuple(labels),
        cutoffs=task.cutoffs,
        flow=tuple(flow.steps),
        tables=CohortTables(cutoffs=_summarise_cutoffs(moments)),
        warnings=tuple(_translation_warnings(outcomes, labels)),
        descriptions=scheme.describe(labels),
        unseen=unseen.sort(*STAY_KEY, "label"),
        scheme=_to_save(scheme, labels),
    )


def _listed_labels(task: StayCodesSettings, scheme: LabelScheme, codes: pl.DataFrame) -> tuple[LabelScheme, list[str]]:
    """Return the labels that the study lists, if it does, and the scheme that finds them."""
    if task.codes is None:
        return scheme, []
    if isinstance(task.codes, str):
        if task.icd_version == 10:
            raise StudyError(f"'{task.codes}' lists ICD-9 codes, and icd_version is 10.", "Remove icd_version.")
        return scheme, list(CODE_LISTS[task.codes])
    if scheme.groups:
        return scheme, listed_groups(task.codes, scheme.groups)
    listed = listed_codes(task, codes["code"])
    return scheme.model_copy(update={"groups": listed}), list(listed.members)


def _likely_labels(scheme: LabelScheme, labels: Sequence[str], codes: pl.DataFrame) -> pl.DataFrame:
    """Return what the splits are stratified by: the subjects' listed labels and codes so spelt, or else all labels."""
    positives = scheme.label(codes).select("subject_id", "label")
    if not labels:
        return positives
    bare = undotted(value_of(pl.col("label")))
    spellings = pl.DataFrame({"label": labels}).select(bare).to_series()
    namesakes = codes.select("subject_id", label="code").filter(bare.is_in(spellings.implode()))
    return pl.concat([positives.filter(pl.col("label").is_in(labels)), namesakes])


def _find_outcomes(
    stays: pl.DataFrame, codes: pl.DataFrame, scheme: LabelScheme, labels: Sequence[str], context: CohortContext
) -> StayOutcomes:
    """Label the stays, and count in the ledger the codes that were translated or are in no group."""
    coded = coding_systems(codes)
    if labels or scheme.groups:
        names = pl.Series(labels or list(scheme.groups.members if scheme.groups else ()), dtype=pl.String)
        systems = scheme.systems_of(names)["system"].unique().sort().to_list()
    else:
        systems = choose_systems(coded.join(stays.filter(split="train"), on=STAY_KEY, how="semi"))
    account = TableAccount(read=codes.height)
    outcomes = StayOutcomes.of(stays, codes, coded, systems, scheme, account)
    if context.settings(StayCodesSettings).groups:
        grouped = scheme.labels_of(codes["code"].unique())["code"]
        account.remark("are in no group as they are written", codes.filter(~among("code", grouped)).height)
    if account.remarks:
        context.conventions.ledger.tables[_ACCOUNT] = account
    return outcomes


def _translation_warnings(outcomes: StayOutcomes, labels: Sequence[str]) -> Iterator[str]:
    if lost := outcomes.untranslatable(labels):
        yield (
            f"The stays are not all coded in one version of ICD, and {len(lost):,} of the {len(labels):,} labels "
            "cannot be told from the other version's codes. Those are trained and evaluated only on the stays of "
            "their own version."
        )


def _to_save(scheme: LabelScheme, labels: Sequence[str]) -> LabelScheme:
    """Return the scheme without the doubtful labels that the model lacks, which could name a rare code."""
    if scheme.doubtful is None or scheme.covers_every_code:
        return scheme
    return scheme.model_copy(update={"doubtful": sorted(set(scheme.doubtful) & set(labels))})


def _summarise_cutoffs(moments: pl.DataFrame) -> pl.DataFrame:
    """Return, per split and cutoff, the number of stays, how many have ended by then, and their median hours."""
    has_ended = pl.col("prediction_time") >= BEFORE_SUMMARY
    hours = (pl.col("prediction_time") - pl.col("start")).dt.total_seconds() / _SECONDS_PER_HOUR
    return moments.group_by("split", "cutoff", maintain_order=True).agg(
        stays=pl.len(), ended=has_ended.sum(), median_hours=hours.median()
    )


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
