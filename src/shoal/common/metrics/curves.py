"""A job's metrics as curves to plot, whose size does not depend on the job's length."""

import contextlib
import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from shoal.common.job.lines import Follower

MOST_POINTS = 600
MOST_NAMES = 1000

_decode = msgspec.json.Decoder(dict).decode


class Point(Struct, array_like=True):
    """Of a stretch of steps. The extremes are kept, so that no spike is averaged away."""

    step: float
    mean: float | None
    least: float | None
    most: float | None
    non_finite_step: int | None
    """The first whose value was NaN or infinite, which JSON writes as null."""


class _Stretch(Struct, gc=False):
    first: int
    last: int
    count: int = 0
    total: float = 0.0
    least: float = float("inf")
    most: float = -float("inf")
    non_finite_step: int | None = None

    def absorb(self, later: "_Stretch") -> None:
        self.last = later.last
        self.count, self.total = self.count + later.count, self.total + later.total
        self.least, self.most = min(self.least, later.least), max(self.most, later.most)
        if self.non_finite_step is None:
            self.non_finite_step = later.non_finite_step

    def point(self) -> Point:
        step = (self.first + self.last) / 2
        if not self.count:
            return Point(step, None, None, None, self.non_finite_step)
        return Point(step, self.total / self.count, self.least, self.most, self.non_finite_step)


class Curve:
    """When it has too many stretches, it makes them twice as long."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._length = 1
        self._end = -1
        """The first step that the last stretch does not take."""
        self.latest: float | None = None

    def add(self, step: int, value: float | None) -> None:
        if step >= self._end:
            self._stretches.append(_Stretch(step, step))
            while len(self._stretches) > MOST_POINTS:
                self._coarsen()
            self._end = (step // self._length + 1) * self._length
        stretch = self._stretches[-1]
        stretch.last, self.latest = step, value
        if value is not None:
            stretch.count += 1
            stretch.total += value
            if value < stretch.least:
                stretch.least = value
            if value > stretch.most:
                stretch.most = value
        elif stretch.non_finite_step is None:
            stretch.non_finite_step = step

    def points(self) -> list[Point]:
        return [stretch.point() for stretch in self._stretches]

    def _coarsen(self) -> None:
        self._length *= 2
        merged: dict[int, _Stretch] = {}
        for stretch in self._stretches:
            if (
                earlier := merged.setdefault(stretch.first // self._length, stretch)
            ) is not stretch:
                earlier.absorb(stretch)
        self._stretches = list(merged.values())


class Curves:
    """Reads each line of metrics.jsonl once, unless the job goes back to an earlier step."""

    def __init__(self, lines: Follower) -> None:
        self.by_name: dict[str, Curve] = {}
        self._lines, self._last = lines, b""

    def catch_up(self, seconds: float) -> bool:
        """Returns False if the time was too short, and the next call has more to read."""
        deadline = time.monotonic() + seconds
        for line in self._new_lines():
            self._last = line
            with contextlib.suppress(msgspec.DecodeError, OverflowError):
                self._take(_decode(line))
            if time.monotonic() > deadline:
                return False
        return True

    def _new_lines(self) -> Iterator[bytes]:
        """A file that was cut back may have grown again since, so the last line is read twice."""
        if end := self._lines.offset:
            self._lines.offset -= len(self._last) + 1
            lines = self._lines.read()
            try:
                is_whole = next(lines, None) == self._last and self._lines.offset == end
            finally:
                self._lines.offset = end
            if is_whole:
                return lines
            self.by_name, self._lines.offset = {}, 0
        return self._lines.read()

    def _take(self, values: dict[str, object]) -> None:
        if not isinstance(step := values.pop("step", None), int):
            return
        for name, value in values.items():
            if value is None or isinstance(value, (float, int)):
                if name not in self.by_name and len(self.by_name) < MOST_NAMES:
                    self.by_name[name] = Curve()
                if curve := self.by_name.get(name):
                    curve.add(step, None if value is None else float(value))
