"""A coordinator's hold on its job: where it listens, and what a successor must know."""

from enum import Enum

from msgspec import Struct, field

from shoal.common.job.status import State
from shoal.common.network import Address
from shoal.common.units import plural
from shoal.errors import UsageError


class Process(Struct, frozen=True):
    pid: int
    started_at: float
    """Tells the process from a later one with the same id."""
    machine: str
    """Tells which boot of which host or container the id belongs to."""


class WorkerRecord(Struct, frozen=True, omit_defaults=True):
    index: int
    attempt: int
    process: Process | None = None
    """None until the agent is known to have started."""
    node: str = ""
    devices: tuple[str, ...] = ()
    allocation: str = ""
    """The scheduler's id for it."""
    is_preemptible: bool = False
    is_expiring: bool = False
    local_index: int | None = field(default=None, name="seat")
    """Its number among the job's workers on its node."""
    slots: tuple[tuple[str, str], ...] = ()
    """Those that it takes in the pool, each a host and a name."""


class Cause(Enum):
    """Those causes of a departure on which a decision depends."""

    SIGNAL = "signal"
    LOSS = "loss"
    """It died, and nobody will start it again."""
    REMOVAL = "removal"
    """The job was made smaller."""
    OTHER = "other"


class Departure(Struct, frozen=True):
    """Why a worker is on its way out."""

    words: str
    """What follows its name in the event that will say so."""
    cause: Cause = Cause.OTHER


class Result(Struct, frozen=True):
    state: State
    exit_code: int
    message: str


class KeptSize(Struct, frozen=True):
    """The size that a plain program has at every start."""

    workers: int
    framework: str = ""
    """One that miscounts at any other size, so that not even the user can change it."""
    ranks: int = 0

    def changed_to(self, workers: int) -> "KeptSize":
        if workers == self.workers:
            return self
        if self.framework:
            raise UsageError(
                f"a {self.framework} script miscounts its steps and samples when its size "
                f"changes, so this job keeps its {plural(self.workers, 'worker')}; to train on "
                f"{workers}, start afresh as a new job, on Shoal's loop or its adapter"
            )
        return KeptSize(workers)


class Saved(Struct, frozen=True):
    """A job's furthest checkpoint, and a host that has it."""

    position: tuple[int, int]
    node: str
    is_shared: bool = False
    """It is in the folder that the coordinator sees, so all who share that have it."""


class Rate(Struct, frozen=True):
    value: float
    """Samples per second."""
    error: float
    """Its standard error, as a share of it."""


class SizeSearch(Struct, frozen=True):
    """How far a job with `--autoscale` has got. All sizes count workers."""

    size: int
    """The best so far."""
    rate: Rate | None = None
    trial: int = 0
    """The size that is being compared with it, if any."""
    tried: frozenset[int] = frozenset()
    """Those that have lost, under the present conditions."""
    floor: int = 0
    """No size up to this one can win."""
    retries: int = 0
    """Searches in a row that have found nothing better."""

    @property
    def wanted(self) -> int:
        return self.trial or self.size


class Term(Struct, frozen=True):
    number: int
    job: str = ""
    holder: Process | None = None
    hosts: tuple[str, ...] = ()
    """Empty while the holder is only starting a coordinator, which will take the next term."""
    port: int = 0
    workers: tuple[WorkerRecord, ...] = ()
    wanted: int = 0
    """The size that the user last asked for, or the autoscaler."""
    search: SizeSearch | None = None
    is_sized_by_hand: bool = False
    """That has ended its autoscaling."""
    size: int = 0
    """The workers that the job means to keep, with those that it has yet to start."""
    leaving: dict[int, Departure] = {}
    """Those of `workers` that are on their way out, by attempt."""
    kept: KeptSize | None = None
    saved: Saved | None = None
    is_vacant: bool = False
    """Left for the first agent that comes."""
    follows_a_loss: bool = False
    suspending: bool = False
    ended: bool = False
    result: Result | None = None
    launcher: Process | None = None
    """What runs an etjob's command. It outlasts the coordinator of each program that it starts."""
    beat: int = 0
    """Counts renewals, so that others can see the holder live without trusting its clock."""

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple((host, self.port) for host in self.hosts)
