"""A job that sizes itself, on hosts of which the fourth and later are behind a slow link."""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import processes, steplog
from benchmarks.hosts import INTERFACE, Hosts, are_possible
from benchmarks.jobs.shoal_job import NAME, ShoalJob
from benchmarks.plan import Plan
from benchmarks.processes import BenchmarkError
from benchmarks.report import Row, at_least

PLAN = Plan("mlp-1m", 2, 12, wait=0.25)
HOSTS, NEAR = 6, 3
FAST, SLOW = 200e6, 4e6
"""Bytes per second."""
_STEPS = 5


def measure(repeats: int) -> Iterator[Row]:
    """The speed that --autoscale settles on, where a fourth worker lowers it (root)."""
    if not are_possible():
        raise BenchmarkError("it needs root, iproute2 and unshare, to make network namespaces")
    settled: list[tuple[int, float]] = []
    fixed: list[dict[int, float]] = []
    for _ in range(repeats):
        rates = [FAST] * NEAR + [SLOW] * (HOSTS - NEAR)
        with Hosts(HOSTS, rates) as hosts, _AutoscaledJob(hosts) as job:
            size = job.wait_until_settled()
            settled.append((size, job.samples_per_second(size)))
            fixed.append({size: job.hold(size) for size in range(HOSTS, 0, -1)})
            job.check_the_bits()
    best = [max(rates.values()) for rates in fixed]
    sizes, speeds = zip(*settled, strict=True)
    label = f"Autoscale, 1 to {HOSTS} hosts"
    yield Row(label, "samples/s", speeds, "The best fixed size", best, at_least(0.9))
    yield Row(f"{label}, settled size", "workers", sizes)
    for size in range(1, HOSTS + 1):
        yield Row(f"{label}, held at {size}", "samples/s", [rates[size] for rates in fixed])


class _AutoscaledJob(ShoalJob):
    """It is submitted on the first host. In place of ssh, a script enters each host's network."""

    def __init__(self, hosts: Hosts) -> None:
        # The hosts share their process ids, and so could map each other's memory.
        super().__init__(PLAN, 1, gloo=True)
        self._hosts = hosts

    def wait_until_settled(self) -> int:
        while not any("settled on" in event["message"] for event in self._get()["events"]):
            self.wait_for_steps(_STEPS)
        return int(self._get()["workers"])

    def hold(self, size: int) -> float:
        self._shoal("scale", NAME, "--workers", str(size))
        return self.samples_per_second(size)

    def samples_per_second(self, size: int) -> float:
        self.wait_for_size(size, after=self.timeline()[-1].finished)
        step_ms = steplog.ordinary_step_ms(self.wait_for_steps(_STEPS))
        return 1000 * self.plan.global_batch_size / step_ms

    def check_the_bits(self) -> None:
        """Against one undisturbed worker, which need not wait. It raises if they differ."""
        self._shoal("suspend", NAME)
        print(*(event["message"] for event in self._get()["events"]), sep="\n", file=sys.stderr)
        replace(self.plan, wait=0).save(self.folder)
        print(self._shoal("verify", NAME, "--from", "0"), end="", file=sys.stderr)

    def _start(self) -> None:
        addresses = [self._hosts.address(host) for host in range(HOSTS)]
        cases = "".join(
            f'{address}) exec {shlex.join(self._hosts.within(host))} sh -c "$3";;\n'
            for host, address in enumerate(addresses)
        )
        ssh = self.folder / "ssh"
        ssh.write_text(f'#!/bin/sh\nuntil [ "$1" = -- ]; do shift; done\ncase $2 in\n{cases}esac\n')
        ssh.chmod(0o755)
        self._env |= {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": INTERFACE,
        }
        self._shoal(
            *("submit", "--name", NAME, "--autoscale", "--max-workers", str(HOSTS)),
            *("--hosts", ",".join(addresses), "--liveness-timeout", "30s"),
            *("--", *processes.program(self._program, self.folder)),
        )
        self._accepted = True

    def _shoal(self, *arguments: str) -> str:
        command = [*self._hosts.within(0), sys.executable, "-m", "shoal", *arguments]
        return processes.run(command, {"SHOAL_HOME": str(self.folder / "home"), **self._env})
