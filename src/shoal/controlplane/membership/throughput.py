"""Samples per second, now and at each size that the job has had."""

from collections import deque

from shoal.common.control.messages import ProgressReport
from shoal.common.units import plural

_WINDOW = 10.0
_ENOUGH_SECONDS = 3.0
_ENOUGH_STEPS = 5
_NOISE = 0.95


class Throughput:
    def __init__(self) -> None:
        self.by_size: dict[int, float] = {}
        self.current: float | None = None
        self.gives_advice = True
        self._size = 0
        self._since_step = 0
        self._first: ProgressReport | None = None
        self._recent: deque[ProgressReport] = deque()
        self._warned: set[int] = set()

    def restart(self, size: int, step: int) -> None:
        self._size, self._since_step = size, step
        self._first = self.current = None
        self._recent.clear()

    def observe(self, progress: ProgressReport) -> str | None:
        """Take a reading of the leader's. Returns a warning, once per size that does not pay."""
        # A group's first step holds the pause and the newcomers' warming up.
        if progress.step <= self._since_step or (self._recent and not self._is_news(progress)):
            return None
        self._first = self._first or progress
        self._recent.append(progress)
        while len(self._recent) > 2 and progress.clock - self._recent[1].clock > _WINDOW:
            self._recent.popleft()
        if progress is self._first:
            return None
        self.current = _rate(self._recent[0], progress)
        seconds, steps = progress.clock - self._first.clock, progress.step - self._first.step
        if seconds < _ENOUGH_SECONDS or steps < _ENOUGH_STEPS:
            return None
        rate = self.by_size[self._size] = _rate(self._first, progress)
        smaller = [(other, size) for size, other in self.by_size.items() if size < self._size]
        best_rate, best_size = max(smaller, default=(0.0, 0))
        if rate >= best_rate * _NOISE or self._size in self._warned or not self.gives_advice:
            return None
        self._warned.add(self._size)
        return (
            f"{self._size} replicas are slower than {best_size} ({rate:.0f} against "
            f"{best_rate:.0f} samples/s); consider scaling in"
        )

    def _is_news(self, progress: ProgressReport) -> bool:
        return progress.clock > self._recent[-1].clock and progress.step > self._recent[-1].step


def useless_size_warning(size: int, micro_batches: int) -> str | None:
    """A step lasts as long as its largest share, so a size pays only if it shrinks that."""
    largest = -(-micro_batches // size)
    enough = -(-micro_batches // largest) if largest else size
    if enough == size:
        return None
    return (
        f"{size} replicas are no faster than {enough}: a step has "
        f"{plural(micro_batches, 'micro-batch')}, so one replica still computes {largest}"
    )


def _rate(start: ProgressReport, end: ProgressReport) -> float:
    return (end.samples - start.samples) / (end.clock - start.clock)
