"""Divide texts or chunks into batches of about equal total size."""

from collections.abc import Iterator, Sequence, Sized
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

_BYTES_PER_BATCH = 2_000_000

_Item = TypeVar("_Item", bound=Sized)


def slices_by_size(sizes: ArrayLike, batch_size: int) -> Iterator[slice]:
    """Divide items into consecutive batches whose sizes add up to about `batch_size`. An item is never cut."""
    ends = np.cumsum(sizes, dtype=np.int64)
    starts = np.flatnonzero(np.diff(ends // batch_size, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(ends)])


def batches_by_length(items: Sequence[_Item], batch_size: int) -> Iterator[list[_Item]]:
    """Yield the items in order, in batches whose lengths add up to about `batch_size`."""
    return (list(items[batch]) for batch in slices_by_size([len(item) for item in items], batch_size))


def text_batches(texts: pl.Series) -> Iterator[slice]:
    """Divide texts into batches, for work that takes many times their size in memory."""
    return slices_by_size(texts.str.len_bytes().fill_null(0).to_numpy(), _BYTES_PER_BATCH)
