"""All that a report is made from."""

from dataclasses import dataclass

import polars as pl

from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE, Study
from forechart.study.tasks import Labels, Screening, StayCodesSettings

SYNTHETIC = "This data is synthetic. These scores show that the software works, and say nothing of clinical accuracy."
_SPLIT_NAMES = {"held_out": "held-out split", "tuning": "tuning split", "train": "training split"}


@dataclass(frozen=True)
class ModelFacts:
    name: str
    section: str  # repeats with other seeds share it
    family: str
    inputs: tuple[str, ...]
    method: str
    same_but_for_inputs: tuple[str, ...]
    threshold: float | None
    threshold_rule: str
    calibration_skipped: str | None

    @property
    def is_baseline(self) -> bool:
        return self.name in (FREQUENCY_BASELINE, VISIT_BASELINE)


@dataclass(frozen=True)
class Findings:
    study: Study
    task: StayCodesSettings | Labels | Screening
    labels: tuple[str, ...]
    cutoffs: tuple[str, ...]
    models: list[ModelFacts]
    main_split: str | None
    tables: dict[str, pl.DataFrame]
    warnings: list[str]
    assumptions: list[str]
    provenance: dict[str, dict[str, str]]
    synthetic: bool
    is_paper_benchmark: bool

    @property
    def headline_metric(self) -> str:
        return "micro_auroc" if len(self.labels) > 1 else "auroc"

    @property
    def shown(self) -> list[str]:
        """The models that figures show: the first seed of each."""
        return [model.name for model in self.models if model.name == model.section]

    @property
    def trained(self) -> list[ModelFacts]:
        return [model for model in self.models if model.name == model.section and not model.is_baseline]

    @property
    def baseline(self) -> str | None:
        return next((model.name for model in self.models if model.is_baseline), None)

    @property
    def test_splits(self) -> list[str]:
        splits = self.tables["metrics"]["split"].unique(maintain_order=True)
        return [split for split in splits if split != "tuning" or split == self.main_split]

    def rows(self, table: str, **equal: str | None) -> pl.DataFrame:
        found = self.tables.get(table, pl.DataFrame())
        return (
            found.filter(True, *(pl.col(name).eq_missing(value) for name, value in equal.items()))
            if found.height
            else found
        )


def split_name(split: str | None) -> str:
    return _SPLIT_NAMES.get(split or "", f"{str(split).replace('_', ' ')} cohort")
