"""What another launcher's command line asks for, and the job that gives it."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal.backends.slurm import allocation
from shoal.common import network
from shoal.common.job.accelerators import MAKES
from shoal.common.job.command import suggest_name
from shoal.common.job.spec import MAX_PROCS, MAX_WORKERS, Conventions, Host, JobSpec
from shoal.common.units import plural
from shoal.errors import UsageError

_ELASTIC_RESTARTS = 3


@dataclass(frozen=True)
class Program:
    """Sizes count processes."""

    command: tuple[str, ...]
    conventions: Conventions
    size: int | None = None
    """To start with. None for all that there is room for."""
    bounds: tuple[int, int | None] | None = None
    """The least and the most, if it is elastic."""
    per_host: int | None = None
    hosts: tuple[Host, ...] = ()
    discovery_script: str | None = None
    max_restarts: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    expected_size: tuple[int, str] | None = None
    """What some other part of the command line implies, and which."""
    output_folder: str | None = None
    notes: list[str] = field(default_factory=list)


def as_a_job(program: Program) -> JobSpec:
    """On the hosts that it names, in the Slurm allocation around it, or on this machine."""
    job_id, script = allocation.current_id(), program.discovery_script
    is_here = bool(program.hosts) and all(network.is_this_host(h.name) for h in program.hosts)
    is_local = not script and (is_here or not (program.hosts or job_id))
    hosts = program.hosts if script or is_local or not job_id else _in_the_allocation(program)
    if not hosts and not script:
        hosts = (Host("localhost", program.size or program.per_host or 1),)
    env = dict(program.env)
    if not job_id:
        env = {m.variable: os.environ[m.variable] for m in MAKES if m.variable in os.environ} | env
    sizes = _sizes(program, hosts)
    if is_local:
        del sizes["hosts"]
    spec = JobSpec(
        name=suggest_name(program.command),
        command=program.command,
        working_dir=str(Path.cwd()),
        env=env,
        backend="local" if is_local else "slurm" if job_id else "ssh",
        allocation=None if is_local else job_id,
        discovery_script=script,
        is_pooled=False,  # Its ranks pick their GPUs themselves.
        has_range=program.bounds is not None,
        **sizes,
        max_gang_restarts=_restarts(program),
        conventions=replace(
            program.conventions,
            gpu_view="host",
            workers_to_start=program.size or 0 if program.bounds else 0,
        ),
    )
    return _checked(program, spec)


def on_the_workers_of(job: JobSpec, program: Program, workers: int) -> JobSpec:
    """Within an etjob, which has `workers` now."""
    per_worker = program.per_host or job.procs_per_worker
    if program.size and not (program.per_host or program.bounds):
        # The fewest workers that take it evenly. Where a job names no slots, any number will do.
        most = MAX_PROCS if not (job.gpus or job.procs) else per_worker
        fitting = [n for n in range(1, min(most, program.size) + 1) if program.size % n == 0]
        fitting = [n for n in fitting if program.size // n <= workers] or [per_worker]
        per_worker = fitting[0] if most == MAX_PROCS else fitting[-1]
    if job.gpus and per_worker > job.gpus:
        raise UsageError(
            f"{per_worker} processes on each worker are more than its --gpus {job.gpus}"
        )
    needed = math.ceil((program.size or 0) / per_worker) or workers
    if program.bounds and program.bounds[0] <= workers * per_worker:
        needed = min(needed, workers)  # `$workers` is as submitted, and the job may have shrunk.
    if needed > workers or (not program.bounds and (program.size or 0) % per_worker):
        asked = program.bounds[0] if program.bounds else program.size
        raise UsageError(
            f"{asked} processes do not fit job {job.name}, which has "
            f"{plural(workers, 'worker')} of {plural(per_worker, 'slot')}"
        )
    least = most = needed
    if program.bounds:
        least = max(math.ceil(program.bounds[0] / per_worker), job.min_workers)
        most = max(
            min((program.bounds[1] or MAX_WORKERS * per_worker) // per_worker, job.max_workers),
            least,
        )
    spec = replace(
        job,
        command=program.command,
        working_dir=str(Path.cwd()),
        env=job.env | program.env,
        workers=max(min(workers, most), least),
        min_workers=least,
        max_workers=most,
        has_range=job.has_range or bool(program.bounds and program.bounds[0]),
        gpus=per_worker if job.gpus else 0,
        procs=per_worker,
        is_etjob=False,
        conventions=replace(
            program.conventions,
            gpu_view="worker",
            workers_to_start=min(needed, most),
            ssh_options=(),
        ),
        max_gang_restarts=_restarts(program),
    )
    return _checked(program, spec)


def _restarts(program: Program) -> int:
    """Those tools give up at the first failure, unless the job is elastic."""
    default = _ELASTIC_RESTARTS if program.bounds else 0
    return default if program.max_restarts is None else program.max_restarts


def _checked(program: Program, spec: JobSpec) -> JobSpec:
    size = spec.workers * spec.procs_per_worker
    if program.expected_size and program.expected_size[0] != size:
        expected, source = program.expected_size
        raise UsageError(
            f"{source} describes {plural(expected, 'rank')}, and the job has {size}; change it, "
            "the hosts or --accelerators"
        )
    return spec


def _in_the_allocation(program: Program) -> tuple[Host, ...]:
    nodes = {node.name: node for node in allocation.survey()}
    names = [
        host.name if host.name in nodes else host.name.partition(".")[0] for host in program.hosts
    ]
    if strangers := [name for name in names if name not in nodes]:
        raise UsageError(f"{strangers[0]} is not among this Slurm job's nodes: {', '.join(nodes)}")
    chosen = dict(zip(names, (host.slots for host in program.hosts), strict=True))
    slots = {
        name: chosen.get(name) or program.per_host or nodes[name].gpus or nodes[name].tasks
        for name in names or nodes
    }
    if not chosen and (program.size or 0) > sum(slots.values()):
        slots = dict.fromkeys(slots, math.ceil((program.size or 0) / len(slots)))
    return tuple(Host(*entry) for entry in slots.items())


def _sizes(program: Program, hosts: tuple[Host, ...]) -> dict[str, Any]:
    hosts = tuple(Host(host.name, host.slots or program.per_host or 1) for host in hosts)
    room = sum(host.slots for host in hosts)
    size = program.size or room
    if size > room and not program.discovery_script:
        raise UsageError(f"-np {size} is more than the {plural(room, 'slot')} of the hosts")
    if program.bounds:  # Each process is a worker, so that slots can come and go one by one.
        least, most = program.bounds[0] or 1, program.bounds[1] or MAX_WORKERS
        workers = most if program.discovery_script else min(room, most)
        return {"hosts": hosts, "workers": workers, "min_workers": least, "max_workers": most}
    used: list[Host] = []
    for host in hosts:  # Ranks fill one host after the other.
        if taken := min(host.slots, size - sum(earlier.slots for earlier in used)):
            used.append(Host(host.name, taken))
    procs = math.gcd(*(host.slots for host in used))
    fixed = dict.fromkeys(("workers", "min_workers", "max_workers"), size // procs)
    return {"hosts": tuple(used), "procs": procs, **fixed}
