"""Choosing the labels: a given list, the commonest in training, or all that training has."""

from collections.abc import Sequence

import polars as pl

from forechart.codes.validity import Fault, fault_of
from forechart.errors import StudyError
from forechart.tasks.stay_codes.outcomes import StayOutcomes
from forechart.tasks.stay_codes.settings import DEFAULT_TOP_CODES, StayCodesSettings
from forechart.timeline.schema import STAY_KEY

_MAX_OUTCOMES = 1_000_000_000  # stays times labels. All of MIMIC-III with every code is about half of this.
_MAX_NAMED_LABELS = 5


def commonest_labels(
    task: StayCodesSettings, outcomes: StayOutcomes, stays: pl.DataFrame, suppress_up_to: int
) -> tuple[list[str], bool]:
    """Return the training split's commonest labels, and whether the study is one of every code.

    It is if it says so, or if it raises `top_codes` so far that no code of training is left out.
    """
    training = outcomes.positives.join(stays.filter(split="train"), on=STAY_KEY, how="semi")
    if not outcomes.scheme.groups:
        training = _without_free_text(training, suppress_up_to)
    ranked = training.group_by("label").len().sort("len", "label", descending=[True, False])["label"].to_list()
    if not ranked and task.groups:
        raise StudyError("No training stay has a code in any group.", "Check the table of groups and its `columns`.")
    if task.top_codes != "all" and (task.top_codes <= DEFAULT_TOP_CODES or task.top_codes < len(ranked)):
        return ranked[: task.top_codes], False
    if stays.height * len(ranked) > _MAX_OUTCOMES:
        raise StudyError(
            f"{len(ranked):,} labels for each of {stays.height:,} stays are too many to score.",
            f'Set top_codes = {_MAX_OUTCOMES // stays.height} or fewer, or level = "category".',
        )
    return ranked, len(ranked) > 1


def _without_free_text(positives: pl.DataFrame, suppress_up_to: int) -> pl.DataFrame:
    """Leave out the codes that cannot exist and that few subjects have. As labels, they would reach the report."""
    rare = positives.filter(pl.col("subject_id").n_unique().over("label") <= suppress_up_to)["label"].unique()
    return positives.filter(~pl.col("label").is_in([code for code in rare if fault_of(code) is Fault.MALFORMED]))


def require_positives(labels: Sequence[str], outcomes: StayOutcomes) -> None:
    """Raise a StudyError if no stay has one of the listed labels, which is most often a mistake in the list."""
    present = set(outcomes.positives["label"].unique())
    if not (absent := [label for label in labels if label not in present]):
        return
    names = ", ".join(f"'{label}'" for label in absent[:_MAX_NAMED_LABELS])
    more = f", or {len(absent) - _MAX_NAMED_LABELS} more" if len(absent) > _MAX_NAMED_LABELS else ""
    fix = "Correct or remove it."
    if outcomes.untranslatable(absent):
        fix += " Stays in the other version of ICD cannot be translated into it: list its category, or their own code."
    raise StudyError(f"task.codes: no stay has {names}{more}.", fix)
