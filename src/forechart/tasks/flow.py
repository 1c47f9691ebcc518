"""The cohort flow: how many rows each eligibility rule excludes."""

import polars as pl

from forechart.timeline import FlowStep


class Flow:
    """The steps of one cohort's flow diagram. `unit` is what it counts, such as "stays"."""

    def __init__(self, cohort: str, unit: str) -> None:
        self.cohort, self.unit = cohort, unit
        self.steps: list[FlowStep] = []

    def start(self, step: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Record the rows that the flow starts with, and return them."""
        self.steps.append(FlowStep(self.cohort, step, self.unit, 0, rows.height))
        return rows

    def exclude(self, rows: pl.DataFrame, unwanted: pl.Expr, reason: str) -> pl.DataFrame:
        """Return the rows without the `unwanted` ones, and record a step if there were any. A null counts as wanted."""
        kept = rows.filter(~unwanted.fill_null(False))
        if kept.height < rows.height:
            self.steps.append(FlowStep(self.cohort, reason, self.unit, rows.height - kept.height, kept.height))
        return kept

    def __str__(self) -> str:
        """List the steps on one line, for an error that has to say where everyone went."""
        return "; ".join(f"{step.step}: {step.excluded or step.remaining}" for step in self.steps)


def among(column: str, values: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(values.implode())
