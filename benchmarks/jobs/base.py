"""A running training job as the measures see it, whoever runs it."""

import signal
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from benchmarks import gates, steplog
from benchmarks.plan import Plan
from benchmarks.processes import TIMEOUT_SECONDS, BenchmarkError
from benchmarks.steplog import Step

POLL_SECONDS = 0.02
# Asking after a job's health costs CPU, so only a job that has gone quiet is asked.
QUIET_SECONDS = 10


class Job(ABC):
    """Entering starts the job and waits for all its workers; leaving ends it and removes its files.

    Worker 0 is never removed, so its steps are the job's timeline.
    """

    def __init__(self, plan: Plan, workers: int = 2) -> None:
        self.plan = plan
        self.workers = workers

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    @abstractmethod
    def _has_failed(self) -> bool: ...

    @abstractmethod
    def _recent_output(self) -> str: ...

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            self.plan.save(self.folder)
            self._log = steplog.Reader(self.folder)
            turns = self.plan.turns
            # The last gate never opens: the job waits there to be stopped.
            self._gates = [
                cleanup.enter_context(gates.close(self.folder, turn))
                for turn in range(turns.count + 1 if turns else 0)
            ]
            self._turns_taken = 0
            cleanup.callback(self._stop)
            self._start()
            if turns:
                self._wait_for_all_to_finish(turns.warm_up - 1)
            else:
                self.wait_for_size(self.workers, after=0)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def steps(self) -> list[Step]:
        """Every replica's finished steps."""
        return self._log.read()

    def timeline(self, after: float = 0) -> list[Step]:
        return [step for step in self.steps() if step.worker == 0 and step.finished > after]

    def take_turn(self, watch: Callable[[], None] = lambda: None) -> float:
        """Run one turn, calling `watch` all through it, and return its samples per second."""
        turns = self.plan.turns
        assert turns is not None
        first = turns.warm_up + self._turns_taken * turns.steps
        last = first + turns.steps - 1
        self._gates[self._turns_taken].close()
        self._turns_taken += 1
        ended = self._wait_for_all_to_finish(last, watch)
        # The first step wakes up to cold caches, so the clock starts at its end.
        began = self._wait_for_all_to_finish(first)
        return (last - first) * self.plan.global_batch_size / (ended - began)

    def wait_for_steps(self, count: int) -> list[Step]:
        """Return the next `count` steps of the timeline."""
        done = len(self.timeline())
        self.wait_until(lambda: len(self.timeline()) >= done + count, f"{count} more steps")
        return self.timeline()[done : done + count]

    def wait_for_size(self, world_size: int, after: float) -> Step:
        """Return the first step that `world_size` replicas finish after the given time."""

        def matches() -> list[Step]:
            return [step for step in self.timeline(after) if step.world_size == world_size]

        self.wait_until(matches, f"a step on {world_size} replicas")
        return matches()[0]

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        checked = time.monotonic()
        while not condition():
            now = time.monotonic()
            if now > deadline:
                raise self._error(f"timed out before {what}")
            steps = self.steps()
            if now - max(checked, steps[-1].finished if steps else 0) > QUIET_SECONDS:
                checked = now
                if self._has_failed():
                    raise self._error(f"ended before {what}")
            time.sleep(POLL_SECONDS)

    def _wait_for_all_to_finish(
        self, number: int, watch: Callable[[], None] = lambda: None
    ) -> float:
        """Return when the slowest replica finished step `number`."""

        def times() -> list[float]:
            watch()
            return [step.finished for step in self.steps() if step.number == number]

        self.wait_until(lambda: len(times()) >= self.workers, f"step {number}")
        return max(times())

    def _error(self, problem: str) -> BenchmarkError:
        return BenchmarkError(f"{type(self).__name__} {problem}:\n{self._recent_output()}")


class ElasticJob(Job):
    """A job that can be resized. Each change returns the time at which it was asked for."""

    @abstractmethod
    def scale_out(self) -> float: ...

    @abstractmethod
    def signal_newest_worker(self, signum: signal.Signals) -> float: ...
