"""Shoal and DDP, spread over the hosts of `benchmarks.hosts`."""

import sys

from benchmarks.hosts import INTERFACE, Hosts
from benchmarks.jobs.peers import ElasticPeerJob, PeerJob
from benchmarks.plan import Plan
from benchmarks.processes import program

_PORT = 29400


class DdpOnHosts(PeerJob):
    def __init__(self, plan: Plan, hosts: Hosts, per_host: int = 1) -> None:
        super().__init__(plan, hosts.count * per_host)
        self._hosts, self._per_host = hosts, per_host

    def _start_worker(self, worker: int) -> None:
        # A bucket for each layer lets DDP hide the most.
        command = program("with_ddp", self.folder, worker, "--file-store", "--bucket-mb", 1)
        env = {"RANK": str(worker), "WORLD_SIZE": str(self.workers)}
        host = worker // self._per_host
        self._spawn(self._hosts.on(host, command), env | {"GLOO_SOCKET_IFNAME": INTERFACE})


class ShoalOnHosts(ElasticPeerJob):
    """One `shoal torchrun` on each host but the `spare` ones. A scale-out takes the last host."""

    def __init__(
        self, plan: Plan, hosts: Hosts, per_host: int = 1, spare: int = 0, *, overlaps: bool = True
    ) -> None:
        super().__init__(plan, (hosts.count - spare) * per_host)
        self._overlap = "auto" if overlaps else "0"
        self._hosts, self._per_host, self._first_size = hosts, per_host, hosts.count - spare

    def _start(self) -> None:
        for _ in range(self._first_size):
            self._add_worker()

    def _start_worker(self, worker: int) -> None:
        command = [
            *(sys.executable, "-m", "shoal", "torchrun"),
            f"--nnodes={self._first_size}:{self._hosts.count}",
            f"--nproc-per-node={self._per_host}",
            "--max-restarts=100",
            *("--rdzv-backend=c10d", "--rdzv-id=bench"),
            f"--rdzv-endpoint={self._hosts.address(0)}:{_PORT}",
            *program("with_shoal", self.folder)[1:],
        ]
        env = {"SHOAL_HOME": str(self.folder / "home"), "GLOO_SOCKET_IFNAME": INTERFACE}
        env["SHOAL_OVERLAP"] = self._overlap
        self._spawn(self._hosts.on(min(worker, self._hosts.count - 1), command), env)
