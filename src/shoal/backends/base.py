"""What the coordinator needs from a place to run workers."""

import itertools
import socket
from dataclasses import dataclass

from msgspec.structs import replace

from shoal.common.control.messages import AgentConfig, Hello
from shoal.common.job import output
from shoal.common.job.launch import start_coordinator
from shoal.common.job.spec import MAX_WORKERS, JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import Term, WorkerRecord
from shoal.common.network import Address
from shoal.errors import ShoalError


@dataclass(frozen=True)
class Ended:
    """An attempt's agent is gone, or never started."""

    worker: WorkerRecord
    explanation: str = ""


@dataclass(frozen=True)
class Recalled:
    """Its place is wanted back, so it should leave between steps."""

    worker: WorkerRecord
    reason: str


@dataclass(frozen=True)
class Expiring:
    """Its time is running out, so another should be started to take its place."""

    worker: WorkerRecord


@dataclass(frozen=True)
class Cancelled:
    """Somebody ended it on purpose, behind Shoal's back, and does not want another."""

    worker: WorkerRecord


@dataclass(frozen=True)
class Reinstated:
    """One that seemed cancelled was only interrupted."""


@dataclass(frozen=True)
class Refill:
    """The job should be brought to the size that its user wants, as far as there is room."""


@dataclass(frozen=True)
class Demand:
    wanted: int
    """The size that the user last asked for."""
    workers: int
    """Those that the job has or awaits, and means to keep."""
    micro_batches: int
    is_fixed: bool = False
    """It keeps that many, whatever room there is."""


News = Ended | Recalled | Expiring | Cancelled | Reinstated | Refill | str
"""Text is for the job's events."""


class Backend:
    """By itself it starts nothing, and only keeps the record of workers that enrol themselves."""

    outlives_its_host = False
    """The coordinator runs where a worker does, so a signal to it means only that that one ends."""

    def __init__(
        self,
        folder: JobFolder,
        record: JobRecord,
        addresses: tuple[Address, ...],
        inherited: tuple[WorkerRecord, ...],
    ) -> None:
        self._folder, self._record, self._spec = folder, record, record.spec
        self._addresses = addresses
        self._workers = {worker.attempt: worker for worker in inherited}
        self._news: list[News] = []
        self._departing: set[int] = set()
        """The attempts that are known to be leaving on a signal."""

    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        """Before submission: raise UsageError if the job cannot run here, at this size."""

    @classmethod
    def notes(cls, spec: JobSpec) -> list[str]:
        """What the user may expect of this job, and will not get."""
        given = {
            "--image": spec.image and not spec.container,
            "--cpu": spec.cpu,
            "--memory": spec.memory,
        }
        ignored = [flag for flag, value in given.items() if value]
        return [f"{', '.join(ignored)}: ignored on {spec.backend}"] if ignored else []

    @classmethod
    def begin(cls, folder: JobFolder, record: JobRecord, term: Term, locks: list[int]) -> None:
        """Set a job going, whose first term the caller holds. Raises ShoalError if it cannot."""
        if not start_coordinator(folder, term, locks=locks):
            raise ShoalError(f"the coordinator did not start; see {folder.daemon_log}")

    @classmethod
    def look_after(cls, folder: JobFolder, term: Term, status: JobStatus) -> bool:
        """For a client: whether a scheduler is keeping the job, though it has no coordinator.
        If so, or if the scheduler knows how it ended, `status` is brought up to date."""
        return False

    @classmethod
    def purge(cls, record: JobRecord) -> None:
        """For a client: take back all that the job has asked a scheduler for."""

    @classmethod
    def fetch_output(cls, folder: JobFolder, status: JobStatus) -> None:
        """For a client: bring here what a leader wrote on a host that does not share the folder."""
        spec, location = folder.read_record().spec, status.output_dir
        if output.is_url(location) or status.leader_node in ("", socket.gethostname()):
            return
        # Where each node is started by hand, this one may not see the coordinator's folder either.
        is_seen_here = not spec.rendezvous or output.is_shared(location, spec.lock_owner)
        if not (status.leader_shares_output and is_seen_here):
            raise ShoalError(
                f"the results are on {status.leader_node}, which does not share {location}; "
                "copy that folder from there, or run this command on that host"
            )

    @classmethod
    def has_gpus(cls, spec: JobSpec) -> bool:
        """Whether a job that is placed like this one could have any. If in doubt, True."""
        return True

    @property
    def is_busy(self) -> bool:
        """It has yet to finish asking for a worker, or to learn whether one is to be replaced."""
        return False

    def on_signal(self, attempt: int) -> None:
        """The worker is leaving, because a signal told it to."""

    def on_demand(self, demand: Demand) -> None:
        """Called before each decision."""

    def why_it_waits(self) -> str:
        """For `shoal get`, where the backend knows better than that workers are missing."""
        return ""

    def capacity(self) -> int | None:
        """How many workers there is room for now, if the job is to follow that."""
        return None

    def largest_size(self) -> int:
        """How many workers there would be room for, if no other job ran."""
        return MAX_WORKERS

    def check_capacity(self, workers: int) -> None:
        """Raise UsageError if the running job cannot be given this many."""

    def start(self, index: int, attempt: int) -> None:
        """Ask for an agent. It may take any time to appear."""

    def kill(self, index: int, attempt: int) -> None:
        """End an attempt and all that it started."""
        self._workers.pop(attempt, None)

    def on_hello(self, index: int, hello: Hello) -> None:
        known = self._workers.get(hello.attempt, WorkerRecord(index, hello.attempt))
        node = known.node or hello.node
        self._workers[hello.attempt] = replace(known, process=hello.process, node=node)

    def on_hang_up(self, attempt: int) -> None:
        """The agent has closed its connection, which it does last."""

    def poll(self) -> list[News]:
        news, self._news = self._news, []
        return news

    def workers(self) -> tuple[WorkerRecord, ...]:
        """What a successor needs, to take the running workers over."""
        return tuple(self._workers.values())

    def remark(self, worker: WorkerRecord) -> str:
        """For `shoal get`."""
        return ""

    async def close(self) -> None:
        """Kill every worker, and return when nothing of them is left."""

    def _config(self, worker: WorkerRecord) -> AgentConfig:
        folder, token = str(self._folder.path), self._record.token
        return AgentConfig(
            self._spec,
            folder,
            token,
            worker.index,
            worker.attempt,
            worker.devices,
            self._addresses,
            local_index=worker.local_index,
        )

    def _has_its_minimum(self) -> bool:
        """In workers that are there to stay, so that a further one may be preemptible."""
        lasting = sum(
            not (w.is_preemptible or w.is_expiring or w.attempt in self._departing)
            for w in self._workers.values()
        )
        return lasting >= self._spec.min_workers

    def _free_local_index(self, node: str) -> int:
        taken = {worker.local_index for worker in self._workers.values() if worker.node == node}
        return next(index for index in itertools.count() if index not in taken)
