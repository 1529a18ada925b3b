"""The cost model's predictions, and how near they come on hosts that this machine can play."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from benchmarks.jobs.on_hosts import ShoalOnHosts
from benchmarks.measures import slow_link
from benchmarks.plan import WAITING, Plan, Turns
from benchmarks.report import Row

SIZES = (64, 256, 1024)
CHECKED = ((2, 2, 8, False), (3, 1, 8, False), (3, 1, 8, True), (4, 1, 4, True))
"""Hosts, the replicas of each, V, and whether the exchange overlaps."""
_MEMBERS, _PARAMETERS = 256, 300


def clusters(repeats: int) -> Iterator[Row]:
    """Predicted steps of a 1B-parameter model on 64 to 1,024 GPUs, in hosts of 8."""
    model = _model()
    members = [_leaders_seconds() / _MEMBERS for _ in range(repeats)]
    yield Row("The leader's CPU in a round, for each replica", "us", [1e6 * m for m in members])
    for size in SIZES:
        work = model.Work(256, 4 << 30, 0.2, 0.4, 2 * size)
        machines = [model.Cluster(size // 8, 8, 50e9, 200e9, 20e-6, 15e-6, m) for m in members]
        ring = [1000 * model.ring_step(cluster, work) for cluster in machines]
        for overlaps in (True, False):
            costs = [model.predict(cluster, work, overlaps=overlaps) for cluster in machines]
            label = f"Predicted, {size:,} GPUs, overlap {'on' if overlaps else 'off'}"
            yield Row(f"{label}: step", "ms", [1000 * c.step for c in costs], "An ideal ring", ring)
            yield Row(f"{label}: a replica's messages", "", [cost.messages for cost in costs])


def check(repeats: int) -> Iterator[Row]:
    """The cost model against hosts behind slow links (root)."""
    model, member = _model(), _leaders_seconds() / _MEMBERS
    forward, backward = WAITING.layers * WAITING.forward, WAITING.layers * WAITING.backward
    for count, per_host, micro_batches, overlaps in CHECKED:
        plan = Plan("waiting", 2, micro_batches, Turns(warm_up=2, steps=3, count=repeats))
        rate, steps, megabytes = slow_link.rate_of_a_ring(count), [], []
        with (
            slow_link.make_hosts(count, rate) as hosts,
            ShoalOnHosts(plan, hosts, per_host, overlaps=overlaps) as job,
        ):
            for _ in range(repeats):
                before = hosts.bytes_sent()
                steps.append(1000 * plan.global_batch_size / job.take_turn())
                megabytes.append((hosts.bytes_sent() - before) / 3e6)
        cluster = model.Cluster(count, per_host, rate, 5e9, 200e-6, 50e-6, member)
        work = model.Work(WAITING.layers, WAITING.gradient_bytes, forward, backward, micro_batches)
        cost = model.predict(cluster, work, overlaps=overlaps)
        label = f"Predicted, {count} hosts of {per_host}, V = {micro_batches}, overlap "
        label += "on" if overlaps else "off"
        yield Row(f"{label}: step", "ms", [1000 * cost.step] * repeats, "Measured", steps)
        sent = [cost.bytes_between_hosts / 1e6] * repeats
        yield Row(f"{label}: sent", "MB", sent, "Measured", megabytes)


def _model() -> Any:
    return import_module("benchmarks.cost_model")  # It imports torch, as no other measure does.


def _leaders_seconds() -> float:
    """Of one real round, for which all reports and votes have arrived."""
    from shoal.common.control.connection import Connection, wait_at_most
    from shoal.distributed.group import Group, _raw, _Report
    from shoal.distributed.plan import make_plan
    from shoal.distributed.topic import Passing
    from shoal.training.checks.guards import PassConditions
    from shoal.training.core import commit_record
    from shoal.training.core.tally import Tally

    plan, topic, wait = make_plan(_MEMBERS, (1.0,) * _MEMBERS), Passing(0, 0), wait_at_most(10)
    conditions = PassConditions({}, {}, "")

    def report_of(rank: int) -> commit_record.Report:
        sums = [None], [b"\1" * _PARAMETERS], {(rank, rank + 1): Tally().pack()}
        return commit_record.Report(0, *sums, None, 1.0, conditions, None, {}, None)

    schedule = commit_record.Schedule(None, False, False, 0.0)
    with ExitStack() as sockets:
        links = []
        for rank in range(1, _MEMBERS):
            ours, theirs = (Connection(sockets.enter_context(s), wait) for s in socket.socketpair())
            theirs.send(_Report(topic, _raw(report_of(rank))))
            theirs.write(b"\0")
            links.append(ours)
        group, began_at = Group(0, _MEMBERS, links, wait), time.thread_time()
        group.agree(
            topic,
            report_of(0),
            lambda reports: commit_record.decide(plan, reports, schedule, ends_epoch=False),
            (commit_record.Report, commit_record.Verdict),
        )
        group.barrier()
        return time.thread_time() - began_at
