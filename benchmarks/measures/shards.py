"""Two replicas of two shards each, beside stock FSDP2 with the same layout."""

from collections.abc import Iterator

from benchmarks.jobs.peers import DdpJob, TunedDdpJob
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.interleave import take_turns
from benchmarks.measures.memory import peaks_mib
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row, at_least, at_most

PROCESSES = 4
LABEL = "42M transformer, 2 replicas of 2 shards"


class FsdpJob(DdpJob):
    _program = "with_fsdp"


class TunedFsdpJob(TunedDdpJob):
    _program = "with_fsdp"


def speed(repeats: int) -> Iterator[Row]:
    """Throughput of sharded replicas, beside FSDP2's hybrid sharding."""
    plan = Plan("transformer", 2, PROCESSES, Turns(2, 3, count=repeats), shards=2)
    jobs = [kind(plan, PROCESSES) for kind in (ShoalJob, FsdpJob, TunedFsdpJob)]
    ours, stock, tuned = take_turns(jobs, repeats)
    yield Row(LABEL, "samples/s", ours, "FSDP2", stock, at_least(0.95))
    yield Row(LABEL, "samples/s", ours, "FSDP2, malloc tuned", tuned)


def memory(repeats: int) -> Iterator[Row]:
    """Their peak memory, with one micro-batch to a process and with four."""
    for each, target in ((1, at_most(1.15)), (4, None)):
        plan = Plan("transformer", 2, each * PROCESSES, Turns(1, 2, count=repeats), shards=2)
        peaks = []
        for job in (ShoalJob(plan, PROCESSES, warm_start=False), FsdpJob(plan, PROCESSES)):
            with job:  # One at a time, or they would share their libraries' pages.
                peaks.append([max(peaks_mib(job).values()) for _ in range(repeats)])
        row = f"Peak PSS of a process, {LABEL}, {each} micro-batches each"
        yield Row(row, "MiB", peaks[0], "FSDP2", peaks[1], target)
