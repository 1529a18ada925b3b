"""Taking samples from several contenders in turn."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from benchmarks.jobs.base import Job

T = TypeVar("T")


def interleave(trials: Sequence[Callable[[], T]], repeats: int) -> list[list[T]]:
    """Return each trial's samples. The order rotates, so that none always follows another."""
    samples: list[list[T]] = [[] for _ in trials]
    for repeat in range(repeats):
        for place in range(len(trials)):
            index = (repeat + place) % len(trials)
            samples[index].append(trials[index]())
    return samples


def take_turns(
    jobs: Sequence[Job], repeats: int, sample: Callable[[Job], float] = Job.take_turn
) -> list[list[float]]:
    """Launch each job once and sample its turns, while the other jobs wait at their gates."""
    with ExitStack() as running:
        return interleave([partial(sample, running.enter_context(job)) for job in jobs], repeats)


def milliseconds(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return 1000 * (time.monotonic() - started)
