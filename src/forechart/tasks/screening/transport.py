"""Exact optimal matching between groups of interchangeable subjects, by successive shortest paths.

A solver that is handed every pair would need hundreds of millions once each case has its own index
date. This one works out a pair's distance when it looks at it, and most paths end at the first free control.
"""

import heapq
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_FAR = 2**62
_CASE, _CONTROL, _AMOUNT, _NEXT = range(4)


class Groups(NamedTuple):
    size: Integers
    profile: Integers  # a row or column of the table of distances
    date: Integers  # a control is eligible if its date is before the case's


@numba.njit(cache=True)
def transport(
    cases: Groups, controls: Groups, bands: Integers, distances: Integers, per_case: int, starts: NDArray[np.float64]
) -> Integers:
    """Fill as many places as possible, then as evenly as possible, then at the least total distance.

    `bands` has each case group's first and stop among the control groups. `starts` has a random number for
    each place, which breaks its ties. Returns rows of case group, control group and amount.
    """
    # An empty place costs more than any rearrangement could save, and each further one of a case that much more.
    penalty = (distances.max() + 1) * (len(cases.size) + 1)
    spare, empty = controls.size.copy(), np.zeros(len(cases.size), np.int64)
    case_price, control_price = np.zeros(len(cases.size), np.int64), np.zeros(len(spare), np.int64)
    case_reach, control_reach = np.full(len(cases.size), _FAR), np.full(len(spare), _FAR)
    came_by, came_from = np.zeros(len(cases.size), np.int64), np.zeros(len(spare), np.int64)
    # What each control group gives to whom, as linked lists.
    links, first_link, link_count = np.zeros((1024, 4), np.int64), np.full(len(spare), -1), 0

    for place, source in enumerate(np.repeat(np.arange(len(cases.size)), cases.size * per_case)):
        best, last_case, last_control = np.int64(_FAR), source, np.int64(-1)
        case_reach[source] = 0
        queue, reached_cases, reached_controls = [(np.int64(0), source)], [source], [np.int64(0)][:0]
        while queue and queue[0][0] < best:
            reach, case = heapq.heappop(queue)
            if reach > case_reach[case]:
                continue
            base = reach + case_price[case]
            left_empty = base + penalty * (1 + empty[case] // cases.size[case])
            if left_empty < best:
                best, last_case, last_control = left_empty, case, np.int64(-1)
            first, count = bands[case, 0], bands[case, 1] - bands[case, 0]
            turn = int(starts[place] * count)
            for step in range(turn, turn + count):
                if best == reach:
                    break
                control = first + step - count * (step >= count)
                length = base + distances[cases.profile[case], controls.profile[control]] - control_price[control]
                if controls.date[control] >= cases.date[case] or length >= min(best, control_reach[control]):
                    continue
                if control_reach[control] == _FAR:
                    reached_controls.append(control)
                control_reach[control], came_from[control] = length, case
                if spare[control]:
                    best, last_case, last_control = length, case, control
                    continue
                link = first_link[control]
                while link >= 0:  # those who hold this control could give it up
                    holder = links[link, _CASE]
                    if links[link, _AMOUNT] and length < case_reach[holder]:
                        if case_reach[holder] == _FAR:
                            reached_cases.append(holder)
                        case_reach[holder], came_by[holder] = length, link
                        heapq.heappush(queue, (length, holder))
                    link = links[link, _NEXT]

        # The prices keep every step's length from being negative, which is what makes the result optimal.
        for case in reached_cases:
            case_price[case] += min(0, case_reach[case] - best)
            case_reach[case] = _FAR
        for control in reached_controls:
            control_price[control] += min(0, control_reach[control] - best)
            control_reach[control] = _FAR

        case, control = last_case, last_control
        if control < 0:
            empty[case] += 1
        else:
            spare[control] -= 1
        while True:
            if control >= 0:
                link = first_link[control]
                while link >= 0 and links[link, _CASE] != case:
                    link = links[link, _NEXT]
                if link < 0:
                    if link_count == len(links):
                        links = np.concatenate((links, np.zeros_like(links)))
                    link, link_count = link_count, link_count + 1
                    links[link, _CASE], links[link, _CONTROL], links[link, _NEXT] = case, control, first_link[control]
                    first_link[control] = link
                links[link, _AMOUNT] += 1
            if case == source:
                break
            links[came_by[case], _AMOUNT] -= 1
            control = links[came_by[case], _CONTROL]
            case = came_from[control]
    return links[:link_count, :_NEXT]
