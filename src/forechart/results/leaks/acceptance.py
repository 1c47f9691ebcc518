"""Apply the study's [leaks] section to the findings: what a person has accepted, and what still stops the run."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePath

import polars as pl

from forechart.errors import StudyError
from forechart.study import Study

_ACCEPTED = "Accepted after review, by [leaks] in the study."


def with_acceptances(leaks: pl.DataFrame, study: Study) -> pl.DataFrame:
    """Return the findings with the stops first, and with a sentence on each that the study accepts."""
    finding = pl.when(_is_accepted(leaks, study.leaks.accept)).then(pl.col("finding") + " " + _ACCEPTED)
    return leaks.with_columns(finding=finding.otherwise("finding")).sort("severity", maintain_order=True)


def unaccepted_stops(leaks: pl.DataFrame, study: Study) -> pl.DataFrame:
    return leaks.filter(~_is_accepted(leaks, study.leaks.accept), severity="stop")


def idle_acceptances(leaks: pl.DataFrame, study: Study) -> list[str]:
    """Return the entries of `accept` that match no finding."""
    return [entry for entry in study.leaks.accept if not _is_accepted(leaks, [entry]).any()]


def require_no_stop(leaks: pl.DataFrame, study: Study) -> None:
    """Raise a StudyError that names each finding that stops a run."""
    stops = unaccepted_stops(leaks, study)
    if stops.height:
        lines = "".join(f"\n- {source}: {finding}" for source, finding in stops.select("source", "finding").rows())
        accept = json.dumps(stops["source"].unique(maintain_order=True).to_list(), ensure_ascii=False)
        raise StudyError(
            f"The extract differs by outcome, so a model's figures could not be trusted.{lines}\n",
            f"If a review shows that this is real signal, add to the study: [leaks] accept = {accept}",
        )


def _is_accepted(leaks: pl.DataFrame, accept: Sequence[str]) -> pl.Series:
    entries = {entry.strip().casefold() for entry in accept}
    return pl.Series([not entries.isdisjoint(_spellings(source)) for source in leaks["source"]], dtype=pl.Boolean)


def _spellings(source: str) -> set[str]:
    """Return the ways to write a source. "ORDER_MED.csv (events 2)" is also "ORDER_MED" and "events 2"."""
    spellings = {source}
    if mapped := re.fullmatch(r"(.*) \((\w+ \d+)\)", source):
        spellings |= {*mapped.groups(), PurePath(mapped[1]).name.split(".")[0]}
    return {spelling.casefold() for spelling in spellings}
