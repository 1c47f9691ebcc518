"""Finding the labels that a user names."""

from collections.abc import Sequence

import polars as pl

from forechart.codes.systems import undotted, value_of
from forechart.errors import InputError


def find_labels(labels: Sequence[str], asked: Sequence[str]) -> list[str]:
    """Return the labels that were asked for, each with or without its system and dot."""
    table, chosen = pl.DataFrame({"label": labels}), []
    for name in [asked] if isinstance(asked, str) else asked:
        label, bare = pl.col("label"), name.upper().replace(".", "")
        matches = table.filter((label == name) | (value_of(label) == name.upper()))
        if matches.is_empty():
            matches = table.filter(undotted(value_of(label)) == bare)
        if matches.height != 1:
            raise InputError(f"'{name}' does not name one label of the model.", f"Write it like '{labels[0]}'.")
        chosen.append(matches["label"][0])
    return list(dict.fromkeys(chosen))
