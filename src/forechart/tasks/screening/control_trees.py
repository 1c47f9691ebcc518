"""Index the controls in k-d trees, so that a search can take or skip many of them at once."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Records = NDArray[np.void]

INFINITY = 2**61
NONE = -1
NODE = np.dtype(
    [
        ("price", np.int64),  # the lowest of any control below that is not free
        ("offer", np.int64),  # in the current search, a path that arrives with this length or more is of no use
        ("min_key", np.int32),
        ("max_key", np.int32),
        ("min_date", np.int32),
        ("max_date", np.int32),
        ("parent", np.int32),
        ("first_child", np.int32),  # the second follows it
        ("control", np.int32),  # of a leaf
    ],
    align=True,
)


def build_trees(cell: Integers, cells: int, key: Integers, date: Integers, key_weight: int) -> Records:
    """Return the nodes of one tree per cell, with the roots first and in the cells' order. A leaf is one control.

    A node is split on its key or its date, whichever has the wider range once keys are multiplied by `key_weight`.
    """
    sizes = np.bincount(cell, minlength=cells)
    level = np.flatnonzero(sizes)
    nodes = np.zeros(cells + 2 * (len(cell) - len(level)), NODE)
    nodes["price"] = nodes["offer"] = INFINITY
    nodes["parent"] = nodes["first_child"] = nodes["control"] = NONE
    controls, sizes, used = np.argsort(cell, kind="stable"), sizes[level], cells
    coordinates = max(key.max(), date.max()) + 1
    while len(level):
        starts, keys, dates = np.cumsum(sizes) - sizes, key[controls], date[controls]
        ranges = []
        for name, values in (("key", keys), ("date", dates)):
            low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            nodes[f"min_{name}"][level], nodes[f"max_{name}"][level] = low, high
            ranges.append(high - low)
        is_split = sizes > 1
        nodes["control"][level[~is_split]] = controls[starts[~is_split]]

        coordinate = np.where(np.repeat(key_weight * ranges[0] >= ranges[1], sizes), keys, dates)
        order = np.argsort(np.repeat(starts, sizes) * coordinates + coordinate, kind="stable")
        controls = controls[order][np.repeat(is_split, sizes)]
        parents, halves = level[is_split], sizes[is_split] // 2
        level = used + np.arange(2 * len(parents))
        nodes["first_child"][parents], nodes["parent"][level] = level[::2], np.repeat(parents, 2)
        sizes, used = np.column_stack([halves, sizes[is_split] - halves]).ravel(), used + len(level)
    return nodes
