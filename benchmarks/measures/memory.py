"""Peak memory of a replica, as PSS, so that pages shared between replicas count once."""

import math
from collections.abc import Iterator
from dataclasses import replace

import psutil

from benchmarks.jobs.base import Job
from benchmarks.jobs.peers import DdpJob
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.state import plain_copy
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row, at_most

WARM_UP_STEPS = 2
STEPS_PER_TURN = 4
MIB = 2**20


def measure(repeats: int) -> Iterator[Row]:
    """Peak memory of a replica, and a checkpoint's snapshot apart."""
    plan = Plan("mlp-10m", 32, 8, Turns(WARM_UP_STEPS, STEPS_PER_TURN, count=repeats + 1))
    # The first checkpoint falls early in an extra turn at the end.
    checkpointing = replace(plan, checkpoint_every=WARM_UP_STEPS + repeats * STEPS_PER_TURN + 1)
    # One job at a time and no warm start: any other process with torch loaded would take a share
    # of the replicas' pages.
    with ShoalJob(checkpointing, warm_start=False) as job:
        *turns, with_snapshot = [peaks_mib(job) for _ in range(repeats + 1)]
    with DdpJob(plan) as peer:
        ddp = [max(peaks_mib(peer).values()) for _ in range(repeats)]
    shoal = [max(peaks.values()) for peaks in turns]
    snapshot = [max(with_snapshot[pid] - peaks[pid] for pid in peaks) for peaks in turns]

    copies = math.log2(plan.micro_batches) + 2
    allowance = copies * plain_copy(plan.model).gradient_bytes / MIB
    allowed = [peak + allowance for peak in ddp]
    label = f"Peak PSS of a replica, 10M MLP, V = {plan.micro_batches}"
    yield Row(label, "MiB", shoal, f"DDP + {copies:g} gradient copies", allowed, at_most(1))
    yield Row(label, "MiB", shoal, "DDP", ddp)
    yield Row("Added to the leader by a checkpoint's snapshot", "MiB", snapshot)


def peaks_mib(job: Job) -> dict[int, float]:
    """Each replica's highest sample over one turn, by process id."""
    peaks = {step.pid: 0.0 for step in job.steps()}

    def sample() -> None:
        for pid, peak in peaks.items():
            peaks[pid] = max(peak, psutil.Process(pid).memory_full_info().pss / MIB)

    job.take_turn(watch=sample)
    return peaks
