"""The backend for each value of --on."""

from shoal.backends.base import Backend
from shoal.backends.kubernetes import PodBackend
from shoal.backends.local import LocalBackend
from shoal.backends.slurm.allocation import AllocationBackend
from shoal.backends.slurm.queue import QueueBackend
from shoal.backends.ssh import SshBackend
from shoal.job.spec import JobSpec

_BACKENDS: dict[str, type[Backend]] = {
    "local": LocalBackend,
    "ssh": SshBackend,
    "slurm": QueueBackend,
    "kubernetes": PodBackend,
}


def backend_for(spec: JobSpec) -> type[Backend]:
    if spec.rendezvous:
        return Backend
    if spec.allocation:
        return AllocationBackend
    return _BACKENDS[spec.backend]
