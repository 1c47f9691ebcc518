"""Infer each file's date order and decimal mark, from the cells that can be read in only one way."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from forechart.errors import InputError
from forechart.reading.column import Column, Evidence, EvidenceByFile
from forechart.timeline import Ledger

# A typing slip must not decide how a file is read, so many ambiguous cells need several votes.
_AMBIGUOUS_CELLS_PER_VOTE = 10
_ENOUGH_VOTES = 20


class UnsettledConventionError(InputError):
    """The rows that were read do not show a convention, though more rows might."""


@dataclass(frozen=True)
class Convention:
    """Something that a file does in one of two ways, and that a setting of [data] can state."""

    setting: str
    name: str
    choices: Mapping[str, str]  # each value of the setting, in words
    cells: str  # what the cells are called
    ambiguity: str  # ends the sentence "So many cells ..."

    @property
    def fix(self) -> str:
        values = " or ".join(f'"{value}"' for value in self.choices)
        return f"Set {self.setting} = {values} under [data]."


def infer(
    convention: Convention, column: Column, votes: Mapping[str, pl.Series], ambiguous: pl.Series, ledger: Ledger
) -> pl.Series:
    """Return the choice that each cell's file has made, or null where it has shown none and none is needed.

    `votes` marks the cells that allow only one choice, and `ambiguous` those whose meaning depends on it. The evidence
    adds up over a file's columns and batches. Raise an InputError if it conflicts or is too thin.
    """
    cells = pl.DataFrame({"file": column.file_numbers, "row": column.row_numbers, "ambiguous": ambiguous, **votes})
    tallies = cells.group_by("file", maintain_order=True).agg(
        pl.col("ambiguous", *votes).sum(),
        *(pl.col("row").filter(choice).first().alias(f"first {choice}") for choice in votes),
    )
    choices = {}
    for tally in tallies.iter_rows(named=True):
        evidence = column.origin.evidence.setdefault((tally["file"], convention.setting), Evidence())
        evidence.ambiguous += tally["ambiguous"]
        for choice in filter(tally.get, votes):
            evidence.votes[choice] += tally[choice]
            evidence.first_rows.setdefault(choice, tally[f"first {choice}"])
        if evidence.votes:
            chosen = choices[tally["file"]] = _decide(convention, evidence, column.origin.sources[tally["file"]])
            if decided := tally[chosen] + tally["ambiguous"]:
                ledger.count_mapping(convention.name, column.origin.table, convention.choices[chosen], decided)
        elif evidence.ambiguous:
            problem = f"{convention.cells} {convention.ambiguity}"
            try:
                column.fail(ambiguous & (column.file_numbers == tally["file"]), problem, convention.fix)
            except InputError as error:
                raise UnsettledConventionError(error.problem, error.fix) from None
    return column.file_numbers.replace_strict(choices, default=None, return_dtype=pl.String)


def reads_alike(actual: EvidenceByFile, assumed: EvidenceByFile, after: EvidenceByFile) -> bool:
    """Check whether a batch that took the evidence from `assumed` to `after` would be read alike given the `actual`.

    The actual evidence includes the assumed. In doubt, the answer is no.
    """
    # Only a decimal comma changes how cells are read that need no choice to have been made.
    files = {file for file, _ in after}
    commas, assumed_commas = files_with_commas(actual), files_with_commas(assumed)
    if bool(commas) != bool(assumed_commas) or (commas - assumed_commas) & files:
        return False
    for key, evidence in after.items():
        known, before = actual.get(key, Evidence()), assumed.get(key, Evidence())
        is_conflict = len(known.votes + evidence.votes) > 1
        may_be_too_thin = known.ambiguous > before.ambiguous and known.votes.total() < _ENOUGH_VOTES
        if is_conflict or may_be_too_thin:
            return False
    return True


def files_with_commas(evidence: EvidenceByFile) -> set[int]:
    return {file for (file, _), shown in evidence.items() if shown.votes[","]}


def add_evidence(actual: EvidenceByFile, assumed: EvidenceByFile, after: EvidenceByFile) -> None:
    """Add to the `actual` evidence what a batch added to the `assumed`."""
    for key, evidence in after.items():
        known, before = actual.setdefault(key, Evidence()), assumed.get(key, Evidence())
        known.votes += evidence.votes - before.votes
        known.ambiguous += evidence.ambiguous - before.ambiguous
        known.first_rows = evidence.first_rows | known.first_rows


def _decide(convention: Convention, evidence: Evidence, source: str) -> str:
    """Return the choice that a file's votes make."""
    (choice, votes), *others = evidence.votes.most_common()
    words = convention.choices
    if others:
        other, other_votes = others[0]
        raise InputError(
            f"{source}: {other_votes} {convention.cells} are {words[other]} among {words[choice]} ones "
            f"(first in row {evidence.first_rows[other]}).",
            f"Write them all one way. {convention.fix}",
        )
    if votes < min(evidence.ambiguous / _AMBIGUOUS_CELLS_PER_VOTE, _ENOUGH_VOTES):
        raise UnsettledConventionError(
            f"{source}: {evidence.ambiguous} {convention.cells} {convention.ambiguity}, and only {votes} are clearly "
            f"{words[choice]} (first in row {evidence.first_rows[choice]}).",
            f"Check that row. {convention.fix}",
        )
    return choice
