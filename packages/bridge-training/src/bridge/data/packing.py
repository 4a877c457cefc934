"""Deals a step's rows into packs and the packs to ranks.

No row is cut, dropped or moved to another step, and packs are not padded to a common length.
Every rank gets the same number of packs, because expert and pipeline parallelism communicate in each.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Sequence

type Pack = list[int]
"""Positions in the step's list of rows. Empty when a rank has nothing left to do."""


def _tightest(lengths: Sequence[int], longest_first: list[int], capacity: int) -> list[Pack]:
    """Best fit: each row goes where it leaves the least room."""
    packs: list[Pack] = []
    rooms: list[tuple[int, int]] = []
    for row in longest_first:
        fitting = bisect_left(rooms, (lengths[row], 0))
        if fitting == len(rooms):
            packs.append([])
            rooms.append((capacity, len(packs) - 1))
        room, pack = rooms.pop(fitting)
        packs[pack].append(row)
        insort(rooms, (room - lengths[row], pack))
    return packs


def _evenest(lengths: Sequence[int], longest_first: list[int], count: int, capacity: int) -> list[Pack] | None:
    """Each row goes to the emptiest of `count` packs. None if that overfills one."""
    packs: list[Pack] = [[] for _ in range(count)]
    loads = [(0, pack) for pack in range(count)]
    for row in longest_first:
        load, pack = loads[0]
        if load and load + lengths[row] > capacity:
            return None
        packs[pack].append(row)
        heapq.heapreplace(loads, (load + lengths[row], pack))
    return packs


def plan_packs(lengths: Sequence[int], capacity: int, ranks: int) -> list[list[Pack]]:
    """Each rank's packs. A row longer than `capacity` has a pack to itself, so 0 turns packing off."""
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    tight = _tightest(lengths, longest_first, capacity)
    count = math.ceil(len(tight) / ranks) * ranks
    packs = _evenest(lengths, longest_first, count, capacity)
    if packs is None:
        packs = tight + [[] for _ in range(count - len(tight))]
    packs.sort(key=lambda pack: -sum(lengths[row] for row in pack))

    # Dealt back and forth, so that no rank gets the fullest pack of every round.
    dealt: list[list[Pack]] = [[] for _ in range(ranks)]
    for place, pack in enumerate(packs):
        round_number, seat = divmod(place, ranks)
        rank = ranks - 1 - seat if round_number % 2 else seat
        dealt[rank].append(sorted(pack))
    return dealt
