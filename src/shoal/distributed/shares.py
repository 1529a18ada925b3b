"""Who computes which micro-batches. Any answer gives the same bits, so speed alone decides."""

import heapq
import itertools
import statistics
from collections import deque
from collections.abc import Sequence

from shoal.distributed import tree

_HISTORY = 5
_ENOUGH = 3
_WORTHWHILE = 0.87


def split(micro_batches: int, paces: tuple[float, ...]) -> list[range]:
    """A contiguous range per replica, chosen so that the last one finishes as early as it can.

    Each replica gets one micro-batch while they last, or a slow one could never show that it has
    recovered.
    """
    counts = [int(rank < micro_batches) for rank in range(len(paces))]
    finishes = [(2 * pace, rank) for rank, pace in enumerate(paces)]
    heapq.heapify(finishes)
    for _ in range(micro_batches - sum(counts)):
        rank = finishes[0][1]
        counts[rank] += 1
        heapq.heapreplace(finishes, ((counts[rank] + 1) * paces[rank], rank))
    stops = itertools.accumulate(counts)
    return [range(stop - count, stop) for count, stop in zip(counts, stops, strict=True)]


def arrange(shares: list[range], paces: tuple[float, ...], order: tuple[int, ...]) -> list[range]:
    """Shares that end no later, and cost a network less. They follow each other in that `order` of
    ranks, so that a host's add up to whole subtrees, and they cut the tree where that is cheap."""
    root = 0, shares[-1].stop
    longest = max(len(share) * pace for share, pace in zip(shares, paces, strict=True))
    counts = [len(shares[rank]) for rank in order]
    stops = list(itertools.accumulate(counts))
    if all(counts):
        most = [max(len(shares[rank]), int(longest / paces[rank])) for rank in order]
        stops = min(stops, _cheap_stops(root, most), key=lambda way: _count_nodes(root, way))
    by_rank = dict(zip(order, itertools.pairwise([0, *stops]), strict=True))
    return [range(*by_rank[rank]) for rank in range(len(shares))]


def _cheap_stops(root: tree.Node, most: list[int]) -> list[int]:
    """Each share in turn ends where it, and all that is left, make the fewest subtrees."""
    stops, room = [0], sum(most)
    for later, count in zip(reversed(range(len(most))), most, strict=True):
        start, room = stops[-1], room - count
        choices = range(min(start + count, root[1] - later), max(start, root[1] - room - 1), -1)
        stops.append(min(choices, key=lambda stop: _count_nodes(root, [stop, root[1]], start)))
    return stops[1:]


def _count_nodes(root: tree.Node, stops: list[int], start: int = 0) -> int:
    return sum(len(tree.cover(root, range(*ends))) for ends in itertools.pairwise([start, *stops]))


class Balancer:
    """Follows measured speeds, but only for a clear gain: a new split discards prefetched data."""

    def __init__(self, size: int) -> None:
        self._paces = (1.0,) * size
        self._history: list[deque[float]] = [deque(maxlen=_HISTORY) for _ in range(size)]

    def observe(self, micro_batches: int, paces: Sequence[float]) -> tuple[float, ...] | None:
        """Take seconds per micro-batch, 0 for an idle replica. Returns new paces to split by."""
        for history, pace in zip(self._history, paces, strict=True):
            if pace > 0:
                history.append(pace)
        if micro_batches <= len(paces) or min(map(len, self._history)) < _ENOUGH:
            return None
        measured = tuple(map(statistics.median, self._history))

        def duration(assumed: tuple[float, ...]) -> float:
            shares = split(micro_batches, assumed)
            return max(len(share) * pace for share, pace in zip(shares, measured, strict=True))

        if duration(measured) > _WORTHWHILE * duration(self._paces):
            return None
        self._paces = measured
        return measured
