"""How a stay's codes become labels. A model's folder holds this, so that new data gets the same labels."""

from collections.abc import Sequence
from typing import Literal

import polars as pl
from pydantic import BaseModel

from forechart.codes.groups import Groups
from forechart.codes.icd import describe_categories
from forechart.codes.systems import OTHER_VERSION, category_of, system_of


class LabelScheme(BaseModel, frozen=True):
    """A code's labels are its groups if there are any, and otherwise the code itself or its category."""

    level: Literal["code", "category"] = "code"
    groups: Groups | None = None
    procedure_gem: list[str] = []
    covers_every_code: bool = False  # so that a code which is no label counts as a miss
    # The labels that training found too doubtful to translate. With None, it had no stay of another ICD version.
    doubtful: list[str] | None = None

    def labels_of(self, codes: pl.Series) -> pl.DataFrame:
        """Return a row of `code` and `label` for each label that one of these distinct codes has."""
        if self.groups:
            return self.groups.labels_of(codes)
        code = pl.col("code")
        return codes.to_frame("code").with_columns(label=category_of(code) if self.level == "category" else code)

    def label(self, codes: pl.DataFrame) -> pl.DataFrame:
        """Return rows that have a `code`, once for each of its labels."""
        return codes.join(self.labels_of(codes["code"].unique()), on="code")

    def systems_of(self, labels: pl.Series) -> pl.DataFrame:
        """Return each `label` with the `system` that other stays must be translated into.

        A group that has codes of both versions needs no translation, and has no row.
        """
        distinct = labels.unique().to_frame("label")
        if not self.groups:
            return distinct.with_columns(system=system_of(pl.col("label")))
        systems = self.groups.table().select("label", system=system_of(pl.col("member"))).unique()
        others = systems.with_columns(pl.col("system").replace(OTHER_VERSION))
        return systems.join(distinct, on="label").join(others, on=["label", "system"], how="anti")

    def describe(self, labels: Sequence[str]) -> dict[str, str]:
        """Return the descriptions of the labels that are categories or groups."""
        if self.groups:
            return {label: self.groups.descriptions[label] for label in labels if label in self.groups.descriptions}
        return describe_categories(labels) if self.level == "category" else {}
