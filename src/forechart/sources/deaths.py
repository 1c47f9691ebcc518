"""Recognise a death in the codes and discharge dispositions of any source."""

import polars as pl

_FATAL_DISPOSITION = r"(?i)^(exp|e|20|40|41|42)$|\b(died|dead|death|deceased|expired)\b"  # with those of the UB-04
_UNKNOWN_DISPOSITION = r"(?i)^(u|unk|un|ni|ot|oth|other|no matching concept)$|unknown|\bnot\b"


def is_fatal(disposition: pl.Expr) -> pl.Expr:
    """Return whether a stay with this discharge disposition ended in death, or null if it does not say."""
    words = disposition.str.replace_all("_", " ")
    return (
        pl.when(words.str.contains(_FATAL_DISPOSITION))
        .then(True)
        .when(~words.str.contains(_UNKNOWN_DISPOSITION))
        .then(False)
    )
