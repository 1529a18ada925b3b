"""One group's samples per second, and how far noise may have moved that figure."""

import math
import statistics
from collections import deque

from shoal.common.control.messages import ProgressReport
from shoal.common.job.term import Rate

_SHORTEST_READING = 0.5
_FEWEST, _MOST = 6, 60
_LONGEST_WINDOW = 600.0
_PRECISE = 0.015
_LEAST_ERROR = 0.005
_ERROR_PER_DEVIATION = 1.86
"""The standard error of a median of n normal values is this times their median deviation, over
the root of n."""


class Meter:
    """It takes the median, which a checkpoint, an evaluation or a slow first step does not move."""

    def __init__(self) -> None:
        self.rate: Rate | None = None
        self.is_final = False
        """The rate is precise, or measuring for longer would not be worth it."""
        self._last: ProgressReport | None = None
        self._readings: deque[tuple[float, float]] = deque(maxlen=_MOST)
        """When each began, and the logarithm of its rate."""

    def observe(self, report: ProgressReport) -> None:
        """Of the leader, whose own clock says when it finished a step."""
        last = self._last = self._last or report
        seconds, samples = report.clock - last.clock, report.samples - last.samples
        if seconds < _SHORTEST_READING or samples <= 0:
            return
        self._last, readings = report, self._readings
        readings.append((last.clock, math.log(samples / seconds)))
        while len(readings) > _FEWEST and report.clock - readings[1][0] > _LONGEST_WINDOW:
            readings.popleft()
        if len(readings) < _FEWEST:
            return
        middle = statistics.median(value for _, value in readings)
        deviation = statistics.median(abs(value - middle) for _, value in readings)
        # A few readings often agree by chance, so their error is taken to be larger.
        error = _ERROR_PER_DEVIATION * deviation / math.sqrt(len(readings) - _FEWEST + 1)
        self.rate = Rate(math.exp(middle), max(error, _LEAST_ERROR))
        is_full = len(readings) == _MOST or report.clock - readings[0][0] > _LONGEST_WINDOW
        self.is_final = error <= _PRECISE or is_full
