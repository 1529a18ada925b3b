"""The one description of a job, whatever launched it and wherever it runs."""

import os
import re
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr

from shoal.common.job import payload
from shoal.common.network import EVERY_INTERFACE, LOOPBACK, Address, is_loopback, own_address
from shoal.errors import UsageError

MAX_NAME_LENGTH = 49  # Leaves room for "-worker-<i>" in a DNS label.
MAX_WORKERS = 10_000
CPU_SLOTS_VARIABLE = "SHOAL_CPU_SLOTS"
DEFAULT_MAX_WORKERS = 1000
MAX_PROCS = 256
POD_PORT = 7462
POD_ADDRESS_VARIABLE = "SHOAL_POD_ADDRESS"
QUANTITY = r"\d+(\.\d+)?(m|[kKMGTP]i?)?"


class Host(Struct, frozen=True):
    name: str
    slots: int
    """The replicas that it has room for."""


class Etcd(Struct, frozen=True):
    prefix: str = "/shoal"
    protocol: str = "http"
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None


class Rendezvous(Struct, frozen=True):
    """Where workers meet that nobody starts for the job: each is started by hand, and enrols."""

    id: str
    endpoint: Address
    """Of etcd, or else of the first coordinator."""
    etcd: Etcd | None = None
    last_call: float = 3.0
    """How long a job that has its minimum waits for more, before it first starts."""
    join_timeout: float = 600.0


class Slurm(Struct, frozen=True):
    """How a job asks Slurm's queue for its workers."""

    options: tuple[str, ...] = ()
    """For sbatch."""
    preemptible_options: tuple[str, ...] = ()
    """Added for the workers above the minimum."""
    setup: str = ""
    """Shell commands that run before each worker."""
    submit_host: str = ""
    """Where a compute node calls sbatch, over ssh. By default, on itself."""


class Container(Struct, frozen=True):
    """How a job's workers come to run in its image, on Slurm."""

    runtime: str
    mounts: tuple[tuple[str, str], ...] = ()
    """Folders of the node besides the job's own, each with its path in the container."""


class Pods(Struct, frozen=True, omit_defaults=True):
    """How a job asks Kubernetes for its launcher and its workers."""

    context: str | None = None
    namespace: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    template: dict[str, Any] = {}
    launcher_template: dict[str, Any] = {}
    launcher_resources: dict[str, str] = {}
    gpu_resource: str | None = None
    preemptible_priority: str | None = None
    storage: str | None = None
    ttl: int | None = None
    is_suspended: bool = False
    files: dict[str, str] = {}
    """Local files and folders that travel with the job, by their place in its working folder."""


class Conventions(Struct, frozen=True, omit_defaults=True):
    """Where a job follows the launcher that Shoal stands in for."""

    tool: str = ""
    gpu_view: Literal["replica", "worker", "host"] = "replica"
    """Whose GPUs a process sees. Among several, it picks one by its local rank."""
    line_prefix: Literal["", "rank", "time and rank"] = ""
    workers_to_start: int = 0
    """Where more are needed to start than to go on."""
    wait_limit: float | None = None
    """How long the job may be short of workers."""
    cool_down: tuple[float, float] | None = None
    """The first and the longest wait before a failed worker is replaced."""
    ssh_options: tuple[str, ...] = ()
    slots_per_host: int = 0
    """For a host that a discovery script prints without any. By default, one worker's."""


class JobSpec(Struct, frozen=True, kw_only=True):
    name: str
    command: tuple[str, ...]
    working_dir: str
    output_dir: str | None = None
    """An absolute path or an fsspec URL. None means a folder inside the job's own."""
    env: dict[str, str] = {}
    backend: str = "local"
    workers: int = 1
    min_workers: int = 1
    max_workers: int = DEFAULT_MAX_WORKERS
    has_range: bool = False
    """The user gave those bounds as the sizes to run at, even for a plain program."""
    autoscale: bool = False
    """It finds its own size within them, and `workers` is where it begins."""
    gpus: int = 0
    procs: int | None = None
    shards: int = 1
    """The processes of one replica."""
    cpu: str | None = None
    memory: str | None = None
    image: str | None = None
    max_restarts: int = 3
    max_gang_restarts: int | None = None
    """Replaces `max_restarts` for a program that is not on Shoal's loop."""
    liveness_timeout: float = 3.0
    step_timeout: float = 1200.0
    hosts: tuple[Host, ...] = ()
    discovery_script: str | None = None
    rendezvous: Rendezvous | None = None
    slurm: Slurm | None = None
    container: Container | None = None
    pods: Pods | None = None
    """Only on its way to a cluster. Within its launcher pod, the job has a folder like any."""
    allocation: str | None = None
    """The Slurm job whose nodes are `hosts`."""
    is_etjob: bool = False
    """The command runs once, and starts programs on the job's workers through horovodrun."""
    conventions: Conventions = field(default=Conventions(), name="habits")
    is_pooled: bool = True
    """On `local` and `ssh`, whether it shares slots with the user's other jobs."""
    is_dynamic: bool = False
    """Its size follows its share of them, up to `workers`."""
    priority: int = 0
    has_payload: bool = field(default=False, name="has_parcel")
    """Its command runs a function that was submitted from Python."""

    def __post_init__(self) -> None:
        check_name(self.name)
        if not self.command or not self.command[0].strip():
            raise UsageError("no command given; put it after --, as in: -- python train.py")
        if self.command[1:] == ("-m", "shoal.parcel"):  # As job store format 1 may have it.
            force_setattr(self, "command", (self.command[0], "-m", payload.MODULE))
        _check_range("--min-workers", self.min_workers, 1, MAX_WORKERS)
        _check_range("--max-workers", self.max_workers, 1, MAX_WORKERS)
        if self.min_workers > self.max_workers:
            raise UsageError(
                f"--min-workers {self.min_workers} is above --max-workers {self.max_workers}"
            )
        self.check_size(self.workers)
        if self.autoscale and self.is_etjob:
            raise UsageError(
                "--autoscale cannot size an etjob, whose command starts its own programs; "
                "give the training script itself as the command"
            )
        _check_range("--gpus", self.gpus, 0, MAX_PROCS)
        _check_range("--max-restarts", self.max_restarts, 0, 1_000_000)
        _check_range("--liveness-timeout, in seconds,", self.liveness_timeout, 1, 86_400)
        if self.step_timeout < self.liveness_timeout:
            raise UsageError(
                f"--step-timeout ({self.step_timeout:g} s) is below --liveness-timeout "
                f"({self.liveness_timeout:g} s); a live worker must get longer than a silent one"
            )
        if self.procs is not None:
            _check_range("--procs", self.procs, 1, MAX_PROCS)
            if self.gpus and self.procs != self.gpus:
                raise UsageError(
                    f"--procs {self.procs} contradicts --gpus {self.gpus}: "
                    "a worker runs one process per GPU, so leave --procs out"
                )
        _check_range("--shards", self.shards, 1, MAX_PROCS)
        if self.procs_per_worker % self.shards:
            flag = "--gpus" if self.gpus else "--procs"
            raise UsageError(
                f"--shards {self.shards} does not divide {flag} {self.procs_per_worker}, and a "
                f"replica's processes belong to one worker; give {flag} a multiple of {self.shards}"
            )
        if self.shards > 1 and self.is_etjob:
            raise UsageError("an etjob's programs start their own processes; leave --shards out")
        for flag, quantity in (("--cpu", self.cpu), ("--memory", self.memory)):
            if quantity is not None and not re.fullmatch(QUANTITY, quantity):
                raise UsageError(f"{flag} {quantity!r} is not a quantity such as 2, 500m or 8Gi")
        if re.fullmatch(r"[1-9]\d{0,5}(\.\d+)?m?", self.memory or ""):
            raise UsageError(f"--memory {self.memory} counts bytes; add a unit, as in 8Gi")

    @property
    def procs_per_worker(self) -> int:
        return self.gpus or self.procs or 1

    @property
    def replicas_per_worker(self) -> int:
        return self.procs_per_worker // self.shards

    @property
    def allows_any_size(self) -> bool:
        """Whether Shoal may resize a plain program by itself, within the bounds."""
        return self.has_range or self.min_workers > 1 or self.rendezvous is not None

    @property
    def takes_what_is_free(self) -> bool:
        """The user named no size: the pool or a discovery script gives it one."""
        is_open = self.discovery_script is not None and self.workers == self.max_workers
        return self.is_dynamic or (is_open and self.workers == DEFAULT_MAX_WORKERS)

    @property
    def spans_hosts(self) -> bool:
        """If not, the job listens on loopback only."""
        if self.rendezvous:
            return self.max_workers > 1
        return self.backend != "local"

    @property
    def listen_host(self) -> str:
        return EVERY_INTERFACE if self.spans_hosts else LOOPBACK

    def coordinator_host(self) -> str:
        """Where a coordinator on this host listens. Only a pod's address, or an endpoint that is
        given as one, says which the others will call: a name may lead elsewhere for them."""
        host = self.rendezvous.endpoint[0] if self.rendezvous and not self.rendezvous.etcd else ""
        if self.backend == "kubernetes":
            host = os.environ.get(POD_ADDRESS_VARIABLE, "")
        is_exact = self.spans_hosts and host and not is_loopback(host) and own_address(host) == host
        return host if is_exact else self.listen_host

    @property
    def port(self) -> int:
        """The coordinator's, or 0 for any. A Service leads to a launcher pod's."""
        return POD_PORT if self.backend == "kubernetes" else 0

    @property
    def lock_owner(self) -> str:
        """Who the output folder's lock says is writing there."""
        return f"job {self.name}"

    @property
    def how_to_continue(self) -> str:
        if not (self.rendezvous or self.allocation):
            return f"continue it with `shoal resume {self.name}`"
        which = "" if self.output_dir else ", with its output folder as --output-dir"
        return f"continue it by running its command again{which}"

    def restarts_allowed(self, *, uses_shoal: bool) -> int:
        if uses_shoal or self.max_gang_restarts is None:
            return self.max_restarts
        return self.max_gang_restarts

    def check_size(self, workers: int) -> None:
        if self.rendezvous and not self.min_workers <= workers <= self.max_workers:
            bounds = f"{self.min_workers}:{self.max_workers}"
            raise UsageError(f"a size of {workers} is outside --nnodes {bounds}")
        check_size(workers, self.min_workers, self.max_workers)

    def worker_name(self, index: int) -> str:
        return f"{self.name}-worker-{index}"

    @property
    def launcher_name(self) -> str:
        return f"{self.name}-launcher"


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", name):
        raise UsageError(
            f"the job name {name!r} is not a DNS label: use up to {MAX_NAME_LENGTH} lower-case "
            "letters, digits and hyphens, with no hyphen first or last"
        )


def check_size(workers: int, least: int, most: int) -> None:
    if workers < least:
        raise UsageError(f"a size of {workers} is below --min-workers {least}")
    if workers > most:
        raise UsageError(f"a size of {workers} is above --max-workers {most}")


def _check_range(flag: str, value: float, low: int, high: int) -> None:
    if not low <= value <= high:
        raise UsageError(f"{flag} must be from {low} to {high}, not {value}")
