"""Throughput while workers keep dying."""

import signal
import time
from collections.abc import Iterator

from benchmarks.jobs.base import Job
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.interleave import interleave
from benchmarks.measures.resize import PLAN, WARM_UP_STEPS
from benchmarks.report import Row, at_least
from benchmarks.steplog import steps_per_second

KILL_PERIOD_SECONDS = 10
UNDISTURBED_SECONDS = 3


def measure(repeats: int) -> Iterator[Row]:
    """Throughput with one worker killed and replaced every 10 s."""
    with ShoalJob(PLAN) as job:

        def undisturbed() -> float:
            _wait_until_whole(job)
            return _samples_per_second(job, time.monotonic(), UNDISTURBED_SECONDS)

        def one_period() -> float:
            _wait_until_whole(job)
            killed = job.signal_newest_worker(signal.SIGKILL)
            return _samples_per_second(job, killed, KILL_PERIOD_SECONDS)

        calm, disturbed = interleave([undisturbed, one_period], repeats)
    label = f"One worker killed and replaced every {KILL_PERIOD_SECONDS} s"
    yield Row(label, "samples/s", disturbed, "undisturbed", calm, at_least(0.9))


def _wait_until_whole(job: Job) -> None:
    job.wait_for_size(job.workers, after=time.monotonic())
    job.wait_for_steps(WARM_UP_STEPS)


def _samples_per_second(job: Job, start: float, seconds: float) -> float:
    """Over the whole steps that cover the period, so that a stall at either end counts."""
    end = start + seconds
    job.wait_until(lambda: job.timeline(after=end), f"{seconds} s of steps")
    timeline = job.timeline()
    first = sum(step.finished <= start for step in timeline) - 1
    last = sum(step.finished <= end for step in timeline)
    return steps_per_second(timeline[first : last + 1]) * job.plan.global_batch_size
