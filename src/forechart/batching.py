"""Dividing texts into batches, for work that takes many times their size in memory."""

from collections.abc import Iterator

import numpy as np
import polars as pl

_BYTES_PER_BATCH = 2_000_000


def text_batches(texts: pl.Series) -> Iterator[slice]:
    """Divide texts into consecutive runs of bounded size. A text is never cut."""
    ends = np.cumsum(texts.str.len_bytes().fill_null(0).to_numpy(), dtype=np.int64)
    starts = np.flatnonzero(np.diff(ends // _BYTES_PER_BATCH, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(texts)])
