"""Match groups of interchangeable subjects optimally, as a minimum-cost flow solved by successive shortest paths.

A general solver would need hundreds of millions of pairs once each case has its own index date. This one never lists
them. It sorts the controls into cells, by profile and by block of keys. A case's band of keys meets two blocks at most.
"""

from typing import NamedTuple

import numpy as np

from forechart.tasks.screening.control_trees import NONE, Integers, Records, build_trees
from forechart.tasks.screening.shortest_paths import (
    CASE,
    CELL,
    CHOICE,
    CONTROL,
    FREE,
    HOLDING,
    SHIFTS,
    STEP,
    Network,
    fill_slots,
)

_INITIAL_STEPS = 2**16


class CaseGroups(NamedTuple):
    """One value per group in each array. A control is eligible if `low <= key <= high` and `seen < until`."""

    size: Integers
    profile: Integers  # a row of the table of costs
    low: Integers
    high: Integers
    until: Integers


class ControlGroups(NamedTuple):
    """One value per group in each array."""

    size: Integers
    profile: Integers  # a column of the table of costs
    key: Integers
    seen: Integers


def transport(
    cases: CaseGroups, controls: ControlGroups, costs: Integers, slots_per_case: int, random: np.random.Generator
) -> tuple[Integers, Integers]:
    """Fill as many slots as possible, then as evenly as possible, then at the least total cost.

    Returns the case group and the control group of each matched pair.
    """
    network = _build_network(cases, controls, costs, slots_per_case, random)
    group_of_case = np.repeat(np.arange(len(cases.size)), cases.size)
    # Every case gets its first control before any gets a second, so that few have to be handed back.
    for _ in range(slots_per_case):
        sources, chances = random.permutation(group_of_case), random.random(len(group_of_case))
        done = fill_slots(network, sources, chances)
        while done < len(sources):
            stack, heap = np.empty((2, 2 * len(network.heap)), STEP)
            network = network._replace(stack=stack, heap=heap)
            done += fill_slots(network, sources[done:], chances[done:])
    counts = network.holdings["count"]
    control_of_holding = np.repeat(np.arange(len(controls.size)), controls.size)
    return np.repeat(network.holdings["case"].astype(np.int64), counts), np.repeat(control_of_holding, counts)


def _build_network(
    cases: CaseGroups, controls: ControlGroups, costs: Integers, slots_per_case: int, random: np.random.Generator
) -> Network:
    block_width = (cases.high - cases.low).max() + 1
    blocks, block = np.unique(controls.key // block_width, return_inverse=True)
    cell, cell_count = controls.profile * len(blocks) + block, costs.shape[1] * len(blocks)
    first_block = np.searchsorted(blocks, cases.low // block_width)

    # Keys and dates become ranks among the cases' limits. A range of ranks then says how many limits fall within it.
    key_limits, date_limits = np.sort(np.append(cases.low, cases.high + 1)), np.sort(cases.until)
    key, date = np.searchsorted(key_limits, controls.key, "right"), np.searchsorted(date_limits, controls.seen, "right")
    nodes = build_trees(cell, cell_count, key, date, key_weight=len(blocks))
    leaves = np.flatnonzero(nodes["control"] != NONE)

    shuffled = random.permutation(len(cell))
    free = shuffled[np.argsort(cell[shuffled], kind="stable")]
    per_cell = np.bincount(cell, minlength=cell_count)
    return Network(
        cases=_records(
            CASE,
            size=cases.size,
            profile=cases.profile,
            first_block=first_block,
            blocks=np.searchsorted(blocks, cases.high // block_width, "right") - first_block,
            min_key=np.searchsorted(key_limits, cases.low, "right"),
            max_key=np.searchsorted(key_limits, cases.high, "right"),
            max_date=np.searchsorted(date_limits, cases.until),
            shift=random.integers(SHIFTS, size=len(cases.size)),
            free_control=NONE,
        ),
        controls=_records(
            CONTROL,
            free=controls.size,
            profile=controls.profile,
            cell=cell,
            leaf=leaves[np.argsort(nodes["control"][leaves])],
            place=np.argsort(free),
            first_holding=np.cumsum(controls.size) - controls.size,
        ),
        holdings=np.zeros(controls.size.sum(), HOLDING),
        cells=_records(CELL, start=np.cumsum(per_cell) - per_cell, free=per_cell),
        free=_records(FREE, control=free, key=key[free], date=date[free]),
        nodes=nodes,
        costs=costs,
        choices=_choices(costs, len(blocks)),
        slots_per_case=slots_per_case,
        # More than any rearrangement could save.
        unfilled_cost=(int(costs.max()) + 1) * (len(cases.size) + 1),
        offered_nodes=np.empty(len(nodes), np.int32),
        reached_cases=np.empty(len(cases.size), np.int32),
        stack=np.empty(_INITIAL_STEPS, STEP),
        heap=np.empty(_INITIAL_STEPS, STEP),
    )


def _choices(costs: Integers, blocks: int) -> Records:
    """List the control profiles for each case profile, from the cheapest."""
    profiles = np.argsort(costs, axis=1, kind="stable")
    choices = np.zeros(costs.shape, CHOICE)
    choices["cost"], choices["first_cell"] = np.take_along_axis(costs, profiles, axis=1), profiles * blocks
    for row in choices:
        row["first_tie"] = np.searchsorted(row["cost"], row["cost"])
        row["ties"] = np.searchsorted(row["cost"], row["cost"], "right") - row["first_tie"]
    return choices


def _records(dtype: np.dtype[np.void], **fields: Integers | int) -> Records:
    """Return records with these fields, and zeros in the others."""
    records = np.zeros(np.broadcast(*fields.values()).shape, dtype)
    for name, values in fields.items():
        records[name] = values
    return records
