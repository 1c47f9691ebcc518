"""What many rows say about a code: whether it is a static fact, and what it is called.

This is learnt from the training split and saved with the model. If it were worked out afresh from the data being
scored, one patient's row could change another's score.
"""

from dataclasses import replace
from typing import Self

import polars as pl
from pydantic import BaseModel

from forechart.timeline.ledger import NO_TIME
from forechart.timeline.records import Timeline
from forechart.timeline.schema import KEPT_IF_UNDATED, MIN_SUBJECTS
from forechart.timeline.wording import is_widely_shared

# If more of a code's subjects than this have it with a time, its undated rows have merely lost theirs.
_MAX_DATED_FRACTION = 0.05
_DESCRIPTIONS = pl.Schema({"code": pl.String(), "description": pl.String()})


class Codebook(BaseModel, frozen=True):
    static_codes: list[str] = []
    descriptions: dict[str, str] = {}

    @classmethod
    def fit(cls, timeline: Timeline, subjects: pl.Series, suppress_up_to: int) -> Self:
        """Learn the codebook from these subjects' events, without what `suppress_up_to` or fewer of them have."""
        return cls(
            static_codes=_static_codes(timeline, subjects, suppress_up_to),
            descriptions=_descriptions(timeline, subjects, suppress_up_to),
        )

    def describe(self, timeline: Timeline) -> Timeline:
        """Return the timeline with these descriptions, which come before those of its own dictionaries."""
        descriptions = timeline.descriptions() | self.descriptions
        return replace(timeline, codes=pl.DataFrame(sorted(descriptions.items()), _DESCRIPTIONS, orient="row"))

    def rewords(self, timeline: Timeline) -> bool:
        """Return whether some event would get a description that its own row does not give it."""
        if not self.descriptions:
            return False
        new_wording = pl.col("code").replace_strict(self.descriptions, default=None, return_dtype=pl.String)
        is_reworded = new_wording.is_not_null() & pl.col("description").ne_missing(new_wording)
        return any(shard.select(is_reworded.any()).collect().item() for shard in timeline.shards)

    def drop_undated(self, timeline: Timeline) -> Timeline:
        """Drop and count the undated events that are not static facts. They would be known from birth."""
        if timeline.undated.is_empty():
            return timeline
        is_kept = pl.col("time").is_not_null() | KEPT_IF_UNDATED | pl.col("code").is_in(self.static_codes)
        is_static = pl.col("code").is_in(self.static_codes)
        for table, rows, static in timeline.undated.select("table", "rows", is_static).iter_rows():
            if static:
                timeline.ledger.table(table).remark("no time: read as static facts", rows)
            else:
                timeline.ledger.table(table).count_dropped(NO_TIME, rows)
        shards = tuple(shard.filter(is_kept) for shard in timeline.shards)
        return replace(timeline, shards=shards, undated=timeline.undated.clear())


def _static_codes(timeline: Timeline, subjects: pl.Series, suppress_up_to: int) -> list[str]:
    """Return the codes that these subjects have without a time, and next to none of them with one."""
    if timeline.undated.is_empty():
        return []
    is_candidate = pl.col("code").is_in(timeline.undated["code"].implode())
    subject, is_dated = pl.col("subject_id"), pl.col("time").is_not_null()
    by_shard = [
        events.group_by("code").agg(subjects=subject.n_unique(), dated=subject.filter(is_dated).n_unique())
        for events in timeline.events(is_candidate, subjects=subjects)
    ]
    if not by_shard:
        return []
    counts = pl.concat(by_shard).group_by("code").sum()
    # One stray row never decides it, however few subjects there are.
    allowed = (_MAX_DATED_FRACTION * pl.col("subjects")).clip(lower_bound=1)
    is_static = (pl.col("dated") <= allowed) & (MIN_SUBJECTS * pl.col("dated") < pl.col("subjects"))
    return counts.filter(is_static, pl.col("subjects") > suppress_up_to)["code"].sort().to_list()


def _descriptions(timeline: Timeline, subjects: pl.Series, suppress_up_to: int) -> dict[str, str]:
    """Return the wording that most of these subjects have for each code that is in no dictionary.

    A wording that few subjects have is left out, as it may be about them.
    """
    by_shard = [
        shard.filter(pl.col("subject_id").is_in(subjects.implode()), pl.col("description").is_not_null())
        .group_by("code", "description")
        .agg(subjects=pl.col("subject_id").n_unique())
        .collect()
        for shard in timeline.shards
    ]
    wordings = pl.concat(by_shard).group_by("code", "description").sum()
    wordings = wordings.filter(is_widely_shared(pl.col("subjects"), suppress_up_to)).join(
        timeline.codes, on="code", how="anti"
    )
    commonest = wordings.sort("code", "subjects", "description", descending=[False, True, False]).unique(
        "code", keep="first", maintain_order=True
    )
    return dict(commonest.select("code", "description").iter_rows())
