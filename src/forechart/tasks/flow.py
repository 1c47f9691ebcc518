"""Counting who each rule leaves out."""

import polars as pl

from forechart.timeline import FlowStep


class Flow:
    def __init__(self, cohort: str, unit: str) -> None:
        self.cohort, self.unit = cohort, unit
        self.steps: list[FlowStep] = []

    def start(self, step: str, rows: pl.DataFrame) -> pl.DataFrame:
        self.steps.append(FlowStep(self.cohort, step, self.unit, 0, rows.height))
        return rows

    def exclude(self, rows: pl.DataFrame, unwanted: pl.Expr, reason: str) -> pl.DataFrame:
        kept = rows.filter(~unwanted.fill_null(False))
        if kept.height < rows.height:
            self.steps.append(FlowStep(self.cohort, reason, self.unit, rows.height - kept.height, kept.height))
        return kept

    def __str__(self) -> str:
        """For an error that has to say where everyone went."""
        return "; ".join(f"{step.step}: {step.excluded or step.remaining}" for step in self.steps)


def among(column: str, values: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(values.implode())
