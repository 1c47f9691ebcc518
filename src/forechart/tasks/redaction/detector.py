"""Judge texts by a condition's classifier, its exact phrases and its codes. Each verdict is from that text alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from forechart.tasks.redaction.classifier import DisclosureClassifier
from forechart.tasks.redaction.condition import Condition

_MATCHES_NOTHING = r"[^\s\S]"
_EMPTY_CHECKBOX = r"(?i)(\u2610|\[ ?\]|\( ?\)) ?(yes|no)\b"  # so that only the ticked answer is read
# An ICD-10 code within text. One of three characters counts only as the whole text, since "T74" could be anything.
_ICD10_IN_TEXT = r"\b[A-Z]\d[\dA](?:\.[\dA-Z]{1,4}|[\dA-Z]{1,4})\b|^[A-Z]\d\d$"


@dataclass(frozen=True)
class Detector:
    """Finds a condition's disclosures. With no classifier it knows only exact phrases, and no text affirms."""

    condition: Condition
    classifier: DisclosureClassifier | None

    def judge(self, texts: pl.Series) -> pl.DataFrame:
        """Return whether each text `mentions` the condition, and whether it `affirms` that the patient has it."""
        distinct = texts.drop_nulls().unique()
        masked = self._masked(distinct)
        is_exact = self._has_phrase(masked) | self._has_hidden_code(distinct)
        if self.classifier:
            is_vetoed = masked.str.contains(any_of(self.condition.notes.not_affirming))
            verdicts = self.classifier.judge(masked, is_exact).with_columns(pl.col("affirms") & ~is_vetoed)
        else:
            verdicts = pl.DataFrame({"mentions": is_exact}).with_columns(affirms=False)
        by_text = verdicts.with_columns(text=distinct)
        return (
            texts.to_frame("text")
            .join(by_text, on="text", how="left", maintain_order="left")
            .drop("text")
            .fill_null(False)
        )

    def mentions(self, texts: pl.Series) -> pl.Series:
        return self.judge(texts)["mentions"]

    def has_phrase(self, texts: pl.Series) -> pl.Series:
        """Return whether each text has one of the exact phrases."""
        return self._has_phrase(self._masked(texts))

    def _masked(self, texts: pl.Series) -> pl.Series:
        """Return the texts with plain spacing, and with "(harmless)" in place of each phrase that is listed so."""
        plain = texts.str.replace_all(r"[\s_]{2,}|[[\s_]-- ]", " ").str.replace_all("\u2019", "'")
        plain = plain.str.replace_all(_EMPTY_CHECKBOX, "")
        return plain.str.replace_all(any_of(self.condition.notes.harmless), "(harmless)")

    def _has_phrase(self, masked: pl.Series) -> pl.Series:
        return masked.str.contains(any_of(self.condition.notes.disclosures)).fill_null(False)

    def _has_hidden_code(self, texts: pl.Series) -> pl.Series:
        codes = (
            texts.str.extract_all(_ICD10_IN_TEXT).to_frame("code").with_row_index("text").explode("code").drop_nulls()
        )
        with_hidden = codes.filter(self.condition.is_hidden_code())["text"] if codes.height else codes["text"]
        return pl.repeat(False, len(texts), eager=True).scatter(with_hidden.unique().sort(), True)


def any_of(patterns: Sequence[str]) -> str:
    """Combine patterns into one that matches any of them, in any case. No patterns match nothing."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns)
    return "(?i)" + (alternatives or _MATCHES_NOTHING)
