"""The rule for which of the data's words may be kept in a model or shown in a report."""

import polars as pl

from forechart.timeline.schema import MIN_SUBJECTS


def is_widely_shared(subjects: pl.Expr, suppress_up_to: int) -> pl.Expr:
    """Return whether enough subjects have a term, code, unit, result or description for it to be kept.

    Any of these can be free text, such as a relative's name and telephone number.
    """
    return (subjects > suppress_up_to) & (subjects >= MIN_SUBJECTS)
