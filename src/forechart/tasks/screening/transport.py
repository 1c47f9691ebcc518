"""Match groups of interchangeable subjects optimally, as a minimum-cost flow solved by successive shortest paths.

Each case has a number of slots, which are filled one at a time. Dijkstra's algorithm finds the cheapest way to fill
the next slot: with a free control, or through a chain of cases that each hand a control on and take another.

A general solver would need hundreds of millions of pairs once each case has its own index date. This one works
out a pair's cost only when it looks at it, and most paths end at the first free control.
"""

import heapq
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_INFINITY = 2**62
_NO_CONTROL = -1
_NO_EDGE = -1
_INITIAL_EDGES = 1024
# The columns of the table of edges. An edge says how many controls one control group gives to one case group.
# The edges of each control group form a linked list.
_CASE, _CONTROL, _COUNT, _NEXT_EDGE = range(4)


class Groups(NamedTuple):
    """The groups of cases, or those of controls, with one value per group in each array."""

    size: Integers
    profile: Integers  # a row or column of the table of costs
    date: Integers  # a control is eligible if its date is before the case's


class _State(NamedTuple):
    """The solver's arrays, with one value per case group or per control group."""

    # The matching so far.
    free_controls: Integers
    unfilled_slots: Integers
    first_edge: Integers
    # The potentials keep every step's length from being negative, which is what makes the result optimal.
    case_potential: Integers
    control_potential: Integers
    # The current search: the length of the shortest known path to each group, and that path's last step.
    length_to_case: Integers
    length_to_control: Integers
    edge_into_case: Integers
    case_before_control: Integers


@numba.njit(cache=True)
def transport(
    cases: Groups,
    controls: Groups,
    bands: Integers,
    costs: Integers,
    slots_per_case: int,
    tie_breakers: NDArray[np.float64],
) -> Integers:
    """Fill as many slots as possible, then as evenly as possible, then at the least total cost.

    `bands` gives each case group's start and stop among the control groups. `tie_breakers` has a random number
    from 0 to 1 for each slot. Returns rows of case group, control group and number of controls.
    """
    case_groups, control_groups = len(cases.size), len(controls.size)
    state = _State(
        free_controls=controls.size.copy(),
        unfilled_slots=np.zeros(case_groups, np.int64),
        first_edge=np.full(control_groups, _NO_EDGE),
        case_potential=np.zeros(case_groups, np.int64),
        control_potential=np.zeros(control_groups, np.int64),
        length_to_case=np.full(case_groups, _INFINITY),
        length_to_control=np.full(control_groups, _INFINITY),
        edge_into_case=np.zeros(case_groups, np.int64),
        case_before_control=np.zeros(control_groups, np.int64),
    )
    edges, edge_count = np.zeros((_INITIAL_EDGES, 4), np.int64), 0
    # An unfilled slot costs more than any rearrangement could save, and each further one of a case that much more.
    unfilled_cost = (costs.max() + 1) * (case_groups + 1)

    group_of_slot = np.repeat(np.arange(case_groups), cases.size * slots_per_case)
    for slot, source in enumerate(group_of_slot):
        last_case, last_control = _find_shortest_path(
            source, cases, controls, bands, costs, unfilled_cost, tie_breakers[slot], state, edges
        )
        edges, edge_count = _augment(source, last_case, last_control, state, edges, edge_count)
    return edges[:edge_count, :_NEXT_EDGE]


@numba.njit(cache=True)
def _find_shortest_path(
    source: np.int64,
    cases: Groups,
    controls: Groups,
    bands: Integers,
    costs: Integers,
    unfilled_cost: int,
    tie_breaker: float,
    state: _State,
    edges: Integers,
) -> tuple[np.int64, np.int64]:
    """Find the cheapest way to fill one slot of the `source` case group, and update the potentials.

    Returns the path's last case group, and the control group from which that takes a free control. The second is
    _NO_CONTROL if it is cheapest for that case group to leave a slot unfilled. The rest of the path is in `state`.
    """
    length_to_case, length_to_control = state.length_to_case, state.length_to_control
    shortest, last_case, last_control = np.int64(_INFINITY), source, np.int64(_NO_CONTROL)
    length_to_case[source] = 0
    queue = [(np.int64(0), source)]
    reached_cases = [source]
    reached_controls = [np.int64(0)][:0]  # an empty list whose type numba can infer

    while queue and queue[0][0] < shortest:
        case_length, case = heapq.heappop(queue)
        if case_length > length_to_case[case]:
            continue  # a shorter path to this case was found after it was queued
        base_length = case_length + state.case_potential[case]
        length_if_unfilled = base_length + unfilled_cost * (1 + state.unfilled_slots[case] // cases.size[case])
        if length_if_unfilled < shortest:
            shortest, last_case, last_control = length_if_unfilled, case, np.int64(_NO_CONTROL)

        # Go once around the case's band of controls, from a random start so that ties fall at random.
        band_start, band_size = bands[case, 0], bands[case, 1] - bands[case, 0]
        first_step = int(tie_breaker * band_size)
        for step in range(first_step, first_step + band_size):
            if shortest == case_length:
                break  # no step has a negative length, so nothing can be shorter
            control = band_start + (step if step < band_size else step - band_size)
            cost = costs[cases.profile[case], controls.profile[control]]
            length = base_length + cost - state.control_potential[control]
            if controls.date[control] >= cases.date[case] or length >= min(shortest, length_to_control[control]):
                continue
            if length_to_control[control] == _INFINITY:
                reached_controls.append(control)
            length_to_control[control] = length
            state.case_before_control[control] = case
            if state.free_controls[control]:
                shortest, last_case, last_control = length, case, control
                continue

            # The group has no free control, but each case group that holds one could give it up.
            edge = state.first_edge[control]
            while edge != _NO_EDGE:
                holder = edges[edge, _CASE]
                if edges[edge, _COUNT] and length < length_to_case[holder]:
                    if length_to_case[holder] == _INFINITY:
                        reached_cases.append(holder)
                    length_to_case[holder] = length
                    state.edge_into_case[holder] = edge
                    heapq.heappush(queue, (length, holder))
                edge = edges[edge, _NEXT_EDGE]

    _update_potentials(state.case_potential, length_to_case, reached_cases, shortest)
    _update_potentials(state.control_potential, length_to_control, reached_controls, shortest)
    return last_case, last_control


@numba.njit(cache=True)
def _update_potentials(potentials: Integers, lengths: Integers, reached: list[np.int64], shortest: np.int64) -> None:
    """Lower the potential of each group that was nearer than the path's end, and reset the lengths."""
    for group in reached:
        potentials[group] += min(0, lengths[group] - shortest)
        lengths[group] = _INFINITY


@numba.njit(cache=True)
def _augment(
    source: np.int64, case: np.int64, control: np.int64, state: _State, edges: Integers, edge_count: int
) -> tuple[Integers, int]:
    """Walk a path back from its last `case` and `control`, handing one control on at each step.

    Returns the table of edges, which may have grown, and the number of its rows in use.
    """
    if control == _NO_CONTROL:
        state.unfilled_slots[case] += 1
    else:
        state.free_controls[control] -= 1
        edges, edge_count = _assign(case, control, state.first_edge, edges, edge_count)
    while case != source:
        edge_given_up = state.edge_into_case[case]
        edges[edge_given_up, _COUNT] -= 1
        control = edges[edge_given_up, _CONTROL]
        case = state.case_before_control[control]
        edges, edge_count = _assign(case, control, state.first_edge, edges, edge_count)
    return edges, edge_count


@numba.njit(cache=True)
def _assign(
    case: np.int64, control: np.int64, first_edge: Integers, edges: Integers, edge_count: int
) -> tuple[Integers, int]:
    """Give a case group one more control from a control group, adding an edge if they have none yet."""
    edge = first_edge[control]
    while edge != _NO_EDGE and edges[edge, _CASE] != case:
        edge = edges[edge, _NEXT_EDGE]
    if edge == _NO_EDGE:
        if edge_count == len(edges):
            edges = np.concatenate((edges, np.zeros_like(edges)))
        edge = edge_count
        edge_count += 1
        edges[edge, _CASE] = case
        edges[edge, _CONTROL] = control
        edges[edge, _NEXT_EDGE] = first_edge[control]
        first_edge[control] = edge
    edges[edge, _COUNT] += 1
    return edges, edge_count
