"""The backend for each value of --on."""

import pkgutil

from shoal.backends.base import Backend
from shoal.backends.local import LocalBackend
from shoal.backends.slurm.allocation import AllocationBackend
from shoal.backends.slurm.queue import QueueBackend
from shoal.backends.ssh import SshBackend
from shoal.common.job.spec import JobSpec

_BACKENDS: dict[str, type[Backend]] = {
    "local": LocalBackend,
    "ssh": SshBackend,
    "slurm": QueueBackend,
}


def backend_for(spec: JobSpec) -> type[Backend]:
    if spec.rendezvous:
        return Backend
    if spec.allocation:
        return AllocationBackend
    if spec.backend == "kubernetes":  # By name, since that package is built on this one.
        backend: type[Backend] = pkgutil.resolve_name("shoal.kubernetes.backend:PodBackend")
        return backend
    return _BACKENDS[spec.backend]
