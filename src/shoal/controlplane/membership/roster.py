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
_LONGEST_BACK_OFF_IN_A_QUEUE = 900.0
"""Each try is a job in a queue that others share."""


def back_off(
    crashes: int, cool_down: tuple[float, float] | None = None, *, is_queued: bool = False
) -> float:
    """By default a first death is replaced at once. One that repeats waits ever longer."""
    longest = _LONGEST_BACK_OFF_IN_A_QUEUE if is_queued else _LONGEST_BACK_OFF
    first, longest = cool_down or (_FIRST_BACK_OFF, longest)
    waits = crashes if cool_down else crashes - 1
    return min(first * 2.0 ** min(waits - 1, 16), longest) if waits > 0 else 0.0


@dataclass(eq=False)
class Replica:
    """One process. A restart makes a new object, so that identity is enough to tell them apart."""

    worker: "Worker" = field(repr=False)
    slot: int
    launch: int
    placement: Placement
    launched_at: float
    recoveries: int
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
    """How the coordinator stands with a worker's agent."""

    UNSTARTED = auto()
    EXPECTED = auto()
    """The backend has been asked for it, and it has yet to report."""
    CONNECTED = auto()
    SILENT = auto()


@dataclass(eq=False)
class Worker:
    index: int
    attempt: int = 0
    """Tells its present agent from earlier ones of the same index."""
    contact: Contact = Contact.UNSTARTED
    replicas: dict[int, Replica] = field(default_factory=dict)
    heard_at: float = 0.0
    serial: int = -1
    """Of its latest report."""
    orders: Orders | Shutdown | None = None
    """What it was sent last."""
    node: str = ""
    slots: int = 1
    """The number of its replicas."""
    endpoint: Endpoint = field(default_factory=Endpoint)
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
    """Why it may not join."""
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
        """It can take part in training now."""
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
        """Those that are not on their way out."""
        return [worker for worker in self.values() if not worker.leaving]

    @property
    def has_inherited(self) -> bool:
        return any(worker.is_inherited for worker in self.values())

    @property
    def lasting(self) -> list[Worker]:
        """Those that stay, and are not near a time limit. Their number is the job's size."""
        return [worker for worker in self.staying if not worker.is_expiring]


def count_workers(replicas: list[Replica]) -> int:
    return len({replica.worker for replica in replicas})


def name_some(workers: list[Worker]) -> str:
    return list_some([worker.name for worker in workers], 4)
