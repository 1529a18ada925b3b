"""The options of a job, as they were given. Its keywords and a job file's fields are these."""

from typing import Any, Literal

from msgspec import Struct

from shoal.common.job.spec import DEFAULT_MAX_WORKERS
from shoal.errors import UsageError

SBATCH_FLAGS = ("partition", "account", "qos", "time", "gres", "constraint")
PREEMPTIBLE_FLAGS = ("partition", "qos")
HOST_OPTIONS = ("hosts", "hostfile", "host_discovery_script")
OPTIONS_OF_PLACE = {
    "ssh": HOST_OPTIONS,
    "slurm": (
        *SBATCH_FLAGS,
        *(f"preemptible_{f}" for f in PREEMPTIBLE_FLAGS),
        "setup",
        "sbatch",
        "submit_host",
        "container_runtime",
    ),
    "kubernetes": ("context", "namespace"),
}
"""Those that imply a place."""


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: tuple[str, ...] = ()
    etjob: bool = False
    name: str | None = None
    workers: int | Literal["auto"] | None = None
    min_workers: int | None = None
    max_workers: int = DEFAULT_MAX_WORKERS
    autoscale: bool = False
    gpus: int | None = None
    procs: int | None = None
    shards: int = 1
    cpu: str | None = None
    memory: str | None = None
    image: str | None = None
    env: dict[str, str] = {}
    working_dir: str | None = None
    output_dir: str | None = None
    start_from: str | None = None
    max_restarts: int = 3
    liveness_timeout: float = 3.0
    step_timeout: float = 1200.0
    on: str | None = None

    hosts: str | None = None
    hostfile: str | None = None
    host_discovery_script: str | None = None

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    gres: str | None = None
    constraint: str | None = None
    preemptible_partition: str | None = None
    preemptible_qos: str | None = None
    setup: str | None = None
    sbatch: tuple[str, ...] = ()
    submit_host: str | None = None
    container_runtime: str | None = None

    context: str | None = None
    namespace: str | None = None
    sync: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    data_dir: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    annotation: tuple[str, ...] = ()
    selector: tuple[str, ...] = ()
    toleration: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    gpu_resource: str | None = None
    priority: str | None = None
    preemptible_priority: str | None = None
    image_pull_secret: tuple[str, ...] = ()
    image_pull_policy: str | None = None
    service_account: str | None = None
    storage: str | None = None
    ttl_after_finished: float | None = None

    # No flag sets these.
    template: dict[str, Any] = {}
    launcher_template: dict[str, Any] = {}
    launcher_resources: dict[str, str] = {}
    suspend: bool = False


def parse_pairs(flag: str, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if pair.startswith("=") or "=" not in pair:
            raise UsageError(f"{flag} {pair!r} is not of the form NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def parse_data_dir(text: str) -> tuple[str, str]:
    """The node's folder, and its path in a container."""
    source, _, path = text.partition(":")
    if not source.startswith("/") or not (path or source).startswith("/"):
        raise UsageError(f"--data-dir {text!r} is not /PATH or /NODE-PATH:/PATH")
    return source, path or source
