"""Hosts whose links are as slow as the backward pass, as between machines with GPUs.

The model waits where a GPU would compute, so that a few cores can play several hosts.
"""

import signal
import time
from collections.abc import Iterator

from benchmarks import steplog
from benchmarks.hosts import Hosts, are_possible
from benchmarks.jobs.base import Job
from benchmarks.jobs.on_hosts import DdpOnHosts, ShoalOnHosts
from benchmarks.measures.interleave import take_turns
from benchmarks.plan import WAITING, Plan, Turns
from benchmarks.processes import BenchmarkError
from benchmarks.report import Row, at_least, at_most

SHAPES = ((2, 2), (4, 4), (2, 8), (4, 16), (3, 8))
"""Hosts, and V."""
CONSTANT, CHANGING = 10, 2
"""The state of the job that is joined, in gradients. The weights and their momentum change."""
SECONDS_PER_GRADIENT = 0.8


def throughput(repeats: int) -> Iterator[Row]:
    """Throughput on 2 to 4 hosts, where an all-reduce takes as long as a backward pass (root)."""
    for count, micro_batches in SHAPES:
        steps = 4 if micro_batches == count else 2
        plan = Plan("waiting", 2, micro_batches, Turns(warm_up=2, steps=steps, count=repeats))
        with make_hosts(count, rate_of_a_ring(count)) as hosts:
            shoal, ddp = take_turns([ShoalOnHosts(plan, hosts), DdpOnHosts(plan, hosts)], repeats)
        label = f"Slow link, {count} hosts, V = {micro_batches}"
        yield Row(label, "samples/s", shoal, "DDP", ddp, at_least(0.97))


def traffic(repeats: int) -> Iterator[Row]:
    """Bytes between two hosts of several replicas each (root)."""
    for per_host in (2, 3):
        turns = Turns(warm_up=2, steps=2, count=repeats)
        plan = Plan("waiting", 2, 4 * per_host, turns)
        with make_hosts(2, rate_of_a_ring(2 * per_host)) as hosts:

            def megabytes(job: Job, hosts: Hosts = hosts, steps: int = turns.steps) -> float:
                before = hosts.bytes_sent()
                job.take_turn()
                return (hosts.bytes_sent() - before) / steps / 1e6

            jobs = [ShoalOnHosts(plan, hosts, per_host), DdpOnHosts(plan, hosts, per_host)]
            shoal, ddp = take_turns(jobs, repeats, megabytes)
        label = f"Sent per step between 2 hosts of {per_host} replicas, V = {plan.micro_batches}"
        yield Row(label, "MB", shoal, "DDP", ddp, at_most(1))


def changes(repeats: int) -> Iterator[Row]:
    """The survivor's longest gap when a host joins over a slow link, and is killed (root)."""
    plan = Plan("waiting", 2, 2, constant_state=CONSTANT)
    joins, kills = [], []
    with (
        make_hosts(2, WAITING.gradient_bytes / SECONDS_PER_GRADIENT) as hosts,
        ShoalOnHosts(plan, hosts, spare=1) as job,
    ):
        alone = steplog.ordinary_step_ms(job.wait_for_steps(4))
        for repeat in range(repeats):
            asked = job.scale_out()
            job.wait_for_size(2, after=asked)
            together = steplog.ordinary_step_ms(steps := job.wait_for_steps(3))
            on_the_link = 1000 * CHANGING * SECONDS_PER_GRADIENT
            joins.append((_longest_gap(job, asked), together + 1.2 * on_the_link))

            time.sleep((repeat + 0.5) / repeats * together / 1000)  # Anywhere in a step.
            killed = job.signal_newest_worker(signal.SIGKILL)
            job.wait_for_size(1, after=killed)
            last = max(s.finished for s in job.timeline(steps[0].finished) if s.world_size == 2)
            kills.append((_longest_gap(job, killed), 1.1 * (1000 * (killed - last) + alone)))
    for change, pairs, bound in (
        ("a join", joins, "A step and 1.2 x the changing state"),
        ("a kill", kills, "1.1 x (the lost part and a step)"),
    ):
        gaps, bounds = zip(*pairs, strict=True)
        yield Row(f"Slow link, longest gap on {change}", "ms", gaps, bound, bounds, at_most(1))


def _longest_gap(job: Job, since: float) -> float:
    steps = job.timeline()
    return max(steplog.gaps_ms(steps[sum(step.finished <= since for step in steps) - 1 :]))


def rate_of_a_ring(size: int) -> float:
    return 2 * (size - 1) / size * WAITING.gradient_bytes / (WAITING.layers * WAITING.backward)


def make_hosts(count: int, bytes_per_second: float) -> Hosts:
    if not are_possible():
        raise BenchmarkError("it needs root, iproute2 and unshare, to make network namespaces")
    return Hosts(count, bytes_per_second)
