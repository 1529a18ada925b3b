"""The peers: DDP, DDP's steps with no exchange, torchrun and torchft."""

import signal
import socket
import subprocess
import sys
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import processes
from benchmarks.jobs.base import ElasticJob, Job
from benchmarks.jobs.shoal_job import shoal
from benchmarks.plan import Plan
from benchmarks.processes import LOOPBACK, program


class PeerJob(Job):
    """A job whose processes the driver starts itself: a server, perhaps, and then the workers."""

    def __init__(self, plan: Plan, workers: int = 2) -> None:
        super().__init__(plan, workers)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._removed: list[subprocess.Popen[bytes]] = []
        self._workers_started = 0

    @abstractmethod
    def _start_worker(self, worker: int) -> None: ...

    def _start(self) -> None:
        for _ in range(self.workers):
            self._add_worker()

    def _add_worker(self) -> None:
        self._start_worker(self._workers_started)
        self._workers_started += 1

    def _stop(self) -> None:
        for process in self._processes + self._removed:
            processes.kill_tree(process)

    def _has_failed(self) -> bool:
        return any(process.poll() is not None for process in self._processes)

    def _recent_output(self) -> str:
        return "\n".join((self.folder / "output.log").read_text().splitlines()[-30:])

    def _spawn(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        with (self.folder / "output.log").open("ab") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=processes.ROOT,
                    env=processes.environment(env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except FileNotFoundError as error:
                raise processes.BenchmarkError(
                    f"{command[0]} is missing; install benchmarks/requirements.txt"
                ) from error
        self._processes.append(process)

    def _wait_for_server(self, port: int) -> None:
        def is_listening() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((LOOPBACK, port)) == 0

        self.wait_until(is_listening, "its server listened")


class DdpJob(PeerJob):
    _program = "with_ddp"
    _flags: tuple[str, ...] = ()
    _malloc: Mapping[str, str] = {}

    def _start(self) -> None:
        self._port = processes.free_port()
        super()._start()

    def _start_worker(self, worker: int) -> None:
        env = {"RANK": str(worker), "WORLD_SIZE": str(self.workers), "MASTER_PORT": str(self._port)}
        command = program(self._program, self.folder, worker, *self._flags)
        self._spawn(command, {**env, **self._malloc})


class TunedDdpJob(DdpJob):
    """DDP with the setting of malloc that Shoal makes for itself, to show what is owed to that."""

    _malloc = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}  # noqa: RUF012


class NoExchangeJob(TunedDdpJob):
    """The limit of any data-parallel trainer: the same steps, and nothing sent."""

    _flags = ("--no-exchange",)


class ElasticPeerJob(PeerJob, ElasticJob):
    """Grows by starting a worker. Neither peer has a way to shrink other than a signal."""

    def scale_out(self) -> float:
        asked = time.monotonic()
        self._add_worker()
        return asked

    def signal_newest_worker(self, signum: signal.Signals) -> float:
        worker = self._processes.pop()
        self._removed.append(worker)
        asked = time.monotonic()
        if signum == signal.SIGKILL:
            processes.kill_tree(worker)
        else:
            worker.send_signal(signum)
        return asked


class TorchrunJob(ElasticPeerJob):
    _launcher: tuple[str, ...] = ("torch.distributed.run",)
    _settings = "is_host=false,last_call_timeout=1,keep_alive_interval=1"

    def _start(self) -> None:
        # Left to itself, the first agent would host the rendezvous on every interface.
        self._port = processes.free_port()
        self._spawn(program("store", self._port))
        self._wait_for_server(self._port)
        super()._start()

    def _start_worker(self, worker: int) -> None:
        command = [
            *(sys.executable, "-m", *self._launcher),
            "--nnodes=1:3",
            "--nproc-per-node=1",
            "--max-restarts=100",
            "--monitor-interval=0.05",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={LOOPBACK}:{self._port}",
            f"--rdzv-conf={self._settings}",
            f"--local-addr={LOOPBACK}",
            f"--log-dir={self.folder / 'torchrun'}",
            "--no-python",
            *program("with_ddp", self.folder, worker, "--timeout=5"),
        ]
        # With a shared store, scaling out deadlocks.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "SHOAL_HOME": str(self.folder / "home")}
        self._spawn(command, env)


class ShoalTorchrunJob(TorchrunJob):
    """The same program and flags, under `shoal torchrun`."""

    _launcher = ("shoal", "torchrun")
    _settings = "last_call_timeout=1"

    def _start(self) -> None:
        self._port = processes.free_port()
        self._add_worker()
        self._wait_for_server(self._port)  # So that worker 0 is the first node, and stays.
        for _ in range(self.workers - 1):
            self._add_worker()

    def _stop(self) -> None:
        for job in (self.folder / "home/jobs").iterdir():
            shoal(self.folder / "home", "delete", job.name)
        super()._stop()


class TorchftJob(ElasticPeerJob):
    def _start(self) -> None:
        self._port = processes.free_port()
        # Turns are counted in steps, so they need every worker from the first step on.
        min_replicas = self.workers if self.plan.turns else 1
        lighthouse = [
            str(Path(sys.executable).with_name("torchft_lighthouse")),
            f"--bind={LOOPBACK}:{self._port}",
            f"--min_replicas={min_replicas}",
            "--join_timeout_ms=100",
            "--quorum_tick_ms=10",
            "--heartbeat_timeout_ms=500",
        ]
        self._spawn(lighthouse)
        self._wait_for_server(self._port)
        super()._start()

    def _start_worker(self, worker: int) -> None:
        env = {
            "TORCHFT_LIGHTHOUSE": f"http://{LOOPBACK}:{self._port}",
            "TORCHFT_QUORUM_RETRIES": "100",
            "TORCHFT_USE_OTEL": "false",
        }
        self._spawn(program("with_torchft", self.folder, worker), env)
