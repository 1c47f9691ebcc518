"""Turn a run's exact findings into those that may be shared. This is the only place where counts are suppressed.

The report is given nothing else, so it cannot show what is not here.
"""

from dataclasses import dataclass, fields

import polars as pl

from forechart.results.findings import Findings, RunFacts
from forechart.results.shareable.accounts import AccountTables, account_tables, without_file_names
from forechart.results.shareable.fairness import FairnessTables, fairness_tables
from forechart.results.shareable.participants import ParticipantTables, participant_tables
from forechart.results.shareable.plan import Plan
from forechart.results.shareable.results import ResultTables, result_tables
from forechart.results.shareable.training import ModelTables, model_tables
from forechart.results.table_names import shareable_name
from forechart.typed_tables import where


@dataclass(frozen=True)
class ShareableFindings(RunFacts):
    """All that a report is made from."""

    ranking: list[str]
    test_splits: list[str]
    has_course: bool  # whether the task has a figure of performance over a stay
    has_rare_labels: bool  # which no table names
    participants: ParticipantTables
    accounts: AccountTables
    results: ResultTables
    fairness: FairnessTables
    training: ModelTables

    @property
    def limit(self) -> int:
        return self.study.report.suppress_up_to

    def is_too_small(self, split: str | None) -> bool:
        """Return whether a split has only a rough headline metric at the first cutoff."""
        return where(self.results.too_small, split=split, cutoff=self.cutoffs[0]).height > 0


def shareable(findings: Findings) -> ShareableFindings:
    """Suppress the small counts and all that would give one away, and replace the names of the user's files."""
    plan = Plan.of(findings)
    facts = {field.name: getattr(findings, field.name) for field in fields(RunFacts)}
    facts["assumptions"] = [without_file_names(sentence, findings) for sentence in findings.assumptions]
    inputs = {shareable_name(name, findings.study): hashed for name, hashed in findings.provenance["inputs"].items()}
    facts["provenance"] = findings.provenance | {"inputs": inputs}
    sources = [shareable_name(source, findings.study) for source in findings.leaks["source"]]
    facts["leaks"] = findings.leaks.with_columns(source=pl.Series(sources, dtype=pl.String))
    results = result_tables(findings, plan)
    return ShareableFindings(
        **facts,
        ranking=findings.ranking,
        test_splits=findings.test_splits,
        has_course=findings.course is not None,
        has_rare_labels=bool(findings.rare_labels),
        participants=participant_tables(findings, plan),
        accounts=account_tables(findings, plan),
        results=results,
        fairness=fairness_tables(findings, plan, results.too_small),
        training=model_tables(findings, plan),
    )
