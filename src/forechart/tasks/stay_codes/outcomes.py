"""Which labels each stay has, in whichever version of ICD it is coded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from forechart.codes.systems import system_of
from forechart.tasks.flow import among
from forechart.tasks.stay_codes.scheme import LabelScheme
from forechart.tasks.stay_codes.translation import CELL, Translation
from forechart.timeline import TableAccount
from forechart.timeline.cohort import UNKNOWN
from forechart.timeline.schema import STAY_KEY


@dataclass(frozen=True)
class StayOutcomes:
    """The outcomes of some stays, for every label that they could be given."""

    scheme: LabelScheme  # with its doubtful labels
    positives: pl.DataFrame  # a stay and a `label`
    translations: list[Translation]

    @classmethod
    def of(
        cls,
        stays: pl.DataFrame,
        codes: pl.DataFrame,
        coded: pl.DataFrame,
        systems: Sequence[str],
        scheme: LabelScheme,
        account: TableAccount,
    ) -> Self:
        """Label stays that have a `split`. `coded` has their own systems, and `systems` are those of the labels."""
        is_example = pl.col("split") == "train" if "train" in stays["split"] else pl.lit(True)
        translations = []
        for system in systems:
            native = coded.filter(system=system)
            if (foreign := stays.select(*STAY_KEY, "split").join(native, on=STAY_KEY, how="anti")).height:
                examples = codes.join(native.join(stays.filter(is_example), on=STAY_KEY), on=STAY_KEY, how="semi")
                translations.append(Translation.of(system, foreign, codes, examples, scheme, account))
        if translations and scheme.doubtful is None:
            doubtful = {label for translation in translations for label in translation.doubtful_labels()}
            scheme = scheme.model_copy(update={"doubtful": sorted(doubtful)})

        own = codes if scheme.groups else codes.filter(system_of(pl.col("code")).is_in(systems))
        parts = [scheme.label(own), *(translation.cells.filter("is_certain") for translation in translations)]
        positives = pl.concat(part.select(CELL) for part in parts).unique()
        for translation in translations:
            lost = positives.filter(among("label", translation.untranslatable(positives["label"], scheme)))
            positives = positives.join(lost.join(translation.stays, on=STAY_KEY, how="semi"), on=CELL, how="anti")
        return cls(scheme, positives, translations)

    def untranslatable(self, labels: Sequence[str]) -> set[str]:
        """Return those of the labels that are unknown for every stay of the other version."""
        names = pl.Series(labels, dtype=pl.String)
        return {label for translation in self.translations for label in translation.untranslatable(names, self.scheme)}

    def matrix(self, moments: pl.DataFrame, labels: Sequence[str]) -> sparse.csr_array:
        """Return one row per moment and one column per label, with 1 for a positive and `UNKNOWN` for a doubt."""
        stays = moments.select(STAY_KEY).unique(maintain_order=True).with_row_index("row")
        columns = pl.DataFrame({"label": labels}, {"label": pl.String}).with_row_index("column")

        def places(cells: pl.DataFrame) -> pl.DataFrame:
            return cells.join(stays, on=STAY_KEY).join(columns, on="label").select("row", "column")

        def ones(cells: pl.DataFrame) -> sparse.csr_array:
            indices = cells["row"].to_numpy(), cells["column"].to_numpy()
            return sparse.csr_array((np.ones(cells.height, np.int8), indices), (stays.height, len(labels))).sign()

        positive = ones(places(self.positives))
        doubts = [places(self.positives.clear())]
        for translation in self.translations:
            lost = columns.filter(among("label", translation.untranslatable(columns["label"], self.scheme)))
            rows = stays.join(translation.stays, on=STAY_KEY, how="semi").select("row")
            doubts += [places(translation.cells), rows.join(lost.select("column"), how="cross")]
        doubtful = ones(pl.concat(doubts))
        by_stay = positive + UNKNOWN * (doubtful - doubtful.multiply(positive))
        return by_stay[moments.join(stays, on=STAY_KEY, maintain_order="left")["row"].to_numpy()].astype(np.int8)
