"""What `shoal get` shows. The field names are those of its JSON output."""

import time
from enum import StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from shoal.common.job.spec import JobSpec


class State(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SCALING = "SCALING"
    SUSPENDED = "SUSPENDED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    @property
    def is_active(self) -> bool:
        """Whether a job in this state has processes."""
        return self in (State.PENDING, State.RUNNING, State.SCALING)


class Instance(Struct, frozen=True):
    name: str
    role: str
    status: str
    node: str
    pid: int | None = None
    note: str = ""
    allocation: str = ""
    """The scheduler's id for it."""


class StepTime(Struct, frozen=True):
    """Where one replica's recent steps went, in seconds per step."""

    replica: str
    load: float
    compute: float
    exchange: float
    wait: float
    """For the other replicas to finish their shares."""
    update: float
    """The outer loop's body, with the optimizer's step."""
    other: float
    """Between steps, as for checkpoints."""
    micro_batches: float
    """Per step. A slow replica is given fewer."""


Change = Literal["", "join", "leave", "failure", "non-finite"]


class Event(Struct, frozen=True, omit_defaults=True):
    time: float
    message: str
    pause: float | None = None
    """Seconds for which a change of members held training up."""
    change: Change = ""


class JobStatus(Struct, kw_only=True):
    name: str
    status: State = State.PENDING
    message: str = ""
    """What the job waits for, or why it ended."""
    traceback: str = ""
    exit_code: int | None = None
    step: int = 0
    total_steps: int | None = None
    loss: float | None = None
    non_finite_step: int | None = None
    """The first whose loss was NaN or infinite."""
    global_batch: str = ""
    """Of a Trainer or Lightning script, as a product."""
    autoscale: str = ""
    """What the autoscaler is doing, if the job has one."""
    evictions: list[str] = []
    """The workers that trained and were then found unfit, each with the cause."""
    workers: int = 0
    world_size: int = 0
    shards: int = 1
    """The processes of each of those replicas."""
    samples_per_second: float | None = None
    samples_per_second_by_size: dict[int, float] = {}
    step_times: list[StepTime] = []
    goodput: float | None = None
    """The share of `active_seconds` that was spent on steps that were kept."""
    active_seconds: float = 0.0
    node: str = ""
    namespace: str = ""
    output_dir: str = ""
    output_is_lost: bool = False
    checkpoint_trouble: str = ""
    """Since when a running job's checkpoints have been failing, and why."""
    refused_suspensions: int = 0
    leader_node: str = ""
    """Where the latest leader ran, and so whose `output_dir` it wrote to."""
    leader_shares_output: bool = True
    unshared_leaders: list[str] = []
    """Each host on which a leader has written to a folder of its own, the latest first."""
    created_at: float = 0.0
    ended_at: float | None = None
    instances: list[Instance] = []
    events: list[Event] = []

    @classmethod
    def first(cls, spec: JobSpec, default_output: str) -> "JobStatus":
        return cls(
            name=spec.name,
            workers=spec.min_workers if spec.discovery_script or spec.is_dynamic else spec.workers,
            shards=spec.shards,
            output_dir=spec.output_dir or default_output,
            created_at=time.time(),
        )

    def end(self, state: State, exit_code: int, message: str, when: float) -> None:
        self.status, self.exit_code, self.message, self.ended_at = state, exit_code, message, when
        self.samples_per_second, self.checkpoint_trouble = None, ""
        self.instances = [replace(instance, status=state, note="") for instance in self.instances]

    @property
    def replicas(self) -> str:
        """In words."""
        return f"{self.world_size}" + f" x {self.shards} shards" * (self.shards > 1)

    def describe_end(self) -> str:
        step = f" at step {self.step}" if self.step else ""
        reason = f": {self.message}" if self.message else ""
        return f"job {self.name} {self.status.lower()}{step}{reason}"
