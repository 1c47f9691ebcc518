"""The `stay_codes` task: forecast the diagnoses and procedures that each stay will be billed with."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy import sparse

from forechart.codes.benchmark import CODE_LISTS
from forechart.codes.systems import ICD_SYSTEMS, spell_codes, system_of
from forechart.errors import StudyError
from forechart.study.tasks import StayCodesSettings
from forechart.tasks.flow import Flow
from forechart.tasks.moments import cutoff_moments
from forechart.tasks.splits import CohortContext, assign_splits
from forechart.timeline import Cohort, Timeline
from forechart.timeline.schema import MOMENTS, STAY_KEY, TIME

_VERSION = pl.when(pl.col("code").str.starts_with("ICD9")).then(9).otherwise(10)


def build(task: StayCodesSettings, context: CohortContext) -> Cohort:
    timeline = context.timeline
    flow = Flow("all", "stays")
    stays = flow.start("stays in the data", timeline.stays)
    stays = flow.exclude(stays, ~pl.col("stay_type").is_in(task.stay_types), f"not {' or '.join(task.stay_types)}")
    stays = flow.exclude(stays, pl.col("end").is_null(), "not yet ended")

    is_icd = system_of(pl.col("code")).is_in(ICD_SYSTEMS)
    codes = pl.concat(
        [events.select(*STAY_KEY, "code").unique() for events in timeline.events(is_icd)] or [timeline.select(is_icd)]
    )
    versions = codes.group_by(STAY_KEY).agg(oldest=_VERSION.min(), newest=_VERSION.max())
    stays = stays.join(versions, on=STAY_KEY, how="left", maintain_order="left")
    stays = flow.exclude(stays, pl.col("oldest").is_null(), "no ICD code")
    stays = assign_splits(stays, context, flow)

    # A stay coded in the other version would look negative for every label, and give away its era.
    version = _version(task, stays.filter(pl.col("split") == "train"))
    other = (pl.col("oldest") != version) | (pl.col("newest") != version)
    stays = flow.exclude(stays, other, f"not coded in ICD-{version} alone")
    stays = _with_clock(stays, task, timeline, flow)
    if stays.is_empty():
        raise StudyError(f"No stay is left for the task ({flow}).", "Run `forechart check` to see what was read.")

    labels = _labels(task, version, codes.join(stays.filter(pl.col("split") == "train"), on=STAY_KEY, how="semi"))
    moments = cutoff_moments(stays, task.cutoffs).with_row_index("row")
    hits = moments.join(codes, on=STAY_KEY).join(
        pl.DataFrame({"code": labels}, {"code": pl.String}).with_row_index("label"), on="code"
    )
    outcomes = sparse.csr_array(
        (np.ones(hits.height, np.int8), (hits["row"].to_numpy(), hits["label"].to_numpy())),
        shape=(moments.height, len(labels)),
    )
    ended = pl.col("prediction_time") >= pl.min_horizontal("end", "first_summary") - pl.duration(microseconds=1)
    hours = (pl.col("prediction_time") - pl.col("start")).dt.total_seconds() / 3600
    by_cutoff = moments.group_by("split", "cutoff", maintain_order=True).agg(
        stays=pl.len(), ended=ended.sum(), median_hours=hours.median()
    )
    return Cohort(
        subjects=stays.select("subject_id", "split").unique().sort("subject_id"),
        moments=moments.select(*MOMENTS, "split", group="subject_id", onset_time=pl.lit(None, TIME)),
        outcomes=outcomes,
        labels=tuple(labels),
        cutoffs=task.cutoffs,
        flow=tuple(flow.steps),
        tables={"cutoffs": by_cutoff},
        outcomes_are_the_stays=True,
    )


def _version(task: StayCodesSettings, training_stays: pl.DataFrame) -> int:
    listed = CODE_LISTS[task.codes] if isinstance(task.codes, str) else task.codes or ()
    named = spell_codes(pl.Series(listed, dtype=pl.String), None).str.extract(r"^ICD(9|10)").drop_nulls()
    versions = {*map(int, named), *([task.icd_version] if task.icd_version else [])}
    if len(versions) > 1:
        raise StudyError("task.codes and icd_version mix ICD-9 with ICD-10.", "Use one version.")
    if versions:
        return versions.pop()
    return 9 if (training_stays["newest"] == 9).sum() > (training_stays["oldest"] == 10).sum() else 10


def _with_clock(stays: pl.DataFrame, task: StayCodesSettings, timeline: Timeline, flow: Flow) -> pl.DataFrame:
    if task.clock == "admission":
        return stays.with_columns(clock="start")
    is_note = pl.col("kind") == "note"
    firsts = [notes.group_by(STAY_KEY).agg(clock=pl.col("known_at").min()) for notes in timeline.events(is_note)]
    stays = stays.join(pl.concat(firsts), on=STAY_KEY, how="left", maintain_order="left")
    return flow.exclude(stays, pl.col("clock").is_null(), "no note to start the clock")


def _labels(task: StayCodesSettings, version: int, training_codes: pl.DataFrame) -> Sequence[str]:
    if isinstance(task.codes, str):
        return CODE_LISTS[task.codes]
    if task.codes is None:
        counts = training_codes.group_by("code").len().sort("len", "code", descending=[True, False])
        return counts["code"].head(task.top_codes).to_list()
    listed = pl.Series(task.codes, dtype=pl.String).str.strip_chars()
    seen = training_codes["code"].unique().implode()
    as_written = spell_codes(listed, f"ICD{version}")
    as_procedure = spell_codes(listed, f"ICD{version}", "procedure")
    either = ~listed.str.contains(r"\.") & (as_written != as_procedure) & as_procedure.is_in(seen)
    if (clashes := listed.filter(either & as_written.is_in(seen))).len():
        raise StudyError(
            f"task.codes: '{clashes[0]}' is both a diagnosis and a procedure.",
            f"Write its dot, or its system, as in 'ICD{version}CM/{clashes[0]}'.",
        )
    return as_procedure.zip_with(either, as_written).unique(maintain_order=True).to_list()
