"""What clients, the coordinator, agents and replicas say to each other.

Reports go up and orders come down, and each states the whole of the sender's view, not a change
to it. So a message may be repeated, overtaken or lost with its connection, and a new coordinator
learns all that it needs from one report per worker.
"""

from enum import Enum

from msgspec import Struct

from shoal.job.log import Stream
from shoal.job.spec import JobSpec
from shoal.linux import SegmentName

HEARTBEAT = 0.25
STACK_SIGNAL = 39
"""Makes a replica print its Python stack. A real-time signal, which nobody else sends."""
AGENT_VARIABLE = "SHOAL_AGENT"
REPLICA_VARIABLE = "SHOAL_REPLICA"


class Message(Struct, frozen=True, tag=True):
    pass


# What a process is started with.


class AgentConfig(Message, frozen=True):
    spec: JobSpec
    folder: str
    token: str
    index: int
    attempt: int
    devices: tuple[str, ...]


class ReplicaConfig(Message, frozen=True):
    agent: str
    token: str
    host: str
    """The address that reached the coordinator; what the host name resolves to often does not."""
    slot: int
    launch: int
    rank: int
    world_size: int
    """With `rank`, a forecast that serves until the replica joins a group."""
    beacon: SegmentName
    output_dir: str
    local_dir: str
    """Where the script writes: `output_dir` itself, or a staging folder if that is a URL."""


# From a replica, through its agent, to the coordinator.


class Phase(Enum):
    STARTING = "starting"
    """Running the script from the top, towards the live call."""
    READY = "ready"
    """At the live call without the job's state, waiting for a group."""
    TRAINING = "training"
    STALLED = "stalled"
    """Holding the job's state, but its group broke."""
    GONE = "gone"
    """On its way out. It takes part in nothing more."""


class Failure(Struct, frozen=True):
    """An exception that ended a replica."""

    message: str
    origin: str
    """Its type and line, which is what replicas that fail alike have in common."""
    traceback: str
    fatal: bool
    """A restart cannot help."""


class Standing(Message, frozen=True):
    phase: Phase = Phase.STARTING
    pid: int = 0
    address: tuple[str, int] = ("", 0)
    generation: int = 0
    """The group that it is in, or last gave up on."""
    rank: int | None = None
    """In the last group that it trained in. None until it holds the job's state."""
    round: int = 0
    """The round that it needed its peers for, when it last joined or lost them."""
    step: int = 0
    """Where it joined its group."""
    pause: float = 0.0
    micro_batches: int = 0
    wants_to_leave: bool = False
    obsolete: bool = False
    """It exits because the job has gone where it cannot follow; a fresh start will do."""
    failure: Failure | None = None
    trouble: str = ""
    """Why its group broke."""


class Site(Struct, frozen=True):
    """A micro-batch."""

    step: int
    index: int
    samples: tuple[int, ...]
    """The first few of `size`."""
    size: int


class Gauge(Struct, frozen=True):
    """A replica's progress, read from its beacon."""

    step: int = 0
    total_steps: int | None = None
    rounds: int = 0
    loss: float | None = None
    samples: int = 0
    clock: float = 0.0
    """The replica's own, when it counted `samples`."""
    pace: float = 0.0
    """Seconds per micro-batch."""
    site: Site | None = None


class Exit(Struct, frozen=True):
    code: int
    """Negative for a signal."""
    last_words: str = ""
    stuck: str = ""
    """Where it was, if its agent killed it for making no progress."""


class ReplicaReport(Struct, frozen=True):
    launch: int = 0
    standing: Standing | None = None
    """None until the program calls `shoal.join`."""
    gauge: Gauge = Gauge()
    exit: Exit | None = None


class WorkerReport(Message, frozen=True):
    index: int
    attempt: int
    serial: int
    replicas: tuple[ReplicaReport, ...]
    wants_to_leave: bool = False
    master_address: tuple[str, int] = ("", 0)
    """A port that the agent keeps free, in case it has a gang's rank 0."""


class Output(Message, frozen=True):
    stream: Stream
    text: str


class Note(Message, frozen=True):
    """A line for the job's events."""

    text: str


# From the coordinator, through an agent, to a replica.


class Mode(Enum):
    TRAIN = "train"
    HOLD = "hold"
    """Keep the state, and wait between steps for more workers."""
    STOP = "stop"
    """Write a checkpoint between steps, and exit."""


class Assignment(Message, frozen=True):
    generation: int
    rank: int | None
    """None for a replica that is not in this generation."""
    size: int
    hub: tuple[str, int]
    """Where rank 0 listens."""
    mode: Mode = Mode.TRAIN
    dismissed: bool = False
    void: tuple[int, ...] = ()
    """Earlier generations that lost a member: waiting in one is waiting for ever."""
    save_at: int | None = None
    """A step that has killed twice, and must not be tried again without a checkpoint."""


class Placement(Struct, frozen=True):
    """Where a process stands as it starts. On Shoal's loop, that is only a forecast."""

    rank: int = 1
    world_size: int = 2
    master: tuple[str, int] | None = None
    """Where a gang's rank 0 is to listen."""
    restarts: int = 0


class ReplicaOrder(Struct, frozen=True):
    launch: int = 0
    """A higher number than the running process has means: replace it."""
    stop: bool = False
    placement: Placement = Placement()
    assignment: Assignment | None = None


class Orders(Message, frozen=True):
    serial: int
    replicas: tuple[ReplicaOrder, ...]
    quit: bool = False


# From a client to the coordinator, which answers with a `Reply`.


class GetStatus(Message, frozen=True):
    pass


class Scale(Message, frozen=True):
    count: int
    relative: bool
    timeout: float


class Suspend(Message, frozen=True):
    pass


class Abort(Message, frozen=True):
    reason: str


class Reply(Message, frozen=True):
    error: str = ""
    usage: bool = False
    """Whether the request itself was at fault."""


Request = GetStatus | Scale | Suspend | Abort
