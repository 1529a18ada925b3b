"""What the core knows of each worker and replica."""

from dataclasses import dataclass, field
from enum import Enum, auto

from shoal.common.control.messages import (
    LEFT_ON_A_SIGNAL,
    Endpoint,
    Findings,
    Orders,
    Phase,
    Placement,
    ProgressReport,
    ReplicaReport,
    ReplicaStatus,
    Shutdown,
)
from shoal.common.job.term import Cause, Departure
from shoal.common.units import list_some

START_GRACE = 10.0
"""How long a job that has its minimum waits for the rest of its first workers."""

LOST = Departure("was lost", Cause.LOSS)
REMOVED = Departure("was removed", Cause.REMOVAL)
SIGNALLED = Departure(LEFT_ON_A_SIGNAL, Cause.SIGNAL)

_NO_STATUS = ReplicaStatus()
_FIRST_BACK_OFF = 0.5
_LONGEST_BACK_OFF = 60.0


def back_off(crashes: int, cool_down: tuple[float, float] | None = None) -> float:
    """By default a first death is replaced at once. One that repeats waits ever longer."""
    first, longest = cool_down or (_FIRST_BACK_OFF, _LONGEST_BACK_OFF)
    waits = crashes if cool_down else crashes - 1
    return min(first * 2.0 ** min(waits - 1, 16), longest) if waits > 0 else 0.0


class Patience:
    """A wait that starts when it is first asked about."""

    def __init__(self) -> None:
        self._since: float | None = None

    def has_lasted(self, seconds: float, now: float) -> bool:
        if self._since is None:
            self._since = now
        return now - self._since >= seconds

    def reset(self) -> None:
        self._since = None


@dataclass(eq=False)
class Replica:
    """One process. A restart makes a new object, so that identity is enough to tell them apart."""

    worker: "Worker" = field(repr=False)
    slot: int
    launch: int
    placement: Placement
    launched_at: float
    wave: int
    """How many recoveries the job had counted when this replica last started or joined."""
    report: ReplicaReport = field(default_factory=ReplicaReport)
    joined_at: float | None = None
    ended: bool = False
    """Its end has been dealt with, or it has been given up for lost."""
    finished: bool = False
    """It ran the script to its end."""

    @property
    def status(self) -> ReplicaStatus:
        return self.report.status or _NO_STATUS

    @property
    def progress(self) -> ProgressReport:
        return self.report.progress

    @property
    def is_running(self) -> bool:
        return self.report.launch == self.launch and not self.ended

    @property
    def has_trained(self) -> bool:
        return self.status.rank is not None

    @property
    def holds_state(self) -> bool:
        return not self.ended and self.status.phase in (Phase.TRAINING, Phase.STALLED)

    @property
    def is_ready(self) -> bool:
        return not self.ended and self.status.phase is Phase.READY


class Contact(Enum):
    UNSTARTED = auto()
    EXPECTED = auto()
    CONNECTED = auto()
    SILENT = auto()


@dataclass(eq=False)
class Worker:
    index: int
    attempt: int = 0
    contact: Contact = Contact.UNSTARTED
    replicas: dict[int, Replica] = field(default_factory=dict)
    heard_at: float = 0.0
    serial: int = -1
    orders: Orders | Shutdown | None = None
    node: str = ""
    slots: int = 1
    reach: Endpoint = field(default_factory=Endpoint)
    host: str = ""
    """The address that its peers are given."""
    findings: Findings | None = None
    is_warming: bool = False
    saved: tuple[int, int] = (-1, -1)
    """The position of the furthest checkpoint that its host has."""
    shares_output: bool = True
    admitted: bool = False
    """It and the others have been seen to reach each other."""
    refusal: str = ""
    is_inherited: bool = False
    """An earlier coordinator had it, and it has yet to report to this one."""
    crashes: int = 0
    """In a row, with no long healthy stretch between them."""
    last_death: str = ""
    start_after: float = 0.0
    is_expiring: bool = False
    """It works on until another can take its place, and no longer counts towards the size."""
    leaving: Departure | None = None

    def leave(self, departure: Departure) -> None:
        """The first reason stays."""
        self.leaving = self.leaving or departure

    def leaves_for(self, cause: Cause) -> bool:
        return self.leaving is not None and self.leaving.cause is cause

    def refuse_for_good(self, reason: str) -> None:
        self.refusal, self.leaving = reason, Departure(f"was refused: {reason}")

    @property
    def name(self) -> str:
        return f"worker-{self.index}"

    @property
    def is_connected(self) -> bool:
        return self.contact is Contact.CONNECTED

    @property
    def is_present(self) -> bool:
        return self.is_connected and self.admitted

    @property
    def is_running(self) -> bool:
        return any(replica.is_running for replica in self.replicas.values())

    @property
    def holds_state(self) -> bool:
        return any(replica.holds_state for replica in self.replicas.values())


class Roster(dict[int, Worker]):
    """A job's workers, by index, in the order in which they came."""

    has_had_any = False

    def add(self, worker: Worker) -> Worker:
        self[worker.index], self.has_had_any = worker, True
        return worker

    @property
    def replicas(self) -> list[Replica]:
        return [r for worker in self.values() for r in worker.replicas.values()]

    @property
    def staying(self) -> list[Worker]:
        return [worker for worker in self.values() if not worker.leaving]

    @property
    def has_inherited(self) -> bool:
        return any(worker.is_inherited for worker in self.values())

    @property
    def lasting(self) -> list[Worker]:
        return [worker for worker in self.staying if not worker.is_expiring]


def count_workers(replicas: list[Replica]) -> int:
    return len({replica.worker for replica in replicas})


def name_some(workers: list[Worker]) -> str:
    return list_some([worker.name for worker in workers], 4)
