"""Fill the slots of cases one at a time, each in the cheapest way, which keeps the matching optimal throughout.

A slot is filled with a free control, or through a chain of cases that each hand a control on and take another. The
chain may also end at a case that goes without. Dijkstra's algorithm finds the cheapest chain.

Controls have prices, which are the dual variables of the flow. A free control's is zero, and each case holds only
controls whose cost plus price is the least that it can get. So no step of a chain has a negative length.

Here a case or a control is a group of interchangeable subjects. The compiled code allocates nothing, and uses no list
or slice, as those are what makes numba slow to compile.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from forechart.tasks.screening.control_trees import INFINITY, NONE, Integers, Records

Record = Any  # one element of an array of records

CASE = np.dtype(
    [
        ("floor", np.int64),  # its next control's cost plus price is at least this
        ("base", np.int64),  # in the current search, a path through it is this long plus a control's cost and price
        ("free_cost", np.int32),
        ("free_control", np.int32),  # one of the cheapest that were free when it last looked
        ("choice", np.int32),  # its cheaper choices have no free control left
        ("shift", np.int32),  # a random number, which orders its choices of equal cost
        ("size", np.int32),
        ("held", np.int32),
        ("profile", np.int32),
        ("first_block", np.int32),
        ("blocks", np.int32),
        ("min_key", np.int32),  # these three say which controls are eligible
        ("max_key", np.int32),
        ("max_date", np.int32),
        ("hands_on", np.int32),  # the control by which the current search reached it
        ("is_reached", np.bool_),
    ],
    align=True,
)
CONTROL = np.dtype(
    [
        ("free", np.int32),
        ("profile", np.int32),
        ("cell", np.int32),
        ("leaf", np.int32),
        ("place", np.int32),  # in `Network.free`
        ("first_holding", np.int32),
        ("holdings", np.int32),
        ("taker", np.int32),  # the case from which the current search reached it
    ]
)
HOLDING = np.dtype([("case", np.int32), ("count", np.int32)])
CELL = np.dtype([("start", np.int32), ("free", np.int32)])  # its range of `Network.free`
FREE = np.dtype([("control", np.int32), ("key", np.int32), ("date", np.int32)])
CHOICE = np.dtype([("cost", np.int32), ("first_cell", np.int32), ("first_tie", np.int32), ("ties", np.int32)])
# A case reaches for the controls under a node. `offer` is its base plus their cost, and `length` adds the node's price.
STEP = np.dtype([("length", np.int64), ("offer", np.int64), ("case", np.int32), ("node", np.int32)])

_STRIDE = 2_654_435_761  # a prime above any number of controls, so that its multiples visit each of them once
_OUT_OF_ROOM = -2
SHIFTS = 2**30

_compiled = register_jitable(_nrt=False, error_model="numpy")  # counting references would take most of the time
_int64: Any = np.int64  # numba compiles a function again for each type of argument, and a literal has its own


class Network(NamedTuple):
    """The matching so far, and the room in which a search works."""

    cases: Records
    controls: Records
    holdings: Records  # each control has room for as many as its size
    cells: Records
    free: Records  # the controls that are free, by cell and in random order
    nodes: Records
    costs: Integers  # by the profiles of case and control
    choices: Records  # by case profile, from the cheapest
    slots_per_case: int
    unfilled_cost: int  # of a case's last slot; the one before it costs twice that, and so on
    offered_nodes: NDArray[np.int32]
    reached_cases: NDArray[np.int32]
    stack: Records  # the steps that add nothing to the current length
    heap: Records  # the longer ones


@numba.njit(cache=True, error_model="numpy")
def fill_slots(network: Network, sources: Integers, chances: NDArray[np.float64]) -> int:
    """Try to fill one more slot for each of the `sources`, with a random number from 0 to 1 for each.

    Returns how many were tried, which is fewer than all if the stack or the heap needs more room.
    """
    for slot in range(len(sources)):
        last_case, last_control = _search(network, sources[slot], chances[slot])
        if last_control == _OUT_OF_ROOM:
            return slot
        _augment(network, sources[slot], last_case, last_control)
    return len(sources)


@_compiled
def _search(network: Network, source: int, chance: float) -> tuple[int, int]:
    """Find the cheapest chain that fills a slot of the `source`, and raise the prices.

    Returns the chain's last case, and the free control that it takes, or NONE if it goes without. Chains of equal
    length abound, so those are searched depth first, which finds a distant free control after few steps.
    """
    cases, nodes, stack, heap = network.cases, network.nodes, network.stack, network.heap
    shortest, last_case, last_control = _int64(INFINITY), source, _int64(NONE)
    length = cases[source].floor
    cases[source].base, cases[source].is_reached, network.reached_cases[0] = 0, True, source
    reached = _int64(1)
    expanded = offered = stacked = heaped = _int64(0)
    room = len(stack) - 2 * network.choices.shape[1]

    while shortest > length:
        if max(stacked, heaped) > room:
            shortest, last_control = -INFINITY, _OUT_OF_ROOM
        elif expanded < reached:  # a case that was just reached looks for ways to go on
            number = network.reached_cases[expanded]
            case, expanded = cases[number], expanded + 1
            # Going without, the source forgoes its next slot, and any other case gives up its last.
            slot = (case.held - (number != source)) // case.size
            without = case.base + network.unfilled_cost * (network.slots_per_case - slot)
            if without < shortest:
                shortest, last_case, last_control = without, number, NONE
            if _find_free_control(network, case, chance) and case.base + case.free_cost < shortest:
                shortest, last_case, last_control = case.base + case.free_cost, number, case.free_control
            for rank in range(network.choices.shape[1] if shortest > length else 0):
                choice = network.choices[case.profile, rank]
                offer, first_root = case.base + choice.cost, choice.first_cell + case.first_block
                if offer >= shortest:
                    break
                for root in range(first_root, first_root + case.blocks):
                    if offer < nodes[root].offer and offer + nodes[root].price < shortest:
                        stacked, heaped = _push(network, stacked, heaped, length, offer, number, root)
        elif stacked:  # go down one level of a tree
            stacked -= 1
            offer, number, at = stack[stacked].offer, stack[stacked].case, stack[stacked].node
            case, node = cases[number], nodes[at]
            if offer >= node.offer:
                continue
            if node.min_key >= case.min_key and node.max_key <= case.max_key and node.max_date <= case.max_date:
                offered = _set_offer(network, offered, at, offer)
            if node.control != NONE:
                reached = _reach_holders(network, reached, node.control, number, offer)
                continue
            covered = -INFINITY  # the offer from which neither child is of use
            coin = ((case.shift + source) >> (at % 16)) & 1  # the search must not keep to one end of the bands
            for side in range(2):
                child = node.first_child + (side ^ coin)
                if offer < nodes[child].offer and offer + nodes[child].price < shortest:
                    stacked, heaped = _push(network, stacked, heaped, length, offer, number, child)
                covered = max(covered, min(nodes[child].offer, shortest - nodes[child].price))
            if covered < node.offer:
                offered = _set_offer(network, offered, at, covered)
        elif heaped:  # nothing is left at this length
            length, stack[0], stacked, heaped = heap[0].length, heap[0], 1, heaped - 1
            _refill_top(heap, heaped)
        else:
            break

    _raise_prices(network, offered, shortest)
    for place in range(reached):
        cases[network.reached_cases[place]].is_reached = False
    cases[source].floor = max(cases[source].floor, shortest)
    return last_case, last_control


@_compiled
def _find_free_control(network: Network, case: Record, chance: float) -> bool:
    """Set a case's `free_control` to a random one of the cheapest that are free. Return whether there is one."""
    if case.free_control != NONE and network.controls[case.free_control].free:
        return True
    while case.blocks and case.choice < network.choices.shape[1]:
        tied = network.choices[case.profile, case.choice]
        if case.choice == tied.first_tie:  # none of these has been ruled out yet, so their order may change
            case.shift = (case.shift + int(chance * SHIFTS)) % SHIFTS
        choice = network.choices[case.profile, tied.first_tie + (case.choice + case.shift) % tied.ties]
        first = network.cells[choice.first_cell + case.first_block]
        second = network.cells[choice.first_cell + case.first_block + case.blocks - 1]
        count = first.free + second.free * (case.blocks - 1)
        at, stride = (case.shift + int(chance * count)) % max(count, 1), _STRIDE % max(count, 1)
        for _ in range(count):
            free = network.free[at + (first.start if at < first.free else second.start - first.free)]
            if (case.min_key <= free.key) & (free.key <= case.max_key) & (free.date <= case.max_date):
                case.free_control, case.free_cost = free.control, choice.cost
                return True
            at += stride if at + stride < count else stride - count
        case.choice += 1
    return False


@_compiled
def _push(
    network: Network, stacked: int, heaped: int, length: int, offer: int, case: int, node: int
) -> tuple[int, int]:
    """Add a step to the stack or the heap, unless its node has no eligible control. Return the sizes of both."""
    limits, box = network.cases[case], network.nodes[node]
    if box.max_key < limits.min_key or box.min_key > limits.max_key or box.min_date > limits.max_date:
        return stacked, heaped
    if offer + box.price <= length:
        step, stacked = network.stack[stacked], stacked + 1
    else:
        heap, at = network.heap, heaped
        while at and heap[(at - 1) >> 1].length > offer + box.price:
            heap[at] = heap[(at - 1) >> 1]
            at = (at - 1) >> 1
        step, heaped = heap[at], heaped + 1
    step.length, step.offer, step.case, step.node = offer + box.price, offer, case, node
    return stacked, heaped


@_compiled
def _refill_top(heap: Records, size: int) -> None:
    """Restore a heap whose top has been taken, with the step that now lies just past its end."""
    at, child = 0, 1
    while child < size:
        child += heap[child + 1].length < heap[child].length
        if heap[child].length >= heap[size].length:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = heap[size]


@_compiled
def _set_offer(network: Network, offered: int, node: int, offer: int) -> int:
    """Lower a node's offer, and list it for resetting. Return the number of nodes listed."""
    if network.nodes[node].offer == INFINITY:
        network.offered_nodes[offered] = node
        offered += 1
    network.nodes[node].offer = offer
    return offered


@_compiled
def _reach_holders(network: Network, reached: int, number: int, taker: int, offer: int) -> int:
    """List the cases that could hand a control on to the `taker`. Return the number of cases listed."""
    control = network.controls[number]
    control.taker = taker
    for at in range(control.first_holding, control.first_holding + control.holdings):
        holder = network.cases[network.holdings[at].case]
        if not holder.is_reached:
            holder.is_reached, holder.hands_on = True, number
            holder.base = offer - network.costs[holder.profile, control.profile]
            network.reached_cases[reached] = network.holdings[at].case
            reached += 1
    return reached


@_compiled
def _raise_prices(network: Network, offered: int, shortest: int) -> None:
    """Raise the price of each control that was nearer than the chain's end by the difference, and reset the offers."""
    for at in range(offered):
        node = network.nodes[network.offered_nodes[at]]
        if node.control != NONE and node.offer + node.price < shortest:
            _set_price(network.nodes, node, shortest - node.offer)
        node.offer = INFINITY


@_compiled
def _set_price(nodes: Records, node: Record, price: int) -> None:
    """Set a leaf's price, and update the nodes above it."""
    while node.price != price:
        node.price = price
        if node.parent != NONE:
            node = nodes[node.parent]
            price = min(nodes[node.first_child].price, nodes[node.first_child + 1].price)


@_compiled
def _augment(network: Network, source: int, case: int, last_control: int) -> None:
    """Walk a chain back from its last `case`, handing one control on at each step."""
    if last_control != NONE:
        _take_free(network, network.controls[last_control])
        _hold(network, case, last_control, _int64(1))
    while case != source:
        control = _int64(network.cases[case].hands_on)
        _hold(network, case, control, _int64(-1))
        case = _int64(network.controls[control].taker)
        _hold(network, case, control, _int64(1))


@_compiled
def _take_free(network: Network, control: Record) -> None:
    """Take one of a control's subjects. After the last, it leaves its cell's free list and gets a price."""
    control.free -= 1
    if not control.free:
        cell = network.cells[control.cell]
        cell.free -= 1
        network.free[control.place] = network.free[cell.start + cell.free]
        network.controls[network.free[control.place].control].place = control.place
        _set_price(network.nodes, network.nodes[control.leaf], _int64(0))


@_compiled
def _hold(network: Network, case: int, number: int, change: int) -> None:
    """Change how many of a control's subjects a case holds."""
    control, holdings = network.controls[number], network.holdings
    at, stop = control.first_holding, control.first_holding + control.holdings
    while at < stop and holdings[at].case != case:
        at += 1
    if at == stop:
        holdings[at].case = case
        control.holdings += 1
    holdings[at].count += change
    network.cases[case].held += change
    if not holdings[at].count:
        holdings[at] = holdings[stop - 1]
        holdings[stop - 1].count = 0
        control.holdings -= 1
