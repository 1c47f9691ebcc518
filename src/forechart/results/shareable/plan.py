"""Decide, for the whole report at once, which splits' sizes are hidden and which tables must be blurred."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from forechart.results.findings import Findings
from forechart.results.left_out import UNSCORED
from forechart.results.suppression import Suppression
from forechart.typed_tables import first_row, where


@dataclass(frozen=True)
class Group:
    """One or more splits that the report counts together."""

    cohort: str | None  # the name of its matched cohort, if the task has such
    splits: tuple[str, ...]
    subjects: int
    moments: int
    positive_subjects: int
    is_too_small: bool  # its size is not shown, although it has taken in every split that it could


@dataclass(frozen=True)
class Plan:
    """The decisions that several tables must follow alike."""

    suppression: Suppression
    for_participants: Suppression  # the splits' sizes, and the tables that add up to them
    for_accounts: Suppression  # the rows that were read, dropped and changed
    groups: list[Group]
    set_size: int  # a case and the controls that were sought for it, or 1 if the task has no matching

    @classmethod
    def of(cls, findings: Findings) -> Self:
        suppression = Suppression(findings.study.report.suppress_up_to, findings.noise_key)
        data = findings.data
        cohort_of_split = _cohort_of_split(findings)
        groups = []
        for cohort in dict.fromkeys(cohort_of_split.values()):
            splits = [split for split in cohort_of_split if cohort_of_split[split] == cohort]
            groups += _groups(cohort, data.sizes.filter(pl.col("split").is_in(splits)), suppression)

        # Curves tell how many moments were scored, so a split's exact size would tell how many were not.
        unscored = where(findings.results.left_out, metric=UNSCORED)
        for_participants = suppression.blurred_if(suppression.is_small(*unscored["subjects"]))
        # A table's size is where a flow starts, and may be the size of another table or the number of cases.
        kept_as_read = data.ledger["read"] - data.ledger["rows"]
        accounts = (*data.flow["excluded"], *data.ledger["rows"], *data.ledger["read"], *kept_as_read)
        has_hidden_count = suppression.is_small(*accounts) or any(group.is_too_small for group in groups)
        for_accounts = for_participants.blurred_if(has_hidden_count)
        return cls(suppression, for_participants, for_accounts, groups, _set_size(findings))

    @property
    def is_matched(self) -> bool:
        return self.set_size > 1

    def hides_size_of(self, split: str | None) -> bool:
        """Return whether a split is counted only together with others, or not at all."""
        return any(split in group.splits and (group.is_too_small or len(group.splits) > 1) for group in self.groups)

    def for_size_of(self, split: str) -> Suppression:
        """Return the suppression for a count that tells roughly how large a split is.

        If a matched split's size is hidden, then being off by a few subjects is not enough to hide its cases.
        """
        return self.suppression.in_sets_of(self.set_size if self.hides_size_of(split) else 1)

    def hides_cohort(self, cohort: str) -> bool:
        """Return whether a whole cohort is too small to be counted. A task without matching has only one."""
        return any(group.is_too_small and group.cohort in (cohort, None) for group in self.groups)


def _set_size(findings: Findings) -> int:
    """Return the number of subjects in a full matched set, which is the same in every cohort."""
    band = first_row(findings.cohort.age_bands)
    return 1 + band["wanted"] // band["cases"] if band else 1


def _cohort_of_split(findings: Findings) -> dict[str, str | None]:
    """Return each split's matched cohort. A validation cohort is one split, which has the cohort's name."""
    splits = findings.data.sizes["split"].to_list()
    cohorts = findings.cohort.balance["cohort"].unique(maintain_order=True).to_list()
    divided = next((cohort for cohort in cohorts if cohort not in splits), None)
    return {split: split if split in cohorts else divided for split in splits}


def _groups(cohort: str | None, sizes: pl.DataFrame, suppression: Suppression) -> list[Group]:
    """Pool a cohort's small splits with its first, and with the next ones for as long as the pool is small.

    The cohort's total is shown, so a small split's size would follow from those of the others. In a matched cohort
    that goes for its cases and controls too, and each of the two follows from the other.
    """

    def group_of(splits: list[str]) -> Group:
        rows = sizes.filter(pl.col("split").is_in(splits))
        subjects, moments, positives = rows.select("subjects", "moments", "positive_subjects").sum().row(0)
        counts = (subjects, positives, subjects - positives) if cohort else (subjects,)
        return Group(cohort, tuple(rows["split"]), subjects, moments, positives, suppression.is_small(*counts))

    first, *others = sizes["split"]
    pool = [first, *(split for split in others if group_of([split]).is_too_small)]
    apart = [split for split in others if split not in pool]
    while apart and group_of(pool).is_too_small:
        pool.append(apart.pop(0))
    return [group_of(pool), *(group_of([split]) for split in apart)]
