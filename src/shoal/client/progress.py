"""Telling the user how a job is doing, in a few words."""

import sys

from shoal.common.job.status import JobStatus
from shoal.common.units import format_rate, plural


def say(text: str) -> None:
    print(f"shoal: {text}", file=sys.stderr, flush=True)


def describe_progress(status: JobStatus) -> str:
    if not status.world_size:
        return status.message or "starting"
    parts = [f"step {format_step(status)}", plural(status.world_size, "replica")]
    if status.loss is not None:
        parts.append(f"loss {status.loss:.4g}")
    if status.samples_per_second:
        parts.append(f"{format_rate(status.samples_per_second)} samples/s")
    return ", ".join(filter(None, [*parts, status.message]))


def format_step(status: JobStatus) -> str:
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
