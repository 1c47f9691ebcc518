"""The fraction of each cutoff's moments that have any of each model's inputs, and warnings where few do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from forechart.features.reach import Reach
from forechart.models.estimator import HasReach
from forechart.models.model import Model
from forechart.pipeline.preparation import PreparedStudy
from forechart.study import Study
from forechart.study.models import ModelSettings
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_NOTE

COVERAGE = pl.Schema(
    {"model": pl.String(), "cutoff": pl.String(), "input": pl.String(), "fraction": pl.Float64(), "of": pl.Int64()}
)
_MOMENTS_PER_CUTOFF = 2000
_NEARLY_NONE = 0.05
_MAX_CUTOFFS_NAMED = 6

Readers = Mapping[str, Sequence[tuple[str, Reach]]]  # by model: each input, once for each member that reads it


def with_usable_inputs(prepared: PreparedStudy) -> PreparedStudy:
    """Return the study with its default models reading only events, if the training split has no notes."""
    subjects = prepared.cohort.split("train").subjects["subject_id"]
    if any(notes.height for notes in prepared.prepared.events(IS_NOTE, subjects=subjects)):
        return prepared
    return replace(prepared, study=prepared.study.without_default_notes())


def study_readers(study: Study) -> Readers:
    """Return what each of a study's models will read."""
    readers = {}
    for model in study.models:
        members = [study.models[name] for name in study.members(model) or [model]]
        with_inputs = [settings for settings in members if isinstance(settings, ModelSettings)]
        readers[model] = [(name, Reach.of(settings)) for settings in with_inputs for name in settings.inputs]
    return readers


def model_readers(model: Model) -> Readers:
    """Return what a trained model reads, if its estimator says."""
    reaches = model.estimator.reaches() if isinstance(model.estimator, HasReach) else []
    return {model.card.name: [(name, reach) for name in model.card.inputs for reach in reaches]}


def input_coverage(prepared: PreparedStudy, readers: Readers) -> pl.DataFrame:
    """Return, for each model, cutoff and input, the `fraction` that have any `of` the moments that were looked at."""
    if not any(readers.values()):
        return pl.DataFrame(schema=COVERAGE)
    moments = _sample(prepared.cohort.moments, prepared.prepared)
    has_input = {(model, name): np.zeros(moments.height, bool) for model, own in readers.items() for name, _ in own}
    is_read = pl.any_horizontal(reach.reads for own in readers.values() for _, reach in own)
    for charts in _without_texts(prepared.prepared).charts(moments, is_read):
        for model, own in readers.items():
            for name, reach in own:
                has_input[model, name][reach.finds(charts, name)] = True
    cutoffs = {cutoff: (moments["cutoff"] == cutoff).to_numpy() for cutoff in prepared.cohort.cutoffs}
    rows = [
        (model, cutoff, name, float(has[is_at].mean()), int(is_at.sum()))
        for (model, name), has in has_input.items()
        for cutoff, is_at in cutoffs.items()
        if is_at.any()
    ]
    return pl.DataFrame(rows, COVERAGE, orient="row")


def _sample(moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Draw each cutoff's moments at random from the first shards. A hash dealt the subjects, so those are typical."""
    moments = moments.join(timeline.subjects.select("subject_id", "shard"), on="subject_id")
    shuffled = moments.sort("shard", pl.struct("subject_id", "prediction_time").hash(0))
    return shuffled.filter(pl.int_range(pl.len()).over("cutoff") < _MOMENTS_PER_CUTOFF)


def _without_texts(timeline: Timeline) -> Timeline:
    """Return the timeline with no text, which is then never read from the disk."""
    blank = pl.lit(None, pl.String)
    return replace(timeline, shards=tuple(shard.with_columns(text_value=blank) for shard in timeline.shards))


def coverage_warnings(coverage: pl.DataFrame) -> list[str]:
    """Warn of the cutoffs at which nearly no moment has one of a model's inputs. The sentences hold no count."""
    is_lacking = pl.col("fraction") < _NEARLY_NONE
    lacking = (
        coverage.with_columns(
            is_blind=is_lacking.all().over("model", "cutoff"),
            is_none=(pl.col("fraction") == 0) & (pl.col("of") < _MOMENTS_PER_CUTOFF),
        )
        .filter(is_lacking)
        .group_by("model", "cutoff", maintain_order=True)
        .agg(pl.col("input").str.join(" or "), pl.col("is_blind", "is_none").all())
        .group_by("model", "input", "is_blind", "is_none", maintain_order=True)
        .agg("cutoff")
        .group_by("cutoff", "input", "is_blind", "is_none", maintain_order=True)
        .agg(pl.col("model").str.join(", "))
    )
    return [_warning(*row) for row in lacking.iter_rows()]


def _warning(cutoffs: list[str], inputs: str, is_blind: bool, is_none: bool, models: str) -> str:
    moments = "no moment" if is_none else "hardly any moment"
    if cutoffs == ["all"]:
        lack = moments.capitalize()
    else:
        named = ", ".join(cutoffs[:_MAX_CUTOFFS_NAMED]) + (" and more" if len(cutoffs) > _MAX_CUTOFFS_NAMED else "")
        lack = f"At the cutoff{'s' * (len(cutoffs) > 1)} {named}, {moments}"
    result = "so its scores there say nothing of the chart" if is_blind else "so only its other inputs count there"
    return f"{models}: {lack} has any {inputs} that the model reads, {result}."
