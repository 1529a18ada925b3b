"""Finding jobs: in SHOAL_HOME, and in the namespaces that this user has submitted to."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from shoal.client.folder_job import FolderJob
from shoal.client.handle import Handle
from shoal.errors import ShoalError, no_such_job
from shoal.job.settings import read_settings
from shoal.job.spec import MAX_NAME_LENGTH
from shoal.job.status import JobStatus, State
from shoal.job.store import JobFolder, home


class Cluster(NamedTuple):
    """None is the kubeconfig's current one."""

    context: str | None = None
    namespace: str | None = None


class Scope(NamedTuple):
    """Where a command was told to look. With nothing, wherever the user has jobs."""

    on: str | None = None
    context: str | None = None
    namespace: str | None = None

    @property
    def is_remote(self) -> bool:
        return self.on == "kubernetes" or bool(self.context or self.namespace)

    def clusters(self) -> list[Cluster]:
        if self.on and not self.is_remote:
            return []
        settings = read_settings()
        usual = Cluster(self.context or settings.context, self.namespace or settings.namespace)
        if self.is_remote:
            return [usual]
        return [usual] * (settings.on == "kubernetes") + _remembered()


def find(name: str, scope: Scope) -> Handle:
    if not scope.is_remote and len(name) <= MAX_NAME_LENGTH and JobFolder.named(name).exists():
        return FolderJob.find(name)
    trouble: ShoalError | None = None
    for cluster in scope.clusters():
        from shoal.client import clusters  # It needs an extra.

        try:
            if job := clusters.find(name, cluster):
                return job
        except ShoalError as error:
            trouble = trouble or error
    raise trouble or no_such_job(name)


def find_listed(name: str, namespace: str, scope: Scope) -> Handle:
    """As `statuses` has shown it, even if others elsewhere have the same name."""
    if not namespace:
        return FolderJob.find(name)
    from shoal.client import clusters

    for context in dict.fromkeys(cluster.context for cluster in scope.clusters()):
        with contextlib.suppress(ShoalError):
            if job := clusters.find(name, Cluster(context, namespace)):
                return job
    raise no_such_job(name, namespace)


def statuses(
    scope: Scope, warn: Callable[[str], None], *, in_all_namespaces: bool = False
) -> list[JobStatus]:
    """Newest first. Neither an unreadable job nor a cluster that is down hides the others."""
    found = [] if scope.is_remote else list(filter(None, map(_status_in, JobFolder.all())))
    remote: dict[tuple[str, str, float], JobStatus] = {}
    for cluster in scope.clusters():
        try:
            from shoal.client import clusters

            listed = clusters.statuses(cluster, in_all_namespaces=in_all_namespaces)
        except ShoalError as error:
            if scope.is_remote:
                raise
            warn(f"{error}; `--on local` leaves Kubernetes out")
            continue
        remote |= {(s.namespace, s.name, s.created_at): s for s in listed}
        if not listed:
            _note_on(cluster).unlink(missing_ok=True)
    return sorted([*found, *remote.values()], key=lambda status: -status.created_at)


def remember(cluster: Cluster) -> None:
    """Until a listing finds no job there."""
    with contextlib.suppress(OSError):
        _note_on(cluster).parent.mkdir(parents=True, exist_ok=True)
        _note_on(cluster).write_bytes(msgspec.json.encode(cluster))


def _remembered() -> list[Cluster]:
    clusters = []
    for path in sorted(home().glob("clusters/*")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            clusters.append(msgspec.json.decode(path.read_bytes(), type=Cluster))
    return clusters


def _note_on(cluster: Cluster) -> Path:
    return home() / "clusters" / hashlib.sha256(msgspec.json.encode(cluster)).hexdigest()[:16]


def _status_in(folder: JobFolder) -> JobStatus | None:
    try:
        return FolderJob(folder).stored_status()
    except (ShoalError, OSError) as error:
        broken = JobStatus(name=folder.name, status=State.FAILED, message=str(error))
        return broken if folder.exists() else None
