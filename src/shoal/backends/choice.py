"""The backend for each value of --on."""

import pkgutil

from shoal.backends.base import Backend
from shoal.common.job.spec import JobSpec

# By name, so that a job imports only its own, and since Kubernetes is built on this package.
_BACKENDS = {
    "local": "shoal.backends.local:LocalBackend",
    "ssh": "shoal.backends.ssh:SshBackend",
    "slurm": "shoal.backends.slurm.queue:QueueBackend",
    "kubernetes": "shoal.kubernetes.backend:PodBackend",
}
_IN_AN_ALLOCATION = "shoal.backends.slurm.allocation:AllocationBackend"


def backend_for(spec: JobSpec) -> type[Backend]:
    if spec.rendezvous:
        return Backend
    name = _IN_AN_ALLOCATION if spec.allocation else _BACKENDS[spec.backend]
    backend: type[Backend] = pkgutil.resolve_name(name)
    return backend
