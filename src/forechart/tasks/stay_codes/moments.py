"""The moments of a stay, other than its cutoffs, at which models are trained and their course is drawn."""

import itertools
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl

from forechart.tasks.moments import BEFORE_SUMMARY, at_next_event, cutoff_moments
from forechart.timeline import Cohort, Timeline
from forechart.timeline.cohort import OPEN_STAY
from forechart.timeline.schema import STAY_KEY, TIME

# Training draws one moment between each two of these hours after admission, for as long as the stay is open.
_OPEN_STAY_HOURS = (0, 0, 2, 8, 24, 3 * 24, 9 * 24, 27 * 24, 81 * 24, 243 * 24)
_FRACTION_MOVED_TO_EVENTS = 0.5
_COURSE_CUTOFFS = ("3h", "12h", "1d", "2d", "3d", "5d", "8d", "13d")
_MAX_COURSE_PREDICTIONS = 2_000_000  # per cutoff


def training_moments(cohort: Cohort, timeline: Timeline, seed: int, *, at_events: bool) -> Cohort:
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


def course_moments(cohort: Cohort, timeline: Timeline, seed: int) -> Cohort:
    """Return the cohort's stays at fixed times since admission."""
    stays = cohort.take(np.flatnonzero((cohort.moments["cutoff"] == cohort.cutoffs[0]).to_numpy()))
    stays = stays.sample(max(1, _MAX_COURSE_PREDICTIONS // len(cohort.labels)), seed)
    moments = cutoff_moments(_with_stays(stays, timeline).with_columns(clock="start"), _COURSE_CUTOFFS)
    return _with_moments(stays, moments, _COURSE_CUTOFFS)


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
