"""Changing a job between one worker and two, and timing what the survivor sees."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.jobs.base import ElasticJob
from benchmarks.steplog import gaps_ms

# A change's cost can come late, as with buffers that are first touched a step or two on.
SETTLING_STEPS = 3


@dataclass(frozen=True)
class Arrival:
    gap_ms: float
    first_step_seconds: float


def add_worker(job: ElasticJob) -> Arrival:
    asked = job.scale_out()
    first_step = job.wait_for_size(2, after=asked)
    return Arrival(_longest_gap_ms(job, asked), first_step.finished - asked)


def remove_worker(job: ElasticJob, remove: Callable[[], float]) -> float:
    """Return the longest gap between steps, in milliseconds."""
    known_pids = {step.pid for step in job.steps()}
    asked = remove()

    def has_regrouped() -> bool:
        # A replacement may arrive before the survivor has taken a step alone.
        return any(
            step.world_size == 1 or step.pid not in known_pids
            for step in job.steps()
            if step.finished > asked
        )

    job.wait_until(has_regrouped, "a step without the removed worker")
    return _longest_gap_ms(job, asked)


def _longest_gap_ms(job: ElasticJob, asked: float) -> float:
    job.wait_for_steps(SETTLING_STEPS)
    timeline = job.timeline()
    last_before = sum(step.finished <= asked for step in timeline) - 1
    return max(gaps_ms(timeline[last_before:]))
