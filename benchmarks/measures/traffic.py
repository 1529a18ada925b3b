"""Bytes sent per step over gloo, at sizes that split the micro-batches unevenly.

They are read from the loopback interface's counter, so other local traffic adds to them.
"""

from collections.abc import Iterator

import psutil

from benchmarks.jobs.base import Job
from benchmarks.jobs.peers import DdpJob
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.interleave import take_turns
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row

WORLD_SIZES = (3, 5, 6)
MICRO_BATCHES = (8, 30)
STEPS_PER_TURN = 3


def measure(repeats: int) -> Iterator[Row]:
    """Bytes sent per step by 3, 5 and 6 replicas."""
    turns = Turns(warm_up=2, steps=STEPS_PER_TURN, count=repeats)
    plans = [Plan("mlp-1m", 4, micro_batches, turns) for micro_batches in MICRO_BATCHES]
    for world_size in WORLD_SIZES:
        # DDP sends the same whatever V is, so one job serves for both.
        ddp_job = DdpJob(plans[0], world_size)
        shoal_jobs = [ShoalJob(plan, world_size, gloo=True) for plan in plans]
        ddp, *shoal = take_turns([ddp_job, *shoal_jobs], repeats, _megabytes_per_step)
        for plan, samples in zip(plans, shoal, strict=True):
            label = f"Sent per step by {world_size} replicas, 1M MLP, V = {plan.micro_batches}"
            yield Row(label, "MB", samples, "DDP", ddp)


def _megabytes_per_step(job: Job) -> float:
    before = _loopback_bytes()
    job.take_turn()
    return (_loopback_bytes() - before) / STEPS_PER_TURN / 1e6


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent
