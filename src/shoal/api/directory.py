"""Finding jobs: in SHOAL_HOME, and in the namespaces that this user has submitted to."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from shoal.client.folder_job import FolderJob
from shoal.client.handle import Handle
from shoal.common.job.settings import read_settings
from shoal.common.job.spec import MAX_NAME_LENGTH
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobFolder
from shoal.errors import ShoalError, no_such_job
from shoal.kubernetes.client import known_clusters
from shoal.kubernetes.client.known_clusters import Cluster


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
        return [usual] * (settings.on == "kubernetes") + known_clusters.remembered()


def find(name: str, scope: Scope) -> Handle:
    if not scope.is_remote and len(name) <= MAX_NAME_LENGTH and JobFolder.named(name).exists():
        return FolderJob.find(name)
    trouble: ShoalError | None = None
    for cluster in scope.clusters():
        from shoal.kubernetes.client import jobs as cluster_jobs  # It needs an extra.

        try:
            if job := cluster_jobs.find(name, cluster):
                return job
        except ShoalError as error:
            trouble = trouble or error
    raise trouble or no_such_job(name)


def find_listed(name: str, namespace: str, scope: Scope) -> Handle:
    """As `statuses` has shown it, even if others elsewhere have the same name."""
    if not namespace:
        return FolderJob.find(name)
    from shoal.kubernetes.client import jobs as cluster_jobs

    for context in dict.fromkeys(cluster.context for cluster in scope.clusters()):
        with contextlib.suppress(ShoalError):
            if job := cluster_jobs.find(name, Cluster(context, namespace)):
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
            from shoal.kubernetes.client import jobs as cluster_jobs

            listed = cluster_jobs.statuses(cluster, in_all_namespaces=in_all_namespaces)
        except ShoalError as error:
            if scope.is_remote:
                raise
            warn(f"{error}; `--on local` leaves Kubernetes out")
            continue
        remote |= {(s.namespace, s.name, s.created_at): s for s in listed}
        if not listed:
            known_clusters.forget(cluster)
    return sorted([*found, *remote.values()], key=lambda status: -status.created_at)


def _status_in(folder: JobFolder) -> JobStatus | None:
    try:
        return FolderJob(folder).stored_status()
    except (ShoalError, OSError) as error:
        broken = JobStatus(name=folder.name, status=State.FAILED, message=str(error))
        return broken if folder.exists() else None
