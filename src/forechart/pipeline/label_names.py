"""Finding the labels that a user names."""

from collections.abc import Sequence
from numbers import Integral

import polars as pl

from forechart.codes.systems import ICD_SYSTEMS, system_of, undotted, value_of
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


def with_systems(labels: pl.Series, others: pl.Series) -> pl.Series:
    """Write each label such as I50.9 or I509 as the one ICD code among the `others` that it can be, if there is one."""
    code = pl.col("code")
    codes = others.unique().to_frame("code").filter(system_of(code).is_in(ICD_SYSTEMS))
    spellings = pl.concat(codes.with_columns(bare=bare) for bare in (value_of(code), undotted(value_of(code))))
    spellings = spellings.unique().filter(pl.col("bare").is_unique())
    written = labels.drop_nulls().unique().to_frame("label").with_columns(bare=pl.col("label").str.to_uppercase())
    found = written.join(spellings, on="bare")
    return labels.replace(found["label"], found["code"])


def check_label_count(top: int | None) -> None:
    if top is not None and (not isinstance(top, Integral) or top < 1):
        raise InputError("The number of labels must be a whole number of at least 1.", "Change --top.")
