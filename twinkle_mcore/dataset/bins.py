"""Choose which samples share a packed row."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence

from twinkle_kernels.binning import pack_bins

_PAIRS_TRIED = 64


def fill_bins(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices by bin, in the order of their first samples. No length may be over `capacity`.

    Best-fit decreasing is near the optimum when some samples are tiny. When none is, it leaves up to a sample's room
    in every bin, and looking for exact fits does better.
    """
    bins = pack_bins(lengths, capacity)
    if (len(bins) - 1) * capacity >= sum(lengths) * 1.001:
        bins = min(bins, _with_exact_fits(lengths, capacity), key=len)
    return sorted(map(sorted, bins))


def _with_exact_fits(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    waiting: dict[int, deque[int]] = {}
    for index, length in enumerate(lengths):
        waiting.setdefault(length, deque()).append(index)
    sizes = sorted(waiting)

    def next_size(room: int) -> int:
        """What fills the room alone or with one more; else the longest that leaves room for another."""
        if room in waiting:
            return room
        if room <= 2 * sizes[-1]:
            middle = bisect_left(sizes, (room + 1) // 2)
            for size in sizes[middle : middle + _PAIRS_TRIED]:
                if len(waiting.get(room - size, ())) > (2 * size == room):
                    return size
        typical = sizes[len(sizes) // 4]
        return sizes[(bisect_right(sizes, room - 2 * typical) or bisect_right(sizes, room)) - 1]

    bins: list[list[int]] = []
    room = 0
    while sizes:
        if room < sizes[0] or not bins:
            bins.append([])
            room, size = capacity, sizes[-1]
        else:
            size = next_size(room)
        bins[-1].append(waiting[size].popleft())
        room -= size
        if not waiting[size]:
            del waiting[size], sizes[bisect_left(sizes, size)]
    return bins
