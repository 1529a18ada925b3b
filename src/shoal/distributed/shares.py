"""Who computes which micro-batches. Any answer gives the same bits, so speed alone decides."""

import heapq
import itertools
import statistics
from collections import deque
from collections.abc import Sequence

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
