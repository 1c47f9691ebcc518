"""Find the labels of the stays that are coded in the other version of ICD, through the GEMs.

A stay has a label if one of its codes has it in every translation, and its outcome is unknown if one may have it.
That alone would leave some labels with few positives in one version or none, so that a model could score well by
telling the two eras apart. Such labels are unknown for every stay of the other version.
"""

from dataclasses import dataclass
from typing import Self

import polars as pl

from forechart.codes.gems import gem_into, rows_for, translate
from forechart.codes.systems import OTHER_VERSION, system_of
from forechart.tasks.flow import among
from forechart.tasks.stay_codes.scheme import LabelScheme
from forechart.timeline import TableAccount
from forechart.timeline.schema import STAY_KEY

CELL = [*STAY_KEY, "label"]
_MIN_RIVAL_STAYS = 5  # fewer say little about how a hospital codes
_NO_GEM = "are procedures of the other ICD version, and were not translated as there is no procedure_gem for them"
_NO_EQUIVALENT = "are of the other ICD version, and have no equivalent"
_AMBIGUOUS = "are of the other ICD version, and have equivalents that agree on no label"
_TRANSLATED = "were translated from the other ICD version"


@dataclass(frozen=True)
class Translation:
    """What the stays that are not coded in one system say about the labels in it."""

    system: str
    stays: pl.DataFrame  # those stays, with their splits
    cells: pl.DataFrame  # a stay, a `label`, whether it `is_certain`, and whether it `is_usual` (see `_contested`)
    reachable: pl.Series  # the labels that some code of the GEM has for certain

    @classmethod
    def of(
        cls,
        system: str,
        stays: pl.DataFrame,
        codes: pl.DataFrame,
        examples: pl.DataFrame,
        scheme: LabelScheme,
        account: TableAccount,
    ) -> Self:
        """Translate the codes of these stays into a system. `examples` are the codes of other stays to learn from."""

        def labels_of(targets: pl.Series) -> pl.DataFrame:
            labels = scheme.labels_of(targets)
            return labels.join(scheme.systems_of(labels["label"]).filter(system=system), on="label", how="semi")

        forward, backward = (gem_into(into, scheme.procedure_gem) for into in (system, OTHER_VERSION[system]))
        foreign = codes.filter(system_of(pl.col("code")) == OTHER_VERSION[system]).join(stays, on=STAY_KEY, how="semi")
        rows = rows_for(foreign["code"], forward)
        meanings = translate(rows, labels_of)
        _count(foreign, rows, meanings, account, has_gem=not forward.is_empty())

        # The forward GEM gives only the closest codes. The backward one shows which others a code may hide.
        simple = backward.filter(scenario=0).drop_nulls("target")
        hidden = simple.join(labels_of(simple["source"].unique()), left_on="source", right_on="code")
        meanings = pl.concat([meanings, hidden.select(code="target", label="label", is_certain=False)])
        examples = examples.filter(system_of(pl.col("code")) == system)
        contested = _contested(meanings.filter("is_certain"), examples, backward, scheme)
        meanings = meanings.with_columns(is_usual="is_certain").update(contested, on=["code", "label"])
        cells = foreign.join(meanings, on="code").group_by(CELL).agg(pl.col("is_certain", "is_usual").any())
        whole = translate(forward.with_columns(code="source"), labels_of)
        return cls(system, stays, cells, whole.filter("is_certain")["label"].unique())

    def doubtful_labels(self) -> list[str]:
        """Return the labels that more stays may have than do have.

        Held-out stays decide this only if no other stay is translated, so that they teach no model anything.
        """
        developed_on = self.stays.filter(pl.col("split").is_in(["train", "tuning"]))
        cells = self.cells.join(developed_on, on=STAY_KEY, how="semi") if developed_on.height else self.cells
        return (
            cells.group_by("label").agg(pl.col("is_usual").mean()).filter(pl.col("is_usual") < 1 / 2)["label"].to_list()
        )

    def untranslatable(self, labels: pl.Series, scheme: LabelScheme) -> pl.Series:
        """Return those of the labels that are unknown for all of these stays."""
        is_lost = ~among("label", self.reachable) | pl.col("label").is_in(scheme.doubtful or [])
        return scheme.systems_of(labels).filter(is_lost, system=self.system)["label"]


def _contested(
    certain: pl.DataFrame, examples: pl.DataFrame, backward: pl.DataFrame, scheme: LabelScheme
) -> pl.DataFrame:
    """Return the pairs of a `code` and its certain `label` that are not how the hospital usually codes the condition.

    The GEM turns 305.1, tobacco use, into F17.200. Most coders write F17.210, which translates back to 305.1 too.
    It turns 272.0 into E78.0, which has since been subdivided: one stay with E78.00 is enough to show that.
    """
    back = rows_for(examples["code"], backward).select("code", "target").unique()
    with_condition = examples.join(back, on="code").group_by(*STAY_KEY, "target").agg(written=pl.col("code").min())
    has_label = scheme.label(examples).select(*CELL, has_label=True).unique()
    is_subdivision = pl.col("has_label").is_null() & pl.col("written").str.starts_with(pl.col("label"))
    counts = (
        with_condition.rename({"target": "code"})
        .join(certain.select("code", "label"), on="code")
        .join(has_label, on=CELL, how="left")
        .group_by("code", "label")
        .agg(own=pl.col("has_label").count(), rivals=pl.col("has_label").null_count(), is_outdated=is_subdivision.any())
    )
    is_contested = (pl.col("rivals") > pl.col("own")) & ((pl.col("rivals") >= _MIN_RIVAL_STAYS) | pl.col("is_outdated"))
    return counts.filter(is_contested).select("code", "label", is_usual=False)


def _count(
    foreign: pl.DataFrame, rows: pl.DataFrame, meanings: pl.DataFrame, account: TableAccount, *, has_gem: bool
) -> None:
    """Count what became of the stays' codes."""
    is_ambiguous = among("code", meanings["code"]) & ~among("code", meanings.filter("is_certain")["code"])
    handling = (
        pl.when(~among("code", rows.drop_nulls("target")["code"]))
        .then(pl.lit(_NO_EQUIVALENT if has_gem else _NO_GEM))
        .when(is_ambiguous)
        .then(pl.lit(_AMBIGUOUS))
        .otherwise(pl.lit(_TRANSLATED))
    )
    for remark, count in foreign.group_by(handling=handling).len().sort("handling").iter_rows():
        account.remark(remark, count)
