"""Which size a job should have: what it is doing and the time go in, and `search.wanted` follows.

The job measures the size that it keeps, tries another, and moves there if that is clearly better.
It compares sizes by their *elasticity*: the growth in samples per second over the growth in
workers, both as logarithms. That is 1 for perfect scaling, and 0 where more workers bring nothing.
Growing takes a higher one than staying does, so no series of moves can lead back to its start.
"""

import math
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from shoal.common.control.messages import ProgressReport
from shoal.common.job.term import Rate, SizeSearch
from shoal.common.units import format_rate, plural
from shoal.controlplane.autoscaling.meter import Meter
from shoal.controlplane.autoscaling.sizes import Sizes

TO_GROW, TO_STAY = 0.2, 0.1
"""Elasticities. Twice the workers must bring 15% to be taken, and 7% to be kept."""
_NEARLY_PERFECT = 0.8
_SURE, _SURE_AT_A_GLANCE = 2.0, 5.0
"""Standard errors, at the end of a trial and before it."""
_CHANGE = math.log(1.15)

_FIRST_RETRY, _LAST_RETRY = 300.0, 7200.0
_RETRY_SMALLER = 6 * 3600.0
"""It is rare, since a worker that is given back may be hard to get again."""
_HEED_A_CHANGE = 0.2
"""Of the time to the next retry, so that a speed that never settles causes few searches."""
_WAIT_FOR_WORKERS, _WAIT_FOR_ROOM = 300.0, 20.0


@dataclass(frozen=True)
class View:
    """A job whose group is training."""

    sizes: Sizes
    workers: int
    generation: int
    progress: ProgressReport
    """Its leader's, after a step of that generation."""
    awaits_workers: bool = False
    """Some are starting, or in a queue."""


class Autoscaler:
    def __init__(self, search: SizeSearch, now: float) -> None:
        self.search = search
        self._meter, self._measured = Meter(), (0, 0)
        self._latest: Rate | None = None
        """Of the kept size, if a trial has been long in coming."""
        self._now = self._searched_at = self._forgot_at = now
        self._standing, self._standing_since = (0, 0), now
        self._is_held_up = False
        self._events: list[str] = []

    def observe(self, view: View, now: float) -> list[str]:
        """Returns what there is to say."""
        if (size := view.sizes.at_most(self.search.wanted)) != self.search.wanted:
            self._events.append(f"going to {plural(size, 'worker')}: {_limit(view.sizes, size)}")
            self.search, self._latest = SizeSearch(size), None
        search, self._now = self.search, now
        if (measured := (view.generation, view.sizes.micro_batches)) != self._measured:
            self._meter, self._measured = Meter(), measured
        self._meter.observe(view.progress)
        if (standing := (view.workers, search.wanted)) != self._standing:
            self._standing, self._standing_since, self._is_held_up = standing, now, False
        if view.workers < search.wanted:
            self._wait(view)
        elif view.workers == search.trial:
            self._assess_trial(view.sizes)
        elif view.workers == search.wanted:
            self._review(view.sizes)
        events, self._events = self._events, []
        return events

    def _review(self, sizes: Sizes) -> None:
        """At the kept size."""
        rate, search = self._meter.rate, self.search
        if not (rate and self._meter.is_final) or self._notices_a_change(rate):
            return
        if search.rate is None:
            self._update(rate=rate)
            self._try_next(sizes)
            return
        if self._now - self._forgot_at >= _RETRY_SMALLER:
            self._forget()
        elif self._now - self._searched_at >= self._patience:
            self._update(tried=frozenset(size for size in search.tried if size < search.size))
        if self._untried(sizes):
            self._update(rate=rate, retries=search.retries + 1)
            self._try_next(sizes)

    def _assess_trial(self, sizes: Sizes) -> None:
        search, rate = self.search, self._meter.rate
        size, trial, before = search.size, search.trial, self._latest or search.rate
        if before is None:  # The size that it stood in for was never measured.
            self._update(size=trial, trial=0)
            return
        if rate is None:
            return
        gain, growth = math.log(rate.value / before.value), math.log(trial / size)
        margin = gain - (TO_GROW if trial > size else TO_STAY) * growth
        error = math.hypot(rate.error, before.error)
        # The size that wins is what the next trial is held against, so it is measured in full.
        if not (self._meter.is_final or margin < -_SURE_AT_A_GLANCE * error):
            return
        result = f"{_describe(trial, rate)}, against {_describe(size, before)}"
        self._latest = None
        if margin <= _SURE * error:
            why = "more do not pay" if trial > size else "fewer are too slow"
            self._events.append(f"{result}: {'noise could explain that' if margin > 0 else why}")
            self._update(tried=search.tried | {trial}, rate=before)
            self._try_next(sizes)
            return
        self._events.append(f"{result}: {'keeping more' if trial > size else 'fewer will do'}")
        scales_well = trial > size and gain >= _NEARLY_PERFECT * growth
        floor = trial - 1 if scales_well else size if trial > size else search.floor
        self._update(size=trial, rate=rate, tried=search.tried | {size}, floor=floor, retries=0)
        self._try_next(sizes, scales_well=scales_well)

    def _wait(self, view: View) -> None:
        """With fewer workers than the job wants. It keeps its place in a queue or in the pool."""
        search, workers, rate = self.search, view.workers, self._meter.rate
        patience = _WAIT_FOR_WORKERS if view.awaits_workers else _WAIT_FOR_ROOM
        if self._now - self._standing_since < patience:
            return
        if (useful := view.sizes.at_most(workers)) > search.size:
            self._events.append(f"only {workers} of {search.trial} workers have come")
            self._update(trial=useful, tried=search.tried | {search.trial})
        elif workers < search.size and not view.awaits_workers:
            has_lost = workers in search.tried or workers <= search.floor
            tried = frozenset(size for size in search.tried if size < workers)
            floor = workers - 1 if has_lost else search.floor
            self._update(size=workers, trial=search.wanted, rate=None, tried=tried, floor=floor)
            self._latest = None
        elif workers == search.size and rate and self._meter.is_final:
            if not self._is_held_up:
                self._is_held_up = True
                where = plural(workers, "worker")
                self._events.append(f"staying on {where} until there is room for {search.trial}")
            if self._notices_a_change(rate):
                return
            self._latest = rate
            self._update(rate=search.rate or rate)
            if smaller := [size for size in self._untried(view.sizes) if size < workers]:
                self._try(smaller[0])

    def _notices_a_change(self, rate: Rate) -> bool:
        before = self.search.rate
        if before is None or self._now - self._searched_at < _HEED_A_CHANGE * self._patience:
            return False
        error = math.hypot(rate.error, before.error)
        if abs(math.log(rate.value / before.value)) < _CHANGE + _SURE * error:
            return False
        now = _describe(self.search.size, rate)
        self._events.append(f"conditions have changed: {now}, from {format_rate(before.value)}")
        self._forget()
        self._update(rate=None, retries=self.search.retries + 1)
        self._meter, self._latest, self._searched_at = Meter(), None, self._now
        return True

    def _try_next(self, sizes: Sizes, *, scales_well: bool = False) -> None:
        """A job that scales well takes the longer stride first."""
        search, untried = self.search, self._untried(sizes)
        self._searched_at = self._now
        if untried:
            self._try(max(untried) if scales_well else untried[0])
            return
        self._update(trial=0)
        is_largest = search.size == sizes.useful[-1]
        why = _limit(sizes, search.size) if is_largest else "no other size that was tried is better"
        self._events.append(f"settled on {plural(search.size, 'worker')}: {why}")

    def _try(self, size: int) -> None:
        self._update(trial=size)
        self._events.append(f"trying {plural(size, 'worker')}")

    def _untried(self, sizes: Sizes) -> list[int]:
        search = self.search
        others = sizes.above(search.size) + sizes.below(search.size)
        return [size for size in others if size > search.floor and size not in search.tried]

    def _forget(self) -> None:
        self._update(tried=frozenset(), floor=0)
        self._forgot_at = self._now

    def _update(self, **changes: Any) -> None:
        self.search = replace(self.search, **changes)

    @property
    def _patience(self) -> float:
        return min(_FIRST_RETRY * 2.0 ** min(self.search.retries, 16), _LAST_RETRY)


def _limit(sizes: Sizes, size: int) -> str:
    if size >= sizes.most:
        return "that is all that its bounds and the room allow"
    last = next((other - 1 for other in sizes.useful if other > size), sizes.most)
    return f"no size up to {last} shortens a step of {plural(sizes.micro_batches, 'micro-batch')}"


def _describe(size: int, rate: Rate) -> str:
    return f"{format_rate(rate.value)} samples/s on {plural(size, 'worker')}"
