"""Workers as steps of the Slurm job that this process runs in."""

import asyncio
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.backends.hosts import HostsBackend
from shoal.backends.slurm import commands, containers, gres
from shoal.common.job.spec import Host, JobSpec
from shoal.common.job.store import JobRecord
from shoal.errors import ShoalError, UsageError

# Each step gets all of the job's cores and GPUs on its node, and Shoal deals the GPUs out.
_STEP = ("--overlap", "--whole", "--no-kill", "--cpu-bind=none", "--mpi=none", "--export=ALL", "-Q")


@dataclass(frozen=True)
class Node:
    name: str
    tasks: int
    gpus: int


def current_id(env: Mapping[str, str] = os.environ) -> str | None:
    """None outside an allocation, and in a shell that only shares a node with one."""
    is_within = env.get("SLURM_JOB_NODELIST") and env.get("SLURM_TASKS_PER_NODE")
    return env.get("SLURM_JOB_ID") if is_within else None


def restart_count(env: Mapping[str, str] = os.environ) -> int:
    """How often Slurm has requeued the job."""
    count = env.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def survey(env: Mapping[str, str] = os.environ) -> list[Node]:
    if int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise UsageError("shoal starts its own workers with srun; run it once, without srun")
    names = commands.host_names(env["SLURM_JOB_NODELIST"])
    tasks = expand_counts(env["SLURM_TASKS_PER_NODE"])
    gpus = granted_gpus(env["SLURM_JOB_ID"])
    return [
        Node(name, count, gpus.get(name, 0))
        for name, count in zip(names, [*tasks, *[1] * len(names)], strict=False)
    ]


def granted_gpus(job_id: str) -> dict[str, int]:
    """By node. Slurm's variables tell of the first node only, and a step that names no number
    may get fewer than the job has."""
    granted = gres.parse_granted(commands.call("scontrol", "--details", "show", "job", job_id))
    return {name: count for nodes, count in granted.items() for name in commands.host_names(nodes)}


def divide(
    nodes: list[Node], gpus: int | None, procs: int | None, workers: int | None
) -> tuple[tuple[Host, ...], int, int | None]:
    """A replica for each GPU, or else for each task, and by default one worker on each node.

    Returns the hosts, and the job's `gpus` and `procs`.
    """
    on_gpus = bool(gpus) or (gpus is None and procs is None and any(node.gpus for node in nodes))
    slots = [node.gpus if on_gpus else node.tasks for node in nodes]
    size = gpus or procs or (1 if workers else math.gcd(*slots))
    if not on_gpus and sum(count // size for count in slots) < (workers or len(nodes)):
        # As on one machine, replicas may outnumber the cores if the user says so.
        slots = [math.ceil((workers or len(nodes)) / len(nodes)) * size] * len(nodes)
    hosts = tuple(Host(node.name, count) for node, count in zip(nodes, slots, strict=True))
    return (hosts, size, procs) if on_gpus else (hosts, 0, size)


def expand_counts(text: str) -> list[int]:
    """As in SLURM_TASKS_PER_NODE=4(x2),3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


class AllocationBackend(HostsBackend):
    verb = "run"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gpus: dict[str, int] | None = None
        self._asking = asyncio.Lock()
        if not self._spec.discovery_script:
            self.discovery_interval = 30.0  # Each look is a call to Slurm's controller.

    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        if record.spec.allocation != current_id():
            raise UsageError(
                f"job {record.spec.name} ran in Slurm job {record.spec.allocation}; to continue "
                "it, run its command again with the same --output-dir"
            )
        super().check(record, workers)

    @classmethod
    def notes(cls, spec: JobSpec) -> list[str]:
        where = f"this job runs on the nodes of Slurm job {spec.allocation}, and ends with it"
        cure = "" if spec.conventions.tool else "; `submit --on slurm` would queue its own"
        notes = [*super().notes(spec), where + cure]
        if restart_count() and not spec.output_dir:
            notes.append("it was requeued; a job goes on only under the --name that it had before")
        return notes

    @classmethod
    def has_gpus(cls, spec: JobSpec) -> bool:
        return any(node.gpus for node in survey())

    def command_for(self, host: str, command: Sequence[str]) -> list[str]:
        place = f"--jobid={self._spec.allocation}", "--nodes=1", "--ntasks=1", f"--nodelist={host}"
        granted = self._gpus or {}
        gpus = [f"--gpus={granted[host]}" if granted.get(host) else "--gres=none"]
        step = *place, *_STEP, *(gpus if any(granted.values()) else ())
        return ["srun", *step, f"--job-name={self._spec.name}", *command]

    def python(self, module: str, *arguments: str) -> list[str]:
        if self._spec.container and arguments != ("kill",):  # That needs nothing of the image.
            return containers.for_srun(self._spec, self._folder, module, *arguments)
        return super().python(module, *arguments)

    def explain(self, status: int, said: bytes) -> str:
        lines = commands.own_words(said)
        if self._spec.container and lines:  # The usual cure is for hosts, and not for an image.
            return lines[-1].removeprefix("shoal: ")[:600]
        return super().explain(status, "\n".join(lines).encode())

    async def _call(self, host: str, verb: str, argument: object, timeout: float) -> str:
        try:
            async with self._asking:
                if self._gpus is None:
                    self._gpus = await asyncio.to_thread(granted_gpus, str(self._spec.allocation))
        except ShoalError as error:
            return str(error)
        return await super()._call(host, verb, argument, timeout)

    def launcher_environment(self) -> Mapping[str, str]:
        return commands.outside_any_job()

    def find_hosts(self) -> tuple[Host, ...]:
        """Under --no-kill, a node that fails is taken out of the allocation."""
        if self._spec.discovery_script:
            return super().find_hosts()
        listing = commands.call("squeue", f"--jobs={self._spec.allocation}", "-h", "--format=%N")
        remaining = commands.host_names(listing.strip())
        return tuple(host for host in self._spec.hosts if host.name in remaining or not remaining)
