"""Refuse new data that lacks what a model relies on, also where only a few of its subjects are to be scored."""

from collections.abc import Callable
from functools import cache, partial

import polars as pl

from forechart.models.compatibility.census import sample_of_subjects
from forechart.models.compatibility.comparison import Comparison
from forechart.models.compatibility.known import DERIVED_KINDS
from forechart.models.compatibility.verdict import Verdict
from forechart.models.compatibility.wording import needs_a_feed, notes_of
from forechart.models.model import Model
from forechart.progress import say, warn
from forechart.timeline import Timeline

WHERE_TO_PASTE = "save them in a file, and give that as --rename (in Python, rename=)"
_FEED_SAMPLE_SUBJECTS = 200


def require_fit(
    model: Model,
    data: Timeline | Callable[[int], Timeline],
    prepared: Timeline,
    moments: pl.DataFrame,
    *,
    is_latest: bool,
) -> None:
    """Say how much of the data the model recognises, warn of what differs, and refuse what it cannot read.

    `data` is all of the data or, if only some subjects were read, a function that reads a number of others.
    `prepared` has at least the moments' subjects. `is_latest` says that the moments are those of the data's own last
    events, and not times that the user chose.
    """
    data = data if isinstance(data, Timeline) else cache(data)
    compare = partial(_compare_latest, model) if is_latest else model.expectations.compare
    comparison = compare(prepared, moments)
    verdict = _judge(model, data, comparison)
    if verdict.is_only_absence and model.task.scores_before_visits:
        # A new patient's chart is rightly empty, so other subjects must show whether the feed is sound.
        feed = _compare_sample(model, data if isinstance(data, Timeline) else data(_FEED_SAMPLE_SUBJECTS))
        if feed and not (of_feed := model.expectations.judge(feed)).problems:
            seen_before = moments.join(comparison.census.with_history, on="subject_id", how="semi")
            verdict = _judge(model, data, compare(prepared, seen_before)) if seen_before.height else of_feed
    verdict.require(WHERE_TO_PASTE)
    say(verdict.summary)
    for warning in verdict.warnings:
        warn(warning)


def _judge(model: Model, data: Timeline | Callable[[int], Timeline], comparison: Comparison) -> Verdict:
    """Judge the charts to score, beside more of the data where they are too few to tell."""
    if isinstance(data, Timeline):
        feed = _wider_feed(model, data, comparison)
    elif _depends_on_the_feed(model, comparison):
        feed = _wider_feed(model, data(_FEED_SAMPLE_SUBJECTS), comparison)
    else:
        feed = None
    lacking_elsewhere = {one.key: due for one, having, due in feed.presence() if not having} if feed else {}
    return model.expectations.judge(comparison, lacking_elsewhere, feed)


def _depends_on_the_feed(model: Model, scored: Comparison) -> bool:
    """Return whether other subjects' charts could change whether these are refused, and so are worth reading."""
    if scored.census.subjects >= _FEED_SAMPLE_SUBJECTS:
        return False
    if (alone := model.expectations.judge(scored)).problems:
        return alone.is_only_absence
    inputs = list(scored.presence())
    # Before discharge, a chart has no summary or billing codes whatever the feed.
    lacking = [one.key for one, having, due in inputs if not having and (due or not one.awaits)]
    lacking_everywhere = dict.fromkeys(lacking, _FEED_SAMPLE_SUBJECTS)
    if model.expectations.judge(scored, lacking_everywhere).problems:
        return True
    notes = scored.measured_notes
    if notes is not None and any(one.wording and needs_a_feed(one.wording, notes_of(one, notes)) for one, *_ in inputs):
        return True
    return scored.may_have_successor


def _compare_latest(model: Model, prepared: Timeline, moments: pl.DataFrame) -> Comparison:
    """Compare each subject's latest moment.

    A chart of an open stay with no rows ends as it begins, and would pass for a new one. If all are like that, they are
    compared at the data's last moment.
    """
    comparison = model.expectations.compare(prepared, moments)
    if any(found.kind not in DERIVED_KINDS for found in comparison.census.signals.values()):
        return comparison
    return model.expectations.compare(prepared, moments.with_columns(pl.col("prediction_time").max()))


def _wider_feed(model: Model, timeline: Timeline, scored: Comparison) -> Comparison | None:
    """Compare more of the data if only a few subjects are scored, to tell sparse charts from a broken feed."""
    enough = min(_FEED_SAMPLE_SUBJECTS, timeline.subjects.height)
    has_every_input = all(having for _, having, _ in scored.presence())
    is_beyond_doubt = has_every_input and not scored.unknown and scored.measured_notes is None
    if scored.census.subjects >= enough or is_beyond_doubt:
        return None
    return _compare_sample(model, timeline)


def _compare_sample(model: Model, timeline: Timeline) -> Comparison | None:
    """Compare some of the data's subjects at their latest moments, if they have any."""
    subjects = sample_of_subjects(timeline.subjects, _FEED_SAMPLE_SUBJECTS)["subject_id"]
    prepared = model.prepare(timeline.in_memory(subjects))
    moments = model.task.serving_moments(prepared, latest_only=True)
    return None if moments.is_empty() else _compare_latest(model, prepared, moments)
