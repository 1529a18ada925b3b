"""What clients, the coordinator, agents and replicas say to each other.

Reports go up and orders come down, and each states the whole of the sender's view, not a change
to it. So a message may be repeated, overtaken or lost with its connection, and a new coordinator
learns all that it needs from one report per worker.
"""

import signal
from enum import Enum

from msgspec import Struct

from shoal.common.job.log import Stream
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.term import Process, Term
from shoal.common.linux import SegmentName
from shoal.common.network import Address
from shoal.errors import ShoalError, UsageError

PROTOCOL = 2
HEARTBEAT = 0.25
RETIRE_SIGNAL = signal.SIGHUP
"""Makes a coordinator leave its lease to the next agent that wants it."""
STACK_SIGNAL = 39
"""Makes a replica print its Python stack. A real-time signal, which nobody else sends."""
QUIET_STACK_SIGNAL = 40
"""The same, to a file of the replica's that its agent reads."""
ARRIVED = b"shoal: the agent has arrived\n"
AGENT_VARIABLE = "SHOAL_AGENT"
REPLICA_VARIABLE = "SHOAL_REPLICA"
LEFT_ON_A_SIGNAL = "left on a signal"


class Message(Struct, frozen=True, tag=True):
    pass


# What a process is started with.


class AgentConfig(Message, frozen=True):
    spec: JobSpec
    folder: str
    token: str
    index: int
    attempt: int
    devices: tuple[str, ...] | None
    """One for each replica. With None, each sees all of the host's and picks by its slot."""
    addresses: tuple[Address, ...] = ()
    """Of the coordinator, for a host that does not see the job's folder."""
    host: str = ""
    """The address that the user chose for this worker."""
    local_index: int | None = None
    """Its number among the job's workers on its host, where the backend knows them."""


class Dispatch(Message, frozen=True):
    """Starts an agent on another host. Its devices are positions among that host's GPUs."""

    config: AgentConfig
    environment: dict[bytes, bytes]
    payload: bytes = b""


class ReplicaConfig(Message, frozen=True):
    agent: str
    token: str
    listen_host: str
    launch: int
    """Tells this process from all others that its agent has started."""
    slot: int
    rank: int
    world_size: int
    """With `rank`, a forecast that serves until the replica joins a group."""
    progress_page: SegmentName
    output_dir: str
    local_dir: str
    """Where the script writes: `output_dir` itself, or a staging folder if that is a URL."""
    output_is_shared: bool
    provisional: tuple[str, ...]
    """Variables that were set in case the program is on plain torch.distributed."""
    master: Address | None
    """Where rank 0 of its gang listens. A newcomer to a running job has no gang."""
    node: str
    local_rank: int
    """Among the replicas of that node, which all see the same GPUs."""
    step_timeout: float
    needs_a_gpu: bool = False
    disk_is_lent: bool = False
    """What is only on this host cannot be had once the worker has ended."""
    shard: int = 0
    shards: int = 1
    """Its place among the processes of its replica, and their number."""
    least_size: int = 1
    """The replicas of `--min-workers`."""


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


class LoopAtExit(Enum):
    """What a script that ends has done with a loop that it left early. Only its agent learns its
    exit status, and each value says why one of them is a fault."""

    OPEN = (
        "the script ended after an exception had left its loop, so the last step may be half done "
        "and has no checkpoint; leave the loop with `break`, or let the exception through"
    )
    CLOSED = (
        "the script failed while it held its loop's iterator, which was taken for the loop's end; "
        "remove the newest checkpoint before you resume, and fail with sys.exit"
    )


class Failure(Struct, frozen=True):
    """An exception that ended a replica."""

    message: str
    origin: str
    """Its type and line, which is what replicas that fail alike have in common."""
    traceback: str
    fatal: bool
    """A restart cannot help."""
    is_local: bool = False
    """It is this worker's trouble alone."""
    is_an_effect: bool = False
    """Of the end of another process of its replica."""


class ReplicaStatus(Message, frozen=True):
    phase: Phase = Phase.STARTING
    pid: int = 0
    port: int = 0
    stack_file: int = 0
    """The descriptor to which it writes its stack on request."""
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
    global_batch: str = ""
    """In words, where an adapter has worked it out."""
    wants_to_leave: bool = False
    obsolete: bool = False
    """It exits because the job has gone where it cannot follow; a fresh start will do."""
    failure: Failure | None = None
    trouble: str = ""
    """Why its group broke."""
    is_writing_checkpoint: bool = False
    save_trouble: str = ""
    """Why its latest checkpoint could not be written."""
    waits_to_save: bool = False
    """It cannot end until that is mended."""
    loop_at_exit: LoopAtExit | None = None
    has_checkpoints: bool = True
    """If not, the job cannot outlive the last replica that holds its state."""
    shares_output: bool = True
    cannot_save: str = ""
    """Why stopping the job would lose its state, and the cure."""
    is_on_a_gpu: bool = False
    saved_in: int = 0
    """The generation whose order to stop it has met by writing a Horovod program's commit."""


class MicroBatchId(Struct, frozen=True):
    step: int
    index: int
    samples: tuple[int, ...]
    """The first few of `size`."""
    size: int


class Spent(Struct, frozen=True, array_like=True):
    """A replica's seconds in each phase of `StepTime`, and its micro-batches, in whole steps."""

    load: float = 0.0
    compute: float = 0.0
    exchange: float = 0.0
    wait: float = 0.0
    update: float = 0.0
    other: float = 0.0
    micro_batches: int = 0


class ProgressReport(Struct, frozen=True):
    """A replica's progress, read from its progress page."""

    step: int = 0
    total_steps: int | None = None
    rounds: int = 0
    loss: float | None = None
    samples: int = 0
    clock: float = 0.0
    """The replica's own, when it counted `samples`."""
    pace: float = 0.0
    """Seconds per micro-batch."""
    steps_done: int = 0
    seconds_in_steps: float = 0.0
    """Both are this replica's own. Passes that a failure broke off do not count."""
    micro_batch: MicroBatchId | None = None
    waits: bool = False
    activity: str = ""
    """In words, where the step timeout applies to it."""
    spent: Spent = Spent()
    non_finite_step: int | None = None


class Exit(Struct, frozen=True):
    code: int
    """Negative for a signal."""
    stderr_tail: str = ""
    """The last lines that it printed there, if it failed."""
    stuck: str = ""
    """Where it was, if its agent killed it for making no progress."""
    is_out_of_memory: bool = False


class Traits(Struct, frozen=True, omit_defaults=True):
    """What Shoal's hooks have seen of a program that has not called `shoal.join`."""

    waits_for_peers: bool = False
    framework: str = ""
    """One that counts its progress in terms of the world size."""
    cure: str = ""
    """The line that such a script lacks."""
    refusal: str = ""


class ReplicaReport(Struct, frozen=True):
    launch: int = 0
    status: ReplicaStatus | None = None
    """None until the program calls `shoal.join`."""
    progress: ProgressReport = ProgressReport()
    exit: Exit | None = None
    traits: Traits = Traits()


class Obstacle(Enum):
    REFUSED = "refused"
    NO_ROUTE = "no route"
    SILENCE = "silence"
    STRANGER = "stranger"
    OTHER_FAMILY = "other family"


class Fault(Struct, frozen=True):
    target: int
    obstacle: Obstacle
    inbound: bool = False
    """The target was reached, and could not call back."""


class Findings(Struct, frozen=True):
    probe: int
    faults: tuple[Fault, ...]


class Endpoint(Struct, frozen=True):
    """Where a worker's peers find it."""

    host: str = ""
    """The address that reached the coordinator; what the host's name resolves to often does not.
    Empty on the coordinator's own host, which has yet to learn how others reach it."""
    probe_port: int = 0
    """Where the agent answers probes."""
    master_port: int = 0
    """Kept free, in case the worker has a gang's rank 0."""
    flaw: str = ""
    """What the user's choice of an interface has wrong."""


class WorkerReport(Message, frozen=True):
    index: int
    attempt: int
    serial: int
    replicas: tuple[ReplicaReport, ...]
    wants_to_leave: bool = False
    endpoint: Endpoint = Endpoint()
    findings: Findings | None = None
    is_warming: bool = False
    """It is still importing torch, and a gang that took it in now would wait for that."""
    saved: tuple[int, int] | None = None
    """The position of the furthest checkpoint in its host's output folder."""
    shares_output: bool = True


class Hello(Message, frozen=True):
    """An agent's first words on each connection."""

    index: int
    """One that enrols itself asks for this, or for any with -1."""
    attempt: int
    call: int = 0
    """Counts its connections, since one that it gave up on may still arrive."""
    node: str = ""
    process: Process | None = None
    job: str = ""
    """That of its replicas, if it has any."""
    sizes: tuple[int, int] = (0, 0)
    """The least and most workers, as it was told."""
    protocol: int = PROTOCOL


class Output(Message, frozen=True):
    stream: Stream
    text: str


class Note(Message, frozen=True):
    """A line for the job's events."""

    text: str


class Metrics(Message, frozen=True):
    """From a leader that cannot write to the job's output folder itself."""

    line: bytes
    is_repeat: bool = False
    """An earlier leader may have logged it."""
    known_by: str = ""
    """A name that tells it from its step's other lines, if replicas may differ in the rest."""


class Rewind(Message, frozen=True):
    """Steps from this one on are about to be done again, and will be logged again."""

    step: int


FromReplica = Note | Metrics | Rewind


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
    leader: Address
    """Where rank 0 listens."""
    mode: Mode = Mode.TRAIN
    dismissed: bool = False
    void: tuple[int, ...] = ()
    """Earlier generations that lost a member: waiting in one is waiting for ever."""
    save_at: int | None = None
    """A step that has killed twice, and must not be tried again without a checkpoint."""
    host: str = ""
    """The address at which the others reach this replica."""


class Orphaned(Message, frozen=True):
    """From an agent: whether it has long been without a coordinator."""

    is_so: bool


class Introduction(Message, frozen=True):
    """From an agent, once all of a replica's processes listen: the port of its first."""

    port: int


class Placement(Struct, frozen=True):
    """Where a process stands as it starts. On Shoal's loop, that is only a forecast."""

    rank: int = 1
    world_size: int = 2
    master: Address | None = None
    """Where a gang's rank 0 is to listen."""
    restarts: int = 0
    node: int = 0
    nodes: int = 1
    host: str = ""
    is_host_final: bool = False
    """Not so on the coordinator's own host, until another has shown how it is reached."""


class ReplicaOrder(Struct, frozen=True):
    launch: int = 0
    """A higher number than the running process has means: replace it."""
    stop: bool = False
    placement: Placement = Placement()
    assignment: Assignment | None = None


class Probe(Struct, frozen=True):
    """Prove that this worker, at `host`, and the agents of other hosts reach each other."""

    number: int
    host: str
    targets: dict[int, Address]


class Orders(Message, frozen=True):
    serial: int
    replicas: tuple[ReplicaOrder, ...]
    probe: Probe | None = None
    host: str = ""
    """The address that the worker's peers are given."""


class Welcome(Message, frozen=True):
    index: int
    term: Term
    copy: str
    """Of the job's folder that the coordinator writes to."""


class Heartbeat(Message, frozen=True):
    """Shows that the coordinator lives. Workers that enrolled themselves get its status too."""

    status: JobStatus | None = None


class Shutdown(Message, frozen=True):
    """The agent is to end, and its replicas with it."""

    reason: str = ""
    exit_code: int = 1
    status: JobStatus | None = None
    """If the whole job has ended."""
    may_return: bool = False
    """It was given up for dead, and can enrol afresh."""


class GetStacks(Message, frozen=True):
    """From a client to the coordinator, and from that to each agent."""


class Stacks(Message, frozen=True):
    by_rank: list[tuple[int, str]]


FromAgent = WorkerReport | Output | Stacks | FromReplica
ToAgent = Welcome | Orders | Heartbeat | Note | GetStacks | Shutdown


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
    text: str = ""

    @classmethod
    def refusing(cls, error: ShoalError) -> "Reply":
        return cls(str(error), isinstance(error, UsageError))

    def check(self) -> None:
        if self.error:
            raise (UsageError if self.usage else ShoalError)(self.error)


Request = GetStatus | GetStacks | Scale | Suspend | Abort


# To a job's launcher pod, which also takes `Scale` and `Abort`.


class Resume(Message, frozen=True):
    pass


class GetSpec(Message, frozen=True):
    """From a worker's pod. The answer is the spec of what it is to run, or None if too late."""

    attempt: int
